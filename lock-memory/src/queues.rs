//! The store itself: core's queue logic over a map.

use std::sync::Arc;

use foldhash::HashMap;
use lock_core::{
    KeyStatus, StoreError, async_trait,
    engine::{Background, Engine, Host, TokioHost},
    store::{
        Batch, ClientId, KeyOps, Now, Profile, Queue, Reply, Snapshot, Store, Ticket, Wakeup,
        WakeupKind, Wakeups, micros,
    },
};
use parking_lot::Mutex;

pub(crate) struct Queues {
    pub host: Arc<dyn Host>,
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    queues: HashMap<Arc<str>, Queue>,
    /// The highest token for any key, so that a key can be forgotten as soon as it is free.
    last_token: u64,
    /// Abandoned keys are looked for once the map has grown to this size.
    sweep_at: usize,
    clients: HashMap<ClientId, Wakeups>,
    unreachable: bool,
}

type Mail = Vec<(ClientId, Wakeup)>;

impl Queues {
    pub fn new() -> Self {
        let host: Arc<dyn Host> = match TokioHost::current() {
            Some(host) => Arc::new(host),
            None => Arc::new(Background),
        };
        Self { host, inner: Mutex::default() }
    }

    pub fn register(&self, engine: &Engine) {
        let clients = &mut self.inner.lock().clients;
        if clients.len() == clients.capacity() {
            clients.retain(|_, client| client.is_alive());
        }
        clients.insert(engine.client(), engine.wakeups());
    }

    pub fn set_reachable(&self, reachable: bool) {
        self.inner.lock().unreachable = !reachable;
    }

    pub fn expel(&self, key: &str) {
        let Some(queue) = self.inner.lock().queues.get(key).map(|q| q.snapshot(key, self.now()))
        else {
            return;
        };
        let holders = KeyStatus::from(queue.clone()).holders.len();
        let live = queue.tickets.iter().filter(|ticket| ticket.deadline > queue.now);
        let holders: Vec<_> = live.take(holders).collect();
        let revoke = |&&Ticket { client, id, token, .. }: &&Ticket| {
            (client, Wakeup { kind: WakeupKind::Revoked, id, token })
        };
        // Delivery is done when this returns, so the guards are lost before their tickets go.
        self.deliver(holders.iter().map(revoke).collect());
        let (mut inner, mut mail, ops) = (self.inner.lock(), Mail::new(), Vec::new());
        if let Some(queue) = inner.queues.get_mut(key) {
            holders.iter().for_each(|ticket| queue.remove(ticket.token));
        }
        inner.apply(ClientId(0), &KeyOps { key: key.into(), ops }, self.now(), &mut mail).ok();
        drop(inner);
        self.deliver(mail);
    }

    fn now(&self) -> u64 {
        micros(self.host.now())
    }

    /// The mutex is not held meanwhile, as a client may answer a wake-up with a batch.
    fn deliver(&self, mail: Mail) {
        for (client, wakeup) in mail {
            let client = self.inner.lock().clients.get(&client).cloned();
            if let Some(client) = client {
                client.deliver(wakeup);
            }
        }
    }

    fn reach(&self) -> Result<parking_lot::MutexGuard<'_, Inner>, StoreError> {
        let inner = self.inner.lock();
        match inner.unreachable {
            true => Err(StoreError::transient("the memory store was made unreachable")),
            false => Ok(inner),
        }
    }
}

impl Inner {
    fn apply(&mut self, client: ClientId, ops: &KeyOps, now: u64, mail: &mut Mail) -> Reply {
        let fresh = || Queue::after(self.last_token);
        let queue = self.queues.entry(ops.key.clone()).or_insert_with(fresh);
        let outcomes = queue.apply(client, &ops.ops, Now::exactly(now), mail);
        self.last_token = self.last_token.max(queue.last_token());
        if queue.is_empty() {
            self.queues.remove(&ops.key);
        }
        let sparse =
            self.queues.capacity() > 1024 && self.queues.len() < self.queues.capacity() / 8;
        if sparse || self.queues.len() >= self.sweep_at {
            self.queues.retain(|_, queue| queue.tickets().any(|ticket| ticket.deadline > now));
            self.queues.shrink_to_fit();
            self.sweep_at = self.queues.len() * 2 + 64;
        }
        Ok(outcomes)
    }
}

/// One client's way to the queues.
pub(crate) struct Connection(pub Arc<Queues>);

#[async_trait]
impl Store for Connection {
    fn profile(&self) -> Profile {
        let mut profile = Profile::default();
        profile.immediate = true;
        // It would save nothing here, and `expel` must know who really holds.
        profile.hand_over = false;
        profile
    }

    async fn apply(&self, batch: &Batch) -> Result<Vec<Reply>, StoreError> {
        let (mut inner, mut mail) = (self.0.reach()?, Mail::new());
        let now = self.0.now();
        let replies = batch.keys.iter().map(|ops| inner.apply(batch.client, ops, now, &mut mail));
        let replies = replies.collect();
        drop(inner);
        self.0.deliver(mail);
        Ok(replies)
    }

    async fn queue(&self, key: &str) -> Result<Snapshot, StoreError> {
        let inner = self.0.reach()?;
        Ok(inner.queues.get(key).unwrap_or(&Queue::default()).snapshot(key, self.0.now()))
    }

    async fn queues(&self, prefix: &str) -> Result<Vec<Snapshot>, StoreError> {
        let (inner, now) = (self.0.reach()?, self.0.now());
        let matching = inner.queues.iter().filter(|(key, _)| key.starts_with(prefix));
        Ok(matching.map(|(key, queue)| queue.snapshot(key, now)).collect())
    }
}
