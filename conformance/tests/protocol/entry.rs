//! The entry as a file, and the system calls that it makes.

use std::fs::{self, File};
use std::process::Command;

use cni_shim_lab::{Component, Output, Run, Test};
use object::Endianness;
use object::elf::{PT_DYNAMIC, PT_INTERP};
use object::read::elf::{ElfFile64, ProgramHeader};

use crate::invisible::with_recorder;
use crate::support::{Sandbox, assert_has, cni_error};

const STRACE: Component = Component::Program("strace");

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(a_busy_build_is_tried_again).needs([STRACE]),
        Test::new(a_build_that_stays_busy_is_an_error),
        Test::new(the_slow_path_adds_one_execve).needs([STRACE]),
    ];
    // Elsewhere the entry is the portable one, which starts a C library.
    if cfg!(any(target_arch = "x86_64", target_arch = "aarch64")) {
        tests.push(Test::new(it_is_small_and_static));
        tests.push(Test::new(a_call_costs_one_execve_and_no_fork).needs([STRACE]));
    }
    tests
}

fn it_is_small_and_static() {
    let sandbox = Sandbox::with(&["bridge"]);
    let (entry, version) =
        (fs::read(sandbox.entry("bridge")).unwrap(), sandbox.json(["--version"]));
    assert_eq!((&version["entry"], &version["entry_size"]), (&"tuned".into(), &entry.len().into()));
    assert!(entry.len() <= 32 << 10, "it has {} bytes", entry.len());

    let elf = ElfFile64::<Endianness>::parse(&entry[..]).unwrap();
    for segment in elf.elf_program_headers() {
        assert!(![PT_INTERP, PT_DYNAMIC].contains(&segment.p_type(elf.endian())));
    }
}

/// Makes a call under strace. Returns its output, and a line for each system call.
fn strace(sandbox: &Sandbox, verb: &str, options: &[&str]) -> (Output, Vec<String>) {
    let (call, log) = (sandbox.call_command("bridge", verb, "pod"), sandbox.at("strace.log"));
    let mut strace = Command::new(STRACE.path());
    strace.args(["-qq", "-f", "-o", &log]).args(options).arg(call.get_program());
    let output = strace.envs(call.get_envs().map(|(name, value)| (name, value.unwrap()))).run();
    let without_pid = |line: &str| line.split_once(' ').unwrap().1.trim_start().to_owned();
    (output, fs::read_to_string(log).unwrap().lines().map(without_pid).collect())
}

/// Asserts that nothing forked, and returns the index of each `execve`.
fn execs(calls: &[String]) -> Vec<usize> {
    let forks = |call: &&String| ["fork", "vfork", "clone"].iter().any(|it| call.starts_with(it));
    assert_eq!(calls.iter().find(forks), None);
    (0..calls.len()).filter(|index| calls[*index].starts_with("execve")).collect()
}

fn a_call_costs_one_execve_and_no_fork() {
    let sandbox = with_recorder();
    for verb in ["ADD", "ADD", "CHECK", "DEL", "STATUS", "GC", "VERSION", ""] {
        let (output, calls) = strace(&sandbox, verb, &[]);
        output.ok();
        let [0, build] = execs(&calls)[..] else { panic!("{verb}: {calls:#?}") };
        assert_has(&calls[build], &["/.cni-shim/builds/"]);
        let forbidden = ["read(0,", "pread64(0,", "brk", "mmap", "socket", "rt_sig"];
        let is_forbidden = |call: &&String| forbidden.iter().any(|it| call.starts_with(it));
        assert_eq!(calls[..build].iter().find(is_forbidden), None);
    }
}

fn the_slow_path_adds_one_execve() {
    let sandbox = with_recorder();
    fs::remove_file(sandbox.which("bridge")).unwrap();
    let (output, calls) = strace(&sandbox, "CHECK", &[]);
    cni_error(&output, 101);
    let [0, command] = execs(&calls)[..] else { panic!("{calls:#?}") };
    assert_has(&calls[command], &["/cni-shim\", ["]);
}

fn a_busy_build_is_tried_again() {
    let sandbox = with_recorder();
    let (output, calls) = strace(&sandbox, "ADD", &["-e", "inject=execve:error=ETXTBSY:when=1..3"]);
    assert_has(&output.ok().stdout, &["CNI_COMMAND=ADD"]);
    assert!(calls.iter().filter(|call| call.contains("ETXTBSY")).count() >= 2, "{calls:#?}");
    assert!(execs(&calls)[1..].iter().all(|index| calls[*index].contains("/builds/")));
}

fn a_build_that_stays_busy_is_an_error() {
    let sandbox = with_recorder();
    let _writer = File::options().append(true).open(sandbox.which("bridge")).unwrap();
    assert_has(&cni_error(&sandbox.call("bridge", "ADD", "pod"), 101), &["text file busy"]);
}
