//! Files for tests. Each function creates missing parent directories.
//!
//! Programs are written by a child process. Written here, another thread's `fork` could inherit the
//! open file, and running it would fail with "text file busy".

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::{Component, Run};

#[track_caller]
pub fn write(path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

/// Writes an executable file, in place of any file or link that is there.
#[track_caller]
pub fn write_program(path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
    Command::new("install").args(["-DT", "/dev/stdin"]).arg(path.as_ref()).run_with(content).ok();
}

/// Writes a compiled plugin that only runs `program`, for a test that needs more than a script.
/// Needs [`Component::Multicall`].
#[track_caller]
pub fn write_compiled(path: impl AsRef<Path>, program: impl AsRef<Path>) {
    let (name, program) =
        (path.as_ref().file_name().unwrap().display(), program.as_ref().display());
    let trailer = format!("\0compiled\n/dev/null\n{name} {program}\n");
    write_program(&path, [fs::read(Component::Multicall.path()).unwrap(), trailer.into()].concat());
}

/// Copies an executable file, in place of any file or link that is there.
#[track_caller]
pub fn copy_program(from: impl AsRef<Path>, to: impl AsRef<Path>) {
    Command::new("install").arg("-DT").args([from.as_ref(), to.as_ref()]).run().ok();
}

/// The names in a directory, sorted; none if it does not exist.
pub fn names(dir: impl AsRef<Path>) -> Vec<String> {
    let files = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut names: Vec<_> = files.map(|file| file.file_name().display().to_string()).collect();
    names.sort();
    names
}

#[track_caller]
pub fn same_content(a: impl AsRef<Path>, b: impl AsRef<Path>) -> bool {
    fs::read(a).unwrap() == fs::read(b).unwrap()
}
