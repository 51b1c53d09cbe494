//! A queue's stored form on a compare-and-set store: a version byte, then postcard.

use std::{collections::BTreeMap, time::Duration};

use crate::{
    StoreError, Token,
    store::{Queue, Ticket, micros},
};

const FORMAT: u8 = 1;

/// The most that one key's tickets may take.
pub(super) const BYTE_LIMIT: usize = 256 * 1024;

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
    let millis = |token| leases.get(token).map_or(0, |lease| micros(*lease) / 1000);
    let tickets: Vec<_> = queue.tickets().map(|ticket| (ticket, millis(&ticket.token))).collect();
    let fields = (keep_until, queue.last_token(), queue.capacity(), tickets);
    postcard::to_extend(&fields, vec![FORMAT]).map_err(StoreError::permanent)
}

/// No record is an empty queue.
pub(super) fn decode(state: Option<&[u8]>) -> Result<Contents, StoreError> {
    let damaged = |problem| StoreError::permanent(format!("a stored queue is damaged: {problem}"));
    let (keep_until, last_token, capacity, tickets): (_, _, _, Vec<(Ticket, u64)>) = match state {
        None => Default::default(),
        Some([FORMAT, fields @ ..]) => postcard::from_bytes(fields).map_err(damaged)?,
        Some([other, ..]) => return Err(StoreError::unknown_format(other, FORMAT)),
        Some([]) => return Err(damaged(postcard::Error::DeserializeUnexpectedEnd)),
    };
    let leases =
        tickets.iter().map(|(t, millis)| (t.token, Duration::from_millis(*millis))).collect();
    let tickets = tickets.into_iter().map(|(ticket, _)| ticket).collect();
    let queue = Queue::restore(last_token, capacity, tickets, BYTE_LIMIT);
    Ok(Contents { queue, keep_until, leases })
}

#[cfg(test)]
#[path = "record_test.rs"]
mod formats;
