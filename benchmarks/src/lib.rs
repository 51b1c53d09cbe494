//! What the benchmarks and the size check share: the stores that they run on.

use conformance_tests::Relay;
use fairlock::{BoxError, Locks, memory::MemoryStore};

/// A result with any error.
pub type Result<T = ()> = std::result::Result<T, BoxError>;

const SERVERS: [&str; 4] = ["redis", "postgres", "cassandra", "cassandra-cluster"];

/// A store, and the way to it.
#[derive(Clone)]
pub struct Target {
    /// `memory` or a server's name, with `-far` if it is behind the relay.
    pub name: String,
    /// Where clients connect.
    pub url: String,
    memory: MemoryStore,
    _relay: Option<Relay>,
}

impl Target {
    /// The stores in `names`, or with none named, all that are configured.
    pub fn configured(names: &[String]) -> Result<Vec<Self>> {
        let mut all = vec![Self::new("memory", "memory:".to_owned(), None)];
        for name in SERVERS {
            let variable = format!("FAIRLOCK_{}_URL", name.to_uppercase().replace('-', "_"));
            let Ok(url) = std::env::var(variable) else { continue };
            all.push(Self::new(name, url.clone(), None));
            // The driver of a cluster would go round a relay.
            if !name.ends_with("cluster") {
                let (relay, far) = Relay::before(&url.parse()?)?;
                relay.delay(std::time::Duration::from_micros(500));
                all.push(Self::new(&format!("{name}-far"), far.into(), Some(relay)));
            }
        }
        if let Some(missing) = names.iter().find(|&name| all.iter().all(|t| t.name != *name)) {
            return Err(format!("no store called {missing:?} is configured").into());
        }
        all.retain(|target| names.is_empty() || names.contains(&target.name));
        Ok(all)
    }

    fn new(name: &str, url: String, relay: Option<Relay>) -> Self {
        Self { name: name.to_owned(), url, memory: MemoryStore::new(), _relay: relay }
    }

    /// The backend's name.
    pub fn backend(&self) -> &str {
        self.name.split('-').next().unwrap_or_default()
    }

    /// Whether it is behind the relay.
    pub fn is_far(&self) -> bool {
        self.name.ends_with("-far")
    }

    /// A new client, which has been granted a lock: a Redis that has just started first waits.
    pub async fn connect(&self) -> Result<Locks> {
        let locks = match self.backend() {
            "memory" => Locks::new(self.memory.client()),
            _ => fairlock::connect(&self.url).await?,
        };
        fairlock::LockExt::lock(&locks, fresh_prefix()).await?.release().await?;
        Ok(locks)
    }
}

/// The start of keys that no earlier timing has used.
pub fn fresh_prefix() -> String {
    format!("bench/{:08x}/", fastrand::u32(..))
}
