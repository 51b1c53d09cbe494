//! The conformance suite on the example backend.

use std::{path::PathBuf, sync::Arc};

use conformance_tests::{Client, Fixture, Need, Scale, Stored, Suite};
use lock_core::{
    BoxError, async_trait,
    limits::LONGEST_LEASE,
    store::{Store, micros},
};
use rusqlite::Connection;
use sqlite_example::SqliteLocks;

struct File(PathBuf);

impl File {
    /// Each row's key and state.
    fn rows(&self, prefix: &str) -> rusqlite::Result<Vec<(String, Vec<u8>)>> {
        let db = Connection::open(&self.0)?;
        let mut select = db.prepare("SELECT key, state FROM locks WHERE instr(key, ?) = 1")?;
        select.query_map([prefix], |row| row.try_into())?.collect()
    }
}

#[async_trait]
impl Fixture for File {
    async fn client(&self) -> Result<Client, BoxError> {
        Ok(Client::start(sqlite_example::store(&self.0)?))
    }

    async fn store(&self) -> Result<Arc<dyn Store>, BoxError> {
        Ok(Arc::new(sqlite_example::store(&self.0)?))
    }

    fn scale(&self) -> Scale {
        let mut scale = Scale::default();
        scale.cycles = 1000;
        scale.cached_per_key = 512;
        scale
    }

    fn offers(&self, need: Need) -> bool {
        matches!(
            need,
            Need::Sharing | Need::Detaching | Need::Processes | Need::Inspection | Need::Stores
        )
    }

    async fn stored(&self, prefix: &str) -> Result<Vec<Stored>, BoxError> {
        Ok(self.rows(prefix)?.into_iter().map(|(key, _)| Stored::new(key)).collect())
    }

    /// A record is kept for the longest lease, so this makes each that much older, and then tidies
    /// as the engine would. The time until which it is kept comes straight after its format.
    async fn hasten_cleanup(&self, prefix: &str) -> Result<(), BoxError> {
        let db = Connection::open(&self.0)?;
        for (key, state) in self.rows(prefix)? {
            let ((format, keep_until), rest): ((u8, u64), _) = postcard::take_from_bytes(&state)?;
            let start = postcard::to_stdvec(&(format, keep_until - micros(LONGEST_LEASE)))?;
            db.execute("UPDATE locks SET state = ? WHERE key = ?", ([&start, rest].concat(), key))?;
        }
        let store = sqlite_example::store(&self.0)?;
        store.tuning().tidy_every.ok_or("the engine would never tidy this store")?;
        Ok(store.tidy().await?)
    }
}

fn main() -> lock_core::Result<()> {
    // The path is the same in the worker processes that some cases start.
    let path = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("locks.sqlite");
    // Switching a new file to WAL needs it to oneself, so that is done before the cases start.
    SqliteLocks::open(&path)?;
    conformance_tests::count_allocations!();
    conformance_tests::run([Suite::new("sqlite", File(path))])
}
