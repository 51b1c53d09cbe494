//! A store that can be cut off, for a backend whose connections no relay can stand before.

use std::sync::Arc;

use lock_core::{
    StoreError, async_trait,
    store::{Batch, Capabilities, ClientId, Reply, ServerId, Snapshot, Store, Tuning, Wakeups},
};
use tokio::sync::watch;

pub(crate) struct Severable {
    pub store: Arc<dyn Store>,
    pub severed: watch::Sender<bool>,
}

fn unreachable() -> StoreError {
    StoreError::transient("the store is unreachable (simulated outage)")
}

impl Severable {
    fn reach(&self) -> Result<&dyn Store, StoreError> {
        if *self.severed.borrow() { Err(unreachable()) } else { Ok(&*self.store) }
    }
}

#[async_trait]
impl Store for Severable {
    fn capabilities(&self) -> Capabilities {
        self.store.capabilities()
    }

    fn tuning(&self) -> Tuning {
        self.store.tuning()
    }

    fn server_of(&self, key: &str) -> ServerId {
        self.store.server_of(key)
    }

    async fn apply(&self, batch: &Batch) -> Result<Vec<Reply>, StoreError> {
        self.reach()?.apply(batch).await
    }

    async fn queue(&self, key: &str) -> Result<Snapshot, StoreError> {
        self.reach()?.queue(key).await
    }

    async fn queues(&self, prefix: &str) -> Result<Vec<Snapshot>, StoreError> {
        self.reach()?.queues(prefix).await
    }

    async fn listen(&self, client: ClientId, wakeups: &Wakeups) -> Result<(), StoreError> {
        let mut severed = self.severed.subscribe();
        tokio::select! {
            biased;
            _ = severed.wait_for(|&severed| severed) => Err(unreachable()),
            ended = self.store.listen(client, wakeups) => ended,
        }
    }

    async fn tidy(&self) -> Result<(), StoreError> {
        self.reach()?.tidy().await
    }
}
