//! Users store handles, and retry named requests across upgrades, so every release must read and
//! derive the same ones. Each store's own format is tested in its crate: see the README here.
#![cfg(feature = "memory")]

use std::time::Duration;

use fairlock::{Error, Handle, prelude::*};

#[test]
fn handles_keep_their_format() {
    for (text, token, key) in [
        ("fairlock1:7:0000000000000001000000000000000f:a:b", 7, "a:b"),
        (
            "fairlock1:4102444810631441:b23a991989786560000000000000001d: é\\'\"🔒\n",
            4102444810631441,
            " é\\'\"🔒\n",
        ),
    ] {
        let handle: Handle = text.parse().unwrap();
        assert_eq!((handle.key(), handle.token().get(), &*handle.to_string()), (key, token, text));
        let json = serde_json::Value::from(text);
        assert_eq!(serde_json::to_value(&handle).unwrap(), json);
        assert_eq!(serde_json::from_value::<Handle>(json).unwrap(), handle);
    }
    for bad in ["", "fairlock2:7:01:a", "fairlock1:-7:01:a", "fairlock1:7:xyz:a", "fairlock1:7:01:"]
    {
        assert!(matches!(bad.parse::<Handle>(), Err(Error::Invalid(_))), "{bad}");
    }
}

#[tokio::test]
async fn ids_of_named_requests_keep_their_format() {
    let named = |key| Request::new(key).name("run 7/é");
    for (request, id) in [
        (Request::new("key").name("abc"), "326f85b19c0543adeeb8c1b90013aafb"),
        (named("named"), "0d2572a2e956e646f29098c216413e2c"),
        (named("readers").shared(), "1c075dd122348c5de60250e26da15213"),
        (named("semaphore").permits(2, 5), "2bdeb4781423411e94230a55310a9e11"),
    ] {
        let locks = fairlock::connect("memory:").await.unwrap();
        let handle = locks.lock_detached(&request, Duration::from_secs(1)).await.unwrap();
        assert_eq!(handle.to_string().split(':').nth(2), Some(id), "{request:?}");
    }
}
