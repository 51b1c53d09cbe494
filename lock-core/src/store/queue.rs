//! The queue logic, as a pure function of a queue, operations and the time.

use std::{collections::BTreeMap, ops::Bound, time::Duration};

use super::{
    ClientId, Join, Op, Outcome, QueueLimit, Snapshot, Ticket, TicketId, Waiting, Wakeup,
    WakeupKind, micros,
};
use crate::Token;

/// Bounds on the store's time, in microseconds. Tickets expire by the earliest and get their
/// deadlines from the latest, so that doubt about the time can only lengthen a lease.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// The store's clock has reached this.
    pub earliest: u64,
    /// The store's clock had not passed this when the operations were sent.
    pub latest: u64,
}

impl Now {
    /// A time that is known exactly.
    pub fn exactly(now: u64) -> Self {
        Self { earliest: now, latest: now }
    }

    fn plus(self, duration: Duration) -> u64 {
        self.latest.saturating_add(micros(duration))
    }
}

/// One key's tickets. An operation's cost does not depend on how many there are.
#[derive(Clone, Debug, Default)]
pub struct Queue {
    tickets: BTreeMap<Token, Box<Ticket>>,
    tokens: BTreeMap<TicketId, Token>,
    capacity: u32,
    last_token: u64,
    /// Grants go in token order, so the holders are the tickets up to this token.
    granted_to: u64,
    /// The holders' total weight.
    used: u64,
    /// No deadline is earlier. Renewals leave it behind, and the sweep that it then causes sets it
    /// most of a lease ahead again, so among like leases, sweeps cost less than the renewals between.
    sweep_at: u64,
    /// Until when a renamed ticket may end sooner than the waiters were told. Meanwhile, whoever
    /// becomes next in line is asked to look again.
    unannounced_until: u64,
    /// An upper bound on the size of the tickets when stored.
    bytes: usize,
    limit: QueueLimit,
}

/// One call of [`Queue::apply`].
struct Turn<'a> {
    queue: &'a mut Queue,
    client: ClientId,
    now: Now,
    wakeups: &'a mut Vec<(ClientId, Wakeup)>,
    /// Tickets above this joined in this turn, and are told of their grant in the reply.
    known_to: u64,
    /// Whether a ticket has left or was renamed.
    moved: bool,
}

impl Queue {
    /// An empty queue whose tokens will be above `last_token`, and no lower than the time.
    pub fn after(last_token: u64) -> Self {
        Self { last_token, ..Self::default() }
    }

    /// Applies one client's operations, and adds the wake-ups that they cause to `wakeups`.
    pub fn apply(
        &mut self,
        client: ClientId,
        ops: &[Op],
        now: Now,
        wakeups: &mut Vec<(ClientId, Wakeup)>,
    ) -> Vec<Outcome> {
        let known_to = self.last_token;
        let mut turn = Turn { queue: self, client, now, wakeups, known_to, moved: false };
        turn.sweep();
        let mut outcomes: Vec<_> = ops.iter().map(|op| turn.apply(op)).collect();
        turn.grant();
        if turn.moved
            && turn.queue.unannounced_until > now.earliest
            && let Some(next) = turn.queue.waiters().next()
        {
            turn.wakeups.push(wakeup(WakeupKind::Recheck, next));
        }
        outcomes.iter_mut().for_each(|outcome| self.place(outcome, now));
        outcomes
    }

    /// The tickets in order.
    pub fn tickets(&self) -> impl Iterator<Item = &Ticket> {
        self.tickets.values().map(|ticket| &**ticket)
    }

    /// Whether it has no tickets.
    pub fn is_empty(&self) -> bool {
        self.tickets.is_empty()
    }

    /// The highest token that it has issued.
    pub fn last_token(&self) -> u64 {
        self.last_token
    }

    /// The queue as `key`'s report at the store's time `now`.
    pub fn snapshot(&self, key: &str, now: u64) -> Snapshot {
        let tickets = self.tickets().cloned().collect();
        Snapshot {
            key: key.to_owned(),
            now,
            capacity: self.capacity,
            tickets,
            withheld_above: None,
        }
    }

    pub(super) fn capacity(&self) -> u32 {
        self.capacity
    }

    /// Rebuilds a stored queue. `apply` works out its holders.
    pub(super) fn restore(
        last_token: u64,
        capacity: u32,
        tickets: impl Iterator<Item = Ticket>,
    ) -> Self {
        let mut queue = Self { capacity, ..Self::after(last_token) };
        tickets.for_each(|ticket| queue.insert(ticket));
        queue
    }

    pub(super) fn set_limit(&mut self, limit: QueueLimit) {
        self.limit = limit;
    }

    /// What a restored queue tells `client`. It takes no time, as an expired ticket makes room only
    /// once its removal is stored.
    pub(super) fn into_wakeups(mut self, client: ClientId) -> Vec<Wakeup> {
        let revoked = self.tickets().filter(|ticket| ticket.revoked);
        let mut wakeups = revoked.map(|ticket| wakeup(WakeupKind::Revoked, ticket)).collect();
        self.apply(client, &[], Now::exactly(0), &mut wakeups);
        wakeups.extend(self.waiters().next().map(|next| wakeup(WakeupKind::Recheck, next)));
        wakeups.into_iter().filter(|&(to, _)| to == client).map(|(_, wakeup)| wakeup).collect()
    }

    fn waiters(&self) -> impl Iterator<Item = &Ticket> {
        let behind = (Bound::Excluded(Token::new(self.granted_to)), Bound::Unbounded);
        self.tickets.range(behind).map(|(_, ticket)| &**ticket)
    }

    fn fits(&self, weight: u32) -> bool {
        self.used + u64::from(weight) <= self.capacity.into()
    }

    fn find(&mut self, id: TicketId, token: Option<Token>) -> Option<&mut Ticket> {
        let found = self.tokens.get(&id).filter(|&found| token.is_none_or(|t| t == *found))?;
        self.tickets.get_mut(found).map(|ticket| &mut **ticket)
    }

    fn insert(&mut self, ticket: Ticket) {
        let earliest = if self.is_empty() { u64::MAX } else { self.sweep_at };
        self.sweep_at = earliest.min(ticket.deadline);
        self.bytes += stored_size(&ticket.label);
        self.tokens.insert(ticket.id, ticket.token);
        self.tickets.insert(ticket.token, Box::new(ticket));
    }

    /// Removes a ticket whatever its minimum hold. The next [`apply`](Self::apply) grants its place.
    pub fn remove(&mut self, token: Token) {
        let Some(ticket) = self.tickets.remove(&token) else { return };
        self.tokens.remove(&ticket.id);
        self.bytes -= stored_size(&ticket.label);
        if token.get() <= self.granted_to {
            self.used -= u64::from(ticket.weight);
        }
    }

    /// Turns a provisional "waiting" into where the ticket stands now that the turn is over.
    fn place(&self, outcome: &mut Outcome, now: Now) {
        let Outcome::Waiting(waiting) = outcome else { return };
        if waiting.token.get() <= self.granted_to {
            *outcome = Outcome::Granted(waiting.token);
            return;
        }
        let ahead = self.waiters().take_while(|ticket| ticket.token < waiting.token);
        waiting.place = ahead.take(Waiting::FAR as usize).count() as u32;
        waiting.recheck = Duration::from_micros(self.sweep_at.saturating_sub(now.earliest));
    }
}

impl Turn<'_> {
    fn sweep(&mut self) {
        let (queue, now) = (&mut *self.queue, self.now.earliest);
        if queue.sweep_at > now || queue.is_empty() {
            return;
        }
        let expired = queue.tickets().filter(|ticket| ticket.deadline <= now);
        for token in expired.map(|ticket| ticket.token).collect::<Vec<_>>() {
            queue.remove(token);
            self.moved = true;
        }
        queue.sweep_at = queue.tickets().map(|ticket| ticket.deadline).min().unwrap_or_default();
    }

    fn grant(&mut self) {
        loop {
            let next = self.queue.waiters().next();
            let Some(next) = next.filter(|next| self.queue.fits(next.weight)) else { return };
            let (token, weight) = (next.token.get(), u64::from(next.weight));
            if token <= self.known_to {
                self.wakeups.push(wakeup(WakeupKind::Granted, next));
            }
            self.queue.granted_to = token;
            self.queue.used += weight;
        }
    }

    fn apply(&mut self, op: &Op) -> Outcome {
        match *op {
            Op::Join(ref join) => self.join(join),
            Op::Renew { id, token, lease, min_hold } => self.renew(id, token, lease, min_hold),
            Op::Check { id, token } => match self.queue.find(id, Some(token)) {
                Some(ticket) if ticket.revoked => Outcome::Revoked,
                Some(_) => queued(token, None),
                None => Outcome::Gone,
            },
            Op::Leave { id, token, .. } => self.leave(id, token),
            Op::Revoke { token } => {
                let Some(ticket) = self.queue.tickets.get_mut(&token) else { return Outcome::Gone };
                ticket.revoked = true;
                self.wakeups.push(wakeup(WakeupKind::Revoked, ticket));
                Outcome::Done
            }
            Op::Transfer { from, to, token, lease } => self.transfer(from, to, token, lease),
        }
    }

    fn join(&mut self, join: &Join) -> Outcome {
        if !self.queue.is_empty() && self.queue.capacity != join.capacity {
            return Outcome::OtherCapacity(self.queue.capacity);
        }
        if let Some(ticket) = self.queue.find(join.id, None) {
            if !ticket.revoked {
                ticket.client = self.client;
            }
            return self.renew(join.id, None, join.lease, Duration::ZERO);
        }
        self.queue.capacity = join.capacity;
        if join.only_if_free {
            self.grant();
            if self.queue.waiters().next().is_some() || !self.queue.fits(join.weight) {
                return Outcome::Busy;
            }
        }
        let queue = &mut *self.queue;
        let is_full = match queue.limit {
            QueueLimit::Tickets(most) => queue.tickets.len() >= most,
            QueueLimit::Bytes(most) => queue.bytes + stored_size(&join.label) > most,
        };
        if is_full {
            return Outcome::Full;
        }
        let previous = Token::new(queue.last_token);
        queue.last_token = (queue.last_token + 1).max(self.now.earliest);
        let token = Token::new(queue.last_token);
        queue.insert(Ticket {
            id: join.id,
            token,
            client: self.client,
            weight: join.weight,
            joined: self.now.earliest,
            deadline: self.now.plus(join.lease),
            min_hold_until: 0,
            revoked: false,
            label: join.label.clone(),
        });
        queued(token, Some(previous))
    }

    fn renew(
        &mut self,
        id: TicketId,
        token: Option<Token>,
        lease: Duration,
        min_hold: Duration,
    ) -> Outcome {
        let Some(ticket) = self.queue.find(id, token) else { return Outcome::Gone };
        if ticket.revoked {
            return Outcome::Revoked;
        }
        if ticket.min_hold_until == 0 && !min_hold.is_zero() {
            ticket.min_hold_until = self.now.plus(min_hold);
        }
        ticket.deadline = ticket.deadline.max(self.now.plus(lease));
        queued(ticket.token, None)
    }

    fn leave(&mut self, id: TicketId, token: Option<Token>) -> Outcome {
        let Some(&mut Ticket { token, min_hold_until, .. }) = self.queue.find(id, token) else {
            return Outcome::Gone;
        };
        if min_hold_until > self.now.earliest {
            self.rename(token, TicketId::ownerless(token), min_hold_until);
        } else {
            self.queue.remove(token);
            self.moved = true;
        }
        Outcome::Done
    }

    fn transfer(&mut self, from: TicketId, to: TicketId, token: Token, lease: Duration) -> Outcome {
        if self.queue.tokens.contains_key(&to) {
            return self.renew(to, Some(token), lease, Duration::ZERO);
        }
        let Some(ticket) = self.queue.find(from, Some(token)) else { return Outcome::Gone };
        if ticket.revoked {
            return Outcome::Revoked;
        }
        let deadline = ticket.min_hold_until.max(self.now.plus(lease));
        self.rename(token, to, deadline);
        queued(token, None)
    }

    fn rename(&mut self, token: Token, id: TicketId, deadline: u64) {
        let queue = &mut *self.queue;
        let Some(ticket) = queue.tickets.get_mut(&token) else { return };
        queue.tokens.remove(&ticket.id);
        queue.tokens.insert(id, token);
        (ticket.id, ticket.client, ticket.deadline) = (id, self.client, deadline);
        self.moved = true;
        queue.unannounced_until = queue.unannounced_until.max(deadline);
        queue.sweep_at = queue.sweep_at.min(deadline);
    }
}

fn queued(token: Token, follows: Option<Token>) -> Outcome {
    Outcome::Waiting(Waiting { follows, ..Waiting::new(token, Duration::ZERO) })
}

fn wakeup(kind: WakeupKind, ticket: &Ticket) -> (ClientId, Wakeup) {
    (ticket.client, Wakeup { kind, id: ticket.id, token: ticket.token })
}

/// At most what a ticket takes in a record, whichever of its numbers change later.
fn stored_size(label: &str) -> usize {
    label.len() + 80
}
