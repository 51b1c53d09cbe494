//! fairlock's PostgreSQL backend: durable tickets, the server's clock and pushed grants.
//!
//! ```no_run
//! use lock_core::prelude::*;
//! use lock_postgres::PostgresLocks;
//!
//! # async fn example(pool: lock_postgres::sqlx::PgPool) -> Result<(), lock_core::Error> {
//! let locks = PostgresLocks::from_pool(&pool).await?;
//! let guard = locks.lock("nightly-report").await?;
//! # Ok(())
//! # }
//! ```

mod call;
mod config;
mod connections;
mod listener;
mod schema;
mod store;

pub use config::PostgresConfig;
use lock_core::{
    Backend, DistributedLock, Forward, Result, async_trait,
    engine::{Engine, Setup, TokioHost},
};
pub use sqlx;
use sqlx::PgPool;
use store::PostgresStore;

/// A client of the locks in one PostgreSQL schema. It opens at most eight connections.
#[derive(Clone, Debug)]
pub struct PostgresLocks(Engine);

impl PostgresLocks {
    /// Connects to a `postgres://` URL. See [`PostgresConfig::from_url`] for its options.
    pub async fn connect(url: &str) -> Result<Self> {
        Self::open(PostgresConfig::from_url(url)?).await
    }

    /// Connects with a pool's options. It takes no connection from the pool, so a renewal never
    /// waits behind the application's queries.
    pub async fn from_pool(pool: &PgPool) -> Result<Self> {
        Self::open(PostgresConfig::from_pool(pool)).await
    }

    /// Connects, creates the schema if it is missing, and checks its format version.
    ///
    /// # Errors
    /// [`Error::Store`](lock_core::Error::Store) if the server cannot be reached within ten
    /// seconds or refuses, or if the schema is missing and cannot be created.
    ///
    /// # Panics
    /// Outside a tokio runtime.
    pub async fn open(config: PostgresConfig) -> Result<Self> {
        Ok(Self(Engine::new(config.open().await?)))
    }
}

impl Forward for PostgresLocks {
    type Target = dyn DistributedLock;

    fn target(&self) -> &Self::Target {
        &self.0
    }
}

#[async_trait]
impl Backend for PostgresConfig {
    const SCHEMES: &[&str] = &["postgres", "postgresql"];

    fn parse(url: &str) -> Result<Self> {
        Self::from_url(url)
    }

    fn statements(&self) -> Option<String> {
        Some(self.ddl())
    }

    async fn open(self) -> Result<Setup> {
        let runtime = TokioHost::current().expect("PostgresLocks needs a tokio runtime");
        let callers = PostgresStore::new(&self);
        callers.prepare().await?;
        Ok(Setup::new(PostgresStore::new(&self)).callers_lane(callers, runtime))
    }
}
