//! The grammar, `--version`, and how the stable directory is chosen.

use std::os::unix::process::CommandExt;
use std::process::Command;

use cni_shim_lab::{Component, Run, Test};
use nix::unistd::geteuid;

use crate::support::{Sandbox, assert_has};

pub const NOBODY: u32 = 65534;

pub fn tests() -> Vec<Test> {
    vec![
        Test::new(argument_order_never_changes_the_meaning),
        Test::new(a_wrong_word_is_named),
        Test::new(version_needs_no_root),
        Test::new(the_option_the_variable_then_the_own_place_name_the_directory),
        Test::new(help_and_completions_print),
    ]
}

fn cni_shim() -> Command {
    Command::new(Component::Shim.path())
}

fn argument_order_never_changes_the_meaning() {
    let sandbox = Sandbox::with(&["bridge"]);
    // Values that are also the names of commands.
    sandbox.source("list", "2", &["bridge", "status"]);
    let mut options = ["--dir stable", "--as use@2", "--only status", "--json", "--dry-run"];
    let run = |line: String| {
        cni_shim().args(line.split_whitespace()).current_dir(sandbox.at("")).run().ok().json()["switches"].clone()
    };
    let expected = run(format!("install ./list {}", options.join(" ")));
    assert_eq!(expected[0]["command"], "install use@2 --only status");
    for cut in 0..=options.len() {
        options.rotate_left(1);
        let (before, after) = (options[..cut].join(" "), options[cut..].join(" "));
        assert_eq!(run(format!("{before} install {after} ./list")), expected);
        assert_eq!(run(format!("{before} install ./list {after}")), expected);
    }
    assert_eq!(sandbox.json(["--for", "1h", "trace", "--dry-run", "on"])["dry_run"], true);
}

fn a_wrong_word_is_named() {
    let sandbox = Sandbox::with(&["bridge"]);
    for (line, named) in [
        ("install install", "\"install\""),
        ("install status", "\"status\""),
        ("rollback rollback", "\"rollback\""),
        ("remove remove", "\"remove\""),
        ("trace on on", "\"on\""),
        ("status list", "'list'"),
        ("install ./a stray", "'stray'"),
        ("use core@1 stray", "'stray'"),
        ("rollback 1 2", "'2'"),
        ("rollback last", "\"last\""),
        ("use core", "NAME@VERSION"),
        ("instal", "'instal'"),
        ("sync --dryrun", "'--dryrun'"),
        ("status --dry-run", "'--dry-run'"),
        ("sync --exit-code", "--dry-run"),
        ("sync --dir elsewhere", "'--dir <DIR>' cannot be used multiple times"),
        ("install ./a --as a@1 --as b@1", "--as"),
        ("install ./a --all --only b", "--only"),
        ("install --sha256 00", "SOURCE"),
        ("--json", "Usage:"),
    ] {
        let output = sandbox.unchanged_by(|| sandbox.try_run(line.split(' '))).fails_with(named);
        assert_eq!((output.status.code(), output.stdout.as_str()), (Some(2), ""), "{line}");
    }
}

fn version_needs_no_root() {
    let sandbox = Sandbox::with(&["bridge"]);
    let unprivileged = |args: &[&str]| {
        let mut command = Command::new(sandbox.entry("cni-shim"));
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command.args(args).env_clear().run().ok().stdout
    };
    let (line, dir) = (format!("cni-shim {}\n", env!("CARGO_PKG_VERSION")), sandbox.at("stable"));
    assert_eq!(unprivileged(&["-V"]), line);
    let facts = [&line, "commit:", "-linux-", "format:     2", &dir, "generation: 1", "core@1"];
    assert_has(&unprivileged(&["--version"]), &facts);
    assert_has(&unprivileged(&["--version", "--dir", &sandbox.at("none")]), &["none is managed"]);
    for command in [&["status"][..], &["list"], &["history"], &["which", "bridge"]] {
        assert_has(&unprivileged(command), &[&dir]);
    }
}

fn the_option_the_variable_then_the_own_place_name_the_directory() {
    let sandbox = Sandbox::with(&["bridge"]);
    let chosen = |variable: &str, args: &[&str]| {
        let mut command = Command::new(sandbox.entry("cni-shim"));
        command.args(["list", "--json"]).args(args).env("CNI_SHIM_DIR", variable);
        command.current_dir(sandbox.at("")).run().ok().json()["dir"].clone()
    };
    assert_eq!(chosen("variable", &["--dir", "option/"]), sandbox.at("option"));
    assert_eq!(chosen("variable", &[]), sandbox.at("variable"));
    assert_eq!(chosen("", &[]), sandbox.at("stable"));
    let file = sandbox.file("file", "");
    cni_shim().args(["sync", "--dir", &file]).run().fails_with("is not a directory");
}

fn help_and_completions_print() {
    let help = |line: &str| cni_shim().args(line.split(' ')).run().ok().stdout;
    assert_has(&help("--help"), &["rollback", "Exit status"]);
    assert_eq!(help("help install"), help("install --help"));
    assert_has(&help("completions bash"), &["--no-activate"]);
}
