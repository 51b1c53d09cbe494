//! Several keys at once.

use std::{ops::Deref, time::Duration};

use futures_util::future::{join_all, select_all};
use tokio::time::Instant;

use crate::{BoxFuture, DistributedLock, Error, Guard, Request, Result};

/// The guards from [`lock_all`](crate::LockExt::lock_all), as a slice in key order.
#[derive(Debug)]
#[must_use = "dropping the guards releases the locks"]
pub struct GuardSet(Vec<Guard>);

impl GuardSet {
    /// The guard for `key`.
    pub fn guard(&self, key: &str) -> Option<&Guard> {
        self.0.binary_search_by(|guard| guard.key().cmp(key)).ok().map(|index| &self.0[index])
    }

    /// Whether every key is still held.
    pub fn is_held(&self) -> bool {
        self.0.iter().all(Guard::is_held)
    }

    /// Completes once any of the keys is not held. It does not borrow the guards.
    pub fn lost(&self) -> BoxFuture<'static, ()> {
        if self.0.is_empty() {
            return Box::pin(std::future::pending());
        }
        let first = select_all(self.0.iter().map(Guard::lost));
        Box::pin(async move { drop(first.await) })
    }

    /// Releases every key, and gives the first error of [`Guard::release`].
    pub async fn release(self) -> Result<()> {
        join_all(self.0.into_iter().map(Guard::release)).await.into_iter().collect()
    }
}

impl Deref for GuardSet {
    type Target = [Guard];

    fn deref(&self) -> &[Guard] {
        &self.0
    }
}

impl IntoIterator for GuardSet {
    type Item = Guard;
    type IntoIter = std::vec::IntoIter<Guard>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

/// A caller only ever waits for a key above all that it holds, so waits cannot form a cycle.
pub(crate) async fn lock_all(
    locks: &(impl DistributedLock + ?Sized),
    requests: Vec<Request>,
) -> Result<GuardSet> {
    let timeout = requests.iter().filter_map(Request::get_timeout).min();
    let requests = in_key_order(requests)?;
    let started = Instant::now();
    let timed = |request: &Request| {
        let left = timeout.map(|timeout| timeout.saturating_sub(started.elapsed()));
        request.clone().timeout(left.unwrap_or(Duration::MAX))
    };

    // Free keys are all taken in one round trip. Those past the first busy one are let go again.
    let tries = join_all(requests.iter().map(|request| locks.try_acquire(timed(request)))).await;
    let mut held = GuardSet(Vec::with_capacity(requests.len()));
    let mut unbroken = true;
    for tried in tries {
        match tried {
            Ok(Some(guard)) if unbroken => held.0.push(guard),
            // The wait below rides out an outage, or reports it.
            Ok(_) | Err(Error::Store { .. }) => unbroken = false,
            Err(error) => return Err(error),
        }
    }
    for request in &requests[held.len()..] {
        held.0.push(locks.acquire(timed(request)).await.map_err(|error| {
            match (error, timeout) {
                (Error::Timeout { key, .. }, Some(timeout)) => Error::Timeout { key, timeout },
                (error, _) => error,
            }
        })?);
    }
    held.iter().try_for_each(Guard::check)?;
    Ok(held)
}

fn in_key_order(mut requests: Vec<Request>) -> Result<Vec<Request>> {
    requests.sort_by(|a, b| a.key().cmp(b.key()));
    let refuse = |request: &Request, problem: &str| {
        Err(Error::Invalid(format!("key {:?}: lock_all {problem}", request.key())))
    };
    if let Some(request) = requests.iter().find(|request| !request.get_min_hold().is_zero()) {
        return refuse(request, "takes no minimum hold, which would outlast a failed call");
    }
    let clash = |pair: &&[Request]| {
        pair[0].key() == pair[1].key() && pair[0].get_mode() != pair[1].get_mode()
    };
    if let Some(pair) = requests.windows(2).find(clash) {
        return refuse(&pair[0], "was given this key twice, in different modes");
    }
    requests.dedup_by(|a, b| a.key() == b.key());
    Ok(requests)
}
