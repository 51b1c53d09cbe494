//! A complete fairlock backend on SQLite, for processes that share a file.

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use lock_core::{
    DistributedLock, Forward, StoreError, async_trait,
    engine::Engine,
    store::{Cas, CasStore, Read, Record, Store, Swap, micros},
};
use parking_lot::Mutex;
use rusqlite::{Connection, OptionalExtension, Row};

/// A client of the locks in one SQLite file.
#[derive(Clone, Debug)]
pub struct SqliteLocks(Engine);

impl SqliteLocks {
    /// Opens the file, and creates it and the table if they are missing.
    pub fn open(path: impl AsRef<Path>) -> lock_core::Result<Self> {
        Ok(Self(Engine::new(store(path.as_ref())?)))
    }
}

/// One client's store, for an [`Engine`] or for the conformance suite.
pub fn store(path: &Path) -> Result<impl Store + use<>, StoreError> {
    let connection = Connection::open(path).map_err(StoreError::permanent)?;
    let set_up = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
        CREATE TABLE IF NOT EXISTS locks (key TEXT PRIMARY KEY, version INTEGER, state BLOB)";
    connection.execute_batch(set_up).map_err(StoreError::permanent)?;
    Ok(Cas::new(Sqlite(Arc::new(Mutex::new(connection)))))
}

/// This gives `SqliteLocks` all of `DistributedLock`.
impl Forward for SqliteLocks {
    type Target = dyn DistributedLock;

    fn target(&self) -> &Self::Target {
        &self.0
    }
}

struct Sqlite(Arc<Mutex<Connection>>);

impl Sqlite {
    /// Renewals share the engine's thread, so nothing may block on it.
    async fn run<T: Send + 'static>(
        &self,
        key: &str,
        query: impl FnOnce(&Connection, &str) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (connection, key) = (self.0.clone(), key.to_owned());
        let done = tokio::task::spawn_blocking(move || query(&connection.lock(), &key)).await;
        done.map_err(StoreError::transient)?.map_err(StoreError::transient)
    }
}

/// The store's clock is the machine's, which all the file's users share.
fn now() -> u64 {
    micros(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

fn record(row: &Row<'_>) -> rusqlite::Result<Record> {
    Ok(Record { version: row.get("version")?, state: row.get("state")? })
}

#[async_trait]
impl CasStore for Sqlite {
    async fn read(&self, key: &str) -> Result<Read, StoreError> {
        self.run(key, |db, key| {
            let record = db.query_row("SELECT * FROM locks WHERE key = ?", [key], record);
            Ok(Read { record: record.optional()?, now: now() })
        })
        .await
    }

    async fn compare_and_set(
        &self,
        key: &str,
        expected: Option<i64>,
        new: Option<&Record>,
        _keep_for: Duration,
    ) -> Result<Swap, StoreError> {
        let new = new.cloned();
        let changed = self.run(key, move |db, key| match (expected, new) {
            (None, Some(new)) => db.execute(
                "INSERT INTO locks VALUES (?, ?, ?) ON CONFLICT DO NOTHING",
                (key, new.version, new.state),
            ),
            (Some(_), Some(new)) => db.execute(
                "UPDATE locks SET version = ?, state = ? WHERE key = ? AND version = ?",
                (new.version, new.state, key, expected),
            ),
            (_, None) => {
                db.execute("DELETE FROM locks WHERE key = ? AND version = ?", (key, expected))
            }
        });
        Ok(if changed.await? == 1 { Swap::Applied } else { Swap::Refused(None) })
    }

    async fn scan(&self, prefix: &str) -> Result<Vec<(String, Read)>, StoreError> {
        self.run(prefix, |db, prefix| {
            let mut select =
                db.prepare("SELECT * FROM locks WHERE substr(key, 1, length(?1)) = ?1")?;
            let read = |row: &Row<'_>| {
                Ok((row.get("key")?, Read { now: now(), record: Some(record(row)?) }))
            };
            select.query_map([prefix], read)?.collect()
        })
        .await
    }
}
