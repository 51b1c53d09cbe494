//! The locks that fairlock is compared with, each on its best reasonable settings.

mod cassandra;
mod memory;
mod postgres;
mod redis;

use std::time::Duration;

pub use cassandra::TwoStatements;
pub use memory::Mutexes;
pub use postgres::{Advisory, CONNECTIONS, LeaseRow};
pub use redis::Rslock;

/// How long a polling peer waits after a refusal.
const RETRY: Duration = Duration::from_millis(10);
const LEASE: Duration = fairlock::limits::DEFAULT_LEASE;
