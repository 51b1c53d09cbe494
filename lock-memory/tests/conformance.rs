//! The conformance suite on the memory backend.

use conformance_tests::{Client, Fixture, Suite};
use lock_core::{BoxError, async_trait};
use lock_memory::MemoryStore;

struct Memory(MemoryStore);

#[async_trait]
impl Fixture for Memory {
    async fn client(&self) -> Result<Client, BoxError> {
        let client = self.0.client();
        Ok(Client::new(client.clone(), move |severed| client.set_reachable(!severed)))
    }
}

fn main() {
    conformance_tests::run([Suite::new("memory", Memory(MemoryStore::new()))]);
}
