//! Backing off while several clients write one key.
//!
//! Only one of the writes that expect a version succeeds, and on a consensus store the others can
//! keep even that one from finishing. So a loser pauses for a random part of a window. The window
//! follows the time that its write took, which grows with the crowd. It does not double with each
//! loss: that would starve a client that keeps losing to one busy holder.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::{
    Record,
    memory::{Memory, Note},
};
use crate::{StoreError, host::Host};

const NARROWEST: Duration = Duration::from_millis(1);
const WIDEST: Duration = Duration::from_secs(5);
/// A write has met a crowd if it takes this long, plus the time of `SLOW_READS` reads. The reads
/// allow for a store that is far away or overloaded.
const SLOW: Duration = Duration::from_millis(200);
const SLOW_READS: u32 = 16;
/// How often a pausing client looks whether its turn has come.
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// What part of the window a holder uses. Shared holders must still fall out of step.
const HOLDER_SHARE: u32 = 32;
/// The time set aside for each waiting client's renewal, beyond the first few.
const RENEWAL_SLOT: Duration = Duration::from_millis(60);
const FEW_CLIENTS: u32 = 4;

/// How soon a write should go.
#[derive(Clone, Copy)]
pub(super) enum Priority {
    /// The client holds the key, so everyone else is waiting for it.
    Holder,
    /// Waiters' renewals alone, in a queue of this many clients. Those that joined together renew
    /// together, so they spread out before they collide.
    Upkeep(u32),
    /// Anything else. In a crowd, joins stand back while the holder's renewal is overdue.
    Request { stands_back: bool },
}

/// What carries over when a call is cut short.
#[derive(Clone, Copy, Default)]
pub(super) struct Backoff {
    window: Duration,
    /// When the present pause began, and how long it is.
    pause: Option<(Duration, Duration)>,
}

impl Backoff {
    /// The last call may have had far more patience than the next.
    fn within(self, widest: Duration) -> Self {
        let pause = self.pause.map(|(since, length)| (since, length.min(widest)));
        Self { window: self.window.min(widest), pause }
    }
}

fn widest(patience: Duration) -> Duration {
    WIDEST.min(patience.saturating_add(patience / 4))
}

/// One call's attempts to write a key.
pub(super) struct Contest<'a> {
    memory: &'a Mutex<Memory>,
    host: &'a dyn Host,
    key: &'a Arc<str>,
    patience: Duration,
    /// When the engine stops waiting for this call.
    deadline: Duration,
    backoff: Backoff,
    /// Whether the last write followed a refusal with no pause.
    hurried: bool,
    writing_since: Option<Duration>,
}

impl<'a> Contest<'a> {
    /// Carries on from the key's last call. Also gives the record that it left, if any.
    pub fn enter(
        memory: &'a Mutex<Memory>,
        host: &'a dyn Host,
        key: &'a Arc<str>,
        patience: Duration,
    ) -> (Self, Option<Record>) {
        let now = host.now();
        let (record, backoff) = match memory.lock().take(key) {
            Some(Note::Saw(record)) => (Some(record), Backoff::default()),
            Some(Note::Crowded { at, backoff }) if now < at + WIDEST => {
                (None, backoff.within(widest(patience)))
            }
            _ => (None, Backoff::default()),
        };
        let (deadline, hurried, writing_since) = (now.saturating_add(patience), false, None);
        (Self { memory, host, key, patience, deadline, backoff, hurried, writing_since }, record)
    }

    pub fn is_crowded(&self) -> bool {
        !self.backoff.window.is_zero()
    }

    /// Called before each write. If it pauses it says so, and the key must then be read again.
    pub async fn give_way(&mut self, priority: Priority) -> Result<bool, StoreError> {
        if let Priority::Upkeep(clients) = priority
            && clients > FEW_CLIENTS
            && !self.is_crowded()
        {
            self.backoff.window =
                (RENEWAL_SLOT * (clients - FEW_CLIENTS)).min(self.patience * 3 / 4);
            self.start_pause();
        }
        let stands_back = matches!(priority, Priority::Request { stands_back: true })
            && self.backoff.window > SLOW;
        if stands_back {
            // The crowd must not come back all at once.
            self.start_pause();
        }
        let (now, (since, length)) = (self.host.now(), self.backoff.pause.unwrap_or_default());
        let share = if matches!(priority, Priority::Holder) { HOLDER_SHARE } else { 1 };
        // A long pause is looked up from less often, as a crowd's reads load the store too.
        let rest = (since + length / share).saturating_sub(now).min(LOOK_EVERY.max(length / 8));
        let rest = if stands_back { LOOK_EVERY * 4 } else { rest };
        if rest < NARROWEST {
            (self.backoff.pause, self.writing_since) = (None, Some(now));
            return Ok(false);
        }
        if now + rest >= self.deadline {
            return Err(StoreError::transient("too many clients are writing to this key at once"));
        }
        tokio::time::sleep(rest).await;
        Ok(true)
    }

    /// The write was refused.
    pub fn lose(&mut self) {
        // A quick refusal met no crowd, and its record is fresher than any that a read would give.
        self.hurried = self.end_write() < 0.5 && !self.hurried;
        if !self.hurried {
            self.start_pause();
        }
    }

    /// The call succeeded, and this is the key's record.
    pub fn end(mut self, record: Option<Record>) {
        (self.backoff, self.writing_since) = (Backoff::default(), None);
        if let Some(record) = record {
            self.memory.lock().keep(self.key, Note::Saw(record));
        }
    }

    /// Sets the window by how long the failed write took, and gives that as a share of a slow one.
    fn end_write(&mut self) -> f64 {
        let took = self.writing_since.take().map(|since| self.host.now().saturating_sub(since));
        let took = took.unwrap_or_default().min(WIDEST);
        let read = self.memory.lock().reading.map(|read| read.received.saturating_sub(read.sent));
        let slowness = took.div_duration_f64(SLOW + read.unwrap_or_default() * SLOW_READS);
        let window = took.mul_f64(2.0 + slowness);
        let widest = widest(self.patience);
        self.backoff.window = window.max(self.backoff.window / 2).max(NARROWEST).min(widest);
        slowness
    }

    fn start_pause(&mut self) {
        let length = self.backoff.window.mul_f64(self.memory.lock().random.f64());
        self.backoff.pause = Some((self.host.now(), length));
    }
}

/// A crowd also shows as writes that time out. The engine then calls again, and must not start
/// from no back-off.
impl Drop for Contest<'_> {
    fn drop(&mut self) {
        if self.writing_since.is_some() {
            self.end_write();
            self.start_pause();
        }
        if self.is_crowded() {
            let note = Note::Crowded { at: self.host.now(), backoff: self.backoff };
            self.memory.lock().keep(self.key, note);
        }
    }
}
