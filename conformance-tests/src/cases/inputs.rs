//! Limits, odd text and odd durations, and what `status` shows of them.

use std::time::Duration;

use lock_core::{Error, Mode, limits, prelude::*};
use tokio::time::sleep;

use crate::Case;

const TWENTY_ONE_YEARS: Duration = Duration::from_secs(21 * 365 * 24 * 3600);

pub async fn limits_are_enforced(case: Case) {
    let a = case.client().await;
    let refused = [
        (Request::new(""), "1024"),
        (Request::new("k".repeat(limits::KEY_BYTES + 1)), "1024"),
        (case.request_for("a\0b"), "NUL"),
        (case.request().metadata("m".repeat(limits::METADATA_BYTES + 1)), "4096"),
        (case.request().expiry(Duration::ZERO), "expiry"),
    ];
    for (request, limit) in refused {
        let ended = a.lock(request).await;
        assert!(matches!(&ended, Err(Error::Invalid(why)) if why.contains(limit)), "got {ended:?}");
    }
    assert!(matches!(a.status("").await, Err(Error::Invalid(_))));

    // Random text, because a store may have a limit that applies after compression.
    let mut random = fastrand::Rng::with_seed(case.seed);
    let mut text = |bytes| (0..bytes).map(|_| random.alphanumeric()).collect::<String>();
    let (name, metadata) =
        (text(limits::KEY_BYTES - case.key("").len()), text(limits::METADATA_BYTES));
    let guard = case.hold(&a, case.request_for(&name).metadata(&metadata)).await;
    let _waiter = case.enqueue(&a, case.request_for(&name)).await;
    assert_eq!(a.status(guard.key()).await.expect("status answers").holders[0].metadata, metadata);
}

pub async fn any_text_is_a_key(case: Case) {
    let a = case.client().await;
    let mut names = [
        "a",
        "A",
        "a ",
        " a",
        "é",
        "e\u{301}",
        "🔒",
        "'; DROP TABLE keys; --",
        "\"",
        "\\",
        "$$",
        "%",
        "_",
        "*",
        "?",
        "[a]",
        "{",
        "}",
        "{}",
        "{a}b",
        ":",
        "a:b",
        "a,b",
        "\n",
        "\u{1b}[2J",
        "\u{10ffff}",
        "NULL",
    ];
    let mut guards = Vec::new();
    for name in names {
        let request = case.request_for(name).metadata(format!("{name}\0{name}"));
        guards.push(
            a.try_lock(request).await.expect(name).expect("no two of these keys are the same"),
        );
    }
    names.sort_unstable();
    let listed = a.list(&case.key("")).await.expect("list answers");
    let listed: Vec<_> =
        listed.into_iter().map(|s| (s.key, s.holders[0].metadata.clone())).collect();
    assert_eq!(listed, names.map(|name| (case.key(name), format!("{name}\0{name}"))));
    for pattern in ["%", "_", "*", "?", "[a]", "\\"] {
        let listed = a.list(&case.key(pattern)).await.expect("list answers");
        assert_eq!(listed.len(), 1, "the prefix {pattern:?} is plain text, but matched {listed:?}");
    }
}

pub async fn odd_durations_are_safe(case: Case) {
    let [a, b] = case.clients().await;
    let ms = Duration::from_millis;
    let huge = [ms(1 << 31), TWENTY_ONE_YEARS, Duration::MAX];
    for lease in [Duration::ZERO, Duration::from_nanos(1)].into_iter().chain(huge) {
        let ended = a.lock(case.request().lease(lease)).await;
        assert!(matches!(ended, Err(Error::Invalid(_))), "a lease of {lease:?} gave {ended:?}");
    }
    let mut guards = Vec::new();
    for (n, duration) in huge.into_iter().enumerate() {
        let request = case.request_for(&format!("huge/{n}")).timeout(duration).expiry(duration);
        guards.push(case.hold(&a, request).await);
    }
    for lease in [ms(999), ms(1500)] {
        match a.lock(case.request_for(&format!("{lease:?}")).lease(lease)).await {
            Err(Error::Invalid(_)) if lease < case.scale.lease => {}
            granted => guards.push(granted.expect("a lease within the range is accepted")),
        }
    }
    sleep(ms(2000)).await;
    for guard in &guards {
        guard.check().expect("no duration ends a hold early");
        let tried = b.try_lock(Request::new(guard.key()).lease(case.scale.lease)).await;
        assert!(matches!(tried, Ok(None)), "{} gave {tried:?}", guard.key());
    }
    let instant = case.request().timeout(case.scale.prompt).expiry(Duration::from_nanos(1));
    let instant = case.hold(&a, instant).await;
    drop(case.hold(&b, case.request().timeout(case.scale.prompt)).await);
    assert!(!instant.is_held());
}

pub async fn status_and_list_report_the_queue(case: Case) {
    let [a, b] = case.clients().await;
    assert!(a.status(&case.key("key")).await.expect("status answers").is_free());
    let guard = case.hold(&a, case.request().metadata("deploy 41")).await;
    let _other = case.hold(&a, case.request_for("other")).await;
    let _waiters = [case.enqueue(&b, case.request()).await, case.enqueue(&a, case.request()).await];

    let status = b.status(guard.key()).await.expect("status answers");
    let ([holder], [first, second]) = (&status.holders[..], &status.waiters[..]) else {
        panic!("expected one holder and two waiters in {status:#?}");
    };
    assert_eq!(
        (holder.token, holder.mode, &*holder.metadata),
        (guard.token(), Mode::Exclusive, "deploy 41")
    );
    assert!(holder.pid == std::process::id() && !holder.host.is_empty() && !holder.revoked);
    assert!(holder.lease_left > case.scale.long_lease / 4, "{holder:?}");
    assert!(holder.token < first.token && first.token < second.token);

    let keys = async |prefix| {
        let listed = b.list(&case.key(prefix)).await.expect("list answers");
        listed.into_iter().map(|status| status.key).collect::<Vec<_>>()
    };
    assert_eq!(keys("").await, [case.key("key"), case.key("other")]);
    assert_eq!(keys("ot").await, [case.key("other")]);
    assert!(keys("none").await.is_empty());
}
