//! The engine: everything about a lock that does not depend on the database.
//!
//! It owns guards, renewal, timeouts, cancellation, retries and batching, and turns any
//! [`Store`] into a [`DistributedLock`].

// `state` is a state machine that is told the time. `shared` puts it behind a mutex and carries
// out its effects, `tasks` feeds it from timers and the store, and `claim`, `acquire` and
// `detached` are what callers await.
mod acquire;
mod claim;
mod detached;
mod host;
mod shared;
mod state;
mod tasks;
mod time;

use std::{fmt, sync::Arc, time::Duration};

use async_trait::async_trait;
pub use host::{Background, Host, TokioHost};
use shared::Shared;
pub use tasks::Wakeups;

use crate::{
    DistributedLock, Error, Guard, Handle, KeyStatus, Request, Result, StoreError, Token, limits,
    store::{ClientId, Op, Outcome, Store},
};

/// How long a call that has no timeout of its own, and does not queue, waits for the store.
const CALL_PATIENCE: Duration = Duration::from_secs(5);
/// How long one attempt to read every queue may take.
const LIST_PATIENCE: Duration = Duration::from_secs(60);

/// One client of a [`Store`]. Its tasks end once it, its clones and its guards are all gone.
#[derive(Clone)]
pub struct Engine(Arc<Open>);

/// Closes the client when its last handle goes.
struct Open(Arc<Shared>);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.update_on_drop(|state, now| state.close(now));
    }
}

/// The parts of an [`Engine`], for a backend that needs more than [`Engine::new`].
#[must_use]
pub struct Setup {
    store: Arc<dyn Store>,
    foreground: Option<(Arc<dyn Store>, Arc<dyn Host>)>,
    host: Arc<dyn Host>,
}

impl Setup {
    /// A client whose clock and tasks are on the [`Background`] host.
    pub fn new(store: impl Store) -> Self {
        Self { store: Arc::new(store), foreground: None, host: Arc::new(Background) }
    }

    /// Uses another clock and runtime.
    pub fn host(mut self, host: Arc<dyn Host>) -> Self {
        self.host = host;
        self
    }

    /// Adds a second way to the same queues, whose connections live on the caller's `runtime`.
    ///
    /// Joins and leaves go this way, which saves two thread switches on each. Renewals stay with
    /// the first store, which also takes over the rest while that runtime is blocked or gone.
    pub fn foreground(mut self, store: impl Store, runtime: impl Host) -> Self {
        self.foreground = Some((Arc::new(store), Arc::new(runtime)));
        self
    }

    /// Starts the client's tasks.
    pub fn start(self) -> Engine {
        let (work_store, work_host) =
            self.foreground.unwrap_or_else(|| (self.store.clone(), self.host.clone()));
        let shared = Arc::new(Shared::new(self.store, self.host));
        tasks::start(&shared, work_store, &*work_host);
        Engine(Arc::new(Open(shared)))
    }
}

impl Engine {
    /// Starts a client of `store` on the [`Background`] host.
    pub fn new(store: impl Store) -> Self {
        Setup::new(store).start()
    }

    /// The id that this client's wake-ups are addressed to.
    pub fn client(&self) -> ClientId {
        self.shared().client
    }

    /// The way in for wake-ups, for a store that delivers them from within `apply`.
    pub fn wakeups(&self) -> Wakeups {
        Wakeups::new(self.shared())
    }

    /// For tests: while set, every call from this client fails before it reaches the store.
    pub fn simulate_outage(&self, cut_off: bool) {
        self.shared().set_cut_off(cut_off);
    }

    fn shared(&self) -> &Arc<Shared> {
        &self.0.0
    }

    fn open(&self) -> Result<&Arc<Shared>> {
        let closed = self.shared().update(|state, _| state.is_closed());
        if closed { Err(Error::Closed) } else { Ok(self.shared()) }
    }
}

#[async_trait]
impl DistributedLock for Engine {
    async fn acquire(&self, request: Request) -> Result<Guard> {
        acquire::guard(self.shared(), &request).await
    }

    async fn try_acquire(&self, request: Request) -> Result<Option<Guard>> {
        acquire::guard_if_free(self.shared(), &request).await
    }

    async fn status(&self, key: &str) -> Result<KeyStatus> {
        limits::check_key(key)?;
        let shared = self.open()?;
        claim::after_leaves(shared, key).await?;
        let owned: Arc<str> = key.into();
        let read = tasks::read(shared, CALL_PATIENCE / 2, move |store| {
            let key = owned.clone();
            async move { store.queue(&key).await }
        });
        read.await.map(KeyStatus::from).map_err(|source| Error::store(key, source))
    }

    async fn list(&self, prefix: &str) -> Result<Vec<KeyStatus>> {
        limits::check_prefix(prefix)?;
        let prefix: Arc<str> = prefix.into();
        let read = tasks::read(self.open()?, LIST_PATIENCE, move |store| {
            let prefix = prefix.clone();
            async move { store.queues(&prefix).await }
        });
        let keys = read.await?.into_iter().map(KeyStatus::from);
        let mut keys: Vec<_> = keys.filter(|key| !key.is_free()).collect();
        keys.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        Ok(keys)
    }

    async fn revoke(&self, key: &str, token: Token) -> Result<bool> {
        limits::check_key(key)?;
        let shared = self.open()?;
        if i64::try_from(token.get()).is_err() {
            return Ok(false);
        }
        Ok(claim::call(shared, &key.into(), Op::Revoke { token }).await? == Outcome::Done)
    }

    async fn close(&self) -> Result<()> {
        let shared = self.shared();
        shared.update(|state, now| state.close(now));
        let flushed = shared.until(|state| !state.has_leaves());
        tokio::time::timeout(CALL_PATIENCE, flushed).await.map_err(|_| {
            let cause = shared.update(|state, _| state.last_failure());
            cause.unwrap_or_else(|| StoreError::silence(CALL_PATIENCE)).into()
        })
    }

    async fn acquire_detached(&self, request: Request, hold: Duration) -> Result<Handle> {
        detached::acquire(self.shared(), &request, hold).await
    }

    async fn extend_detached(&self, handle: &Handle, hold: Duration) -> Result<()> {
        detached::extend(self.open()?, handle, hold).await
    }

    async fn release_detached(&self, handle: &Handle) -> Result<bool> {
        detached::release(self.open()?, handle).await
    }

    async fn resume_detached(&self, handle: &Handle, request: Request) -> Result<Guard> {
        detached::resume(self.shared(), handle, &request).await
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("client", &self.client()).finish_non_exhaustive()
    }
}
