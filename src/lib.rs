#![doc = include_str!("../README.md")]

mod connect;

pub use connect::{backend_of, connect};
#[cfg(feature = "cassandra")]
pub use lock_cassandra as cassandra;
pub use lock_core::{
    BoxError, BoxFuture, DistributedLock, Error, Forward, Guard, GuardSet, Handle, Hold, KeyStatus,
    LeaderWatch, Leadership, LockExt, Locks, Loss, Mode, Request, Result, RunError, StoreError,
    StoreUrl, TicketStatus, Token, async_trait, engine, limits, prelude, store,
};
#[cfg(feature = "memory")]
pub use lock_memory as memory;
#[cfg(feature = "postgres")]
pub use lock_postgres as postgres;
#[cfg(feature = "redis")]
pub use lock_redis as redis;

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
