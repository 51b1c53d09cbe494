use std::{pin::Pin, sync::Arc, time::Duration};

use async_trait::async_trait;

use crate::{Error, Guard, Handle, KeyStatus, Request, Result, Token};

/// A boxed future that can move between threads.
pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// A client of one lock store. Callers mostly use it through [`LockExt`](crate::LockExt).
#[async_trait]
pub trait DistributedLock: Send + Sync + 'static {
    /// Joins the key's queue and waits for the grant.
    ///
    /// # Errors
    /// [`Error::Timeout`] once the request's timeout has passed. [`Error::Store`] if the store is
    /// failing at that moment or, without a timeout, has been unreachable for a lease.
    /// [`Error::Lost`] if the waiting ticket is revoked.
    ///
    /// # Cancel safety
    /// Dropping the future leaves the queue.
    async fn acquire(&self, request: Request) -> Result<Guard>;

    /// Takes the key only if that needs no wait and passes no waiter. A store that cannot be
    /// asked gives [`Error::Store`], never `None`.
    async fn try_acquire(&self, request: Request) -> Result<Option<Guard>>;

    /// The key's holders and waiters, in order.
    async fn status(&self, key: &str) -> Result<KeyStatus>;

    /// Every key that starts with `prefix` and is held or waited for, in byte order.
    async fn list(&self, prefix: &str) -> Result<Vec<KeyStatus>>;

    /// Tells the holder or waiter with this token that it has lost, and says whether there was
    /// one. The key moves on once that owner lets go or its lease runs out, and never sooner.
    async fn revoke(&self, key: &str, token: Token) -> Result<bool>;

    /// Fails this client's waiters and later requests with [`Error::Closed`], and waits a bounded
    /// time for pending releases. Live guards stay held until they are dropped.
    ///
    /// # Errors
    /// [`Error::Store`] if a release could not be delivered. That ticket ends with its lease.
    async fn close(&self) -> Result<()>;

    /// Fills in whatever defaults this client would apply to `request`.
    fn complete(&self, request: Request) -> Request {
        request
    }

    /// Waits for the grant and detaches it for `hold`. Repeating a request that has a
    /// [`name`](Request::name) yields the same handle, for as long as that handle is good.
    async fn acquire_detached(&self, _request: Request, _hold: Duration) -> Result<Handle> {
        Err(Error::Unsupported("detached locks"))
    }

    /// Keeps a detached lock for at least `hold` from now. It is safe to retry.
    ///
    /// # Errors
    /// [`Error::Lost`] if the handle is stale or revoked.
    async fn extend_detached(&self, _handle: &Handle, _hold: Duration) -> Result<()> {
        Err(Error::Unsupported("detached locks"))
    }

    /// Releases a detached lock. It is safe to retry: a stale handle changes nothing and gives
    /// `false`, as does one whose release had already gone through.
    async fn release_detached(&self, _handle: &Handle) -> Result<bool> {
        Err(Error::Unsupported("detached locks"))
    }

    /// Turns a detached lock into a guard with the same token. `request` must be for the handle's
    /// key, and gives the guard's lease and expiry.
    ///
    /// Only one resumer wins. After a store failure or a dropped future, count the handle as
    /// spent: the lock may have been released.
    ///
    /// # Errors
    /// [`Error::Lost`] if the handle is stale or revoked.
    async fn resume_detached(&self, _handle: &Handle, _request: Request) -> Result<Guard> {
        Err(Error::Unsupported("detached locks"))
    }
}

/// Implements [`DistributedLock`] for a wrapper, by passing every call to what it wraps.
pub trait Forward: Send + Sync + 'static {
    /// The wrapped type.
    type Target: DistributedLock + ?Sized;

    /// The wrapped client.
    fn target(&self) -> &Self::Target;

    /// Changes each request on its way through.
    fn adjust(&self, request: Request) -> Request {
        request
    }
}

impl<T: DistributedLock + ?Sized> Forward for Arc<T> {
    type Target = T;

    fn target(&self) -> &T {
        self
    }
}

/// Spells out what `async_trait` would, so that the target's boxed future is not boxed again.
macro_rules! forward {
    ($this:ident; $($name:ident $(<$life:lifetime>)? ($($arg:ident: $type:ty),*) -> $output:ty = ($($pass:expr),*);)*) => {$(
        fn $name<'this, $($life,)? 'future>(&'this $this, $($arg: $type),*) -> BoxFuture<'future, Result<$output>>
        where
            'this: 'future,
            $($life: 'future,)?
            Self: 'future,
        {
            $this.target().$name($($pass),*)
        }
    )*};
}

#[diagnostic::do_not_recommend]
impl<T: Forward> DistributedLock for T {
    fn complete(&self, request: Request) -> Request {
        self.target().complete(self.adjust(request))
    }

    forward! { self;
        acquire(request: Request) -> Guard = (self.adjust(request));
        try_acquire(request: Request) -> Option<Guard> = (self.adjust(request));
        status<'a>(key: &'a str) -> KeyStatus = (key);
        list<'a>(prefix: &'a str) -> Vec<KeyStatus> = (prefix);
        revoke<'a>(key: &'a str, token: Token) -> bool = (key, token);
        close() -> () = ();
        acquire_detached(request: Request, hold: Duration) -> Handle = (self.adjust(request), hold);
        extend_detached<'a>(handle: &'a Handle, hold: Duration) -> () = (handle, hold);
        release_detached<'a>(handle: &'a Handle) -> bool = (handle);
        resume_detached<'a>(handle: &'a Handle, request: Request) -> Guard = (handle, self.adjust(request));
    }
}
