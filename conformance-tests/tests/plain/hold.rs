//! What stands behind a guard.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use lock_core::{BoxFuture, Error, Guard, Hold, Loss, Result, Token, async_trait};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::{Flaw, Link, Place, TICK, Table};

/// One ticket, as its client sees it.
pub struct Lease {
    key: String,
    token: Token,
    length: Duration,
    state: Mutex<State>,
}

#[derive(Clone, Copy)]
enum State {
    Waiting,
    Held { renewed: Instant, expires: Option<Instant> },
    Lost(Loss),
    Leaving(Loss),
}

impl Lease {
    fn validity(&self) -> Result<Duration, Loss> {
        let (mut state, now) = (self.state.lock(), Instant::now());
        match *state {
            State::Held { renewed, expires } => {
                // It ends well before the table's deadline, so that `expiring` can poll for it.
                let lapses = renewed + self.length * 4 / 5;
                let (ends, next, loss) = match expires.filter(|&expires| expires <= lapses) {
                    Some(expires) => (expires, State::Leaving(Loss::Expired), Loss::Expired),
                    None => (lapses, State::Lost(Loss::Lapsed), Loss::Lapsed),
                };
                if now < ends {
                    return Ok(ends - now);
                }
                *state = next;
                Err(loss)
            }
            State::Lost(loss) | State::Leaving(loss) => Err(loss),
            State::Waiting => unreachable!("a guard is made only after the grant"),
        }
    }

    pub fn is_leaving(&self) -> bool {
        matches!(*self.state.lock(), State::Leaving(_))
    }

    /// Renews or leaves, and says whether there is more to do later.
    pub fn tend(&self, table: &mut Table, flaw: Flaw) -> bool {
        if matches!(*self.state.lock(), State::Waiting) {
            return true;
        }
        // A lapse is noticed first, so that no renewal revives a guard.
        self.validity().ok();
        let (mut state, sent) = (self.state.lock(), Instant::now());
        match &mut *state {
            State::Held { renewed, .. } => match table.renew(&self.key, self.token, self.length) {
                Place::First => *renewed = sent,
                Place::Revoked => *state = State::Lost(Loss::Revoked),
                Place::Behind | Place::Gone => *state = State::Lost(Loss::Removed),
            },
            State::Leaving(_) => {
                let anyone = flaw == Flaw::ReleasesAnyoneOnceReconnected;
                table.remove(&self.key, |token| anyone || token == self.token);
                return false;
            }
            State::Waiting | State::Lost(_) => {}
        }
        true
    }

    fn leave(&self) {
        let mut state = self.state.lock();
        if !matches!(*state, State::Leaving(_)) {
            *state = State::Leaving(Loss::Released);
        }
    }
}

/// Owns a ticket, from its join on.
pub struct PlainHold {
    link: Arc<Link>,
    lease: Arc<Lease>,
}

impl PlainHold {
    pub(super) fn new(link: &Arc<Link>, key: &str, token: Token, length: Duration) -> Self {
        let state = Mutex::new(State::Waiting);
        let lease = Arc::new(Lease { key: key.to_owned(), token, length, state });
        link.leases.lock().push(lease.clone());
        Self { link: link.clone(), lease }
    }

    pub fn token(&self) -> Token {
        self.lease.token
    }

    /// The lease counts from when the call that found the ticket first was `sent`.
    pub fn grant(self, sent: Instant, expiry: Option<Duration>) -> Guard {
        let expires = expiry.map(|expiry| Instant::now() + expiry);
        *self.lease.state.lock() = State::Held { renewed: sent, expires };
        Guard::new(self.lease.key.clone(), self.token(), self)
    }
}

#[async_trait]
impl Hold for PlainHold {
    fn validity(&self) -> Result<Duration, Loss> {
        self.lease.validity()
    }

    fn expiring(&self, margin: Duration) -> BoxFuture<'static, ()> {
        let lease = self.lease.clone();
        Box::pin(async move {
            while lease.validity().is_ok_and(|left| left > margin) {
                sleep(TICK).await;
            }
        })
    }

    async fn release(self: Box<Self>) -> Result<()> {
        self.validity().map_err(|loss| Error::Lost { key: self.lease.key.clone(), loss })?;
        self.lease.leave();
        self.link.tend()
    }
}

impl Drop for PlainHold {
    fn drop(&mut self) {
        let (link, lease) = (self.link.clone(), self.lease.clone());
        let release = move || {
            lease.leave();
            // If it fails, the client's thread tries again.
            link.tend().ok();
        };
        if self.link.flaw == Flaw::ReleasesOnItsRuntime {
            *self.lease.state.lock() = State::Lost(Loss::Released);
            self.link.runtime.spawn(async move { release() });
        } else {
            release();
        }
    }
}
