#![doc = include_str!("../README.md")]

mod backends;
mod connect;

pub use backends::*;
pub use connect::{BackendInfo, backend_of, connect, init, schema};
pub use lock_core::{
    BoxError, BoxFuture, DistributedLock, Error, Forward, Guard, GuardSet, Handle, Hold, KeyStatus,
    LeaderWatch, Leadership, LockExt, Locks, Loss, Mode, Request, Result, RunError, StoreError,
    TicketStatus, Token, async_trait, limits, prelude,
};

/// What only backends need is out of an application's reach. This much compiles:
///
/// ```
/// use fairlock::{Forward, memory::{MemoryLocks, MemoryStore}};
/// let _ = MemoryLocks::new().target().close();
/// let _ = MemoryStore::new().client();
/// ```
///
/// The engine's own methods do not, nor does the way from a backend's settings to its store:
///
/// ```compile_fail,E0599
/// use fairlock::{Forward, memory::MemoryLocks};
/// let _ = MemoryLocks::new().target().client();
/// ```
/// ```compile_fail,E0599
/// use fairlock::{memory::*, prelude::*, *};
/// let _ = MemoryStore::new().open();
/// ```
/// ```compile_fail,E0432
/// use fairlock::engine;
/// ```
/// ```compile_fail,E0432
/// use fairlock::store;
/// ```
/// ```compile_fail,E0432
/// use fairlock::StoreUrl;
/// ```
#[cfg(all(doctest, feature = "memory"))]
struct Seam;

/// Runs the manual's examples as doctests.
#[cfg(all(doctest, feature = "memory"))]
mod manual {
    #[doc = include_str!("../docs/usage.md")]
    struct Usage;
    #[doc = include_str!("../docs/memory.md")]
    struct Memory;
    #[doc = include_str!("../docs/postgres.md")]
    struct Postgres;
    #[doc = include_str!("../docs/redis.md")]
    struct Redis;
    #[doc = include_str!("../docs/cassandra.md")]
    struct Cassandra;
    #[doc = include_str!("../docs/workflows.md")]
    struct Workflows;
}
