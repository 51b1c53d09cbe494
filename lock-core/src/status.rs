use std::time::Duration;

use crate::{Mode, Token};

/// Who holds a key and who waits for it, in queue order.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KeyStatus {
    /// The key.
    pub key: String,
    /// The tickets that are granted.
    pub holders: Vec<TicketStatus>,
    /// The tickets that wait, next in line first.
    pub waiters: Vec<TicketStatus>,
}

impl KeyStatus {
    /// A report on `key`.
    pub fn new(key: String, holders: Vec<TicketStatus>, waiters: Vec<TicketStatus>) -> Self {
        Self { key, holders, waiters }
    }

    /// Whether nobody holds the key or waits for it.
    pub fn is_free(&self) -> bool {
        self.holders.is_empty() && self.waiters.is_empty()
    }
}

/// One holder or waiter.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TicketStatus {
    /// The token that its guard has or will have.
    pub token: Token,
    /// How it shares the key.
    pub mode: Mode,
    /// The name of the host that asked.
    pub host: String,
    /// The id of the process that asked.
    pub pid: u32,
    /// The request's metadata, empty if it had none.
    pub metadata: String,
    /// How long ago it joined the queue.
    pub age: Duration,
    /// How long the store keeps it if no renewal arrives.
    pub lease_left: Duration,
    /// Whether it was revoked. It keeps its place until its owner leaves or its lease runs out.
    pub revoked: bool,
}

impl TicketStatus {
    /// A report with the other fields empty, for a backend to fill in.
    pub fn new(token: Token, mode: Mode) -> Self {
        Self {
            token,
            mode,
            host: String::new(),
            pid: 0,
            metadata: String::new(),
            age: Duration::ZERO,
            lease_left: Duration::ZERO,
            revoked: false,
        }
    }
}
