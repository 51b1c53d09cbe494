//! Clients in separate processes, paused and killed.

use std::time::Duration;

use lock_core::{Token, prelude::*};
use tokio::time::sleep;

use crate::{
    Case,
    faults::{self, Plan},
    worker::{Task, Worker, decode},
};

pub async fn a_paused_holder_learns_of_its_loss(case: Case) {
    let mut worker = Worker::start(&case, case.scale.lease, Task::Hold);
    let b = case.client().await;
    let token: Token = worker.hear().await.expect("the worker takes the key");
    worker.signal("STOP").await;
    let next = case
        .within(case.expired(), "the grant after a paused holder", b.lock(case.request()))
        .await;
    assert!(next.as_ref().is_ok_and(|next| next.token() > token), "got {next:?}");
    sleep(case.scale.lease).await;
    // The question is there before it wakes, so this is the first thing that it does.
    worker.tell(&()).await;
    worker.signal("CONT").await;
    assert_eq!(worker.hear().await, Some(false), "its first check must say that it has lost");
}

pub async fn killed_waiters_cost_one_lease(case: Case) {
    let [a, b] = case.clients().await;
    let guard = case.hold(&a, case.request()).await;
    let worker = Worker::start(&case, case.scale.lease, Task::Queue(50));
    while a.status(guard.key()).await.expect("status answers").waiters.len() < 50 {
        sleep(Duration::from_millis(20)).await;
    }
    let waiter = case.enqueue(&b, case.request()).await;
    worker.signal("KILL").await;
    drop(guard);
    let next = case.within(case.expired(), "the grant after 50 killed waiters", waiter.end()).await;
    assert!(next.is_ok_and(|guard| guard.is_held()));
}

pub async fn eight_processes_keep_a_count(case: Case) {
    let (file, times) = (tempfile::NamedTempFile::new().expect("a file"), case.scale.cycles / 20);
    let count = || Task::Count { file: file.path().to_owned(), times };
    for mut worker in [(); 8].map(|()| Worker::start(&case, case.scale.long_lease, count())) {
        assert_eq!(worker.hear().await, Some(()), "a worker ended early");
    }
    let text = std::fs::read_to_string(&file).expect("the counter can be read");
    let (counts, tokens): (Vec<usize>, Vec<u64>) = text.lines().map(decode::<(usize, u64)>).unzip();
    assert_eq!(counts.last(), Some(&(8 * times)), "updates were lost");
    assert!(tokens.is_sorted_by(|a, b| a < b), "tokens are out of order");
}

pub async fn faults_break_no_promise(case: Case) {
    let faults = 7 + case.fixture.server_faults().len();
    faults::run(
        &case,
        &Plan { workers: 4, grants: case.scale.cycles / 10, faults, server_only: false },
    )
    .await;
}

pub async fn soak(case: Case) {
    let plan = Plan { workers: 8, grants: case.scale.soak_grants, faults: 200, server_only: false };
    faults::run(&case, &plan).await;
}
