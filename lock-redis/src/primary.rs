//! What a new connection finds out about its server before it trusts it with locks.

use lock_core::StoreError;
use redis::{ConnectionAddr, InfoDict, Value, from_redis_value, pipe};

use crate::{
    RedisConfig,
    config::Kind,
    connections::Connection,
    failure::{explain, replica, unreadable},
};

/// Under the replication `id`, the server was a primary with so many `replicas` from `since` on.
/// A script cannot find that out about a promoted server, and would wait however long ago it was.
#[derive(Clone, Copy)]
pub(crate) struct Primary {
    /// The first 48 bits, which fit a Lua number.
    pub id: u64,
    /// Microseconds on the server's clock.
    pub since: u64,
    pub replicas: u64,
}

impl Primary {
    pub async fn inspect(
        connection: &mut Connection,
        config: &RedisConfig,
        at: &ConnectionAddr,
    ) -> Result<Self, StoreError> {
        let failed = |error| explain(config, at, error);
        let mut questions = pipe();
        // INFO comes first. If the server is promoted after it, the id is stale and goes unused.
        questions.cmd("INFO").cmd("CLIENT").arg(&["LIST", "TYPE", "slave"]).cmd("TIME");
        let answers = connection.send(&questions).await.map_err(failed)?;
        let [info, replicas, time] = answers.try_into().map_err(|_| unreadable())?;
        let info: InfoDict =
            from_redis_value(info.extract_error().map_err(failed)?).map_err(|_| unreadable())?;
        let text = |name| info.get::<String>(name).unwrap_or_default();
        check(config, at, text)?;

        let (seconds, micros): (u64, u64) =
            from_redis_value(time.extract_error().map_err(failed)?).map_err(|_| unreadable())?;
        let ages = replica_ages(replicas);
        // An age may be overstated by a second.
        let age = ages.iter().min().map_or(0, |age| age.saturating_sub(1));
        let id = text("master_replid");
        let id = id.get(..12).and_then(|id| u64::from_str_radix(id, 16).ok());
        Ok(Self {
            id: id.unwrap_or_default(),
            since: seconds.saturating_sub(age).saturating_mul(1_000_000).saturating_add(micros),
            replicas: ages.len() as u64,
        })
    }
}

fn check(
    config: &RedisConfig,
    at: &ConnectionAddr,
    info: impl Fn(&'static str) -> String,
) -> Result<(), StoreError> {
    let refuse = |problem: &str| Err(StoreError::permanent(format!("Redis at {at} {problem}")));
    let policy = info("maxmemory_policy");
    if info("redis_mode") == "sentinel" || info("server_mode") == "sentinel" {
        refuse("is a Sentinel: use a URL such as redis+sentinel://host/mymaster")
    } else if info("cluster_enabled") == "1" && config.kind != Kind::Cluster {
        refuse("is a Cluster node: use the scheme redis+cluster")
    } else if info("role") != "master" {
        Err(replica(config, at))
    } else if policy.starts_with("allkeys") && info("maxmemory") != "0" {
        refuse(&format!(
            "has the maxmemory-policy {policy}, so it may evict a held lock: set noeviction or a \
             volatile-* policy, or use another server"
        ))
    } else if config.restart_wait && info("master_replid").is_empty() {
        refuse("reports no replication id in INFO, so a restart would go unnoticed")
    } else {
        Ok(())
    }
}

/// A promotion closes every replica's connection, so none is older. The user may not be allowed to
/// list them.
fn replica_ages(clients: Value) -> Vec<u64> {
    let clients: String = from_redis_value(clients).unwrap_or_default();
    let age = |line: &str| line.split(' ').find_map(|word| word.strip_prefix("age=")?.parse().ok());
    clients.lines().filter_map(age).collect()
}
