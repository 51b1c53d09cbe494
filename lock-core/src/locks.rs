//! Clients that wrap another: [`Locks`], and the [`Forward`] trait that it and others are built on.

use std::{fmt, sync::Arc, time::Duration};

use crate::{
    BoxFuture, DistributedLock, Guard, Handle, KeyStatus, Request, Result, Token, request::Settings,
};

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

type Answer<'a, T> = BoxFuture<'a, Result<T>>;

/// Implements [`DistributedLock`] for a wrapper, by passing every call to what it wraps.
///
/// To change one call, override its `forward_` method:
///
/// ```
/// use lock_core::{BoxFuture, DistributedLock, Error, Forward, Locks, Result, Token};
///
/// struct NeverRevokes(Locks);
///
/// impl Forward for NeverRevokes {
///     type Target = dyn DistributedLock;
///
///     fn target(&self) -> &Self::Target {
///         &self.0
///     }
///
///     fn forward_revoke<'a>(&'a self, _: &'a str, _: Token) -> BoxFuture<'a, Result<bool>> {
///         Box::pin(async { Err(Error::Unsupported("revoking")) })
///     }
/// }
/// ```
///
/// # Changing keys
/// Override each `forward_` method that takes a key, a prefix or a request. Use
/// [`Request::with_key`] on the way in, and [`Guard::with_key`] on the way out.
///
/// - Keep the keys distinct and in the same byte order, as a prefix does. That order is how
///   [`lock_all`](crate::LockExt::lock_all) avoids deadlock with callers that use no wrapper.
/// - Leave handles as they are. They have the store's key, so that any client can use them, and
///   [`resume`](crate::LockExt::resume) puts that key in its request.
pub trait Forward: Send + Sync + 'static {
    /// The wrapped type. `dyn DistributedLock` keeps it private.
    type Target: DistributedLock + ?Sized;

    /// The wrapped client.
    fn target(&self) -> &Self::Target;

    /// Fills in defaults, before a request reaches a `forward_` method. A request may pass here
    /// more than once, so this is no place to change its key.
    fn adjust(&self, request: Request) -> Request {
        request
    }

    /// Stands for [`DistributedLock::complete`]. The result must have the key that `request` has,
    /// as it comes back through the other methods.
    fn forward_complete(&self, request: Request) -> Request {
        self.target().complete(request)
    }

    /// Stands for [`DistributedLock::acquire`].
    fn forward_acquire(&self, request: Request) -> Answer<'_, Guard> {
        self.target().acquire(request)
    }

    /// Stands for [`DistributedLock::try_acquire`].
    fn forward_try_acquire(&self, request: Request) -> Answer<'_, Option<Guard>> {
        self.target().try_acquire(request)
    }

    /// Stands for [`DistributedLock::status`].
    fn forward_status<'a>(&'a self, key: &'a str) -> Answer<'a, KeyStatus> {
        self.target().status(key)
    }

    /// Stands for [`DistributedLock::list`].
    fn forward_list<'a>(&'a self, prefix: &'a str) -> Answer<'a, Vec<KeyStatus>> {
        self.target().list(prefix)
    }

    /// Stands for [`DistributedLock::revoke`].
    fn forward_revoke<'a>(&'a self, key: &'a str, token: Token) -> Answer<'a, bool> {
        self.target().revoke(key, token)
    }

    /// Stands for [`DistributedLock::close`].
    fn forward_close(&self) -> Answer<'_, ()> {
        self.target().close()
    }

    /// Stands for [`DistributedLock::acquire_detached`].
    fn forward_acquire_detached(&self, request: Request, hold: Duration) -> Answer<'_, Handle> {
        self.target().acquire_detached(request, hold)
    }

    /// Stands for [`DistributedLock::extend_detached`].
    fn forward_extend_detached<'a>(&'a self, handle: &'a Handle, hold: Duration) -> Answer<'a, ()> {
        self.target().extend_detached(handle, hold)
    }

    /// Stands for [`DistributedLock::release_detached`].
    fn forward_release_detached<'a>(&'a self, handle: &'a Handle) -> Answer<'a, bool> {
        self.target().release_detached(handle)
    }

    /// Stands for [`DistributedLock::resume_detached`].
    fn forward_resume_detached<'a>(
        &'a self,
        handle: &'a Handle,
        request: Request,
    ) -> Answer<'a, Guard> {
        self.target().resume_detached(handle, request)
    }
}

impl<T: DistributedLock + ?Sized> Forward for Arc<T> {
    type Target = T;

    fn target(&self) -> &T {
        self
    }
}

// These are the signatures that `async_trait` would write, but it would box each future again.
#[diagnostic::do_not_recommend]
impl<T: Forward> DistributedLock for T {
    fn complete(&self, request: Request) -> Request {
        self.forward_complete(self.adjust(request))
    }

    fn acquire<'s: 'f, 'f>(&'s self, request: Request) -> Answer<'f, Guard> {
        self.forward_acquire(self.adjust(request))
    }

    fn try_acquire<'s: 'f, 'f>(&'s self, request: Request) -> Answer<'f, Option<Guard>> {
        self.forward_try_acquire(self.adjust(request))
    }

    fn status<'s: 'f, 'a: 'f, 'f>(&'s self, key: &'a str) -> Answer<'f, KeyStatus> {
        self.forward_status(key)
    }

    fn list<'s: 'f, 'a: 'f, 'f>(&'s self, prefix: &'a str) -> Answer<'f, Vec<KeyStatus>> {
        self.forward_list(prefix)
    }

    fn revoke<'s: 'f, 'a: 'f, 'f>(&'s self, key: &'a str, token: Token) -> Answer<'f, bool> {
        self.forward_revoke(key, token)
    }

    fn close<'s: 'f, 'f>(&'s self) -> Answer<'f, ()> {
        self.forward_close()
    }

    fn acquire_detached<'s: 'f, 'f>(
        &'s self,
        request: Request,
        hold: Duration,
    ) -> Answer<'f, Handle> {
        self.forward_acquire_detached(self.adjust(request), hold)
    }

    fn extend_detached<'s: 'f, 'a: 'f, 'f>(
        &'s self,
        handle: &'a Handle,
        hold: Duration,
    ) -> Answer<'f, ()> {
        self.forward_extend_detached(handle, hold)
    }

    fn release_detached<'s: 'f, 'a: 'f, 'f>(&'s self, handle: &'a Handle) -> Answer<'f, bool> {
        self.forward_release_detached(handle)
    }

    fn resume_detached<'s: 'f, 'a: 'f, 'f>(
        &'s self,
        handle: &'a Handle,
        request: Request,
    ) -> Answer<'f, Guard> {
        self.forward_resume_detached(handle, self.adjust(request))
    }
}
