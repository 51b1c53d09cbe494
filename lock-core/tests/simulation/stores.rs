//! The simulated server, and its two kinds of interface.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::FutureExt;
use lock_core::{
    StoreError, async_trait,
    store::{
        Batch, Capabilities, Cas, CasStore, ClientId, Now, Op, Queue, Read, Record, Reply,
        Snapshot, Store, Swap, Ticket, Tuning, Wakeups, micros,
    },
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{
    host::{Process, ms},
    network::Link,
    schedule::LEASE,
};

/// How far ahead one node of the compare-and-set store is.
const SKEW: u64 = 30;

#[derive(Clone)]
pub struct Server {
    started: Instant,
    data: Arc<Mutex<Data>>,
}

#[derive(Default)]
struct Data {
    queues: BTreeMap<Arc<str>, Queue>,
    /// The queues as a crash would leave them.
    durable: BTreeMap<Arc<str>, Queue>,
    listeners: BTreeMap<u64, (Link, Wakeups)>,
    /// Each with the time at which it vanishes.
    records: BTreeMap<String, (Record, Instant)>,
    /// How many times something happened that can have added a ticket.
    writes: u64,
}

impl Server {
    pub fn new() -> Self {
        Self { started: Instant::now(), data: Arc::default() }
    }

    pub fn now(&self) -> u64 {
        1_000_000 + micros(self.started.elapsed())
    }

    /// The true time up to which a stored time is sure not to have passed on any node.
    pub fn surely_until(&self, stored: u64) -> u64 {
        if self.data.lock().records.is_empty() {
            stored
        } else {
            stored.saturating_sub(micros(ms(SKEW)))
        }
    }

    pub fn writes(&self) -> u64 {
        self.data.lock().writes
    }

    pub fn crash(&self) {
        let mut data = self.data.lock();
        data.queues = data.durable.clone();
        data.writes += 1;
    }

    /// What is really stored for a key, expired or not.
    pub fn tickets(&self, key: &str) -> Vec<Ticket> {
        if let Some(queue) = self.data.lock().queues.get(key) {
            return queue.tickets().cloned().collect();
        }
        let reader =
            Cas::on(Node { server: self.clone(), link: None }, Arc::new(Process::new(1.0, 0)));
        reader.queue(key).now_or_never().expect("no link, no wait").expect("a sound record").tickets
    }

    fn apply(&self, batch: &Batch) -> Vec<Reply> {
        let (mut data, mut wakeups, now) = (self.data.lock(), Vec::new(), Now::exactly(self.now()));
        let replies = batch.keys.iter().map(|key| {
            let queue = data.queues.entry(key.key.clone()).or_default();
            Ok(queue.apply(batch.client, &key.ops, now, &mut wakeups))
        });
        let replies: Vec<Reply> = replies.collect();
        let mut ops = batch.keys.iter().flat_map(|key| &key.ops);
        if !ops.all(|op| matches!(op, Op::Check { .. } | Op::Leave { durable: false, .. })) {
            data.durable = data.queues.clone();
        }
        let mut ops =
            batch.keys.iter().flat_map(|key| &key.ops).zip(replies.iter().flatten().flatten());
        data.writes += u64::from(
            ops.any(|(op, outcome)| matches!(op, Op::Join(_)) && outcome.token().is_some()),
        );
        for (client, wakeup) in wakeups {
            if let Some((link, listener)) = data.listeners.get(&client.0).cloned() {
                link.send(move || listener.deliver(wakeup));
            }
        }
        replies
    }

    fn record(&self, key: &str) -> Option<Record> {
        let found = self.data.lock().records.get(key).cloned();
        found.filter(|&(_, until)| Instant::now() < until).map(|(record, _)| record)
    }
}

fn adjust(capabilities: &mut Capabilities, tuning: &mut Tuning) {
    capabilities.leases = ms(LEASE)..=ms(LEASE * 3);
    tuning.slow_answer = ms(LEASE / 2);
    tuning.tidy_every = None;
}

pub struct BatchStore {
    pub server: Server,
    pub link: Link,
    pub process: Process,
}

#[async_trait]
impl Store for BatchStore {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        adjust(&mut capabilities, &mut Tuning::default());
        capabilities
    }

    fn tuning(&self) -> Tuning {
        let mut tuning = Tuning::default();
        adjust(&mut Capabilities::default(), &mut tuning);
        tuning
    }

    async fn apply(&self, batch: &Batch) -> Result<Vec<Reply>, StoreError> {
        let (server, batch) = (self.server.clone(), Arc::new(batch.clone()));
        self.link.call(move || server.apply(&batch)).await
    }

    async fn queue(&self, key: &str) -> Result<Snapshot, StoreError> {
        let (server, key) = (self.server.clone(), key.to_owned());
        let read = move || {
            let queue = server.data.lock().queues.get(&*key).cloned().unwrap_or_default();
            queue.snapshot(&key, server.now())
        };
        self.link.call(read).await
    }

    async fn queues(&self, _prefix: &str) -> Result<Vec<Snapshot>, StoreError> {
        Err(StoreError::permanent("no schedule lists keys"))
    }

    async fn listen(&self, client: ClientId, wakeups: &Wakeups) -> Result<(), StoreError> {
        sleep(ms(2)).await;
        let listener = (self.link.clone(), wakeups.clone());
        self.server.data.lock().listeners.insert(client.0, listener);
        wakeups.ready();
        while !self.link.is_unlucky() && self.process.is_running() {
            sleep(ms(LEASE)).await;
        }
        self.server.data.lock().listeners.remove(&client.0);
        Err(StoreError::transient("the channel broke"))
    }
}

/// The compare-and-set store, whose reads come from either of two nodes.
pub struct Node {
    pub server: Server,
    pub link: Option<Link>,
}

#[async_trait]
impl CasStore for Node {
    fn adjust(&self, capabilities: &mut Capabilities, tuning: &mut Tuning) {
        adjust(capabilities, tuning);
    }

    fn clock_skew(&self) -> Duration {
        ms(SKEW)
    }

    async fn read(&self, key: &str) -> Result<Read, StoreError> {
        let (server, key) = (self.server.clone(), key.to_owned());
        let read = move |ahead| Read {
            now: server.now() + micros(ms(ahead)),
            record: server.record(&key),
        };
        let Some(link) = &self.link else { return Ok(read(0)) };
        let ahead = if link.random.lock().bool() { SKEW } else { 0 };
        link.call(move || read(ahead)).await
    }

    async fn compare_and_set(
        &self,
        key: &str,
        expected: Option<i64>,
        new: Option<&Record>,
        keep_for: Duration,
    ) -> Result<Swap, StoreError> {
        let (server, key) = (self.server.clone(), key.to_owned());
        let new = new.cloned().expect("records vanish by themselves here");
        let swap = move || {
            let found = server.record(&key);
            if found.as_ref().map(|record| record.version) != expected {
                return Swap::Refused(found.filter(|record| record.version % 4 != 0));
            }
            let mut data = server.data.lock();
            data.records.insert(key.clone(), (new.clone(), Instant::now() + keep_for));
            data.writes += 1;
            Swap::Applied
        };
        self.link.as_ref().expect("only clients write").call(swap).await
    }

    async fn scan(&self, _prefix: &str) -> Result<Vec<(String, Read)>, StoreError> {
        Err(StoreError::permanent("no schedule lists keys"))
    }
}
