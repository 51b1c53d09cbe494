//! Slots, and the replicas of their primaries.

use std::time::Duration;

use conformance_tests::Case;
use futures_util::future::try_join_all;
use lock_core::{Locks, Request, prelude::*};
use lock_redis::{RedisLocks, redis::InfoDict};
use tokio::time::sleep;

use crate::deployment::{Admin, SHORT, Space, assert_says, direct_url, first_port, shard_of};

struct Primary {
    id: String,
    port: u16,
    admin: Admin,
}

async fn primaries(stem: &str) -> Vec<Primary> {
    let listing: String = Admin::of(stem).await.ask("CLUSTER NODES").await;
    let mut primaries = Vec::new();
    for line in listing.lines().filter(|line| line.contains("master")) {
        let words: Vec<_> = line.split([' ', ':', '@']).collect();
        let port = words[2].parse().expect("a port");
        primaries.push(Primary { id: words[0].to_owned(), port, admin: Admin::at(port).await });
    }
    primaries
}

/// Puts the primary that has the shard of the key `key` first, and gives its slot.
async fn owner_first(primaries: &mut [Primary], space: &Space) -> u16 {
    let name = space.name(shard_of("key"), "locks");
    let slot = primaries[0].admin.ask(&format!("CLUSTER KEYSLOT {name}")).await;
    while primaries[0].admin.ask::<u32>(&format!("CLUSTER COUNTKEYSINSLOT {slot}")).await == 0 {
        primaries.rotate_left(1);
    }
    slot
}

pub async fn keys_spread_over_the_primaries(case: Case, stem: &str) {
    let space = Space::new(&case, stem);
    let a = space.client().await;
    let _guards = try_join_all((0..300).map(|n| a.lock(format!("{{job}}/{n}")))).await;
    for Primary { admin, port, .. } in primaries(stem).await {
        let mut held = 0;
        for name in admin.ask::<Vec<String>>(&format!("KEYS {}:*:locks", space.prefix)).await {
            held += admin.ask::<usize>(&format!("HLEN {name}")).await - 1;
        }
        assert!(held > 50, "the primary on port {port} has {held} of 300 keys");
    }
    assert_says(RedisLocks::connect(&direct_url(first_port(stem))).await, "redis+cluster");
}

pub async fn a_slot_migrates_under_a_holder(case: Case, stem: &str) {
    let (space, mut primaries) = (Space::new(&case, stem), primaries(stem).await);
    let (a, b) = (space.client().await, Locks::new(space.client().await));
    // Only a primary that is older than the record can tell that it is complete.
    sleep(SHORT).await;
    let guard = a.lock("key").await.expect("a grant");
    let waiter = case.enqueue(&b, Request::new("key")).await;
    let slot = owner_first(&mut primaries, &space).await;
    let (from, to) = (&primaries[0], &primaries[1]);

    to.admin.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", from.id)).await;
    from.admin.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", to.id)).await;
    let names: Vec<String> = from.admin.ask(&format!("CLUSTER GETKEYSINSLOT {slot} 10000")).await;
    let (port, names) = (to.port, names.join(" "));
    from.admin.run(&format!("MIGRATE 127.0.0.1 {port}  0 5000 AUTH fairlock KEYS {names}")).await;
    sleep(SHORT * 3 / 2).await;
    let while_asking = guard.check();
    for node in [to, from, &primaries[2]] {
        node.admin.run(&format!("CLUSTER SETSLOT {slot} NODE {}", to.id)).await;
    }
    while_asking.expect("renewals follow ASK");
    sleep(SHORT * 3 / 2).await;
    guard.release().await.expect("renewals follow MOVED");
    assert!(case.granted("the waiter's grant", waiter).await.is_held());
}

pub async fn a_write_needs_the_configured_replica(case: Case, stem: &str) {
    let (space, mut primaries) = (Space::new(&case, stem), primaries(stem).await);
    let a = space.client().await;
    let guard = a.lock("key").await.expect("a grant");
    owner_first(&mut primaries, &space).await;
    let admin = &primaries[0].admin;
    admin.run("ACL SETUSER peer off").await;
    admin.run("CLIENT KILL USER peer").await;
    sleep(SHORT).await;
    let (held, tried) = (guard.is_held(), a.try_lock(Request::new("key").lease(SHORT / 4)).await);
    admin.run("ACL SETUSER peer on").await;
    while !admin
        .ask::<InfoDict>("INFO")
        .await
        .get("slave0")
        .is_some_and(|r: String| r.contains("online"))
    {
        sleep(Duration::from_millis(100)).await;
    }
    assert!(!held, "a renewal was confirmed without the replica");
    assert_says(tried, "0 of its 1 replicas");
}
