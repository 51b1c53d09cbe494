//! One holder at a time, each with a higher token.

use std::sync::Arc;

use lock_core::{Token, prelude::*};
use parking_lot::Mutex;
use tokio::task::{JoinSet, yield_now};

use crate::{Case, Client};

pub async fn a_held_key_is_busy(case: Case) {
    let [a, b] = case.clients().await;
    let guard = case.hold(&a, case.request()).await;
    assert!(guard.is_held() && guard.valid_for() <= case.scale.long_lease);
    case.assert_busy(&b, "another client holds the key").await;
    case.assert_busy(&a, "a lock belongs to its guard, and not to its client").await;
    guard.release().await.expect("a held guard releases");
    let next = b.try_lock(case.request()).await.expect("try_lock answers");
    assert!(next.is_some(), "the key is free once a release is confirmed");
}

pub async fn keys_are_independent(case: Case) {
    let [a, b] = case.clients().await;
    let _held = case.hold(&a, case.request()).await;
    let _waiting = case.enqueue(&b, case.request()).await;
    assert!(case.hold(&b, case.request_for("other")).await.is_held());
}

pub async fn tokens_rise_after_release(case: Case) {
    let clients: [Client; 2] = case.clients().await;
    let mut last = None;
    for client in clients.iter().cycle().take(10) {
        let guard = case.hold(client, case.request()).await;
        assert!(Some(guard.token()) > last, "token {} came after {last:?}", guard.token());
        assert!(i64::try_from(guard.token().get()).is_ok(), "a token fits an i64");
        last = Some(guard.token());
        guard.release().await.expect("a held guard releases");
    }
}

pub async fn clients_never_overlap(case: Case) {
    contend(&case, case.clients::<6>().await.to_vec()).await;
}

pub async fn tasks_on_one_client_never_overlap(case: Case) {
    contend(&case, vec![case.client().await; 32]).await;
}

async fn contend(case: &Case, clients: Vec<Client>) {
    let rounds = case.scale.cycles / 10 / clients.len() + 1;
    let (holder, last) = (Arc::new(Mutex::new(None)), Arc::new(Mutex::new(None::<Token>)));
    let mut tasks = JoinSet::new();
    for client in clients {
        let (request, holder, last) = (case.request(), holder.clone(), last.clone());
        tasks.spawn(async move {
            for round in 0..rounds {
                let guard = client.lock(&request).await.expect("a waiter is granted");
                let token = Some(guard.token());
                assert_eq!(std::mem::replace(&mut *holder.lock(), token), None, "two holders");
                assert!(std::mem::replace(&mut *last.lock(), token) < token, "a token went back");
                yield_now().await;
                assert!(guard.is_held(), "the lock was lost for no reason");
                *holder.lock() = None;
                if round % 3 == 0 {
                    guard.release().await.expect("a held guard releases");
                }
            }
        });
    }
    tasks.join_all().await;
}
