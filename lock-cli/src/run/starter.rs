//! The process that waits for the grant and then becomes the command.
//!
//! Because it exists first, the watchdog knows the process group before the command takes its
//! first step, and the terminal can be handed over before the command reads from it.

use std::{
    ffi::OsString,
    fs::{self, File},
    io::{self, PipeReader, PipeWriter, Read, Write},
    os::{fd::AsRawFd, unix::process::CommandExt},
    process::Command,
    time::Duration,
};

use fairlock::Token;
use rustix::{
    io::{Errno, FdFlags, fcntl_setfd},
    process::Pid,
};
use serde::{Deserialize, Serialize};

use super::{Helper, deadline::now};
use crate::{
    failure::{self, Failure},
    stderr,
};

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

/// Why the command could not be run. The starter does not print that itself, as the key would stay
/// held for as long as standard error is blocked.
pub struct Complaint {
    program: OsString,
    errno: PipeReader,
}

impl Complaint {
    /// Call this only once the starter has exited. Nothing else has the pipe, so it cannot block.
    pub fn read(&mut self) -> Option<Failure> {
        let mut errno = [0; 4];
        self.errno.read_exact(&mut errno).ok()?;
        let source = io::Error::from_raw_os_error(i32::from_ne_bytes(errno));
        Some(Failure::Command { program: self.program.clone(), source })
    }
}

/// Gives the starter's id, which is also its process group's.
pub fn spawn(key: &str, command: &[OsString]) -> io::Result<(Pid, Gate, Complaint)> {
    let ((their_gate, gate), (errno, their_errno)) = (io::pipe()?, io::pipe()?);
    fcntl_setfd(&their_gate, FdFlags::empty())?;
    fcntl_setfd(&their_errno, FdFlags::empty())?;
    let mut starter = Helper::Starter.command(their_gate.as_raw_fd())?;
    starter.arg(their_errno.as_raw_fd().to_string());
    let starter = starter.args(command).env("FAIRLOCK_KEY", key).spawn()?;
    let program = command.first().cloned().unwrap_or_default();
    Ok((Pid::from_child(&starter), Gate(gate), Complaint { program, errno }))
}

pub fn main(
    gate: i32,
    errno: i32,
    mut command: impl Iterator<Item = OsString>,
) -> Result<u8, Failure> {
    // This ends at least the command itself if the watchdog is killed along with its parent.
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL)).ok();

    let (permit, mut errno) = wait(gate, errno).map_err(|error| {
        // There is no way to tell the parent.
        stderr::detach().ok();
        Failure::system("wait for the grant")(error)
    })?;
    match serde_json::from_slice::<Permit>(&permit) {
        Ok(Permit { token, until }) if now() < until => {
            let program = command.next().unwrap_or_default();
            let token = token.to_string();
            let source = Command::new(&program).args(command).env("FAIRLOCK_TOKEN", token).exec();
            let number = source.raw_os_error().unwrap_or(Errno::INVAL.raw_os_error());
            errno.write_all(&number.to_ne_bytes()).ok();
            Ok(Failure::Command { program, source }.code())
        }
        _ => Ok(failure::LOST),
    }
}

/// Gives what came through the gate, and a copy of `errno` that the command does not inherit.
fn wait(gate: i32, errno: i32) -> io::Result<(Vec<u8>, File)> {
    // Safe Rust reaches an inherited descriptor only by its path.
    let descriptors = if cfg!(target_os = "linux") { "/proc/self/fd" } else { "/dev/fd" };
    let copy = File::options().write(true).open(format!("{descriptors}/{errno}"))?;
    let permit = fs::read(format!("{descriptors}/{gate}"))?;
    for inherited in [gate, errno] {
        nix::unistd::close(inherited).ok();
    }
    Ok((permit, copy))
}
