//! The suite on a backend that implements `DistributedLock` and `Hold` by itself.

mod plain;

use conformance_tests::Suite;
use plain::{Flaw, Plain};

fn main() {
    conformance_tests::count_allocations!();
    conformance_tests::run([Suite::new("plain", Plain::new(Flaw::None))]);
}
