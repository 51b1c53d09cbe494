//! Read-write locks and semaphores.

use std::{sync::Arc, time::Duration};

use lock_core::{Error, prelude::*};
use tokio::{sync::Semaphore, task::JoinSet};

use crate::Case;

pub async fn readers_share_and_a_writer_is_not_starved(case: Case) {
    let [a, b] = case.clients().await;
    let read = || case.request().shared();
    let (first, second) = (case.hold(&a, read()).await, case.hold(&b, read()).await);
    let writer = case.enqueue(&a, case.request()).await;
    assert!(matches!(b.try_lock(read()).await, Ok(None)), "a reader passed a waiting writer");
    let late = [
        case.enqueue(&a, read()).await,
        case.enqueue(&b, read()).await,
        case.enqueue(&b, read()).await,
    ];

    drop(first);
    case.still_waiting("a reader still holds", &[&writer]).await;
    drop(second);
    let writer = case.granted("the writer's grant", writer).await;
    case.still_waiting("the writer holds", &late.each_ref()).await;
    drop(writer);
    let mut readers = Vec::new();
    for reader in late {
        readers.push(case.granted("the grant of every waiting reader", reader).await);
    }
    assert!(readers.iter().all(Guard::is_held));
}

pub async fn permits_are_granted_in_order(case: Case) {
    let [a, b] = case.clients().await;
    let permits = |count| case.request().permits(count, 3);
    let two = case.hold(&a, permits(2)).await;
    let large = case.enqueue(&b, permits(3)).await;
    let small = case.enqueue(&a, permits(1)).await;
    case.still_waiting("a small request must not pass a large one", &[&small]).await;
    drop(large);
    let _one = case.granted("the small request's grant, once the large one has left", small).await;
    assert!(two.is_held() && matches!(b.try_lock(permits(1)).await, Ok(None)));
}

pub async fn a_semaphore_is_never_overdrawn(case: Case) {
    let (clients, resource) = (case.clients::<3>().await, Arc::new(Semaphore::new(5)));
    let mut tasks = JoinSet::new();
    for (permits, client) in [1, 1, 2, 2, 3, 5].into_iter().zip(clients.into_iter().cycle()) {
        let (request, resource) = (case.request().permits(permits, 5), resource.clone());
        tasks.spawn(async move {
            for _ in 0..10 {
                let _guard = client.lock(&request).await.expect("permits are granted");
                let _used = resource.try_acquire_many(permits).expect("no more than 5 are out");
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
        });
    }
    tasks.join_all().await;
}

pub async fn disagreeing_sizes_are_refused(case: Case) {
    let [a, b] = case.clients().await;
    let guard = case.hold(&a, case.request().semaphore(3)).await;
    for (request, size) in [(case.request().semaphore(4), Some(4)), (case.request(), None)] {
        let ended = b.lock(request).await;
        let named = matches!(ended, Err(Error::SizeMismatch { asked, in_use: Some(3), .. }) if asked == size);
        assert!(named, "got {ended:?}");
    }
    for request in
        [case.request().semaphore(0), case.request().permits(4, 3), case.request().permits(0, 3)]
    {
        assert!(matches!(b.lock(request).await, Err(Error::Invalid(_))));
    }
    guard.release().await.expect("a held guard releases");
    assert!(
        case.hold(&b, case.request().semaphore(4)).await.is_held(),
        "a free key takes any size"
    );
}

pub async fn a_dead_reader_frees_the_writer(case: Case) {
    let [a, dead, b] = case.clients().await;
    let doomed = case.hold(&dead, case.brief().shared()).await;
    let reader = case.hold(&a, case.request().shared()).await;
    let writer = case.enqueue(&b, case.request()).await;
    dead.sever();
    drop(reader);
    let granted = case.within(case.expired(), "the writer's grant", writer.end()).await;
    assert!(granted.is_ok() && !doomed.is_held());
}
