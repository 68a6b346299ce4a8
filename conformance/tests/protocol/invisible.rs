//! A compiled plugin inherits the same through its entry as on a direct call.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use cni_shim_lab::{Test, files};
use nix::libc;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};

use crate::support::{Sandbox, assert_has, script};

pub const RECORDER: &str = env!("CARGO_BIN_EXE_recorder");

pub fn tests() -> Vec<Test> {
    let paths = ["fast", "healing", "following-k3s"];
    let mut tests = Vec::from(paths.map(|path| Test::case(the_plugin_inherits_everything, path)));
    tests.push(Test::new(a_request_that_was_read_is_handed_on_whole));
    tests
}

/// A stable directory with the recorder as `bridge`.
pub fn with_recorder() -> Sandbox {
    let sandbox = Sandbox::new();
    symlink(RECORDER, sandbox.at("bridge")).unwrap();
    sandbox.install(sandbox.at("bridge"), "core@1");
    sandbox
}

fn the_plugin_inherits_everything(path: &str) {
    let sandbox = if path == "following-k3s" { beside_k3s() } else { with_recorder() };
    let stdin = b"\xff\0 no JSON, and more than a pipe holds ".repeat(4000);
    for (container, is_odd) in [("plain", false), ("odd", true)] {
        match path {
            "healing" => sandbox.make_heal_due(),
            "following-k3s" => upgrade_k3s(&sandbox, container),
            _ => {}
        }
        let [through, direct] = [&*sandbox.entry("bridge"), RECORDER.as_ref()].map(|program| {
            let mut command = command(program, "ADD", container);
            if is_odd {
                make_odd(&mut command);
            }
            record(command, &stdin)
        });
        assert_eq!(through, direct);
        assert_has(&through, &["/any/bridge\\x00--flag\\x00", "\\xff=", "\\xff\\x00 no JSON"]);
        assert_eq!(through.contains("fd 7: /dev/null") && !through.contains("fd 2:"), is_odd);
        assert_eq!(sandbox.has_healed(), path != "fast");
        if path == "following-k3s" {
            assert_eq!(sandbox.table(), format!("bridge=k3s@{container}"));
        }
    }
}

fn beside_k3s() -> Sandbox {
    let sandbox = Sandbox::new();
    upgrade_k3s(&sandbox, "first");
    sandbox.run(["install"]);
    sandbox
}

fn upgrade_k3s(sandbox: &Sandbox, release: &str) {
    files::copy_program(RECORDER, sandbox.at(&format!("{release}/bin/cni")));
    symlink("cni", sandbox.at(&format!("{release}/bin/bridge"))).unwrap();
    let _ = fs::remove_file(sandbox.at("current"));
    symlink(sandbox.at(release), sandbox.at("current")).unwrap();
}

/// The slow path reads the request when two builds speak different versions.
fn a_request_that_was_read_is_handed_on_whole() {
    let sandbox = with_recorder();
    sandbox.call("bridge", "ADD", "pod").ok();
    sandbox.install(sandbox.program("2/bridge", script(&["1.0.0", "1.1.0"], "exit 1")), "core@2");
    for padding in [0, (16 << 20) + 5000] {
        let stdin = format!("{{ \"cniVersion\" : \"1.0.0\" }}{}\n", " ".repeat(padding));
        let [through, direct] = [&*sandbox.entry("bridge"), RECORDER.as_ref()]
            .map(|program| record(command(program, "CHECK", "pod"), stdin.as_bytes()));
        let in_memory = direct.replace("fd 0: pipe", "fd 0: /memfd:cni-request (deleted)");
        assert!(through == in_memory, "{:.4000}", through);
    }
}

fn command(program: &Path, verb: &str, container: &str) -> Command {
    let mut command = Command::new(program);
    command.arg0("/any/bridge").args(["--flag", ""]).current_dir("/usr").env_clear();
    command.envs([("CNI_COMMAND", verb), ("CNI_CONTAINERID", container), ("CNI_IFNAME", "eth0")]);
    command.env(OsStr::from_bytes(b"NOT_UTF8_\xff"), "").env("RUST_LOG", "trace");
    command
}

/// Ignores and blocks signals, sets the umask, opens descriptor 7 and closes standard error.
fn make_odd(command: &mut Command) {
    let null = File::open("/dev/null").unwrap();
    let prepare = move || {
        SigSet::from_iter([Signal::SIGUSR1, Signal::SIGTERM]).thread_block()?;
        // SAFETY: no handler is installed, and the child uses neither descriptor for anything else.
        unsafe {
            for ignored in [Signal::SIGPIPE, Signal::SIGCHLD, Signal::SIGHUP] {
                signal(ignored, SigHandler::SigIgn)?;
            }
            libc::umask(0o071);
            libc::dup2(null.as_raw_fd(), 7);
            libc::fcntl(7, libc::F_SETFD, 0);
            libc::close(2);
        }
        Ok(())
    };
    // SAFETY: the closure makes only system calls.
    unsafe { command.pre_exec(prepare) };
}

/// What the recorder saw, once it is known to have had the process ID of the caller's child.
fn record(mut command: Command, stdin: &[u8]) -> String {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let pid = format!("pid: {}\n", child.id());
    child.stdin.take().unwrap().write_all(stdin).unwrap();
    let output = child.wait_with_output().unwrap();
    let seen = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && seen.starts_with(&pid), "{pid}{seen:.4000}");
    seen[pid.len()..].into()
}
