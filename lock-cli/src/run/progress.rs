//! Telling a person at a terminal what the wait is for.

use std::{
    convert::Infallible,
    io::{self, IsTerminal},
    time::Duration,
};

use fairlock::{DistributedLock, KeyStatus, Locks, TicketStatus};
use tokio::time::sleep;

use crate::output::say;

/// Prints a line whenever the holder or our place in the queue has changed. It never completes.
pub async fn show(locks: &Locks, key: &str) -> Infallible {
    if !io::stderr().is_terminal() {
        return std::future::pending().await;
    }
    let mut shown = None;
    sleep(Duration::from_millis(300)).await;
    loop {
        // If the store is failing, the wait itself says so.
        let line = locks.status(key).await.ok().and_then(|status| describe(&status));
        if let Some(line) = line.filter(|line| Some(line) != shown.as_ref()) {
            say(&line);
            shown = Some(line);
        }
        sleep(Duration::from_secs(1)).await;
    }
}

fn describe(status: &KeyStatus) -> Option<String> {
    let host = gethostname::gethostname().to_string_lossy().replace(' ', "-");
    let is_ours = |ticket: &TicketStatus| ticket.pid == std::process::id() && ticket.host == host;
    let place = status.waiters.iter().rposition(is_ours)? + 1;
    let mut line = format!("waiting for key {:?}, number {place} in the queue", status.key);
    if let [holder, others @ ..] = &status.holders[..] {
        line += &format!("; held by {} pid {}", holder.host, holder.pid);
        if !holder.metadata.is_empty() {
            line += &format!(" ({})", holder.metadata);
        }
        if !others.is_empty() {
            line += &format!(" and {} more", others.len());
        }
    }
    Some(line)
}
