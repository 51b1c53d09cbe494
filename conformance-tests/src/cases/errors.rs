//! Busy, timed out and unreachable are different answers.

use std::time::{Duration, Instant};

use lock_core::{Error, Result, prelude::*};
use tokio::time::sleep;

use crate::{Case, Client, Pending};

pub async fn a_wait_times_out(case: Case) {
    let [a, b] = case.clients().await;
    let guard = case.hold(&a, case.request().timeout(Duration::ZERO)).await;
    for timeout in [Duration::ZERO, Duration::from_nanos(1), Duration::from_millis(300)] {
        let (asked, wait) = (Instant::now(), b.lock(case.request().timeout(timeout)));
        let ended = case.within(timeout + case.scale.prompt, "a timeout", wait).await;
        assert!(
            matches!(&ended, Err(Error::Timeout { key, .. }) if key == guard.key()),
            "got {ended:?}"
        );
        assert!(asked.elapsed() >= timeout, "timed out after only {:?}", asked.elapsed());
    }
    case.until_status(&a, guard.key(), "no waiter left", |status| status.waiters.is_empty()).await;
}

pub async fn an_outage_is_never_busy(case: Case) {
    check_outage(&case, Client::sever).await;
}

pub(super) async fn check_outage(case: &Case, cut_off: impl Fn(&Client)) {
    let (a, key) = (case.client().await, case.key("key"));
    cut_off(&a);
    let (tried, timed, status) = tokio::join!(
        case.within(case.expired(), "try_lock's error", a.try_lock(case.brief())),
        case.within(
            case.expired(),
            "lock's error",
            a.lock(case.request().timeout(case.scale.lease))
        ),
        case.within(Duration::from_secs(30), "status's error", a.status(&key)),
    );
    assert_store_error(tried);
    assert_store_error(timed);
    assert_store_error(status);
}

fn assert_store_error(result: Result<impl std::fmt::Debug>) {
    assert!(matches!(result, Err(Error::Store { .. })), "expected a store error, got {result:?}");
}

pub async fn a_short_outage_is_ridden_out(case: Case) {
    let a = case.client().await;
    a.sever();
    let request = Pending::start(&a, case.request());
    sleep(case.scale.lease / 2).await;
    a.restore();
    let granted = case.within(case.expired(), "a grant after the outage", request.end()).await;
    assert!(granted.expect("a short outage is no error").is_held());
}

pub async fn a_long_outage_is_reported(case: Case) {
    let [a, b] = case.clients().await;
    let _guard = case.hold(&a, case.request()).await;
    let waiter = case.enqueue(&b, case.brief()).await;
    let severed = Instant::now();
    b.sever();
    assert_store_error(
        case.within(case.expired() + case.scale.lease, "an error", waiter.end()).await,
    );
    assert!(severed.elapsed() > case.scale.lease / 2, "it gave up after {:?}", severed.elapsed());
}
