//! Gathering what is ready into batches, and taking in their replies or failures.

use std::{collections::VecDeque, time::Duration};

use super::{KeyId, Slot, Stage, State, Time};
use crate::{
    Error, StoreError,
    store::{Batch, KeyOps, Op, Outcome, Reply},
    telemetry::Event,
};

/// The most operations in one batch, which bounds how long a renewal can wait behind one.
const BATCH_OPS: usize = 512;
/// The longest that a key's operations are gathered for during a run of hand-overs.
const GATHER: Duration = Duration::from_millis(1);

/// A client has two senders, each with connections of its own.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::engine) enum Role {
    /// Sends requests. While renewals are behind it sends those first, so new requests wait.
    Work,
    /// Sends renewals, and requests only while the other sender does not come for them.
    Keep,
}

/// The order in which keys get a batch.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Urgency {
    Holders,
    Waiters,
    Requests,
}

pub(super) struct Flight {
    role: Role,
    pub deadline: Time,
    pub patience: Duration,
    /// Each key, with the number of its operations.
    keys: Vec<(KeyId, usize)>,
    /// For each operation, the entry whose answer it is and what it was.
    sent: Vec<Option<(Slot, Sent)>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sent {
    Entrance,
    Renewal,
    Check,
    Leave,
    Call,
}

impl State {
    /// Puts a key that has something to send in line for a batch.
    pub(super) fn offer(&mut self, id: KeyId, urgency: Urgency, now: Time) {
        let key = self.key(id);
        if key.flying || key.paused.is_some() {
            return;
        }
        let offered = std::mem::replace(&mut key.offered[urgency as usize], true);
        if key.failure.is_some() && urgency == Urgency::Requests {
            // A retry may carry a renewal, which must not wait behind a flood of joins.
            self.ready[urgency as usize].push_front(id);
        } else if !offered {
            self.ready[urgency as usize].push_back(id);
        }
        if self.profile.immediate {
            return;
        }
        let for_keeper = urgency != Urgency::Requests;
        self.effects.senders[Role::Keep as usize] |= for_keeper || self.keeper_helps;
        if !for_keeper || self.room(Role::Keep) == 0 {
            self.effects.senders[Role::Work as usize] |= self.room(Role::Work) > 0;
            self.expect_work_sender(now);
        }
    }

    /// A dropped guard has been handed over. Nobody waits for its leave, and no join can be granted
    /// yet, so those are held back. Otherwise the leave that ends the run would wait for their reply.
    pub(super) fn gather(&mut self, slot: Slot, now: Time) {
        let (entry, key) = self.parts(slot);
        entry.handed_over = true;
        let id = entry.key;
        if key.failure.is_none() && key.pending.iter().all(VecDeque::is_empty) {
            key.paused = Some((now + GATHER, Urgency::Requests));
            self.schedule_key(id);
        }
    }

    pub(super) fn expect_work_sender(&mut self, now: Time) {
        if self.unattended_since.is_none() && !self.profile.immediate {
            self.unattended_since = Some(now);
            self.alarm(now + Self::UNATTENDED);
        }
    }

    /// Offers a key again for whatever is still pending on it.
    pub(super) fn offer_rest(&mut self, id: KeyId, now: Time) {
        let pending = self.keys[&id].pending.iter().flat_map(|rank| rank.iter().take(BATCH_OPS));
        let entries = pending.filter_map(|slot| self.entries.get(slot));
        let urgencies = entries.filter(|entry| entry.pending).map(|entry| entry.urgency());
        let any = self.keys[&id].pending.iter().any(|rank| !rank.is_empty());
        match urgencies.min_by_key(|&urgency| urgency as u8) {
            Some(urgency) => self.offer(id, urgency, now),
            None if any => self.offer(id, Urgency::Requests, now),
            None => {}
        }
    }

    /// How many more batches `role` may have in flight.
    pub(super) fn room(&self, role: Role) -> usize {
        self.profile.batches.saturating_sub(self.flights_by_role[role as usize])
    }

    /// Gathers the next batch for `role`, if anything is ready.
    pub fn take_off(&mut self, role: Role, now: Time) -> Option<(u64, Batch)> {
        if role == Role::Work {
            (self.unattended_since, self.keeper_helps) = (None, false);
        }
        // A keeper that helps out still keeps room for a batch of renewals, if it can have two.
        let helps = self.keeper_helps && self.room(Role::Keep) >= self.profile.batches.min(2);
        let urgencies = if role == Role::Work || helps { 3 } else { 2 };
        let mut flight = Flight {
            role,
            deadline: Time::NEVER,
            patience: Duration::MAX,
            keys: Vec::new(),
            sent: Vec::new(),
        };
        let mut keys = Vec::new();
        for urgency in 0..urgencies {
            while keys.len() < self.profile.batch_keys
                && flight.sent.len() < BATCH_OPS
                && let Some(id) = self.ready[urgency].pop_front()
            {
                keys.extend(self.board(id, urgency, &mut flight, now));
            }
        }
        if role == Role::Work && !self.ready[Urgency::Requests as usize].is_empty() {
            self.expect_work_sender(now);
        }
        if keys.is_empty() {
            return None;
        }
        let (id, batch) = (self.fresh(), Batch::new(self.client, keys, flight.patience));
        if !self.profile.immediate {
            flight.deadline = now + flight.patience;
            self.alarm(flight.deadline);
        }
        self.flights_by_role[role as usize] += 1;
        self.flights.insert(id, flight);
        self.effects.milestone |= !std::mem::replace(&mut self.untidy, true);
        Some((id, batch))
    }

    /// Takes one key's pending operations aboard.
    fn board(
        &mut self,
        id: KeyId,
        urgency: usize,
        flight: &mut Flight,
        now: Time,
    ) -> Option<KeyOps> {
        let key = self.keys.get_mut(&id)?;
        key.offered[urgency] = false;
        if key.flying || key.paused.is_some() {
            return None;
        }
        let mut ops = Vec::new();
        for rank in &mut key.pending {
            while ops.len() < BATCH_OPS
                && let Some(slot) = rank.pop_front()
            {
                let Some(entry) = self.entries.get_mut(&slot) else { continue };
                let before = ops.len();
                if std::mem::take(&mut entry.pending) {
                    entry.send(&mut ops, now);
                    key.shortest_lease = key.shortest_lease.min(entry.plan.lease);
                }
                let Some((last, others)) = ops[before..].split_last() else { continue };
                let sent = match (last, &entry.stage) {
                    (_, Stage::Calling(_)) => Sent::Call,
                    (Op::Join(_) | Op::Transfer { .. }, _) => Sent::Entrance,
                    (Op::Renew { .. }, _) => Sent::Renewal,
                    (Op::Leave { .. }, _) => Sent::Leave,
                    _ => Sent::Check,
                };
                flight.sent.extend(others.iter().map(|_| None).chain([Some((slot, sent))]));
            }
        }
        if ops.is_empty() {
            return None;
        }
        key.flying = true;
        flight.patience = flight.patience.min(key.patience(self.last_round_trip));
        flight.keys.push((id, ops.len()));
        Some(KeyOps { key: key.name.clone(), ops })
    }

    /// Takes in a batch's result. One that was already given up is ignored.
    pub fn land(&mut self, flight: u64, replies: Result<Vec<Reply>, StoreError>, now: Time) {
        let Some(flight) = self.flights.remove(&flight) else { return };
        self.flights_by_role[flight.role as usize] -= 1;
        let (mut replies, failure) = match replies {
            Ok(replies) => {
                self.last_round_trip = now - (flight.deadline - flight.patience);
                (replies.into_iter(), None)
            }
            Err(error) => (Vec::new().into_iter(), Some(error)),
        };
        let mut first_failure = None;
        let mut rest = flight.sent.as_slice();
        for (id, count) in flight.keys {
            let sent = rest.split_off(..count).unwrap_or_default();
            let reply =
                replies.next().filter(|reply| !reply.as_ref().is_ok_and(|o| o.len() != count));
            let unanswered = || StoreError::permanent("the store left operations unanswered");
            match reply.unwrap_or_else(|| Err(failure.clone().unwrap_or_else(unanswered))) {
                Ok(outcomes) => self.land_key(id, sent, outcomes, now),
                Err(error) => {
                    self.fail_key(id, sent, &error, flight.role, now);
                    first_failure.get_or_insert(error);
                }
            }
            self.drop_key_if_unused(id);
        }
        if let Some(error) = first_failure.clone() {
            let repeat = self.last_failure.is_some();
            self.effects.events.push(Event::StoreFailed { error, repeat });
        }
        self.last_failure = first_failure;
    }

    fn land_key(
        &mut self,
        id: KeyId,
        sent: &[Option<(Slot, Sent)>],
        outcomes: Vec<Outcome>,
        now: Time,
    ) {
        self.key(id).failure = None;
        for (sent, outcome) in sent.iter().zip(outcomes) {
            if let Some((slot, sent)) = *sent {
                self.hear(slot, sent, outcome, now);
            }
        }
        self.key(id).flying = false;
        self.offer_rest(id, now);
    }

    /// The operations may or may not have been applied, so they go out again, in the same order.
    fn fail_key(
        &mut self,
        id: KeyId,
        sent: &[Option<(Slot, Sent)>],
        error: &StoreError,
        role: Role,
        now: Time,
    ) {
        for &(slot, _) in sent.iter().rev().flatten() {
            if !self.entries.contains_key(&slot) {
                continue;
            }
            let (entry, key) = self.parts(slot);
            entry.pending = true;
            key.pending[entry.rank() as usize].push_front(slot);
            if error.is_permanent() && !matches!(entry.stage, Stage::Held | Stage::Lapsed) {
                let error = Error::store(&key.name, error.clone());
                self.refuse(slot, error, now);
            }
        }
        let key = self.key(id);
        key.flying = false;
        // The other sender tries next, in case only this one's connection is at fault.
        let other = if role == Role::Work { Urgency::Holders } else { Urgency::Requests };
        key.paused = Some((now + key.fail(error.clone()), other));
        self.schedule_key(id);
    }

    /// Gives up the batches that `overdue` picks, in the order in which they were sent.
    pub(super) fn abandon(&mut self, overdue: impl Fn(&Flight) -> bool, now: Time) {
        let flights = self.flights.iter().filter(|(_, flight)| overdue(flight));
        let mut flights: Vec<_> = flights.map(|(&id, flight)| (id, flight.patience)).collect();
        flights.sort_unstable();
        for (id, patience) in flights {
            self.land(id, Err(StoreError::silence(patience)), now);
        }
    }

    /// A sender's runtime has shut down.
    pub fn retire(&mut self, role: Role, now: Time) {
        self.call_keeper(true);
        self.abandon(|flight| flight.role == role, now);
    }

    /// The work sender has not come for what is ready: it is busy, or it has `stalled`.
    pub(super) fn call_keeper(&mut self, stalled: bool) {
        self.keeper_helps = true;
        self.effects.senders[Role::Keep as usize] = true;
        self.effects.milestone |= stalled && !self.has_stalled;
        self.has_stalled |= stalled;
    }
}
