use std::time::Duration;

/// A duration in microseconds, the unit of every stored time, saturating at `u64::MAX`.
pub fn micros(duration: Duration) -> u64 {
    duration.as_secs().saturating_mul(1_000_000).saturating_add(duration.subsec_micros().into())
}

/// The time between two renewals. A third leaves time for two more tries.
pub(crate) fn renewal_interval(lease: Duration) -> Duration {
    lease / 3
}
