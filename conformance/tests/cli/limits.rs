//! What is beyond a limit is refused in bounded memory.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;
use std::time::{Duration, Instant};

use cni_shim_lab::{Component, Output, Run, Test, wait_for};
use serde_json::json;
use tar::EntryType::{GNULongName, Regular};

use crate::bad_input::{archive, header};
use crate::support::{Sandbox, plugin, truncate};

const TIME: Component = Component::Program("time");
const MEMORY_MAX_KIB: u64 = 64 << 10;

pub fn tests() -> Vec<Test> {
    let tests = [
        Test::new(a_plugin_that_hangs),
        Test::new(a_plugin_that_floods),
        Test::new(a_plugin_over_512_mib),
        Test::new(a_large_plugin_is_not_held_in_memory),
        Test::new(an_archive_over_4_gib),
        Test::new(an_archive_of_over_4096_members),
        Test::new(over_1024_names),
        Test::new(the_meta_plugin_form_does_not_parse_what_it_passes_on),
    ];
    let shapes = ["long name", "tiny objects", "many files", "many plugin files"];
    let configurations = shapes.map(|it| Test::case(a_configuration_that_swells_in_memory, it));
    let given = ["json", "yaml", "definitions"]
        .map(|it| Test::case(a_given_file_that_swells_in_memory, it));
    tests.into_iter().chain(configurations).chain(given).map(|test| test.needs([TIME])).collect()
}

fn install_in_bounded_memory(sandbox: &Sandbox, source: &str) -> Output {
    in_bounded_memory(sandbox, &sandbox.command(["install", source, "--all"]), "")
}

fn in_bounded_memory(sandbox: &Sandbox, command: &Command, stdin: &str) -> Output {
    let report = sandbox.at("memory");
    let mut time = Command::new(TIME.path());
    time.args(["--quiet", "--format=%M", "--output", &report]).arg(command.get_program());
    time.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let output = time.args(command.get_args()).run_with(stdin);
    let peak: u64 = fs::read_to_string(report).unwrap().trim().parse().unwrap();
    assert!(peak < MEMORY_MAX_KIB, "it took {peak} KiB");
    output
}

#[track_caller]
fn assert_refused(sandbox: &Sandbox, source: &str, cause: &str) {
    let output = sandbox.unchanged_by(|| install_in_bounded_memory(sandbox, source));
    assert_eq!(output.fails_with(cause).status.code(), Some(1));
}

fn a_plugin_that_hangs() {
    let sandbox = Sandbox::with(&["bridge"]);
    let body =
        format!("#!/bin/sh\ntrap '' TERM\nsleep 600 &\necho $! >{}\nwait", sandbox.at("pid"));
    let started = Instant::now();
    assert_refused(&sandbox, &sandbox.program("vlan", body), "no answer to VERSION within 10 s");
    assert!(started.elapsed() >= Duration::from_secs(10));

    let status = format!("/proc/{}/status", fs::read_to_string(sandbox.at("pid")).unwrap().trim());
    wait_for("its child to end", || {
        fs::read_to_string(&status).map_or(true, |it| it.contains("zombie"))
    });
}

fn a_plugin_that_floods() {
    let sandbox = Sandbox::with(&["bridge"]);
    for body in ["exec yes", "yes >&2", "yes & wait"] {
        assert_refused(&sandbox, &sandbox.program("vlan", format!("#!/bin/sh\n{body}")), "floods");
    }
}

fn a_plugin_over_512_mib() {
    let (sandbox, size) = (Sandbox::with(&["bridge"]), (512 << 20) + 1);
    let file = sandbox.program("vlan", plugin("2"));
    truncate(&file, size);
    let archive = sandbox.file("plugins.tar", header("vlan", Regular, size).as_bytes());
    truncate(&archive, size + 4096);
    for source in [file, archive] {
        assert_refused(&sandbox, &source, "the limit for a plugin is 512 MiB");
    }
}

fn a_large_plugin_is_not_held_in_memory() {
    let sandbox = Sandbox::new();
    let file = sandbox.program("vlan", plugin("1") + "exit\n");
    truncate(&file, (MEMORY_MAX_KIB << 10) + 1);
    install_in_bounded_memory(&sandbox, &file).ok();
    assert_eq!(sandbox.serves("vlan"), "1");
}

fn an_archive_over_4_gib() {
    let sandbox = Sandbox::with(&["bridge"]);
    let large = sandbox.file("large.tar", archive(&[("vlan", Regular, &plugin("2"))]));
    truncate(&large, (4 << 30) + 1);
    assert_refused(&sandbox, &large, "over 4 GiB");

    // A compressed archive is judged by what its headers announce.
    let mut announcing = archive(&[("vlan", Regular, "#")])[..1024].to_vec();
    announcing.extend(header("filler", Regular, 4 << 30).as_bytes());
    assert_refused(&sandbox, &sandbox.file("announcing.tar", announcing), "over 4 GiB");

    let long_name = sandbox.file("name.tar", header("name", GNULongName, 1 << 30).as_bytes());
    truncate(&long_name, 2 << 30);
    assert_refused(&sandbox, &long_name, "a header is too long");
}

fn an_archive_of_over_4096_members() {
    let (sandbox, plugin) = (Sandbox::with(&["bridge"]), plugin("2"));
    let mut members = vec![("./", tar::EntryType::Directory, ""); 4096];
    members.push(("vlan", Regular, &plugin));
    assert_refused(&sandbox, &sandbox.file("over.tar", archive(&members)), "over 4096 members");
    install_in_bounded_memory(&sandbox, &sandbox.file("at.tar", archive(&members[1..]))).ok();
}

fn over_1024_names() {
    let sandbox = Sandbox::with(&["bridge"]);
    let source = sandbox.source("many", "2", &["vlan"]);
    for number in 0..1024 {
        symlink("vlan", format!("{source}/name{number}")).unwrap();
    }
    assert_refused(&sandbox, &source, "has 1025 plugins, and the limit is 1024 names");
}

/// A plugin's configuration with `count` objects of 8 bytes each.
fn with_tiny_objects(count: usize) -> String {
    format!(r#"{{"name":"n","type":"bridge","x":[{}0]}}"#, r#"{"a":0},"#.repeat(count))
}

fn a_configuration_that_swells_in_memory(shape: &str) {
    let sandbox = Sandbox::with(&["bridge", "loopback"]);
    let list = |name: String, count| {
        json!({"name": name, "plugins": vec![json!({"type": "bridge"}); count]}).to_string()
    };
    let many_in = |dir: &str| {
        for number in 0..50 {
            sandbox.file(&format!("{dir}/{number}.conf"), with_tiny_objects(5000));
        }
    };
    match shape {
        "long name" => drop(sandbox.file("net.d/1.conflist", list("n".repeat(500_000), 1000))),
        "tiny objects" => drop(sandbox.file("net.d/1.conf", with_tiny_objects(400_000))),
        "many files" => many_in("net.d"),
        _ => {
            sandbox.file("net.d/1.conflist", list("n".into(), 1));
            many_in("net.d/n");
        }
    }
    for command in ["doctor", "sync"] {
        let command = sandbox.command([command, "--conf-dir", &sandbox.at("net.d")]);
        let output = in_bounded_memory(&sandbox, &command, "");
        assert!(output.says("MiB of memory") && !output.says("will reject"));
    }
}

fn a_given_file_that_swells_in_memory(shape: &str) {
    let sandbox = Sandbox::with(&["bridge"]);
    let definition =
        json!({"kind": "NetworkAttachmentDefinition", "spec": {"config": with_tiny_objects(5000)}});
    let (text, limit) = match shape {
        "json" => (with_tiny_objects(400_000), "MiB of memory"),
        "yaml" => ("- a: 0\n".repeat(400_000), "over 150000 values"),
        _ => (definition.to_string().repeat(50), "MiB of memory"),
    };
    assert!(in_bounded_memory(&sandbox, &sandbox.command(["doctor", "-"]), &text).says(limit));
}

fn the_meta_plugin_form_does_not_parse_what_it_passes_on() {
    let sandbox = Sandbox::with(&["bridge"]);
    let config =
        with_tiny_objects(400_000).replace(r#""bridge""#, r#""cni-shim","plugin":"bridge""#);
    in_bounded_memory(&sandbox, &sandbox.call_command("cni-shim", "ADD", "pod"), &config).ok();
}
