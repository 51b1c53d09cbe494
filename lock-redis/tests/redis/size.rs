//! What the server stores and does as keys and queues grow.

use std::time::Duration;

use conformance_tests::{Case, Client, Pending};
use lock_core::{Backend, Locks, Request, prelude::*};
use lock_redis::{RedisConfig, RedisLocks, redis::InfoDict};
use tokio::time::sleep;

use crate::deployment::{Admin, Space, with_options};

pub async fn abandoned_keys_are_tidied(case: Case, stem: &str) {
    let (space, admin) = (Space::new(&case, stem), Admin::of(stem).await);
    let _live = space.client().await;
    let config = RedisConfig::from_url(&space.url).expect("a valid URL");
    let dead = Client::start(config.open().await.expect("a client connects"));
    let mut guards = Vec::new();
    for key in 0..600 {
        guards.push(dead.lock(key.to_string()).await.expect("a grant"));
    }
    let _waiter = case.enqueue(&dead, Request::new("0")).await;
    dead.sever();
    let fields = async || admin.ask::<usize>(&format!("HLEN {}", space.name(0, "locks"))).await;
    assert!(fields().await > 600);
    let tidied = async {
        while fields().await > 2 {
            sleep(Duration::from_millis(200)).await;
        }
    };
    case.within(Duration::from_secs(30), "only the shard's own fields", tidied).await;
    assert_eq!(admin.ask::<u8>(&format!("ZCARD {}", space.name(0, "index"))).await, 1);
}

pub async fn a_long_queue_costs_no_more_for_each_operation(case: Case, stem: &str) {
    const WAITERS: usize = 10_000;
    // No renewal falls within the count.
    let url = with_options(&Space::new(&case, stem).url, "max_lease=1h&restart_wait=false");
    let connect = async || Locks::new(RedisLocks::connect(&url).await.expect("a client"));
    let (a, b, admin) = (connect().await, connect().await, Admin::of(stem).await);
    let request = Request::new("key").lease(Duration::from_secs(3600));
    let guard = a.lock(&request).await.expect("a grant");
    let commands = async || {
        let stats: InfoDict = admin.ask("INFO stats").await;
        stats.get::<usize>("total_commands_processed").expect("a count")
    };

    let before = commands().await;
    let waiters: Vec<_> = (0..WAITERS).map(|_| Pending::start(&b, request.clone())).collect();
    let mut queued = 0;
    while queued < WAITERS {
        sleep(Duration::from_millis(100)).await;
        let key = Space::new(&case, stem).name(0, "index");
        queued = admin.ask::<usize>(&format!("ZCARD {key}")).await.saturating_sub(2) / 2;
    }
    drop(guard);
    let granted =
        waiters.into_iter().map(|waiter| async move { drop(waiter.end().await.expect("a grant")) });
    futures_util::future::join_all(granted).await;
    let each = (commands().await - before) / WAITERS;
    assert!(each < 30, "{each} commands for each waiter");
}

pub async fn a_hundred_thousand_keys_stay_held(case: Case, stem: &str) {
    let url = with_options(&Space::new(&case, stem).url, "max_lease=30s&restart_wait=false");
    let locks = RedisLocks::connect(&url).await.expect("a client");
    let mut guards = Vec::new();
    for thousand in 0..100 {
        let keys = (0..1000).map(|n| locks.lock(format!("{thousand}/{n}")));
        guards.extend(futures_util::future::try_join_all(keys).await.expect("grants"));
    }
    sleep(lock_core::limits::DEFAULT_LEASE * 3).await;
    assert_eq!(guards.iter().filter(|guard| !guard.is_held()).count(), 0, "guards were lost");
    assert_eq!(locks.list("").await.expect("a list").len(), guards.len());
}
