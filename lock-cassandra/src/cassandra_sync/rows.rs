//! cassandra-sync's table. A row is ours only if its `metadata` is exactly our mark.

use std::{sync::Arc, time::Duration};

use lock_core::{
    StoreError,
    store::{Join, TicketId},
};
use scylla::statement::prepared::PreparedStatement;

use crate::{failure, link::Link, reply, schema::TableName, table::ttl};

/// What a ticket writes in its key's row.
#[derive(Clone)]
pub(super) struct Mark {
    pub metadata: Arc<str>,
    pub lease: Duration,
}

impl Mark {
    pub fn of(join: &Join) -> Self {
        let metadata = Self::prefix(join.id) + join.label.trim_end();
        Self { metadata: metadata.into(), lease: join.lease }
    }

    /// How the metadata of this ticket's row starts.
    pub fn prefix(id: TicketId) -> String {
        format!("fairlock {id} ")
    }
}

#[derive(Clone)]
pub(super) struct Rows {
    pub link: Arc<Link>,
    clock_skew: Duration,
    read: PreparedStatement,
    insert: PreparedStatement,
    renew: PreparedStatement,
    delete: PreparedStatement,
}

impl Rows {
    pub async fn prepare(
        link: Arc<Link>,
        table: &TableName,
        clock_skew: Duration,
    ) -> Result<Self, StoreError> {
        let prepare = |cql| link.prepare(table.fill(cql));
        let prepared = tokio::try_join!(
            prepare(include_str!("../cql/row_read.cql")),
            prepare(include_str!("../cql/row_insert.cql")),
            prepare(include_str!("../cql/row_renew.cql")),
            prepare(include_str!("../cql/row_delete.cql")),
        );
        match prepared {
            Ok((read, insert, renew, delete)) => {
                Ok(Self { link, clock_skew, read, insert, renew, delete })
            }
            // Creating it would hide a misspelt name, and then nobody would be excluded.
            Err(error) if failure::is_about_schema(&error) => Err(StoreError::permanent(format!(
                "{table} is missing or is not cassandra-sync's table ({error}). Set \
                 `cassandra_sync` to the table that the other services lock in"
            ))),
            Err(error) => Err(error),
        }
    }

    /// The row's metadata, if there is a row. A plain read does not disturb its holder's release.
    pub async fn owner(&self, key: &str) -> Result<Option<String>, StoreError> {
        let rows = self.link.read(&self.read, (key,)).await?;
        let row = rows.maybe_first_row::<(Option<String>,)>().map_err(StoreError::permanent)?;
        Ok(row.map(|(metadata,)| metadata.unwrap_or_default()))
    }

    pub async fn insert(&self, key: &str, mark: &Mark) -> Result<bool, StoreError> {
        let (ttl, expiry) = self.lifetime(mark);
        self.link.write(&self.insert, (key, expiry, &*mark.metadata, ttl)).await.map(reply::applied)
    }

    pub async fn renew(&self, key: &str, mark: &Mark) -> Result<bool, StoreError> {
        let ((ttl, expiry), ours) = (self.lifetime(mark), &*mark.metadata);
        self.link.write(&self.renew, (ttl, expiry, ours, key, ours)).await.map(reply::applied)
    }

    pub async fn delete(&self, key: &str, mark: &Mark) -> Result<(), StoreError> {
        self.link.write(&self.delete, (key, &*mark.metadata)).await.map(drop)
    }

    /// The TTL and `expiry_ms`. A guard's validity counts from before the row is written, so a row
    /// that lasts a whole lease on every node's clock outlasts it.
    fn lifetime(&self, mark: &Mark) -> (i32, i64) {
        let ttl = ttl(mark.lease + self.clock_skew);
        (ttl, i64::from(ttl) * 1000)
    }
}
