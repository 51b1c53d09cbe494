//! The process that waits for the grant and then becomes the command.
//!
//! Because it exists first, the watchdog knows the process group before the command takes its
//! first step, and the terminal can be handed over before the command reads from it.

use std::{
    ffi::OsString,
    fs,
    io::{self, PipeWriter, Write},
    os::{fd::AsRawFd, unix::process::CommandExt},
    process::Command,
    time::Duration,
};

use fairlock::Token;
use rustix::{
    io::{FdFlags, fcntl_setfd},
    process::Pid,
};
use serde::{Deserialize, Serialize};

use super::{Helper, deadline::now};
use crate::failure::{self, Failure};

#[derive(Serialize, Deserialize)]
struct Permit {
    token: Token,
    until: Duration,
}

/// Holds the starter back. Dropping it makes the starter exit without running the command.
pub struct Gate(PipeWriter);

impl Gate {
    /// Lets the command run, unless the starter hears of it only after `until`.
    pub fn open(mut self, token: Token, until: Duration) -> io::Result<()> {
        self.0.write_all(&serde_json::to_vec(&Permit { token, until })?)
    }
}

/// Gives the starter's id, which is also its process group's.
pub fn spawn(key: &str, command: &[OsString]) -> io::Result<(Pid, Gate)> {
    let (reader, writer) = io::pipe()?;
    fcntl_setfd(&reader, FdFlags::empty())?;
    let mut starter = Helper::Starter.command(reader.as_raw_fd())?;
    let starter = starter.args(command).env("FAIRLOCK_KEY", key).spawn()?;
    Ok((Pid::from_child(&starter), Gate(writer)))
}

pub fn main(gate: i32, mut command: impl Iterator<Item = OsString>) -> Result<u8, Failure> {
    // This ends at least the command itself if the watchdog is killed along with its parent.
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL)).ok();

    // Safe Rust reaches an inherited descriptor only by its path.
    let descriptors = if cfg!(target_os = "linux") { "/proc/self/fd" } else { "/dev/fd" };
    let permit = fs::read(format!("{descriptors}/{gate}"));
    let permit = permit.map_err(Failure::system("wait for the grant"))?;
    nix::unistd::close(gate).ok();
    match serde_json::from_slice::<Permit>(&permit) {
        Ok(Permit { token, until }) if now() < until => {
            let program = command.next().unwrap_or_default();
            let token = token.to_string();
            let source = Command::new(&program).args(command).env("FAIRLOCK_TOKEN", token).exec();
            Err(Failure::Command { program, source })
        }
        _ => Ok(failure::LOST),
    }
}
