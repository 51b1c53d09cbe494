//! What the tables hold, for the suite's inspection.

use conformance_tests::Stored;
use lock_core::BoxError;
use lock_postgres::sqlx::{self, Connection, PgConnection, Row, postgres::PgConnectOptions};

pub async fn rows(url: String, prefix: String) -> Result<Vec<Stored>, BoxError> {
    // A pooler refuses that setting, and may not keep a prepared statement.
    let options = url.parse::<PgConnectOptions>()?.extra_float_digits(None);
    let mut connection = PgConnection::connect_with(&options).await?;
    let sql = "SELECT key FROM fairlock.keys UNION ALL SELECT key FROM fairlock.tickets";
    let mut stored = Vec::new();
    for row in sqlx::raw_sql(sql).fetch_all(&mut connection).await? {
        let key = String::from_utf8(row.try_get(0)?)?;
        stored.extend(key.starts_with(&prefix).then(|| Stored::new(key)));
    }
    connection.close().await?;
    Ok(stored)
}
