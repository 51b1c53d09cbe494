//! Paxos rounds on one key pre-empt each other, and the lock must keep moving all the same.

use std::time::{Duration, Instant};

use conformance_tests::{Case, Client, Pending, Suite};
use futures_util::future::join_all;
use lock_core::prelude::*;
use tokio::time::sleep;

const SPELL: Duration = Duration::from_secs(5);

pub fn add_to(suite: Suite) -> Suite {
    suite
        .with_alone("contention::eight_clients_keep_moving", eight_clients_keep_moving)
        .with_alone("contention::a_renewal_gets_through_a_rush", a_renewal_gets_through_a_rush)
        .with_alone("contention::a_busy_loop_shuts_nobody_out", a_busy_loop_shuts_nobody_out)
}

/// Locks and releases for a spell, and gives the number of turns and the longest wait.
async fn take_turns(case: &Case, client: &Client, explicit: bool) -> (u32, Duration) {
    let (started, mut turns, mut longest) = (Instant::now(), 0, Duration::ZERO);
    while started.elapsed() < SPELL {
        let asked = Instant::now();
        let guard = client.lock(case.request()).await.expect("contention is no error");
        (turns, longest) = (turns + 1, longest.max(asked.elapsed()));
        if explicit {
            guard.release().await.expect("a held guard releases");
        }
    }
    (turns, longest)
}

async fn eight_clients_keep_moving(case: Case) {
    let clients: [Client; 8] = case.clients().await;
    for explicit in [false, true] {
        let started = Instant::now();
        let results = join_all(clients.iter().map(|c| take_turns(&case, c, explicit))).await;
        let (turns, waits): (Vec<_>, Vec<_>) = results.into_iter().unzip();
        let rate = f64::from(turns.iter().sum::<u32>()) / started.elapsed().as_secs_f64();
        let longest = waits.into_iter().max().unwrap_or_default();
        println!(
            "explicit release {explicit}: {rate:.0} a second, {turns:?}, waits to {longest:.1?}"
        );
        assert!(rate > 4.0 && longest < case.scale.long_lease / 2, "the key all but stopped");
    }
}

async fn a_renewal_gets_through_a_rush(case: Case) {
    let (holder, mut crowd) = (case.client().await, Vec::new());
    for _ in 0..10 {
        crowd.extend(case.clients::<5>().await);
    }
    let (lease, request) = (Duration::from_secs(15), Request::new(case.key("key")));
    let guard = case.hold(&holder, request.clone().lease(lease)).await;
    // The renewal is due a third of the way in, or up to a sixteenth sooner.
    sleep(lease / 3 - lease / 16).await;
    let (started, mut least, mut queued) = (Instant::now(), lease, None);
    let waiters: Vec<_> =
        crowd.iter().map(|client| Pending::start(client, request.clone())).collect();
    // The waiters' own renewals make a second rush.
    while started.elapsed() < lease {
        least = least.min(guard.valid_for());
        if queued.is_none() && holder.status(guard.key()).await.is_ok_and(|s| s.waiters.len() == 50)
        {
            queued = Some(started.elapsed());
        }
        sleep(Duration::from_millis(100)).await;
    }
    println!("50 clients queued in {queued:.1?}; the holder never had less than {least:.1?} left");
    guard.check().expect("the holder's renewals get through");
    assert!(
        queued.is_some() && !waiters.iter().any(Pending::has_ended),
        "a waiter was turned away"
    );
}

/// The looping client always knows the next version first.
async fn a_busy_loop_shuts_nobody_out(case: Case) {
    let [looping, other] = case.clients().await;
    let visits = async {
        let mut longest = Duration::ZERO;
        for _ in 0..10 {
            sleep(Duration::from_millis(100)).await;
            let asked = Instant::now();
            drop(other.lock(case.request()).await.expect("contention is no error"));
            longest = longest.max(asked.elapsed());
        }
        longest
    };
    let busy = async {
        for _ in 0..1_000_000 {
            drop(looping.lock(case.request()).await.expect("contention is no error"));
        }
    };
    let longest = tokio::select! {
        longest = visits => longest,
        () = busy => panic!("the visits outlasted a million cycles"),
    };
    println!("the longest wait beside a busy loop was {longest:.1?}");
    assert!(longest < case.scale.prompt, "waited {longest:?}");
}
