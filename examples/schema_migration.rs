//! Five processes start together, and a Cassandra schema change is applied exactly once.
//!
//! ```sh
//! eval "$(scripts/servers start cassandra)"
//! cargo run --example schema_migration --features cassandra
//! ```

use std::{env, process::Stdio, time::Duration};

use fairlock::{
    BoxError,
    cassandra::{CassandraConfig, CassandraLocks, scylla::client::session::Session},
    prelude::*,
};
use tokio::process::Command;

const PROCESSES: usize = 5;
const APPLIED: &str = "added the column";

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = env::var("FAIRLOCK_CASSANDRA_URL")
        .map_err(|_| "set FAIRLOCK_CASSANDRA_URL to cassandra://HOST/KEYSPACE")?;
    let config = CassandraConfig::from_url(&url)?;
    // The first process is alone, so it is the one that creates the lock table if the URL asks.
    let locks = CassandraLocks::open(config.clone()).await?;
    let session = config.session().await?;
    match env::args().nth(1) {
        Some(table) => start_service(&locks, &session, &table).await,
        None => deploy(&session).await,
    }
}

/// What each instance of a service does as it starts.
async fn start_service(
    locks: &CassandraLocks,
    session: &Session,
    table: &str,
) -> Result<(), BoxError> {
    let request = Request::new(format!("schema/{table}")).timeout(Duration::from_secs(120));
    let migrate = async |_: &Guard| -> Result<_, BoxError> {
        // The look and the change are both under the lock, and so is the wait for every node to
        // learn of the change, which the driver does before it returns.
        let rows = session.query_unpaged(format!("SELECT * FROM {table} LIMIT 1"), ()).await?;
        if rows.into_rows_result()?.column_specs().get_by_name("email").is_some() {
            return Ok("found the column there");
        }
        session.query_unpaged(format!("ALTER TABLE {table} ADD email text"), ()).await?;
        Ok(APPLIED)
    };
    println!("process {} {}", std::process::id(), locks.with_lock(request, migrate).await?);
    Ok(())
}

/// Sets up a table in its old form, starts the services, and counts who changed it.
async fn deploy(session: &Session) -> Result<(), BoxError> {
    let table = format!("example_users_{}", std::process::id());
    session.query_unpaged(format!("CREATE TABLE {table} (id uuid PRIMARY KEY)"), ()).await?;
    let mut service = Command::new(env::current_exe()?);
    service.arg(&table).stdout(Stdio::piped());
    let services = (0..PROCESSES).map(|_| service.spawn()).collect::<Result<Vec<_>, _>>()?;
    let (mut applied, mut failed) = (0, 0);
    for service in services {
        let output = service.wait_with_output().await?;
        let said = String::from_utf8(output.stdout)?;
        print!("{said}");
        applied += usize::from(said.contains(APPLIED));
        failed += usize::from(!output.status.success());
    }
    session.query_unpaged(format!("DROP TABLE {table}"), ()).await?;
    if (applied, failed) != (1, 0) {
        return Err(format!("{applied} processes applied the change, and {failed} failed").into());
    }
    println!("the change was applied once");
    Ok(())
}
