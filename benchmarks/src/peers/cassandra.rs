use std::sync::Arc;

use benchmarks::Result;
use fairlock::cassandra::CassandraConfig;
use scylla::{
    client::session::Session,
    statement::{Consistency, SerialConsistency, prepared::PreparedStatement},
    value::{CqlValue, Row},
};

use super::{LEASE, RETRY};
use crate::measure::Contender;

/// cassandra-sync's insert and delete, at its consistency levels and without its sleeps.
#[derive(Clone)]
pub struct TwoStatements(
    Arc<(Arc<Session>, PreparedStatement, PreparedStatement, PreparedStatement)>,
);

async fn session(url: &str) -> Result<Arc<Session>> {
    Ok(CassandraConfig::from_url(url)?.session().await?)
}

impl TwoStatements {
    pub async fn create_table(url: &str) -> Result {
        let create = "CREATE TABLE IF NOT EXISTS bench_locks \
                      (id TEXT PRIMARY KEY, expiry_ms BIGINT, timestamp TIMESTAMP, metadata TEXT)";
        session(url).await?.query_unpaged(create, ()).await?;
        Ok(())
    }

    pub async fn connect(url: &str) -> Result<Self> {
        let session = session(url).await?;
        let prepare = async |cql: &str| {
            let mut statement = session.prepare(cql).await?;
            statement.set_consistency(Consistency::LocalOne);
            statement.set_serial_consistency(Some(SerialConsistency::Serial));
            Result::Ok(statement)
        };
        let insert = prepare(
            "INSERT INTO bench_locks (id, expiry_ms, timestamp, metadata) \
             VALUES (?, ?, toTimestamp(now()), ?) IF NOT EXISTS USING TTL ?",
        );
        let (insert, delete) =
            (insert.await?, prepare("DELETE FROM bench_locks WHERE id = ? IF EXISTS").await?);
        let delete_own = prepare("DELETE FROM bench_locks WHERE id = ? IF metadata = ?").await?;
        Ok(Self(Arc::new((session, insert, delete, delete_own))))
    }
}

/// Under contention Paxos rounds time out. The original would fail, or wait out its own row. Here a
/// client knows its row by the metadata, so that it can go on and be timed.
impl Contender for TwoStatements {
    type Held = String;

    async fn lock(&self, key: &str) -> Result<String> {
        let ((session, insert, ..), owner) = (&*self.0, fastrand::u64(..).to_string());
        let values =
            (key, i64::try_from(LEASE.as_millis())?, &owner, i32::try_from(LEASE.as_secs())?);
        loop {
            if let Ok(reply) = session.execute_unpaged(insert, &values).await {
                let ours = [CqlValue::Boolean(true), CqlValue::Text(owner.clone())];
                if reply
                    .into_rows_result()?
                    .first_row::<Row>()?
                    .columns
                    .iter()
                    .flatten()
                    .any(|c| ours.contains(c))
                {
                    return Ok(owner);
                }
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    async fn unlock(&self, key: &str, owner: String) -> Result {
        let (session, _, delete, delete_own) = &*self.0;
        let mut deleted = session.execute_unpaged(delete, (key,)).await;
        for _ in 0..100 {
            if deleted.is_ok() {
                break;
            }
            deleted = session.execute_unpaged(delete_own, (key, &owner)).await;
        }
        Ok(deleted.map(drop)?)
    }
}
