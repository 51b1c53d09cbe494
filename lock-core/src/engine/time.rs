//! Moments on a client's clock, timers, and the pause between tries.

use std::{
    ops::{Add, Sub},
    time::Duration,
};

use crate::{small_set::SmallSet, store::micros};

/// A moment on a client's own clock, in microseconds. Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Time(u64);

impl Time {
    pub const ZERO: Self = Self(0);
    pub const NEVER: Self = Self(u64::MAX);

    /// The last multiple of `step` up to this moment, so that nearby timers fire together.
    pub fn floor(self, step: Duration) -> Self {
        Self(self.0 - self.0 % micros(step).max(1))
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(micros(duration)))
    }
}

impl Sub<Duration> for Time {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(micros(duration)))
    }
}

impl Sub for Time {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }
}

/// One timer for each id. Its owner keeps the time that it is set for, as `set_for`.
///
/// A timer is only ever moved closer. One that fires early does nothing and is set again, which
/// costs less than moving it at each step.
#[derive(Default)]
pub(super) struct Timers(SmallSet<(Time, u64)>);

impl Timers {
    /// Makes sure that the timer fires no later than `due`.
    pub fn set(&mut self, id: u64, set_for: &mut Time, due: Time) {
        if due < *set_for {
            self.cancel(id, *set_for);
            self.0.insert((due, id));
            *set_for = due;
        }
    }

    pub fn cancel(&mut self, id: u64, set_for: Time) {
        self.0.remove((set_for, id));
    }

    pub fn next(&self) -> Time {
        self.0.first().map_or(Time::NEVER, |(due, _)| due)
    }

    /// Takes out a timer that is due. Its owner must put `set_for` back to [`Time::NEVER`].
    pub fn pop_due(&mut self, now: Time) -> Option<u64> {
        let (due, id) = self.0.first().filter(|&(due, _)| due <= now)?;
        self.cancel(id, due);
        Some(id)
    }
}

/// `first`, doubled for each of the `earlier` failures in a row, up to `longest`.
pub(super) fn back_off(first: Duration, earlier: u32, longest: Duration) -> Duration {
    first.saturating_mul(2u32.saturating_pow(earlier)).min(longest)
}
