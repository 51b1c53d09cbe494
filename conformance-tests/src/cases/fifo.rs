//! Grants go in the order of arrival.

use lock_core::prelude::*;

use crate::{Case, Client, Pending};

pub async fn waiters_are_granted_in_order(case: Case) {
    let clients: [Client; 4] = case.clients().await;
    let mut random = fastrand::Rng::with_seed(case.seed);
    let mut guard = case.hold(&clients[0], case.request()).await;
    let mut waiters = Vec::new();
    for _ in 0..10 {
        waiters.push(case.enqueue(&clients[random.usize(..4)], case.request()).await);
    }
    for (place, waiter) in waiters.into_iter().enumerate() {
        assert!(!waiter.has_ended(), "waiter {place} was granted before its turn");
        let last = guard.token();
        drop(guard);
        guard = case.granted(&format!("the grant of waiter {place}, who is next"), waiter).await;
        assert!(guard.token() > last, "token {} came after {last}", guard.token());
    }
}

pub async fn nobody_barges(case: Case) {
    let [a, b, c] = case.clients().await;
    for _ in 0..5 {
        let guard = case.hold(&a, case.request()).await;
        let waiter = case.enqueue(&b, case.request()).await;
        let spin = async {
            loop {
                case.assert_busy(&c, "a waiter was queued for the key").await;
                tokio::task::yield_now().await;
            }
        };
        let again = async {
            drop(guard);
            a.lock(case.request()).await
        };
        tokio::select! {
            biased;
            () = spin => {}
            _ = again => panic!("the releaser was granted again, ahead of a waiter"),
            granted = case.granted("the waiter's grant", waiter) => assert!(granted.is_held()),
        }
        case.until_free(&a).await;
    }
}

pub async fn no_task_passes_another_client(case: Case) {
    let [a, b] = case.clients().await;
    let guard = case.hold(&a, case.request()).await;
    let neighbour = case.enqueue(&a, case.request()).await;
    let outsider = case.enqueue(&b, case.request()).await;
    let latecomer: Pending = case.enqueue(&a, case.request()).await;
    drop(guard);
    drop(case.granted("the grant of the holder's neighbour", neighbour).await);
    let guard = case.granted("the grant of the other client's waiter", outsider).await;
    case.still_waiting("it came after the other client's", &[&latecomer]).await;
    drop(guard);
    assert!(case.granted("the last grant", latecomer).await.is_held());
}
