//! What a backend supplies to the [engine](crate::engine).
//!
//! A key is a queue of leased [`Ticket`]s. A ticket is grantable when its weight and all the
//! weights ahead of it fit the key's capacity. A [`Store`] applies [`Op`]s to such queues, and
//! [`Queue`] is the reference for what each one does. A database that offers only a read and a
//! compare-and-set implements [`CasStore`] instead.

mod cas;
mod op;
mod queue;
mod record;
mod store_clock;
mod ticket;
mod wakeup;

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use async_trait::async_trait;
pub use cas::{Cas, CasStore, Read, Record, Swap};
pub use op::{Join, Op, Outcome, Waiting};
pub use queue::{Now, Queue};
pub use ticket::{ClientId, Snapshot, Ticket, TicketId};
pub use wakeup::{Wakeup, WakeupKind};

pub use crate::engine::Wakeups;
use crate::{StoreError, limits};

/// One key's outcomes, one for each of its operations in order, or that key's failure.
pub type Reply = Result<Vec<Outcome>, StoreError>;

/// The queues of one database, as one client reaches them.
///
/// The engine drops a call's future when it runs out of patience, and then sends the same
/// operations again. A connection that was in use at that moment should not be used again.
#[async_trait]
pub trait Store: Send + Sync + 'static {
    /// What this store can do. It is read once.
    fn profile(&self) -> Profile {
        Profile::default()
    }

    /// Applies a batch, and gives one reply for each of its keys, in order.
    ///
    /// # Obligations
    /// - Apply one key's operations in order, with no other client's in between.
    /// - Remove the key's expired tickets first, and grant only what their removal makes room for.
    /// - Judge time by the store's clock, read no earlier than the call began.
    /// - Make every change durable before replying, unless it is a leave that says otherwise.
    /// - After an error the operations may or may not have been applied. Either is fine.
    async fn apply(&self, batch: &Batch) -> Result<Vec<Reply>, StoreError>;

    /// Reads one key's queue, with every acknowledged change in it. An unknown key is empty.
    async fn queue(&self, key: &str) -> Result<Snapshot, StoreError>;

    /// Reads the queue of every key that starts with `prefix`, in any order.
    async fn queues(&self, prefix: &str) -> Result<Vec<Snapshot>, StoreError>;

    /// Subscribes to `client`'s wake-ups, calls [`Wakeups::ready`], and delivers them until the
    /// channel fails or falls silent. The engine calls it when it first has to wait, and again
    /// after each error. `Ok` means that this store cannot push. Waiters poll whenever no channel
    /// is ready.
    async fn listen(&self, _client: ClientId, _wakeups: &Wakeups) -> Result<(), StoreError> {
        Ok(())
    }

    /// Removes what is stored for keys that are no longer in use, without letting their tokens
    /// restart. The engine calls it as often as [`Profile::tidy_every`] says.
    async fn tidy(&self) -> Result<(), StoreError> {
        Ok(())
    }
}

/// Everything that one client has ready to send.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Batch {
    /// Whose tickets these are, and so who gets their wake-ups.
    pub client: ClientId,
    /// Distinct keys, in no order. The client has no other batch in flight for any of them.
    pub keys: Vec<KeyOps>,
    /// How long the engine waits for the reply.
    pub patience: Duration,
}

impl Batch {
    /// A batch, for a store that passes work on to another.
    pub fn new(client: ClientId, keys: Vec<KeyOps>, patience: Duration) -> Self {
        Self { client, keys, patience }
    }
}

/// The operations on one key.
#[derive(Clone, Debug)]
pub struct KeyOps {
    /// The key.
    pub key: Arc<str>,
    /// At least one operation.
    pub ops: Vec<Op>,
}

/// What a store can do, and how it likes to be called. Start from the default and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Profile {
    /// The leases that it accepts, which also bound minimum holds, detaches and extensions.
    pub leases: RangeInclusive<Duration>,
    /// Whether a leaving guard may pass the lock straight to the next ticket of its own client.
    pub hand_over: bool,
    /// Whether it offers plain exclusive guards only: no sharing, minimum hold or detaching.
    pub exclusive_only: bool,
    /// The most keys in one batch.
    pub batch_keys: usize,
    /// The most batches of requests in flight. Renewals may have as many again.
    pub batches: usize,
    /// How long a healthy store may take. A shorter timeout still waits this long for its one try.
    pub slow_answer: Duration,
    /// Whether `apply` finishes without ever waiting, so that callers can run it in place.
    pub immediate: bool,
    /// How long after a client's activity [`Store::tidy`] is called, or `None` for never.
    pub tidy_every: Option<Duration>,
    /// The queue limit with its unit, for the error that a refused join gets.
    pub queue_limit: String,
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            leases: limits::SHORTEST_LEASE..=limits::LONGEST_LEASE,
            hand_over: true,
            exclusive_only: false,
            batch_keys: 128,
            batches: 2,
            slow_answer: Duration::from_millis(500),
            immediate: false,
            tidy_every: None,
            queue_limit: format!("{} tickets", limits::QUEUE_TICKETS),
        }
    }
}

/// A duration in microseconds, the unit of every stored time, saturating at `u64::MAX`.
pub fn micros(duration: Duration) -> u64 {
    duration.as_secs().saturating_mul(1_000_000).saturating_add(duration.subsec_micros().into())
}
