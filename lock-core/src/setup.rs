//! What a backend hands to the engine.

use std::sync::Arc;

use crate::{
    host::{Background, Host},
    store::Store,
};

/// One client's stores, and where they run. [`Engine::new`](crate::engine::Engine::new) starts it.
#[must_use]
pub struct Setup {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) host: Arc<dyn Host>,
    pub(crate) requests: Requests,
}

/// Where joins and leaves are sent.
pub(crate) enum Requests {
    Background,
    Caller(Arc<dyn Store>, Arc<dyn Host>),
    InPlace(Arc<dyn Host>),
}

impl Setup {
    /// A client whose clock and tasks are on the [`Background`] host.
    pub fn new(store: impl Store) -> Self {
        Self { store: Arc::new(store), host: Arc::new(Background), requests: Requests::Background }
    }

    /// A client of a store that never waits, so that callers run its methods themselves. Its
    /// [`listen`](Store::listen) must subscribe at its first poll. The clock and timers are those
    /// of the caller's `runtime`, and the background steps in only when they are late.
    pub fn in_place(store: impl Store, runtime: Arc<dyn Host>) -> Self {
        Self { requests: Requests::InPlace(runtime), ..Self::new(store) }
    }

    /// Uses another host in place of [`Background`].
    pub fn host(self, host: Arc<dyn Host>) -> Self {
        Self { host, ..self }
    }

    /// Adds a second way to the same queues, whose connections live on the caller's `runtime`.
    ///
    /// Joins and leaves go this way, which saves two thread switches on each. Renewals stay with
    /// the first store, which also takes over the rest while that runtime is blocked or gone.
    pub fn callers_lane(self, store: impl Store, runtime: impl Host) -> Self {
        Self { requests: Requests::Caller(Arc::new(store), Arc::new(runtime)), ..self }
    }

    /// Puts each store inside another, for example to measure its calls or to make them fail.
    pub fn wrap<S: Store>(mut self, wrap: impl Fn(Arc<dyn Store>) -> S) -> Self {
        self.store = Arc::new(wrap(self.store));
        if let Requests::Caller(store, _) = &mut self.requests {
            *store = Arc::new(wrap(store.clone()));
        }
        self
    }

    /// The store that the caller's runtime may call, for use without an engine.
    pub fn into_store(self) -> Arc<dyn Store> {
        match self.requests {
            Requests::Caller(store, _) => store,
            Requests::Background | Requests::InPlace(_) => self.store,
        }
    }
}

impl<S: Store> From<S> for Setup {
    fn from(store: S) -> Self {
        Self::new(store)
    }
}
