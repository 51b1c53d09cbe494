//! Two workers ask for one lock at once, and each works for five seconds.
//!
//! `cargo run --example two_workers` needs no server. To use one, add its feature and URL:
//! `cargo run --example two_workers --features postgres postgres://localhost/app`.

use std::time::{Duration, Instant};

use fairlock::prelude::*;

#[tokio::main]
async fn main() -> std::process::ExitCode {
    let url = std::env::args().nth(1).unwrap_or_else(|| "memory:".to_owned());
    match run(&url).await {
        Ok(()) => std::process::ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            std::process::ExitCode::FAILURE
        }
    }
}

async fn run(url: &str) -> fairlock::Result<()> {
    let locks = fairlock::connect(url).await?;
    let started = Instant::now();
    let worker = async |name: &str| {
        let guard = locks.lock(Request::new("two-workers").metadata(name)).await?;
        println!("{name} holds the lock, with token {}", guard.token());
        tokio::time::sleep(Duration::from_secs(5)).await;
        guard.release().await?;
        println!("{name} finished at {} ms", started.elapsed().as_millis());
        Ok(())
    };
    tokio::try_join!(worker("worker 1"), worker("worker 2")).map(drop)
}
