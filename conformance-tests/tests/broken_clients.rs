//! The suite must bite on a client's flaws too, which no store behind the engine can have.

mod plain;

use conformance_tests::Suite;
use parking_lot::Mutex;
use plain::{Flaw, Plain};

/// Memory is counted for the whole process, so the tests take turns.
static TURN: Mutex<()> = Mutex::new(());

/// `without_engine.rs` shows that the same backend passes without the flaw.
fn assert_caught(flaw: Flaw, case: &str, complaint: &str) {
    conformance_tests::count_allocations!();
    let _turn = TURN.lock();
    let ended = Suite::new("broken", Plain::new(flaw)).run_case(case);
    let failure = ended.expect_err("the flaw went unnoticed");
    assert!(failure.contains(complaint), "{failure}");
}

const CYCLES: &str = "cleanup::many_cycles_leave_nothing";
const OUTLIVES: &str = "cleanup::a_client_outlives_its_runtime";

#[test]
fn eight_bytes_leaked_on_each_cycle() {
    assert_caught(Flaw::LeaksOnEachCycle, CYCLES, "does not level off with cycles on one key");
}

#[test]
fn a_client_that_remembers_every_key() {
    assert_caught(Flaw::RemembersEveryKey, CYCLES, "does not level off with cycles on new keys");
}

#[test]
fn renewals_that_end_with_the_runtime() {
    assert_caught(Flaw::RenewsOnItsRuntime, OUTLIVES, "renewals go on");
}

#[test]
fn releases_that_end_with_the_runtime() {
    assert_caught(Flaw::ReleasesOnItsRuntime, OUTLIVES, "the grant after the drop");
}

#[test]
fn requests_that_end_with_the_runtime() {
    assert_caught(Flaw::AsksOnItsRuntime, OUTLIVES, "a free key is granted");
}

#[test]
fn a_close_that_hides_an_undelivered_release() {
    assert_caught(
        Flaw::CloseHidesFailure,
        "cleanup::close_reports_an_undelivered_release",
        "close must report",
    );
}

#[test]
fn a_stale_release_that_arrives_after_close() {
    assert_caught(
        Flaw::ReleasesAnyoneOnceReconnected,
        "loss::a_stale_holder_cannot_touch_its_successor",
        "must not free",
    );
}
