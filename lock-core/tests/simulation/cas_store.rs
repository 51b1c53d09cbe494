//! The server as a compare-and-set store. It chooses the versions, and reads come from either of
//! two nodes, whose clocks differ.

use std::{sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, TryFutureExt, stream};
use lock_core::{
    StoreError, async_trait,
    store::{
        Capabilities, Cas, CasStore, Changes, Cleanup, Read, Record, Scan, Store, Swap, Ticket,
        Tuning, Write, micros,
    },
};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};

use crate::{
    host::{Process, ms},
    server::{Connection, SKEW, Server},
};

impl Server {
    fn record(&self, key: &str) -> Option<Record<u64>> {
        let data = self.data.lock();
        let (record, _, until) = data.records.get(key)?;
        (self.features.tidied || Instant::now() < *until).then(|| record.clone())
    }

    fn read(&self, key: &str, ahead: Duration) -> Read<u64> {
        Read::new(self.now() + micros(ahead), self.record(key))
    }

    fn swap(&self, write: &Write<u64>) -> Swap<u64> {
        let found = self.record(&write.key);
        if found.as_ref().map(|record| record.version) != write.expected {
            return Swap::Refused(found.filter(|record| record.version % 4 != 0));
        }
        let mut data = self.data.lock();
        data.writes += 1;
        let record = Record::new(data.writes, write.state.clone());
        let stored = (record.clone(), tickets_in(record), Instant::now() + write.keep_for);
        data.records.insert(write.key.to_string(), stored);
        data.watches.retain(|(_, watch)| !watch.is_closed());
        for (link, watch) in &data.watches {
            let (watch, state) = (watch.clone(), write.state.clone());
            link.send(move || drop(watch.send(state.clone())));
        }
        Swap::Applied(data.writes)
    }
}

/// The format is private, so a record is read through a store that has nothing else.
fn tickets_in(record: Record<u64>) -> Vec<Ticket> {
    struct Only(Record<u64>);

    #[async_trait]
    impl CasStore for Only {
        type Version = u64;

        async fn read(&self, _: &str) -> Result<Read<u64>, StoreError> {
            Ok(Read::new(0, Some(self.0.clone())))
        }

        async fn swap(&self, _: &Write<u64>) -> Result<Swap<u64>, StoreError> {
            Ok(Swap::Refused(None))
        }

        fn cleanup(&self) -> Cleanup {
            Cleanup::ByStore
        }

        fn scan<'a>(&'a self, _: &'a str) -> Scan<'a, u64> {
            stream::empty().boxed()
        }
    }

    let reader = Cas::on(Only(record), Arc::new(Process::new(1.0, 0)));
    reader.queue("").now_or_never().expect("no link, no wait").expect("a sound record").tickets
}

impl Connection {
    fn node_ahead(&self) -> Duration {
        ms(if self.link.random.lock().bool() { SKEW } else { 0 })
    }

    /// One round trip for several keys.
    async fn call_many<Q: Clone + Send + 'static, A: Clone + Send + 'static>(
        &self,
        questions: &[Q],
        answer: impl Fn(&Server, &Q) -> A + Clone + Send + 'static,
    ) -> Vec<Result<A, StoreError>> {
        let (server, asked, count) = (self.server.clone(), questions.to_vec(), questions.len());
        let serve = move || asked.iter().map(|one| Ok(answer(&server, one))).collect();
        self.link.call(serve).await.unwrap_or_else(|error| vec![Err(error); count])
    }
}

#[async_trait]
impl CasStore for Connection {
    type Version = u64;

    fn adjust(&self, capabilities: &mut Capabilities, tuning: &mut Tuning) {
        self.server.adjust(capabilities, tuning);
    }

    fn clock_skew(&self) -> Duration {
        ms(SKEW)
    }

    async fn read(&self, key: &str) -> Result<Read<u64>, StoreError> {
        self.read_many(&[key.into()]).await.remove(0)
    }

    async fn swap(&self, write: &Write<u64>) -> Result<Swap<u64>, StoreError> {
        self.swap_many(std::slice::from_ref(write)).await.remove(0)
    }

    fn keys_per_call(&self) -> usize {
        if self.server.features.many { 8 } else { 1 }
    }

    async fn read_many(&self, keys: &[Arc<str>]) -> Vec<Result<Read<u64>, StoreError>> {
        let ahead = self.node_ahead();
        self.call_many(keys, move |server, key| server.read(key, ahead)).await
    }

    async fn swap_many(&self, writes: &[Write<u64>]) -> Vec<Result<Swap<u64>, StoreError>> {
        self.call_many(writes, Server::swap).await
    }

    fn scan<'a>(&'a self, _prefix: &'a str) -> Scan<'a, u64> {
        let (server, ahead) = (self.server.clone(), self.node_ahead());
        let all = self.link.call(move || {
            let keys: Vec<_> = server.data.lock().records.keys().cloned().collect();
            keys.iter().map(|key| Ok((key.clone(), server.read(key, ahead)))).collect::<Vec<_>>()
        });
        all.map_ok(stream::iter).try_flatten_stream().boxed()
    }

    fn cleanup(&self) -> Cleanup {
        if self.server.features.tidied { Cleanup::Remove } else { Cleanup::ByStore }
    }

    async fn remove(&self, key: &str, &expected: &u64) -> Result<(), StoreError> {
        let (server, key) = (self.server.clone(), key.to_owned());
        let remove = move || {
            let records = &mut server.data.lock().records;
            records.retain(|stored, (record, ..)| (stored, record.version) != (&key, expected));
        };
        self.link.call(remove).await
    }

    async fn watch(&self, changes: &Changes<'_>) -> Result<(), StoreError> {
        if !self.server.features.watch {
            return Ok(());
        }
        sleep(ms(2)).await;
        let (watch, mut written) = mpsc::unbounded_channel();
        self.server.data.lock().watches.push((self.link.clone(), watch));
        changes.ready();
        let mut broken = std::pin::pin!(self.until_broken());
        loop {
            tokio::select! {
                biased;
                Some(state) = written.recv() => changes.written(&state),
                error = &mut broken => return Err(error),
            }
        }
    }
}
