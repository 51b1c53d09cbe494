//! What a compare-and-set store may choose, on one that works as an object store does.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use futures_util::{StreamExt, future::join_all, stream};
use lock_core::{
    Error, Loss, StoreError, async_trait,
    engine::{Engine, Setup, TokioHost},
    prelude::*,
    store::{
        Capabilities, Cas, CasStore, Changes, Cleanup, QueueLimit, Read, Record, Scan, Swap,
        Tuning, Write, micros,
    },
};
use parking_lot::Mutex;
use tokio::{
    sync::broadcast,
    time::{Instant, sleep, timeout},
};

use crate::scripted::ms;

const RECORD_BYTES: usize = 2048;

/// It chooses its own versions, and cannot remove a record.
#[derive(Clone)]
struct Bucket {
    records: Arc<Mutex<BTreeMap<String, Record<String>>>>,
    calls: Arc<AtomicUsize>,
    started: Instant,
    watch: Option<broadcast::Sender<Vec<u8>>>,
    keys_per_call: usize,
}

impl Bucket {
    fn new() -> Self {
        let (records, calls) = Default::default();
        Self { records, calls, started: Instant::now(), watch: None, keys_per_call: 1 }
    }

    fn client(&self) -> Engine {
        let host = Arc::new(TokioHost::current().expect("a runtime"));
        Engine::new(Setup::new(Cas::on(self.clone(), host.clone())).host(host))
    }

    async fn round_trip(&self) -> usize {
        sleep(ms(1)).await;
        self.calls.fetch_add(1, Relaxed)
    }

    fn get(&self, key: &str) -> Read<String> {
        Read::new(1 + micros(self.started.elapsed()), self.records.lock().get(key).cloned())
    }

    fn put(&self, write: &Write<String>, call: usize) -> Swap<String> {
        assert!(write.state.len() <= RECORD_BYTES, "a record of {} bytes", write.state.len());
        if self.get(&write.key).record.map(|record| record.version) != write.expected {
            return Swap::Refused(None);
        }
        let record = Record::new(format!("etag-{call}"), write.state.clone());
        self.watch.as_ref().map(|watch| watch.send(write.state.clone()));
        self.records.lock().insert(write.key.to_string(), record.clone());
        Swap::Applied(record.version)
    }
}

#[async_trait]
impl CasStore for Bucket {
    type Version = String;

    fn adjust(&self, capabilities: &mut Capabilities, tuning: &mut Tuning) {
        capabilities.queue_limit = QueueLimit::Bytes(RECORD_BYTES);
        tuning.poll_pauses = ms(1000)..=ms(1000);
    }

    async fn read(&self, key: &str) -> Result<Read<String>, StoreError> {
        self.round_trip().await;
        Ok(self.get(key))
    }

    async fn swap(&self, write: &Write<String>) -> Result<Swap<String>, StoreError> {
        Ok(self.put(write, self.round_trip().await))
    }

    fn scan<'a>(&'a self, _prefix: &'a str) -> Scan<'a, String> {
        let keys: Vec<_> = self.records.lock().keys().cloned().collect();
        stream::iter(keys).map(|key| Ok((key.clone(), self.get(&key)))).boxed()
    }

    fn cleanup(&self) -> Cleanup {
        Cleanup::ByStore
    }

    fn keys_per_call(&self) -> usize {
        self.keys_per_call
    }

    async fn read_many(&self, keys: &[Arc<str>]) -> Vec<Result<Read<String>, StoreError>> {
        assert!(keys.len() <= self.keys_per_call);
        self.round_trip().await;
        keys.iter().map(|key| Ok(self.get(key))).collect()
    }

    async fn swap_many(&self, writes: &[Write<String>]) -> Vec<Result<Swap<String>, StoreError>> {
        let call = self.round_trip().await;
        writes.iter().map(|write| Ok(self.put(write, call))).collect()
    }

    async fn watch(&self, changes: &Changes<'_>) -> Result<(), StoreError> {
        let Some(mut written) = self.watch.as_ref().map(broadcast::Sender::subscribe) else {
            return Ok(());
        };
        changes.ready();
        loop {
            changes.written(&written.recv().await.map_err(StoreError::transient)?);
        }
    }
}

fn hourly() -> Request {
    Request::new("key").lease(ms(3_600_000))
}

#[tokio::test(start_paused = true)]
async fn a_version_that_the_server_chose_saves_the_next_read() {
    let bucket = Bucket::new();
    let locks = bucket.client();
    for _ in 0..10 {
        locks.lock("key").await.unwrap().release().await.unwrap();
    }
    assert_eq!(bucket.calls.load(Relaxed), 1 + 2 * 10);
}

#[tokio::test(start_paused = true)]
async fn many_keys_share_a_call() {
    let bucket = Bucket { keys_per_call: 50, ..Bucket::new() };
    let locks = bucket.client();
    let guards = join_all((0..200).map(|n| locks.lock(n.to_string()))).await;
    assert!(guards.iter().all(Result::is_ok));
    // Two lanes may each have a part-filled call of reads, and one of writes.
    assert!(bucket.calls.load(Relaxed) <= 2 * (200 / 50 + 1), "{:?} calls", bucket.calls);
    assert_eq!(locks.list("").await.unwrap().len(), 200);
}

#[tokio::test(start_paused = true)]
async fn a_watch_pushes_grants_and_revocations_and_ends_polling() {
    let bucket = Bucket { watch: Some(broadcast::Sender::new(16)), ..Bucket::new() };
    let (a, b) = (bucket.client(), bucket.client());
    let guard = a.lock(hourly()).await.unwrap();
    let waiter = tokio::spawn(async move { (b.lock(hourly()).await.unwrap(), b) });
    sleep(ms(100)).await;
    let calls = bucket.calls.load(Relaxed);
    sleep(ms(60_000)).await;
    assert_eq!((bucket.calls.load(Relaxed), waiter.is_finished()), (calls, false));

    guard.release().await.unwrap();
    let (next, _b) = timeout(ms(1), waiter).await.unwrap().unwrap();
    a.revoke("key", next.token()).await.unwrap();
    timeout(ms(1), next.lost()).await.unwrap();
    assert!(matches!(next.check(), Err(Error::Lost { loss: Loss::Revoked, .. })));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_polls_at_the_stores_pace() {
    let bucket = Bucket::new();
    let _guard = bucket.client().lock(hourly()).await.unwrap();
    bucket.calls.store(0, Relaxed);
    bucket.client().lock(hourly().timeout(ms(60_000))).await.unwrap_err();
    assert!((58..=63).contains(&bucket.calls.load(Relaxed)), "{:?} calls", bucket.calls);
}

#[tokio::test(start_paused = true)]
async fn a_record_stays_within_the_stores_size() {
    let locks = Bucket::new().client();
    let asked = join_all((0..100).map(|_| locks.lock(hourly().shared()))).await;
    let (held, refused): (Vec<_>, Vec<_>) = asked.into_iter().partition(Result::is_ok);
    assert!(held.len() > 10, "only {} fit", held.len());
    assert!(matches!(&refused[0], Err(Error::QueueFull { limit, .. }) if limit == "2 KiB"));
}
