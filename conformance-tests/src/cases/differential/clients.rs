//! The stores under test, and the wake-ups that come from them.

use std::{
    ops::RangeInclusive,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use lock_core::{
    StoreError,
    store::{Batch, ClientId, KeyOps, Listener, Reply, Store, Wakeup, Wakeups},
};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{Case, Need};

pub const CLIENTS: usize = 3;
const BATCH_TIMEOUT: Duration = Duration::from_secs(30);
/// For how long a compare-and-set store goes by one reading of its database's clock.
const READING_LASTS: Duration = Duration::from_secs(1);
/// What drift adds to a reading in that time, and then some for a clock that counts milliseconds.
const DRIFT: Duration = Duration::from_millis(25);
const LOOK: Duration = Duration::from_millis(10);

pub struct Clients {
    clients: Vec<Client>,
    /// When each batch was sent, and when its reply came.
    calls: Mutex<Vec<(Instant, Option<Instant>)>>,
    wakeup_timeout: Duration,
    _listeners: JoinSet<()>,
}

struct Client {
    id: ClientId,
    store: Arc<dyn Store>,
    inbox: Arc<Inbox>,
}

struct Inbox(watch::Sender<Channel>);

#[derive(Default)]
struct Channel {
    ready_since: Option<Instant>,
    cannot_push: bool,
    delivered: Vec<Wakeup>,
}

impl Listener for Inbox {
    fn ready(&self) {
        self.0.send_modify(|channel| channel.ready_since = Some(Instant::now()));
    }

    fn deliver(&self, wakeup: Wakeup) {
        self.0.send_modify(|channel| channel.delivered.push(wakeup));
    }
}

impl Clients {
    pub async fn connect(case: &Case) -> Self {
        let (mut clients, mut listeners) = (Vec::new(), JoinSet::new());
        for _ in 0..CLIENTS {
            let store = case.fixture.store().await.expect("the fixture makes a store");
            let id = ClientId(fastrand::u64(1..1 << 63));
            let inbox = Arc::new(Inbox(watch::Sender::default()));
            listeners.spawn(listen(store.clone(), id, inbox.clone()));
            clients.push(Client { id, store, inbox });
        }
        let settled = clients.iter().map(|client| async {
            let settled = |channel: &Channel| channel.ready_since.is_some() || channel.cannot_push;
            client.inbox.0.subscribe().wait_for(settled).await.ok();
        });
        // Behind a transaction pooler, a channel never becomes ready.
        let pushes = case.fixture.offers(Need::Wakeups);
        let limit = if pushes { Duration::MAX } else { case.scale.prompt };
        timeout(limit, join_all(settled)).await.ok();
        let wakeup_timeout = 10 * case.scale.prompt;
        Self { clients, calls: Mutex::default(), wakeup_timeout, _listeners: listeners }
    }

    pub fn id(&self, client: usize) -> ClientId {
        self.clients[client].id
    }

    pub fn store(&self, client: usize) -> &dyn Store {
        &*self.clients[client].store
    }

    pub fn leases(&self) -> RangeInclusive<Duration> {
        self.store(0).capabilities().leases
    }

    pub async fn apply(&self, client: usize, keys: Vec<KeyOps>) -> Result<Vec<Reply>, StoreError> {
        let call = {
            let mut calls = self.calls.lock();
            calls.push((Instant::now(), None));
            calls.len() - 1
        };
        let batch = Batch::new(self.id(client), keys, BATCH_TIMEOUT);
        let replies = timeout(BATCH_TIMEOUT, self.store(client).apply(&batch)).await;
        self.calls.lock()[call].1 = Some(Instant::now());
        replies.unwrap_or_else(|_| Err(StoreError::silence(BATCH_TIMEOUT)))
    }

    /// How far off a store's idea of the time may have been since `start`. One that works it out
    /// from an earlier reading is unsure by as much as that call took.
    pub fn doubt_since(&self, start: Instant) -> Duration {
        let (calls, now) = (self.calls.lock(), Instant::now());
        let calls = calls.iter().map(|&(sent, replied)| (sent, replied.unwrap_or(now)));
        let recent = calls.filter(|&(_, replied)| replied + READING_LASTS >= start);
        recent.map(|(sent, replied)| replied - sent).max().unwrap_or_default() * 11 / 10 + DRIFT
    }

    /// Waits for a wake-up, and says whether it failed to come on a channel that has been ready
    /// ever since `start`.
    pub async fn misses(&self, client: usize, wakeup: Wakeup, start: Instant) -> bool {
        let mut channel = self.clients[client].inbox.0.subscribe();
        let is_over = |channel: &Channel| {
            channel.delivered.contains(&wakeup) || channel.ready_since.is_none_or(|at| at > start)
        };
        // Time for which this process stands still counts as one look.
        for _ in 0..self.wakeup_timeout.as_millis() / LOOK.as_millis() {
            if timeout(LOOK, channel.wait_for(is_over)).await.is_ok() {
                return false;
            }
        }
        true
    }

    /// Removes the wake-ups that a client got for the key with this number, and gives them.
    pub fn take_wakeups(&self, client: usize, key: u64) -> Vec<Wakeup> {
        let mut taken = Vec::new();
        self.clients[client].inbox.0.send_modify(|channel| {
            taken.extend(channel.delivered.extract_if(.., |wakeup| wakeup.id.0 == key));
        });
        taken
    }
}

async fn listen(store: Arc<dyn Store>, client: ClientId, inbox: Arc<Inbox>) {
    loop {
        let cannot_push = store.listen(client, &Wakeups::new(&inbox)).await.is_ok();
        inbox.0.send_modify(|channel| {
            (channel.ready_since, channel.cannot_push) = (None, cannot_push)
        });
        if cannot_push {
            return;
        }
        sleep(10 * LOOK).await;
    }
}
