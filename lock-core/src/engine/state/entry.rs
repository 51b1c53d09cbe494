//! One request, guard or single operation, as its client tracks it.

use std::{sync::Arc, task::Waker, time::Duration};

use super::{KeyId, Time, Urgency};
use crate::{
    Loss, Mode, Result, Token,
    store::{Join, Op, Outcome, TicketId},
};

/// A checked request.
#[derive(Clone)]
pub(in crate::engine) struct Plan {
    pub origin: Origin,
    pub mode: Mode,
    pub label: Arc<str>,
    pub lease: Duration,
    /// Whether it refuses to queue. A busy key then ends it like a timeout.
    pub once: bool,
    pub timeout: Duration,
    pub expiry: Duration,
    /// Whether its leave really frees the key, so that the next in line can have it at once.
    pub passes_on: bool,
}

/// Where an entry's ticket comes from.
#[derive(Clone, Copy)]
pub(in crate::engine) enum Origin {
    /// A join under an id of its own.
    Fresh,
    /// A join under an id that other attempts share. The timeout counts from `since`.
    Named { id: TicketId, since: Time },
    /// The transfer of a detached ticket.
    Resumed { from: TicketId, token: Token },
}

pub(super) enum Stage {
    /// Joining, waiting, or granted and not yet handed to the caller.
    Queued,
    /// Its guard is held until `valid_until` or `limit`.
    Held,
    /// Its guard is lost. It sends nothing, and leaves when dropped: until then the holder may
    /// still be winding down.
    Lapsed,
    /// Its leave is retried until `limit`.
    Leaving,
    /// A single operation, which is retried until `limit`.
    Calling(Box<Op>),
    /// Nothing is left to do in the store.
    Done,
}

/// The order in which one key's operations go out.
#[derive(Clone, Copy)]
pub(super) enum Rank {
    /// A holder's renewal, or a leave. A later join must find the ticket gone.
    First,
    /// A waiter's renewal or check.
    Upkeep,
    /// Joins and single operations, in the order of their calls.
    InOrder,
}

pub(super) struct Watcher {
    pub id: u64,
    pub margin: Duration,
    pub waker: Waker,
}

pub(super) struct Entry {
    pub key: KeyId,
    pub plan: Plan,
    pub stage: Stage,
    /// Whether a claim still refers to it.
    pub owned: bool,

    pub id: TicketId,
    /// The id that a detach in progress is moving the ticket from.
    pub former_id: Option<TicketId>,
    /// Known once the store has acknowledged the ticket.
    pub token: Option<Token>,
    /// The token of the ticket directly ahead.
    pub follows: Option<Token>,
    pub granted: bool,
    /// A grant that arrived ahead of the join's reply.
    pub early_grant: Option<Token>,
    /// Whether its guard was dropped, and the lock went straight to the next ticket.
    pub handed_over: bool,

    /// Whether it has an operation that is yet to take off.
    pub pending: bool,
    /// Whether a renewal is wanted or in flight.
    pub renewing: bool,
    /// How many joins went out that may have left a ticket in the store.
    pub joins_sent: u32,
    /// Since when it has been waiting for an answer.
    pub asked: Option<Time>,
    /// When the join or renewal that is now unanswered first went out.
    pub first_sent: Option<Time>,

    /// When the caller asked or, once held, when the guard was handed over.
    pub since: Time,
    pub valid_until: Time,
    pub renew_at: Time,
    /// The end of the present stage: the timeout, the expiry or the last retry.
    pub limit: Time,
    /// Its place among the timers.
    pub due: Time,

    pub loss: Option<Loss>,
    pub answer: Option<Box<Result<Outcome>>>,
    pub waker: Option<Waker>,
    pub watchers: Vec<Watcher>,
}

impl Entry {
    pub fn new(key: KeyId, id: TicketId, plan: Plan, stage: Stage, now: Time) -> Box<Self> {
        let since = match plan.origin {
            Origin::Named { since, .. } => since,
            _ => now,
        };
        let wait = match plan.timeout {
            Duration::ZERO | Duration::MAX if plan.once => {
                crate::engine::acquire::patience(plan.lease)
            }
            timeout => timeout,
        };
        Box::new(Self {
            key,
            plan,
            stage,
            owned: true,
            id,
            former_id: None,
            token: None,
            follows: None,
            granted: false,
            early_grant: None,
            handed_over: false,
            pending: false,
            renewing: false,
            joins_sent: 0,
            asked: None,
            first_sent: None,
            since,
            valid_until: Time::ZERO,
            renew_at: Time::NEVER,
            limit: since + wait,
            due: Time::NEVER,
            loss: None,
            answer: None,
            waker: None,
            watchers: Vec::new(),
        })
    }

    /// Records an acknowledged join or renewal. The store's deadline is at least a lease after the
    /// first sending. A tenth is kept back for clock drift, and for `lost()` to fire in.
    pub fn extend(&mut self) {
        let Some(sent) = self.first_sent.take() else { return };
        let lease = self.plan.lease;
        self.valid_until = self.valid_until.max(sent + (lease - lease / 10));
        self.renew_at = (sent + lease / 3).floor(lease / 16);
        self.renewing = false;
    }

    /// When a held guard stops being held, unless a renewal gets through.
    pub fn ends(&self) -> Time {
        self.valid_until.min(self.limit)
    }

    /// Whether it is granted with enough of its lease left to be worth handing to the caller.
    pub fn is_usable(&self, now: Time) -> bool {
        self.granted && self.has_useful_lease(now)
    }

    pub fn has_useful_lease(&self, now: Time) -> bool {
        self.valid_until >= now + self.plan.lease / 3
    }

    pub fn is_active(&self) -> bool {
        matches!(self.stage, Stage::Queued | Stage::Held)
    }

    /// Whether its operation can wait for a run of hand-overs to end.
    pub fn can_be_gathered(&self) -> bool {
        match self.stage {
            Stage::Queued => self.token.is_none() && !self.plan.once,
            _ => self.handed_over,
        }
    }

    pub fn rank(&self) -> Rank {
        match self.stage {
            Stage::Held | Stage::Leaving => Rank::First,
            Stage::Queued if self.token.is_some() => Rank::Upkeep,
            _ => Rank::InOrder,
        }
    }

    pub fn urgency(&self) -> Urgency {
        match self.stage {
            Stage::Held => Urgency::Holders,
            Stage::Queued if self.renewing => Urgency::Waiters,
            _ => Urgency::Requests,
        }
    }

    /// Adds what it has to send now to `ops`. Its answer is the outcome of the last one.
    pub fn send(&mut self, ops: &mut Vec<Op>, now: Time) {
        let (id, lease) = (self.id, self.plan.lease);
        match (&self.stage, self.token) {
            (Stage::Queued, None) => {
                self.first_sent.get_or_insert(now);
                self.joins_sent += 1;
                ops.push(self.entrance());
            }
            (Stage::Queued | Stage::Held, token) if self.renewing => {
                self.first_sent.get_or_insert(now);
                ops.push(Op::Renew { id, token, lease, keep: Duration::ZERO });
            }
            (Stage::Queued, Some(token)) if !self.granted => ops.push(Op::Check { id, token }),
            (Stage::Leaving, token) => {
                // Other attempts may join again under a shared id, and their ticket is not ours.
                let shared = matches!(self.plan.origin, Origin::Named { .. });
                let token = token.filter(|_| shared);
                // The former id goes first, so that a late transfer has nothing left to move.
                let ids = self.former_id.into_iter().chain([id]);
                let durable = shared || self.former_id.is_some();
                ops.extend(ids.map(|id| Op::Leave { id, token, durable }));
            }
            (Stage::Calling(op), _) => ops.push((**op).clone()),
            _ => self.asked = None,
        }
    }

    fn entrance(&self) -> Op {
        let Plan { mode, lease, once, .. } = self.plan;
        match self.plan.origin {
            Origin::Resumed { from, token } => Op::Transfer { from, to: self.id, token, lease },
            Origin::Fresh | Origin::Named { .. } => Op::Join(Join {
                id: self.id,
                weight: mode.weight(),
                capacity: mode.capacity(),
                lease,
                only_if_free: once,
                label: self.plan.label.clone(),
            }),
        }
    }

    pub fn wake_all(&mut self, wakers: &mut Vec<Waker>) {
        wakers.extend(self.watchers.drain(..).map(|watcher| watcher.waker));
        wakers.extend(self.waker.take());
    }
}
