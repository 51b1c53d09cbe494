//! The conformance suite on the example backend.

use std::path::PathBuf;

use conformance_tests::{Client, Fixture, Need, Scale, Suite};
use lock_core::{BoxError, async_trait};
use sqlite_example::SqliteLocks;

struct File(PathBuf);

#[async_trait]
impl Fixture for File {
    async fn client(&self) -> Result<Client, BoxError> {
        Ok(Client::start(sqlite_example::store(&self.0)?))
    }

    fn scale(&self) -> Scale {
        let mut scale = Scale::default();
        scale.cycles = 1000;
        scale
    }

    fn offers(&self, need: Need) -> bool {
        matches!(need, Need::Sharing | Need::Detaching | Need::Processes)
    }
}

fn main() -> lock_core::Result<()> {
    // The path is the same in the worker processes that some cases start.
    let path = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("locks.sqlite");
    // Switching a new file to WAL needs it to oneself, so that is done before the cases start.
    SqliteLocks::open(&path)?;
    conformance_tests::run([Suite::new("sqlite", File(path))])
}
