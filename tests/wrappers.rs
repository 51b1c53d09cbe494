//! Clients that an application builds around another, with `Forward`.
#![cfg(feature = "memory")]

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use fairlock::{
    BoxFuture, Error, Forward, Handle, KeyStatus, Loss, Result, Token, memory::MemoryLocks,
    prelude::*,
};

const MINUTE: Duration = Duration::from_secs(60);

type Answer<'a, T> = BoxFuture<'a, Result<T>>;

/// Overrides one call, and has a default of its own.
struct Counting {
    inner: MemoryLocks,
    waits: AtomicUsize,
}

impl Forward for Counting {
    type Target = MemoryLocks;

    fn target(&self) -> &MemoryLocks {
        &self.inner
    }

    fn adjust(&self, request: Request) -> Request {
        request.metadata("counted")
    }

    fn forward_acquire(&self, request: Request) -> Answer<'_, Guard> {
        self.waits.fetch_add(1, Ordering::Relaxed);
        self.inner.acquire(request)
    }
}

#[tokio::test]
async fn one_call_is_overridden_and_the_rest_go_through() -> Result<()> {
    let locks = Counting { inner: MemoryLocks::new(), waits: AtomicUsize::new(0) };
    let _guards = (locks.lock("a").await?, locks.campaign("b").await?, locks.try_lock("c").await?);
    assert_eq!(locks.waits.load(Ordering::Relaxed), 2);
    let listed = locks.list("").await?;
    let metadata: Vec<_> = listed.iter().map(|key| &key.holders[0].metadata).collect();
    assert_eq!(metadata, ["counted"; 3], "an overridden call is adjusted too");
    locks.close().await?;
    assert!(matches!(locks.inner.lock("d").await, Err(Error::Closed)));
    Ok(())
}

/// Keeps its callers' keys under a prefix.
struct Prefixed {
    inner: Locks,
    prefix: &'static str,
}

impl Prefixed {
    fn new(prefix: &'static str, inner: impl DistributedLock) -> Self {
        Self { inner: Locks::new(inner), prefix }
    }

    fn stored(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    fn inward(&self, request: &Request) -> Request {
        request.clone().with_key(self.stored(request.key()))
    }

    fn own<'k>(&self, stored: &'k str) -> &'k str {
        &stored[self.prefix.len()..]
    }

    fn outward(&self, guard: Guard) -> Guard {
        let key = self.own(guard.key()).to_owned();
        guard.with_key(key)
    }

    fn shown(&self, mut status: KeyStatus) -> KeyStatus {
        status.key = self.own(&status.key).to_owned();
        status
    }
}

impl Forward for Prefixed {
    type Target = dyn DistributedLock;

    fn target(&self) -> &Self::Target {
        &self.inner
    }

    fn forward_complete(&self, request: Request) -> Request {
        self.inner.complete(self.inward(&request)).with_key(request.key())
    }

    fn forward_acquire(&self, request: Request) -> Answer<'_, Guard> {
        Box::pin(async move { Ok(self.outward(self.inner.acquire(self.inward(&request)).await?)) })
    }

    fn forward_try_acquire(&self, request: Request) -> Answer<'_, Option<Guard>> {
        Box::pin(async move {
            let guard = self.inner.try_acquire(self.inward(&request)).await?;
            Ok(guard.map(|guard| self.outward(guard)))
        })
    }

    fn forward_status<'a>(&'a self, key: &'a str) -> Answer<'a, KeyStatus> {
        Box::pin(async move { Ok(self.shown(self.inner.status(&self.stored(key)).await?)) })
    }

    fn forward_list<'a>(&'a self, prefix: &'a str) -> Answer<'a, Vec<KeyStatus>> {
        Box::pin(async move {
            let keys = self.inner.list(&self.stored(prefix)).await?;
            Ok(keys.into_iter().map(|status| self.shown(status)).collect())
        })
    }

    fn forward_revoke<'a>(&'a self, key: &'a str, token: Token) -> Answer<'a, bool> {
        Box::pin(async move { self.inner.revoke(&self.stored(key), token).await })
    }

    fn forward_acquire_detached(&self, request: Request, hold: Duration) -> Answer<'_, Handle> {
        self.inner.acquire_detached(self.inward(&request), hold)
    }

    fn forward_resume_detached<'a>(
        &'a self,
        handle: &'a Handle,
        request: Request,
    ) -> Answer<'a, Guard> {
        // `resume` takes the key from the handle, where it has the prefix already.
        let request = if request.key() == handle.key() { request } else { self.inward(&request) };
        Box::pin(async move {
            let guard = self.inner.resume_detached(handle, request).await?;
            match guard.key().starts_with(self.prefix) {
                true => Ok(self.outward(guard)),
                // Another client's handle keeps the key that it came with.
                false => Ok(guard),
            }
        })
    }
}

async fn keys(locks: &impl DistributedLock) -> Result<Vec<String>> {
    Ok(locks.list("").await?.into_iter().map(|status| status.key).collect())
}

#[tokio::test(start_paused = true)]
async fn a_prefix_is_in_the_store_and_not_in_the_answers() -> Result<()> {
    let plain = MemoryLocks::new();
    let [acme, zeta] = ["acme/", "zeta/"].map(|prefix| Prefixed::new(prefix, plain.clone()));
    let (guard, leader) = (acme.lock("job").await?, zeta.campaign("job").await?);
    assert_eq!([guard.key(), leader.key()], ["job", "job"]);
    assert!(acme.try_lock("job").await?.is_none());
    assert_eq!(keys(&plain).await?, ["acme/job", "zeta/job"]);
    assert_eq!(keys(&acme).await?, ["job"]);
    assert_eq!(zeta.leader("job").await?.map(|leader| leader.token), Some(leader.token()));

    assert_eq!(acme.revoke_holders("job").await?, [guard.token()]);
    guard.lost().await;
    assert!(matches!(guard.check(), Err(Error::Lost { key, loss: Loss::Revoked }) if key == "job"));
    assert!(leader.is_held());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn lock_all_adds_each_prefix_once() -> Result<()> {
    let plain = MemoryLocks::new();
    let locks = Locks::new(Prefixed::new("eu/", Prefixed::new("acme/", plain.clone())));
    // One key is busy at first, so that both the tries and the waits are used.
    let busy = plain.lock("acme/eu/b").await?;
    let (set, released) = tokio::join!(locks.lock_all(["c", "a", "b", "a"]), async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        busy.release().await
    });
    let (set, ()) = (set?, released?);
    assert_eq!(keys(&plain).await?, ["acme/eu/a", "acme/eu/b", "acme/eu/c"]);
    assert_eq!(set.iter().map(Guard::key).collect::<Vec<_>>(), ["a", "b", "c"]);
    assert!(set.guard("b").is_some());
    set.release().await?;
    assert!(keys(&plain).await?.is_empty());
    Ok(())
}

/// Has a default that depends on the key.
struct Impatient(MemoryLocks);

impl Forward for Impatient {
    type Target = MemoryLocks;

    fn target(&self) -> &MemoryLocks {
        &self.0
    }

    fn adjust(&self, request: Request) -> Request {
        match request.key().starts_with("acme/") && request.get_timeout().is_none() {
            true => request.timeout(MINUTE),
            false => request,
        }
    }
}

#[tokio::test(start_paused = true)]
async fn lock_all_has_one_timeout_from_the_defaults_for_the_stored_keys() -> Result<()> {
    let plain = MemoryLocks::new();
    let locks = Prefixed::new("acme/", Impatient(plain.clone()));
    let first = plain.lock(Request::new("acme/a").expiry(MINUTE / 2)).await?;
    let (_second, start) = (plain.lock("acme/b").await?, tokio::time::Instant::now());
    assert!(matches!(
        locks.lock_all(["a", "b"]).await,
        Err(Error::Timeout { timeout: MINUTE, .. })
    ));
    assert!(start.elapsed() < MINUTE + MINUTE / 4 && !first.is_held());
    assert_eq!(keys(&plain).await?, ["acme/b"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_handle_works_with_the_wrapper_and_without() -> Result<()> {
    let plain = MemoryLocks::new();
    let locks = Prefixed::new("acme/", plain.clone());
    let handle = locks.lock_detached("job", MINUTE).await?;
    assert_eq!(handle.key(), "acme/job");
    locks.extend_detached(&handle, MINUTE).await?;
    let guard = locks.resume(&handle).await?;
    assert_eq!((guard.key(), guard.token()), ("job", handle.token()));

    let handle = guard.detach(MINUTE).await?;
    let guard = locks.resume_detached(&handle, Request::new("job").lease(MINUTE)).await?;
    assert_eq!(guard.key(), "job");
    assert!(plain.release_detached(&guard.detach(MINUTE).await?).await?);
    assert!(locks.status("job").await?.is_free());
    Ok(())
}

/// This is checked by compiling it. The doctests in `src/lib.rs` show what does not compile.
#[test]
fn no_backend_shows_its_engine() {
    fn hides_it<L: Forward<Target = dyn DistributedLock>>() {}
    hides_it::<Locks>();
    hides_it::<MemoryLocks>();
    #[cfg(feature = "postgres")]
    hides_it::<fairlock::postgres::PostgresLocks>();
    #[cfg(feature = "redis")]
    hides_it::<fairlock::redis::RedisLocks>();
    #[cfg(feature = "cassandra")]
    hides_it::<fairlock::cassandra::CassandraLocks>();
}
