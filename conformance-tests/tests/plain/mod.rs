//! A backend of exclusive locks that does without the engine, and can be given a flaw.
//!
//! Its store is a table in this process. Waiters poll it, and a thread for each client renews.

mod hold;
mod table;

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use conformance_tests::{Client, Fixture, Need, Stored};
use hold::{Lease, PlainHold};
use lock_core::{
    BoxError, DistributedLock, Error, Guard, KeyStatus, Loss, Mode, Request, Result, StoreError,
    Token, async_trait, limits,
};
use parking_lot::{Mutex, MutexGuard};
use table::{Place, Table};
use tokio::{runtime::Handle, time::sleep};

const TICK: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, PartialEq)]
#[allow(dead_code, reason = "one test program gives it no flaws")]
pub enum Flaw {
    None,
    LeaksOnEachCycle,
    RemembersEveryKey,
    RenewsOnItsRuntime,
    ReleasesOnItsRuntime,
    AsksOnItsRuntime,
    CloseHidesFailure,
    /// It also reconnects slowly, and its `close` hides the release that this holds back.
    ReleasesAnyoneOnceReconnected,
}

/// The fixture.
pub struct Plain {
    table: Arc<Mutex<Table>>,
    flaw: Flaw,
}

impl Plain {
    pub fn new(flaw: Flaw) -> Self {
        Self { table: Arc::default(), flaw }
    }
}

#[async_trait]
impl Fixture for Plain {
    async fn client(&self) -> Result<Client, BoxError> {
        let link = Link::start(self.table.clone(), self.flaw);
        Ok(Client::new(PlainLocks(link.clone()), move |severed| link.set_severed(severed)))
    }

    fn offers(&self, need: Need) -> bool {
        need == Need::Inspection
    }

    async fn stored(&self, prefix: &str) -> Result<Vec<Stored>, BoxError> {
        Ok(self.table.lock().keys(prefix).into_iter().map(Stored::new).collect())
    }
}

/// What a client and its guards share.
struct Link {
    table: Arc<Mutex<Table>>,
    flaw: Flaw,
    /// The runtime that the client was made on. Only flaws use it.
    runtime: Handle,
    /// `None` while severed.
    reachable_from: Mutex<Option<Instant>>,
    closed: AtomicBool,
    /// Those that are held, and those whose release has not reached the table yet.
    leases: Mutex<Vec<Arc<Lease>>>,
    leaked: Mutex<Vec<u64>>,
    seen: Mutex<HashSet<String>>,
}

impl Link {
    fn start(table: Arc<Mutex<Table>>, flaw: Flaw) -> Arc<Self> {
        let link = Arc::new(Self {
            table,
            flaw,
            runtime: Handle::current(),
            reachable_from: Mutex::new(Some(Instant::now())),
            closed: AtomicBool::new(false),
            leases: Mutex::default(),
            leaked: Mutex::default(),
            seen: Mutex::default(),
        });
        let weak = Arc::downgrade(&link);
        let tick = move || weak.upgrade().map(|link| link.tend().ok()).is_some();
        if flaw == Flaw::RenewsOnItsRuntime {
            tokio::spawn(async move {
                while tick() {
                    sleep(TICK).await;
                }
            });
        } else {
            std::thread::spawn(move || {
                while tick() {
                    std::thread::sleep(TICK * 5);
                }
            });
        }
        link
    }

    fn set_severed(&self, severed: bool) {
        let slow = self.flaw == Flaw::ReleasesAnyoneOnceReconnected;
        let reconnected = Instant::now() + Duration::from_secs(slow.into());
        *self.reachable_from.lock() = (!severed).then_some(reconnected);
    }

    fn reach(&self) -> Result<MutexGuard<'_, Table>> {
        if self.reachable_from.lock().is_none_or(|from| from > Instant::now()) {
            return Err(StoreError::transient("the table is unreachable").into());
        }
        let mut table = self.table.lock();
        table.remove_expired();
        Ok(table)
    }

    /// Renews what is held, and sends the releases that are due.
    fn tend(&self) -> Result<()> {
        let mut table = self.reach()?;
        self.leases.lock().retain(|lease| lease.tend(&mut table, self.flaw));
        Ok(())
    }

    fn check_open(&self) -> Result<()> {
        if self.closed.load(SeqCst) { Err(Error::Closed) } else { Ok(()) }
    }
}

struct PlainLocks(Arc<Link>);

impl PlainLocks {
    /// Gives `None` if the key is still busy after `timeout`.
    async fn wait(&self, request: &Request, timeout: Option<Duration>) -> Result<Option<Guard>> {
        let (link, key) = (&self.0, request.key());
        let lease = request.check(&(limits::SHORTEST_LEASE..=limits::LONGEST_LEASE))?;
        if request.get_mode() != Mode::Exclusive || !request.get_min_hold().is_zero() {
            return Err(Error::Unsupported("shared locks, semaphores or minimum holds"));
        }
        match link.flaw {
            Flaw::LeaksOnEachCycle => link.leaked.lock().push(0),
            Flaw::RemembersEveryKey => _ = link.seen.lock().insert(key.to_owned()),
            Flaw::AsksOnItsRuntime => link.runtime.spawn(async {}).await.or(Err(Error::Closed))?,
            _ => {}
        }
        // It stands for the ticket from the start, so that a cancelled wait leaves the queue.
        let mut ticket: Option<PlainHold> = None;
        let (asked, mut answered) = (Instant::now(), Instant::now());
        loop {
            link.check_open()?;
            let (sent, over) = (Instant::now(), timeout.is_some_and(|t| asked.elapsed() >= t));
            let place = link.reach().map(|mut table| {
                let known = ticket.as_ref().map(PlainHold::token);
                match known.map_or(Place::Gone, |token| table.renew(key, token, lease)) {
                    Place::Gone if over && table.is_busy(key) => (None, Place::Behind),
                    Place::Gone => {
                        let token = table.join(key, request.get_metadata(), lease);
                        (Some(token), table.renew(key, token, lease))
                    }
                    place => (None, place),
                }
            });
            if let Ok((joined, _)) = place {
                answered = sent;
                if let Some(token) = joined {
                    ticket = Some(PlainHold::new(link, key, token, lease));
                }
            }
            match place.map(|(_, place)| place) {
                Ok(Place::First) => {
                    return Ok(ticket.map(|hold| hold.grant(sent, request.get_expiry())));
                }
                Ok(Place::Revoked) => {
                    return Err(Error::Lost { key: key.to_owned(), loss: Loss::Revoked });
                }
                Ok(_) if over => return Ok(None),
                Err(error) if over || (timeout.is_none() && answered.elapsed() > lease) => {
                    return Err(error);
                }
                _ => sleep(TICK).await,
            }
        }
    }
}

#[async_trait]
impl DistributedLock for PlainLocks {
    async fn acquire(&self, request: Request) -> Result<Guard> {
        let timeout = request.get_timeout();
        self.wait(&request, timeout).await?.ok_or_else(|| Error::Timeout {
            key: request.key().to_owned(),
            timeout: timeout.unwrap_or_default(),
        })
    }

    async fn try_acquire(&self, request: Request) -> Result<Option<Guard>> {
        self.wait(&request, Some(Duration::ZERO)).await
    }

    async fn status(&self, key: &str) -> Result<KeyStatus> {
        limits::check_key(key)?;
        Ok(self.0.reach()?.status(key))
    }

    async fn list(&self, prefix: &str) -> Result<Vec<KeyStatus>> {
        limits::check_prefix(prefix)?;
        let table = self.0.reach()?;
        Ok(table.keys(prefix).iter().map(|key| table.status(key)).collect())
    }

    async fn revoke(&self, key: &str, token: Token) -> Result<bool> {
        Ok(self.0.reach()?.revoke(key, token))
    }

    async fn close(&self) -> Result<()> {
        self.0.closed.store(true, SeqCst);
        let sent = self.0.tend();
        let pending = self.0.leases.lock().iter().any(|lease| lease.is_leaving());
        let hides = [Flaw::CloseHidesFailure, Flaw::ReleasesAnyoneOnceReconnected];
        if pending && !hides.contains(&self.0.flaw) { sent } else { Ok(()) }
    }
}
