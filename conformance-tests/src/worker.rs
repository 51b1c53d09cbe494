//! Clients in processes of their own, which a case can pause and kill.
//!
//! A worker is this same program, told its job by the environment. It talks JSON lines on its
//! standard streams, and ends when its parent goes.

use std::{
    io::{BufRead, Write},
    path::PathBuf,
    process::Stdio,
    sync::Arc,
    time::Duration,
};

use lock_core::prelude::*;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdin, ChildStdout, Command},
    sync::mpsc,
};

use crate::{Case, Fixture, Pending, faults};

const VARIABLE: &str = "FAIRLOCK_WORKER";

#[derive(Serialize, Deserialize)]
pub(crate) struct Job {
    key: String,
    lease: Duration,
    task: Task,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Task {
    /// Takes the key and says its token. On each line that it hears, says whether it is held.
    Hold,
    /// Asks for the key this many times at once.
    Queue(usize),
    /// Appends a line to the file under the lock, with the last line's count plus one.
    Count { file: PathBuf, times: usize },
    /// Takes part in a fault run.
    Contend,
}

/// The suite and job of this process, if it is a worker.
pub(crate) fn assignment() -> Option<(String, Job)> {
    Some(decode(&std::env::var(VARIABLE).ok()?))
}

impl Job {
    pub async fn run(self, fixture: Arc<dyn Fixture>) {
        let mut lines = listen();
        let client = loop {
            // A fault run starts workers at any time.
            match fixture.client().await {
                Ok(client) => break client,
                Err(error) => eprintln!("a worker cannot connect yet: {error}"),
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        };
        let request = Request::new(self.key).lease(self.lease);
        match self.task {
            Task::Hold => {
                let guard = client.lock(request).await.expect("the worker is granted the key");
                say(&guard.token());
                while lines.recv().await.is_some() {
                    say(&guard.is_held());
                }
            }
            Task::Queue(count) => {
                let _waiters: Vec<_> =
                    (0..count).map(|_| Pending::start(&client, request.clone())).collect();
                std::future::pending().await
            }
            Task::Count { file, times } => {
                for _ in 0..times {
                    let guard = client.lock(&request).await.expect("the worker is granted the key");
                    add_one(&file, guard.token().get()).expect("the counter can be updated");
                }
                client.close().await.expect("the last release is delivered");
                say(&());
            }
            Task::Contend => faults::contend(client, request, lines).await,
        }
    }
}

/// Reads and writes in separate steps, so that only the lock keeps updates from being lost.
fn add_one(file: &PathBuf, token: u64) -> std::io::Result<()> {
    let text = std::fs::read_to_string(file)?;
    let (count, _): (u64, u64) = text.lines().next_back().map_or((0, 0), decode);
    let line = encode(&(count + 1, token));
    std::fs::OpenOptions::new().append(true).open(file)?.write_all(line.as_bytes())
}

fn listen() -> mpsc::UnboundedReceiver<String> {
    let (sender, lines) = mpsc::unbounded_channel();
    std::thread::spawn(move || {
        std::io::stdin()
            .lock()
            .lines()
            .map_while(Result::ok)
            .for_each(|line| drop(sender.send(line)));
        std::process::exit(0);
    });
    lines
}

pub(crate) fn say(message: &impl Serialize) {
    if std::io::stdout().write_all(encode(message).as_bytes()).is_err() {
        std::process::exit(0);
    }
}

fn encode(message: &impl Serialize) -> String {
    serde_json::to_string(message).expect("a message can be encoded") + "\n"
}

pub(crate) fn decode<T: DeserializeOwned>(line: &str) -> T {
    serde_json::from_str(line).unwrap_or_else(|error| panic!("cannot read {line:?}: {error}"))
}

/// The parent's end of a worker. Dropping it kills the process.
pub(crate) struct Worker {
    child: Child,
    input: ChildStdin,
    output: Lines<BufReader<ChildStdout>>,
}

impl Worker {
    /// Starts a worker on the case's main key.
    pub fn start(case: &Case, lease: Duration, task: Task) -> Self {
        let job = Job { key: case.key("key"), lease, task };
        let mut child = Command::new(std::env::current_exe().expect("the test program has a path"))
            .env(VARIABLE, encode(&(&case.suite, job)))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .expect("the test program can be started again");
        let (input, output) = child.stdin.take().zip(child.stdout.take()).expect("both are piped");
        Self { child, input, output: BufReader::new(output).lines() }
    }

    /// The next message, or `None` once the process has ended. It is cancel safe.
    pub async fn hear<T: DeserializeOwned>(&mut self) -> Option<T> {
        self.output.next_line().await.ok()?.map(|line| decode(&line))
    }

    /// A worker that has been killed hears nothing, which is no error.
    pub async fn tell(&mut self, message: &impl Serialize) {
        self.input.write_all(encode(message).as_bytes()).await.ok();
    }

    /// Sends a signal, such as `STOP`.
    pub async fn signal(&self, name: &str) {
        let pid = self.child.id().expect("the worker has not been waited for").to_string();
        let sent = Command::new("sh").args(["-c", "kill -s $0 $1", name, &pid]).status().await;
        assert!(sent.is_ok_and(|status| status.success()), "cannot send {name} to a worker");
    }
}
