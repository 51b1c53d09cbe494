//! fairlock's benchmarks. `benchmarks/run` starts the servers and passes its arguments on.

mod chart;
mod compare;
mod features;
mod measure;
mod peers;

use std::{path::PathBuf, time::Duration};

use benchmarks::{Result, Target};
use clap::{Parser, Subcommand};
use lock_core::StoreUrl;
use measure::Workload;

#[derive(Parser)]
#[command(about)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// The stores to use. The default is memory and each whose FAIRLOCK_*_URL is set.
    #[arg(long, global = true, value_delimiter = ',')]
    stores: Vec<String>,
    /// How long each timing lasts.
    #[arg(long, global = true, default_value = "1s", value_parser = StoreUrl::parse_duration)]
    time: Duration,
    /// The client's threads. With 1, the other core is left to the server.
    #[arg(long, global = true, default_value_t = 1)]
    threads: usize,
}

#[derive(Subcommand)]
enum Command {
    /// fairlock and its peers in turn, on the four workloads.
    Peers {
        /// How many timings each median is taken from.
        #[arg(long, default_value_t = 3)]
        runs: usize,
        /// The workloads to run. The default is all.
        #[arg(long, value_delimiter = ',')]
        workloads: Vec<Workload>,
        /// Where to draw the chart, as SVG.
        #[arg(long)]
        chart: Option<PathBuf>,
    },
    /// Everything else that users call.
    Features,
}

fn main() -> Result {
    let arguments = Arguments::parse();
    let mut runtime = match arguments.threads {
        1 => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    runtime.worker_threads(arguments.threads).enable_all().build()?.block_on(async {
        let targets = Target::configured(&arguments.stores)?;
        match arguments.command {
            Command::Peers { runs, workloads, chart } => {
                let rows = compare::run(&targets, &workloads, runs, arguments.time).await?;
                chart.map_or(Ok(()), |path| chart::draw(&path, &rows))
            }
            Command::Features => features::run(&targets, arguments.time).await,
        }
    })
}
