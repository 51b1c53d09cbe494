//! The table of backends. A new one needs a re-export and a row here, and its cargo feature.

#[cfg(feature = "cassandra")]
pub use lock_cassandra as cassandra;
#[cfg(feature = "memory")]
pub use lock_memory as memory;
#[cfg(feature = "postgres")]
pub use lock_postgres as postgres;
#[cfg(feature = "redis")]
pub use lock_redis as redis;

use crate::connect::{BackendInfo, behind};

/// Every backend, whether or not this build has its cargo feature.
///
/// | URL | Cargo feature |
/// |---|---|
/// | `memory:`, a fresh store each time | `memory`, on by default |
/// | `postgres://user:password@host/database` | `postgres` |
/// | `redis://host`, `redis+cluster://a,b`, `redis+sentinel://a,b/name` | `redis` |
/// | `cassandra://user:password@a,b/keyspace` | `cassandra` |
///
/// The feature `all-backends` turns on all of them, with TLS.
pub static BACKENDS: &[BackendInfo] = &[
    BackendInfo {
        name: "Memory",
        feature: behind!("memory", memory::MemoryStore),
        schemes: &["memory"],
        example: "memory:",
        shared: false,
    },
    BackendInfo {
        name: "PostgreSQL",
        feature: behind!("postgres", postgres::PostgresConfig),
        schemes: &["postgres", "postgresql"],
        example: "postgres://app@db/app",
        shared: true,
    },
    BackendInfo {
        name: "Redis",
        feature: behind!("redis", redis::RedisConfig),
        schemes: &["redis", "rediss", "valkey", "valkeys"],
        example: "redis://cache",
        shared: true,
    },
    BackendInfo {
        name: "Cassandra",
        feature: behind!("cassandra", cassandra::CassandraConfig),
        schemes: &["cassandra", "scylla"],
        example: "cassandra://db1,db2/shop",
        shared: true,
    },
];
