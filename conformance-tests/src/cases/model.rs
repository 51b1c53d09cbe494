//! Random sequences of calls, checked after each one against a plain list for each key.

use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use lock_core::{KeyStatus, Token, prelude::*};
use proptest::{
    prelude::{Strategy, TestCaseError, any, prop_oneof},
    sample::Index,
    test_runner::{Config, RngSeed, TestRunner},
};
use tokio::runtime::Handle;

use crate::{Case, Client, Need, Pending};

const CLIENTS: usize = 3;
const SEMAPHORE_SIZE: u32 = 3;

#[derive(Clone, Debug)]
enum Step {
    /// On key 0, `weight` picks shared (1) or exclusive. On key 1 it is a number of permits.
    Ask { client: usize, key: usize, weight: u32, once: bool },
    /// Releases or drops a holder, or cancels a waiter.
    End { key: usize, which: Index, release: bool },
}

/// One ticket in the model, with the real call behind it.
struct Ticket {
    tag: String,
    /// Its share of the key, out of [`WHOLE`].
    share: u32,
    call: Call,
}

enum Call {
    Waiting(Pending),
    Holding(Guard),
}

const WHOLE: u32 = 300;

pub async fn random_sequences_match_the_model(case: Case) {
    let ask = (0..CLIENTS, 0..2usize, 1..=SEMAPHORE_SIZE, proptest::bool::weighted(0.25))
        .prop_map(|(client, key, weight, once)| Step::Ask { client, key, weight, once });
    let end = (0..2usize, any::<Index>(), any::<bool>())
        .prop_map(|(key, which, release)| Step::End { key, which, release });
    let (clients, runtime) = (case.clients().await, Handle::current());
    let check = move || {
        let steps = proptest::collection::vec(prop_oneof![3 => ask, 2 => end], 10..30);
        let mut runner = TestRunner::new(Config {
            cases: case.scale.sequences,
            rng_seed: RngSeed::Fixed(case.seed),
            max_shrink_iters: 30,
            failure_persistence: None,
            ..Config::default()
        });
        let played = runner.run(&steps, |steps| {
            let played =
                runtime.block_on(AssertUnwindSafe(play(&case, &clients, steps)).catch_unwind());
            played.map_err(|panic| {
                TestCaseError::fail(
                    panic.downcast::<String>().map_or_else(|_| String::new(), |m| *m),
                )
            })
        });
        played.map_err(|error| error.to_string())
    };
    if let Err(failure) =
        tokio::task::spawn_blocking(check).await.expect("the runner does not panic")
    {
        panic!("{failure}");
    }
}

async fn play(case: &Case, clients: &[Client; CLIENTS], steps: Vec<Step>) {
    let run = fastrand::u64(..);
    let name = |key: usize| format!("{run:x}/{key}");
    let mut queues: [Vec<Ticket>; 2] = Default::default();
    let mut last_tokens = [None; 2];
    for (number, step) in steps.into_iter().enumerate() {
        let key = match step {
            Step::Ask { client, key, weight, once } => {
                let (tag, request) = (format!("step {number}"), case.request_for(&name(key)));
                let (request, share) = match (case.fixture.offers(Need::Sharing), key, weight) {
                    (true, 0, 1) => (request.shared(), 1),
                    (true, 1, _) => {
                        (request.permits(weight, SEMAPHORE_SIZE), weight * WHOLE / SEMAPHORE_SIZE)
                    }
                    _ => (request, WHOLE),
                };
                let (request, queue) = (request.metadata(&tag), &mut queues[key]);
                let call = if once {
                    let fits =
                        queue.iter().map(|ticket| ticket.share).sum::<u32>() + share <= WHOLE;
                    let tried = clients[client].try_lock(request).await.expect("try_lock answers");
                    assert_eq!(tried.is_some(), fits, "try_lock at {tag}");
                    tried.map(Call::Holding)
                } else {
                    Some(Call::Waiting(Pending::start(&clients[client], request)))
                };
                queue.extend(call.map(|call| Ticket { tag, share, call }));
                key
            }
            Step::End { key, .. } if queues[key].is_empty() => continue,
            Step::End { key, which, release } => {
                let ticket = queues[key].remove(which.index(queues[key].len()));
                if let (Call::Holding(guard), true) = (ticket.call, release) {
                    guard.release().await.expect("a held guard releases");
                }
                key
            }
        };
        let queue = std::mem::take(&mut queues[key]);
        queues[key] =
            settle(case, &clients[0], &case.key(&name(key)), queue, &mut last_tokens[key]).await;
    }
}

/// Waits until the store and the callers agree with the model.
async fn settle(
    case: &Case,
    observer: &Client,
    key: &str,
    queue: Vec<Ticket>,
    last_token: &mut Option<Token>,
) -> Vec<Ticket> {
    let mut taken = 0;
    let holders = queue.iter().take_while(|ticket| {
        taken += ticket.share;
        taken <= WHOLE
    });
    let holders = holders.count();
    let tags: Vec<String> = queue.iter().map(|ticket| ticket.tag.clone()).collect();
    let agrees = |status: &KeyStatus| {
        let shown = status.holders.iter().chain(&status.waiters).map(|ticket| &ticket.metadata);
        status.holders.len() == holders && shown.eq(&tags)
    };
    case.until_status(observer, key, &format!("{tags:?}, the first {holders} holding"), agrees)
        .await;

    let mut settled = Vec::new();
    for (place, Ticket { tag, share, call }) in queue.into_iter().enumerate() {
        let call = match call {
            Call::Waiting(pending) if place < holders => {
                let guard = case.granted(&format!("the grant of {tag}"), pending).await;
                assert!(
                    last_token.replace(guard.token()) < Some(guard.token()),
                    "{tag}: an old token"
                );
                Call::Holding(guard)
            }
            call => call,
        };
        match &call {
            Call::Waiting(pending) => assert!(!pending.has_ended(), "{tag} ended out of turn"),
            Call::Holding(guard) => assert!(guard.is_held(), "{tag} lost its lock"),
        }
        settled.push(Ticket { tag, share, call });
    }
    settled
}
