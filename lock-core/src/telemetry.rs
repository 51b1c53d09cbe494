//! What the engine tells `tracing` and, with that feature, `metrics`.

use std::{sync::Arc, time::Duration};

use crate::{Loss, StoreError, Token};

/// Gathered under the engine's mutex and published after it, so a slow subscriber never holds it.
pub(crate) enum Event {
    Granted { key: Arc<str>, token: Token, waited: Duration },
    Ended { key: Arc<str>, loss: Loss, held: Duration },
    Withheld { key: Arc<str>, reason: Arc<str> },
    StoreFailed { error: StoreError, repeat: bool },
}

impl Event {
    /// Whether anyone can be listening for the events of an uneventful lock and release.
    pub fn routine_wanted() -> bool {
        cfg!(feature = "metrics") || tracing::enabled!(tracing::Level::DEBUG)
    }

    pub fn publish(self) {
        #[cfg(feature = "metrics")]
        self.measure();
        match self {
            Self::Granted { key, token, waited } => {
                tracing::debug!(?key, %token, ?waited, "granted")
            }
            Self::Ended { key, loss: Loss::Released, held } => {
                tracing::debug!(?key, ?held, "released");
            }
            Self::Ended { key, loss, held } => tracing::warn!(?key, ?held, "lost the lock: {loss}"),
            Self::Withheld { key, reason } => tracing::warn!(?key, "grant withheld: {reason}"),
            Self::StoreFailed { error, repeat: true } => tracing::debug!(%error, "store failure"),
            Self::StoreFailed { error, repeat: false } => tracing::warn!(%error, "store failure"),
        }
    }

    #[cfg(feature = "metrics")]
    fn measure(&self) {
        use metrics::{counter, histogram};
        match self {
            Self::Granted { waited, .. } => histogram!("fairlock_wait_seconds").record(*waited),
            Self::Ended { loss, held, .. } => {
                histogram!("fairlock_hold_seconds").record(*held);
                if *loss != Loss::Released {
                    let reason = format!("{loss:?}").to_lowercase();
                    counter!("fairlock_losses_total", "reason" => reason).increment(1);
                }
            }
            Self::StoreFailed { .. } => counter!("fairlock_store_errors_total").increment(1),
            Self::Withheld { .. } => {}
        }
    }
}
