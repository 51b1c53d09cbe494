use std::{fmt, sync::Arc, time::Duration};

use crate::{DistributedLock, Forward, Request, request::Settings};

/// A cheap, cloneable client of any backend, with defaults for its requests.
///
/// Clones share one client, but a lock belongs to its guard: two tasks on one `Locks` exclude
/// each other, and a task that asks twice for a key waits for itself.
#[derive(Clone)]
#[must_use]
pub struct Locks {
    backend: Arc<dyn DistributedLock>,
    defaults: Settings,
}

impl Locks {
    /// Wraps a backend.
    pub fn new(backend: impl DistributedLock) -> Self {
        Self { backend: Arc::new(backend), defaults: Settings::default() }
    }

    /// Sets the [`timeout`](Request::timeout) of requests that name none.
    pub fn default_timeout(mut self, timeout: Duration) -> Self {
        self.defaults.timeout = Some(timeout);
        self
    }

    /// Sets the [`lease`](Request::lease) of requests that name none.
    pub fn default_lease(mut self, lease: Duration) -> Self {
        self.defaults.lease = Some(lease);
        self
    }

    /// Sets the [`expiry`](Request::expiry) of requests that name none.
    pub fn default_expiry(mut self, expiry: Duration) -> Self {
        self.defaults.expiry = Some(expiry);
        self
    }

    /// Sets the [`metadata`](Request::metadata) of requests that have none.
    pub fn default_metadata(mut self, metadata: impl AsRef<str>) -> Self {
        self.defaults.metadata = Some(metadata.as_ref().into());
        self
    }
}

impl Forward for Locks {
    type Target = dyn DistributedLock;

    fn target(&self) -> &Self::Target {
        &*self.backend
    }

    fn adjust(&self, mut request: Request) -> Request {
        let (own, defaults) = (request.settings, &self.defaults);
        request.settings = Settings {
            timeout: own.timeout.or(defaults.timeout),
            lease: own.lease.or(defaults.lease),
            expiry: own.expiry.or(defaults.expiry),
            metadata: own.metadata.or_else(|| defaults.metadata.clone()),
        };
        request
    }
}

impl fmt::Debug for Locks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Locks").field("defaults", &self.defaults).finish_non_exhaustive()
    }
}
