//! A holder hears of its loss before anyone else is granted.

use std::{convert::Infallible, time::Duration};

use futures_util::FutureExt;
use lock_core::{Error, Loss, RunError, Token, prelude::*};
use tokio::time::sleep;

use crate::{Case, Client};

pub async fn loss_comes_before_the_successor(case: Case) {
    check_loss_comes_first(&case, Client::sever).await;
}

pub(super) async fn check_loss_comes_first(case: &Case, cut_off: impl Fn(&Client)) {
    let [a, b] = case.clients().await;
    let guard = case.hold(&a, case.brief()).await;
    let waiter = case.enqueue(&b, case.request()).await;
    // On a task of its own it must be woken, and cannot just be found ready by this one's polling.
    let lost = tokio::spawn(guard.lost());
    cut_off(&a);
    let next = case.within(case.expired(), "the successor's grant", waiter.end()).await;
    assert!(!guard.is_held(), "the successor was granted within the first holder's lease");
    assert!(lost.is_finished(), "the successor was granted before lost() fired");
    assert_eq!(guard.valid_for(), Duration::ZERO);
    assert!(next.is_ok_and(|next| next.token() > guard.token()));
}

pub async fn a_stale_holder_cannot_touch_its_successor(case: Case) {
    let [a, b, c] = case.clients().await;
    let stale = case.hold(&a, case.brief()).await;
    a.sever();
    let next = case.within(case.expired(), "the successor's grant", b.lock(case.request())).await;
    let next = next.expect("the successor is granted");
    a.restore();
    // A release that never reached the store would prove nothing, so the link must work first.
    let witness = a.lock(case.request_for("witness"));
    let witness = case.within(case.expired() * 2, "a grant after the outage", witness).await;
    let witness = witness.expect("the stale holder's client reconnects");
    sleep(case.scale.lease / 2).await;
    assert!(!stale.is_held(), "a lost guard came back");
    assert!(
        matches!(stale.release().await, Err(Error::Lost { .. })),
        "its release reports the loss"
    );
    drop(witness);
    a.close().await.expect("the stale holder's leave is delivered");
    let witness = c.status(&case.key("witness")).await.expect("status answers");
    assert!(witness.is_free(), "close returned before the releases were delivered: {witness:?}");
    case.assert_busy(&c, "the stale holder's release must not free its successor's lock").await;
    next.release().await.expect("the successor held the lock throughout");
}

pub async fn one_failed_renewal_is_survived(case: Case) {
    let a = case.client().await;
    let guard = case.hold(&a, case.brief()).await;
    a.sever();
    case.promptly("the validity running down", guard.expiring(case.scale.lease / 2)).await;
    a.restore();
    sleep(case.scale.lease * 5).await;
    guard.check().expect("a later renewal keeps the lock");
}

pub async fn revoking_ends_a_hold(case: Case) {
    let [a, b] = case.clients().await;
    let guard = case.hold(&a, case.brief()).await;
    let waiter = case.enqueue(&b, case.request()).await;
    for unknown in [0, guard.token().get() - 1, u64::MAX] {
        assert!(!b.revoke(guard.key(), Token::new(unknown)).await.expect("revoke answers"));
    }
    assert!(guard.is_held());
    assert_eq!(b.revoke_holders(guard.key()).await.expect("revoke answers"), [guard.token()]);
    // The guard is not dropped, so the key moves on when its lease runs out.
    let next = case.within(case.expired(), "the grant after a revocation", waiter.end()).await;
    assert!(matches!(guard.check(), Err(Error::Lost { loss: Loss::Revoked, .. })));
    assert!(next.is_ok() && guard.lost().now_or_never().is_some());
}

pub async fn revoking_ends_a_wait(case: Case) {
    let [a, b] = case.clients().await;
    let guard = case.hold(&a, case.request()).await;
    let waiter = case.enqueue(&b, case.brief()).await;
    let token = a.status(guard.key()).await.expect("status answers").waiters[0].token;
    assert!(a.revoke(guard.key(), token).await.expect("revoke answers"));
    let ended = case.within(case.expired(), "the end of a revoked wait", waiter.end()).await;
    assert!(matches!(ended, Err(Error::Lost { loss: Loss::Revoked, .. })), "got {ended:?}");
    assert!(guard.is_held());
}

pub async fn with_lock_cancels_its_body_on_loss(case: Case) {
    let a = case.client().await;
    let run = a.with_lock(case.brief(), async |_| {
        a.sever();
        std::future::pending::<Result<(), Infallible>>().await
    });
    let ended = case.within(case.expired(), "the end of a body whose lock was lost", run).await;
    assert!(matches!(ended, Err(RunError::Lock(Error::Lost { .. }))), "got {ended:?}");
}

pub async fn a_blocked_runtime_keeps_the_lock(case: Case) {
    let blocked = async move {
        let a = case.client().await;
        let guard = case.hold(&a, case.brief()).await;
        std::thread::sleep(case.scale.lease * 2 + case.scale.overstay);
        guard.check().expect("renewals go on while the holder blocks its runtime's only thread");
        guard.release().await.expect("a held guard releases");
    };
    super::cleanup::on_own_runtime(blocked).await;
}
