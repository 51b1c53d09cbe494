//! A Temporal worker whose workflows take turns on a resource. See docs/workflows.md.

mod activities;
mod workflow;

use activities::Steps;
use clap::Parser;
use temporalio_client::{Client, ClientOptions, Connection};
use temporalio_sdk::{Runtime, Worker, WorkerOptions};
use workflow::Deploy;

/// Runs `Deploy` workflows from the task queue `deploys`. TEMPORAL_ADDRESS names the server.
#[derive(Parser)]
struct Args {
    /// The lock store
    #[arg(long, env = "FAIRLOCK_URL", hide_env_values = true)]
    url: String,
    /// Take each lock but never tell Temporal, as a worker that dies at the worst moment would
    #[arg(long)]
    hang_after_lock: bool,
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let Args { url, hang_after_lock } = Args::parse();
    let steps = Steps { locks: fairlock::connect(&url).await?, hang_after_lock };

    let runtime = Runtime::from_current_tokio(Default::default())?;
    let (connection, client) = ClientOptions::load_from_config(Default::default())?;
    let client = Client::new(Connection::connect(connection).await?, client)?;
    let options =
        WorkerOptions::new("deploys").register_workflow::<Deploy>()?.register_activities(steps);
    Worker::new(&runtime, client, options.build())?.run().await?;
    Ok(())
}
