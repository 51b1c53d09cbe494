//! The history checker finds each kind of violation, and none in a sound history.

use std::time::Duration;

use conformance_tests::faults::{Grant, History, Sighting, Span, Violation};

fn span(from: u64, to: u64) -> Span {
    Span { from: Duration::from_secs(from), to: Duration::from_secs(to) }
}

fn grant(token: u64, asked: u64, from: u64) -> Grant {
    Grant { token, asked: Duration::from_secs(asked), valid: span(from, from + 2) }
}

fn check(spoil: impl FnOnce(&mut History)) -> Vec<Violation> {
    let mut history = History {
        grants: vec![grant(10, 0, 1), grant(20, 1, 3), grant(30, 1, 5)],
        sightings: vec![Sighting { at: Duration::from_secs(2), waiters: vec![30] }],
        writes: vec![1, 2, 3],
        span: span(0, 8),
        ..History::default()
    };
    spoil(&mut history);
    history.check(Duration::from_secs(5))
}

#[test]
fn a_sound_history_passes() {
    assert_eq!(check(|_| {}), []);
}

#[test]
fn overlap() {
    assert!(matches!(check(|h| h.grants[0].valid = span(1, 4))[..], [Violation::Overlap(..)]));
}

#[test]
fn token_order() {
    assert!(matches!(check(|h| h.grants[1].token = 10)[..], [Violation::TokenOrder(..)]));
}

#[test]
fn overtaking() {
    assert!(matches!(check(|h| h.grants[1] = grant(20, 3, 3))[..], [Violation::Overtaken(..)]));
}

#[test]
fn lost_update() {
    assert_eq!(check(|h| h.writes = vec![1, 2, 2]), [Violation::LostUpdate { due: 3, written: 2 }]);
}

#[test]
fn a_stall_needs_a_fault_to_excuse_it() {
    assert_eq!(check(|h| h.span = span(0, 20)), [Violation::Stall(span(5, 20))]);
    let excused =
        |h: &mut History| (h.span, h.faults) = (span(0, 20), vec![(String::new(), span(6, 16))]);
    assert_eq!(check(excused), []);
}
