//! The tasks that wait on each ticket or one-off call.
//!
//! No waker is woken or dropped in here, as either can drop a guard, which takes the mutex.

use std::{collections::BTreeMap, task::Waker};

use foldhash::HashMap;

use crate::engine::context::Address;

#[derive(Default)]
pub(in crate::engine) struct Wakers {
    owners: HashMap<Address, Waker>,
    /// The futures from `lost` and `expiring`, of which a guard can have any number.
    watchers: BTreeMap<(Address, u64), Waker>,
    last_watcher: u64,
    /// Most steps wake one task, which then needs no allocation.
    woken: (Option<Waker>, Vec<Waker>),
}

impl Wakers {
    pub fn set_owner(&mut self, address: Address, waker: &Waker) {
        if !self.owners.get(&address).is_some_and(|known| known.will_wake(waker)) {
            let replaced = self.owners.insert(address, waker.clone());
            self.add_woken(replaced);
        }
    }

    /// Registers a watcher, under the id that it has or a new one.
    pub fn set_watcher(&mut self, address: Address, id: &mut Option<u64>, waker: &Waker) {
        self.last_watcher += 1;
        let place = (address, *id.get_or_insert(self.last_watcher));
        if !self.watchers.get(&place).is_some_and(|known| known.will_wake(waker)) {
            let replaced = self.watchers.insert(place, waker.clone());
            self.add_woken(replaced);
        }
    }

    /// The caller drops the waker once it has released the mutex.
    pub fn remove_watcher(&mut self, address: Address, id: u64) -> Option<Waker> {
        self.watchers.remove(&(address, id))
    }

    pub fn wake(&mut self, address: Address) {
        if !self.owners.is_empty() {
            let owner = self.owners.remove(&address);
            self.add_woken(owner);
            // A burst of waiters must not keep its memory.
            if self.owners.is_empty() {
                self.owners.shrink_to(1024);
            }
        }
        if !self.watchers.is_empty() {
            let watchers =
                self.watchers.extract_if((address, 0)..=(address, u64::MAX), |_, _| true);
            self.woken.1.extend(watchers.map(|(_, waker)| waker));
        }
    }

    /// In the order in which they were woken, so that a holder learns of its end before the next.
    pub fn take_woken(&mut self) -> impl Iterator<Item = Waker> + use<> {
        let (first, rest) = std::mem::take(&mut self.woken);
        first.into_iter().chain(rest)
    }

    fn add_woken(&mut self, waker: Option<Waker>) {
        match &mut self.woken {
            (first @ None, rest) if rest.is_empty() => *first = waker,
            (_, rest) => rest.extend(waker),
        }
    }
}
