//! What users' own tests rely on: the paused clock, and the controls.

use std::time::Duration;

use lock_core::{Error, Loss, prelude::*};
use lock_memory::{MemoryLocks, MemoryStore};
use tokio::time::{Instant, sleep};

const HOUR: Duration = Duration::from_secs(3600);

#[tokio::test(start_paused = true)]
async fn renewals_and_timeouts_follow_the_paused_clock() {
    let (locks, started) = (MemoryLocks::new(), Instant::now());
    let guard = locks.lock("key").await.unwrap();
    let waited = locks.lock(Request::new("key").timeout(HOUR)).await;
    assert!(matches!(waited, Err(Error::Timeout { .. })) && guard.is_held());
    assert_eq!(started.elapsed().as_secs(), HOUR.as_secs());
}

#[tokio::test(start_paused = true)]
async fn an_expiry_frees_the_key_on_time() {
    let (locks, started) = (MemoryLocks::new(), Instant::now());
    let first = locks.lock(Request::new("key").expiry(HOUR)).await.unwrap();
    let _second = locks.lock("key").await.unwrap();
    assert!(matches!(first.check(), Err(Error::Lost { loss: Loss::Expired, .. })));
    assert_eq!(started.elapsed().as_secs(), HOUR.as_secs());
}

#[tokio::test(start_paused = true)]
async fn another_thread_sees_the_paused_clock() {
    let locks = MemoryLocks::new();
    let guard = locks.lock(Request::new("key").expiry(2 * HOUR)).await.unwrap();
    sleep(HOUR).await;
    let here = guard.valid_for();
    assert_eq!(std::thread::spawn(move || guard.valid_for()).join().unwrap(), here);
}

#[tokio::test(start_paused = true)]
async fn an_unreachable_store_loses_locks_and_fails_calls() {
    let store = MemoryStore::new();
    let locks = store.client();
    let guard = locks.lock("key").await.unwrap();
    store.set_reachable(false);
    assert!(matches!(locks.try_lock("other").await, Err(Error::Store { .. })));
    guard.lost().await;
    store.set_reachable(true);
    assert!(store.client().lock("key").await.unwrap().token() > guard.token());
}

#[tokio::test]
async fn expelling_grants_the_waiter() {
    let store = MemoryStore::new();
    let (a, b) = (store.client(), store.client());
    let guard = a.lock("key").await.unwrap();
    let (next, ()) = tokio::join!(biased; b.lock("key"), async { store.expel("key") });
    assert!(matches!(guard.check(), Err(Error::Lost { loss: Loss::Revoked, .. })));
    drop(guard);
    assert!(next.as_ref().unwrap().is_held() && a.try_lock("key").await.unwrap().is_none());
}

#[test]
fn a_client_works_after_its_runtime_is_gone() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let locks = runtime().block_on(async { MemoryLocks::new() });
    runtime().block_on(async {
        let guard =
            locks.lock(Request::new("key").lease(Duration::from_millis(600))).await.unwrap();
        let waited = locks.lock(Request::new("key").timeout(Duration::from_secs(1))).await;
        assert!(matches!(waited, Err(Error::Timeout { .. })) && guard.is_held());
    });
}

#[tokio::test]
async fn a_full_queue_is_refused() {
    let locks = MemoryLocks::new();
    let mut readers = Vec::new();
    for _ in 0..lock_core::limits::QUEUE_TICKETS {
        readers.push(locks.lock(Request::new("key").shared().lease(HOUR)).await.unwrap());
    }
    let refused = locks.lock("key").await.unwrap_err();
    assert!(matches!(refused, Error::QueueFull { .. }) && refused.to_string().contains("100000"));
}

#[tokio::test(start_paused = true)]
async fn a_named_request_waits_on_the_paused_clock() {
    let locks = MemoryLocks::new();
    let _guard = locks.lock(Request::new("key").expiry(Duration::from_secs(5))).await.unwrap();
    assert!(locks.lock_detached(Request::new("key").name("job"), HOUR).await.is_ok());
}

#[tokio::test]
async fn expelling_ends_a_minimum_hold() {
    let locks = MemoryLocks::new();
    let _guard = locks.lock(Request::new("key").min_hold(HOUR)).await.unwrap();
    locks.store().expel("key");
    assert!(locks.try_lock("key").await.unwrap().is_some());
}

#[test]
fn a_guard_that_a_dead_runtime_drops_is_released() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let dead = runtime().handle().clone();
    runtime().block_on(async {
        let locks = MemoryLocks::new();
        let guard = locks.lock("key").await.unwrap();
        let inside = dead.enter();
        tokio::spawn(async move { drop(guard) });
        drop(inside);
        assert!(locks.try_lock("key").await.unwrap().is_some());
    });
}
