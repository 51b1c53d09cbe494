//! A [`Store`] made from a read, a compare-and-set and a scan.

mod contest;
mod database;
mod memory;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use contest::{Contest, Priority};
pub use database::{CasStore, Read, Record, Swap};
use foldhash::HashSet;
use futures_util::future::join_all;
use memory::Memory;
use parking_lot::Mutex;

use super::{
    Batch, Capabilities, ClientId, Join, KeyOps, Op, Outcome, Queue, QueueLimit, Reply, Snapshot,
    Store, Ticket, Tuning, Waiting, micros,
    record::{self, Contents},
    renewal_interval,
    store_clock::Reading,
};
use crate::{
    StoreError,
    host::{Background, Host},
};

/// Runs the [`Queue`] logic in the client, and stores each result by compare-and-set.
///
/// It remembers what it last saw of a key, so an uncontended batch costs one round trip, and one
/// read a second keeps track of the store's clock. Waiters poll with plain reads.
pub struct Cas<S> {
    store: S,
    host: Arc<dyn Host>,
    capabilities: Capabilities,
    tuning: Tuning,
    memory: Arc<Mutex<Memory>>,
}

/// A key's record, and whether it was seen during this call or is only remembered.
struct Seen {
    record: Option<Record>,
    current: bool,
}

struct Write {
    record: Record,
    keep_for: Duration,
    priority: Priority,
}

impl<S: CasStore> Cas<S> {
    /// Wraps a store, for a client on the [`Background`] host.
    pub fn new(store: S) -> Self {
        Self::on(store, Arc::new(Background))
    }

    /// Wraps a store, for a client on `host`.
    pub fn on(store: S, host: Arc<dyn Host>) -> Self {
        let queue_limit = QueueLimit::Bytes(record::BYTE_LIMIT);
        let mut capabilities = Capabilities { queue_limit, ..Capabilities::default() };
        let mut tuning = Tuning {
            // Each key is a call of its own, so no key waits for the slowest of a batch.
            batch_keys: 1,
            batches: 256,
            tidy_every: Some(Duration::from_secs(600)),
            ..Tuning::default()
        };
        store.adjust(&mut capabilities, &mut tuning);
        let memory = Arc::new(Mutex::new(Memory::new(host.random())));
        Self { store, host, capabilities, tuning, memory }
    }

    /// Wraps a second way to the same database, for
    /// [`Setup::callers_lane`](crate::engine::Setup::callers_lane). The two share what they have seen.
    pub fn beside(&self, store: S) -> Self {
        let (host, capabilities, tuning) =
            (self.host.clone(), self.capabilities.clone(), self.tuning.clone());
        Self { store, host, capabilities, tuning, memory: self.memory.clone() }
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
    fn guess(&self, record: Option<Record>) -> Option<(Seen, Reading)> {
        let reading =
            self.memory.lock().reading.filter(|reading| reading.is_fresh(self.host.now()))?;
        Some((Seen { record, current: false }, reading))
    }

    async fn apply_key(&self, batch: &Batch, KeyOps { key, ops }: &KeyOps) -> Reply {
        let only_looks = ops.iter().all(|op| matches!(op, Op::Check { .. }));
        let (mut contest, last) = Contest::enter(&self.memory, &*self.host, key, batch.timeout);
        let mut start = self.guess(last).filter(|_| !only_looks && !contest.is_crowded());
        loop {
            let (seen, reading) = match start.take() {
                Some(start) => start,
                None => self.read(key).await?,
            };
            let (outcomes, write) = self.step(batch.client, ops, seen.record.as_ref(), reading)?;
            let Some(Write { record: new, keep_for, priority }) = write else {
                if seen.current {
                    contest.end(seen.record);
                    return Ok(outcomes);
                }
                continue;
            };
            if contest.give_way(priority).await? {
                continue;
            }
            let expected = seen.record.map(|record| record.version);
            match self.store.compare_and_set(key, expected, Some(&new), keep_for).await? {
                Swap::Refused(found) if found.as_ref() != Some(&new) => {
                    contest.lose();
                    start = found.map(|r| (Seen { record: Some(r), current: true }, reading));
                }
                // A refusal that shows our own record is a success that the driver sent twice.
                _ => {
                    contest.end(Some(new));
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
        let Contents { mut queue, mut leases, .. } = decode(record)?;
        let before: Vec<Ticket> = queue.tickets().cloned().collect();
        let mut outcomes = queue.apply(client, ops, now, &mut Vec::new());
        place_by_turns(&queue, &mut outcomes);
        let changed = !queue.tickets().eq(&before);
        let needs_write = |(op, outcome): (&Op, &Outcome)| match (op, outcome) {
            // These promise nothing, so an expiry does not set every waiter writing.
            (Op::Check { .. }, Outcome::Waiting(_)) | (_, Outcome::Busy) => false,
            // An expired ticket makes room only once a write has removed it.
            (Op::Check { .. } | Op::Revoke { .. }, _) => changed,
            // A read may miss a write that is still in flight: another client's removal of an
            // expired ticket, or a join of ours whose outcome is unknown. Only a write of our own
            // shuts those out, so nothing less confirms a lease or a leave.
            (Op::Join(_), _) => outcome.token().is_some(),
            (Op::Leave { .. }, _) => true,
            // A ticket that a read shows as removed or revoked stays so.
            (Op::Renew { .. } | Op::Transfer { .. }, _) => changed || outcome.token().is_some(),
        };
        if !ops.iter().zip(&outcomes).any(needs_write) {
            return Ok((outcomes, None));
        }
        let overdue = before.first().is_some_and(|first| {
            let left = Duration::from_micros(first.deadline.saturating_sub(now.latest));
            leases.get(&first.token).is_some_and(|&lease| is_overdue(lease, left))
        });
        let priority = priority(client, ops, &before, &outcomes, overdue);
        for (op, outcome) in ops.iter().zip(&outcomes) {
            if let Op::Join(Join { lease, .. })
            | Op::Renew { lease, .. }
            | Op::Transfer { lease, .. } = op
            {
                leases.extend(outcome.token().map(|token| (token, *lease)));
            }
        }
        // Outliving the longest lease, the record cannot vanish and come back while a write that
        // expects no record is still worth anything to its sender.
        let end = queue.tickets().map(|ticket| ticket.deadline).fold(now.latest, u64::max);
        let keep_until = end.saturating_add(micros(*self.capabilities.leases.end()));
        let state = record::encode(&Contents { queue, keep_until, leases })?;
        let record = Record { version: self.memory.lock().random.i64(..), state };
        let keep_for = Duration::from_micros(keep_until - now.earliest);
        Ok((outcomes, Some(Write { record, keep_for, priority })))
    }
}

/// Neighbours that share a client pass the lock on without the store, so for the pace of polling
/// they count as one place.
fn place_by_turns(queue: &Queue, outcomes: &mut [Outcome]) {
    let pairs = queue.tickets().zip(queue.tickets().skip(1));
    let turns = pairs.filter(|(a, b)| a.client != b.client).map(|(_, first)| first.token);
    let turns: Vec<_> = turns.take(Waiting::FAR as usize).collect();
    for outcome in outcomes {
        if let Outcome::Waiting(waiting) = outcome {
            let ahead = turns.partition_point(|&first| first < waiting.token);
            waiting.place = waiting.place.min(ahead as u32);
        }
    }
}

/// Whether a renewal is due, and has not been so for long enough to suggest that none is coming.
fn is_overdue(lease: Duration, left: Duration) -> bool {
    let late = (lease - renewal_interval(lease)).checked_sub(left);
    late.is_some_and(|late| late < (lease / 2).min(Duration::from_secs(8)))
}

fn priority(
    client: ClientId,
    ops: &[Op],
    before: &[Ticket],
    outcomes: &[Outcome],
    holder_overdue: bool,
) -> Priority {
    // Whatever the holder's client sends, its renewal or leave may be waiting behind it.
    let first = before.first().is_some_and(|first| first.client == client);
    let granted = |(op, outcome)| {
        matches!((op, outcome), (&Op::Renew { .. } | &Op::Check { .. }, &Outcome::Granted(_)))
    };
    if first || ops.iter().zip(outcomes).any(granted) {
        Priority::Holder
    } else if ops.iter().all(|op| matches!(op, Op::Renew { .. } | Op::Check { .. })) {
        let clients: HashSet<_> = before.iter().map(|ticket| ticket.client).collect();
        Priority::Upkeep(clients.len() as u32)
    } else {
        // A renewal or a leave that shares the batch must not be held up with it.
        let only_joins = ops.iter().all(|op| matches!(op, Op::Join(_)));
        Priority::Request { stands_back: holder_overdue && only_joins }
    }
}

fn decode(record: Option<&Record>) -> Result<Contents, StoreError> {
    record::decode(record.map(|record| record.state.as_slice()))
}

fn snapshot(key: &str, read: &Read) -> Result<Snapshot, StoreError> {
    Ok(decode(read.record.as_ref())?.queue.snapshot(key, read.now))
}

#[async_trait]
impl<S: CasStore> Store for Cas<S> {
    fn capabilities(&self) -> Capabilities {
        self.capabilities.clone()
    }

    fn tuning(&self) -> Tuning {
        self.tuning.clone()
    }

    async fn apply(&self, batch: &Batch) -> Result<Vec<Reply>, StoreError> {
        Ok(join_all(batch.keys.iter().map(|key| self.apply_key(batch, key))).await)
    }

    async fn queue(&self, key: &str) -> Result<Snapshot, StoreError> {
        snapshot(key, &self.store.read(key).await?)
    }

    async fn queues(&self, prefix: &str) -> Result<Vec<Snapshot>, StoreError> {
        self.store.scan(prefix).await?.iter().map(|(key, read)| snapshot(key, read)).collect()
    }

    async fn tidy(&self) -> Result<(), StoreError> {
        for (key, Read { now, record }) in self.store.scan("").await? {
            if decode(record.as_ref()).is_ok_and(|contents| contents.keep_until < now) {
                let expected = record.map(|record| record.version);
                self.store.compare_and_set(&key, expected, None, Duration::ZERO).await?;
            }
        }
        Ok(())
    }
}
