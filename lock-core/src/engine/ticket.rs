//! One request's life, from its join to its leave.
//!
//! [`Ticket::handle`] works out what an [`Input`] means, and [`Ticket::change`] alone moves the
//! ticket from one [`State`] to the next. What it sends and when it gives up follow from the state.

use std::{sync::Arc, time::Duration};

use super::{
    context::{Address, CALL_TIMEOUT, Context, Effect, KeyState},
    lease::Lease,
    time::Time,
};
use crate::{
    Error, Loss, Mode, Result, StoreError, Token,
    store::{Join, Op, Outcome, TicketId, Wakeup, WakeupKind},
    telemetry::Report,
};

/// An id is the ticket's address, with a count of the ids before it in the top bits of the slot.
const NEXT_ID: u64 = 1 << 48;

/// The address that an id leads to, unless it is a named request's.
pub(super) fn address_in(id: TicketId) -> Address {
    Address { key: id.0, slot: id.1 % NEXT_ID }
}

/// A checked request.
#[derive(Clone, Debug)]
pub(super) struct Plan {
    pub origin: Origin,
    pub mode: Mode,
    pub label: Arc<str>,
    pub lease: Duration,
    /// Whether it refuses to queue. A busy key then ends it like a timeout.
    pub once: bool,
    pub timeout: Duration,
    pub expiry: Duration,
    pub min_hold: Duration,
    /// Whether it can take part in a hand-over: it holds alone, and its leave frees the key.
    pub hands_over: bool,
}

/// Where a ticket comes from.
#[derive(Clone, Copy, Debug)]
pub(super) enum Origin {
    /// A join under an id of its own.
    Fresh,
    /// A join under an id that other attempts share, as they do the id that it detaches to. The
    /// timeout counts from `since`.
    Named { waiting: TicketId, detached: TicketId, since: Time },
    /// The transfer of a detached ticket.
    Resumed { from: TicketId, token: Token },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum State {
    /// The store has not acknowledged it. Each of the `copies` of its join may have been stored.
    /// A wake-up can overtake the reply, and is kept as `early_grant`.
    Joining { copies: u32, early_grant: Option<Token>, check: Progress },
    /// In the store's queue, directly behind the ticket that it `follows`.
    Waiting { token: Token, follows: Option<Token>, check: Progress },
    /// Its turn has come, and the caller is yet to take it.
    Granted { token: Token, min_hold: Progress },
    /// The caller has its guard, and is woken when no more than `margin` of it is left.
    Held { token: Token, since: Time, margin: Duration },
    /// The guard is lost. It leaves only when dropped, as the holder may still be winding down.
    Lost { token: Token },
    /// It is moving to an id that this client never renews, and the store keeps for `hold`.
    Detaching { token: Token, hold: Duration },
    /// Its leave is sent until confirmed. A detach that was cut short may have left it to `hold`.
    Leaving { token: Option<Token>, hold: Option<Duration> },
    /// Nothing is left to do in the store.
    Done,
}

/// How far a check or a minimum hold has come. Only the reply to a batch that went out after it
/// was wanted settles it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Progress {
    Unasked,
    Wanted,
    Sent,
    Settled,
}

/// What a ticket has to send, in the order in which a key sends it. Leaves go before joins, which
/// must find those tickets gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Need {
    HolderRenewal,
    Leave,
    WaiterRenewal,
    Check,
    MinHold,
    Detach,
    /// A join or a one-off call. These keep the order of their callers.
    Request,
}

/// What a ticket's owner does.
#[derive(Clone, Copy, Debug)]
pub(super) enum Action {
    /// Takes the guard, if it can be had.
    Take,
    /// Asks to be woken when no more than this is left of the guard.
    Watch(Duration),
    Release,
    Detach(Duration),
    Drop,
}

#[derive(Debug)]
pub(super) enum Input {
    Owner(Action),
    /// The outcome of what it last sent.
    Reply(Need, Outcome),
    /// What it last sent has failed in a way that needs a person.
    Failed(StoreError),
    Wakeup(Wakeup),
    /// This client's holder with this token has let go.
    HandOver(Token),
    /// If it waits, it is to ask the store where it stands.
    Check,
    /// Its timer has fired. This is its server's last failure.
    Timer(Option<StoreError>),
    Close,
}

/// Why a ticket changes state.
#[derive(Clone, Debug)]
pub(super) enum Cause {
    Queued { token: Token, follows: Option<Token> },
    Grant(Token),
    Take,
    Lose(Loss),
    Refuse(Error),
    Release,
    Detach(Duration),
    Confirm,
    GiveUp(Error),
    Drop,
}

#[derive(Debug)]
pub(super) struct Ticket {
    address: Address,
    id: TicketId,
    plan: Plan,
    lease: Lease,
    state: State,
    /// When the caller asked.
    started: Time,
    /// What it has to send, and since when it has gone without a reply that was of use.
    need: Option<Need>,
    unanswered_since: Option<Time>,
    /// What ended the request or the hold, or how a release or detach went. The first one stands.
    answer: Option<Result<(), Box<Error>>>,
}

impl Ticket {
    const JOINING: State =
        State::Joining { copies: 0, early_grant: None, check: Progress::Unasked };

    pub fn new(address: Address, plan: Plan, now: Time) -> Self {
        let (id, started) = match plan.origin {
            Origin::Named { waiting, since, .. } => (waiting, since),
            Origin::Fresh | Origin::Resumed { .. } => (TicketId(address.key, address.slot), now),
        };
        let (lease, state) = (Lease::new(plan.lease), Self::JOINING);
        let (need, unanswered_since) = (Some(Need::Request), Some(now));
        Self { address, id, plan, lease, state, started, need, unanswered_since, answer: None }
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn need(&self) -> Option<Need> {
        self.need
    }

    pub fn answer(&self) -> Option<Result<()>> {
        self.answer.clone().map(|answer| answer.map_err(|error| *error))
    }

    /// The id that it takes when it detaches or joins again. No late message names it.
    pub fn next_id(&self) -> TicketId {
        match self.plan.origin {
            Origin::Named { detached, .. } => detached,
            _ => TicketId(self.id.0, self.id.1.wrapping_add(NEXT_ID)),
        }
    }

    /// How long its guard is sure to be held.
    pub fn validity(&self, now: Time) -> Result<Duration, Loss> {
        let State::Held { since, .. } = self.state else {
            return Err(match self.answer() {
                Some(Err(Error::Lost { loss, .. })) => loss,
                _ => Loss::Released,
            });
        };
        let (expires, lapses) = (since + self.plan.expiry, self.lease.valid_until());
        match expires.min(lapses) {
            ends if now < ends => Ok(ends - now),
            _ if expires <= lapses => Err(Loss::Expired),
            _ => Err(Loss::Lapsed),
        }
    }

    pub fn handle(&mut self, input: Input, key: &KeyState, cx: &mut Context) {
        // This comes first, so that no reply can extend a guard whose time has passed.
        if let State::Held { .. } = self.state
            && let Err(loss) = self.validity(cx.now)
        {
            self.change(Cause::Lose(loss), key, cx);
        }
        let cause = match input {
            Input::Owner(action) => self.on_action(action, cx.now),
            Input::Reply(need, outcome) => self.on_reply(need, outcome, key, cx),
            Input::Failed(error) => Some(Cause::Refuse(Error::store(&key.name, error))),
            Input::Wakeup(wakeup) => self.on_wakeup(wakeup),
            Input::HandOver(from) => self.on_hand_over(from, cx.now),
            Input::Check => self.want_check(),
            Input::Timer(server_failure) => self.on_timer(server_failure, key, cx),
            Input::Close => self.is_pending().then_some(Cause::Refuse(Error::Closed)),
        };
        if let Some(cause) = cause {
            self.change(cause, key, cx);
        }
        self.need = self.need_at(cx.now);
        self.unanswered_since = self.need.map(|_| self.unanswered_since.unwrap_or(cx.now));
    }

    /// The one place where the state changes. A cause that has no row here changes nothing.
    pub fn change(&mut self, cause: Cause, key: &KeyState, cx: &mut Context) {
        use State::*;
        let lost = |loss| Some(Err(Error::lost(&key.name, loss)));
        let (next, answer) = match (self.state, cause) {
            (Joining { early_grant: Some(early), .. }, Cause::Queued { token, .. })
                if early == token =>
            {
                (self.granted(token), None)
            }
            (Joining { .. }, Cause::Queued { token, .. }) if self.plan.once => {
                let busy = key.not_granted(self.plan.timeout);
                (Leaving { token: Some(token), hold: None }, Some(Err(busy)))
            }
            (Joining { check, .. }, Cause::Queued { token, follows }) => {
                (Waiting { token, follows, check }, None)
            }
            (Joining { .. } | Waiting { .. }, Cause::Grant(token)) => (self.granted(token), None),
            (Granted { token, min_hold: Progress::Settled }, Cause::Take) => {
                (Held { token, since: cx.now, margin: Duration::ZERO }, None)
            }
            (Joining { .. } | Waiting { .. } | Granted { .. }, Cause::Lose(loss)) => {
                match (self.plan.origin, loss) {
                    (Origin::Fresh, Loss::Removed) => (Self::JOINING, None),
                    (Origin::Resumed { .. }, Loss::Removed) => {
                        (self.leaving(), lost(Loss::StaleHandle))
                    }
                    _ => (self.leaving(), lost(loss)),
                }
            }
            (Held { .. }, Cause::Lose(Loss::Expired)) => (self.leaving(), lost(Loss::Expired)),
            (Held { token, .. }, Cause::Lose(loss)) => (Lost { token }, lost(loss)),
            (Held { .. }, Cause::Release) => (self.leaving(), None),
            (Held { token, .. }, Cause::Detach(hold)) => (Detaching { token, hold }, None),
            (Detaching { .. }, Cause::Lose(loss)) => (self.leaving(), lost(loss)),
            (Detaching { .. } | Leaving { .. }, Cause::Confirm) => (Done, Some(Ok(()))),
            (Leaving { .. }, Cause::Refuse(error)) => return self.tell(Err(error), cx),
            (Leaving { .. }, Cause::GiveUp(error)) => {
                cx.emit(Effect::Undelivered(error.clone()));
                (Done, Some(Err(error)))
            }
            // A holder goes on trying whatever the failure, for as long as its guard is valid.
            (Held { .. } | Lost { .. } | Done, Cause::Refuse(_)) => return,
            (_, Cause::Refuse(error)) => (self.leaving(), Some(Err(error))),
            (Leaving { .. } | Done, Cause::Drop) => return,
            (_, Cause::Drop) => (self.leaving(), None),
            _ => return,
        };
        if let Some(answer) = answer {
            self.tell(answer, cx);
        }
        let former = std::mem::replace(&mut self.state, next);
        self.on_change(former, key, cx);
    }

    fn granted(&self, token: Token) -> State {
        let has_none = self.plan.min_hold.is_zero();
        State::Granted {
            token,
            min_hold: if has_none { Progress::Settled } else { Progress::Unasked },
        }
    }

    fn leaving(&self) -> State {
        match self.state {
            State::Joining { copies: 0, .. } => State::Done,
            State::Detaching { token, hold } if !self.is_named() => {
                State::Leaving { token: Some(token), hold: Some(hold) }
            }
            _ => State::Leaving { token: self.token(), hold: None },
        }
    }

    /// What goes with entering the present state, and with the end of a hold.
    fn on_change(&mut self, former: State, key: &KeyState, cx: &mut Context) {
        if let State::Held { since, .. } = former {
            let (key, held) = (key.name.clone(), cx.now - since);
            let loss = self.validity(cx.now).err().unwrap_or(Loss::Released);
            cx.emit(Effect::Wake(self.address));
            cx.emit(Effect::Report(Report::Ended { key, loss, held }));
        }
        match self.state {
            State::Joining { .. } => {
                (self.id, self.lease) = (self.next_id(), Lease::new(self.plan.lease));
            }
            // Only a named request has anything to do before its grant.
            State::Waiting { .. } if self.is_named() => cx.emit(Effect::Wake(self.address)),
            State::Granted { .. } => cx.emit(Effect::Wake(self.address)),
            State::Held { token, .. } => {
                let (key, waited) = (key.name.clone(), cx.now - self.started);
                cx.emit(Effect::Report(Report::Granted { key, token, waited }));
            }
            State::Detaching { .. } | State::Leaving { .. } => self.unanswered_since = None,
            State::Waiting { .. } | State::Lost { .. } | State::Done => {}
        }
    }

    fn tell(&mut self, answer: Result<()>, cx: &mut Context) {
        if self.answer.is_none() {
            self.answer = Some(answer.map_err(Box::new));
            cx.emit(Effect::Wake(self.address));
        }
    }

    fn on_action(&mut self, action: Action, now: Time) -> Option<Cause> {
        match (action, &mut self.state) {
            // A minimum hold counts from when the caller is there, and is stored before it starts.
            (Action::Take, State::Granted { min_hold: stage @ Progress::Unasked, .. }) => {
                *stage = Progress::Wanted;
                None
            }
            (Action::Take, _) => (now < self.lease.useful_until()).then_some(Cause::Take),
            (Action::Watch(asked), State::Held { margin, .. }) => {
                *margin = asked.max(*margin);
                None
            }
            (Action::Watch(_), _) => None,
            (Action::Release, _) => Some(Cause::Release),
            (Action::Detach(hold), _) => Some(Cause::Detach(hold)),
            (Action::Drop, _) => Some(Cause::Drop),
        }
    }

    fn on_reply(
        &mut self,
        sent: Need,
        outcome: Outcome,
        key: &KeyState,
        cx: &mut Context,
    ) -> Option<Cause> {
        match (&mut self.state, sent) {
            (State::Leaving { .. }, Need::Leave) => return Some(Cause::Confirm),
            (State::Leaving { token: token @ None, .. }, Need::Request) => {
                *token = outcome.token();
                return None;
            }
            (State::Detaching { .. }, Need::Detach) if outcome.token().is_some() => {
                return Some(Cause::Confirm);
            }
            (State::Detaching { .. }, Need::Detach) | (State::Held { .. }, _) => {}
            (State::Lost { .. } | State::Detaching { .. } | State::Leaving { .. }, _) => {
                return None;
            }
            (State::Done, _) => return None,
            (State::Joining { .. } | State::Waiting { .. } | State::Granted { .. }, _) => {}
        }
        if outcome.token().is_some() {
            self.on_found(sent, cx);
        }
        let (name, size) = (|| key.name.to_string(), self.plan.mode.size());
        let refusal = match outcome {
            Outcome::Granted(token) => return Some(Cause::Grant(token)),
            // This takes no grant back, as the reply may be older than a wake-up or a hand-over.
            Outcome::Waiting(place) => {
                return Some(Cause::Queued { token: place.token, follows: place.follows });
            }
            Outcome::Revoked => return Some(Cause::Lose(Loss::Revoked)),
            Outcome::Done if sent == Need::Request => {
                let unfit = StoreError::permanent("the store's reply does not fit");
                return Some(Cause::Refuse(Error::store(&key.name, unfit)));
            }
            Outcome::Busy if sent == Need::Request => {
                Error::Timeout { key: name(), timeout: self.plan.timeout }
            }
            Outcome::OtherCapacity(other) if sent == Need::Request => {
                Error::SizeMismatch { key: name(), asked: size, in_use: Mode::of(1, other).size() }
            }
            Outcome::Full if sent == Need::Request => {
                Error::QueueFull { key: name(), limit: cx.capabilities.queue_limit.to_string() }
            }
            _ => {
                self.unanswered_since = None;
                return Some(Cause::Lose(Loss::Removed));
            }
        };
        if let State::Joining { copies, .. } = &mut self.state {
            *copies -= 1;
        }
        Some(Cause::Refuse(refusal))
    }

    /// The store has the ticket. This is the only way to a longer validity.
    fn on_found(&mut self, sent: Need, cx: &mut Context) {
        if sent != Need::Check {
            self.lease.acknowledged();
        }
        // A reply that comes too late to be of use does not show that the store works.
        if cx.now < self.lease.useful_until() {
            self.unanswered_since = None;
        }
        if let Some(progress @ Progress::Sent) = self.progress() {
            *progress = Progress::Settled;
        }
        // The caller may have been waiting for this renewal, or for its minimum hold.
        if let State::Granted { .. } = self.state {
            cx.emit(Effect::Wake(self.address));
        }
    }

    /// A wake-up only saves time, so it never touches the lease.
    fn on_wakeup(&mut self, Wakeup { kind, id, token }: Wakeup) -> Option<Cause> {
        if id != self.id || self.token().is_some_and(|own| own != token) {
            return None;
        }
        match (kind, &mut self.state) {
            (WakeupKind::Granted, State::Joining { early_grant, .. }) => {
                *early_grant = Some(token);
                None
            }
            (WakeupKind::Granted, _) => Some(Cause::Grant(token)),
            (WakeupKind::Revoked, _) => Some(Cause::Lose(Loss::Revoked)),
            (WakeupKind::Recheck, _) => self.want_check(),
        }
    }

    /// Everything that was ahead of the leaving holder is gone, and everyone else is behind this
    /// ticket. So if the store still has it, granting it at once is both safe and fair.
    fn on_hand_over(&self, from: Token, now: Time) -> Option<Cause> {
        let State::Waiting { token, follows, .. } = self.state else { return None };
        let is_next = follows == Some(from) && self.plan.hands_over;
        (is_next && now < self.lease.valid_until()).then_some(Cause::Grant(token))
    }

    fn want_check(&mut self) -> Option<Cause> {
        if let State::Joining { check, .. } | State::Waiting { check, .. } = &mut self.state {
            *check = Progress::Wanted;
        }
        None
    }

    fn on_timer(
        &mut self,
        server_failure: Option<StoreError>,
        key: &KeyState,
        cx: &mut Context,
    ) -> Option<Cause> {
        let left = self.validity(cx.now).unwrap_or_default();
        if let State::Held { margin, .. } = &mut self.state
            && left <= *margin
        {
            *margin = Duration::ZERO;
            cx.emit(Effect::Wake(self.address));
        }
        if cx.now < self.gives_up_at(cx) {
            return None;
        }
        let waited = cx.now - self.unanswered_since.unwrap_or(cx.now);
        let store_answers = key.failure.is_none() && waited < cx.tuning.slow_answer;
        Some(match self.state {
            State::Waiting { .. } if store_answers && self.times_out_at() <= cx.now => {
                Cause::Refuse(key.not_granted(self.plan.timeout))
            }
            State::Leaving { hold, .. } if waited >= self.stored_for(hold) => {
                Cause::GiveUp(key.unanswered(server_failure, waited))
            }
            _ => Cause::Refuse(key.unanswered(server_failure, waited)),
        })
    }

    fn need_at(&self, now: Time) -> Option<Need> {
        use Progress::{Sent, Wanted};
        let renews = self.lease.renew_at() <= now;
        Some(match self.state {
            State::Joining { .. } => Need::Request,
            State::Held { .. } if renews => Need::HolderRenewal,
            State::Waiting { .. } | State::Granted { .. } if renews => Need::WaiterRenewal,
            State::Waiting { check: Wanted | Sent, .. } => Need::Check,
            State::Granted { min_hold: Wanted | Sent, .. } => Need::MinHold,
            State::Detaching { .. } => Need::Detach,
            State::Leaving { .. } => Need::Leave,
            _ => return None,
        })
    }

    /// Adds the operations for its [`Need`] to a batch. Its reply is the outcome of the last one.
    pub fn send(&mut self, ops: &mut Vec<Op>, now: Time) {
        if let Some(progress @ Progress::Wanted) = self.progress() {
            *progress = Progress::Sent;
        }
        let (id, next_id, named, Plan { lease, mode, once, min_hold, .. }) =
            (self.id, self.next_id(), self.is_named(), &self.plan);
        let op = match self.state {
            State::Joining { ref mut copies, .. } => {
                *copies += 1;
                self.lease.sent(now);
                match self.plan.origin {
                    Origin::Resumed { from, token } => {
                        Op::Transfer { from, to: id, token, lease: *lease }
                    }
                    Origin::Fresh | Origin::Named { .. } => Op::Join(Join {
                        id,
                        weight: mode.weight(),
                        capacity: mode.capacity(),
                        lease: *lease,
                        only_if_free: *once,
                        label: self.plan.label.clone(),
                    }),
                }
            }
            State::Waiting { token, .. } if self.need == Some(Need::Check) => {
                Op::Check { id, token }
            }
            State::Waiting { token, .. }
            | State::Granted { token, .. }
            | State::Held { token, .. } => {
                let stores = matches!(self.state, State::Granted { min_hold: Progress::Sent, .. });
                let min_hold = if stores { *min_hold } else { Duration::ZERO };
                self.lease.sent(now);
                Op::Renew { id, token: Some(token), lease: min_hold.max(*lease), min_hold }
            }
            State::Detaching { token, hold } => {
                Op::Transfer { from: id, to: next_id, token, lease: hold }
            }
            State::Leaving { hold: Some(_), .. } => {
                // The former id goes first, so that a late transfer has nothing left to move.
                ops.push(Op::Leave { id, token: None, durable: true });
                Op::Leave { id: next_id, token: None, durable: true }
            }
            // Other attempts may join again under a shared id, and their ticket is not ours.
            State::Leaving { token, .. } => {
                Op::Leave { id, token: token.filter(|_| named), durable: named }
            }
            State::Lost { .. } | State::Done => return,
        };
        ops.push(op);
    }

    /// When [`Input::Timer`] next has something to do.
    pub fn due(&self, cx: &Context) -> Time {
        let renews = match (self.state, self.need) {
            (_, Some(Need::HolderRenewal | Need::WaiterRenewal)) => Time::NEVER,
            (State::Waiting { .. } | State::Granted { .. } | State::Held { .. }, _) => {
                self.lease.renew_at()
            }
            _ => Time::NEVER,
        };
        renews.min(match self.state {
            State::Held { since, margin, .. } => {
                self.lease.valid_until().min(since + self.plan.expiry) - margin
            }
            _ => self.gives_up_at(cx),
        })
    }

    /// When it stops waiting for its turn, or for the store's reply.
    fn gives_up_at(&self, cx: &Context) -> Time {
        let (timeout, asked) = (self.times_out_at(), self.unanswered_since.unwrap_or(Time::NEVER));
        let (awake, slow) = (asked.max(cx.awake_since), cx.tuning.slow_answer);
        let for_reply = match timeout {
            Time::NEVER => awake + self.plan.lease.max(slow),
            // However short the timeout, a free key gets the time that one reply takes.
            _ => timeout.max(awake + slow),
        };
        match self.state {
            State::Joining { .. } => for_reply,
            State::Waiting { .. } => timeout.min(for_reply),
            // Leaving now could keep the key taken for the whole minimum hold, with no job run.
            State::Granted { min_hold: Progress::Wanted | Progress::Sent, .. } => {
                for_reply.max(awake + CALL_TIMEOUT)
            }
            State::Granted { .. } => for_reply.max(self.lease.useful_until()),
            State::Detaching { .. } => asked + CALL_TIMEOUT,
            State::Leaving { .. } if self.answer.is_none() => asked + self.call_timeout(),
            State::Leaving { hold, .. } => asked + self.stored_for(hold),
            State::Held { .. } | State::Lost { .. } | State::Done => Time::NEVER,
        }
    }

    fn times_out_at(&self) -> Time {
        match self.plan.timeout {
            Duration::ZERO | Duration::MAX if self.plan.once => self.started + self.call_timeout(),
            timeout => self.started + timeout,
        }
    }

    /// After a lease, a reply to a try or a release is of no use.
    fn call_timeout(&self) -> Duration {
        self.plan.lease.min(CALL_TIMEOUT)
    }

    /// How long the store takes to drop the ticket by itself, after which a leave is pointless.
    fn stored_for(&self, hold: Option<Duration>) -> Duration {
        self.plan.lease.max(hold.unwrap_or_default())
    }

    fn token(&self) -> Option<Token> {
        match self.state {
            State::Waiting { token, .. }
            | State::Granted { token, .. }
            | State::Held { token, .. }
            | State::Lost { token }
            | State::Detaching { token, .. } => Some(token),
            State::Leaving { token, .. } => token,
            State::Joining { .. } | State::Done => None,
        }
    }

    /// The check or minimum hold that the present state has.
    fn progress(&mut self) -> Option<&mut Progress> {
        match &mut self.state {
            State::Joining { check, .. } | State::Waiting { check, .. } => Some(check),
            State::Granted { min_hold, .. } => Some(min_hold),
            _ => None,
        }
    }

    /// Whether its caller is still waiting for the guard.
    fn is_pending(&self) -> bool {
        matches!(self.state, State::Joining { .. } | State::Waiting { .. } | State::Granted { .. })
    }

    fn is_named(&self) -> bool {
        matches!(self.plan.origin, Origin::Named { .. })
    }
}
