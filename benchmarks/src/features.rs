//! Everything else that users call, small and large.

use std::{
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use benchmarks::{Result, Target, fresh_prefix};
use fairlock::prelude::*;
use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};
use tokio::time::sleep;

type Figures = Vec<(String, String)>;

pub async fn run(targets: &[Target], time: Duration) -> Result {
    let targets: Vec<_> = targets.iter().filter(|target| !target.is_far()).collect();
    let mut columns = Vec::new();
    for target in &targets {
        let clients = [target.connect().await?, target.connect().await?];
        let mut figures = calls(&clients, time).await?;
        figures.extend(skewed(&clients, time * 4).await?);
        figures.extend(idle(&clients).await?);
        figures.extend(
            reads(&clients, if target.backend() == "cassandra" { 10_000 } else { 100_000 }, time)
                .await?,
        );
        figures.push(("`fairlock run KEY -- true`".to_owned(), command_line(target, time).await?));
        columns.push(figures);
    }
    println!(
        "| |{}",
        targets.iter().map(|target| format!(" {} |", target.name)).collect::<String>()
    );
    println!("|---|{}", "--:|".repeat(targets.len()));
    for (row, (name, _)) in columns.first().into_iter().flatten().enumerate() {
        println!(
            "| {name} |{}",
            columns.iter().map(|column| format!(" {} |", column[row].1)).collect::<String>()
        );
    }
    Ok(())
}

/// Repeats `call` on `tasks` tasks, and gives the calls a second.
async fn rate(tasks: usize, time: Duration, call: impl AsyncFn(usize) -> Result) -> Result<f64> {
    let started = Instant::now();
    let repeat = async |task| {
        let mut count = 0;
        while count == 0 || started.elapsed() < time {
            call(task).await?;
            count += 1;
        }
        Result::Ok(count)
    };
    let counts: Vec<u32> = try_join_all((0..tasks).map(repeat)).await?;
    Ok(f64::from(counts.iter().sum::<u32>()) / started.elapsed().as_secs_f64())
}

/// The mean time of one call, with nothing else going on.
async fn each(time: Duration, call: impl AsyncFn() -> Result) -> Result<String> {
    Ok(format!(
        "{:.1?}",
        Duration::from_secs_f64(1.0 / rate(1, time, async |_| call().await).await?)
    ))
}

async fn calls([a, b]: &[Locks; 2], time: Duration) -> Result<Figures> {
    let (prefix, mut figures) = (fresh_prefix(), Figures::new());
    let key = |name: &str| Request::new(format!("{prefix}{name}"));
    for (name, request) in
        [("Shared lock", key("shared").shared()), ("Semaphore of 8", key("permits").semaphore(8))]
    {
        let cycle = async |task: usize| {
            let _guard = [a, b][task % 2].lock(&request).await?;
            tokio::task::yield_now().await;
            Ok(())
        };
        figures.push((
            format!("{name}, 64 tasks, cycles a second"),
            format!("{:.0}", rate(64, time, cycle).await?),
        ));
    }
    let large = key(&"k".repeat(1000)).metadata("m".repeat(4096));
    let cycle = async || Ok(a.lock(&large).await.map(drop)?);
    figures
        .push(("Lock and drop, 1 KB key and 4 KB metadata".to_owned(), each(time, cycle).await?));
    for count in [2, 100] {
        let cycle =
            async || Ok(a.lock_all((0..count).map(|n| key(&n.to_string()))).await.map(drop)?);
        figures.push((format!("`lock_all` of {count} keys"), each(time, cycle).await?));
    }
    let _busy = a.lock(key("busy")).await?;
    let refused =
        async || b.try_lock(key("busy")).await?.map_or(Ok(()), |_| Err("two holders".into()));
    figures.push(("`try_lock` on a busy key".to_owned(), each(time, refused).await?));
    let detach = async || {
        let handle = a.lock_detached(key("detached"), Duration::from_secs(10)).await?;
        Ok(b.resume(&handle).await?.release().await?)
    };
    figures.push(("Lock, detach, resume elsewhere, release".to_owned(), each(time, detach).await?));
    Ok(figures)
}

/// 64 tasks hold keys for 1 to 50 ms. One key gets a third of the requests, so it always has a
/// queue, and the time that nobody holds it is what the lock costs.
async fn skewed(clients: &[Locks; 2], time: Duration) -> Result<Figures> {
    let (prefix, busy, started) =
        (fresh_prefix(), std::cell::Cell::new(Duration::ZERO), Instant::now());
    let hold = async |task: usize| {
        let key = (1000f64.powf(fastrand::f64().powi(2))) as u32;
        let _guard = clients[task % 2].lock(format!("{prefix}{key}")).await?;
        let granted = Instant::now();
        sleep(Duration::from_millis(fastrand::u64(1..=50))).await;
        busy.set(busy.get() + granted.elapsed() * u32::from(key == 1));
        Ok(())
    };
    rate(64, time, hold).await?;
    let used = 100.0 * busy.get().as_secs_f64() / started.elapsed().as_secs_f64();
    Ok(vec![(
        "Holds of 1 to 50 ms on skewed keys: hottest key in use".to_owned(),
        format!("{used:.1}%"),
    )])
}

/// The processor time that the whole machine has used, clients and servers together.
fn machine_busy() -> Result<Duration> {
    let stat = std::fs::read_to_string("/proc/stat")?;
    let ticks = stat
        .split_whitespace()
        .skip(1)
        .take(7)
        .map(str::parse::<u64>)
        .collect::<std::result::Result<Vec<_>, _>>()?;
    Ok(Duration::from_millis(10 * (ticks.iter().sum::<u64>() - ticks[3] - ticks[4])))
}

async fn idle([a, b]: &[Locks; 2]) -> Result<Figures> {
    let load = async || {
        let (before, time) = (machine_busy()?, Duration::from_secs(10));
        sleep(time).await;
        Result::Ok(100.0 * (machine_busy()? - before).as_secs_f64() / time.as_secs_f64())
    };
    let mut figures = Figures::new();
    for (name, keys) in [("one key", 1), ("a key each", 1000)] {
        let prefix = fresh_prefix();
        let _held = a.lock_all((0..keys).map(|n| format!("{prefix}{n}"))).await?;
        let waiters = try_join_all((0..1000).map(|n| b.lock(format!("{prefix}{}", n % keys))));
        let settled = async {
            sleep(Duration::from_secs(8)).await;
            load().await
        };
        let percent = tokio::select! {
            ended = waiters => return Err(format!("the waiters ended: {:?}", ended.err()).into()),
            percent = settled => percent?,
        };
        figures.push((
            format!("1,000 idle waiters, {name}: share of a core, client and server"),
            format!("{percent:.1}%"),
        ));
    }
    Ok(figures)
}

async fn reads([a, b]: &[Locks; 2], keys: usize, time: Duration) -> Result<Figures> {
    let prefix = fresh_prefix();
    let key = |n: usize| format!("{prefix}{:04}/{n}", n / 100);
    let held: Vec<Guard> =
        stream::iter(0..keys).map(|n| a.lock(key(n))).buffer_unordered(256).try_collect().await?;
    let list = async |prefix: &str, count: usize| match b.list(prefix).await?.len() {
        listed if listed == count => Ok(()),
        listed => Err(format!("{listed} keys were listed, not {count}").into()),
    };
    let status = async || Ok(b.status(&key(fastrand::usize(..keys))).await.map(drop)?);
    let figures = vec![
        ("Keys held for the next three rows".to_owned(), keys.to_string()),
        ("`status` of one".to_owned(), each(time, status).await?),
        (
            "`list` of 100 by prefix".to_owned(),
            each(time, async || list(&format!("{prefix}0007/"), 100).await).await?,
        ),
        ("`list` of all".to_owned(), each(time, async || list(&prefix, keys).await).await?),
    ];
    stream::iter(held).map(Guard::release).buffer_unordered(256).try_collect::<()>().await?;
    Ok(figures)
}

async fn command_line(target: &Target, time: Duration) -> Result<String> {
    if target.backend() == "memory" {
        return Ok(String::new());
    }
    let mut command = Command::new(std::env::current_exe()?.with_file_name("fairlock"));
    command
        .env("FAIRLOCK_URL", &target.url)
        .args(["run", &fresh_prefix(), "--", "true"])
        .stdin(Stdio::null());
    let command = std::cell::RefCell::new(command);
    each(time, async || match command.borrow_mut().status()? {
        status if status.success() => Ok(()),
        status => Err(format!("fairlock ended with {status}").into()),
    })
    .await
}
