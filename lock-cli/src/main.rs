//! The `fairlock` command: flock(1) for a fleet.

#[cfg(not(unix))]
compile_error!("the fairlock command needs Unix process groups; the library runs elsewhere too");

mod args;
mod failure;
mod inspect;
mod output;
mod report;
mod run;
mod stderr;
mod store;

use std::process::ExitCode;

use args::{Action, Args};
use clap::CommandFactory;
use failure::Failure;

fn main() -> ExitCode {
    let ended = run::Helper::play().unwrap_or_else(|| args::parse().and_then(perform));
    let code = ended.unwrap_or_else(|failure| failure.report());
    stderr::finish();
    ExitCode::from(code)
}

/// Gives the exit code.
fn perform(Args { url, action }: Args) -> Result<u8, Failure> {
    output::show_warnings();
    let store = || store::Store::at(url);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(Failure::system("start a runtime"))?;
    let ended = runtime.block_on(async {
        match action {
            Action::Run(args) => return run::run(&store()?, &args).await,
            Action::Status { key, format } => inspect::status(&store()?, &key, format).await?,
            Action::List { prefix, format } => {
                inspect::list(&store()?, &prefix.unwrap_or_default(), format).await?;
            }
            Action::Revoke { key, token } => inspect::revoke(&store()?, &key, token).await?,
            Action::Init { print: true } => output::print(store()?.schema()?)?,
            Action::Init { print: false } => store()?.init().await?,
            Action::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Args::command(), "fairlock", &mut script);
                output::print(script)?;
            }
        }
        Ok(0)
    });
    // Dropping the runtime would wait for a name lookup that hangs.
    runtime.shutdown_background();
    ended
}
