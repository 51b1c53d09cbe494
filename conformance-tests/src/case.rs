use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use lock_core::{Guard, KeyStatus, Locks, Result, prelude::*};
use parking_lot::Mutex;
use tokio::{
    task::JoinHandle,
    time::{sleep, timeout},
};

use crate::{Client, Fixture, Relay, Scale};

/// What one run of a case works with. Its methods panic with what they expected and found.
#[derive(Clone)]
pub struct Case {
    /// The fixture's times and sizes.
    pub scale: Scale,
    /// The source of the case's random choices.
    pub seed: u64,
    pub(crate) suite: String,
    pub(crate) fixture: Arc<dyn Fixture>,
    prefix: String,
    /// A relay must outlive its client, whose last leaves are sent after it is dropped.
    relays: Arc<Mutex<Vec<Relay>>>,
}

/// A `lock` call that runs on a task of its own. Dropping this cancels it.
pub struct Pending(JoinHandle<Result<Guard>>);

impl Case {
    pub(crate) fn new(suite: &str, fixture: Arc<dyn Fixture>, seed: u64) -> Self {
        let prefix = format!("conformance/{:016x}/", fastrand::u64(..));
        let (scale, relays) = (fixture.scale(), Arc::default());
        Self { scale, seed, suite: suite.to_owned(), fixture, prefix, relays }
    }

    /// A new, independent client.
    pub async fn client(&self) -> Client {
        let client = self.fixture.client().await.expect("the fixture makes a client");
        self.relays.lock().extend(client.relay.clone());
        client
    }

    /// Several independent clients.
    pub async fn clients<const N: usize>(&self) -> [Client; N] {
        let clients = futures_util::future::join_all([(); N].map(|()| self.client())).await;
        std::array::from_fn(|index| clients[index].clone())
    }

    /// A key that no other run of any case uses.
    pub fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    /// A request for the case's main key, with the long lease.
    pub fn request(&self) -> Request {
        self.request_for("key")
    }

    /// A request for another of the case's keys, with the long lease.
    pub fn request_for(&self, name: &str) -> Request {
        Request::new(self.key(name)).lease(self.scale.long_lease)
    }

    /// A request for the main key, with the short lease.
    pub fn brief(&self) -> Request {
        self.request().lease(self.scale.lease)
    }

    /// By when a ticket with the short lease is gone and its successor granted.
    pub fn expired(&self) -> Duration {
        self.scale.lease + self.scale.overstay + self.scale.prompt
    }

    /// Awaits something that must happen within `limit`.
    pub async fn within<T>(
        &self,
        limit: Duration,
        what: &str,
        future: impl Future<Output = T>,
    ) -> T {
        timeout(limit, future).await.unwrap_or_else(|_| panic!("expected within {limit:?}: {what}"))
    }

    /// Awaits something that must happen at once.
    pub async fn promptly<T>(&self, what: &str, future: impl Future<Output = T>) -> T {
        self.within(self.scale.prompt, what, future).await
    }

    /// Takes a key that must be free, or about to be.
    pub async fn hold(&self, locks: &Locks, request: Request) -> Guard {
        let granted = self.promptly("a grant of a free key", locks.lock(request)).await;
        granted.expect("a free key is granted")
    }

    /// Starts a request for a busy key, and returns once it shows as a waiter.
    pub async fn enqueue(&self, locks: &Locks, request: Request) -> Pending {
        let (key, tag) = (request.key().to_owned(), format!("waiter {}", fastrand::u64(..)));
        let pending = Pending::start(locks, request.metadata(&tag));
        let shows = |status: &KeyStatus| status.waiters.iter().any(|waiter| waiter.metadata == tag);
        self.until_status(locks, &key, "the new request among the waiters", shows).await;
        pending
    }

    /// Awaits a request whose turn has come.
    pub async fn granted(&self, what: &str, pending: Pending) -> Guard {
        self.promptly(what, pending.end()).await.expect(what)
    }

    /// Checks that none of these requests ends in the time that a wrong grant would take.
    pub async fn still_waiting(&self, why: &str, pending: &[&Pending]) {
        sleep(self.scale.prompt / 10).await;
        assert!(!pending.iter().any(|pending| pending.has_ended()), "a request must wait: {why}");
    }

    /// Reads a key's status until it is as `expected`, which must be at once.
    pub async fn until_status(
        &self,
        locks: &Locks,
        key: &str,
        what: &str,
        expected: impl Fn(&KeyStatus) -> bool,
    ) -> KeyStatus {
        let started = Instant::now();
        loop {
            let late = started.elapsed() > self.scale.prompt;
            let status = locks.status(key).await.expect("status answers");
            if expected(&status) {
                return status;
            }
            assert!(!late, "expected {what}, but found {status:#?}");
            sleep(Duration::from_millis(2)).await;
        }
    }

    /// Checks that the main key has no ticket, or is about to have none.
    pub async fn until_free(&self, locks: &Locks) {
        self.until_status(locks, &self.key("key"), "no ticket left", KeyStatus::is_free).await;
    }

    /// Checks that the main key cannot be had.
    pub async fn assert_busy(&self, locks: &Locks, why: &str) {
        let tried = locks.try_lock(self.request()).await.expect("try_lock answers");
        assert!(tried.is_none(), "try_lock must give None: {why}");
    }
}

impl Pending {
    /// Starts a request.
    pub fn start(locks: &Locks, request: Request) -> Self {
        let locks = locks.clone();
        Self(tokio::spawn(async move { locks.lock(request).await }))
    }

    /// Whether the call has returned.
    pub fn has_ended(&self) -> bool {
        self.0.is_finished()
    }

    /// Waits for the call's result.
    pub async fn end(mut self) -> Result<Guard> {
        (&mut self.0).await.expect("lock does not panic")
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.0.abort();
    }
}
