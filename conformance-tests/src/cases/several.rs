//! Several keys at once.

use std::{sync::Arc, time::Duration};

use lock_core::{Error, prelude::*};
use tokio::{sync::Mutex, task::JoinSet};

use crate::Case;

pub async fn any_order_is_free_of_deadlock(case: Case) {
    let resources = Arc::new([(); 4].map(Mutex::new));
    let mut tasks = JoinSet::new();
    for (n, client) in case.clients::<3>().await.into_iter().enumerate() {
        let (case, resources) = (case.clone(), resources.clone());
        tasks.spawn(async move {
            let mut random = fastrand::Rng::with_seed(case.seed ^ n as u64);
            for _ in 0..10 {
                let mut keys = [0, 1, 2, 3];
                random.shuffle(&mut keys);
                let named = [keys[0], keys[1], keys[2], keys[0]]
                    .map(|key| case.request_for(&key.to_string()));
                let all = case
                    .within(case.scale.prompt * 5, "all three keys", client.lock_all(named))
                    .await;
                let guards = all.expect("the keys are granted");
                assert!(guards.len() == 3 && guards.is_held());
                let _used =
                    [0, 1, 2].map(|n| resources[keys[n]].try_lock().expect("no second holder"));
                tokio::task::yield_now().await;
            }
        });
    }
    tasks.join_all().await;
}

pub async fn a_timeout_leaves_none_held(case: Case) {
    let [a, b] = case.clients().await;
    let _middle = case.hold(&a, case.request_for("b")).await;
    let requests =
        ["c", "b", "a"].map(|name| case.request_for(name).timeout(Duration::from_millis(300)));
    let ended = b.lock_all(requests).await;
    assert!(
        matches!(&ended, Err(Error::Timeout { key, .. }) if *key == case.key("b")),
        "got {ended:?}"
    );
    let rest =
        case.promptly("the other keys", a.lock_all(["a", "c"].map(|name| case.request_for(name))));
    rest.await.expect("they are free").release().await.expect("held guards release");
}
