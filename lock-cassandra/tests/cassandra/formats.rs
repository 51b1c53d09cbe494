//! Tables as earlier releases left them.

#[path = "../../../tests/formats/scene.rs"]
mod scene;

use conformance_tests::{Case, Suite};
use lock_cassandra::CassandraLocks;
use lock_core::Locks;

use crate::{execute, node, session};

pub fn add_to(suite: Suite) -> Suite {
    suite.with_alone("formats::record_1_opens_whole", record_1_opens_whole)
}

async fn record_1_opens_whole(_: Case) {
    let (admin, mut url) = (session().await, node());
    let keyspace = format!("fairlock_test_{}", fastrand::u64(..));
    let one = "{'class': 'SimpleStrategy', 'replication_factor': 1}";
    execute(&admin, &format!("CREATE KEYSPACE {keyspace} WITH replication = {one}")).await;
    execute(&admin, &format!("USE {keyspace}")).await;
    for statement in include_str!("../../../tests/formats/0.1.0/cassandra.cql").lines() {
        execute(&admin, statement).await;
    }
    url.set_path(&keyspace);
    url.set_query(None);
    let locks = Locks::new(CassandraLocks::connect(url.as_str()).await.expect("a client"));
    let report = include_str!("../../../tests/formats/0.1.0/cassandra.txt");
    scene::check(&locks, report).await.expect("the stored locks work");
    execute(&admin, &format!("DROP KEYSPACE {keyspace}")).await;
}
