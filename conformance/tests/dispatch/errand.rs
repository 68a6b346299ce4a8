//! Calls start `heal` when it is due, and never suffer from it.

use std::fs;
use std::process::Command;

use cni_shim_lab::{Run, Test, files, sh, wait_for};

use crate::support::Sandbox;

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(only_a_pods_first_add_and_del_start_it),
        Test::new(a_call_that_finds_it_running_starts_no_other),
    ];
    for fate in ["hangs", "crashes", "lacks-a-library"] {
        tests.push(Test::case(the_call_is_served_whatever_becomes_of_it, fate));
    }
    tests
}

fn only_a_pods_first_add_and_del_start_it() {
    let sandbox = Sandbox::with(&["bridge"]);
    sandbox.tag("bridge", "ADD", "first");
    assert!(!sandbox.has_healed(), "nothing has changed, and no minute has passed");

    sandbox.make_heal_due();
    for verb in ["ADD", "CHECK", "STATUS", "GC"] {
        sandbox.tag("bridge", verb, "first");
    }
    assert!(!sandbox.has_healed());
    for (verb, container) in [("DEL", "first"), ("ADD", "second")] {
        sandbox.make_heal_due();
        assert_eq!(sandbox.tag("bridge", verb, container), "1");
        assert!(sandbox.has_healed(), "{verb}");
    }
    sandbox.tag("bridge", "ADD", "third");
    assert!(!sandbox.has_healed(), "that run has started a new minute");
}

fn a_call_that_finds_it_running_starts_no_other() {
    let sandbox = Sandbox::with(&["bridge"]);
    let running = sandbox.hold_heal_off();
    sandbox.make_heal_due();
    sandbox.tag("bridge", "ADD", "first");
    drop(running);
    assert!(!sandbox.has_healed());
    sandbox.tag("bridge", "ADD", "second");
    assert!(sandbox.has_healed(), "it stayed due");
}

/// The call's output is read to its end, so a `heal` that held a pipe of it would hang this test.
fn the_call_is_served_whatever_becomes_of_it(fate: &str) {
    let sandbox = Sandbox::with(&["bridge"]);
    let log = sandbox.at("started");
    let end = match fate {
        "hangs" => "exec sleep 600",
        "crashes" => "kill -SEGV $$",
        _ => "echo 'error while loading shared libraries' >&2; exit 127",
    };
    let heal =
        format!("#!/bin/sh\n[ $1 = heal ] || exit 1\nenv >{log}.env; echo $$ >>{log}\n{end}");
    files::write_program(sandbox.entry("cni-shim"), heal);

    // As in a crash loop, pod follows pod.
    for number in 0..20 {
        let container = format!("pod{number}");
        for verb in ["ADD", "DEL"] {
            let output = sandbox.call("bridge", verb, &container).ok();
            assert_eq!((&output.json()["tag"], &*output.stderr), (&"1".into(), ""));
        }
    }
    wait_for("heal to start", || fs::read_to_string(&log).is_ok_and(|it| it.ends_with('\n')));
    let pid = sh(format!("cat {log}"));
    if fate == "hangs" {
        let parent = sh(format!("cut -d' ' -f4 /proc/{pid}/stat"));
        Command::new("kill").arg(&pid).run().ok();
        assert_ne!(parent, std::process::id().to_string());
    }
    assert_eq!(pid.lines().count(), 1);
    assert!(!sh(format!("cat {log}.env")).contains("CNI_"));
}
