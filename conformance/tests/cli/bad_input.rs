//! What is no plugin, or no archive of plugins, is refused by its cause and changes nothing.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use cni_shim_lab::{Component, Test, sh};
use tar::EntryType::{self, Link, Regular, Symlink};

use crate::support::{Sandbox, assert_has, plugin, script};

pub fn tests() -> Vec<Test> {
    vec![
        Test::new(a_file_that_is_no_plugin),
        Test::new(a_source_that_is_no_file),
        Test::new(cni_shim_itself),
        Test::new(a_damaged_archive),
        Test::new(an_archive_that_reaches_outside),
        Test::new(a_name_that_is_a_path),
        Test::new(a_store_of_a_newer_format),
        Test::new(a_refused_first_change_leaves_nothing),
    ]
}

/// A tar archive, with its paths as they are given. A link's content is its target.
pub fn archive(members: &[(&str, EntryType, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for &(path, kind, content) in members {
        let (data, target) = if kind == Regular { (content, "") } else { ("", content) };
        let mut header = header(path, kind, data.len() as u64);
        header.set_link_name_literal(target).unwrap();
        header.set_cksum();
        builder.append(&header, data.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

pub fn header(path: &str, kind: EntryType, size: u64) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
    header.set_entry_type(kind);
    header.set_mode(0o755);
    header.set_size(size);
    header.set_cksum();
    header
}

fn a_file_that_is_no_plugin() {
    let sandbox = Sandbox::with(&["bridge", "portmap"]);
    let elf = fs::read(env!("CARGO_BIN_EXE_recorder")).unwrap();
    let patched = |at: usize, bytes: &[u8]| [&elf[..at], bytes, &elf[at + bytes.len()..]].concat();
    let interpreter = elf.windows(4).position(|bytes| bytes == b"/ld-").unwrap();
    let sh = |body: &str| format!("#!/bin/sh\n{body}\n").into_bytes();

    // One bad plugin gets the whole set refused.
    let set = sandbox.source("set", "2", &["bridge"]);
    for (content, cause) in [
        (Vec::new(), "it is empty"),
        (elf[..10].into(), "it is truncated"),
        (elf[..elf.len() / 2].into(), "it is truncated"),
        (elf[..elf.len() - 1].into(), "it is truncated"),
        (patched(18, &[22, 0]), "another architecture (s390x"),
        (patched(4, &[1]), "32-bit"),
        (patched(16, &[1, 0]), "no executable"),
        (patched(interpreter, b"/no-"), "ELF interpreter"),
        (b"<html>404</html>".into(), "neither an ELF executable nor a script"),
        (b"#!/bin/none\n".into(), "script interpreter \"/bin/none\""),
        (plugin("2").replace('\n', "\r\n").into(), "CRLF"),
        (sh("echo 'needs root' >&2; exit 4"), "needs root"),
        (sh("kill -KILL $$"), "SIGKILL"),
        (sh("echo 'a banner'"), "did not answer VERSION"),
        (script(&[], "").into(), "did not answer VERSION"),
    ] {
        let file = sandbox.program("set/portmap", content);
        for source in [&file, &set] {
            assert_has(&sandbox.refuses(["install", source], cause).stderr, &["portmap", source]);
        }
    }
    let file = sandbox.program("vlan", plugin("2"));
    fs::set_permissions(&file, Permissions::from_mode(0o644)).unwrap();
    sandbox.refuses(["install", &file], "chmod +x");
    assert_eq!(sandbox.serves("bridge"), "1");
}

fn a_source_that_is_no_file() {
    let sandbox = Sandbox::with(&["bridge"]);
    sh(format!("cd {} && mkfifo fifo && mkdir empty && ln -s loop loop", sandbox.at("")));
    symlink("gone", sandbox.at("dangling")).unwrap();
    for (name, cause) in [
        ("gone", "give a directory, a plugin or an archive"),
        ("dangling", "give a directory, a plugin or an archive"),
        ("loop", "symbolic links"),
        ("fifo", "not a regular file"),
        ("empty", "has no known plugin"),
    ] {
        sandbox.refuses(["install", &sandbox.at(name)], cause);
    }
    sandbox.refuses(["install", "https://example.com/plugins.tgz"], "download it first");
    sandbox.refuses(["install", "core@1"], "`cni-shim use`");
    sandbox.refuses(["install", &sandbox.at("sources/1"), "--only", "vlan"], "it has: bridge");
}

fn cni_shim_itself() {
    let sandbox = Sandbox::with(&["bridge"]);
    symlink(Component::Shim.path(), sandbox.at("vlan")).unwrap();
    for source in [sandbox.at("vlan").into(), sandbox.entry("bridge"), Component::Shim.path()] {
        sandbox.refuses([Path::new("install"), &source], "cni-shim itself");
    }
}

fn a_damaged_archive() {
    let sandbox = Sandbox::with(&["bridge"]);
    let plugin = plugin("2");
    let tar = archive(&[("./bridge", Regular, &plugin), ("./portmap", Regular, &plugin)]);
    sh(format!("gzip {}", sandbox.file("whole.tar", &tar)));
    let tgz = fs::read(sandbox.at("whole.tar.gz")).unwrap();
    let flipped =
        |bytes: &[u8], at: usize| [&bytes[..at], &[!bytes[at]], &bytes[at + 1..]].concat();

    for (content, cause) in [
        (Vec::new(), "truncated"),
        (b"<html>404</html>".into(), "no tar archive"),
        (tar[..600].into(), "truncated"),
        (tar[..1024].into(), "truncated"),
        (flipped(&tar, 1024), "damaged"),
        (tgz[..tgz.len() / 2].into(), "damaged"),
        (tgz[..tgz.len() - 1].into(), "damaged"),
        (flipped(&tgz, tgz.len() - 6), "damaged"),
        (b"\xfd7zXZ\0".into(), "xz file; unpack it"),
        (archive(&[("a/vlan", Regular, &plugin), ("b/vlan", Regular, &plugin)]), "two files"),
        (archive(&[("vlan", Symlink, "vlan")]), "dangling link"),
    ] {
        sandbox.refuses(["install", &sandbox.file("plugins.tgz", content)], cause);
    }
    sandbox.run(["install", &sandbox.at("whole.tar.gz")]);
}

fn an_archive_that_reaches_outside() {
    let sandbox = Sandbox::with(&["bridge"]);
    let (plugin, outside) = (plugin("2"), sandbox.at("outside"));
    for member in [
        ("../../../outside", Regular, plugin.as_str()),
        ("a/../../outside", Regular, &plugin),
        (&outside, Regular, &plugin),
        ("vlan", Symlink, &outside),
        ("a/vlan", Symlink, "../../outside"),
        ("vlan", Link, "../outside"),
    ] {
        let source = sandbox.file("plugins.tar", archive(&[("bridge", Regular, &plugin), member]));
        sandbox.refuses(["install", &source], "leaves");
    }
    assert!(!Path::new(&outside).exists());
}

fn a_name_that_is_a_path() {
    let sandbox = Sandbox::with(&["bridge"]);
    let source = sandbox.at("sources/1");
    for (args, cause) in [
        (&["install", &source, "--only", "../bridge"][..], "has a slash"),
        (&["install", &source, "--as", "../core@1"], "no bundle name"),
        (&["install", &source, "--as", "core@1/2"], "no version"),
        (&["which", "a/b"], "has a slash"),
        (&["remove", "/bridge"], "has a slash"),
        (&["adopt", ".."], "no plugin name"),
    ] {
        let output = sandbox.unchanged_by(|| sandbox.try_run(args)).fails_with(cause);
        assert_eq!(output.status.code(), Some(2));
    }
    let odd = sandbox.program("new\nline\x1b[2J", plugin("2"));
    let refusal = sandbox.refuses(["install", &odd], "no plugin name").stderr;
    assert!(refusal.lines().count() == 1 && !refusal.contains('\x1b'), "{refusal:?}");
}

fn a_store_of_a_newer_format() {
    let sandbox = Sandbox::with(&["bridge"]);
    fs::write(sandbox.in_store("format"), "3\n").unwrap();
    let source = sandbox.source("v2", "2", &["bridge"]);
    let commands = "install,sync,rollback,use core@1,remove bridge,prune,uninstall,trace on,status";
    for command in commands.split(',').chain(["list", "history", "which bridge"]) {
        sandbox.refuses(command.split(' '), "has format 3, which is newer");
    }
    sandbox.refuses(["install", &source, "--force"], "has format 3, which is newer");
    assert_has(&sandbox.run(["--version"]).stdout, &["has format 3"]);
}

fn a_refused_first_change_leaves_nothing() {
    let sandbox = Sandbox::new();
    let empty = sandbox.program("portmap", "");
    sandbox.refuses(["install", &empty], "it is empty");
    sandbox.source("stable", "0", &["bridge"]);
    sandbox.refuses(["install", &empty], "it is empty");
    sandbox.refuses(["use", "core@9"], "not installed");
    sandbox.refuses(["remove", "vlan"], "not installed");
    sandbox.refuses(["rollback"], "run `cni-shim install` first");
}
