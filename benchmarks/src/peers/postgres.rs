use benchmarks::Result;
use sqlx::{
    PgPool, Postgres,
    pool::PoolConnection,
    postgres::{PgAdvisoryLock, PgAdvisoryLockGuard, PgPoolOptions},
};

use super::{LEASE, RETRY};
use crate::measure::Contender;

/// The connections that a peer's clients have between them: one for each task of the crowd.
pub const CONNECTIONS: usize = 64;

async fn pool(url: &str, connections: usize) -> Result<PgPool> {
    let options = PgPoolOptions::new().max_connections(connections.try_into()?);
    Ok(options.test_before_acquire(false).connect(url).await?)
}

/// sqlx's session-level advisory lock.
#[derive(Clone)]
pub struct Advisory(PgPool);

impl Advisory {
    pub async fn connect(url: &str, connections: usize) -> Result<Self> {
        pool(url, connections).await.map(Self)
    }
}

impl Contender for Advisory {
    type Held = PgAdvisoryLockGuard<PoolConnection<Postgres>>;

    async fn lock(&self, key: &str) -> Result<Self::Held> {
        Ok(PgAdvisoryLock::new(key).acquire(self.0.acquire().await?).await?)
    }

    async fn unlock(&self, _key: &str, held: Self::Held) -> Result {
        held.release_now().await?;
        Ok(())
    }
}

/// A row with an owner and a deadline, taken by an upsert and polled for.
#[derive(Clone)]
pub struct LeaseRow(PgPool);

impl LeaseRow {
    pub async fn connect(url: &str, connections: usize) -> Result<Self> {
        let pool = pool(url, connections).await?;
        let create = "SELECT pg_advisory_xact_lock(1); CREATE TABLE IF NOT EXISTS bench_leases \
                      (key text PRIMARY KEY, owner bigint NOT NULL, ends timestamptz NOT NULL)";
        sqlx::raw_sql(create).execute(&pool).await?;
        Ok(Self(pool))
    }
}

impl Contender for LeaseRow {
    type Held = i64;

    async fn lock(&self, key: &str) -> Result<i64> {
        let take = "INSERT INTO bench_leases AS l VALUES ($1, $2, now() + $3) ON CONFLICT (key) \
                    DO UPDATE SET owner = $2, ends = now() + $3 WHERE l.ends < now()";
        let owner = fastrand::i64(..);
        while sqlx::query(take)
            .bind(key)
            .bind(owner)
            .bind(LEASE)
            .execute(&self.0)
            .await?
            .rows_affected()
            == 0
        {
            tokio::time::sleep(RETRY).await;
        }
        Ok(owner)
    }

    async fn unlock(&self, key: &str, owner: i64) -> Result {
        let give_up = "DELETE FROM bench_leases WHERE key = $1 AND owner = $2";
        sqlx::query(give_up).bind(key).bind(owner).execute(&self.0).await?;
        Ok(())
    }
}
