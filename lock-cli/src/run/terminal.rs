//! Lending the terminal to the command's process group.

use std::{
    fs::File,
    io::{self, IsTerminal},
};

use rustix::{
    process::{Pid, getpgrp},
    termios::{OptionalActions, Termios, tcgetattr, tcgetpgrp, tcsetattr, tcsetpgrp},
};

/// The controlling terminal, if there is one. Dropping this takes it back from the command.
pub struct Terminal {
    device: Option<File>,
    command: Pid,
    /// The modes that it had when it was first lent.
    modes: Option<Termios>,
}

impl Terminal {
    pub fn for_group(command: Pid) -> Self {
        Self { device: File::open("/dev/tty").ok(), command, modes: None }
    }

    /// Whether the command is plainly the one that the user talks to. In a pipeline, or behind a
    /// script's `&`, others share our group's terminal, so the command gets it only when it asks.
    pub fn suits_command() -> bool {
        io::stdin().is_terminal() && io::stdout().is_terminal()
    }

    pub fn is_lent(&self) -> bool {
        self.device.as_ref().is_some_and(|device| tcgetpgrp(device) == Ok(self.command))
    }

    /// Says whether the command has the terminal now. A background job has none to lend.
    pub fn lend(&mut self) -> bool {
        let modes = self.device.as_ref().and_then(|device| tcgetattr(device).ok());
        let lent = self.pass(getpgrp(), self.command) || self.is_lent();
        self.modes = self.modes.take().or(modes.filter(|_| lent));
        lent
    }

    /// Undoes the raw mode of a command that was killed. A shell does so only for its own child.
    pub fn restore_modes(&self) {
        if let (Some(device), Some(modes), true) = (&self.device, &self.modes, self.is_lent()) {
            tcsetattr(device, OptionalActions::Now, modes).ok();
        }
    }

    /// Says whether the command had the terminal.
    pub fn take_back(&self) -> bool {
        self.pass(self.command, getpgrp())
    }

    fn pass(&self, from: Pid, to: Pid) -> bool {
        let passed = |device| tcgetpgrp(device) == Ok(from) && tcsetpgrp(device, to).is_ok();
        self.device.as_ref().is_some_and(passed)
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.take_back();
    }
}
