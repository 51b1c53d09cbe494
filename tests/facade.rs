//! The crate as an application uses it.
#![cfg(feature = "memory")]

use std::{sync::Arc, time::Duration};

use fairlock::{BoxError, Error, prelude::*};

async fn refusal(url: &str) -> String {
    match fairlock::connect(url).await {
        Err(Error::Invalid(why)) => why,
        other => panic!("{url} gave {other:?}"),
    }
}

#[tokio::test]
async fn each_memory_url_is_a_fresh_store() {
    let mut guards = Vec::new();
    for url in ["memory:", " MEMORY:// "] {
        guards.push(fairlock::connect(url).await.unwrap().try_lock("key").await.unwrap().unwrap());
    }
    assert!(guards.iter().all(Guard::is_held));
}

#[tokio::test]
async fn a_bad_url_is_explained_without_its_password() {
    for (url, cause) in [
        ("", "scheme"),
        ("mysql://app:secret@127.0.0.1/db", "unknown scheme \"mysql\""),
        ("app:secret@127.0.0.1/db", "scheme"),
        ("memory:?colour=red", "unknown option \"colour\""),
        ("memory:?x&password=a&secret", "password"),
        ("memory:?a=b?password=secret", "second `?`"),
        ("memory:shared", "fresh store"),
        ("postgres://app:1?secret@127.0.0.1/db", "percent-encode"),
        ("postgres://app:secret@127.0.0.1:port/db", "port"),
    ] {
        let why = refusal(url).await;
        assert!(why.contains(cause) && !why.contains("secret"), "{url} gave {why}");
    }
}

#[cfg(not(feature = "postgres"))]
#[tokio::test]
async fn a_missing_feature_is_named() {
    assert!(refusal("postgres://127.0.0.1/db").await.contains("feature `postgres`"));
}

#[tokio::test(start_paused = true)]
async fn defaults_apply_unless_the_request_says_otherwise() {
    let locks = fairlock::connect("memory:").await.unwrap();
    let locks = locks.default_timeout(Duration::from_secs(3)).default_metadata("web");
    let _guards = (locks.lock("a").await, locks.lock(Request::new("b").metadata("job")).await);
    let listed = locks.list("").await.unwrap();
    assert_eq!([0, 1].map(|n| &*listed[n].holders[0].metadata), ["web", "job"]);
    let error = locks.lock_all(["a", "c"]).await.unwrap_err();
    assert_eq!(error.to_string(), "timed out after 3s waiting for key \"a\"");
}

#[tokio::test]
async fn with_lock_can_be_spawned_on_a_trait_object_and_passes_any_error_on() {
    let locks: Arc<dyn DistributedLock> = Arc::new(fairlock::connect("memory:").await.unwrap());
    let task = tokio::spawn(async move {
        let key = String::from("key");
        let body = async |guard: &Guard| Ok::<_, BoxError>(guard.key().parse::<u8>()?);
        Ok::<_, BoxError>(locks.with_lock(&key, body).await?)
    });
    assert_eq!(task.await.unwrap().unwrap_err().to_string(), "invalid digit found in string");
}
