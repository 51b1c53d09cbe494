//! A replica takes over, with the former primary dead or only cut off.

use std::time::Instant;

use conformance_tests::{
    Case,
    faults::{self, Plan},
};
use futures_util::future::join_all;
use lock_core::prelude::*;
use lock_redis::{RedisLocks, redis::InfoDict};

use crate::deployment::{Admin, Space, assert_says, direct_url, fault, first_port, with_options};

pub async fn failovers_break_no_promise(case: Case, _: &str) {
    faults::run(&case, &Plan { workers: 4, grants: 300, faults: 2, server_only: true }).await;
}

/// The holder never hears of the failover, as if the Sentinels were beyond its reach too.
pub async fn a_cut_off_primary_confirms_nothing(case: Case, stem: &str) {
    let mut space = Space::new(&case, stem);
    let b = space.client().await;
    let port = primary_port(stem).await;
    space.url = with_options(&direct_url(port), &format!("{}&replicas=2", space.options));
    let guard = space.client().await.lock("key").await.expect("a grant");
    let successor = async {
        loop {
            if let Ok(next) = b.lock("key").await {
                return (next.token(), guard.is_held());
            }
        }
    };
    let ((), (token, both_held)) = tokio::join!(fault(stem, "primary_is_cut_off"), successor);
    assert!(!both_held && token > guard.token());
}

/// A Sentinel that was reset behind a partition lists fewer replicas than the primary has.
pub async fn a_sentinel_cannot_lower_the_quorum(case: Case, stem: &str) {
    let space = Space::new(&case, stem);
    let told = async |replicas| {
        let url = with_options(&space.url, &format!("replicas={replicas}"));
        RedisLocks::connect(&url).await.expect("a client that is told the count connects");
    };
    told(4).await;
    assert_says(RedisLocks::connect(&space.url).await, "lists 2 replicas where there were 4");
    told(3).await;
    assert!(space.client().await.lock("key").await.expect("a grant").is_held());
}

/// Without the login it finds neither replicas nor peers, like one that restarts behind a partition.
pub async fn a_lone_sentinel_is_not_believed(_: Case, stem: &str) {
    let (sentinel, port) = (Admin::of(stem).await, first_port(stem));
    sentinel.run(&format!("SENTINEL MONITOR lone 127.0.0.1 {} 2", primary_port(stem).await)).await;
    let url =
        format!("redis+sentinel://:fairlock@127.0.0.1:{port}/lone?sentinel_password=fairlock");
    let connected = RedisLocks::connect(&url).await;
    sentinel.run("SENTINEL REMOVE lone").await;
    assert_says(connected, "knows only 1 of the 2 Sentinels");
}

/// Also prints what the acknowledgements cost.
pub async fn only_a_configured_replica_is_waited_for(case: Case, stem: &str) {
    let admin = Admin::at(primary_port(stem).await).await;
    let waits =
        async || admin.ask::<InfoDict>("INFO commandstats").await.get::<String>("cmdstat_wait");
    for (tasks, cycles) in [(1, 2000), (256, 40)] {
        for options in ["", "&replicas=0"] {
            let mut space = Space::new(&case, stem);
            space.url += options;
            let (locks, before, started) = (space.client().await, waits().await, Instant::now());
            let locks = &locks;
            join_all((0..tasks).map(|task| async move {
                for _ in 0..cycles {
                    drop(locks.lock(task.to_string()).await.expect("a grant"));
                }
            }))
            .await;
            let rate = f64::from(tasks * cycles) / started.elapsed().as_secs_f64();
            locks.close().await.expect("the leaves are sent");
            let waited = waits().await != before;
            println!("{tasks} tasks, acknowledged: {waited}, {rate:.0} cycles/s");
            assert_eq!(waited, options.is_empty());
        }
    }
}

async fn primary_port(stem: &str) -> u16 {
    let sentinel = Admin::of(stem).await;
    sentinel.ask::<(String, u16)>("SENTINEL GET-MASTER-ADDR-BY-NAME fairlock").await.1
}
