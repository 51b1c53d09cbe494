//! When the command's process group must be ended.

use std::time::Duration;

use lock_core::engine::{Background, Host};
use serde::{Deserialize, Serialize};

/// The time on the lock's own clock, which all processes on a machine share.
pub fn now() -> Duration {
    Background.now()
}

/// When to send each signal, unless a later deadline replaces this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deadline {
    pub term: Duration,
    pub kill: Duration,
}

impl Deadline {
    /// For a lock that is held until `end`, and was never valid for more than `longest`.
    ///
    /// The margin is under a quarter of the lease, and a healthy guard keeps more than half.
    pub fn before(end: Duration, longest: Duration) -> Self {
        let margin = (longest / 4).min(Duration::from_secs(15));
        Self { term: end.saturating_sub(margin), kill: end.saturating_sub(margin / 3) }
    }

    /// The same steps, starting no later than `term`.
    pub fn brought_forward(self, term: Duration) -> Self {
        let gain = self.term.saturating_sub(term);
        Self { term: self.term - gain, kill: self.kill - gain }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn both_signals_come_before_the_end() {
        let at = |term: u32, kill: u32| Deadline { term: term * SECOND, kill: kill * SECOND };
        assert_eq!(Deadline::before(100 * SECOND, 12 * SECOND), at(97, 99));
        assert_eq!(Deadline::before(5000 * SECOND, 3600 * SECOND), at(4985, 4995));
        assert_eq!(at(97, 99).brought_forward(90 * SECOND), at(90, 92));
        assert_eq!(at(97, 99).brought_forward(98 * SECOND), at(97, 99));
    }
}
