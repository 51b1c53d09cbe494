//! Running this program again, as one of the helper processes.

use std::{env, ffi::OsString, io, os::unix::process::CommandExt, process::Command, str::FromStr};

use super::{starter, watchdog};
use crate::failure::Failure;

#[derive(Clone, Copy)]
pub enum Helper {
    Starter,
    Watchdog,
}

impl Helper {
    /// If this process is a helper, does its work and gives its exit code.
    pub fn play() -> Option<Result<u8, Failure>> {
        let mut args = env::args_os().skip(1);
        let flag = args.next()?;
        let helper = [Self::Starter, Self::Watchdog].into_iter().find(|it| flag == it.flag())?;
        let number = parse(args.next())?;
        Some(match helper {
            Self::Starter => starter::main(number, parse(args.next())?, args),
            Self::Watchdog => watchdog::main(number),
        })
    }

    /// A command that starts the helper in a process group of its own.
    pub(super) fn command(self, number: i32) -> io::Result<Command> {
        // This path stays good when an upgrade replaces the file.
        let mut command = match cfg!(target_os = "linux") {
            true => Command::new("/proc/self/exe"),
            false => Command::new(env::current_exe()?),
        };
        // Under our name, the watchdog would die with us at a `pkill -9 -f fairlock`.
        command.arg0("lock-helper").arg(self.flag()).arg(number.to_string()).process_group(0);
        Ok(command)
    }

    fn flag(self) -> &'static str {
        match self {
            Self::Starter => "--internal-starter",
            Self::Watchdog => "--internal-watchdog",
        }
    }
}

fn parse<T: FromStr>(argument: Option<OsString>) -> Option<T> {
    argument?.to_str()?.parse().ok()
}
