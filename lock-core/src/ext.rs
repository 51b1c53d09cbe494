use std::time::Duration;

use crate::{
    BoxFuture, DistributedLock, Guard, GuardSet, Handle, LeaderWatch, Leadership, Request, Result,
    RunError, TicketStatus, Token, leader, multi,
};

/// The everyday calls, available on every [`DistributedLock`].
pub trait LockExt: DistributedLock {
    /// Waits its turn for a key. See [`acquire`](DistributedLock::acquire) for errors and cancel
    /// safety.
    fn lock(&self, request: impl Into<Request>) -> BoxFuture<'_, Result<Guard>> {
        self.acquire(request.into())
    }

    /// Takes a key at once, or gives `None` if it is held or queued for.
    fn try_lock(&self, request: impl Into<Request>) -> BoxFuture<'_, Result<Option<Guard>>> {
        self.try_acquire(request.into())
    }

    /// Runs `body` under the lock, and releases it however the body ends.
    ///
    /// # Errors
    /// [`RunError::Body`] for the body's own error. [`RunError::Lock`] if the lock was not
    /// granted, or was lost before the body ended; the body is then cancelled at its current
    /// await. A release that fails afterwards is logged, and does not hide the body's result.
    fn with_lock<T, E>(
        &self,
        request: impl Into<Request>,
        body: impl AsyncFnOnce(&Guard) -> Result<T, E>,
    ) -> impl Future<Output = Result<T, RunError<E>>> {
        let granted = self.lock(request);
        async move { run(granted.await?, body).await }
    }

    /// Like [`with_lock`](Self::with_lock), but gives `None` at once if the key is busy.
    fn try_with_lock<T, E>(
        &self,
        request: impl Into<Request>,
        body: impl AsyncFnOnce(&Guard) -> Result<T, E>,
    ) -> impl Future<Output = Result<Option<T>, RunError<E>>> {
        let granted = self.try_lock(request);
        async move {
            match granted.await? {
                Some(guard) => run(guard, body).await.map(Some),
                None => Ok(None),
            }
        }
    }

    /// Takes several keys, without deadlock whatever order callers name them in.
    ///
    /// The shortest timeout among the requests covers the whole call. After any error, or if the
    /// future is dropped, none of the keys stays held.
    fn lock_all(
        &self,
        requests: impl IntoIterator<Item: Into<Request>>,
    ) -> BoxFuture<'_, Result<GuardSet>> {
        let requests = requests.into_iter().map(|request| self.complete(request.into()));
        Box::pin(multi::lock_all(self, requests.collect()))
    }

    /// Waits its turn, and gives a [`Handle`] that holds the key for `hold`. See
    /// [`acquire_detached`](DistributedLock::acquire_detached).
    fn lock_detached(
        &self,
        request: impl Into<Request>,
        hold: Duration,
    ) -> BoxFuture<'_, Result<Handle>> {
        self.acquire_detached(request.into(), hold)
    }

    /// Turns a detached lock into a guard with default settings. See
    /// [`resume_detached`](DistributedLock::resume_detached).
    fn resume<'a>(&'a self, handle: &'a Handle) -> BoxFuture<'a, Result<Guard>> {
        self.resume_detached(handle, Request::new(handle.key()))
    }

    /// Revokes whoever holds the key now, and gives their tokens.
    fn revoke_holders<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Result<Vec<Token>>> {
        Box::pin(async move {
            let mut revoked = Vec::new();
            for holder in self.status(key).await?.holders {
                if self.revoke(key, holder.token).await? {
                    revoked.push(holder.token);
                }
            }
            Ok(revoked)
        })
    }

    /// Waits to become the key's leader. Without a timeout it rides out outages of any length,
    /// and fails only for a cause that needs a person, such as a wrong password.
    fn campaign(&self, request: impl Into<Request>) -> BoxFuture<'_, Result<Leadership>> {
        Box::pin(leader::campaign(self, self.complete(request.into())))
    }

    /// The key's leader, if it has one.
    fn leader<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Result<Option<TicketStatus>>> {
        Box::pin(leader::current(self, key))
    }

    /// Follows who leads the key.
    fn watch_leader(&self, key: impl Into<String>) -> LeaderWatch<'_, Self> {
        LeaderWatch::new(self, key.into())
    }
}

impl<L: DistributedLock + ?Sized> LockExt for L {}

async fn run<T, E>(
    guard: Guard,
    body: impl AsyncFnOnce(&Guard) -> Result<T, E>,
) -> Result<T, RunError<E>> {
    // Loss is looked at first, so that the body takes no further step once the lock is gone.
    let ended = tokio::select! {
        biased;
        () = guard.lost() => None,
        result = body(&guard) => Some(result),
    };
    guard.check()?;
    let result = ended.ok_or_else(|| crate::Error::lost(guard.key(), crate::Loss::Lapsed))?;
    if let Err(error) = guard.release().await {
        tracing::warn!(%error, "the body ended under the lock, but its release was not confirmed");
    }
    result.map_err(RunError::Body)
}
