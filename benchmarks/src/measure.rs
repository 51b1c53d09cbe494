//! One timing: tasks lock and unlock as fast as they can, and exclusion is checked meanwhile.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use benchmarks::{Result, fresh_prefix};
use hdrhistogram::Histogram;
use tokio::task::{JoinSet, yield_now};

/// One client of a lock under test.
pub trait Contender: Clone + Send + Sync + 'static {
    type Held: Send;

    fn lock(&self, key: &str) -> impl Future<Output = Result<Self::Held>> + Send;
    fn unlock(&self, key: &str, held: Self::Held) -> impl Future<Output = Result> + Send;
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Workload {
    /// One task.
    Solo,
    /// 256 tasks on one client, with a key each.
    Spread,
    /// Eight clients on one key.
    Relay,
    /// Two clients of 32 tasks on one key.
    Crowd,
}

impl Workload {
    pub fn clients(self) -> usize {
        match self {
            Self::Solo | Self::Spread => 1,
            Self::Relay => 8,
            Self::Crowd => 2,
        }
    }

    fn tasks(self) -> usize {
        match self {
            Self::Solo => 1,
            Self::Spread => 256,
            Self::Relay => 8,
            Self::Crowd => 64,
        }
    }

    pub fn is_contended(self) -> bool {
        self.clients() > 1
    }

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Clone, Copy)]
pub struct Timing {
    pub rate: f64,
    /// The median, 99th percentile and longest wait for a grant.
    pub waits: [Duration; 3],
    /// The fewest and most cycles of any task, over an even share.
    pub shares: [f64; 2],
}

/// A wait that is still open at the end runs on and counts, so that starvation shows in full.
pub async fn measure<C: Contender>(
    clients: &[C],
    workload: Workload,
    time: Duration,
) -> Result<Timing> {
    let (prefix, end) = (fresh_prefix(), Instant::now() + time);
    let one_key = Arc::new(AtomicBool::new(false));
    let mut tasks = JoinSet::new();
    for (task, client) in clients.iter().cycle().take(workload.tasks()).enumerate() {
        let (key, inside) = match workload.is_contended() {
            true => (prefix.clone(), Some(one_key.clone())),
            false => (format!("{prefix}{task}"), None),
        };
        tasks.spawn(cycle(client.clone(), key, inside, end));
    }
    let (mut waits, mut counts) = (Histogram::<u64>::new(2)?, Vec::new());
    for ended in tasks.join_all().await {
        let (own_waits, count) = ended?;
        waits.add(own_waits)?;
        counts.push(count as f64);
    }
    let total: f64 = counts.iter().sum();
    let share = |pick: fn(f64, f64) -> f64| {
        counts.iter().copied().reduce(pick).unwrap_or_default() * counts.len() as f64 / total
    };
    Ok(Timing {
        rate: total / time.as_secs_f64(),
        waits: [0.5, 0.99, 1.0].map(|q| Duration::from_nanos(waits.value_at_quantile(q))),
        shares: [share(f64::min), share(f64::max)],
    })
}

async fn cycle<C: Contender>(
    client: C,
    key: String,
    inside: Option<Arc<AtomicBool>>,
    end: Instant,
) -> Result<(Histogram<u64>, u64)> {
    let (mut waits, mut count) = (Histogram::new(2)?, 0);
    loop {
        let asked = Instant::now();
        if asked >= end {
            return Ok((waits, count));
        }
        let held = client.lock(&key).await?;
        let granted = Instant::now();
        waits.record((granted - asked).as_nanos().try_into()?)?;
        count += u64::from(granted < end);
        if let Some(inside) = &inside {
            if inside.swap(true, SeqCst) {
                return Err("two holders at once".into());
            }
            // Any other task that believes it holds the key gets the chance to show it.
            yield_now().await;
            inside.store(false, SeqCst);
        }
        client.unlock(&key, held).await?;
    }
}
