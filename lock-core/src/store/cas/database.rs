//! What a compare-and-set database supplies.

use std::time::Duration;

use async_trait::async_trait;

use crate::{
    StoreError,
    store::{Capabilities, Tuning},
};

/// A database that keeps one versioned value for each key. [`Cas`](super::Cas) makes it a
/// [`Store`](crate::store::Store).
#[async_trait]
pub trait CasStore: Send + Sync + 'static {
    /// Changes what [`Cas`](super::Cas) tells the engine, for example to narrow the range of leases.
    fn adjust(&self, _capabilities: &mut Capabilities, _tuning: &mut Tuning) {}

    /// How far apart the clocks that [`read`](Self::read) reports may be, if there are several.
    /// Every deadline is that much later.
    fn clock_skew(&self) -> Duration {
        Duration::ZERO
    }

    /// Reads a key's record and the store's time, also when there is no record. It must show every
    /// acknowledged write, and no write that could still be undone.
    async fn read(&self, key: &str) -> Result<Read, StoreError>;

    /// Replaces the record, or with `None` removes it, if and only if its version is `expected`.
    /// An `expected` of `None` means that there is no record.
    ///
    /// The step must be atomic, and durable before it returns [`Swap::Applied`]. If the outcome is
    /// unknown, return an error. A database with time-to-live may drop the new record after
    /// `keep_for`, and then needs no [`tidy_every`](Tuning::tidy_every).
    async fn compare_and_set(
        &self,
        key: &str,
        expected: Option<i64>,
        new: Option<&Record>,
        keep_for: Duration,
    ) -> Result<Swap, StoreError>;

    /// Reads the record of every key that starts with `prefix`, in any order.
    async fn scan(&self, prefix: &str) -> Result<Vec<(String, Read)>, StoreError>;
}

/// What is stored for a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// Different for each write, and in no order.
    pub version: i64,
    /// The queue, never empty. It starts with its own format version.
    pub state: Vec<u8>,
}

/// A key's record, and when it was read.
#[derive(Clone, Debug)]
pub struct Read {
    /// The store's time, in microseconds since 1970.
    pub now: u64,
    /// The record, if there is one.
    pub record: Option<Record>,
}

/// The outcome of a compare-and-set.
#[derive(Clone, Debug)]
pub enum Swap {
    /// The record was replaced.
    Applied,
    /// The version was another. Giving the record that was found, if the database returns it,
    /// saves a read.
    Refused(Option<Record>),
}
