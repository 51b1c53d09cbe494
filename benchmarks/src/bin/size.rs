//! Long queues, many keys and overload. It fails if a lock is lost, or a cost grows with size.
//!
//! This is a program of its own, because counting allocations would slow the benchmarks.

use std::{
    alloc::System,
    time::{Duration, Instant},
};

use benchmarks::{Result, Target, fresh_prefix};
use cap::Cap;
use fairlock::{Error, limits::DEFAULT_LEASE, prelude::*};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::{task::JoinSet, time::sleep};

#[global_allocator]
static ALLOCATOR: Cap<System> = Cap::new(System, usize::MAX);

/// What one ticket costs.
#[derive(Clone, Copy)]
struct Cost {
    bytes: usize,
    time: Duration,
}

/// The arguments name the stores. The default is memory and each whose FAIRLOCK_*_URL is set.
#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    let names: Vec<String> = std::env::args().skip(1).collect();
    for target in Target::configured(&names)?.iter().filter(|target| !target.is_far()) {
        let (name, by_cas) = (&target.name, target.backend() == "cassandra");
        let (waiters, keys) = if by_cas { (1000, 1000) } else { (10_000, 100_000) };
        // The first round only warms the server and the client up.
        queue(target, waiters / 10).await?;
        let costs = [queue(target, waiters / 10).await?, queue(target, waiters).await?];
        report(&format!("{name}: {waiters} waiters on one key"), costs, !by_cas)?;
        let costs = [
            hold(target, keys / 10, Duration::ZERO).await?,
            hold(target, keys, DEFAULT_LEASE * 3).await?,
        ];
        report(&format!("{name}: {keys} keys held for three leases"), costs, !by_cas)?;
        overload(target).await?;
        if by_cas {
            age(target).await?;
        }
    }
    Ok(())
}

fn report(what: &str, [tenth, full]: [Cost; 2], time_is_flat: bool) -> Result {
    println!(
        "{what}: {} bytes and {:.1?} each; at a tenth of the size, {} bytes and {:.1?}",
        full.bytes, full.time, tenth.bytes, tenth.time
    );
    ensure(full.bytes <= tenth.bytes * 3 / 2, "memory for each ticket grows")?;
    ensure(!time_is_flat || full.time <= tenth.time * 2, "time for each operation grows")
}

fn ensure(holds: bool, otherwise: &str) -> Result {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

/// Queues `count` waiters from two clients behind a holder, and lets them through.
async fn queue(target: &Target, count: usize) -> Result<Cost> {
    let (clients, key) = ([target.connect().await?, target.connect().await?], fresh_prefix());
    let holder = clients[0].lock(&key).await?;
    let (before, mut waiters) = (ALLOCATOR.allocated(), JoinSet::new());
    for n in 0..count {
        let (locks, key) = (clients[n % 2].clone(), key.clone());
        waiters
            .spawn(async move { Ok::<_, Error>((locks.lock(key).await?.token(), Instant::now())) });
        // The clients alternate in short runs, so that most grants go through the store.
        if n % 4 == 3 {
            sleep(Duration::from_millis(1)).await;
        }
    }
    while clients[0].status(&key).await?.waiters.len() < count {
        ensure(waiters.try_join_next().is_none(), "a waiter ended before its turn")?;
        sleep(Duration::from_millis(100)).await;
    }
    let bytes = ALLOCATOR.allocated().saturating_sub(before) / count;
    let started = Instant::now();
    holder.release().await?;
    let mut grants = waiters.join_all().await.into_iter().collect::<fairlock::Result<Vec<_>>>()?;
    let time = started.elapsed() / count.try_into()?;
    grants.sort_by_key(|&(_, at)| at);
    ensure(grants.is_sorted_by_key(|&(token, _)| token), "the waiters were not granted in order")?;
    Ok(Cost { bytes, time })
}

async fn hold(target: &Target, count: usize, time: Duration) -> Result<Cost> {
    let (locks, prefix) = (target.connect().await?, fresh_prefix());
    let (before, started) = (ALLOCATOR.allocated(), Instant::now());
    let grants = stream::iter(0..count).map(|n| locks.lock(format!("{prefix}{n}")));
    let guards: Vec<Guard> = grants.buffer_unordered(256).try_collect().await?;
    let each = started.elapsed() / count.try_into()?;
    sleep(time).await;
    guards.iter().try_for_each(Guard::check)?;
    let bytes = ALLOCATOR.allocated().saturating_sub(before) / count;
    stream::iter(guards).map(Guard::release).buffer_unordered(256).try_collect::<()>().await?;

    // The memory backend's figure includes the store, and a compare-and-set client has a cache.
    let (left, plain) = (
        ALLOCATOR.allocated().saturating_sub(before),
        ["redis", "postgres"].contains(&target.backend()),
    );
    ensure(!plain || bytes <= 1024, &format!("a held lock costs {bytes} bytes"))?;
    ensure(left < 4 << 20, &format!("{left} bytes are left after the locks have gone"))?;
    Ok(Cost { bytes, time: each })
}

/// Fills one key's queue to its limit while 100 other locks are held, and floods the store on top.
async fn overload(target: &Target) -> Result {
    let (locks, prefix) = (target.connect().await?, fresh_prefix());
    let held = locks.lock_all((0..100).map(|n| format!("{prefix}held/{n}"))).await?;
    let (crowded, started) = (Request::new(format!("{prefix}crowded")).shared(), Instant::now());
    let (mut readers, mut joins) =
        (Vec::new(), stream::repeat_with(|| locks.lock(&crowded)).buffer_unordered(256));
    let refusal = loop {
        match joins.next().await.ok_or("an endless stream ended")? {
            Ok(reader) => readers.push(reader),
            Err(error @ Error::QueueFull { .. }) => break error,
            Err(error) => return Err(error.into()),
        }
        ensure(readers.len() <= fairlock::limits::QUEUE_TICKETS, "the queue has no limit")?;
    };
    drop(joins);
    let filled = started.elapsed();

    let flood = stream::iter(0..).take_until(sleep(DEFAULT_LEASE * 3 / 2));
    let flood = flood
        .map(|n: u64| locks.lock(format!("{prefix}flood/{}", n % 50_000)))
        .buffer_unordered(20_000);
    let (granted, failed) = flood
        .fold(
            (0, 0),
            async |(ok, not), ended| if ended.is_ok() { (ok + 1, not) } else { (ok, not + 1) },
        )
        .await;
    held.iter().chain(&readers).try_for_each(Guard::check)?;
    println!(
        "{}: refused after {} tickets in {filled:.1?} ({refusal}); a flood of 20,000 at a time had {granted} granted and {failed} failed; no held lock was lost",
        target.name,
        readers.len()
    );
    stream::iter(readers).map(Guard::release).buffer_unordered(256).try_collect::<()>().await?;
    Ok(held.release().await?)
}

/// A key must not slow down with use, as it would if each acquisition left a tombstone.
async fn age(target: &Target) -> Result {
    let (locks, old) = (target.connect().await?, fresh_prefix());
    let cycles = async |key: &str, count: u32| {
        let started = Instant::now();
        for _ in 0..count {
            drop(locks.lock(key).await?);
        }
        Result::Ok(started.elapsed() / count)
    };
    cycles(&old, 200_000).await?;
    // The young key comes second, so that the server is as warm for the one as for the other.
    let young = fresh_prefix();
    cycles(&young, 2000).await?;
    let (young, old) = (cycles(&young, 2000).await?, cycles(&old, 2000).await?);
    println!(
        "{}: a cycle takes {old:.1?} after 200,000 acquisitions, and {young:.1?} after 2,000",
        target.name
    );
    ensure(old <= young * 3 / 2, "a key slows down with use")
}
