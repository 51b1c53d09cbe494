//! One client's state machine. It does no I/O and reads no clock: each step is told the time, and
//! leaves [`Effects`] for the caller to carry out.

mod caller;
mod entry;
mod flight;
mod key;
mod news;
mod timers;

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    task::Waker,
    time::Duration,
};

use entry::{Entry, Stage};
pub(super) use entry::{Origin, Plan};
pub(super) use flight::Role;
use flight::{Flight, Urgency};
use foldhash::HashMap;
use key::Key;
use timers::Timer;

use super::time::Time;
use crate::{
    StoreError,
    store::{ClientId, Profile, TicketId},
    telemetry::Event,
};

/// Names an entry. Slots are never used twice.
pub(super) type Slot = u64;
/// Names a key for as long as it has entries.
type KeyId = u64;

/// What a step wants done once the mutex is released.
#[derive(Default)]
pub(super) struct Effects {
    pub wakers: Vec<Waker>,
    pub events: Vec<Event>,
    /// For each [`Role`], whether it has something to send.
    pub senders: [bool; 2],
    /// Whether the next tick has moved closer.
    pub timer: bool,
    /// Whether one of the conditions that tasks wait for may have come true.
    pub milestone: bool,
}

pub(super) struct State {
    client: ClientId,
    profile: Arc<Profile>,
    now: Time,
    /// The source of slots, and of ids for keys, flights and watchers.
    counter: u64,
    /// The random half of this client's ticket ids. The other half is the slot.
    nonce: u64,

    entries: HashMap<Slot, Box<Entry>>,
    keys: HashMap<KeyId, Box<Key>>,
    key_ids: HashMap<Arc<str>, KeyId>,
    /// The entries whose ticket id does not show their slot.
    named: BTreeSet<(TicketId, Slot)>,
    leaves: usize,

    /// For each [`Urgency`], the keys that have something to send.
    ready: [VecDeque<KeyId>; 3],
    flights: HashMap<u64, Flight>,
    flights_by_role: [usize; 2],
    /// Since when requests have been ready without the work sender coming for them.
    unattended_since: Option<Time>,
    /// Whether the keeper sends requests too, because the work sender is blocked or gone.
    keeper_helps: bool,
    last_failure: Option<StoreError>,
    last_round_trip: Duration,

    timers: BTreeSet<(Time, Timer)>,
    next_tick: Time,
    /// When this process last came back from a pause, which is no fault of the store's.
    awake_since: Time,

    /// Whether wake-ups are arriving.
    pushed: bool,
    has_waited: bool,
    /// Whether the work sender's runtime was found blocked or gone.
    has_stalled: bool,
    /// When to see next whether that runtime still runs.
    probe_at: Time,
    untidy: bool,
    closed: bool,
    effects: Effects,
}

impl State {
    pub fn new(client: ClientId, nonce: u64, profile: Arc<Profile>) -> Self {
        Self {
            client,
            pushed: profile.immediate,
            profile,
            now: Time::ZERO,
            counter: 0,
            nonce,
            entries: HashMap::default(),
            keys: HashMap::default(),
            key_ids: HashMap::default(),
            named: BTreeSet::new(),
            leaves: 0,
            ready: Default::default(),
            flights: HashMap::default(),
            flights_by_role: [0; 2],
            unattended_since: None,
            keeper_helps: false,
            last_failure: None,
            last_round_trip: Duration::ZERO,
            timers: BTreeSet::new(),
            next_tick: Time::NEVER,
            awake_since: Time::ZERO,
            has_waited: false,
            has_stalled: false,
            probe_at: Time::ZERO,
            untidy: false,
            closed: false,
            effects: Effects::default(),
        }
    }

    /// Moves the time on, and never back.
    pub fn advance(&mut self, now: Time) -> Time {
        self.now = self.now.max(now);
        self.now
    }

    pub fn take_effects(&mut self) -> Effects {
        std::mem::take(&mut self.effects)
    }

    pub fn is_closed(&self) -> bool {
        self.closed
    }

    pub fn is_finished(&self) -> bool {
        self.closed && self.entries.is_empty()
    }

    pub fn has_waited(&self) -> bool {
        self.has_waited
    }

    pub fn has_stalled(&self) -> bool {
        self.has_stalled
    }

    pub fn has_leaves(&self) -> bool {
        self.leaves > 0
    }

    pub fn has_leaves_on(&self, key: &str) -> bool {
        self.key_ids.get(key).is_some_and(|key| self.keys[key].leaves > 0)
    }

    pub fn is_untidy(&self) -> bool {
        self.untidy
    }

    pub fn mark_tidy(&mut self) {
        self.untidy = false;
    }

    pub fn last_failure(&self) -> Option<StoreError> {
        self.last_failure.clone()
    }

    fn fresh(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    /// An id that no ticket has had, from which a wake-up finds `slot`.
    fn fresh_id(&mut self, slot: Slot) -> TicketId {
        TicketId(self.nonce.wrapping_add(self.fresh()), slot)
    }

    /// An entry and its key. A claim keeps its entry, and an entry keeps its key.
    fn parts(&mut self, slot: Slot) -> (&mut Entry, &mut Key) {
        let entry = self.entries.get_mut(&slot).expect("a claimed or scheduled entry exists");
        let key = self.keys.get_mut(&entry.key).expect("an entry's key exists");
        (entry, key)
    }

    fn entry(&mut self, slot: Slot) -> &mut Entry {
        self.entries.get_mut(&slot).expect("a claimed or scheduled entry exists")
    }

    fn key(&mut self, key: KeyId) -> &mut Key {
        self.keys.get_mut(&key).expect("a key with entries or in flight exists")
    }

    fn insert(&mut self, name: &Arc<str>, plan: Plan, stage: Stage, now: Time) -> Slot {
        let slot = self.fresh();
        let key_id = *self.key_ids.entry(name.clone()).or_insert(slot);
        let key = self.keys.entry(key_id).or_insert_with(|| Key::new(name.clone()));
        key.entries += 1;
        key.shortest_lease = key.shortest_lease.min(plan.lease);
        let id = match plan.origin {
            Origin::Named { id, .. } => {
                self.named.insert((id, slot));
                id
            }
            _ => self.fresh_id(slot),
        };
        self.entries.insert(slot, Entry::new(key_id, id, plan, stage, now));
        slot
    }

    fn remove(&mut self, slot: Slot) {
        let Some(mut entry) = self.entries.remove(&slot) else { return };
        entry.wake_all(&mut self.effects.wakers);
        self.timers.remove(&(entry.due, Timer::Entry(slot)));
        self.named.remove(&(entry.id, slot));
        let key = self.key(entry.key);
        key.entries -= 1;
        if entry.plan.lease <= key.shortest_lease {
            key.shortest_lease = Duration::MAX;
        }
        self.drop_key_if_unused(entry.key);
        self.effects.milestone |= self.is_finished();
    }

    fn drop_key_if_unused(&mut self, id: KeyId) {
        let key = self.key(id);
        if key.entries > 0 || key.flying {
            return;
        }
        let Some(key) = self.keys.remove(&id) else { return };
        self.key_ids.remove(&key.name);
        self.timers.remove(&(key.due, Timer::Key(id)));
        if self.keys.capacity() > 1024 && self.keys.len() < self.keys.capacity() / 8 {
            self.keys.shrink_to_fit();
            self.key_ids.shrink_to_fit();
            self.ready.iter_mut().for_each(VecDeque::shrink_to_fit);
        }
        if self.entries.capacity() > 1024 && self.entries.len() < self.entries.capacity() / 8 {
            self.entries.shrink_to_fit();
        }
    }

    /// Notes that an entry has something to send. What that is follows from its stage at take-off.
    fn enqueue(&mut self, slot: Slot, now: Time) {
        let (entry, key) = self.parts(slot);
        entry.pending = true;
        entry.asked.get_or_insert(now);
        key.pending[entry.rank() as usize].push_back(slot);
        if key.failure.is_none() && !entry.can_be_gathered() {
            key.paused = None;
        }
        let (key, urgency) = (entry.key, entry.urgency());
        self.offer(key, urgency, now);
    }
}
