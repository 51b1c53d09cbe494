use crate::{Error, Locks, Result, StoreUrl};

/// Each backend's cargo feature, and its URL schemes.
const BACKENDS: [(&str, &[&str]); 4] = [
    ("memory", &["memory"]),
    ("postgres", &["postgres", "postgresql"]),
    ("redis", &["redis", "rediss", "valkey", "valkeys"]),
    ("cassandra", &["cassandra", "scylla"]),
];

/// Connects to the store that `url` names.
///
/// | URL | Cargo feature |
/// |---|---|
/// | `memory:`, a fresh store each time | `memory`, on by default |
/// | `postgres://user:password@host/database` | `postgres` |
/// | `redis://host`, `redis+cluster://a,b`, `redis+sentinel://a,b/name` | `redis` |
/// | `cassandra://user:password@a,b/keyspace` | `cassandra` |
///
/// # Errors
/// [`Error::Invalid`] names a missing cargo feature, an unknown scheme or an unknown option.
/// [`Error::Store`] says why the store could not be reached or used.
pub async fn connect(url: &str) -> Result<Locks> {
    match backend_of(url)? {
        #[cfg(feature = "memory")]
        "memory" => crate::memory::MemoryLocks::connect(url).map(Locks::new),
        #[cfg(feature = "postgres")]
        "postgres" => crate::postgres::PostgresLocks::connect(url).await.map(Locks::new),
        #[cfg(feature = "redis")]
        "redis" => crate::redis::RedisLocks::connect(url).await.map(Locks::new),
        #[cfg(feature = "cassandra")]
        "cassandra" => crate::cassandra::CassandraLocks::connect(url).await.map(Locks::new),
        feature => Err(Error::Invalid(format!(
            "this URL needs fairlock's cargo feature `{feature}`, which this build lacks: add \
             features = [\"{feature}\"] to the dependency"
        ))),
    }
}

/// The backend that a URL is for, by the name of its cargo feature, whether or not that is on.
///
/// # Errors
/// [`Error::Invalid`] if the URL is malformed, or no backend has its scheme.
pub fn backend_of(url: &str) -> Result<&'static str> {
    let url = StoreUrl::parse(url)?;
    // What follows a `+` is a topology, which the backend checks.
    let family = url.scheme().split('+').next().unwrap_or_default();
    let backend = BACKENDS.iter().find(|(_, schemes)| schemes.contains(&family));
    backend.map(|&(feature, _)| feature).ok_or_else(|| {
        let known = BACKENDS.map(|(_, schemes)| schemes.join(", ")).join(", ");
        Error::Invalid(format!(
            "invalid store URL: unknown scheme {:?}; use one of {known}",
            url.scheme()
        ))
    })
}
