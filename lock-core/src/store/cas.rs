//! A [`Store`] made from a read, a compare-and-set and a scan.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use foldhash::HashMap;
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::{
    Batch, ClientId, KeyOps, Op, Outcome, Profile, Queue, Reply, Snapshot, Store, Ticket, micros,
    record, store_clock::Reading,
};
use crate::{
    StoreError,
    engine::{Background, Host},
};

/// A database that keeps one versioned value for each key. [`Cas`] makes it a [`Store`].
#[async_trait]
pub trait CasStore: Send + Sync + 'static {
    /// Changes what [`Cas`] tells the engine, for example to narrow the range of leases.
    fn adjust(&self, _profile: &mut Profile) {}

    /// How far apart the clocks that [`read`](Self::read) reports may be, if there are several.
    /// Every deadline is that much later.
    fn clock_skew(&self) -> Duration {
        Duration::ZERO
    }

    /// Reads a key's record and the store's time, also when there is no record. It must show every
    /// acknowledged write, and no write that could still be undone.
    async fn read(&self, key: &str) -> Result<Read, StoreError>;

    /// Replaces the record, or with `None` removes it, if and only if its version is `expected`.
    /// An `expected` of `None` means that there is no record.
    ///
    /// The step must be atomic, and durable before it returns [`Swap::Applied`]. If the outcome is
    /// unknown, return an error. A database with time-to-live may drop the new record after
    /// `keep_for`, and then needs no [`tidy_every`](Profile::tidy_every).
    async fn compare_and_set(
        &self,
        key: &str,
        expected: Option<i64>,
        new: Option<&Record>,
        keep_for: Duration,
    ) -> Result<Swap, StoreError>;

    /// Reads the record of every key that starts with `prefix`, in any order.
    async fn scan(&self, prefix: &str) -> Result<Vec<(String, Read)>, StoreError>;
}

/// What is stored for a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// Different for each write, and in no order.
    pub version: i64,
    /// The queue, never empty. It starts with its own format version.
    pub state: Vec<u8>,
}

/// A key's record, and when it was read.
#[derive(Clone, Debug)]
pub struct Read {
    /// The store's time, in microseconds since 1970.
    pub now: u64,
    /// The record, if there is one.
    pub record: Option<Record>,
}

/// The outcome of a compare-and-set.
#[derive(Clone, Debug)]
pub enum Swap {
    /// The record was replaced.
    Applied,
    /// The version was another. Giving the record that was found, if the database returns it,
    /// saves a read.
    Refused(Option<Record>),
}

/// Runs the [`Queue`] logic in the client, and stores each result by compare-and-set.
///
/// It remembers what it last saw of a key, so an uncontended batch costs one round trip. Waiters
/// poll with plain reads.
pub struct Cas<S> {
    store: S,
    host: Arc<dyn Host>,
    profile: Profile,
    memory: Mutex<Memory>,
}

struct Memory {
    reading: Option<Reading>,
    random: fastrand::Rng,
    /// Records as last seen. When `recent` has grown large it becomes `older`, which bounds both.
    recent: HashMap<Arc<str>, Record>,
    older: HashMap<Arc<str>, Record>,
    recent_bytes: usize,
}

/// A key's record, and whether it was seen during this call or is only remembered.
struct Seen {
    record: Option<Record>,
    current: bool,
}

/// A new record, and how long it must be kept.
type Write = (Record, Duration);

const REMEMBERED_BYTES: usize = 2 << 20;

impl<S: CasStore> Cas<S> {
    /// Wraps a store, for a client on the [`Background`] host.
    pub fn new(store: S) -> Self {
        Self::on(store, Arc::new(Background))
    }

    /// Wraps a store, for a client on `host`.
    pub fn on(store: S, host: Arc<dyn Host>) -> Self {
        let mut profile = Profile {
            // Each key is a call of its own, so no key waits for the slowest of a batch.
            batch_keys: 1,
            batches: 256,
            tidy_every: Some(Duration::from_secs(600)),
            queue_limit: format!("{} KiB", record::BYTE_LIMIT / 1024),
            ..Profile::default()
        };
        store.adjust(&mut profile);
        let memory = Mutex::new(Memory {
            reading: None,
            random: fastrand::Rng::with_seed(host.random()),
            recent: HashMap::default(),
            older: HashMap::default(),
            recent_bytes: 0,
        });
        Self { store, host, profile, memory }
    }

    /// The wrapped store.
    pub fn get_ref(&self) -> &S {
        &self.store
    }

    async fn read(&self, key: &str) -> Result<(Seen, Reading), StoreError> {
        let sent = self.host.now();
        let Read { now, record } = self.store.read(key).await?;
        let reading = Reading { store: now, sent, received: self.host.now() };
        self.memory.lock().reading = Some(reading);
        Ok((Seen { record, current: true }, reading))
    }

    /// A guess is enough to start from, because the write is refused if it was wrong.
    fn guess(&self, key: &str) -> Option<(Seen, Reading)> {
        let mut memory = self.memory.lock();
        let record = memory.take(key);
        let reading = memory.reading.filter(|reading| reading.is_fresh(self.host.now()))?;
        Some((Seen { record, current: false }, reading))
    }

    async fn apply_key(&self, client: ClientId, KeyOps { key, ops }: &KeyOps) -> Reply {
        let only_looks = ops.iter().all(|op| matches!(op, Op::Check { .. }));
        let mut start = self.guess(key).filter(|_| !only_looks);
        let mut refusals = 0;
        loop {
            let (seen, reading) = match start.take() {
                Some(start) => start,
                None => self.read(key).await?,
            };
            let began = self.host.now();
            let (outcomes, change) = self.step(client, ops, seen.record.as_ref(), reading)?;
            let Some((new, keep_for)) = change else {
                if seen.current {
                    self.memory.lock().remember(key, seen.record);
                    return Ok(outcomes);
                }
                continue;
            };
            let expected = seen.record.map(|record| record.version);
            match self.store.compare_and_set(key, expected, Some(&new), keep_for).await? {
                Swap::Refused(found) if found.as_ref() != Some(&new) => {
                    refusals += u32::from(seen.current);
                    if !self.give_way(ops, refusals, self.host.now().saturating_sub(began)).await {
                        start = found.map(|r| (Seen { record: Some(r), current: true }, reading));
                    }
                }
                // A refusal that shows our own record is a success that the driver sent twice.
                _ => {
                    self.memory.lock().remember(key, Some(new));
                    return Ok(outcomes);
                }
            }
        }
    }

    /// Works out the outcomes, and what to write if anything.
    fn step(
        &self,
        client: ClientId,
        ops: &[Op],
        record: Option<&Record>,
        reading: Reading,
    ) -> Result<(Vec<Outcome>, Option<Write>), StoreError> {
        let now = reading.bounds(self.host.now(), self.store.clock_skew());
        let (mut queue, _) = decode(record)?;
        let before: Vec<Ticket> = queue.tickets().cloned().collect();
        let outcomes = queue.apply(client, ops, now, &mut Vec::new());
        // A read may miss a write that is still in flight: another client's removal of an expired
        // ticket, or a join of ours whose outcome is unknown. Only a write of our own shuts those
        // out, so nothing less confirms a lease or a leave.
        let needs_write = |(op, outcome): (&Op, &Outcome)| match op {
            Op::Check { .. } | Op::Revoke { .. } => false,
            Op::Join(_) => outcome.token().is_some(),
            Op::Renew { .. } | Op::Leave { .. } | Op::Transfer { .. } => true,
        };
        if queue.tickets().eq(&before) && !ops.iter().zip(&outcomes).any(needs_write) {
            return Ok((outcomes, None));
        }
        // Outliving the longest lease, the record cannot vanish and come back while a write that
        // expects no record is still worth anything to its sender.
        let end = queue.tickets().map(|ticket| ticket.deadline).fold(now.latest, u64::max);
        let keep_until = end + micros(*self.profile.leases.end());
        let state = record::encode(&queue, keep_until)?;
        let record = Record { version: self.memory.lock().random.i64(..), state };
        Ok((outcomes, Some((record, Duration::from_micros(keep_until - now.earliest)))))
    }

    /// After losing a race, pauses for a random time that doubles with each loss, and says whether
    /// it did. Joins pause the longest, so that renewals and leaves get through a rush of them.
    async fn give_way(&self, ops: &[Op], refusals: u32, round_trip: Duration) -> bool {
        let urgent = ops.iter().any(|op| !matches!(op, Op::Join(_) | Op::Check { .. }));
        let doublings = if urgent { refusals.saturating_sub(2).min(2) } else { refusals.min(6) };
        if doublings == 0 {
            return false;
        }
        let longest = round_trip.clamp(Duration::from_micros(500), Duration::from_millis(10));
        let pause = (longest * (1 << doublings)).mul_f64(self.memory.lock().random.f64());
        tokio::time::sleep(pause).await;
        true
    }
}

impl Memory {
    fn take(&mut self, key: &str) -> Option<Record> {
        self.recent.remove(key).or_else(|| self.older.remove(key))
    }

    fn remember(&mut self, key: &Arc<str>, record: Option<Record>) {
        let Some(record) = record else { return };
        if self.recent_bytes > REMEMBERED_BYTES {
            self.older = std::mem::take(&mut self.recent);
            self.recent_bytes = 0;
        }
        self.recent_bytes += key.len() + record.state.len() + size_of::<(Arc<str>, Record)>();
        self.recent.insert(key.clone(), record);
    }
}

fn decode(record: Option<&Record>) -> Result<(Queue, u64), StoreError> {
    record::decode(record.map(|record| record.state.as_slice()))
}

fn snapshot(key: &str, read: &Read) -> Result<Snapshot, StoreError> {
    Ok(decode(read.record.as_ref())?.0.snapshot(key, read.now))
}

#[async_trait]
impl<S: CasStore> Store for Cas<S> {
    fn profile(&self) -> Profile {
        self.profile.clone()
    }

    async fn apply(&self, batch: &Batch) -> Result<Vec<Reply>, StoreError> {
        Ok(join_all(batch.keys.iter().map(|key| self.apply_key(batch.client, key))).await)
    }

    async fn queue(&self, key: &str) -> Result<Snapshot, StoreError> {
        snapshot(key, &self.store.read(key).await?)
    }

    async fn queues(&self, prefix: &str) -> Result<Vec<Snapshot>, StoreError> {
        self.store.scan(prefix).await?.iter().map(|(key, read)| snapshot(key, read)).collect()
    }

    async fn tidy(&self) -> Result<(), StoreError> {
        for (key, Read { now, record }) in self.store.scan("").await? {
            if decode(record.as_ref()).is_ok_and(|(_, keep_until)| keep_until < now) {
                let expected = record.map(|record| record.version);
                self.store.compare_and_set(&key, expected, None, Duration::ZERO).await?;
            }
        }
        Ok(())
    }
}
