//! A queue's stored form on a compare-and-set store: a version byte, then postcard.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    StoreError, Token,
    store::{ClientId, Queue, Ticket, TicketId, micros},
};

const FORMAT: u8 = 1;

/// The most that a record takes beside its tickets: the version byte and four numbers.
pub(super) const HEADER_BYTES: usize = 32;

/// Format 1. The order and types of the fields are the format.
#[derive(Default, Serialize, Deserialize)]
struct Stored {
    keep_until: u64,
    last_token: u64,
    capacity: u32,
    tickets: Vec<StoredTicket>,
}

#[derive(Serialize, Deserialize)]
struct StoredTicket {
    id: (u64, u64),
    token: u64,
    client: u64,
    weight: u32,
    joined: u64,
    deadline: u64,
    min_hold_until: u64,
    revoked: bool,
    label: Arc<str>,
    lease_millis: u64,
}

/// What a record holds.
pub(super) struct Contents {
    pub queue: Queue,
    /// The store's time until which the record must stay.
    pub keep_until: u64,
    /// Each ticket's last lease, from which others can tell when its renewal is overdue.
    pub leases: BTreeMap<Token, Duration>,
}

pub(super) fn encode(contents: &Contents) -> Result<Vec<u8>, StoreError> {
    let Contents { queue, keep_until, leases } = contents;
    let stored = |ticket: &Ticket| StoredTicket {
        id: (ticket.id.0, ticket.id.1),
        token: ticket.token.get(),
        client: ticket.client.0,
        weight: ticket.weight,
        joined: ticket.joined,
        deadline: ticket.deadline,
        min_hold_until: ticket.min_hold_until,
        revoked: ticket.revoked,
        label: ticket.label.clone(),
        lease_millis: leases.get(&ticket.token).map_or(0, |lease| micros(*lease) / 1000),
    };
    let stored = Stored {
        keep_until: *keep_until,
        last_token: queue.last_token(),
        capacity: queue.capacity(),
        tickets: queue.tickets().map(stored).collect(),
    };
    postcard::to_extend(&stored, vec![FORMAT]).map_err(StoreError::permanent)
}

/// No record is an empty queue.
pub(super) fn decode(state: Option<&[u8]>) -> Result<Contents, StoreError> {
    let damaged = |problem| StoreError::permanent(format!("a stored queue is damaged: {problem}"));
    let Stored { keep_until, last_token, capacity, tickets } = match state {
        None => Stored::default(),
        Some([FORMAT, fields @ ..]) => postcard::from_bytes(fields).map_err(damaged)?,
        Some([other, ..]) => return Err(StoreError::unknown_format(other, FORMAT)),
        Some([]) => return Err(damaged(postcard::Error::DeserializeUnexpectedEnd)),
    };
    let lease = |t: &StoredTicket| (Token::new(t.token), Duration::from_millis(t.lease_millis));
    let leases = tickets.iter().map(lease).collect();
    let tickets = tickets.into_iter().map(|stored| Ticket {
        id: TicketId(stored.id.0, stored.id.1),
        token: Token::new(stored.token),
        client: ClientId(stored.client),
        weight: stored.weight,
        joined: stored.joined,
        deadline: stored.deadline,
        min_hold_until: stored.min_hold_until,
        revoked: stored.revoked,
        label: stored.label,
    });
    Ok(Contents { queue: Queue::restore(last_token, capacity, tickets), keep_until, leases })
}

#[cfg(test)]
#[path = "record_test.rs"]
mod formats;
