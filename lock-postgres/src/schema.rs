//! Naming, creating and checking the schema.

use std::time::Duration;

use lock_core::{
    Error, Result, StoreError, limits,
    store::{Outcome, Waiting, micros},
};
use sqlx::Row;

use crate::{
    call,
    connections::{Connections, Failure, begin},
};

const FORMAT: i32 = 1;

/// How long a key is unused before its row may go. Its next token is then the time, so this is also
/// how far the server's clock may step back without a token being repeated.
pub(crate) const IDLE: Duration = Duration::from_secs(10);

/// A schema's name, quoted for SQL.
#[derive(Clone, Debug)]
pub(crate) struct Schema(String);

impl Default for Schema {
    fn default() -> Self {
        Self("\"fairlock\"".to_owned())
    }
}

impl Schema {
    pub fn new(name: &str) -> Result<Self> {
        // The name also stands inside the dollar-quoted bodies of functions.
        if !(1..=63).contains(&name.len()) || name.contains(|c: char| c == '$' || c.is_control()) {
            return Err(Error::Invalid(format!(
                "the schema name {name:?} must be 1 to 63 bytes, without `$` or control characters"
            )));
        }
        Ok(Self(format!("\"{}\"", name.replace('"', "\"\""))))
    }

    /// Puts the name into a statement. This comes last, so that it is never taken for a placeholder.
    pub fn fill(&self, sql: &str) -> String {
        sql.replace("{schema}", &self.0)
    }

    pub fn quoted(&self) -> &str {
        &self.0
    }

    pub fn ddl(&self) -> String {
        format!("CREATE SCHEMA IF NOT EXISTS {};\n\n{}", self.0, self.contents())
    }

    fn contents(&self) -> String {
        let mut sql = concat!(include_str!("sql/schema.sql"), "\n", include_str!("sql/apply.sql"))
            .replace("{queue_limit}", &limits::QUEUE_TICKETS.to_string())
            .replace("{idle_micros}", &micros(IDLE).to_string())
            .replace("{far}", &Waiting::FAR.to_string());
        let codes = Outcome::CODES.iter().map(|&(name, code)| (name, code.to_string()));
        for (name, value) in codes.chain(call::KINDS.map(|(name, kind)| (name, kind.to_string()))) {
            sql = sql.replace(&format!("{{{name}}}"), &value);
        }
        self.fill(&sql)
    }

    /// Makes sure that the schema exists in a format that this client knows.
    pub async fn prepare(
        &self,
        connections: &Connections,
        timeout: Duration,
    ) -> Result<(), StoreError> {
        let start = begin(timeout, true);
        let version = || connections.run(self.fill("SELECT version FROM {schema}.format"));
        let rows = match version().await {
            Err(failure) if failure.is_missing_schema() => {
                connections.run(format!("{start} {}", self.create())).await.map_err(|failure| {
                    failure.explained(&format!(
                        "the schema {} is missing, and creating it failed; have its owner run what \
                         `fairlock init --print` prints",
                        self.0
                    ))
                })?;
                version().await
            }
            found => found,
        }?;
        match rows.first().map(|row| row.try_get::<i32, _>(0)).transpose().map_err(Failure::from)? {
            Some(FORMAT) => {}
            found => return Err(StoreError::unknown_format(found.unwrap_or_default(), FORMAT)),
        }
        // A client that lives for one lock gets no later chance to do its share of tidying. This
        // also shows now, and not at the first lock, that the role may write.
        connections.run(self.tidy(timeout, false)).await?;
        Ok(())
    }

    /// The advisory lock makes clients that start together take turns, and the later ones find the
    /// work done. A role may own a schema without the right to create one, so that is tried apart.
    fn create(&self) -> String {
        let name = format!("convert_from(decode('{}', 'hex'), 'UTF8')", hex::encode(&self.0));
        format!(
            "SELECT pg_advisory_xact_lock(x'666169726c6f636b'::bigint);
             DO $create$ BEGIN
                 IF NOT EXISTS (SELECT FROM pg_namespace WHERE oid = to_regnamespace({name})) THEN
                     CREATE SCHEMA {schema};
                 END IF;
                 IF to_regclass({name} || '.format') IS NULL THEN
                     EXECUTE $contents$ {contents} $contents$;
                 END IF;
             END $create$",
            schema = self.0,
            contents = self.contents(),
        )
    }

    pub const TIDY_KEYS: i32 = 1000;

    pub fn tidy(&self, timeout: Duration, continues: bool) -> String {
        format!(
            "{} SELECT {}.tidy({}, {continues})",
            begin(timeout, false),
            self.0,
            Self::TIDY_KEYS
        )
    }
}
