//! fairlock and its peers in turn, and the table of their medians.

use std::time::Duration;

use benchmarks::{Result, Target};
use clap::ValueEnum;
use fairlock::{BoxFuture, Guard, prelude::*};
use futures_util::future::try_join_all;

use crate::{
    measure::{Contender, Timing, Workload, measure},
    peers,
};

/// Our rate with release by drop, over one peer's.
pub struct Row {
    pub label: String,
    pub workload: Workload,
    pub ratio: f64,
}

#[derive(Clone)]
struct Fairlock {
    locks: Locks,
    explicit: bool,
}

impl Contender for Fairlock {
    type Held = Guard;

    async fn lock(&self, key: &str) -> Result<Guard> {
        Ok(self.locks.lock(key).await?)
    }

    async fn unlock(&self, _key: &str, guard: Guard) -> Result {
        if self.explicit {
            guard.release().await?;
        }
        Ok(())
    }
}

/// A connected contender, ready to be timed.
struct Entrant {
    name: &'static str,
    time: Box<dyn Fn(Duration) -> BoxFuture<'static, Result<Timing>>>,
    timings: Vec<Timing>,
}

impl Entrant {
    async fn new<C: Contender>(
        name: &'static str,
        workload: Workload,
        connect: impl AsyncFn() -> Result<C>,
    ) -> Result<Self> {
        let clients = try_join_all((0..workload.clients()).map(|_| connect())).await?;
        let time = Box::new(move |time| {
            let clients = clients.clone();
            Box::pin(async move { measure(&clients, workload, time).await }) as BoxFuture<_>
        });
        Ok(Self { name, time, timings: Vec::new() })
    }

    /// The run with the median rate.
    fn median(&mut self) -> Timing {
        self.timings.sort_by(|a, b| a.rate.total_cmp(&b.rate));
        self.timings[self.timings.len() / 2]
    }
}

async fn entrants(target: &Target, workload: Workload) -> Result<Vec<Entrant>> {
    let (url, mut all) = (&target.url, Vec::new());
    for (name, explicit) in [("fairlock, drop", false), ("fairlock, release", true)] {
        let connect = async || Ok(Fairlock { locks: target.connect().await?, explicit });
        all.push(Entrant::new(name, workload, connect).await?);
    }
    match target.backend() {
        "redis" => {
            all.push(Entrant::new("rslock", workload, async || peers::Rslock::connect(url)).await?)
        }
        "postgres" => {
            let connections = peers::CONNECTIONS / workload.clients();
            all.push(
                Entrant::new("lease row", workload, async || {
                    peers::LeaseRow::connect(url, connections).await
                })
                .await?,
            );
            all.push(
                Entrant::new("advisory lock", workload, async || {
                    peers::Advisory::connect(url, connections).await
                })
                .await?,
            );
        }
        "cassandra" => {
            peers::TwoStatements::create_table(url).await?;
            all.push(
                Entrant::new("two statements", workload, async || {
                    peers::TwoStatements::connect(url).await
                })
                .await?,
            );
        }
        _ => {
            let map = peers::Mutexes::default();
            all.push(Entrant::new("tokio mutexes", workload, async || Ok(map.clone())).await?);
        }
    }
    Ok(all)
}

pub async fn run(
    targets: &[Target],
    workloads: &[Workload],
    runs: usize,
    time: Duration,
) -> Result<Vec<Row>> {
    let workloads = if workloads.is_empty() { Workload::value_variants() } else { workloads };
    println!(
        "| Store | Workload | Lock | Cycles/s | Median wait | p99 | Longest | Shares | Drop ratio | Release ratio |"
    );
    println!("|---|---|---|--:|--:|--:|--:|--:|--:|--:|");
    let mut rows = Vec::new();
    for target in targets {
        if target.backend() == "cassandra" && !target.is_far() {
            // A JVM takes about a minute of load to reach its speed.
            for entrant in entrants(target, Workload::Spread).await? {
                (entrant.time)(time * 15).await?;
            }
        }
        for &workload in workloads {
            let mut entrants = entrants(target, workload).await?;
            for run in 0..=runs.max(1) {
                for entrant in &mut entrants {
                    let timing = (entrant.time)(if run == 0 { time / 4 } else { time }).await?;
                    entrant.timings.extend((run > 0).then_some(timing));
                }
            }
            let ours = [0, 1].map(|n| entrants[n].median().rate);
            for (n, entrant) in entrants.iter_mut().enumerate() {
                let Timing { rate, waits: [median, p99, longest], shares: [least, most] } =
                    entrant.median();
                let [by_drop, by_release] = ours
                    .map(|ours| if n < 2 { String::new() } else { format!("{:.2}", ours / rate) });
                let (store, name) = (&target.name, entrant.name);
                println!(
                    "| {store} | {} | {name} | {rate:.0} | {median:.1?} | {p99:.1?} | {longest:.1?} | {least:.2}–{most:.2} | {by_drop} | {by_release} |",
                    workload.name()
                );
                rows.extend((n >= 2).then(|| Row {
                    label: format!("{store}: {name}"),
                    workload,
                    ratio: ours[0] / rate,
                }));
            }
        }
    }
    Ok(rows)
}
