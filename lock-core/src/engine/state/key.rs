//! What a client tracks for each key that it has entries on.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use super::{Slot, Time, Urgency};
use crate::{
    StoreError, Token,
    store::{Waiting, micros},
};

pub(super) struct Key {
    pub name: Arc<str>,
    pub entries: usize,
    pub leaves: usize,
    /// The shortest of its entries' leases. When that entry goes, the others say theirs as they send.
    pub shortest_lease: Duration,

    /// For each rank, the entries that may have something to send.
    pub pending: [VecDeque<Slot>; 3],
    /// For each urgency, whether the key is in that ready list.
    pub offered: [bool; 3],
    pub flying: bool,
    /// Why its batches have been failing, and how many in a row.
    pub failure: Option<(StoreError, u32)>,
    /// After a failure, or while it gathers: when to send again, and in which ready list.
    pub paused: Option<(Time, Urgency)>,

    /// The tickets that the store has acknowledged and not granted, in the store's order.
    pub waiting: BTreeSet<(Token, Slot)>,
    /// When to ask the store about the first of them.
    pub check_at: Time,
    /// The first waiter's token and place when last seen, and since when they have been so.
    pub progress: (Token, u32, Time),
    pub withheld: Option<Arc<str>>,

    /// Its place among the timers.
    pub due: Time,
}

impl Key {
    pub fn new(name: Arc<str>) -> Box<Self> {
        Box::new(Self {
            name,
            entries: 0,
            leaves: 0,
            shortest_lease: Duration::MAX,
            pending: Default::default(),
            offered: [false; 3],
            flying: false,
            failure: None,
            paused: None,
            waiting: BTreeSet::new(),
            check_at: Time::NEVER,
            progress: (Token::new(0), 0, Time::ZERO),
            withheld: None,
            due: Time::NEVER,
        })
    }

    fn failures(&self) -> u32 {
        self.failure.as_ref().map_or(0, |&(_, count)| count)
    }

    /// How long a batch may go unanswered. A renewal goes out after a third of the lease, so a
    /// quarter leaves time for a second try. A store that has been slow, or that needs a new
    /// connection after repeated silence, gets longer.
    pub fn patience(&self, last_round_trip: Duration) -> Duration {
        let lease = self.shortest_lease.clamp(Duration::from_millis(200), Duration::from_secs(16));
        let first = (last_round_trip * 2).clamp(lease / 4, lease / 2);
        let doubled = first * (1 << self.failures().saturating_sub(1).min(6));
        doubled.min((lease / 2).max(Duration::from_secs(2)))
    }

    /// Records a failure, and gives the pause before the next try.
    pub fn fail(&mut self, error: StoreError) -> Duration {
        let earlier = self.failures();
        self.failure = Some((error, earlier.saturating_add(1)));
        let longest = (self.shortest_lease / 20).min(Duration::from_millis(500));
        Duration::from_millis(1 << earlier.min(10)).min(longest)
    }

    /// The pause before the next poll: short near the head, and growing while nothing moves.
    pub fn poll_pause(&mut self, waiting: &Waiting, now: Time) -> Duration {
        if (self.progress.0, self.progress.1) != (waiting.token, waiting.place) {
            self.progress = (waiting.token, waiting.place, now);
        }
        let still = micros(now - self.progress.2);
        let pause = match waiting.place {
            // The next in line does not pause at first, as most holds are short.
            0 if still < 4_000 => 0,
            // Far back it doubles with each poll, so that a crowd's reads leave room for its writes.
            place => u64::from(place) * 1_000 + still * u64::from(place + 1) / 16,
        };
        Duration::from_micros(pause.min(500_000)).min(self.shortest_lease / 8)
    }
}
