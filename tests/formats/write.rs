//! Writes the scene to the store at a URL, and prints its report. The script `write` runs this.

#[allow(dead_code, reason = "only the tests check")]
mod scene;

use fairlock::{BoxError, cassandra::CassandraConfig};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = std::env::args().nth(1).ok_or("give a store's URL")?;
    print!("{}", scene::write(&fairlock::connect(&url).await?).await?);

    // The test server comes without cqlsh, so its rows are dumped here.
    if let Some(path) = std::env::args().nth(2) {
        let config = CassandraConfig::from_url(url.split('?').next().unwrap_or(&url))?;
        let mut dump = config.ddl().replace("\"fairlock\".", "");
        let select = "SELECT key, version, toJson(state), ttl(state) FROM fairlock.fairlock";
        let rows = config.session().await?.query_unpaged(select, ()).await?.into_rows_result()?;
        for row in rows.rows::<(String, i64, String, i32)>()? {
            let (key, version, state, ttl) = row?;
            let values = format!("$${key}$$, {version}, {}", state.trim_matches('"'));
            dump += &format!(
                "INSERT INTO fairlock (key, version, state) VALUES ({values}) USING TTL {ttl};\n"
            );
        }
        std::fs::write(path, dump)?;
    }
    // Returning would drop the waiters, and they would leave their queues.
    std::process::exit(0)
}
