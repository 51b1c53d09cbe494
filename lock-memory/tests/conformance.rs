//! The conformance suite on the memory backend.

use std::sync::Arc;

use conformance_tests::{Client, Fixture, Need, Stored, Suite};
use lock_core::{Backend, BoxError, async_trait, prelude::*, store::Store};
use lock_memory::MemoryStore;

struct Memory(MemoryStore);

#[async_trait]
impl Fixture for Memory {
    async fn client(&self) -> Result<Client, BoxError> {
        let client = self.0.client();
        Ok(Client::new(client.clone(), move |severed| client.set_reachable(!severed)))
    }

    async fn store(&self) -> Result<Arc<dyn Store>, BoxError> {
        Ok(self.0.clone().open().await?.into_store())
    }

    fn offers(&self, need: Need) -> bool {
        matches!(need, Need::Sharing | Need::Detaching | Need::Inspection | Need::Stores)
    }

    async fn stored(&self, prefix: &str) -> Result<Vec<Stored>, BoxError> {
        let keys = self.0.stored_keys().into_iter().filter(|key| key.starts_with(prefix));
        Ok(keys.map(Stored::new).collect())
    }

    /// The store sweeps as it grows, and not by the clock.
    async fn hasten_cleanup(&self, prefix: &str) -> Result<(), BoxError> {
        let keys = (0..2048).map(|n| format!("growth/{prefix}{n}"));
        Ok(self.0.client().lock_all(keys).await?.release().await?)
    }
}

fn main() {
    conformance_tests::count_allocations!();
    conformance_tests::run([Suite::new("memory", Memory(MemoryStore::new()))]);
}
