//! The system calls by which a command changes the disk, and faults at any one of them.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use cni_shim_lab::{Output, Run};

use super::Scene;

/// A `?` lets an architecture lack the call.
const CALLS: &str = "?open,openat,?creat,write,writev,pwrite64,copy_file_range,sendfile,ftruncate,\
    fallocate,fsync,fdatasync,?chmod,fchmod,fchmodat,?mkdir,mkdirat,?rmdir,?unlink,unlinkat,\
    ?rename,?renameat,renameat2,?link,linkat,?symlink,symlinkat";

#[derive(Clone, Debug)]
pub struct Syscall {
    pub name: String,
    /// Those that it names under the scene's `node`, relative to that, in order.
    pub paths: Vec<PathBuf>,
    pub line: String,
    /// Its place among the calls of its name, from 1. An open counts only those of its own path,
    /// since a command opens a varying number of files in `/proc`.
    ordinal: usize,
}

impl Syscall {
    fn parse(scene: &Scene, line: &str) -> Option<Self> {
        let line = line.trim_start_matches(|it: char| it.is_ascii_digit() || it == ' ');
        let (name, arguments) = line.split_once('(')?;
        // Paths stand in quotes, or in angle brackets after a descriptor.
        let words = arguments.split(['"', '<', '>']).skip(1).step_by(2).map(PathBuf::from);
        let mut words: Vec<_> = words.collect();
        if name == "unlinkat" {
            words = vec![words.iter().collect()];
        }
        let node = scene.at("node");
        let paths = words.iter().filter_map(|it| Some(it.strip_prefix(&node).ok()?.into()));
        Some(Self { name: name.into(), paths: paths.collect(), line: line.into(), ordinal: 0 })
    }

    pub fn is_open(&self) -> bool {
        self.name.starts_with("open")
    }

    fn changes_the_disk(&self) -> bool {
        let may_write = ["O_CREAT", "O_TRUNC"].iter().any(|flag| self.line.contains(flag));
        !self.paths.is_empty() && !self.line.contains(" = -1 ") && (may_write || !self.is_open())
    }
}

impl Scene {
    /// Runs a command that must succeed, and gives the calls by which it changed the disk.
    pub fn changes_of(&self, args: &[String]) -> Vec<Syscall> {
        let (output, mut calls) = self.strace(&[format!("--trace={CALLS}")], args);
        output.ok();
        for index in 0..calls.len() {
            let call = &calls[index];
            let is_alike = |other: &&Syscall| {
                other.name == call.name
                    && (!call.is_open() || other.paths.first() == call.paths.first())
            };
            calls[index].ordinal = calls[..=index].iter().filter(is_alike).count();
        }
        calls.retain(Syscall::changes_the_disk);
        // The files of the reserve are all made alike, so the first stands for the rest.
        let is_repeat = |path: &PathBuf| {
            path.parent().is_some_and(|dir| dir.ends_with("reserve")) && !path.ends_with("0")
        };
        calls.retain(|call| !call.paths.iter().any(is_repeat));
        calls
    }

    /// Runs a command with `fault`, as strace writes it, in place of one of its calls.
    pub fn run_with_fault(&self, args: &[String], call: &Syscall, fault: &str) -> Output {
        let Syscall { name, ordinal, paths, .. } = call;
        let mut options =
            vec![format!("--trace={name}"), format!("--inject={name}:{fault}:when={ordinal}")];
        if call.is_open() {
            options.push(format!("--trace-path={}", self.at("node").join(&paths[0]).display()));
        }
        // Stopping at only this call is far quicker. But it can send no signal, and it reaches the
        // plugins that are being verified, which write too.
        if fault.starts_with("error") && name != "write" {
            options.extend(["--seccomp-bpf".into(), "--follow-forks".into()]);
        }
        let (output, calls) = self.strace(&options, args);
        let is_hit = |it: &&Syscall| it.line.ends_with("(INJECTED)") || it.line.ends_with("= ?");
        let hit = calls.iter().find(is_hit).and_then(|hit| hit.paths.first());
        assert_eq!(hit, paths.first(), "the fault missed {call:?}: {output:?}");
        output
    }

    fn strace(&self, options: &[String], args: &[String]) -> (Output, Vec<Syscall>) {
        let (command, log) = (self.command(args), self.at("strace.log"));
        let mut strace = Command::new("strace");
        strace.args(["-qqy", "-s0", "--signal=none", "-o"]).arg(&log).args(options);
        let output = strace.arg(command.get_program()).args(command.get_args()).run();
        let log = fs::read_to_string(log).unwrap();
        (output, log.lines().filter_map(|line| Syscall::parse(self, line)).collect())
    }
}
