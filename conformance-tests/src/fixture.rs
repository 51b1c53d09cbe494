use std::{ops::Deref, sync::Arc, time::Duration};

use lock_core::{
    BoxError, DistributedLock, Locks, async_trait,
    engine::{Engine, Setup},
    store::Store,
};
use tokio::sync::watch;

use crate::{Relay, severable::Severable};

/// What a backend's author supplies. Cases run side by side on one store, each on keys of its own.
#[async_trait]
pub trait Fixture: Send + Sync + 'static {
    /// A new client of the store, which shares nothing with the others.
    async fn client(&self) -> Result<Client, BoxError>;

    /// A new client's [`Store`], without an engine. A fixture that has this offers [`Need::Stores`].
    async fn store(&self) -> Result<Arc<dyn Store>, BoxError> {
        Err("the fixture has no stores".into())
    }

    /// The times and sizes that suit the backend.
    fn scale(&self) -> Scale {
        Scale::default()
    }

    /// Whether the backend and this fixture offer what some cases need.
    fn offers(&self, need: Need) -> bool {
        matches!(need, Need::Sharing | Need::Detaching)
    }

    /// Shell commands, each of which breaks the server and returns once it is back.
    fn server_faults(&self) -> Vec<String> {
        Vec::new()
    }

    /// Every row, field or record that the database has for keys that start with `prefix`, for
    /// [`Need::Inspection`]. Read the database itself, as a client hides what is free or expired.
    async fn stored(&self, _prefix: &str) -> Result<Vec<Stored>, BoxError> {
        Err("the fixture cannot look at its store".into())
    }

    /// Brings on the backend's own clean-up of keys that start with `prefix`, if that would not
    /// come within [`Scale::cleanup`]. It must not delete anything by other means.
    async fn hasten_cleanup(&self, _prefix: &str) -> Result<(), BoxError> {
        Ok(())
    }
}

/// One row, field or record in the database.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stored {
    /// The key that it belongs to.
    pub key: String,
    /// When the database will drop it by itself, if it will.
    pub ttl: Option<Duration>,
}

impl Stored {
    /// One that stays until it is deleted.
    pub fn new(key: String) -> Self {
        Self { key, ttl: None }
    }
}

/// What a case may need beyond exclusive locks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Need {
    /// Shared locks and semaphores.
    Sharing,
    /// Detached locks and minimum holds.
    Detaching,
    /// Clients that come with a [`Relay`].
    Relay,
    /// Wake-ups on a connection of their own, which the client's [`Relay`] can single out.
    Wakeups,
    /// A store that other processes reach too. The test program is started again as a worker, and
    /// makes its client with the same fixture.
    Processes,
    /// A look at what the database holds, through [`Fixture::stored`].
    Inspection,
    /// A test program that calls [`count_allocations`](crate::count_allocations). The fixture is
    /// not asked about this one.
    CountedAllocations,
    /// Stores without an engine, from [`Fixture::store`].
    Stores,
}

/// Times and sizes. Start from the default and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Scale {
    /// The lease in cases that wait for one to run out.
    pub lease: Duration,
    /// The lease in all other cases. It must be several times `prompt`, so that an expiry cannot
    /// pass for a release.
    pub long_lease: Duration,
    /// How long something that should happen at once may take, on a busy machine.
    pub prompt: Duration,
    /// How much longer than its lease the store keeps a ticket, to allow for clock skew.
    pub overstay: Duration,
    /// How long the store may grant nothing once a server fault is over, beyond two leases.
    pub recovery: Duration,
    /// How long the store may keep what it has for a key that is no longer in use.
    pub cleanup: Duration,
    /// How many bytes a client may keep for a key that it no longer uses, in a cache too large for
    /// `cycles` keys to fill.
    pub cached_per_key: usize,
    /// How many times the cases that repeat a lock and release do so.
    pub cycles: usize,
    /// How many random sequences are checked against the model.
    pub sequences: u32,
    /// How many grants the long fault run lasts for.
    pub soak_grants: usize,
}

impl Default for Scale {
    fn default() -> Self {
        Self {
            lease: Duration::from_secs(1),
            long_lease: Duration::from_secs(15),
            prompt: Duration::from_millis(1500),
            overstay: Duration::ZERO,
            recovery: Duration::from_secs(3),
            cleanup: Duration::from_secs(60),
            cached_per_key: 0,
            cycles: 10_000,
            sequences: 12,
            soak_grants: 100_000,
        }
    }
}

/// One client, with the means to cut it off. It dereferences to [`Locks`].
#[derive(Clone)]
pub struct Client {
    locks: Locks,
    set_severed: Arc<dyn Fn(bool) + Send + Sync>,
    pub(crate) relay: Option<Relay>,
}

impl Client {
    /// `set_severed(true)` must keep everything that the client sends from the store, as if its
    /// process had died, until `set_severed(false)`.
    pub fn new(
        locks: impl DistributedLock,
        set_severed: impl Fn(bool) + Send + Sync + 'static,
    ) -> Self {
        Self { locks: Locks::new(locks), set_severed: Arc::new(set_severed), relay: None }
    }

    /// Starts an engine on a store or a [`Setup`]. While it is severed, its calls fail before they
    /// reach the store, and it gets no wake-ups.
    pub fn start(setup: impl Into<Setup>) -> Self {
        let severed = watch::Sender::new(false);
        let setup = setup.into().wrap(|store| Severable { store, severed: severed.clone() });
        Self::new(Engine::new(setup), move |now| _ = severed.send_replace(now))
    }

    /// A client whose every connection goes through `relay`.
    pub fn relayed(locks: impl DistributedLock, relay: Relay) -> Self {
        let link = relay.clone();
        let set_severed = move |severed| if severed { link.cut() } else { link.restore() };
        Self { relay: Some(relay), ..Self::new(locks, set_severed) }
    }

    /// Cuts the client off from the store.
    pub fn sever(&self) {
        (self.set_severed)(true);
    }

    /// Lets it reach the store again.
    pub fn restore(&self) {
        (self.set_severed)(false);
    }

    /// The client's relay.
    ///
    /// # Panics
    /// If it has none, so a case that calls this names [`Need::Relay`].
    pub fn relay(&self) -> &Relay {
        self.relay.as_ref().expect("the fixture offers relays, but its client has none")
    }
}

impl Deref for Client {
    type Target = Locks;

    fn deref(&self) -> &Locks {
        &self.locks
    }
}
