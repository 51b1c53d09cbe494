//! The command's process group, and the job control that a shell would do for it.

use std::{ffi::OsString, io, time::Duration};

use fairlock::Token;
use nix::sys::signal::Signal::{self, *};
use rustix::{
    io::Errno,
    process::{Pid, WaitOptions, test_kill_process_group, wait},
};
use tokio::signal::unix::{self, SignalKind};

use super::{
    Exit,
    signals::{exit_code, send_to_group, send_to_own_group},
    starter::{self, Complaint, Gate},
    terminal::Terminal,
    watchdog::Watchdog,
};
use crate::output::say;

pub struct Job {
    pub watchdog: Watchdog,
    /// The id of the command, and of its group.
    group: Pid,
    gate: Option<Gate>,
    complaint: Complaint,
    terminal: Terminal,
    children: unix::Signal,
    /// Whether the command is stopped until it gets the terminal.
    needs_terminal: bool,
    /// Whether an interrupt came by way of this process.
    interrupted: bool,
    exit: Option<Exit>,
}

impl Job {
    /// Starts the helpers. The command runs only after [`start`](Self::start).
    pub fn prepare(key: &str, command: &[OsString]) -> io::Result<Self> {
        // The command's orphans come to us. Under an init that reaps nothing, as in many
        // containers, they would otherwise stay in the group for ever.
        #[cfg(target_os = "linux")]
        rustix::process::set_child_subreaper(Some(rustix::process::getpid())).ok();
        let children = unix::signal(SignalKind::child())?;
        let (group, gate, complaint) = starter::spawn(key, command)?;
        Ok(Self {
            watchdog: Watchdog::spawn(group)?,
            group,
            gate: Some(gate),
            complaint,
            terminal: Terminal::for_group(group),
            children,
            needs_terminal: false,
            interrupted: false,
            exit: None,
        })
    }

    /// Runs the command, provided that it can begin before `until`.
    pub fn start(&mut self, token: Token, until: Duration) {
        self.offer_terminal();
        if let Some(gate) = self.gate.take() {
            // It fails only if the starter was killed, which then shows as the command's end.
            gate.open(token, until).ok();
        }
    }

    /// Completes when there may be something new for [`poll`](Self::poll).
    pub async fn changed(&mut self) {
        self.children.recv().await;
    }

    /// Takes note of processes that have ended or stopped.
    pub fn poll(&mut self) {
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
            if pid != self.group {
                continue;
            }
            if let Some(signal) = status.stopping_signal() {
                self.on_stop(signal);
            } else if let Some(signal) = status.terminating_signal() {
                self.terminal.restore_modes();
                self.exit = Some(self.exit_for(signal));
            } else if let Some(code) = status.exit_status() {
                if let Some(failure) = self.complaint.read() {
                    say(failure);
                }
                self.exit = Some(Exit::Code(code as u8));
            }
        }
        if self.needs_terminal && self.terminal.lend() {
            self.needs_terminal = false;
            self.signal(SIGCONT);
        }
    }

    fn on_stop(&mut self, signal: i32) {
        if matches!(Signal::try_from(signal), Ok(SIGTTIN | SIGTTOU)) {
            self.needs_terminal = true;
            if !self.terminal.lend() {
                say("the command is waiting for the terminal: bring this job to the foreground");
            }
        } else if self.terminal.take_back() {
            // Ctrl-Z reached only the command, and the shell is waiting for our group to stop.
            send_to_own_group(SIGTSTP);
        }
    }

    fn exit_for(&self, signal: i32) -> Exit {
        match signal == SIGINT as i32 {
            true if self.terminal.is_lent() && !self.interrupted => Exit::Interrupt,
            true => Exit::Signal(SIGINT),
            false => Exit::Code(exit_code(signal)),
        }
    }

    pub fn signal(&mut self, signal: Signal) {
        self.interrupted |= signal == SIGINT;
        send_to_group(self.group, signal);
    }

    /// Gives the terminal back to another process in our group that has asked for it, such as a
    /// pager. Says whether the command had it.
    pub fn yield_terminal(&self) -> bool {
        let had = self.terminal.take_back();
        if had {
            send_to_own_group(SIGCONT);
        }
        had
    }

    pub fn suspend(&mut self) {
        self.signal(SIGTSTP);
        self.terminal.take_back();
    }

    pub fn resume(&mut self) {
        self.offer_terminal();
        self.signal(SIGCONT);
    }

    fn offer_terminal(&mut self) {
        if Terminal::suits_command() {
            self.terminal.lend();
        }
    }

    /// Whether the command itself has ended. It may have left others in its group.
    pub fn has_ended(&self) -> bool {
        self.exit.is_some()
    }

    /// How the command ended, once nothing at all is left in its group.
    pub fn outcome(&mut self) -> Option<Exit> {
        self.exit.take_if(|_| test_kill_process_group(self.group) == Err(Errno::SRCH))
    }
}
