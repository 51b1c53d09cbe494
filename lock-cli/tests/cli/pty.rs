//! An interactive shell on a pseudo-terminal.

use std::{
    env,
    fs::File,
    io::{self, Read, Write},
    os::unix::process::CommandExt,
    process::{Child, Command},
    sync::{Arc, Mutex},
    thread,
};

use rustix::{
    fs::{Mode, OFlags},
    io::{FdFlags, fcntl_setfd},
    process::{ioctl_tiocsctty, setsid},
    pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt},
};

use crate::scene::{Scene, until};

const SESSION: &str = "--become-session";

/// Safe Rust cannot act between fork and exec, so the test binary runs again to set up a session.
pub fn become_session_if_asked() {
    if env::args().nth(1).as_deref() == Some(SESSION) {
        setsid().unwrap();
        ioctl_tiocsctty(io::stdin()).unwrap();
        // A test run that was started in the background has inherited an ignored SIGINT.
        let shell = ["--default-signal", "bash", "--norc", "--noediting", "-i"];
        panic!("{}", Command::new("env").args(shell).exec());
    }
}

pub struct Shell {
    process: Child,
    keyboard: File,
    unread: Arc<Mutex<String>>,
}

impl Shell {
    pub fn open(scene: &Scene) -> Self {
        let master = File::from(openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap());
        fcntl_setfd(&master, FdFlags::CLOEXEC).unwrap();
        grantpt(&master).and_then(|()| unlockpt(&master)).unwrap();
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let device = rustix::fs::open(ptsname(&master, []).unwrap(), flags, Mode::empty()).unwrap();
        let end = || device.try_clone().unwrap();
        let mut shell = scene.command(env::current_exe().unwrap());
        shell.arg(SESSION).env("HISTFILE", "").stdin(end()).stdout(end()).stderr(end());

        let unread = Arc::new(Mutex::new(String::new()));
        let (mut screen, text) = (master.try_clone().unwrap(), unread.clone());
        thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(count @ 1..) = screen.read(&mut bytes) {
                *text.lock().unwrap() += &String::from_utf8_lossy(&bytes[..count]);
            }
        });
        let mut shell = Self { process: shell.spawn().unwrap(), keyboard: master, unread };
        // With no echo, everything on the screen is output. The prompt shows the last exit code.
        shell.press("stty -echo; PS1='[exit $?]'\n").shows("[exit 0]");
        shell
    }

    pub fn press(&mut self, keys: &str) -> &mut Self {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        self
    }

    /// Waits for text that comes after whatever was last waited for.
    #[track_caller]
    pub fn shows(&mut self, text: &str) -> &mut Self {
        until(&format!("the terminal shows {text:?}"), || {
            let mut unread = self.unread.lock().unwrap();
            unread.find(text).map(|at| unread.replace_range(..at + text.len(), "")).is_some()
        });
        self
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("the terminal shows: {:?}", self.unread.lock().unwrap());
        }
        // The terminal's jobs get a hangup when its session leader dies.
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}
