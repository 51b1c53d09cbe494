//! The store that the user named.

#[cfg(feature = "cassandra")]
use fairlock::cassandra::{CassandraConfig, CassandraLocks};
use fairlock::{DistributedLock, Locks};

use crate::{failure::Failure, output};

/// It has no `Debug`, as the URL may hold a password.
pub struct Store {
    url: String,
    backend: &'static str,
}

impl Store {
    pub fn at(url: Option<String>) -> Result<Self, Failure> {
        let url = url.filter(|url| !url.trim().is_empty()).ok_or_else(|| {
            Failure::usage(
                "no store given: pass --url or set FAIRLOCK_URL, for example to \
                 postgres://user@host/database",
            )
        })?;
        match fairlock::backend_of(&url)? {
            "memory" => Err(Failure::usage(
                "a `memory:` store is private to one process, so it would exclude no other \
                 command: use a postgres://, redis:// or cassandra:// URL",
            )),
            backend => Ok(Self { url, backend }),
        }
    }

    pub async fn connect(&self) -> fairlock::Result<Locks> {
        fairlock::connect(&self.url).await
    }

    /// The statements that create what the backend needs.
    pub fn schema(&self) -> Result<String, Failure> {
        match self.backend {
            #[cfg(feature = "postgres")]
            "postgres" => Ok(fairlock::postgres::PostgresConfig::from_url(&self.url)?.ddl()),
            #[cfg(feature = "redis")]
            "redis" => {
                fairlock::redis::RedisConfig::from_url(&self.url).map(drop)?;
                output::say("Redis needs no schema");
                Ok(String::new())
            }
            #[cfg(feature = "cassandra")]
            "cassandra" => Ok(self.cassandra()?.ddl()),
            feature => Err(Failure::usage(format!(
                "this URL needs the cargo feature `{feature}`, which this build lacks"
            ))),
        }
    }

    /// Creates a schema that is missing, and checks one that is there.
    pub async fn init(&self) -> Result<(), Failure> {
        let locks = match self.backend {
            #[cfg(feature = "cassandra")]
            "cassandra" => Locks::new(CassandraLocks::open(self.cassandra()?).await?),
            // These create what they need whenever they connect.
            _ => self.connect().await?,
        };
        locks.close().await?;
        output::print(format!("the {} store is ready\n", self.backend))
    }

    #[cfg(feature = "cassandra")]
    fn cassandra(&self) -> fairlock::Result<CassandraConfig> {
        CassandraConfig::from_url(&self.url).map(CassandraConfig::create_missing)
    }
}
