//! Encrypted connections.

use conformance_tests::{Case, Suite};
use lock_postgres::PostgresLocks;

use crate::own::{assert_names, take_turns};

pub fn add_to(suite: Suite) -> Suite {
    suite.with("tls_is_verified", tls_is_verified)
}

async fn tls_is_verified(case: Case) {
    let [a, b] = case.clients().await;
    take_turns(&case, &a, &b).await;
    let url = std::env::var("FAIRLOCK_POSTGRES_TLS_URL").expect("a URL");
    let (untrusting, _) = url.split_once("&sslrootcert=").expect("the URL names its root last");
    assert_names(PostgresLocks::connect(untrusting).await, "certificate");
}
