//! Keeping the command's life inside the lock's.

use std::{fmt::Display, io, time::Duration};

use fairlock::{Error, Guard, Loss};
use nix::sys::signal::Signal::{self, *};

use super::{
    Exit,
    deadline::{Deadline, now},
    job::Job,
    signals::{Signals, act_by_default},
};
use crate::{
    failure::{self, Failure},
    output::say,
    report::roughly,
    stderr,
};

/// How long the processes that a command leaves behind get to finish, or to leave its group.
const SETTLING: Duration = Duration::from_millis(250);
/// How long after KILL a group that is still there is worth a message.
const OVERDUE: Duration = Duration::from_secs(2);
/// How long a suspension waits for its own message. The command is suspended by then.
const NOTICE: Duration = Duration::from_millis(250);
const SHORTEST_TICK: Duration = Duration::from_millis(5);
const LONGEST_TICK: Duration = Duration::from_millis(200);

/// Runs the command, and returns once its group is empty. Only then may the guard be dropped.
pub async fn run(
    job: Job,
    guard: &Guard,
    expiry: Option<Duration>,
    signals: &mut Signals,
) -> Result<Exit, Failure> {
    let start = now();
    let mut supervisor = Supervisor {
        job,
        guard,
        expires: expiry.map_or(Duration::MAX, |expiry| start.saturating_add(expiry)),
        longest: Duration::ZERO,
        deadline: Deadline { term: start, kill: start },
        stage: Stage::Running,
        verdict: None,
    };
    guard.check()?;
    supervisor.follow_renewals().map_err(Failure::system("reach the watchdog"))?;
    supervisor.job.start(guard.token(), supervisor.deadline.term);
    let exit = loop {
        if let Some(exit) = supervisor.step() {
            break exit;
        }
        let (running, tick) = (matches!(supervisor.stage, Stage::Running), supervisor.tick());
        tokio::select! {
            signal = signals.next() => supervisor.on_signal(signal),
            () = supervisor.job.changed() => {}
            () = guard.lost(), if running => {}
            () = tokio::time::sleep(tick) => {}
        }
    };
    supervisor.job.watchdog.dismiss();
    Ok(supervisor.verdict.map_or(exit, Exit::Code))
}

struct Supervisor<'a> {
    job: Job,
    guard: &'a Guard,
    expires: Duration,
    /// The longest validity seen. It stands for the lease, which the backend or expiry may cut.
    longest: Duration,
    /// What the watchdog was last told.
    deadline: Deadline,
    stage: Stage,
    /// The exit code that replaces the command's, if that was cut short.
    verdict: Option<u8>,
}

enum Stage {
    Running,
    /// The command has ended by itself, and left processes in its group.
    Settling,
    /// The deadline is final.
    Ending,
    /// KILL has had no effect.
    Stuck,
}

impl Supervisor<'_> {
    fn step(&mut self) -> Option<Exit> {
        self.job.poll();
        // The lock is looked at after the command and before its outcome, so that an exit code is
        // passed on only if the lock was held throughout.
        if let Err(error) = self.check_lock() {
            self.cut_short(failure::SYSTEM, format_args!("the watchdog is gone ({error})"));
            self.deadline.kill = self.deadline.kill.min(now());
        }
        if let Some(exit) = self.job.outcome() {
            return Some(exit);
        }
        match self.stage {
            Stage::Running if self.job.has_ended() => {
                self.stage = Stage::Settling;
                self.set_deadline(self.deadline.brought_forward(now() + SETTLING)).ok();
            }
            Stage::Ending if now() > self.deadline.kill + OVERDUE => {
                self.stage = Stage::Stuck;
                say("waiting for processes in the command's group that KILL has not ended");
            }
            _ => {}
        }
        // The watchdog does this too, unless it has been stopped or killed.
        if now() >= self.deadline.kill {
            self.job.signal(SIGKILL);
        }
        None
    }

    /// Fails if the watchdog is gone.
    fn check_lock(&mut self) -> io::Result<()> {
        let acted = self.job.watchdog.has_acted()?;
        match (&self.stage, self.guard.check()) {
            (Stage::Running, Err(error)) => {
                // A revoked ticket stays until its lease runs out. No other loss leaves any time.
                let deadline = match error {
                    Error::Lost { loss: Loss::Revoked, .. } => self.deadline.brought_forward(now()),
                    _ => Deadline { term: now(), kill: now() },
                };
                let told = self.set_deadline(deadline);
                self.cut_short(failure::LOST, error);
                told?;
            }
            (Stage::Running, Ok(())) if acted || now() >= self.deadline.term => {
                let slack = self.longest / 8;
                let why = match now() + self.guard.valid_for() + slack >= self.expires {
                    true => "is about to reach its expiry",
                    false => "was not renewed in time",
                };
                let key = self.guard.key();
                self.cut_short(failure::LOST, format_args!("the lock on key {key:?} {why}"));
            }
            (Stage::Running, Ok(())) => self.follow_renewals()?,
            (Stage::Settling, _) if acted => {
                self.stage = Stage::Ending;
                say("ending the processes that the command left in its group");
            }
            _ => {}
        }
        Ok(())
    }

    fn follow_renewals(&mut self) -> io::Result<()> {
        // The clock is read first, so that a pause in between makes the end early and not late.
        let (now, left) = (now(), self.guard.valid_for());
        self.longest = self.longest.max(left);
        let deadline = Deadline::before(now + left, self.longest);
        let moved = deadline.kill > self.deadline.kill + Duration::from_millis(1);
        if moved { self.set_deadline(deadline) } else { Ok(()) }
    }

    fn set_deadline(&mut self, deadline: Deadline) -> io::Result<()> {
        self.deadline = deadline;
        self.job.watchdog.set(deadline)
    }

    fn cut_short(&mut self, code: u8, why: impl Display) {
        if matches!(self.stage, Stage::Running) {
            (self.stage, self.verdict) = (Stage::Ending, Some(code));
            say(format_args!("{why}; ending the command"));
        }
    }

    fn tick(&self) -> Duration {
        match self.stage {
            Stage::Running => (self.longest / 32).clamp(SHORTEST_TICK, LONGEST_TICK),
            Stage::Settling | Stage::Ending => SHORTEST_TICK,
            Stage::Stuck => LONGEST_TICK,
        }
    }

    fn on_signal(&mut self, signal: Signal) {
        match signal {
            SIGTTIN | SIGTTOU if self.job.yield_terminal() => {}
            SIGTSTP | SIGTTIN | SIGTTOU => {
                self.job.suspend();
                let left = roughly(self.deadline.term.saturating_sub(now()));
                say(format_args!(
                    "suspended: the command is ended unless it resumes within {left}"
                ));
                stderr::flush(NOTICE);
                act_by_default(signal);
                // After that, the key may be someone else's, and the command must not run again.
                if now() < self.deadline.kill {
                    self.job.resume();
                }
            }
            SIGHUP | SIGINT | SIGQUIT | SIGTERM => {
                self.job.signal(signal);
                // A stopped command would keep the signal, and the lock, for ever.
                if now() < self.deadline.kill {
                    self.job.signal(SIGCONT);
                }
            }
            _ => self.job.signal(signal),
        }
    }
}
