//! The lock table, as a compare-and-set store.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, TryFutureExt, TryStreamExt};
use lock_core::{
    Error, StoreError, async_trait,
    store::{Capabilities, CasStore, Cleanup, Read, Scan, Swap, Tuning, Write},
};
use scylla::statement::prepared::PreparedStatement;

use crate::{
    CassandraConfig, Create, failure,
    link::Link,
    reply::{self, Verdict},
};

/// A contended write can take most of this.
const SHORTEST_LEASE: Duration = Duration::from_secs(1);
/// The server's own timeout for a write.
const SLOW_ANSWER: Duration = Duration::from_secs(2);
/// The server reports its time rounded down to this.
const CLOCK_STEP: Duration = Duration::from_millis(1);
const SCAN_PAGE_ROWS: i32 = 500;

#[derive(Clone)]
pub(crate) struct Table {
    link: Arc<Link>,
    clock_skew: Duration,
    read: PreparedStatement,
    swap: PreparedStatement,
    scan: PreparedStatement,
}

impl Table {
    /// No schema statement is sent unless the table is missing and creating it was asked for.
    pub async fn prepare(link: Arc<Link>, config: &CassandraConfig) -> Result<Self, Error> {
        check_datacenter(&link, config)?;
        let mut table = Self::try_prepare(&link, config).await;
        if table.as_ref().is_err_and(failure::is_about_schema) && config.create != Create::Nothing {
            for statement in config.table.ddl(&config.create) {
                let created = link.session().query_unpaged(statement, ()).await;
                created.map_err(failure::of_statement)?;
            }
            table = Self::try_prepare(&link, config).await;
        }
        table.map_err(|error| match failure::is_about_schema(&error) {
            false => error.into(),
            true => Error::from(StoreError::permanent(format!(
                "the lock table {} is missing or is not fairlock's ({error}). Add `create=table` or \
                 `create=keyspace&replication=3` to the URL, or run: {}",
                config.table,
                config.ddl().trim_end(),
            ))),
        })
    }

    async fn try_prepare(link: &Arc<Link>, config: &CassandraConfig) -> Result<Self, StoreError> {
        let prepare = |cql| link.prepare(config.table.fill(cql));
        let (read, swap, mut scan) = tokio::try_join!(
            prepare(include_str!("cql/read.cql")),
            prepare(include_str!("cql/swap.cql")),
            prepare(include_str!("cql/scan.cql")),
        )?;
        scan.set_page_size(SCAN_PAGE_ROWS);
        Ok(Self { link: link.clone(), clock_skew: config.clock_skew, read, swap, scan })
    }

    /// The same table, through another link.
    pub fn through(&self, link: Arc<Link>) -> Self {
        Self { link, ..self.clone() }
    }
}

fn check_datacenter(link: &Link, config: &CassandraConfig) -> Result<(), Error> {
    let Some(asked) = &config.local_datacenter else { return Ok(()) };
    let cluster = link.session().get_cluster_state();
    let known: std::collections::BTreeSet<_> =
        cluster.get_nodes_info().iter().filter_map(|node| node.datacenter.as_ref()).collect();
    if known.contains(asked) {
        return Ok(());
    }
    Err(Error::Invalid(format!("`local_datacenter` is {asked:?}, but the cluster has {known:?}")))
}

/// A TTL that lasts for at least `duration`. The server counts from the start of the present
/// second, so one more is added.
pub(crate) fn ttl(duration: Duration) -> i32 {
    i32::try_from(duration.as_millis().div_ceil(1000) + 1).unwrap_or(i32::MAX)
}

fn read(version: Option<i64>, state: Option<Vec<u8>>, millis: i64) -> Read<i64> {
    let now = u64::try_from(millis).unwrap_or_default().saturating_mul(1000);
    Read::new(now, reply::record(version, state))
}

#[async_trait]
impl CasStore for Table {
    type Version = i64;

    fn adjust(&self, capabilities: &mut Capabilities, tuning: &mut Tuning) {
        capabilities.leases = SHORTEST_LEASE..=*capabilities.leases.end();
        tuning.slow_answer = SLOW_ANSWER;
    }

    fn cleanup(&self) -> Cleanup {
        Cleanup::ByStore
    }

    fn clock_skew(&self) -> Duration {
        self.clock_skew + CLOCK_STEP
    }

    async fn read(&self, key: &str) -> Result<Read<i64>, StoreError> {
        let rows = self.link.read(&self.read, (key,)).await?;
        let (version, state, now) = rows.first_row().map_err(StoreError::permanent)?;
        Ok(read(version, state, now))
    }

    async fn swap(&self, write: &Write<i64>) -> Result<Swap<i64>, StoreError> {
        let Write { key, expected, state, unique, keep_for, .. } = write;
        let values = (ttl(*keep_for), unique, state, &**key, expected);
        Ok(match self.link.write(&self.swap, values).await? {
            // A refusal that shows our own version is a success that was sent twice.
            Verdict::Refused(found) if found.as_ref().is_none_or(|it| it.version != *unique) => {
                Swap::Refused(found)
            }
            _ => Swap::Applied(*unique),
        })
    }

    /// Keys are hashed, so every row is read whatever the prefix.
    fn scan<'a>(&'a self, prefix: &'a str) -> Scan<'a, i64> {
        let rows = async move {
            let pages = self.link.session().execute_iter(self.scan.clone(), ()).await;
            let rows = pages.map_err(StoreError::transient)?.rows_stream::<(String, _, _, _)>();
            Ok(rows.map_err(StoreError::permanent)?.map_err(StoreError::transient))
        };
        rows.try_flatten_stream()
            .try_filter(move |(key, ..)| std::future::ready(key.starts_with(prefix)))
            .map_ok(|(key, version, state, now)| (key, read(version, state, now)))
            .boxed()
    }
}
