//! fairlock's in-process backend: the embedded default, and the test double for the others.
//!
//! It makes the same promises as the server backends, and follows tokio's clock, so a test can
//! pause and advance time.
//!
//! ```
//! use lock_core::prelude::*;
//! use lock_memory::MemoryStore;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), lock_core::Error> {
//! let store = MemoryStore::new();
//! let (ours, theirs) = (store.client(), store.client());
//!
//! let guard = ours.lock("report").await?;
//! assert!(theirs.try_lock("report").await?.is_none());
//!
//! store.expel("report");
//! assert!(!guard.is_held());
//! assert!(theirs.try_lock("report").await?.is_some());
//! # Ok(())
//! # }
//! ```

mod queues;

use std::{fmt, sync::Arc};

use lock_core::{
    Backend, DistributedLock, Forward, Result, StoreUrl, async_trait,
    engine::{Engine, Setup},
};
use queues::{Connection, Queues};

/// A set of locks in this process. Clones refer to the same set.
#[derive(Clone)]
pub struct MemoryStore(Arc<Queues>);

impl MemoryStore {
    /// An empty store, on the clock of the caller's tokio runtime if there is one.
    pub fn new() -> Self {
        Self(Arc::new(Queues::new()))
    }

    /// A new client, as independent of the others as one in another process.
    pub fn client(&self) -> MemoryLocks {
        let connection = Connection::to(&self.0);
        let engine = Engine::new(connection.setup());
        MemoryLocks { engine, connection, store: self.clone() }
    }

    /// Makes the key's holders lose it now, and lets the next in line have it. Their guards report
    /// a revocation before any successor is granted.
    pub fn expel(&self, key: &str) {
        self.0.expel(key);
    }

    /// While `false`, every client's calls fail as in an outage, and leases run out.
    pub fn set_reachable(&self, reachable: bool) {
        self.0.set_reachable(reachable);
    }

    /// The keys that take up memory, in no order. Unlike `list`, it includes those whose tickets
    /// have run out. They are swept out when the number of keys has about doubled.
    pub fn stored_keys(&self) -> Vec<String> {
        self.0.keys()
    }
}

#[async_trait]
impl Backend for MemoryStore {
    const SCHEMES: &[&str] = &["memory"];

    fn parse(url: &str) -> Result<Self> {
        let url = StoreUrl::parse(url)?;
        url.expect_scheme(Self::SCHEMES)?;
        url.finish()?;
        let has_host =
            url.per_host().any(|url| url.host_str().is_some_and(|host| !host.is_empty()));
        if has_host || !url.path().is_empty() {
            return Err(StoreUrl::invalid(
                "`memory:` takes no name, as each one is a fresh store; clone the client, or use \
                 `MemoryStore::client`, to share one",
            ));
        }
        Ok(Self::new())
    }

    async fn open(self) -> Result<Setup> {
        Ok(Connection::to(&self.0).setup())
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").finish_non_exhaustive()
    }
}

/// One client of a [`MemoryStore`].
#[derive(Clone)]
pub struct MemoryLocks {
    engine: Engine,
    connection: Connection,
    store: MemoryStore,
}

impl MemoryLocks {
    /// The first client of a fresh store.
    pub fn new() -> Self {
        MemoryStore::new().client()
    }

    /// The first client of a fresh store, for the URL `memory:`.
    ///
    /// # Errors
    /// [`Error::Invalid`](lock_core::Error::Invalid) for any other URL.
    pub fn connect(url: &str) -> Result<Self> {
        MemoryStore::parse(url).map(|store| store.client())
    }

    /// The store, for more clients and for its test controls.
    pub fn store(&self) -> &MemoryStore {
        &self.store
    }

    /// While `false`, this client alone is cut off from the store.
    pub fn set_reachable(&self, reachable: bool) {
        self.connection.set_reachable(reachable);
    }
}

impl Default for MemoryLocks {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MemoryLocks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MemoryLocks").field(&self.engine).finish()
    }
}

impl Forward for MemoryLocks {
    type Target = dyn DistributedLock;

    fn target(&self) -> &Self::Target {
        &self.engine
    }
}
