//! One case's key, directory and processes.

use std::{
    fs::{self, File},
    os::unix::process::{CommandExt, ExitStatusExt},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::Value;
use tempfile::TempDir;

pub const FAIRLOCK: &str = env!("CARGO_BIN_EXE_fairlock");
const PATIENCE: Duration = Duration::from_secs(40);

/// Shell scripts run in a directory of their own, with `fairlock` on the path and `$KEY` set.
pub struct Scene {
    pub url: String,
    pub key: String,
    directory: TempDir,
}

impl Scene {
    pub fn new(url: String) -> Self {
        let key = format!("cli-{:016x}", fastrand::u64(..));
        let scene = Self { url, key, directory: TempDir::new().unwrap() };
        // It is bounded, so that a failed case leaves nothing running.
        scene.write("hold", "for _ in $(seq 2000); do [ -e free ] && break; sleep 0.02; done");
        scene
    }

    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let binaries = Path::new(FAIRLOCK).parent().unwrap().display();
        let mut command = Command::new(program.as_ref());
        command
            .current_dir(&self.directory)
            .env("PATH", format!("{binaries}:{}", std::env::var("PATH").unwrap()))
            .env("FAIRLOCK_URL", &self.url)
            .env("KEY", &self.key);
        command
    }

    /// Starts a script in a process group of its own.
    pub fn spawn(&self, script: &str) -> Process {
        let name = fastrand::u64(..);
        let [stdout, stderr] = ["out", "err"].map(|end| self.path(&format!("{name}.{end}")));
        let mut shell = self.command("sh");
        shell.args(["-c", script]).process_group(0).stdin(Stdio::null());
        shell.stdout(File::create(&stdout).unwrap()).stderr(File::create(&stderr).unwrap());
        Process { child: shell.spawn().unwrap(), stdout, stderr }
    }

    pub fn run(&self, script: &str) -> Ended {
        self.spawn(script).wait()
    }

    /// Starts `fairlock run $KEY ARGUMENTS`, and waits until it holds the key or waits for it.
    pub fn queue(&self, arguments: &str) -> Process {
        let mut process = self.spawn(&format!("exec fairlock run $KEY {arguments}"));
        until("a ticket shows", || {
            assert!(process.is_running(), "it ended early: {}", process.stderr());
            ["holders", "waiters"].iter().any(|side| self.pids(side).contains(&process.id()))
        });
        process
    }

    /// Holds the key until [`free`](Self::free).
    pub fn hold(&self, options: &str) -> Process {
        self.queue(&format!("{options} -- sh hold"))
    }

    pub fn free(&self) {
        self.write("free", "");
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.run("fairlock status $KEY --json").exits(0).stdout).unwrap()
    }

    /// The process ids of the key's "holders" or "waiters".
    pub fn pids(&self, side: &str) -> Vec<u64> {
        let status = self.status();
        status[side].as_array().unwrap().iter().map(|it| it["pid"].as_u64().unwrap()).collect()
    }

    #[track_caller]
    pub fn assert_free(&self) {
        self.run("fairlock status $KEY").exits(0).prints("is free");
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    /// A file that is missing reads as empty.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn wait_for(&self, name: &str, text: &str) {
        until(&format!("{name} has {text:?}"), || self.read(name).contains(text));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }
}

#[track_caller]
pub fn until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        sleep(Duration::from_millis(10));
    }
}

pub struct Process {
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Process {
    pub fn id(&self) -> u64 {
        self.child.id().into()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn signal_group(&self, signal: Signal) {
        kill_process_group(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    #[track_caller]
    pub fn wait(mut self) -> Ended {
        until("the process ends", || !self.is_running());
        let stdout = fs::read_to_string(&self.stdout).unwrap();
        Ended { status: self.child.wait().unwrap(), stdout, stderr: self.stderr() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.is_running() {
            self.signal_group(Signal::KILL);
            self.child.wait().unwrap();
        }
    }
}

#[derive(Debug)]
pub struct Ended {
    status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Ended {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.status.code(), Some(code), "{self:?}");
        self
    }

    #[track_caller]
    pub fn dies_of(self, signal: Signal) -> Self {
        assert_eq!(self.status.signal(), Some(signal.as_raw()), "{self:?}");
        self
    }

    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "no {text:?} in {self:?}");
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "no {text:?} in {self:?}");
        self
    }

    #[track_caller]
    pub fn silently(self) -> Self {
        assert_eq!(self.stderr, "");
        self
    }
}
