//! A replica takes over, with the former primary dead or only cut off.

use conformance_tests::{
    Case,
    faults::{self, Plan},
};
use lock_core::prelude::*;

use crate::deployment::{Admin, Space, direct_url, fault, with_options};

pub async fn failovers_break_no_promise(case: Case, _: &str) {
    faults::run(&case, &Plan { workers: 4, grants: 300, faults: 2, server_only: true }).await;
}

/// The holder never hears of the failover, as if the Sentinels were beyond its reach too.
pub async fn a_cut_off_primary_confirms_nothing(case: Case, stem: &str) {
    let mut space = Space::new(&case, stem);
    let b = space.client().await;
    let (_, port): (String, u16) =
        Admin::of(stem).await.ask("SENTINEL GET-MASTER-ADDR-BY-NAME fairlock").await;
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
