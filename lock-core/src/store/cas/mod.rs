//! A [`Store`](super::Store) made from a read, a compare-and-set and a scan.

mod attempts;
mod cache;
mod changes;
mod combiner;
mod database;
mod decision;
mod record;
mod store;
mod store_clock;

pub use changes::Changes;
pub use database::{CasStore, Cleanup, Read, Record, Scan, Swap, Write};
pub use store::Cas;
