//! A holder stalls between checking its guard and writing, and its token stops the late write.
//!
//! `cargo run --example fenced_write --features postgres postgres://localhost/app`

use std::time::Duration;

use fairlock::{
    BoxError, Token,
    postgres::{PostgresLocks, sqlx},
    prelude::*,
};

/// The row remembers the highest token that has written it, and refuses any lower one.
async fn write(pool: &sqlx::PgPool, token: Token, author: &str) -> Result<bool, BoxError> {
    let written = sqlx::query("UPDATE report SET author = $1, fence = $2 WHERE fence <= $2")
        .bind(author)
        .bind(i64::try_from(token.get())?)
        .execute(pool)
        .await?;
    let accepted = written.rows_affected() == 1;
    println!(
        "{author}'s write with token {token} was {}",
        if accepted { "accepted" } else { "refused" }
    );
    Ok(accepted)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = std::env::args().nth(1).ok_or("give a postgres:// URL as the argument")?;
    // One connection, because the table is a temporary one.
    let pool = sqlx::postgres::PgPoolOptions::new().max_connections(1).connect(&url).await?;
    sqlx::raw_sql("CREATE TEMP TABLE report AS SELECT '' AS author, 0::bigint AS fence")
        .execute(&pool)
        .await?;
    let (a, b) = (PostgresLocks::from_pool(&pool).await?, PostgresLocks::from_pool(&pool).await?);

    let slow = a.lock(Request::new("report").expiry(Duration::from_secs(1))).await?;
    slow.check()?;
    println!("A holds the lock, has checked its guard, and stalls just before its write");

    let next = b.lock("report").await?;
    println!("A's time has run out, and B holds the lock");
    let fresh = write(&pool, next.token(), "B").await?;
    let stale = write(&pool, slow.token(), "A").await?;
    next.release().await?;
    if fresh && !stale { Ok(()) } else { Err("the fence did not hold".into()) }
}
