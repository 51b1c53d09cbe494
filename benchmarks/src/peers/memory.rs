use std::{collections::HashMap, sync::Arc};

use benchmarks::Result;
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::measure::Contender;

/// A map of tokio mutexes. It never forgets a key, which spares it all allocation after the first use.
#[derive(Clone, Default)]
pub struct Mutexes(Arc<parking_lot::Mutex<HashMap<String, Arc<Mutex<()>>>>>);

impl Contender for Mutexes {
    type Held = OwnedMutexGuard<()>;

    async fn lock(&self, key: &str) -> Result<Self::Held> {
        let known = self.0.lock().get(key).cloned();
        let mutex =
            known.unwrap_or_else(|| self.0.lock().entry(key.to_owned()).or_default().clone());
        Ok(mutex.lock_owned().await)
    }

    async fn unlock(&self, _key: &str, _held: Self::Held) -> Result {
        Ok(())
    }
}
