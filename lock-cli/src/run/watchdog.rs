//! The process that ends the command's group at the deadline, or at once if its parent dies.
//!
//! It is in a group of its own, so that no signal to the command's group or to its parent's
//! reaches it. It reads deadlines from a socket, and writes a byte there before it acts on one.

use std::{
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Child, Command, Stdio},
    time::Duration,
};

use nix::sys::signal::{SigSet, Signal};
use rustix::process::Pid;

use super::{
    Helper,
    deadline::{Deadline, now},
    signals::send_to_group,
};
use crate::failure::Failure;

/// A timeout does not count time for which the machine is suspended, and the lock's clock does.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// The parent's end. Dropping it makes the watchdog kill the group.
pub struct Watchdog {
    process: Child,
    socket: UnixStream,
    acted: bool,
    /// A shell that kills the group if its input ends without a line. It is another program, so it
    /// survives a `kill -9 $(pidof fairlock)` that takes the watchdog along with its parent.
    backstop: Child,
}

impl Watchdog {
    pub fn spawn(group: Pid) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        let process = Helper::Watchdog
            .command(group.as_raw_pid())?
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        let backstop = Command::new("/bin/sh")
            .args(["-c", "trap '' HUP INT QUIT TERM; read -r line || kill -s KILL -- \"-$0\""])
            .arg(group.as_raw_pid().to_string())
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        Ok(Self { process, socket, acted: false, backstop })
    }

    /// Replaces the deadline. Once the watchdog has sent TERM, KILL can only be brought forward.
    pub fn set(&mut self, deadline: Deadline) -> io::Result<()> {
        self.socket.write_all(format!("{}\n", serde_json::to_string(&deadline)?).as_bytes())
    }

    /// Whether it has begun to end the group. An error means that the watchdog is gone.
    pub fn has_acted(&mut self) -> io::Result<bool> {
        match self.socket.read_exact(&mut [0]) {
            Ok(()) => self.acted = true,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        Ok(self.acted)
    }

    /// Ends the watchdog without a last signal, as the id of an empty group may be given out again.
    pub fn dismiss(mut self) {
        if let Some(mut input) = self.backstop.stdin.take() {
            input.write_all(b"\n").ok();
        }
        // One that is gone has been reaped, so that its own id is no longer ours to signal either.
        if self.has_acted().is_ok() && self.process.kill().is_ok() {
            self.process.wait().ok();
        }
    }
}

pub fn main(group: i32) -> Result<u8, Failure> {
    // A service manager sends TERM to every process, and the command may outlast that.
    SigSet::all().thread_block().map_err(Failure::system("block signals"))?;
    #[cfg(target_os = "linux")]
    rustix::thread::set_name(c"lock-watchdog").ok();
    // To kill(2), group 1 means every process.
    let group = (group > 1).then(|| Pid::from_raw(group)).flatten();
    let group = group.ok_or_else(|| Failure::usage("not a process group"))?;
    let socket = io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from);
    let socket = socket.and_then(|socket| socket.local_addr().map(|_| socket));
    let watched = watch(&socket.map_err(Failure::system("take the watchdog's socket"))?, group);
    send_to_group(group, Signal::SIGKILL);
    watched.map(|()| 0).map_err(Failure::system("read a deadline"))
}

/// Returns once the parent is gone.
fn watch(mut socket: &UnixStream, group: Pid) -> io::Result<()> {
    let (mut reader, mut line) = (BufReader::new(socket), Vec::new());
    let mut deadline = Deadline { term: Duration::MAX, kill: Duration::MAX };
    let (mut termed, mut killed) = (false, false);
    loop {
        let next = match (termed, killed) {
            (false, _) => deadline.term,
            (true, false) => deadline.kill,
            (true, true) => Duration::MAX,
        };
        let sleep = next.saturating_sub(now()).clamp(Duration::from_millis(1), LONGEST_SLEEP);
        socket.set_read_timeout(Some(sleep))?;
        match reader.read_until(b'\n', &mut line) {
            Ok(0) => return Ok(()),
            Ok(_) => {
                let new: Deadline = serde_json::from_slice(&std::mem::take(&mut line))?;
                let kill = if termed { new.kill.min(deadline.kill) } else { new.kill };
                deadline = Deadline { kill, ..new };
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        if !termed && now() >= deadline.term {
            termed = true;
            // The byte goes first, so that the parent knows why the command ended.
            socket.write_all(b"!")?;
            send_to_group(group, Signal::SIGTERM);
            // A stopped process acts on TERM only once it runs.
            if now() < deadline.kill {
                send_to_group(group, Signal::SIGCONT);
            }
        }
        if !killed && now() >= deadline.kill {
            killed = true;
            send_to_group(group, Signal::SIGKILL);
        }
    }
}
