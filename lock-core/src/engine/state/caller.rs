//! The steps that callers take: asking, looking, holding and letting go.

use std::{sync::Arc, task::Waker, time::Duration};

use super::{Origin, Plan, Slot, Stage, State, Time, entry::Watcher};
use crate::{
    Error, Loss, Mode, Result, Token,
    engine::{CALL_PATIENCE, acquire::patience},
    limits,
    store::{Op, Outcome, Ticket, TicketId},
    telemetry::Event,
};

impl State {
    pub fn enter(&mut self, key: &Arc<str>, plan: Plan, now: Time) -> Result<Slot> {
        if self.closed {
            return Err(Error::Closed);
        }
        Ok(self.start(key, plan, Stage::Queued, now))
    }

    pub fn call(&mut self, key: &Arc<str>, op: Op, now: Time) -> Result<Slot> {
        if self.is_finished() {
            return Err(Error::Closed);
        }
        let plan = Plan {
            origin: Origin::Fresh,
            mode: Mode::Exclusive,
            label: Ticket::label(""),
            lease: limits::DEFAULT_LEASE,
            once: false,
            timeout: CALL_PATIENCE,
            expiry: Duration::MAX,
            passes_on: false,
        };
        Ok(self.start(key, plan, Stage::Calling(Box::new(op)), now))
    }

    fn start(&mut self, key: &Arc<str>, plan: Plan, stage: Stage, now: Time) -> Slot {
        // Setting the timer for before the first renewal spares most entries a second setting.
        let soon = now + plan.lease / 4;
        let slot = self.insert(key, plan, stage, now);
        self.enqueue(slot, now);
        self.schedule_by(slot, soon, now);
        slot
    }

    pub fn set_waker(&mut self, slot: Slot, waker: &Waker) {
        let entry = self.entry(slot);
        if !entry.waker.as_ref().is_some_and(|known| known.will_wake(waker)) {
            // Dropping a waker can drop its task and so a guard, which must not happen in here.
            let replaced = entry.waker.replace(waker.clone());
            self.effects.wakers.extend(replaced);
        }
    }

    /// The result of a single operation or a release, or the error that ended a request.
    pub fn answer(&mut self, slot: Slot, _now: Time) -> Option<Result<Outcome>> {
        self.entry(slot).answer.as_deref().cloned()
    }

    fn refusal<T>(&mut self, slot: Slot, now: Time) -> Option<Result<T>> {
        self.answer(slot, now)?.err().map(Err)
    }

    /// Whether the store has answered the join.
    pub fn entered(&mut self, slot: Slot, now: Time) -> Option<Result<()>> {
        self.refusal(slot, now).or_else(|| self.entry(slot).token.map(|_| Ok(())))
    }

    /// The ticket, once it is granted with a useful part of its lease left.
    pub fn granted(&mut self, slot: Slot, now: Time) -> Option<Result<(TicketId, Token)>> {
        self.refusal(slot, now).or_else(|| {
            let entry = self.entry(slot);
            Some(Ok((entry.id, entry.token.filter(|_| entry.is_usable(now))?)))
        })
    }

    /// Turns a ticket that [`granted`](Self::granted) has just given into a held guard.
    pub fn begin_hold(&mut self, slot: Slot, now: Time) {
        let (entry, key) = self.parts(slot);
        let waited = now - entry.since;
        (entry.stage, entry.since, entry.limit) = (Stage::Held, now, now + entry.plan.expiry);
        let event = entry.token.filter(|_| Event::routine_wanted());
        let event = event.map(|token| Event::Granted { key: key.name.clone(), token, waited });
        // A renewal that was queued among the waiters' now ranks as a holder's.
        if entry.pending && entry.renewing {
            self.enqueue(slot, now);
        }
        self.effects.events.extend(event);
        self.schedule(slot, now);
    }

    /// How long a guard is sure to be held. A guard whose time has passed is lost here and for good.
    pub fn validity(&mut self, slot: Slot, now: Time) -> Result<Duration, Loss> {
        let entry = self.entries.get(&slot).ok_or(Loss::Released)?;
        if !matches!(entry.stage, Stage::Held) {
            return Err(entry.loss.unwrap_or(Loss::Released));
        }
        if now < entry.ends() {
            return Ok(entry.ends() - now);
        }
        let loss = if entry.limit <= entry.valid_until { Loss::Expired } else { Loss::Lapsed };
        self.end_hold(slot, loss, now);
        Err(loss)
    }

    /// Registers a future for `expiring`, or gives `None` if its moment has come.
    pub fn watch(
        &mut self,
        slot: Slot,
        earlier: Option<u64>,
        margin: Duration,
        waker: &Waker,
        now: Time,
    ) -> Option<u64> {
        self.validity(slot, now).ok().filter(|&left| left > margin)?;
        if let Some(id) = earlier {
            let known = |known: &Watcher| known.id == id && known.waker.will_wake(waker);
            if self.entry(slot).watchers.iter().any(known) {
                return earlier;
            }
            self.unwatch(slot, id);
        }
        let id = self.fresh();
        self.entry(slot).watchers.push(Watcher { id, margin, waker: waker.clone() });
        self.schedule(slot, now);
        Some(id)
    }

    pub fn unwatch(&mut self, slot: Slot, id: u64) {
        if let Some(entry) = self.entries.get_mut(&slot) {
            let removed = entry.watchers.extract_if(.., |watcher| watcher.id == id);
            self.effects.wakers.extend(removed.map(|watcher| watcher.waker));
        }
    }

    /// Ends a hold and starts its leave, whose result then becomes the entry's answer.
    pub fn release(&mut self, slot: Slot, now: Time) -> Result<()> {
        self.check_held(slot, now)?;
        self.end_hold(slot, Loss::Released, now);
        self.hand_over(slot, now);
        self.leave(slot, now);
        Ok(())
    }

    fn check_held(&mut self, slot: Slot, now: Time) -> Result<()> {
        self.validity(slot, now)
            .map(drop)
            .map_err(|loss| Error::lost(&self.parts(slot).1.name, loss))
    }

    /// Ends a hold without leaving, and gives its key and ticket.
    pub fn end_for_detach(&mut self, slot: Slot, now: Time) -> Result<(Arc<str>, TicketId, Token)> {
        self.check_held(slot, now)?;
        self.end_hold(slot, Loss::Released, now);
        let (entry, key) = self.parts(slot);
        let token = entry.token.ok_or_else(|| Error::lost(&key.name, Loss::Removed))?;
        Ok((key.name.clone(), entry.id, token))
    }

    /// Picks the id that a ticket is about to move to. Dropping the claim then leaves both ids,
    /// and keeps trying for as long as the ticket can last.
    pub fn redirect(&mut self, slot: Slot, hold: Duration) -> TicketId {
        let id = self.fresh_id(slot);
        let entry = self.entry(slot);
        entry.plan.lease = entry.plan.lease.max(hold);
        entry.former_id = Some(std::mem::replace(&mut entry.id, id));
        id
    }

    /// Notes that the ticket now belongs to a handle, so that dropping the claim leaves nothing.
    pub fn forget(&mut self, slot: Slot) {
        self.finish(slot);
    }

    /// The claim is gone: a guard, a pending request or a single operation was dropped.
    pub fn disown(&mut self, slot: Slot, now: Time) {
        if self.validity(slot, now).is_ok() {
            self.end_hold(slot, Loss::Released, now);
            if self.hand_over(slot, now) {
                self.gather(slot, now);
            }
        }
        let entry = self.entry(slot);
        entry.owned = false;
        match entry.stage {
            Stage::Leaving => {}
            Stage::Calling(_) | Stage::Done => self.remove(slot),
            Stage::Queued | Stage::Held | Stage::Lapsed => self.leave(slot, now),
        }
    }

    pub fn close(&mut self, now: Time) {
        self.closed = true;
        self.effects.milestone = true;
        let queued = self.entries.iter().filter(|(_, entry)| matches!(entry.stage, Stage::Queued));
        let mut queued: Vec<Slot> = queued.map(|(&slot, _)| slot).collect();
        queued.sort_unstable();
        queued.into_iter().for_each(|slot| self.refuse(slot, Error::Closed, now));
    }

    /// The guard stops being held. This always comes before its leave is sent.
    pub(super) fn end_hold(&mut self, slot: Slot, loss: Loss, now: Time) {
        let mut wakers = std::mem::take(&mut self.effects.wakers);
        let (entry, key) = self.parts(slot);
        (entry.stage, entry.loss) = (Stage::Lapsed, Some(loss));
        entry.wake_all(&mut wakers);
        if loss != Loss::Released || Event::routine_wanted() {
            let event = Event::Ended { key: key.name.clone(), loss, held: now - entry.since };
            self.effects.events.push(event);
        }
        self.effects.wakers = wakers;
        if loss == Loss::Expired {
            self.leave(slot, now);
        }
    }

    /// Grants the next ticket in the store's queue at once, if it is ours too. Everything that was
    /// ahead of the leaving holder is gone and everyone else is behind, so this is safe and fair.
    fn hand_over(&mut self, slot: Slot, now: Time) -> bool {
        let (entry, key) = self.parts(slot);
        let (leaving, passes_on) = (entry.token, entry.plan.passes_on && key.withheld.is_none());
        let (true, Some(&(_, next))) = (passes_on, key.waiting.first()) else { return false };
        let entry = self.entry(next);
        let follows = entry.follows == leaving && entry.plan.passes_on && now < entry.valid_until;
        if follows {
            self.grant(next, now);
        }
        follows
    }

    /// Fails a request or a single operation.
    pub(super) fn refuse(&mut self, slot: Slot, error: Error, now: Time) {
        self.set_answer(slot, Err(error));
        match self.entry(slot).stage {
            Stage::Queued => self.leave(slot, now),
            Stage::Calling(_) => self.finish(slot),
            _ => {}
        }
    }

    /// The first answer stands.
    pub(super) fn set_answer(&mut self, slot: Slot, answer: Result<Outcome>) {
        let entry = self.entry(slot);
        if entry.owned && entry.answer.is_none() {
            entry.answer = Some(Box::new(answer));
            let waker = entry.waker.take();
            self.effects.wakers.extend(waker);
        }
    }

    fn leave(&mut self, slot: Slot, now: Time) {
        self.stop_waiting(slot, now);
        let (entry, key) = self.parts(slot);
        if entry.joins_sent == 0 {
            return self.finish(slot);
        }
        // After one more lease the store has dropped the ticket by itself.
        (entry.stage, entry.limit) = (Stage::Leaving, now + entry.plan.lease);
        (entry.asked, entry.renewing) = (None, false);
        key.leaves += 1;
        self.leaves += 1;
        self.enqueue(slot, now);
        self.schedule(slot, now);
    }

    /// When a release that has not been confirmed is reported as a store failure.
    pub(super) fn release_deadline(entry: &super::Entry) -> Time {
        entry.limit - entry.plan.lease + patience(entry.plan.lease)
    }

    /// The entry has nothing more to do in the store.
    pub(super) fn finish(&mut self, slot: Slot) {
        self.stop_waiting(slot, self.now);
        let (entry, key) = self.parts(slot);
        let owned = entry.owned;
        if matches!(std::mem::replace(&mut entry.stage, Stage::Done), Stage::Leaving) {
            key.leaves -= 1;
            self.leaves -= 1;
            self.effects.milestone |= self.closed && self.leaves == 0;
        }
        if !owned {
            self.remove(slot);
        }
    }
}
