use std::time::Duration;

use async_trait::async_trait;

use crate::{Error, Guard, Handle, KeyStatus, Request, Result, Token};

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
