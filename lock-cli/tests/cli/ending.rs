//! However a hold ends, the command's whole process group ends before a successor starts.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use conformance_tests::Relay;
use rustix::process::Signal;
use url::Url;

use crate::scene::{Process, Scene, until};

/// A process that keeps writing to the log, and only takes note of TERM.
pub const WRITER: &str = "trap 'echo term >>log' TERM; echo $$ >writer.pid
    for _ in $(seq 3000); do echo old >>log; sleep 0.01; done";
pub const SUCCESSOR: &str = "-- sh -c 'echo new >>log; sleep 0.3'";

/// A holder whose command has started a [`WRITER`], and a successor that waits behind it.
pub struct Stubborn<'a> {
    scene: &'a Scene,
    holder: Process,
    successor: Process,
}

impl<'a> Stubborn<'a> {
    fn start(scene: &'a Scene, options: &str) -> Self {
        Self::running(scene, options, "wait")
    }

    pub fn running(scene: &'a Scene, options: &str, script: &str) -> Self {
        scene.write("writer", WRITER);
        let holder = scene.queue(&format!("{options} -- sh -c 'sh writer & {script}'"));
        scene.wait_for("log", "old");
        Self { scene, holder, successor: scene.queue(SUCCESSOR) }
    }

    /// Checks the order of events, and gives the holder.
    pub fn ends_first(self, with_term: bool) -> Process {
        self.successor.wait().exits(0);
        assert_no_overlap(self.scene, with_term);
        self.holder
    }
}

pub fn assert_no_overlap(scene: &Scene, with_term: bool) {
    let log = scene.read("log");
    let mut events: Vec<_> = log.lines().collect();
    events.dedup();
    let expected: &[_] = if with_term { &["old", "term", "old", "new"] } else { &["old", "new"] };
    assert_eq!(events, expected);
    assert!(is_gone(scene, "writer.pid"));
}

/// A zombie counts as gone, as reaping an orphan is up to init.
fn is_gone(scene: &Scene, pid_file: &str) -> bool {
    let pid: u32 = scene.read(pid_file).trim().parse().unwrap();
    let state = scene.run(&format!("ps -o stat= -p {pid}")).silently().stdout;
    state.trim().is_empty() || state.contains('Z')
}

pub fn kill_9(scene: &Scene) {
    let stubborn = Stubborn::start(scene, "--lease 3s");
    stubborn.holder.signal(Signal::KILL);
    stubborn.ends_first(false).wait().dies_of(Signal::KILL);
}

pub fn kill_9_of_the_whole_job(scene: &Scene) {
    let stubborn = Stubborn::start(scene, "--lease 3s");
    stubborn.holder.signal_group(Signal::KILL);
    stubborn.ends_first(false);
}

pub fn kill_9_at_the_first_step(scene: &Scene) {
    scene.write("job", "sleep 60 & echo $! >sleep.pid; kill -9 $PPID; wait");
    for round in 0..20 {
        scene.run(&format!("exec fairlock run $KEY/{round} -- sh job")).dies_of(Signal::KILL);
        let start = Instant::now();
        until("the orphan is gone", || is_gone(scene, "sleep.pid"));
        assert!(start.elapsed() < Duration::from_secs(5), "it lasted until the lease ran out");
    }
}

pub fn a_killed_watchdog(scene: &Scene) {
    let stubborn = Stubborn::start(scene, "");
    let find = format!("pgrep -P {} -f internal-watchdog", stubborn.holder.id());
    let watchdog: u32 = scene.run(&find).stdout.trim().parse().unwrap();
    scene.run(&format!("kill -9 {watchdog}")).exits(0);
    stubborn.ends_first(false).wait().exits(71).says("the watchdog is gone");
}

/// As by `kill -9 $(pidof fairlock)`. Both are stopped first, so that neither can act for the other.
pub fn kill_9_of_holder_and_watchdog(scene: &Scene) {
    let stubborn = Stubborn::start(scene, "--lease 3s");
    let holder = stubborn.holder.id();
    let both = format!("{holder} $(pgrep -P {holder} -f internal-watchdog)");
    scene.run(&format!("both=\"{both}\"; kill -STOP $both; kill -9 $both")).exits(0);
    stubborn.ends_first(false);
}

pub fn a_stopped_holder(scene: &Scene) {
    let stubborn = Stubborn::start(scene, "--lease 3s");
    stubborn.holder.signal_group(Signal::STOP);
    let holder = stubborn.ends_first(true);
    holder.signal(Signal::CONT);
    holder.wait().exits(76).says("lost the lock");
}

pub fn relayed(scene: &Scene) -> (Relay, String) {
    let (relay, url) = Relay::before(&Url::parse(&scene.url).unwrap()).unwrap();
    (relay, format!("--url '{url}'"))
}

pub fn outage(scene: &Scene) {
    let (relay, url) = relayed(scene);
    let stubborn = Stubborn::start(scene, &format!("{url} --lease 3s"));
    relay.stall();
    stubborn.ends_first(true).wait().exits(76).says("was not renewed in time");
}

pub fn a_short_outage_is_survived(scene: &Scene) {
    let (relay, url) = relayed(scene);
    let holder = scene.hold(&format!("{url} --lease 6s"));
    relay.cut();
    until("a renewal fails", || holder.stderr().contains("warning: store failure"));
    relay.restore();
    sleep(Duration::from_secs(5));
    scene.free();
    holder.wait().exits(0);
    scene.assert_free();
}

/// The failure comes with the release, a moment before the process ends.
pub fn a_last_warning_is_shown(scene: &Scene) {
    let (relay, url) = relayed(scene);
    let holder = scene.queue(&format!("{url} --lease 30s -- sh -c 'echo ready >log; sh hold'"));
    scene.wait_for("log", "ready");
    relay.cut();
    scene.free();
    holder.wait().exits(0).says("warning: store failure").says("the key may stay taken");
}

pub fn revoke(scene: &Scene) {
    let stubborn = Stubborn::start(scene, "--lease 3s");
    scene.run("fairlock revoke $KEY").exits(0).prints("revoked token");
    stubborn.ends_first(true).wait().exits(76).says("it was revoked");
    scene.run("fairlock revoke $KEY").exits(1).says("has no holder");
}

pub fn expiry(scene: &Scene) {
    let start = Instant::now();
    let stubborn = Stubborn::start(scene, "--lease 3s --expiry 5s");
    stubborn.ends_first(true).wait().exits(76).says("reach its expiry");
    assert!(start.elapsed() > Duration::from_secs(4));
}
