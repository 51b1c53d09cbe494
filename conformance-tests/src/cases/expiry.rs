//! The dead are gone after one lease, and the living never.

use std::time::Instant;

use lock_core::{Error, Loss, prelude::*};
use tokio::time::sleep;

use crate::{Case, Pending};

pub async fn a_dead_holder_is_gone_after_one_lease(case: Case) {
    let [a, b] = case.clients().await;
    let guard = case.hold(&a, case.brief()).await;
    // Its own renewals are too rare to explain a timely grant.
    let waiter = case.enqueue(&b, case.request()).await;
    a.sever();
    let next = case.within(case.expired(), "the grant after a dead holder", waiter.end()).await;
    assert!(!guard.is_held(), "the successor was granted within the first holder's lease");
    assert!(next.expect("the waiter is granted").token() > guard.token());
}

pub async fn dead_waiters_cost_one_lease(case: Case) {
    let [a, dead, b] = case.clients().await;
    let guard = case.hold(&a, case.request()).await;
    let _doomed: Vec<_> = (0..50).map(|_| Pending::start(&dead, case.brief())).collect();
    case.until_status(&a, guard.key(), "50 waiters", |status| status.waiters.len() == 50).await;
    let waiter = case.enqueue(&b, case.request()).await;
    dead.sever();
    drop(guard);
    let next = case.within(case.expired(), "the grant after 50 dead waiters", waiter.end()).await;
    assert!(next.is_ok_and(|guard| guard.is_held()));
}

/// The dead ticket is neither the holder nor the waiter's neighbour when the waiter arrives.
pub async fn a_short_lease_ahead_is_noticed(case: Case) {
    let [a, dead, b] = case.clients().await;
    let guard = case.hold(&a, case.request()).await;
    let _doomed = case.enqueue(&dead, case.brief()).await;
    let between = case.enqueue(&a, case.request()).await;
    let waiter = case.enqueue(&b, case.request()).await;
    dead.sever();
    drop((between, guard));
    let next = case.within(case.expired(), "the grant after a dead waiter", waiter.end()).await;
    assert!(next.is_ok_and(|guard| guard.is_held()));
}

pub async fn renewals_keep_holder_and_waiter(case: Case) {
    let [a, b] = case.clients().await;
    let guard = case.hold(&a, case.brief()).await;
    let waiter = case.enqueue(&b, case.brief()).await;
    let place = a.status(guard.key()).await.expect("status answers").waiters[0].token;
    sleep(case.scale.lease * 3 + case.scale.overstay).await;
    guard.check().expect("a holder whose renewals arrive keeps the lock");
    case.still_waiting("the holder is alive", &[&waiter]).await;
    drop(guard);
    assert_eq!(
        case.granted("the waiter's grant", waiter).await.token(),
        place,
        "it kept its ticket"
    );
}

pub async fn a_removed_waiter_joins_again(case: Case) {
    let [a, b] = case.clients().await;
    let guard = case.hold(&a, case.request()).await;
    let waiter = case.enqueue(&b, case.brief().timeout(case.expired() * 20)).await;
    b.sever();
    sleep(case.scale.lease + case.scale.overstay).await;
    case.until_status(&a, guard.key(), "the dead waiter gone", |status| status.waiters.is_empty())
        .await;
    b.restore();
    let back = async {
        while a.status(guard.key()).await.expect("status answers").waiters.len() != 1 {
            sleep(case.scale.lease / 20).await;
        }
    };
    case.within(case.expired(), "the waiter back in the queue", back).await;
    drop(guard);
    assert!(case.granted("the returned waiter's grant", waiter).await.is_held());
}

pub async fn a_hold_ends_at_its_expiry(case: Case) {
    let [a, b] = case.clients().await;
    let (expiry, asked) = (case.scale.lease * 2, Instant::now());
    let guard = case.hold(&a, case.brief().expiry(expiry)).await;
    let warned = guard.expiring(case.scale.lease / 4);
    let next = Pending::start(&b, case.request());
    case.within(expiry, "a warning before the expiry", warned).await;
    assert!(asked.elapsed() > case.scale.lease, "the warning came early");
    let next = case.within(case.expired(), "the grant after an expiry", next.end()).await;
    assert!(next.is_ok() && asked.elapsed() >= expiry, "granted after {:?}", asked.elapsed());
    assert!(matches!(guard.release().await, Err(Error::Lost { loss: Loss::Expired, .. })));
}
