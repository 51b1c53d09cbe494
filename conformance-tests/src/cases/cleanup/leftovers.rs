//! Nothing accumulates, in the client or in the store.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, future::try_join_all, stream};
use lock_core::{limits::LONGEST_LEASE, prelude::*};
use tokio::{runtime::Handle, time::sleep};

use crate::{Case, Client, Stored, heap};

/// Less than a pointer, so that no leak fits in it.
const BYTES_PER_CYCLE: usize = 4;
/// What buffers and timers differ by between two quiet moments.
const NOISE_BYTES: usize = 8 << 10;

pub async fn many_cycles_leave_nothing(case: Case) {
    let a = case.client().await;
    let tasks = || Handle::current().metrics().num_alive_tasks();
    drop(case.hold(&a, case.request()).await);
    case.until_free(&a).await;
    let baseline = tasks();
    let on_one_key = async |cycles| {
        for _ in 0..cycles {
            drop(a.lock(case.request()).await.expect("a free key is granted"));
        }
        case.until_free(&a).await;
    };
    assert_memory_levels_off(&case, "on one key", BYTES_PER_CYCLE, on_one_key).await;
    // A client may have opened a further connection or two, each with a task.
    assert!(tasks() <= baseline + 4, "{} tasks are alive, up from {baseline}", tasks());

    let on_new_keys = async |cycles| use_keys_once(&case, &a, cycles).await;
    let allowed = BYTES_PER_CYCLE + case.scale.cached_per_key;
    assert_memory_levels_off(&case, "on new keys", allowed, on_new_keys).await;
}

/// A leak shows in every round, and a new connection or a larger buffer in only one, so the first
/// level round settles it. Each round has as many cycles as all before it, so a leak into a
/// collection that grows by doubling cannot sit one out.
async fn assert_memory_levels_off<F: Future<Output = ()>>(
    case: &Case,
    what: &str,
    allowed_per_cycle: usize,
    run: impl Fn(usize) -> F,
) {
    let mut cycles = case.scale.cycles / 2;
    run(cycles).await;
    let (mut before, mut rises) = (quiet_heap().await, Vec::new());
    while rises.len() < 4 {
        run(cycles).await;
        let after = quiet_heap().await;
        if after.abs_diff(before) <= NOISE_BYTES + cycles * allowed_per_cycle {
            return;
        }
        // A large fall, as when an earlier case's client goes, could hide a rise, and decides nothing.
        if after > before {
            rises.push(format!("from {before} to {after} bytes in {cycles} cycles"));
        }
        (before, cycles) = (after, (cycles * 2).min(case.scale.cycles * 4));
    }
    panic!("memory does not level off with cycles {what}: it went {}", rises.join(", then "));
}

/// The least of several readings, which leaves out what a call in flight has borrowed.
async fn quiet_heap() -> usize {
    let mut least = usize::MAX;
    for _ in 0..20 {
        sleep(Duration::from_millis(5)).await;
        least = least.min(heap::allocated().expect("the program calls count_allocations!"));
    }
    least
}

/// Locks and drops new keys, and returns once the store shows them all as free.
async fn use_keys_once(case: &Case, locks: &Client, count: usize) {
    let name = format!("once/{:x}/", fastrand::u64(..));
    let once = |n| locks.lock(case.request_for(&format!("{name}{n}")));
    let mut grants = stream::iter(0..count).map(once).buffer_unordered(64);
    while let Some(granted) = grants.next().await {
        drop(granted.expect("a free key is granted"));
    }
    let freed = async {
        while !locks.list(&case.key(&name)).await.expect("list answers").is_empty() {
            sleep(Duration::from_millis(20)).await;
        }
    };
    case.within(case.scale.long_lease / 2, "the dropped keys to be free", freed).await;
}

/// It mostly waits for the store's clean-up, so it has few keys and runs beside other cases.
pub async fn keys_used_once_leave_nothing(case: Case) {
    let [a, dead] = case.clients().await;
    let abandoned =
        (0..20).map(|n| dead.lock(case.request_for(&format!("dead/{n}")).lease(case.scale.lease)));
    let abandoned = try_join_all(abandoned).await.expect("free keys are granted");
    let seen = stored(&case).await;
    for key in abandoned.iter().map(Guard::key) {
        let shows = seen.iter().any(|stored| stored.key == key);
        assert!(shows, "the fixture does not show the held key {key:?}, only {seen:?}");
    }
    dead.sever();
    use_keys_once(&case, &a, (case.scale.cycles / 50).max(20)).await;
    sleep(case.scale.lease + case.scale.overstay + case.scale.prompt / 4).await;
    assert_eq!(a.list(&case.key("")).await.expect("list answers"), []);

    case.fixture.hasten_cleanup(&case.key("")).await.expect("the fixture hastens the clean-up");
    until_nothing_is_stored(&case, &a).await;
    for old in abandoned {
        let guard = case.hold(&a, Request::new(old.key()).lease(case.scale.lease)).await;
        assert!(guard.token() > old.token(), "a token went back after a clean-up");
    }
}

async fn stored(case: &Case) -> Vec<Stored> {
    case.fixture.stored(&case.key("")).await.expect("the fixture looks at the store")
}

/// What the database will drop by itself counts as gone, if that is within the longest lease of
/// the key's last ticket.
async fn until_nothing_is_stored(case: &Case, locks: &Client) {
    let (started, limit) = (Instant::now(), case.scale.cleanup);
    let longest_ttl = LONGEST_LEASE + case.scale.long_lease + case.expired();
    let elsewhere = Request::new(format!("elsewhere/{}", case.key(""))).lease(case.scale.lease);
    loop {
        let late = started.elapsed() > limit;
        let mut left = stored(case).await;
        left.retain(|stored| stored.ttl.is_none_or(|ttl| ttl > longest_ttl));
        let Some(example) = left.first() else { return };
        assert!(!late, "{} entries are still stored after {limit:?}: {example:?}", left.len());
        // Only a client in use has to tidy.
        drop(locks.try_lock(&elsewhere).await.expect("try_lock answers"));
        sleep(Duration::from_millis(250)).await;
    }
}
