//! What the command is given, and what comes back.

use std::{thread::sleep, time::Duration};

use rustix::process::Signal;

use crate::{ending::Stubborn, scene::Scene};

pub fn exit_codes_are_passed_on(scene: &Scene) {
    for (script, code) in [("exit 0", 0), ("exit 42", 42), ("exit 255", 255), ("kill -9 $$", 137)] {
        scene.run(&format!("fairlock run $KEY -n -- sh -c '{script}'")).exits(code).silently();
    }
    scene.assert_free();
}

pub fn streams_and_arguments_are_untouched(scene: &Scene) {
    let run = |command| scene.run(&format!("echo in | fairlock run $KEY -- {command}")).exits(0);
    assert_eq!(run("cat").stdout, "in\n");
    assert_eq!(run("sh -c 'echo err >&2'").stderr, "err\n");
    assert_eq!(
        run("printf '<%s>' 'a b' '$KEY;' '' --help --").stdout,
        "<a b><$KEY;><><--help><-->"
    );
    run("printf %s \"$(printf '\\377')\" | od -An -tx1").prints("ff");
    assert_eq!(run("printenv FAIRLOCK_KEY").stdout.trim(), scene.key);
    run("sh -c 'fairlock status $KEY --json | grep \": $FAIRLOCK_TOKEN,\"'").prints("token");
    // It inherits no descriptor of ours, and the same blocked and ignored signals.
    if cfg!(target_os = "linux") {
        for probe in ["ls /proc/self/fd", "grep -E '^Sig(Blk|Ign)' /proc/self/status"] {
            let [wrapped, plain] =
                [run(probe), scene.run(probe)].map(|ended| without_libc(&ended.stdout));
            assert_eq!(wrapped, plain);
        }
    }
}

/// Drops the bits of the signals above 28 from a mask: glibc keeps 32 and 33 for itself.
fn without_libc(output: &str) -> Vec<String> {
    output.lines().map(|line| line[line.len().saturating_sub(7)..].to_owned()).collect()
}

pub fn a_missing_command(scene: &Scene) {
    scene.run("fairlock run $KEY -- no-such-program").exits(127).says("\"no-such-program\"");
    scene.run("fairlock run $KEY -- ./hold").exits(126).says("Permission denied");
    scene.assert_free();
}

pub fn signals_are_forwarded(scene: &Scene) {
    scene.write(
        "job",
        "trap 'echo usr1 >>log' USR1; trap 'echo term >>log; sh hold; exit 7' TERM
         echo ready >>log; for _ in $(seq 800); do sleep 0.05; done",
    );
    let holder = scene.queue("-- sh job");
    for (sign, signal) in [("ready", Signal::USR1), ("usr1", Signal::TERM)] {
        scene.wait_for("log", sign);
        holder.signal(signal);
    }
    scene.wait_for("log", "term");
    assert_eq!(scene.pids("holders"), [holder.id()], "the lock covers the command's clean-up");
    scene.free();
    holder.wait().exits(7);
    scene.assert_free();
}

pub fn nohup_is_respected(scene: &Scene) {
    let _holder = scene.hold("");
    let waiter = scene.spawn("exec nohup fairlock run $KEY -- sh -c 'kill -HUP $$; echo survived'");
    crate::scene::until("it waits", || scene.pids("waiters") == [waiter.id()]);
    waiter.signal(Signal::HUP);
    scene.free();
    waiter.wait().exits(0).prints("survived");
}

pub fn leftovers_end_before_the_release(scene: &Scene) {
    let stubborn = Stubborn::running(scene, "--lease 3s", "sh hold; exit 3");
    scene.free();
    stubborn.ends_first(true).wait().exits(3).says("left in its group");
}

pub fn a_command_outlives_many_leases(scene: &Scene) {
    let holder = scene.hold("--lease 1s");
    sleep(Duration::from_secs(4));
    scene.free();
    holder.wait().exits(0).silently();
}
