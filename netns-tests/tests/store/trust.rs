//! Only whoever owns the stable directory decides what an entry runs.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use cni_shim_lab::{Attachment, Run, Test, files};
use nix::sys::stat::{Mode, umask};

use crate::support::{NAMES, REQUEST, Scene, label, shell, truncate, walk, write_plugin};

pub fn tests() -> Vec<Test> {
    vec![
        Test::case(modes_do_not_depend_on_the_umask, 0o000),
        Test::case(modes_do_not_depend_on_the_umask, 0o077),
        Test::new(odd_ids_and_interface_names_never_become_paths),
        Test::new(odd_pod_names_and_netns_paths_stay_text),
        Test::new(the_environment_chooses_no_file),
        Test::new(a_store_that_others_can_write_is_refused),
        Test::new(another_user_can_call_and_look_but_change_nothing),
    ]
}

fn with_umask(mask: u32, mut command: Command) -> Command {
    let set = move || {
        umask(Mode::from_bits_truncate(mask));
        Ok(())
    };
    // SAFETY: umask is async-signal-safe.
    unsafe { command.pre_exec(set) };
    command
}

fn modes_do_not_depend_on_the_umask(mask: u32) {
    let modes = |mask| {
        let scene = Scene::bare_k3s();
        let source = scene.source("multus@1", &["multus"]);
        shell(r#"chmod 4777 "$1""#, &[&source.join("multus")]);
        with_umask(mask, scene.command(["install"])).arg(source).run().ok();
        // Whatever a call can make, it has to.
        for name in ["tally", "watch", "sync-attempt"] {
            fs::remove_file(scene.store(name)).unwrap();
        }
        scene.upgrade_k3s("b");
        with_umask(mask, scene.caller().command("bridge", "ADD", &scene.pod("a"))).run().ok();
        scene.wait_for_heal();
        scene.assert_serving(&NAMES, "k3s@b");
        // Builds are named by their hashes, and k3s's hold the scene's path.
        let mut modes = Vec::from_iter(scene.tree().into_iter().map(|(path, mode)| {
            let name = path.file_name().unwrap().to_str().unwrap().to_owned();
            (if name.len() == 64 { "build".into() } else { name }, mode)
        }));
        modes.sort();
        modes
    };
    let found = modes(mask);
    for (name, mode) in &found {
        let is_link = mode & nix::libc::S_IFMT == nix::libc::S_IFLNK;
        assert!(is_link || mode & 0o7022 == 0, "{name} has the mode {mode:o}");
    }
    assert_eq!(found, modes(0o022));
}

fn odd_ids_and_interface_names_never_become_paths() {
    let scene = Scene::with(&["core@1"]);
    let files = || Vec::from_iter(walk(&scene.at("")).into_iter().map(|(path, _)| path));
    let (before, state) = (files(), fs::read(scene.store("state")).unwrap());
    let (absolute, long) = (scene.at("outside").display().to_string(), "a".repeat(5000));
    let odd = ["", ".", "..", "../state", "../../x", "a/b", &absolute, "a b", "a\nb", "é", &long];

    for verb in ["ADD", "CHECK", "DEL"] {
        for id in odd {
            assert_eq!(scene.served(verb, "bridge", &Attachment::new(id, "")), "core@1");
        }
    }
    assert_eq!(files(), before);
    for interface in odd {
        let pod = Attachment { ifname: interface.into(), ..Attachment::new("pod", "") };
        assert_eq!(scene.served("ADD", "bridge", &pod), "core@1");
    }
    fs::remove_file(scene.store("attachments/pod")).unwrap();
    assert_eq!(files(), before);
    assert_eq!(fs::read(scene.store("state")).unwrap(), state);
}

fn odd_pod_names_and_netns_paths_stay_text() {
    let scene = Scene::with(&["core@1"]);
    let odd =
        ["a b", "a\neth1 2 0 - refused - -", "\x1b[2J", "-", &"n".repeat(190), &"n".repeat(900)];
    let pods = Vec::from_iter(odd.iter().zip(0..).map(|(text, number)| Attachment {
        args: format!("K8S_POD_NAME={text}"),
        ..Attachment::new(&format!("pod{number}"), text)
    }));
    pods.iter().for_each(|pod| drop(scene.served("ADD", "bridge", pod)));
    scene.put("core@2", &NAMES);

    let listing = scene.run(["attachments", "--all"]).stdout;
    assert!(listing.lines().count() == 2 + odd.len() && !listing.contains('\x1b'), "{listing}");
    for pod in pods {
        assert_eq!(scene.served("DEL", "bridge", &pod), "core@1");
    }
}

fn the_environment_chooses_no_file() {
    let (scene, decoy) = (Scene::with_k3s(), Scene::with(&["decoy@1"]));
    write_plugin(decoy.top("cni-shim"), "decoy");
    let before = decoy.tree();
    let call = |verb, id| {
        let mut command = scene.caller().command("bridge", verb, &scene.pod(id));
        for name in ["CNI_PATH", "CNI_SHIM_DIR", "PATH", "HOME", "PWD", "TMPDIR", "_"] {
            command.env(name, decoy.path());
        }
        label(command.current_dir(decoy.path()).arg0(decoy.top("portmap")).run_with(REQUEST))
    };

    assert_eq!(call("ADD", "fast"), "k3s@a");
    scene.upgrade_k3s("b");
    assert!(call("ADD", "following").starts_with("k3s@"));
    scene.wait_for_heal();
    truncate(scene.which_for("bridge", "fast"));
    assert_eq!(call("DEL", "fast"), "k3s@b");
    assert_eq!(decoy.tree(), before);
}

fn a_store_that_others_can_write_is_refused() {
    let scene = Scene::with(&["core@1", "core@2"]);
    shell(r#"chmod g+w "$1""#, &[scene.path()]);
    assert!(scene.run(["rollback"]).says("can be written by users other than root"));
    shell(r#"chmod g+w "$1""#, &[&scene.store("")]);
    scene.try_run(["use", "core@2"]).fails_with("only root can write");
    scene.assert_serving(&NAMES, "core@1");
}

fn another_user_can_call_and_look_but_change_nothing() {
    const NOBODY: u32 = 65534;
    let scene = Scene::with_k3s();
    scene.attach("roots");
    scene.upgrade_k3s("b");
    shell(r#"chmod 755 "$1""#, &[&scene.at("")]);
    let before = scene.tree();
    let as_nobody = |mut command: Command| command.uid(NOBODY).gid(NOBODY).run();
    let command = |args: &[&str]| {
        let mut command = Command::new(scene.top("cni-shim"));
        command.args(args);
        as_nobody(command)
    };

    let call = scene.caller().command("bridge", "ADD", &scene.pod("nobodys"));
    assert_eq!(label(as_nobody(call)), "k3s@a");
    assert!(command(&["status"]).ok().says("only root can count them"));
    for args in [&["sync"][..], &["attachments"], &["attachments", "release", "--all"]] {
        command(args).fails_with("run cni-shim as root");
    }
    for lock in ["lock", "watch", "tally", "attachments/roots"] {
        let mut cat = Command::new("cat");
        cat.arg(scene.store(lock));
        assert!(!as_nobody(cat).success(), "{lock} can be opened, and so held");
    }
    assert_eq!(scene.tree(), before);
    assert_eq!(files::names(scene.store("attachments")), ["roots"]);
}
