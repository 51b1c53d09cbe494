//! Dropping releases, wherever it happens, and nothing stays behind.

mod leftovers;

use std::{convert::Infallible, future::poll_fn, panic::resume_unwind, task::Poll};

pub use leftovers::{keys_used_once_leave_nothing, many_cycles_leave_nothing};
use lock_core::{Error, RunError, prelude::*};
use tokio::{task::spawn_blocking, time::sleep};

use crate::Case;

/// Runs `future` on a new current-thread runtime, which is gone when this returns.
pub(super) async fn on_own_runtime<T: Send + 'static>(
    future: impl Future<Output = T> + Send + 'static,
) -> T {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    let run = move || runtime().expect("a runtime can be built").block_on(future);
    spawn_blocking(run).await.unwrap_or_else(|error| resume_unwind(error.into_panic()))
}

pub async fn a_cancelled_request_leaves_the_queue(case: Case) {
    let [a, b] = case.clients().await;
    for held in [false, true] {
        for polls in 1..=6 {
            let guard = if held { Some(case.hold(&b, case.request()).await) } else { None };
            let mut request = a.lock(case.request());
            for poll in 0..polls {
                if poll_fn(|cx| Poll::Ready(request.as_mut().poll(cx).is_ready())).await {
                    break;
                }
                // Cancels before the join is sent, while it is in flight, and after its reply.
                match poll {
                    0 => {}
                    1 => tokio::task::yield_now().await,
                    _ => sleep(case.scale.prompt / 500 * poll * poll).await,
                }
            }
            drop((request, guard));
            drop(case.hold(&b, case.request()).await);
            case.until_free(&a).await;
        }
    }
}

pub async fn dropping_releases_anywhere(case: Case) {
    let [a, b] = case.clients().await;
    let guard = case.hold(&a, case.request()).await;
    std::thread::spawn(move || drop(guard)).join().expect("a drop on a plain thread is fine");
    case.until_free(&b).await;

    let guard = case.hold(&a, case.request()).await;
    let unwound = std::thread::spawn(move || {
        let _held = guard;
        resume_unwind(Box::new(()))
    });
    assert!(unwound.join().is_err());
    case.until_free(&b).await;

    let guard = case.hold(&a, case.request()).await;
    on_own_runtime(async move { drop(guard) }).await;
    case.until_free(&b).await;
}

pub async fn a_client_outlives_its_runtime(case: Case) {
    let (b, inner) = (case.client().await, case.clone());
    let (a, dropped, renewed) = on_own_runtime(async move {
        let a = inner.client().await;
        // Its lease is long, so that an expiry cannot pass for its release.
        let dropped = inner.hold(&a, inner.request()).await;
        let renewed = inner.hold(&a, inner.request_for("renewed").lease(inner.scale.lease)).await;
        (a, dropped, renewed)
    })
    .await;
    sleep(case.scale.lease * 2 + case.scale.overstay).await;
    renewed.check().expect("renewals go on after the runtime has gone");

    let waiter = case.enqueue(&b, case.request()).await;
    std::thread::spawn(move || drop(dropped)).join().expect("a drop after the runtime is fine");
    let guard = case.granted("the grant after the drop", waiter).await;

    case.hold(&a, case.request_for("new")).await.release().await.expect("a held guard releases");
    let waiter = case.enqueue(&a, case.request()).await;
    drop(guard);
    assert!(case.granted("the grant to the client that has no runtime", waiter).await.is_held());
}

pub async fn a_failed_release_is_retried(case: Case) {
    let [a, b] = case.clients().await;
    let guard = case.hold(&a, case.request()).await;
    a.sever();
    drop(guard);
    sleep(case.scale.lease / 10).await;
    a.restore();
    assert!(case.hold(&b, case.request()).await.is_held());
}

pub async fn with_lock_releases_however_the_body_ends(case: Case) {
    let [a, b] = case.clients().await;
    let failed = a.with_lock(case.request(), async |_| Err::<(), _>("no luck")).await;
    assert!(matches!(failed, Err(RunError::Body("no luck"))), "got {failed:?}");
    let inner = a.try_with_lock(case.request(), async |_| {
        b.try_with_lock(case.request(), async |_| Ok::<_, Infallible>(())).await
    });
    assert!(matches!(inner.await, Ok(Some(None))), "a failed body released, and the next excludes");

    let unconfirmed = a.with_lock(case.brief(), async |guard| {
        a.sever();
        Ok::<_, Infallible>(guard.token())
    });
    unconfirmed.await.expect("a failed release does not hide the body's result");
}

pub async fn close_fails_waiters_and_spares_guards(case: Case) {
    let [a, b] = case.clients().await;
    let guard = case.hold(&a, case.brief()).await;
    let waiter = case.enqueue(&a, case.request()).await;
    drop(case.hold(&a, case.request_for("dropped")).await);
    a.close().await.expect("close flushes");
    let flushed = b.status(&case.key("dropped")).await.expect("status answers");
    assert!(flushed.is_free(), "close returned before a release was delivered: {flushed:?}");
    assert!(matches!(case.promptly("the waiter's end", waiter.end()).await, Err(Error::Closed)));
    assert!(matches!(a.lock(case.request()).await, Err(Error::Closed)));

    sleep(case.scale.lease * 2).await;
    guard.check().expect("a live guard stays held after close");
    case.assert_busy(&b, "close must not release a live guard").await;
    drop(guard);
    case.until_free(&b).await;
}

/// The lease is short, so that the client may give the release up before `close` stops waiting.
pub async fn close_reports_an_undelivered_release(case: Case) {
    let a = case.client().await;
    let guard = case.hold(&a, case.brief()).await;
    a.sever();
    drop(guard);
    let closed = a.close().await;
    assert!(
        matches!(closed, Err(Error::Store { .. })),
        "close must report a release that it could not deliver, but gave {closed:?}"
    );
}
