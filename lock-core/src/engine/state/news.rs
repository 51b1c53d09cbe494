//! What outcomes and wake-ups from the store do to an entry.

use std::time::Duration;

use super::{KeyId, Origin, Slot, Stage, State, Time, flight::Sent};
use crate::{
    Error, Loss, Mode, StoreError,
    store::{Outcome, TicketId, Waiting, Wakeup, WakeupKind},
    telemetry::Event,
};

/// How many waiters one check asks about, if several can be granted together.
const CHECK_SHARED: usize = 64;

impl State {
    /// Takes in the outcome of an entry's own operation.
    pub(super) fn hear(&mut self, slot: Slot, sent: Sent, outcome: Outcome, now: Time) {
        // A guard whose time has passed is lost before the reply can extend it.
        self.validity(slot, now).ok();
        let Some(entry) = self.entries.get_mut(&slot) else { return };
        let refused = matches!(outcome, Outcome::Busy | Outcome::OtherCapacity(_) | Outcome::Full);
        if sent == Sent::Entrance && refused {
            entry.joins_sent -= 1;
        }
        match (sent, &entry.stage) {
            (Sent::Leave, Stage::Leaving) | (Sent::Call, Stage::Calling(_)) => {
                self.set_answer(slot, Ok(outcome));
                self.finish(slot);
            }
            // This was about a ticket that the entry has since given up.
            (Sent::Renewal | Sent::Check, _) if entry.token.is_none() => {}
            (Sent::Entrance, Stage::Leaving) => entry.token = outcome.token(),
            (Sent::Entrance | Sent::Renewal | Sent::Check, Stage::Queued | Stage::Held) => {
                if sent != Sent::Check && outcome.token().is_some() {
                    entry.extend();
                }
                // An answer that comes too late to be of use does not show that the store works.
                if entry.has_useful_lease(now) || outcome.token().is_none() {
                    entry.asked = entry.pending.then_some(now);
                }
                let id = entry.id;
                self.learn(slot, id, outcome, now);
            }
            _ => {}
        }
    }

    /// Takes in what the store said of the ticket `id`, if that is still the entry's.
    pub fn learn(&mut self, slot: Slot, id: TicketId, outcome: Outcome, now: Time) {
        let (entry, key) = self.parts(slot);
        if entry.id != id || !entry.is_active() {
            return;
        }
        let (name, mode, timeout) = (&key.name, entry.plan.mode, entry.plan.timeout);
        let error = match outcome {
            Outcome::Granted(token) => {
                entry.token = Some(token);
                key.withheld = None;
                self.grant(slot, now);
                return self.schedule(slot, now);
            }
            Outcome::Waiting(waiting) => return self.wait(slot, waiting, now),
            Outcome::Gone => return self.lose_ticket(slot, Loss::Removed, now),
            Outcome::Revoked => return self.lose_ticket(slot, Loss::Revoked, now),
            Outcome::Busy => Error::Timeout { key: name.to_string(), timeout },
            Outcome::OtherCapacity(capacity) => Error::SizeMismatch {
                key: name.to_string(),
                asked: mode.size(),
                in_use: Mode::of(1, capacity).size(),
            },
            Outcome::Full => {
                Error::QueueFull { key: name.to_string(), limit: self.profile.queue_limit.clone() }
            }
            Outcome::Done => {
                Error::store(name, StoreError::permanent("the store's reply does not fit"))
            }
        };
        self.refuse(slot, error, now);
    }

    fn wait(&mut self, slot: Slot, waiting: Waiting, now: Time) {
        let (entry, key) = self.parts(slot);
        let (id, first_reply) = (entry.key, entry.token.replace(waiting.token).is_none());
        let newly_withheld = waiting.withheld.clone().filter(|_| key.withheld.is_none());
        key.withheld.clone_from(&waiting.withheld);
        if first_reply {
            entry.follows = waiting.follows;
        }
        // A grant is never taken back: a reply that says otherwise is older than the wake-up.
        let granted = entry.granted || entry.early_grant == Some(waiting.token);
        let (once, named) = (entry.plan.once, matches!(entry.plan.origin, Origin::Named { .. }));
        if let Some(reason) = newly_withheld {
            let key = key.name.clone();
            self.effects.events.push(Event::Withheld { key, reason });
        }
        if granted {
            self.grant(slot, now);
        } else if once {
            let error = self.timeout_error(slot);
            return self.refuse(slot, error, now);
        } else {
            // Only one of the attempts that share a named ticket gets its wake-ups.
            let polls = named || !self.pushed;
            // A store that answers in place would be polled in a loop that never yields.
            let least = Duration::from_millis(self.profile.immediate.into());
            let (entry, key) = self.parts(slot);
            let waker = entry.waker.take_if(|_| named && first_reply);
            key.waiting.insert((waiting.token, slot));
            let mut pause = waiting.recheck.max(Duration::from_millis(1));
            if key.waiting.first() == Some(&(waiting.token, slot)) {
                key.check_at = Time::NEVER;
                if polls {
                    pause = pause.min(key.poll_pause(&waiting, now)).max(least);
                }
            }
            key.check_at = key.check_at.min(now + pause);
            self.effects.wakers.extend(waker);
            self.effects.milestone |= !std::mem::replace(&mut self.has_waited, true);
            self.plan_check(id, now);
        }
        self.schedule(slot, now);
    }

    /// What a request gets when its time is up and the store has been answering.
    pub(super) fn timeout_error(&mut self, slot: Slot) -> Error {
        let (entry, key) = self.parts(slot);
        match &key.withheld {
            Some(reason) => Error::store(&key.name, StoreError::transient(&**reason)),
            None => Error::Timeout { key: key.name.to_string(), timeout: entry.plan.timeout },
        }
    }

    pub(super) fn grant(&mut self, slot: Slot, now: Time) {
        self.stop_waiting(slot, now);
        let entry = self.entry(slot);
        entry.granted = true;
        let waker = entry.waker.take();
        self.effects.wakers.extend(waker);
    }

    /// Takes an entry out of its key's waiters. The next one inherits the checks.
    pub(super) fn stop_waiting(&mut self, slot: Slot, now: Time) {
        let pushed = self.pushed;
        let (entry, key) = self.parts(slot);
        let Some(token) = entry.token else { return };
        let was_first = key.waiting.first() == Some(&(token, slot));
        key.waiting.remove(&(token, slot));
        let (id, exclusive) = (entry.key, entry.plan.mode == Mode::Exclusive);
        let Some(&(_, next)) = key.waiting.first().filter(|_| was_first) else { return };
        let unplanned = key.check_at == Time::NEVER;
        if unplanned || !pushed || matches!(self.entry(next).plan.origin, Origin::Named { .. }) {
            // Behind a holder of our own, the next is likely to be handed over before this.
            let pause = Duration::from_millis(if exclusive { 2 } else { 0 });
            let key = self.key(id);
            key.check_at = key.check_at.min(now + pause);
            self.schedule_key(id);
        }
    }

    fn lose_ticket(&mut self, slot: Slot, loss: Loss, now: Time) {
        let (entry, key) = self.parts(slot);
        let loss = match (&entry.stage, entry.plan.origin, loss) {
            (Stage::Held, ..) => return self.end_hold(slot, loss, now),
            (_, Origin::Fresh, Loss::Removed) => return self.rejoin(slot, now),
            (_, Origin::Resumed { .. }, Loss::Removed) => Loss::StaleHandle,
            _ => loss,
        };
        let error = Error::lost(&key.name, loss);
        self.refuse(slot, error, now);
    }

    /// A waiter that the store removed joins again, under an id that no late message names.
    fn rejoin(&mut self, slot: Slot, now: Time) {
        self.stop_waiting(slot, now);
        let id = self.fresh_id(slot);
        let entry = self.entry(slot);
        (entry.id, entry.token, entry.follows, entry.early_grant) = (id, None, None, None);
        (entry.granted, entry.renewing, entry.first_sent, entry.joins_sent) =
            (false, false, None, 0);
        (entry.valid_until, entry.renew_at) = (Time::ZERO, Time::NEVER);
        self.enqueue(slot, now);
        self.schedule(slot, now);
    }

    pub fn wake(&mut self, wakeup: Wakeup, now: Time) {
        let named = self.named.range((wakeup.id, 0)..=(wakeup.id, Slot::MAX));
        let named: Vec<Slot> = named.map(|&(_, slot)| slot).collect();
        for slot in named.into_iter().chain([wakeup.id.1]) {
            self.validity(slot, now).ok();
            let Some(entry) = self.entries.get_mut(&slot) else { continue };
            let other_token = entry.token.is_some_and(|token| token != wakeup.token);
            if entry.id != wakeup.id || other_token || !entry.is_active() {
                continue;
            }
            match (wakeup.kind, entry.token) {
                (WakeupKind::Granted, Some(_)) => self.grant(slot, now),
                (WakeupKind::Granted, None) => entry.early_grant = Some(wakeup.token),
                (WakeupKind::Revoked, _) => self.lose_ticket(slot, Loss::Revoked, now),
                (WakeupKind::Recheck, _) => self.enqueue(slot, now),
            }
        }
    }

    /// Notes whether wake-ups are arriving, and gives whether they were.
    pub fn set_pushed(&mut self, pushed: bool, now: Time) -> bool {
        let were = std::mem::replace(&mut self.pushed, pushed);
        if were || pushed {
            self.recheck_all(now);
        }
        were
    }

    /// After a gap in the wake-ups, every ticket that may have missed its grant asks for it. That
    /// includes a join in flight, whose reply may be older than the grant.
    pub fn recheck_all(&mut self, now: Time) {
        let waiters = self.entries.iter().filter(|(_, entry)| {
            matches!(entry.stage, Stage::Queued) && !entry.granted && !entry.pending
        });
        let mut waiters: Vec<Slot> = waiters.map(|(&slot, _)| slot).collect();
        waiters.sort_unstable();
        waiters.into_iter().for_each(|slot| self.enqueue(slot, now));
    }

    /// Asks about the key's first waiter if that is due, and otherwise sets the timer for it.
    pub(super) fn plan_check(&mut self, id: KeyId, now: Time) {
        let key = self.key(id);
        if key.check_at <= now {
            key.check_at = Time::NEVER;
            let waiters = self.keys[&id].waiting.iter().map(|&(_, slot)| slot);
            let mut alone = false;
            let together = |slot: &Slot| {
                let exclusive = self.entries[slot].plan.mode == Mode::Exclusive;
                !std::mem::replace(&mut alone, exclusive)
            };
            let asked: Vec<Slot> = waiters.take(CHECK_SHARED).take_while(together).collect();
            asked.into_iter().for_each(|slot| self.enqueue(slot, now));
        }
        self.schedule_key(id);
    }
}
