use std::{fmt, sync::Arc, time::Duration};

use async_trait::async_trait;

use crate::{BoxFuture, Error, Handle, Loss, Result, Token};

/// A held lock. Dropping it releases the lock, on any thread, without blocking.
#[must_use = "dropping a guard releases the lock"]
pub struct Guard {
    key: Arc<str>,
    token: Token,
    hold: Box<dyn Hold>,
}

/// What stands behind a [`Guard`]. Only a backend that does without the engine implements it.
///
/// Dropping it must release the lock without blocking or panicking, with or without a runtime.
#[async_trait]
pub trait Hold: Send + Sync + 'static {
    /// How long the lock is sure to be held, by a fresh reading of the clock. Once this has given
    /// a loss it must always do so, and it must do so before any successor is granted.
    fn validity(&self) -> Result<Duration, Loss>;

    /// Completes once the validity is at most `margin`, or the hold has ended in any way.
    fn expiring(&self, margin: Duration) -> BoxFuture<'static, ()>;

    /// Releases, and waits for the store to confirm. Fails if the lock was lost before the call.
    async fn release(self: Box<Self>) -> Result<()>;

    /// Turns the hold into a handle that lasts for `hold`.
    async fn detach(self: Box<Self>, _hold: Duration) -> Result<Handle> {
        Err(Error::Unsupported("detached locks"))
    }
}

impl Guard {
    /// Wraps a backend's hold on `key`.
    pub fn new(key: impl Into<Arc<str>>, token: Token, hold: impl Hold) -> Self {
        Self { key: key.into(), token, hold: Box::new(hold) }
    }

    /// The same guard, showing another key. It is for a wrapper that changes keys.
    pub fn with_key(self, key: impl Into<Arc<str>>) -> Self {
        Self { key: key.into(), ..self }
    }

    /// The key.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The fencing token.
    pub fn token(&self) -> Token {
        self.token
    }

    /// Whether the lock is still held. This reads the clock, so it is right straight after a
    /// pause. Once false, it stays false.
    pub fn is_held(&self) -> bool {
        self.hold.validity().is_ok()
    }

    /// Like [`is_held`](Self::is_held), for use with `?`.
    ///
    /// # Errors
    /// [`Error::Lost`], with the reason.
    pub fn check(&self) -> Result<()> {
        self.hold.validity().map(drop).map_err(|loss| Error::lost(&self.key, loss))
    }

    /// How long the lock is sure to be held if no renewal gets through. Zero once it is lost.
    pub fn valid_for(&self) -> Duration {
        self.hold.validity().unwrap_or_default()
    }

    /// Completes once the lock is not held: lost, or released. It does not borrow the guard.
    pub fn lost(&self) -> BoxFuture<'static, ()> {
        self.expiring(Duration::ZERO)
    }

    /// Completes once [`valid_for`](Self::valid_for) falls to `margin`, so that work can wind down
    /// while the lock is still held. It does not borrow the guard.
    ///
    /// A healthy guard's validity dips to just over half its lease before each renewal, so keep
    /// the margin well under that.
    pub fn expiring(&self, margin: Duration) -> BoxFuture<'static, ()> {
        self.hold.expiring(margin)
    }

    /// Releases the lock and waits for the store to confirm.
    ///
    /// # Errors
    /// [`Error::Lost`] if the guard was lost before the call. [`Error::Store`] if the store did
    /// not confirm; the release is then retried in the background.
    ///
    /// # Cancel safety
    /// The lock is released even if the future is dropped.
    pub async fn release(self) -> Result<()> {
        self.hold.release().await
    }

    /// Keeps the lock held for `hold` from now, without this process. The handle has the same
    /// token. The request's lease and expiry no longer apply.
    ///
    /// # Errors
    /// [`Error::Invalid`] if `hold` is outside the backend's lease range, [`Error::Lost`] or
    /// [`Error::Store`]. On any error, or if the future is dropped, the lock is released.
    pub async fn detach(self, hold: Duration) -> Result<Handle> {
        self.hold.detach(hold).await
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard")
            .field("key", &self.key)
            .field("token", &self.token)
            .field("validity", &self.hold.validity())
            .finish()
    }
}
