//! What holds up one batch must not hold up, or end, anything else.

use std::{
    mem::take,
    sync::{Arc, mpsc},
};

use futures_util::{FutureExt, future::join_all};
use lock_core::{
    Error,
    engine::{Engine, Setup, TokioHost},
    prelude::*,
    store::Op,
};
use tokio::time::{Instant, sleep, timeout};

use crate::scripted::{Fate, Scripted, has_key, ms, renews};

/// A client on the test's own clock.
fn start(setup: Setup) -> Engine {
    Engine::new(setup.host(Arc::new(TokioHost::current().expect("a runtime"))))
}

fn brief(key: &str) -> Request {
    Request::new(key).lease(ms(1000))
}

/// Asks for a key with the default lease, and never gives up.
async fn ask(locks: &Engine, key: String) {
    let locks = locks.clone();
    tokio::spawn(async move { locks.lock(Request::new(key).timeout(ms(60_000))).await });
    sleep(ms(1)).await;
}

fn silent_on_far(batch: &lock_core::store::Batch) -> Fate {
    if has_key(batch, "far") { Fate::Silent } else { Fate::Applied }
}

#[tokio::test(start_paused = true)]
async fn a_silent_server_holds_up_no_other() {
    let locks = start(Setup::new(Scripted::new(silent_on_far)));
    let guard = locks.lock(brief("held")).await.unwrap();
    for n in 0..50 {
        ask(&locks, format!("far/{n}")).await;
        let other = timeout(ms(5), locks.lock(format!("near/{n}"))).await;
        assert!(other.is_ok(), "a free key waited for another server");
        sleep(ms(100)).await;
    }
    guard.check().unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_longer_lease_on_the_key_holds_up_no_renewal() {
    let mut once = true;
    let locks = start(Setup::new(Scripted::new(move |batch| match &batch.keys[0].ops[0] {
        Op::Join(join) if join.lease > ms(1000) && take(&mut once) => Fate::Silent,
        _ => Fate::Applied,
    })));
    let guard = locks.lock(brief("key").shared()).await.unwrap();
    locks.lock(brief("key").shared()).await.unwrap().release().await.unwrap();
    ask(&locks, "key".to_owned()).await;
    sleep(ms(5000)).await;
    guard.check().unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_the_store_fails_one_batch() {
    let mut once = true;
    let locks = start(Setup::new(Scripted::new(move |batch| {
        assert!(!(renews(batch) && take(&mut once)), "a fault in the backend, on purpose");
        Fate::Applied
    })));
    let guard = locks.lock(brief("key")).await.unwrap();
    sleep(ms(5000)).await;
    guard.check().unwrap();
}

#[tokio::test(start_paused = true)]
async fn close_reports_an_undelivered_release_whatever_the_lease() {
    for lease in [100, 1000, 15_000] {
        let mut once = true;
        let script = move |_: &_| if take(&mut once) { Fate::Applied } else { Fate::Failed };
        let locks = start(Setup::new(Scripted::new(script)));
        drop(locks.lock(Request::new("key").lease(ms(lease))).await.unwrap());
        let error = locks.close().await.unwrap_err();
        assert!(
            matches!(&error, Error::Store { source, .. } if source.to_string().contains("reset"))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn closing_does_not_move_a_paused_clock() {
    let mut once = true;
    let script = move |_: &_| if take(&mut once) { Fate::Failed } else { Fate::Applied };
    let locks = start(Setup::new(Scripted::new(script)));
    locks.lock("key").await.unwrap().release().await.unwrap();
    let before = Instant::now();
    locks.close().await.unwrap();
    assert_eq!(Instant::now(), before);
}

#[tokio::test(start_paused = true)]
async fn a_failed_renewal_waits_behind_no_request() {
    let mut once = true;
    let locks = start(Setup::new(Scripted::new(move |batch| match () {
        () if has_key(batch, "stuck") => Fate::Silent,
        () if renews(batch) && take(&mut once) => Fate::Failed,
        () => Fate::Applied,
    })));
    let guard = locks.lock(brief("key")).await.unwrap();
    // They take every batch that requests may have.
    for n in 0..4 {
        ask(&locks, format!("stuck/{n}")).await;
        sleep(ms(50)).await;
    }
    sleep(ms(3000)).await;
    guard.check().unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_lane_that_cannot_connect_is_helped_by_the_other() {
    let works = Scripted::new(|_| Fate::Applied);
    let fails = works.beside(|_| Fate::Failed);
    for (background, callers) in [(works.clone(), fails.clone()), (fails, works)] {
        let locks =
            start(Setup::new(background).callers_lane(callers, TokioHost::current().unwrap()));
        let guard = locks.lock(brief("key")).await.unwrap();
        sleep(ms(5000)).await;
        guard.release().await.unwrap();
    }
}

#[tokio::test]
async fn a_join_that_was_given_up_never_goes_out() {
    let mut store = Scripted::new(|_| Fate::Applied);
    store.batch_keys = 1;
    // The first batch blocks the caller's runtime, after the second has been made.
    let (done, finished) = mpsc::channel::<()>();
    let callers = store.beside(move |batch| match has_key(batch, "first") {
        true => finished.recv().map_or(Fate::Failed, |()| Fate::Failed),
        false => Fate::Applied,
    });
    let locks = Engine::new(Setup::new(store).callers_lane(callers, TokioHost::current().unwrap()));
    let elsewhere = locks.clone();
    let mut both = Box::pin(async move {
        let cycle = async |key| elsewhere.lock(brief(key)).await?.release().await;
        join_all(["first", "second"].map(cycle)).await
    });
    assert!(both.as_mut().now_or_never().is_none());
    let other_thread = std::thread::spawn(move || {
        let _done = done;
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(both)
    });
    let cycles = tokio::task::spawn_blocking(|| other_thread.join()).await.unwrap().unwrap();
    assert!(cycles.iter().all(Result::is_ok), "{cycles:?}");
    sleep(ms(100)).await;
    assert_eq!(locks.status("second").await.unwrap().holders, []);
}

#[tokio::test(start_paused = true)]
async fn late_renewals_put_off_no_error() {
    // Each renewal gets through only when the next is overdue.
    let mut since = None;
    let mut store = Scripted::new(move |batch| match () {
        () if has_key(batch, "dead") => Fate::Failed,
        () if renews(batch) && since.get_or_insert_with(Instant::now).elapsed() < ms(1500) => {
            Fate::Failed
        }
        () => {
            since = None;
            Fate::Applied
        }
    });
    store.batch_keys = 1;
    let locks = start(Setup::new(store));
    let guard = locks.lock(Request::new("slow").lease(ms(4000))).await.unwrap();
    sleep(ms(2000)).await;
    let failed = timeout(ms(3010), locks.lock(Request::new("dead").lease(ms(3000)))).await;
    assert!(matches!(failed, Ok(Err(Error::Store { .. }))), "{failed:?}");
    guard.check().unwrap();
}
