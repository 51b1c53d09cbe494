//! The state machine behind its mutex, and the carrying out of its effects.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Waker,
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    Host,
    state::{Effects, Role, State},
    time::Time,
};
use crate::{
    StoreError,
    store::{Batch, ClientId, Profile, Reply, Store},
    telemetry::Event,
};

pub(super) struct Shared {
    state: Mutex<State>,
    pub host: Arc<dyn Host>,
    pub store: Arc<dyn Store>,
    pub profile: Arc<Profile>,
    pub client: ClientId,
    /// Wakes each role's sender.
    pub senders: [Notify; 2],
    /// Wakes the timer, and the standby timer.
    pub timers: [Notify; 2],
    /// Wakes whoever is in [`Self::until`].
    milestones: Notify,
    cut_off: AtomicBool,
}

impl Shared {
    pub fn new(store: Arc<dyn Store>, host: Arc<dyn Host>) -> Self {
        let profile = Arc::new(store.profile());
        let client = ClientId(host.random() >> 1);
        Self {
            state: Mutex::new(State::new(client, host.random(), profile.clone())),
            host,
            store,
            profile,
            client,
            senders: Default::default(),
            timers: Default::default(),
            milestones: Notify::new(),
            cut_off: AtomicBool::new(false),
        }
    }

    /// Runs one step of the state machine, and then whatever that step asked for.
    pub fn update<T>(&self, step: impl FnOnce(&mut State, Time) -> T) -> T {
        let (output, mut ready) = self.step(|| Time::ZERO + self.host.now(), step);
        while let Some((flight, batch)) = ready {
            let replies = self.apply(&*self.store, &batch).now_or_never();
            let replies = replies.unwrap_or_else(|| {
                Err(StoreError::permanent("a store whose profile says immediate had to wait"))
            });
            // No time to speak of has passed, and reading the clock is much of this path's cost.
            ready = self.step(|| Time::ZERO, |state, now| state.land(flight, replies, now)).1;
        }
        output
    }

    /// [`Self::update`], for a destructor.
    pub fn update_on_drop(&self, step: impl FnOnce(&mut State, Time)) {
        super::host::in_destructor(|| self.update(step));
    }

    /// Also gives the next batch, if the store is one that callers run in place.
    fn step<T>(
        &self,
        clock: impl FnOnce() -> Time,
        step: impl FnOnce(&mut State, Time) -> T,
    ) -> (T, Option<(u64, Batch)>) {
        let mut state = self.state.lock();
        // Read under the mutex, so that no step acts on a time before one that a guard has seen.
        let now = state.advance(clock());
        let output = step(&mut state, now);
        let ready = if self.profile.immediate { state.take_off(Role::Work, now) } else { None };
        let Effects { wakers, events, senders, timer, milestone } = state.take_effects();
        drop(state);

        events.into_iter().for_each(Event::publish);
        wakers.into_iter().for_each(Waker::wake);
        for (sender, wanted) in self.senders.iter().zip(senders) {
            if wanted && !self.profile.immediate {
                sender.notify_one();
            }
        }
        if timer {
            self.timers.iter().for_each(Notify::notify_one);
        }
        if milestone {
            self.milestones.notify_waiters();
        }
        (output, ready)
    }

    /// Waits for a condition that the state machine reports as a milestone.
    pub async fn until(&self, reached: impl Fn(&State) -> bool) {
        loop {
            let changed = self.milestones.notified();
            if reached(&self.state.lock()) {
                return;
            }
            changed.await;
        }
    }

    pub async fn apply(&self, store: &dyn Store, batch: &Batch) -> Result<Vec<Reply>, StoreError> {
        self.check_reachable()?;
        store.apply(batch).await
    }

    pub fn check_reachable(&self) -> Result<(), StoreError> {
        match self.cut_off.load(Relaxed) {
            true => Err(StoreError::transient("the store is unreachable (simulated outage)")),
            false => Ok(()),
        }
    }

    pub fn set_cut_off(&self, cut_off: bool) {
        self.cut_off.store(cut_off, Relaxed);
        // Wake-ups are dropped during an outage.
        self.update(|state, now| state.recheck_all(now));
    }
}
