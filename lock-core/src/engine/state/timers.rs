//! What happens when time passes: renewals, losses, timeouts, retries and checks.
//!
//! A timer may fire early, and then only sets itself again. So it is moved only when it has to
//! come sooner, which the common path never needs.

use std::time::Duration;

use super::{Entry, KeyId, Role, Slot, Stage, State, Time};
use crate::{Error, StoreError};

/// The most timers in one tick, so that the mutex is never held for long.
const TICK_TIMERS: usize = 1024;
/// A tick this late shows that the process was not running.
const PAUSED: Duration = Duration::from_millis(100);
/// How often the runtime that wake-ups arrive on must show that it runs.
const PROBE_EVERY: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Entry(Slot),
    Key(KeyId),
}

impl State {
    /// How long requests wait for the work sender before the keeper sends them.
    pub(super) const UNATTENDED: Duration = Duration::from_millis(20);

    pub fn next_tick(&self) -> Time {
        self.next_tick
    }

    /// Does what is due, and gives the time of the next tick.
    pub fn tick(&mut self, now: Time) -> Time {
        if now - self.next_tick > PAUSED {
            self.awake_since = now;
        }
        // No alarm is needed for what this tick sets, as it ends by looking at everything.
        self.next_tick = Time::ZERO;
        self.abandon(|flight| flight.deadline <= now, now);
        if self.unattended_since.take_if(|since| *since + Self::UNATTENDED <= now).is_some() {
            self.call_keeper(self.room(Role::Work) > 0);
        }
        for _ in 0..TICK_TIMERS {
            let Some(&(_, timer)) = self.timers.first().filter(|(due, _)| *due <= now) else {
                break;
            };
            self.timers.pop_first();
            match timer {
                Timer::Entry(slot) => self.tick_entry(slot, now),
                Timer::Key(id) => self.tick_key(id, now),
            }
        }
        let probe = self.probe(now);
        let flights = self.flights.values().map(|flight| flight.deadline);
        let unattended = self.unattended_since.map(|since| since + Self::UNATTENDED);
        let timer = self.timers.first().map(|&(due, _)| due);
        let times = flights.chain(unattended).chain(timer).chain(probe);
        self.next_tick = times.min().unwrap_or(Time::NEVER);
        self.next_tick
    }

    /// Wake-ups arrive on the work sender's runtime until it stalls. With nothing to send that
    /// would go unnoticed, so the sender is called now and then. Gives the time of the next call.
    fn probe(&mut self, now: Time) -> Option<Time> {
        if !self.pushed || self.has_stalled || self.profile.immediate || self.entries.is_empty() {
            return None;
        }
        if self.probe_at <= now {
            self.probe_at = now + PROBE_EVERY;
            self.effects.senders[Role::Work as usize] = true;
            self.expect_work_sender(now);
        }
        Some(self.probe_at)
    }

    fn tick_entry(&mut self, slot: Slot, now: Time) {
        self.entry(slot).due = Time::NEVER;
        self.validity(slot, now).ok();
        let gives_up = self.gives_up(&self.entries[&slot], now) <= now;
        let entry = self.entries.get_mut(&slot).expect("a guard's entry outlives its hold");
        let ends = entry.ends();
        let expiring = entry.watchers.extract_if(.., |watcher| ends - watcher.margin <= now);
        self.effects.wakers.extend(expiring.map(|watcher| watcher.waker));

        if entry.is_active() && !entry.renewing && entry.renew_at <= now && !gives_up {
            entry.renewing = true;
            self.enqueue(slot, now);
        } else if gives_up {
            let over = matches!(entry.stage, Stage::Leaving) && entry.limit <= now;
            let error = self.failure(slot, now);
            self.refuse(slot, error, now);
            if over {
                self.finish(slot);
            }
        }
        if self.entries.contains_key(&slot) {
            self.schedule(slot, now);
        }
    }

    fn tick_key(&mut self, id: KeyId, now: Time) {
        let key = self.key(id);
        key.due = Time::NEVER;
        if let Some((_, urgency)) = key.paused.take_if(|(at, _)| *at <= now) {
            self.offer(id, urgency, now);
        }
        self.plan_check(id, now);
    }

    /// When an entry stops waiting for its grant or for the store's answer.
    fn gives_up(&self, entry: &Entry, now: Time) -> Time {
        let asked = entry.asked.map(|asked| asked.max(self.awake_since));
        match entry.stage {
            // Its caller has been woken to take it. It may yet need a renewal first.
            Stage::Queued if entry.granted && (entry.is_usable(now) || !entry.renewing) => {
                Time::NEVER
            }
            Stage::Queued => match asked {
                Some(asked) if entry.limit == Time::NEVER => {
                    asked + entry.plan.lease.max(self.profile.slow_answer)
                }
                // However short the timeout, a free key gets the time that one answer takes.
                Some(asked) if entry.token.is_none() || entry.granted => {
                    entry.limit.max(asked + self.profile.slow_answer)
                }
                _ => entry.limit,
            },
            Stage::Leaving if entry.owned && entry.answer.is_none() => {
                Self::release_deadline(entry)
            }
            Stage::Leaving | Stage::Calling(_) => entry.limit,
            Stage::Held | Stage::Lapsed | Stage::Done => Time::NEVER,
        }
    }

    /// The error for an entry that gives up: a timeout only if the store has been answering.
    fn failure(&mut self, slot: Slot, now: Time) -> Error {
        let (slow, elsewhere) = (self.profile.slow_answer, self.last_failure.clone());
        let (entry, key) = self.parts(slot);
        let unanswered = now - entry.asked.unwrap_or(now);
        let waits = matches!(entry.stage, Stage::Queued) && entry.token.is_some() && !entry.granted;
        if waits && entry.limit <= now && key.failure.is_none() && unanswered < slow {
            return self.timeout_error(slot);
        }
        let cause = key.failure.as_ref().map(|(error, _)| error.clone()).or(elsewhere);
        Error::store(&key.name, cause.unwrap_or_else(|| StoreError::silence(unanswered)))
    }

    pub(super) fn schedule(&mut self, slot: Slot, now: Time) {
        self.schedule_by(slot, Time::NEVER, now);
    }

    /// Sets an entry's timer for the next thing that can happen to it, and no later than `by`.
    pub(super) fn schedule_by(&mut self, slot: Slot, by: Time, now: Time) {
        let entry = &self.entries[&slot];
        let mut due = by.min(self.gives_up(entry, now));
        if entry.is_active() && !entry.renewing {
            due = due.min(entry.renew_at);
        }
        match entry.stage {
            Stage::Held => {
                let margin = entry.watchers.iter().map(|watcher| watcher.margin).max();
                due = due.min(entry.ends() - margin.unwrap_or_default());
            }
            // Once it is no longer usable, it can give up again.
            Stage::Queued if entry.renewing && entry.is_usable(now) => {
                due = due.min(entry.valid_until - entry.plan.lease / 3 + Duration::from_micros(1));
            }
            _ => {}
        }
        let earlier = entry.due;
        if due < earlier {
            self.entry(slot).due = due;
            self.set_timer(Timer::Entry(slot), earlier, due);
        }
    }

    pub(super) fn schedule_key(&mut self, id: KeyId) {
        let key = self.key(id);
        let (earlier, due) =
            (key.due, key.check_at.min(key.paused.map_or(Time::NEVER, |(at, _)| at)));
        if due < earlier {
            key.due = due;
            self.set_timer(Timer::Key(id), earlier, due);
        }
    }

    fn set_timer(&mut self, timer: Timer, earlier: Time, due: Time) {
        if earlier != Time::NEVER {
            self.timers.remove(&(earlier, timer));
        }
        self.timers.insert((due, timer));
        self.alarm(due);
    }

    pub(super) fn alarm(&mut self, at: Time) {
        if at < self.next_tick {
            self.next_tick = at;
            self.effects.timer = true;
        }
    }
}
