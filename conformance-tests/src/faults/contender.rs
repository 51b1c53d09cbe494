//! A worker's side of a fault run.

use std::time::Duration;

use lock_core::prelude::*;
use serde::{Deserialize, Serialize};
use tokio::{sync::mpsc, time::sleep};

use super::now;
use crate::{
    Client,
    worker::{decode, say},
};

/// How many tasks in each worker ask for the key. With two, hand-over in the process takes part.
const TASKS: usize = 2;

/// From a worker.
#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    /// The guard was valid from `from`, and promises to be until `to`.
    Granted { token: u64, asked: Duration, from: Duration, to: Duration },
    /// The guard was about to be let go at this time, and last promised to be valid until `to`.
    Leaving { token: u64, at: Duration, to: Duration },
    /// Asks for the counter.
    Read { task: usize, token: u64 },
    /// Sets the counter.
    Write { token: u64, value: u64 },
}

/// To a worker.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Order {
    /// The counter, unless the token was too old.
    Value { task: usize, token: u64, value: Option<u64> },
    /// Spoils the link for this long.
    Spoil { fault: LinkFault, lasting: Duration },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum LinkFault {
    Cut,
    Stall,
    Delay,
    Swallow,
    LoseReplies,
}

pub(crate) async fn contend(
    client: Client,
    request: Request,
    mut lines: mpsc::UnboundedReceiver<String>,
) {
    let tasks = [(); TASKS].map(|()| mpsc::unbounded_channel());
    let mut values = Vec::new();
    for (task, (sender, receiver)) in tasks.into_iter().enumerate() {
        values.push(sender);
        tokio::spawn(take_turns(task, client.clone(), request.clone(), receiver));
    }
    while let Some(line) = lines.recv().await {
        match decode(&line) {
            Order::Value { task, token, value } => drop(values[task].send((token, value))),
            Order::Spoil { fault, lasting } => {
                drop(tokio::spawn(spoil(client.clone(), fault, lasting)))
            }
        }
    }
}

async fn spoil(client: Client, fault: LinkFault, lasting: Duration) {
    match fault {
        LinkFault::Cut => client.sever(),
        LinkFault::Stall => client.relay().stall(),
        LinkFault::Delay => client.relay().delay(lasting / 8),
        LinkFault::Swallow => client.relay().swallow(),
        LinkFault::LoseReplies => client.relay().lose_replies(3),
    }
    sleep(lasting).await;
    client.restore();
}

async fn take_turns(
    task: usize,
    client: Client,
    request: Request,
    mut values: mpsc::UnboundedReceiver<(u64, Option<u64>)>,
) {
    loop {
        let asked = now();
        let Ok(guard) = client.lock(&request).await else {
            sleep(Duration::from_millis(20)).await;
            continue;
        };
        // The clock is read before the guard is asked, so the promise is not overstated.
        let promise = || Some((now(), guard.valid_for())).filter(|(_, left)| !left.is_zero());
        let Some((from, left)) = promise() else { continue };
        let (token, mut to) = (guard.token().get(), from + left);
        say(&Report::Granted { token, asked, from, to });
        say(&Report::Read { task, token });
        // An answer with another token was meant for a worker that this one has replaced.
        let value = loop {
            match values.recv().await {
                Some((answered, value)) if answered == token => break value,
                Some(_) => {}
                None => return,
            }
        };
        if let Some(value) = value {
            // The guard is not checked again: after a pause, only the token stops this write.
            say(&Report::Write { token, value: value + 1 });
        }
        to = promise().map_or(to, |(at, left)| to.max(at + left));
        say(&Report::Leaving { token, at: now(), to });
        if token % 4 == 0 {
            guard.release().await.ok();
        }
    }
}
