//! Receiving and sending signals.
//!
//! Signals are blocked and read by a thread, and get no handlers. That keeps their default
//! actions at hand, for stopping and ending this process in the way that a shell expects.

use std::{fs, io, thread};

use nix::sys::signal::{SigSet, Signal, Signal::*, killpg, raise};
use rustix::process::{Pid, getpgrp};
use tokio::sync::mpsc;

/// These go on to the command. Before it runs, they end the wait.
const FORWARDED: [Signal; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];
/// Blocking TTOU also lets this process write to the terminal, and take it, from the background.
const JOB_CONTROL: [Signal; 4] = [SIGTSTP, SIGTTIN, SIGTTOU, SIGWINCH];

pub struct Signals(mpsc::UnboundedReceiver<Signal>);

impl Signals {
    /// Call this before any other thread starts, as threads inherit what is blocked.
    pub fn catch() -> io::Result<Self> {
        let ignored = ignored();
        let forwarded = FORWARDED.into_iter().filter(|&it| ignored & (1 << (it as u32 - 1)) == 0);
        let caught: SigSet = forwarded.chain(JOB_CONTROL).collect();
        caught.thread_block()?;
        let (sender, receiver) = mpsc::unbounded_channel();
        thread::Builder::new()
            .spawn(move || while caught.wait().is_ok_and(|it| sender.send(it).is_ok()) {})?;
        Ok(Self(receiver))
    }

    pub async fn next(&mut self) -> Signal {
        match self.0.recv().await {
            Some(signal) => signal,
            None => std::future::pending().await,
        }
    }

    /// Waits for `work`, unless a signal asks this process to end first.
    pub async fn unless_ended<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Signal> {
        let mut work = std::pin::pin!(work);
        loop {
            tokio::select! {
                biased;
                signal = self.next() => match signal {
                    SIGWINCH => {}
                    SIGTSTP | SIGTTIN | SIGTTOU => act_by_default(signal),
                    _ => return Err(signal),
                },
                done = &mut work => return Ok(done),
            }
        }
    }
}

/// The signals that this process was told to ignore, as by `nohup`, with bit 0 for signal 1. Only
/// Linux shows them to safe Rust.
fn ignored() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or_default()
}

/// Does what a signal would have done. For a stop signal, it returns once this process continues.
pub fn act_by_default(signal: Signal) {
    let only = SigSet::from(signal);
    only.thread_unblock().and_then(|()| raise(signal)).ok();
    only.thread_block().ok();
}

/// Ends this process by a signal. If it survives, as process 1 does, this gives the exit code.
pub fn end_by(signal: Signal) -> u8 {
    // QUIT would dump a core, with the store's password in it.
    if signal != SIGQUIT {
        act_by_default(signal);
    }
    exit_code(signal as i32)
}

/// The code by which shells report a death by this signal.
pub fn exit_code(signal: i32) -> u8 {
    u8::try_from(128 + signal).unwrap_or(u8::MAX)
}

/// A group that is gone needs no signal, and nothing more can be done about one that refuses it.
pub fn send_to_group(group: Pid, signal: Signal) {
    killpg(nix::unistd::Pid::from_raw(group.as_raw_pid()), signal).ok();
}

pub fn send_to_own_group(signal: Signal) {
    send_to_group(getpgrp(), signal);
}
