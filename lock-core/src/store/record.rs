//! A queue's stored form on a compare-and-set store: a version byte, then postcard.

use super::{Queue, Ticket};
use crate::StoreError;

const FORMAT: u8 = 1;

/// The most that one key's tickets may take.
pub(super) const BYTE_LIMIT: usize = 256 * 1024;

/// Encodes a queue whose record must stay until the store's time `keep_until`.
pub(super) fn encode(queue: &Queue, keep_until: u64) -> Result<Vec<u8>, StoreError> {
    let tickets: Vec<&Ticket> = queue.tickets().collect();
    let fields = (keep_until, queue.last_token(), queue.capacity(), tickets);
    postcard::to_extend(&fields, vec![FORMAT]).map_err(StoreError::permanent)
}

/// Gives the queue, and the time until which its record must stay. No record is an empty queue.
pub(super) fn decode(state: Option<&[u8]>) -> Result<(Queue, u64), StoreError> {
    let damaged = |problem| StoreError::permanent(format!("a stored queue is damaged: {problem}"));
    let (keep_until, last_token, capacity, tickets) = match state {
        None => Default::default(),
        Some([FORMAT, fields @ ..]) => postcard::from_bytes(fields).map_err(damaged)?,
        Some([other, ..]) => return Err(StoreError::unknown_format(other, FORMAT)),
        Some([]) => return Err(damaged(postcard::Error::DeserializeUnexpectedEnd)),
    };
    Ok((Queue::restore(last_token, capacity, tickets, BYTE_LIMIT), keep_until))
}
