//! Bounds on the store's time, worked out from an earlier reading, so that a write needs no read.

use std::time::Duration;

use crate::store::{Now, micros};

/// The store's clock may run faster or slower than ours by one part in this many.
const DRIFT: u64 = 50;

/// The store's clock showed `store` at some moment from `sent` to `received` on ours.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    pub store: u64,
    pub sent: Duration,
    pub received: Duration,
}

impl Reading {
    /// A reading is used only for this long, which bounds the doubt that drift adds to 20 ms.
    const LIFETIME: Duration = Duration::from_secs(1);

    pub fn is_fresh(&self, now: Duration) -> bool {
        now.saturating_sub(self.sent) < Self::LIFETIME
    }

    /// `skew` is added to deadlines, because another client may judge them by another node.
    pub fn bounds(&self, now: Duration, skew: Duration) -> Now {
        let least = micros(now.saturating_sub(self.received));
        let most = micros(now.saturating_sub(self.sent));
        Now {
            earliest: self.store + least - least / DRIFT,
            latest: self.store + most + most / DRIFT + micros(skew),
        }
    }
}
