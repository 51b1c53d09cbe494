//! Shards as earlier releases left them.

#[path = "../../../tests/formats/scene.rs"]
mod scene;

use conformance_tests::{Case, Suite};
use lock_core::{Locks, StoreUrl};
use lock_redis::{RedisLocks, redis};
use url::Url;

use crate::{
    CLUSTER,
    deployment::{url, with_options},
};

pub fn add_to(suite: Suite, stem: &'static str) -> Suite {
    suite.with("formats::format_1_opens_whole", move |case| format_1_opens_whole(case, stem))
}

async fn format_1_opens_whole(case: Case, stem: &str) {
    let (dump, report) = match stem {
        CLUSTER => (
            include_str!("../../../tests/formats/0.1.0/redis-cluster.hex"),
            include_str!("../../../tests/formats/0.1.0/redis-cluster.txt"),
        ),
        _ => (
            include_str!("../../../tests/formats/0.1.0/redis.hex"),
            include_str!("../../../tests/formats/0.1.0/redis.txt"),
        ),
    };
    let prefix = case.key("locks");
    let dump = dump.replace(" fairlock:", &format!(" {prefix}:"));
    let lines: Vec<Vec<_>> = dump.lines().map(|line| line.split(' ').collect()).collect();
    for words in &lines {
        let bytes = words[2..].iter().map(|word| hex::decode(&word[2..]).expect("hexadecimal"));
        send(stem, redis::cmd(words[0]).arg(words[1]).arg(bytes.collect::<Vec<_>>())).await;
    }
    let url = with_options(&url(stem), &format!("prefix={prefix}&max_lease=4h"));
    let locks = Locks::new(RedisLocks::connect(&url).await.expect("a client"));
    scene::check(&locks, report).await.expect("the stored locks work");
    // These tickets would stay until 2100.
    for words in &lines {
        send(stem, redis::cmd("DEL").arg(words[1])).await;
    }
}

/// Runs a command on whichever of the deployment's nodes has its key.
async fn send(stem: &str, command: &redis::Cmd) {
    let on = async |node: &Url| {
        let plain = node.as_str().replacen(node.scheme(), "redis", 1);
        let mut link = redis::Client::open(plain)?.get_multiplexed_async_connection().await?;
        command.exec_async(&mut link).await
    };
    let mut node = StoreUrl::parse(&url(stem)).expect("a URL").per_host().next().expect("a host");
    let Err(error) = on(&node).await else { return };
    let moved = error.redirect_node().and_then(|(address, _)| address.rsplit_once(':'));
    let (host, port) = moved.unwrap_or_else(|| panic!("{error}"));
    node.set_host(Some(host)).expect("a host");
    node.set_port(port.parse().ok()).expect("a port");
    on(&node).await.expect("the key's own node takes it");
}
