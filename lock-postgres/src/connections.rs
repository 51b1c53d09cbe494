//! Connections, and what their failures mean.
//!
//! Everything goes as one simple-protocol message with its settings in front. That is one round
//! trip and one transaction, needs no session state, and so works through a transaction pooler.

use std::time::Duration;

use lock_core::StoreError;
use parking_lot::Mutex;
use sqlx::{
    AssertSqlSafe, ConnectOptions, PgConnection,
    postgres::{PgConnectOptions, PgRow},
};

/// Idle connections. Callers bound how many are in use at once.
pub(crate) struct Connections {
    pub options: PgConnectOptions,
    idle: Mutex<Vec<PgConnection>>,
}

impl Connections {
    pub fn new(options: PgConnectOptions) -> Self {
        Self { options, idle: Mutex::default() }
    }

    /// Runs statements in which users' text stands only as hexadecimal or a quoted name. If the
    /// future is dropped or fails, so is the connection.
    pub async fn run(&self, sql: String) -> Result<Vec<PgRow>, Failure> {
        let idle = self.idle.lock().pop();
        let mut connection = match idle {
            Some(connection) => connection,
            None => self.options.connect().await?,
        };
        let rows = sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(&mut connection).await;
        let rows = rows.map_err(Failure::from);
        match &rows {
            Ok(_) => self.idle.lock().push(connection),
            Err(failure) if failure.is_lock_timeout() => {}
            // Whatever broke this one, such as a restart, has most likely broken the others.
            Err(_) => self.idle.lock().clear(),
        }
        rows
    }
}

/// Starts a transaction that does not depend on the database's defaults. The server gives up on it
/// when the client does, so that an abandoned call holds no rows.
pub(crate) fn begin(timeout: Duration, durable: bool) -> String {
    let (millis, commit) = (timeout.as_millis().max(2), if durable { "on" } else { "off" });
    format!(
        "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL synchronous_commit = {commit}; \
         SET LOCAL statement_timeout = {millis}; SET LOCAL lock_timeout = {millis};"
    )
}

#[derive(Debug)]
pub(crate) struct Failure(sqlx::Error);

impl Failure {
    fn has_code(&self, prefixes: &[&str]) -> bool {
        let code = self.0.as_database_error().and_then(|error| error.code());
        code.is_some_and(|code| prefixes.iter().any(|prefix| code.starts_with(prefix)))
    }

    pub fn is_lock_timeout(&self) -> bool {
        self.has_code(&["55P03"])
    }

    pub fn is_missing_schema(&self) -> bool {
        self.has_code(&["3F000", "42P01", "42883", "42704"])
    }

    /// A read-only server counts as passing, because that is how a failover looks.
    fn is_permanent(&self) -> bool {
        use sqlx::Error::{ColumnDecode, Configuration, Decode, Tls};
        // Data, authorization, unknown database or schema, and syntax or access rule.
        self.has_code(&["22", "28", "3D", "3F", "42"])
            || matches!(self.0, Configuration(_) | Tls(_) | Decode(_) | ColumnDecode { .. })
    }

    pub fn explained(self, explanation: &str) -> StoreError {
        let make = if self.is_permanent() { StoreError::permanent } else { StoreError::transient };
        make(format!("{explanation}: {}", self.0))
    }
}

impl From<sqlx::Error> for Failure {
    fn from(error: sqlx::Error) -> Self {
        Self(error)
    }
}

impl From<Failure> for StoreError {
    fn from(failure: Failure) -> Self {
        match failure.is_permanent() {
            true if failure.is_missing_schema() => {
                failure.explained("fairlock's schema is gone or incomplete; run `fairlock init`")
            }
            true => Self::permanent(failure.0),
            false => Self::transient(failure.0),
        }
    }
}
