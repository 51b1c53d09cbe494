//! Job control, under an interactive shell.

use crate::{
    ending::{SUCCESSOR, WRITER, assert_no_overlap},
    pty::Shell,
    scene::Scene,
};

const CTRL_C: &str = "\x03";
const CTRL_Z: &str = "\x1a";
const PARROT: &str = "echo ready; while read -r line; do echo \"got $line\"; done";

pub fn the_command_reads_and_gets_ctrl_c(scene: &Scene) {
    scene.write("parrot", PARROT);
    let mut shell = Shell::open(scene);
    shell.press("fairlock run $KEY -- sh parrot\n").shows("ready");
    shell.press("hello\n").shows("got hello").press(CTRL_C).shows("[exit 130]");
    scene.assert_free();
}

pub fn ctrl_c_ends_a_script(scene: &Scene) {
    let mut shell = Shell::open(scene);
    // The command has the terminal in the first round, and not in the second.
    for input in ["", "</dev/null"] {
        let run = format!("fairlock run $KEY -- sh -c 'echo ready; exec sleep 30' {input}");
        scene.write("script", &format!("{run}; echo >went-on"));
        shell.press("bash script\n").shows("ready").press(CTRL_C).shows("[exit 130]");
        assert_eq!(scene.read("went-on"), "");
        scene.assert_free();
    }
    scene.write("script", "fairlock run $KEY -- true; echo ready; read -r line; echo got $line");
    shell.press("bash script\n").shows("ready").press("it back\n").shows("got it back");
}

pub fn ctrl_z_and_fg(scene: &Scene) {
    scene.write("parrot", PARROT);
    let mut shell = Shell::open(scene);
    shell.press("fairlock run $KEY -- sh parrot\n").shows("ready");
    shell.press(CTRL_Z).shows("unless it resumes within").shows("Stopped").shows("[exit 1");
    assert_eq!(scene.pids("holders").len(), 1);
    shell.press("fg\n").shows("parrot").press("again\n").shows("got again");
    shell.press("\x04").shows("[exit 0]");
    scene.assert_free();
}

pub fn ctrl_z_for_too_long(scene: &Scene) {
    // This command does not even stop.
    scene.write("writer", &format!("trap '' TSTP; {WRITER}"));
    let mut shell = Shell::open(scene);
    shell.press("fairlock run $KEY --lease 3s -- sh -c 'sh writer; true'\n");
    scene.wait_for("log", "old");
    let successor = scene.queue(SUCCESSOR);
    shell.press(CTRL_Z).shows("Stopped");
    successor.wait().exits(0);
    assert_no_overlap(scene, true);
    shell.press("fg\n").shows("lost the lock").shows("[exit 76]");
}

pub fn a_waiter_sees_its_place(scene: &Scene) {
    let (holder, ahead) = (scene.hold("--metadata 'deploy\x1b41'"), scene.hold(""));
    let mut shell = Shell::open(scene);
    shell.press("fairlock run $KEY -- true\n").shows("number 2 in the queue");
    shell.shows(&format!("pid {} (deploy\\u{{1b}}41)", holder.id()));
    ahead.signal(rustix::process::Signal::TERM);
    assert_eq!(ahead.wait().stderr, "", "without a terminal, a waiter says nothing");
    shell.shows("number 1 in the queue").press(CTRL_C).shows("[exit 130]");
    assert!(scene.pids("waiters").is_empty());
}

pub fn a_pipeline_shares_the_terminal(scene: &Scene) {
    scene.write("pager", "read -r _; echo ready; read -r key </dev/tty; echo pager got $key; cat");
    scene.write("job", "echo; sh hold; read -r line; echo job got $line");
    let mut shell = Shell::open(scene);
    shell.press("fairlock run $KEY -- sh job | sh pager\n").shows("ready");
    shell.press("q\n").shows("pager got q");
    scene.free();
    shell.press("a\n").shows("job got a").shows("[exit 0]");
}

pub fn a_background_job_waits_for_fg(scene: &Scene) {
    scene.write("parrot", PARROT);
    let mut shell = Shell::open(scene);
    shell.press("fairlock run $KEY -- sh parrot &\n").shows("waiting for the terminal");
    shell.press("fg\n").shows("parrot").press("now\n").shows("got now");
    shell.press("\x04").shows("[exit 0]");
}

pub fn a_killed_editor_leaves_no_raw_mode(scene: &Scene) {
    let mut shell = Shell::open(scene);
    shell.press("stty -g >before\n").shows("[exit 0]");
    shell.press("fairlock run $KEY -- sh -c 'stty raw; kill -9 $$'\n").shows("[exit 137]");
    shell.press("stty -g | cmp before; echo compared $?\n").shows("compared 0");
}
