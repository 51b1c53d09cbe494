//! A standard error that nobody reads holds up nothing but the messages.

use std::{
    fs::File,
    io::{Read, Write},
    thread::sleep,
    time::Duration,
};

use rustix::{
    fs::{Mode, OFlags},
    process::Signal,
};

use crate::{
    ending::{Stubborn, relayed},
    scene::{Scene, until},
};

/// A named pipe with no room left. A script writes to it with `2>full`.
struct FullPipe(File);

impl FullPipe {
    fn new(scene: &Scene) -> Self {
        scene.run("mkfifo full").exits(0);
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let pipe = rustix::fs::open(scene.path("full"), flags, Mode::empty());
        let mut pipe = File::from(pipe.unwrap());
        while pipe.write(b".").is_ok() {}
        Self(pipe)
    }

    /// Makes room, and waits for the message that was held up.
    #[track_caller]
    fn gives(&mut self, text: &str) {
        let mut bytes = Vec::new();
        until(&format!("the pipe gives {text:?}"), || {
            self.0.read_to_end(&mut bytes).ok();
            String::from_utf8_lossy(&bytes).contains(text)
        });
    }
}

pub fn a_dropped_connection_is_survived(scene: &Scene) {
    let mut pipe = FullPipe::new(scene);
    let (relay, url) = relayed(scene);
    let holder =
        scene.queue(&format!("{url} --lease 3s -- sh -c 'echo ready >log; sh hold' 2>full"));
    scene.wait_for("log", "ready");
    relay.lose_replies(1);
    sleep(Duration::from_secs(6));
    pipe.gives("warning: store failure");
    scene.free();
    holder.wait().exits(0);
    scene.assert_free();
}

pub fn deadlines_and_signals_go_on(scene: &Scene) {
    let _pipe = FullPipe::new(scene);
    // The stop makes `fairlock` say that the command is waiting for the terminal.
    scene.write("job", "trap 'exit 7' HUP; echo ready >log; kill -TTIN $$");
    let holder = scene.queue("--lease 2s -- sh job 2>full");
    scene.wait_for("log", "ready");
    sleep(Duration::from_secs(4));
    holder.signal(Signal::HUP);
    holder.wait().exits(7);
    scene.assert_free();
}

pub fn a_loss_ends_the_command(scene: &Scene) {
    let _pipe = FullPipe::new(scene);
    // The command gets another standard error, or its shell would block on saying "Terminated".
    let options = "--lease 3s 2>full -- sh -c 'exec \"$@\" 2>/dev/null'";
    let stubborn = Stubborn::running(scene, options, "wait");
    scene.run("fairlock revoke $KEY").exits(0);
    stubborn.ends_first(true).wait().exits(76);
}

pub fn the_key_is_released_and_a_late_reader_is_told(scene: &Scene) {
    let mut pipe = FullPipe::new(scene);
    let holder = scene.queue("--lease 60s -- sh -c 'sleep 60 & sh hold; exit 3' 2>full");
    let successor = scene.queue("-- sh -c 'echo new >log'");
    scene.free();
    scene.wait_for("log", "new");
    pipe.gives("left in its group");
    holder.wait().exits(3);
    successor.wait().exits(0);
}

pub fn a_missing_command_frees_the_key(scene: &Scene) {
    let _pipe = FullPipe::new(scene);
    scene.run("fairlock run $KEY -- no-such-program 2>full").exits(127);
    scene.assert_free();
}
