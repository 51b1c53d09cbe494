//! The locks that every pinned store has: how a release writes them, and how later ones must find
//! them. Each backend's tests include this file.

use std::{
    fmt::Write,
    time::{Duration, SystemTime},
};

use lock_core::{Error, Handle, KeyStatus, Loss, Mode, Result, Token, prelude::*};
use tokio::{task::JoinHandle, time::sleep};

const HOUR: Duration = Duration::from_secs(3600);
const ODD: &str = "é\\'\"🔒 {a}:b";

fn named(key: &str) -> Request {
    let request = Request::new(key).name("run 7/é");
    match key {
        "readers" => request.shared(),
        "semaphore" => request.permits(2, 5),
        _ => request,
    }
}

/// Leaves the locks in an empty store, for a process that then exits. Gives the report for `check`.
#[allow(dead_code, reason = "only the generator writes")]
pub async fn write(locks: &Locks) -> Result<String> {
    let locks = &locks.clone().default_lease(HOUR);
    // Only guards use the first two keys, which leaves them in each store's cheap form.
    let guards = Box::leak(Box::new(vec![locks.lock(Request::new(ODD).metadata(ODD)).await?]));
    guards.push(locks.lock("line").await?);
    enqueue(locks, Request::new("line").metadata("second").lease(HOUR * 2)).await?;
    enqueue(locks, Request::new("line").metadata("third")).await?;

    let mut report = String::new();
    for request in [
        Request::new("queue").metadata("deploy 41"),
        Request::new(format!("detached {ODD}")),
        Request::new("kept").min_hold(HOUR * 3),
        Request::new("revoked"),
        named("named"),
        named("readers"),
        named("semaphore"),
    ] {
        report += &format!("{}\n", locks.lock_detached(request, HOUR * 4).await?);
    }
    enqueue(locks, named("queue")).await?;
    enqueue(locks, Request::new("queue").shared()).await?;
    guards.push(locks.lock(Request::new("readers").shared()).await?);
    guards.push(locks.lock(Request::new("semaphore").semaphore(5)).await?);
    locks.revoke_holders("revoked").await?;
    locks.lock(Request::new("ownerless").min_hold(HOUR * 3)).await?.release().await?;

    let idle = locks.lock("idle").await?;
    report += &format!("idle {}\n", idle.token());
    idle.release().await?;
    Ok(report + "\n" + &describe(&locks.list("").await?, Duration::ZERO))
}

/// Uses every lock in a store that has been loaded with the data that goes with `report`.
pub async fn check(locks: &Locks, report: &str) -> Result<()> {
    let locks = &locks.clone().default_timeout(Duration::from_secs(10));
    let (saved, tickets) = report.split_once("\n\n").expect("two parts");
    let (handles, idle) = saved.split_once("\nidle ").expect("the idle key's token");
    let handles = handles.lines().map(str::parse).collect::<Result<Vec<Handle>>>()?;
    let handle = |key: &str| handles.iter().find(|h| h.key().starts_with(key)).expect("a handle");
    let idle = Token::new(idle.parse().expect("a token"));
    // A token is the time of its writing.
    let written = SystemTime::UNIX_EPOCH + Duration::from_micros(idle.get());
    let early = written.duration_since(SystemTime::now()).expect("the data is from the future");

    let stored = locks.list("").await?;
    assert_eq!(describe(&stored, early), tickets);
    // The clock is far behind the stored tokens, so only a stored floor can put new ones above them.
    assert!(locks.lock("idle").await?.token() > idle, "the idle key has lost its floor");

    let free = async |request: Request| locks.try_lock(request).await.map(|guard| guard.is_some());
    assert!(free(Request::new("readers").shared()).await?, "a reader joins readers");
    assert!(!free(Request::new("queue").shared()).await?, "a reader waits for a writer");
    assert!(!free(Request::new("semaphore").permits(3, 5)).await?, "three permits are taken");
    assert!(free(Request::new("semaphore").permits(2, 5)).await?, "two permits are left");

    for key in ["named", "readers", "semaphore"] {
        assert_eq!(&locks.lock_detached(named(key), HOUR).await?, handle(key));
    }
    for handle in &handles {
        match locks.extend_detached(handle, HOUR).await {
            Err(Error::Lost { loss: Loss::Revoked, .. }) => assert_eq!(handle.key(), "revoked"),
            extended => assert!(extended.is_ok() && handle.key() != "revoked", "{extended:?}"),
        }
    }

    for KeyStatus { key, holders, waiters, .. } in &stored {
        let request = match holders[0].mode {
            Mode::Semaphore { size, .. } => Request::new(key).permits(size, size),
            _ => Request::new(key),
        };
        assert!(!free(request.clone()).await?, "{key} is busy");
        let (token, waiter) = enqueue(locks, request).await?;
        assert!(holders.iter().chain(waiters).all(|ticket| ticket.token < token), "{key}");
        waiter.abort();
    }

    // A revocation does not fit the cheap forms, so the store has to convert this key.
    let first = locks.status("line").await?.holders[0].token;
    assert_eq!(locks.revoke_holders("line").await?, [first]);
    assert_eq!(locks.status("line").await?.waiters[1].metadata, "third");

    let resumed = locks.resume(handle("detached")).await?;
    assert_eq!(resumed.token(), handle("detached").token());
    resumed.release().await?;
    assert!(locks.release_detached(handle("revoked")).await?);
    for handle in [handle("detached"), handle("revoked")] {
        assert!(locks.lock(handle.key()).await?.token() > handle.token());
    }

    // The minimum hold ends an hour before the detached hold would have.
    assert!(locks.release_detached(handle("kept")).await?);
    assert!(describe(&[locks.status("kept").await?], early).contains("holds for 3 h"));

    // A repeat takes over the named waiter's place, and the reader behind it comes next.
    let waiters = locks.status("queue").await?.waiters;
    assert!(locks.release_detached(handle("queue")).await?);
    let repeat = locks.lock_detached(named("queue"), HOUR).await?;
    assert_eq!(repeat.token(), waiters[0].token);
    assert!(locks.release_detached(&repeat).await?);
    assert_eq!(locks.status("queue").await?.holders[0].token, waiters[1].token);
    Ok(())
}

/// Starts a request for a busy key, and gives its token once it shows as the last waiter.
async fn enqueue(locks: &Locks, request: Request) -> Result<(Token, JoinHandle<Result<Handle>>)> {
    let (key, client) = (request.key().to_owned(), locks.clone());
    let before = locks.status(&key).await?.waiters.len();
    let waiter = tokio::spawn(async move { client.lock_detached(request, HOUR).await });
    while !waiter.is_finished() {
        if let Some(ticket) = locks.status(&key).await?.waiters.get(before) {
            return Ok((ticket.token, waiter));
        }
        sleep(Duration::from_millis(5)).await;
    }
    panic!("a request for {key} did not show as a waiter, and gave {:?}", waiter.await)
}

/// A line for each ticket, as read `early` before its writing. Deadlines count from that writing,
/// and are rounded so that the store's clock need not agree with ours.
fn describe(keys: &[KeyStatus], early: Duration) -> String {
    let mut text = String::new();
    for KeyStatus { key, holders, waiters, .. } in keys {
        for (verb, tickets) in [("holds", holders), ("waits", waiters)] {
            for t in tickets {
                let hours = (t.lease_left + HOUR / 2).saturating_sub(early).as_secs() / 3600;
                let revoked = if t.revoked { ", revoked" } else { "" };
                writeln!(
                    text,
                    "{key}: {} {verb} for {hours} h{revoked}, {:?}, {} {} [{}]",
                    t.token, t.mode, t.host, t.pid, t.metadata
                )
                .expect("a String takes any write");
            }
        }
    }
    text
}
