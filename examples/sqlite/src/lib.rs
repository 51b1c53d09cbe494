//! A complete fairlock backend on SQLite, for processes that share a file.

use std::{path::Path, sync::Arc, time::SystemTime};

use futures_util::{StreamExt, TryFutureExt, stream};
use lock_core::{
    DistributedLock, Forward, StoreError, async_trait,
    engine::Engine,
    store::{Cas, CasStore, Cleanup, Read, Record, Scan, Store, Swap, Write, micros},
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

fn record(row: &Row<'_>) -> rusqlite::Result<Record<i64>> {
    Ok(Record::new(row.get("version")?, row.get("state")?))
}

#[async_trait]
impl CasStore for Sqlite {
    type Version = i64;

    async fn read(&self, key: &str) -> Result<Read<i64>, StoreError> {
        self.run(key, |db, key| {
            let record = db.query_row("SELECT * FROM locks WHERE key = ?", [key], record);
            Ok(Read::new(now(), record.optional()?))
        })
        .await
    }

    async fn swap(&self, write: &Write<i64>) -> Result<Swap<i64>, StoreError> {
        let Write { expected, state, unique, .. } = write.clone();
        let changed = self.run(&write.key, move |db, key| match expected {
            None => db.execute(
                "INSERT INTO locks VALUES (?, ?, ?) ON CONFLICT DO NOTHING",
                (key, unique, state),
            ),
            Some(expected) => db.execute(
                "UPDATE locks SET version = ?, state = ? WHERE key = ? AND version = ?",
                (unique, state, key, expected),
            ),
        });
        Ok(if changed.await? == 1 { Swap::Applied(unique) } else { Swap::Refused(None) })
    }

    fn cleanup(&self) -> Cleanup {
        Cleanup::Remove
    }

    async fn remove(&self, key: &str, &expected: &i64) -> Result<(), StoreError> {
        let delete = "DELETE FROM locks WHERE key = ? AND version = ?";
        self.run(key, move |db, key| db.execute(delete, (key, expected))).await.map(drop)
    }

    fn scan<'a>(&'a self, prefix: &'a str) -> Scan<'a, i64> {
        let rows = self.run(prefix, |db, prefix| {
            let mut select =
                db.prepare("SELECT * FROM locks WHERE substr(key, 1, length(?1)) = ?1")?;
            let read = |row: &Row<'_>| Ok((row.get("key")?, Read::new(now(), Some(record(row)?))));
            select.query_map([prefix], read)?.collect::<rusqlite::Result<Vec<_>>>()
        });
        rows.map_ok(|rows| stream::iter(rows).map(Ok)).try_flatten_stream().boxed()
    }
}
