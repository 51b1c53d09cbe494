//! The store: a queue of tickets for each key, in which the first one holds.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use lock_core::{KeyStatus, Mode, TicketStatus, Token};

#[derive(Default)]
pub struct Table {
    queues: BTreeMap<String, Vec<Ticket>>,
    last_token: u64,
}

struct Ticket {
    status: TicketStatus,
    deadline: Instant,
}

#[derive(Clone, Copy)]
pub enum Place {
    First,
    Behind,
    Revoked,
    Gone,
}

impl Table {
    pub fn remove_expired(&mut self) {
        let now = Instant::now();
        self.queues.retain(|_, queue| {
            queue.retain(|ticket| ticket.deadline > now);
            !queue.is_empty()
        });
    }

    pub fn join(&mut self, key: &str, metadata: &str, lease: Duration) -> Token {
        self.last_token += 1;
        let mut status = TicketStatus::new(Token::new(self.last_token), Mode::Exclusive);
        (status.host, status.pid) = ("localhost".to_owned(), std::process::id());
        status.metadata = metadata.to_owned();
        let ticket = Ticket { status, deadline: Instant::now() + lease };
        self.queues.entry(key.to_owned()).or_default().push(ticket);
        Token::new(self.last_token)
    }

    pub fn renew(&mut self, key: &str, token: Token, lease: Duration) -> Place {
        let Some((place, ticket)) = self.find(key, token) else { return Place::Gone };
        if ticket.status.revoked {
            return Place::Revoked;
        }
        ticket.deadline = Instant::now() + lease;
        if place == 0 { Place::First } else { Place::Behind }
    }

    pub fn revoke(&mut self, key: &str, token: Token) -> bool {
        self.find(key, token).map(|(_, ticket)| ticket.status.revoked = true).is_some()
    }

    pub fn remove(&mut self, key: &str, is_it: impl Fn(Token) -> bool) {
        if let Some(queue) = self.queues.get_mut(key) {
            queue.retain(|ticket| !is_it(ticket.status.token));
        }
        self.remove_expired();
    }

    pub fn is_busy(&self, key: &str) -> bool {
        self.queues.contains_key(key)
    }

    pub fn keys(&self, prefix: &str) -> Vec<String> {
        self.queues.keys().filter(|key| key.starts_with(prefix)).cloned().collect()
    }

    pub fn status(&self, key: &str) -> KeyStatus {
        let mut tickets = self.queues.get(key).into_iter().flatten().map(|ticket| {
            let mut status = ticket.status.clone();
            status.lease_left = ticket.deadline.saturating_duration_since(Instant::now());
            status
        });
        KeyStatus::new(key.to_owned(), tickets.next().into_iter().collect(), tickets.collect())
    }

    fn find(&mut self, key: &str, token: Token) -> Option<(usize, &mut Ticket)> {
        let mut tickets = self.queues.get_mut(key)?.iter_mut().enumerate();
        tickets.find(|(_, ticket)| ticket.status.token == token)
    }
}
