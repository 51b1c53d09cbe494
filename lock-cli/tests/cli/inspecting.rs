//! `status`, `list`, `revoke` and `init`.

use std::io;

use serde_json::Value;

use crate::{
    ending::relayed,
    scene::{FAIRLOCK, Scene},
};

pub fn status_and_list(scene: &Scene) {
    scene.run("fairlock list $KEY").exits(0).prints("no key that starts with");
    assert_eq!(scene.run("fairlock list $KEY --json").stdout, "[]\n");
    let (holder, waiter) = (scene.hold("--metadata 'deploy 41'"), scene.hold("--shared"));
    let status = scene.status();
    let (held, waits) = (&status["holders"][0], &status["waiters"][0]);
    assert_eq!([&held["mode"], &held["metadata"]], ["exclusive", "deploy 41"]);
    assert_eq!((&waits["mode"], &waits["revoked"]), (&"shared".into(), &false.into()));

    for command in ["status $KEY", "list $KEY", "list"] {
        let table = scene.run(&format!("fairlock {command}")).exits(0).prints("LEASE LEFT").stdout;
        let rows: Vec<_> = table.lines().filter(|row| row.starts_with(&scene.key)).collect();
        let [first, second] = rows[..] else { panic!("{table}") };
        for cell in ["holding", "deploy 41", &held["token"].to_string(), &holder.id().to_string()] {
            assert!(first.contains(cell), "no {cell} in {table}");
        }
        assert!(second.contains("waiting #1") && second.contains(&waiter.id().to_string()));
    }
    let listed: Value = scene.run("fairlock list $KEY --json").stdout.parse().unwrap();
    assert_eq!(listed[0]["holders"][0]["token"], held["token"]);
}

pub fn a_waiter_is_revoked(scene: &Scene) {
    let (holder, waiter) = (scene.hold(""), scene.hold("--lease 3s"));
    let token = &scene.status()["waiters"][0]["token"];
    scene.run(&format!("fairlock revoke $KEY --token {token}")).exits(0);
    waiter.wait().exits(76).says("it was revoked");
    scene
        .run(&format!("fairlock revoke $KEY --token {token}"))
        .exits(1)
        .says("no holder or waiter");
    scene.free();
    holder.wait().exits(0);
}

pub fn init_is_repeatable(scene: &Scene) {
    for _ in 0..2 {
        scene.run("fairlock init").exits(0).prints("is ready");
    }
    scene.run("fairlock run $KEY -- true").exits(0);
}

/// On Cassandra, where connecting creates nothing unless the URL asks for that.
pub fn init_creates_a_table(scene: &Scene) {
    let mut url = url::Url::parse(&scene.url).unwrap();
    url.set_query(Some(&format!("table={}", scene.key.replace('-', "_"))));
    let run = |command| scene.run(&format!("fairlock --url '{url}' {command}"));
    run("run $KEY -- true").exits(69).says("CREATE TABLE");
    run("init").exits(0);
    run("run $KEY -- true").exits(0);
}

pub fn an_absent_store_is_not_busy(scene: &Scene) {
    let (relay, url) = relayed(scene);
    relay.cut();
    let commands = ["run $KEY --no-wait -- echo ran", "status $KEY", "list", "revoke $KEY", "init"];
    for process in commands.map(|command| scene.spawn(&format!("fairlock {url} {command}"))) {
        assert_eq!(process.wait().exits(69).says("store failure").stdout, "");
    }
}

pub fn control_characters_are_escaped(scene: &Scene) {
    let text = "\x1b[2J\t\r\n\u{9b}\u{202e}é";
    let run = |command: &str| {
        let key = format!("\"$KEY\"'{text}'");
        let command = command.replace("{key}", &key);
        let ended = scene.run(&format!("fairlock run {key} --metadata '{text}' -- {command} 2>&1"));
        assert!(!ended.stdout.contains(['\x1b', '\t', '\r', '\u{9b}', '\u{202e}']), "{ended:?}");
        ended.stdout
    };
    let escaped = r"\u{1b}[2J\t\r\n\u{9b}\u{202e}é";
    assert_eq!(run("fairlock list $KEY").matches(escaped).count(), 2);
    assert!(run("fairlock run {key} -n -- true").contains(escaped));
    assert!(run("fairlock revoke {key}").contains(escaped));
    assert!(run("{key}").contains(escaped));
    let status: Value = run("fairlock status {key} --json").parse().unwrap();
    assert_eq!(status["holders"][0]["metadata"], text);
}

pub fn closed_pipes(scene: &Scene) {
    let code = |arguments: &[&str]| {
        let (_, closed) = io::pipe().unwrap();
        let mut command = scene.command(FAIRLOCK);
        command.args(arguments).stdout(closed.try_clone().unwrap()).stderr(closed);
        command.status().unwrap().code().unwrap()
    };
    for arguments in [&["list"][..], &["init", "--print"], &["completions", "bash"], &["--help"]] {
        assert_eq!(code(arguments), 0, "{arguments:?}");
    }
    assert_eq!(code(&["run", &scene.key, "--", "sh", "-c", "echo a; echo b"]), 141);
    assert_eq!(code(&["run", &scene.key, "--expiry", "1s", "--", "sleep", "30"]), 76);
    scene.assert_free();
}
