//! How long a ticket is sure to be in the store. Nothing else can extend a guard.

use std::time::Duration;

use super::time::Time;
use crate::store::renewal_interval;

/// One ticket's validity, and when to renew it.
#[derive(Debug)]
pub(super) struct Lease {
    length: Duration,
    valid_until: Time,
    renew_at: Time,
    /// When the join or renewal that is now unanswered first went out.
    first_sent: Option<Time>,
}

impl Lease {
    /// A lease that is not valid until the store has acknowledged it.
    pub fn new(length: Duration) -> Self {
        Self { length, valid_until: Time::ZERO, renew_at: Time::NEVER, first_sent: None }
    }

    /// A join or renewal goes out. The store may apply any copy of it, so the first one counts.
    pub fn sent(&mut self, now: Time) {
        self.first_sent.get_or_insert(now);
    }

    /// The store has acknowledged what was sent, so its deadline is at least a lease after that.
    pub fn acknowledged(&mut self) {
        let Some(sent) = self.first_sent.take() else { return };
        // A tenth is kept back: half of it for clock drift, and half for `lost()` to fire in.
        self.valid_until = self.valid_until.max(sent + (self.length - self.length / 10));
        // On a grid, renewals share batches. A sixteenth makes them at most a fifth more frequent.
        self.renew_at = (sent + renewal_interval(self.length)).floor(self.length / 16);
    }

    pub fn valid_until(&self) -> Time {
        self.valid_until
    }

    /// After this, a grant is not handed to the caller until it has been renewed. A third of the
    /// lease outlasts the timeout of one batch.
    pub fn useful_until(&self) -> Time {
        self.valid_until - self.length / 3
    }

    pub fn renew_at(&self) -> Time {
        self.renew_at
    }
}
