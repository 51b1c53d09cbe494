//! Faults on the wire between one client and the server.

use std::time::Duration;

use futures_util::future::join_all;
use lock_core::prelude::*;
use tokio::{runtime::Handle, time::sleep};

use super::{cleanup::on_own_runtime, errors::check_outage, loss::check_loss_comes_first};
use crate::{Case, Client, Pending, Relay};

pub async fn silence_is_noticed_before_the_successor(case: Case) {
    check_loss_comes_first(&case, |client| client.relay().stall()).await;
}

pub async fn a_silent_store_is_never_busy(case: Case) {
    check_outage(&case, |client| client.relay().stall()).await;
}

pub async fn a_silent_connection_is_replaced(case: Case) {
    let (a, lease) = (case.client().await, case.scale.lease * 3);
    let guard = case.hold(&a, case.request().lease(lease)).await;
    sleep(lease / 2).await;
    a.relay().swallow();
    sleep(lease + case.scale.lease).await;
    guard.check().expect("a renewal is sent again on a new connection");
}

pub async fn a_lost_reply_leaves_one_ticket(case: Case) {
    let [a, b] = case.clients().await;
    let lease = case.scale.lease * 3;
    let patiently = async |what, future| case.within(case.expired(), what, future).await;
    drop(case.hold(&a, case.request_for("warm-up")).await);
    sleep(case.scale.prompt / 10).await;

    a.relay().lose_replies(1);
    let guard: Guard = patiently("a grant after a lost reply", a.lock(case.request().lease(lease)))
        .await
        .expect("a join is sent again");
    let status = b.status(guard.key()).await.expect("status answers");
    assert!(status.holders.len() == 1 && status.waiters.is_empty(), "{status:#?}");

    sleep(lease / 2).await;
    a.relay().lose_replies(1);
    sleep(lease).await;
    guard.check().expect("a renewal is sent again");

    let waiter = case.enqueue(&b, case.request()).await;
    a.relay().lose_replies(1);
    guard.release().await.expect("a leave is sent again");
    let next = case.granted("the grant after the release", waiter).await;
    case.assert_busy(&a, "a repeated leave must not free the successor's lock").await;
    assert!(next.is_held());
}

pub async fn a_stuck_renewal_does_not_outlive_release(case: Case) {
    let [a, b] = case.clients().await;
    let guard = case.hold(&a, case.brief()).await;
    sleep(case.scale.lease / 2).await;
    a.relay().stall();
    case.within(case.expired(), "a renewal that is stuck", guard.expiring(case.scale.lease / 2))
        .await;
    drop(guard);
    a.relay().restore();
    case.until_free(&b).await;

    sleep(case.scale.lease).await;
    let sent = a.relay().bytes_sent();
    sleep(case.scale.lease).await;
    assert_eq!(a.relay().bytes_sent(), sent, "a client with no tickets went on sending");
    case.until_free(&b).await;
}

/// A first wait is when a client subscribes. The slow link stretches that, and the release falls
/// at a different point of it each time.
pub async fn a_release_during_subscription_is_seen(case: Case) {
    let a = case.client().await;
    for step in 0..6 {
        let (b, guard) = (case.client().await, case.hold(&a, case.request()).await);
        b.relay().delay(Duration::from_millis(5));
        let waiter = Pending::start(&b, case.request());
        case.until_status(&a, guard.key(), "a waiter", |status| !status.waiters.is_empty()).await;
        sleep(Duration::from_millis(15) * step).await;
        drop(guard);
        case.granted("the waiter's grant", waiter)
            .await
            .release()
            .await
            .expect("a held guard releases");
    }
}

pub async fn a_dead_wakeup_channel_is_replaced(case: Case) {
    let [a, b] = case.clients().await;
    for spoil in [Relay::cut_marked, Relay::swallow_marked, |_: &Relay| ()] {
        let guard = case.hold(&a, case.request()).await;
        let waiter = case.enqueue(&b, case.request()).await;
        until_pushed(&case, &b).await;
        spoil(b.relay());
        drop(guard);
        let granted =
            case.within(case.scale.long_lease / 2, "a grant with no wake-up", waiter.end()).await;
        granted.expect("the waiter is granted").release().await.expect("a held guard releases");
    }
}

/// The client was made on one runtime, which then blocks, and its waiter is on another.
pub async fn a_blocked_runtime_holds_up_no_wakeup(case: Case) {
    let (a, inner, outer) = (case.client().await, case.clone(), Handle::current());
    let guard = case.hold(&a, case.request()).await;
    let granted = on_own_runtime(async move {
        let b = inner.client().await;
        let waiter = {
            let _elsewhere = outer.enter();
            Pending::start(&b, inner.request())
        };
        until_pushed(&inner, &b).await;
        drop(guard);
        std::thread::sleep(inner.scale.prompt);
        waiter.has_ended()
    });
    assert!(granted.await, "the grant waited for the blocked runtime");
}

/// Waits until a waiting client has a wake-up channel, and has stopped polling.
async fn until_pushed(case: &Case, client: &Client) {
    let quiet = async {
        loop {
            let sent = client.relay().bytes_sent();
            sleep(Duration::from_millis(700)).await;
            if client.relay().connections().1 > 0 && client.relay().bytes_sent() == sent {
                return;
            }
        }
    };
    case.within(case.scale.long_lease, "a waiter that listens and does not poll", quiet).await;
}

pub async fn connections_do_not_grow(case: Case) {
    let a = case.client().await;
    let requests: Vec<_> = (0..200).map(|n| case.request_for(&n.to_string())).collect();
    let guards = join_all(requests.iter().map(|request| a.lock(request))).await;
    let _waiters: Vec<_> =
        requests.iter().map(|request| Pending::start(&a, request.clone())).collect();
    join_all(requests.iter().map(|request| a.status(request.key()))).await;
    until_pushed(&case, &a).await;
    let (open, _) = a.relay().connections();
    assert!(guards.iter().all(Result::is_ok) && open <= 8, "{open} connections for 400 tickets");
}

/// The round trip is about as long as a client waits before it sends a batch again.
pub async fn a_slow_link_gives_a_grant_or_an_error(case: Case) {
    let [a, b] = case.clients().await;
    a.relay().delay(case.scale.lease * 3 / 20);
    let ended =
        case.within(case.expired() * 2, "an end to the request", a.lock(case.brief())).await;
    assert!(matches!(ended, Ok(_) | Err(lock_core::Error::Store { .. })), "got {ended:?}");
    drop(ended);
    let next = case.within(case.expired() * 2, "the next grant", b.lock(case.request())).await;
    assert!(next.is_ok());
}

pub async fn a_short_lease_does_not_hurt_a_long_one(case: Case) {
    let (a, lease) = (case.client().await, case.scale.lease * 3);
    let guard = case.hold(&a, case.request().lease(lease)).await;
    a.relay().delay(Duration::from_millis(60));
    let tried = a.try_lock(case.request().expiry(Duration::from_millis(100))).await;
    assert!(!matches!(tried, Ok(Some(_))), "two holders");
    sleep(lease * 3 / 2).await;
    guard.check().expect("a holder's renewals get the time that its own lease allows");
}
