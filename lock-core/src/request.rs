use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use humantime::format_duration;
use serde::Serialize;

use crate::{Error, Result};

/// The limits that every backend shares.
pub mod limits {
    use std::time::Duration;

    use crate::{Error, Result};

    /// The longest key or request name, in bytes.
    pub const KEY_BYTES: usize = 1024;
    /// The longest metadata, in bytes.
    pub const METADATA_BYTES: usize = 4096;
    /// The shortest lease. A backend may need a longer one.
    pub const SHORTEST_LEASE: Duration = Duration::from_millis(100);
    /// The longest lease. A backend may need a shorter one.
    pub const LONGEST_LEASE: Duration = Duration::from_secs(24 * 60 * 60);
    /// The lease of a request that names none.
    pub const DEFAULT_LEASE: Duration = Duration::from_secs(15);
    /// The most permits that a semaphore can have.
    pub const SEMAPHORE_SIZE: u32 = 1_000_000_000;
    /// The most tickets in one key's queue.
    pub const QUEUE_TICKETS: usize = 100_000;

    /// Checks that `key` is 1 to [`KEY_BYTES`] bytes without NUL.
    pub fn check_key(key: &str) -> Result<()> {
        check_text("key", key)
    }

    /// Checks a prefix for `list`, which is empty or a valid key.
    pub fn check_prefix(prefix: &str) -> Result<()> {
        if prefix.is_empty() { Ok(()) } else { check_text("prefix", prefix) }
    }

    pub(crate) fn check_text(what: &str, text: &str) -> Result<()> {
        let problem = match text.len() {
            1..=KEY_BYTES if text.contains('\0') => format!("{text:?} contains a NUL character"),
            1..=KEY_BYTES => return Ok(()),
            bytes => format!("must be 1 to {KEY_BYTES} bytes long, and this one has {bytes}"),
        };
        Err(Error::Invalid(format!("the {what} {problem}")))
    }
}

/// How a request shares its key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(tag = "mode", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Mode {
    /// The only holder: a mutex, or the write side of a read-write lock.
    #[default]
    Exclusive,
    /// One of any number of shared holders: the read side of a read-write lock.
    Shared,
    /// Part of a counting semaphore.
    Semaphore {
        /// How many permits this request takes.
        permits: u32,
        /// How many permits the semaphore has.
        size: u32,
    },
}

impl Mode {
    /// A lock is a semaphore too big for its readers to fill, of which a writer takes all.
    const LOCK_CAPACITY: u32 = i32::MAX as u32;

    /// How much of the key's capacity a ticket in this mode takes.
    pub fn weight(self) -> u32 {
        match self {
            Self::Exclusive => Self::LOCK_CAPACITY,
            Self::Shared => 1,
            Self::Semaphore { permits, .. } => permits,
        }
    }

    /// The key's capacity, as a ticket in this mode sees it.
    pub fn capacity(self) -> u32 {
        self.size().unwrap_or(Self::LOCK_CAPACITY)
    }

    /// The mode of a stored ticket.
    pub fn of(weight: u32, capacity: u32) -> Self {
        match (weight, capacity) {
            (Self::LOCK_CAPACITY, Self::LOCK_CAPACITY) => Self::Exclusive,
            (_, Self::LOCK_CAPACITY) => Self::Shared,
            (permits, size) => Self::Semaphore { permits, size },
        }
    }

    pub(crate) fn size(self) -> Option<u32> {
        match self {
            Self::Semaphore { size, .. } => Some(size),
            _ => None,
        }
    }

    pub(crate) fn describe(size: Option<u32>) -> String {
        size.map_or("a lock".to_owned(), |size| format!("a semaphore of size {size}"))
    }
}

/// A key, and how to wait for it and hold it. A string converts into a request with defaults.
///
/// ```
/// # use std::time::Duration;
/// # use lock_core::Request;
/// let request = Request::new("schema").timeout(Duration::from_secs(30)).metadata("deploy 41");
/// assert_eq!(request.key(), "schema");
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Request {
    pub(crate) key: Arc<str>,
    pub(crate) settings: Settings,
    mode: Mode,
    min_hold: Duration,
    name: Option<Arc<str>>,
}

/// The part of a request that can have defaults on a `Locks`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub timeout: Option<Duration>,
    pub lease: Option<Duration>,
    pub expiry: Option<Duration>,
    pub metadata: Option<Arc<str>>,
}

impl Request {
    /// An exclusive request for `key`, which is compared byte for byte.
    pub fn new(key: impl AsRef<str>) -> Self {
        Self {
            key: key.as_ref().into(),
            settings: Settings::default(),
            mode: Mode::Exclusive,
            min_hold: Duration::ZERO,
            name: None,
        }
    }

    /// The longest wait for the grant. Zero means one try, and `Duration::MAX` means no limit.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.settings.timeout = Some(timeout);
        self
    }

    /// How soon a dead process is noticed. The lease is renewed in the background.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.settings.lease = Some(lease);
        self
    }

    /// The longest hold, counted from the grant. The guard is then lost and the key freed,
    /// dropped or not. `Duration::MAX` means no limit.
    pub fn expiry(mut self, expiry: Duration) -> Self {
        self.settings.expiry = Some(expiry);
        self
    }

    /// Text that `status` shows beside the host and process id.
    pub fn metadata(mut self, metadata: impl AsRef<str>) -> Self {
        self.settings.metadata = Some(metadata.as_ref().into());
        self
    }

    /// Shares the key with other shared requests. An exclusive request waits for all of them.
    pub fn shared(mut self) -> Self {
        self.mode = Mode::Shared;
        self
    }

    /// Takes one permit from a semaphore of `size`. All callers must agree on the size.
    pub fn semaphore(self, size: u32) -> Self {
        self.permits(1, size)
    }

    /// Takes `permits` at once from a semaphore of `size`.
    pub fn permits(mut self, permits: u32, size: u32) -> Self {
        self.mode = Mode::Semaphore { permits, size };
        self
    }

    /// Keeps the key taken for this long after the grant, even if the guard is released sooner
    /// or its process dies.
    pub fn min_hold(mut self, min_hold: Duration) -> Self {
        self.min_hold = min_hold;
        self
    }

    /// Names a request for `lock_detached`, so that a repeat yields the same handle instead of
    /// queueing behind the first.
    pub fn name(mut self, name: impl AsRef<str>) -> Self {
        self.name = Some(name.as_ref().into());
        self
    }

    /// The key.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The timeout, or `None` for no limit.
    pub fn get_timeout(&self) -> Option<Duration> {
        self.settings.timeout.filter(|&timeout| timeout != Duration::MAX)
    }

    /// The expiry, or `None` for no limit.
    pub fn get_expiry(&self) -> Option<Duration> {
        self.settings.expiry.filter(|&expiry| expiry != Duration::MAX)
    }

    /// The metadata, empty if there is none.
    pub fn get_metadata(&self) -> &str {
        self.settings.metadata.as_deref().unwrap_or_default()
    }

    /// How the key is to be shared.
    pub fn get_mode(&self) -> Mode {
        self.mode
    }

    /// The minimum hold, zero if there is none.
    pub fn get_min_hold(&self) -> Duration {
        self.min_hold
    }

    /// The request's name.
    pub fn get_name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// Checks every limit, and gives the lease to use on a backend that accepts `leases`.
    ///
    /// # Errors
    /// [`Error::Invalid`], naming the limit.
    pub fn check(&self, leases: &RangeInclusive<Duration>) -> Result<Duration> {
        limits::check_key(&self.key)?;
        self.name.as_deref().map_or(Ok(()), |name| limits::check_text("request name", name))?;
        let invalid =
            |problem: String| Err(Error::Invalid(format!("key {:?}: {problem}", self.key)));
        let (bytes, most) = (self.get_metadata().len(), limits::METADATA_BYTES);
        if bytes > most {
            return invalid(format!("metadata has {bytes} bytes, over the limit of {most}"));
        }
        if let Mode::Semaphore { permits, size } = self.mode {
            let most = limits::SEMAPHORE_SIZE;
            if !(1..=most).contains(&size) {
                return invalid(format!("a semaphore's size must be 1 to {most}, not {size}"));
            }
            if !(1..=size).contains(&permits) {
                return invalid(format!("permits must be 1 to the size, {size}, not {permits}"));
            }
        }
        if self.get_expiry() == Some(Duration::ZERO) {
            return invalid("the expiry must be above zero".to_owned());
        }
        if self.min_hold > *leases.end() {
            check_lease(&self.key, "minimum hold", self.min_hold, leases)?;
        }
        let (shortest, longest) = (*leases.start(), *leases.end());
        let lease = self.settings.lease.unwrap_or(limits::DEFAULT_LEASE.min(longest).max(shortest));
        let cut = self.get_expiry().map_or(lease, |expiry| lease.min(expiry.max(shortest)));
        check_lease(&self.key, "lease", cut, leases).map(|()| cut)
    }
}

/// Checks a time for which the store is asked to keep a ticket.
pub(crate) fn check_lease(
    key: &str,
    what: &str,
    asked: Duration,
    leases: &RangeInclusive<Duration>,
) -> Result<()> {
    if leases.contains(&asked) {
        return Ok(());
    }
    let remedy = match asked > *leases.end() {
        false => "ask for a longer one",
        true if *leases.end() == limits::LONGEST_LEASE => "ask for a shorter one",
        true => "ask for a shorter one, or raise the backend's `max_lease` for all its clients",
    };
    let [asked, shortest, longest] = [asked, *leases.start(), *leases.end()].map(format_duration);
    Err(Error::Invalid(format!(
        "key {key:?}: a {what} of {asked} is outside this backend's lease range of {shortest} to \
         {longest}: {remedy}"
    )))
}

impl<T: AsRef<str>> From<T> for Request {
    fn from(key: T) -> Self {
        Self::new(key)
    }
}

impl From<&Request> for Request {
    fn from(request: &Request) -> Self {
        request.clone()
    }
}
