//! What a backend supplies to the [engine](crate::engine).
//!
//! A key is a queue of leased [`Ticket`]s. A ticket is grantable when its weight and all the
//! weights ahead of it fit the key's capacity. A [`Store`] applies [`Op`]s to such queues, and
//! [`Queue`] is the reference for what each one does. A database that offers only a read and a
//! compare-and-set implements [`CasStore`] instead.

mod cas;
mod interface;
mod op;
mod queue;
mod settings;
mod ticket;
mod wakeup;

use std::time::Duration;

pub use cas::{Cas, CasStore, Changes, Cleanup, Read, Record, Scan, Swap, Write};
pub use interface::{Batch, KeyOps, Reply, ServerId, Store};
pub use op::{Join, Op, Outcome, Waiting};
pub use queue::{Now, Queue};
pub use settings::{Capabilities, QueueLimit, Tuning};
pub use ticket::{ClientId, Snapshot, Ticket, TicketId};
pub use wakeup::{Listener, Wakeup, WakeupKind, Wakeups};

/// A duration in microseconds, the unit of every stored time, saturating at `u64::MAX`.
pub fn micros(duration: Duration) -> u64 {
    duration.as_secs().saturating_mul(1_000_000).saturating_add(duration.subsec_micros().into())
}

/// The time between two renewals. A third leaves time for two more tries.
pub(crate) fn renewal_interval(lease: Duration) -> Duration {
    lease / 3
}
