use benchmarks::Result;
use redis::{IntoConnectionInfo, io::tcp::TcpSettings};
use rslock::{Lock, LockManager};

use super::{LEASE, RETRY};
use crate::measure::Contender;

/// rslock on one server, with TCP_NODELAY, retrying after up to 10 ms in place of its 200.
#[derive(Clone)]
pub struct Rslock(LockManager);

impl Rslock {
    pub fn connect(url: &str) -> Result<Self> {
        let info =
            url.into_connection_info()?.set_tcp_settings(TcpSettings::default().set_nodelay(true));
        let mut manager = LockManager::from_clients(vec![redis::Client::open(info)?]);
        manager.set_retry(u32::MAX, RETRY);
        Ok(Self(manager))
    }
}

impl Contender for Rslock {
    type Held = Lock;

    async fn lock(&self, key: &str) -> Result<Lock> {
        Ok(self.0.lock(key, LEASE).await?)
    }

    async fn unlock(&self, _key: &str, held: Lock) -> Result {
        self.0.unlock(&held).await;
        Ok(())
    }
}
