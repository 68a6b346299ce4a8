//! A temporary stable directory, and script plugins that say which build they are.

// Each suite uses a part.
#![allow(dead_code)]

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::ops::Deref;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use cni_shim_lab::{Attachment, Output, Run, StableDir, files};
use serde_json::Value;
use tempfile::TempDir;

/// A plugin that answers VERSION with `versions`, and runs `body` for any other call.
pub fn script(versions: &[&str], body: &str) -> String {
    let answer = format!(r#"{{"cniVersion":"1.0.0","supportedVersions":{versions:?}}}"#);
    format!("#!/bin/sh\n[ \"$CNI_COMMAND\" != VERSION ] || {{ echo '{answer}'; exit; }}\n{body}\n")
}

/// The body of a plugin that prints its name, its `tag`, the verb, `CNI_PATH` and its request.
pub fn echo(tag: &str) -> String {
    let format = r#"{"name":"%s","tag":"%s","verb":"%s","path":"%s","request":%s}"#;
    let values = format!(r#""${{0##*/}}" '{tag}' "$CNI_COMMAND" "$CNI_PATH" "${{request:-null}}""#);
    format!("request=$(cat)\nprintf '{format}' {values}")
}

pub fn plugin(tag: &str) -> String {
    script(&["0.3.1", "0.4.0", "1.0.0"], &echo(tag))
}

pub struct Sandbox {
    dir: StableDir,
    root: PathBuf,
    _temporary: TempDir,
}

impl Deref for Sandbox {
    type Target = StableDir;

    fn deref(&self) -> &StableDir {
        &self.dir
    }
}

impl Sandbox {
    /// Its stable directory does not exist yet.
    pub fn new() -> Self {
        let temporary = TempDir::new().unwrap();
        let root = temporary.path().canonicalize().unwrap();
        fs::set_permissions(&root, Permissions::from_mode(0o755)).unwrap();
        Self { dir: StableDir::new(root.join("stable")), root, _temporary: temporary }
    }

    /// With `names` installed as `core@1`.
    pub fn with(names: &[&str]) -> Self {
        let sandbox = Self::new();
        sandbox.upgrade("1", names);
        sandbox
    }

    /// A path beside the stable directory.
    pub fn at(&self, name: &str) -> String {
        self.root.join(name).to_str().unwrap().into()
    }

    pub fn entry(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    pub fn in_store(&self, name: &str) -> PathBuf {
        self.path().join(".cni-shim").join(name)
    }

    pub fn program(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        files::write_program(self.at(name), content);
        self.at(name)
    }

    /// A compiled plugin that behaves as the script `content` does.
    pub fn compiled(&self, name: &str, content: impl AsRef<[u8]>) {
        files::write_compiled(self.at(name), self.program(&format!("scripts/{name}"), content));
    }

    pub fn file(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        files::write(self.at(name), content);
        self.at(name)
    }

    /// A directory in which each of `names` is a build of its own, with this tag.
    pub fn source(&self, dir: &str, tag: &str, names: &[&str]) -> String {
        for name in names {
            self.program(&format!("{dir}/{name}"), format!("{}# {name}\n", plugin(tag)));
        }
        self.at(dir)
    }

    /// Installs `names` as `core@TAG`.
    #[track_caller]
    pub fn upgrade(&self, tag: &str, names: &[&str]) {
        let source = self.source(&format!("sources/{tag}"), tag, names);
        self.run(["install", &source, "--all", "--as", &format!("core@{tag}")]);
    }

    pub fn call_command(&self, name: &str, verb: &str, container: &str) -> Command {
        self.caller().command(name, verb, &Attachment::new(container, "/proc/self/ns/net"))
    }

    pub fn call(&self, name: &str, verb: &str, container: &str) -> Output {
        self.call_command(name, verb, container).run_with(r#"{"cniVersion":"1.0.0"}"#)
    }

    /// The tag of the build that answers a call.
    #[track_caller]
    pub fn tag(&self, name: &str, verb: &str, container: &str) -> String {
        let answer = self.call(name, verb, container).ok().json();
        assert_eq!(answer["name"], name);
        answer["tag"].as_str().unwrap().into()
    }

    /// The tag of the active build.
    #[track_caller]
    pub fn serves(&self, name: &str) -> String {
        self.tag(name, "STATUS", "")
    }

    /// The active table, as `name=bundle` for each row.
    #[track_caller]
    pub fn table(&self) -> String {
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let row = |row: &Value| format!("{}={}", text(&row["name"]), text(&row["bundle"]));
        let status = self.json(["status"]);
        status["plugins"].as_array().unwrap().iter().map(row).collect::<Vec<_>>().join(" ")
    }

    /// Sends calls through the slow path, as any that is traced goes.
    pub fn take_slow_path(&self) {
        self.run(["trace", "on"]);
    }

    /// Whether `heal` has run since this was last asked.
    pub fn has_healed(&self) -> bool {
        self.wait_for_heal();
        fs::remove_file(self.in_store("last-heal")).is_ok()
    }

    /// Runs `work`, and asserts that it left every file of the stable directory as it was.
    #[track_caller]
    pub fn unchanged_by<T>(&self, work: impl FnOnce() -> T) -> T {
        let before = inventory(self.path());
        let result = work();
        assert_eq!(inventory(self.path()), before);
        result
    }

    /// Asserts that a command is refused, says `text` and changes nothing.
    #[track_caller]
    pub fn refuses(&self, args: impl IntoIterator<Item: AsRef<OsStr>>, text: &str) -> Output {
        let output = self.unchanged_by(|| self.try_run(args)).fails_with(text);
        assert_eq!(output.status.code(), Some(1), "{output:?}");
        output
    }
}

/// Each path with what would tell that it was written or replaced. The tally is only a count.
fn inventory(path: &Path) -> BTreeMap<PathBuf, [i128; 5]> {
    let Some(it) = path.symlink_metadata().ok().filter(|_| !path.ends_with("tally")) else {
        return BTreeMap::new();
    };
    let mut stamp = [it.ino().into(), it.mode().into(), 0, 0, 0];
    let mut all = BTreeMap::new();
    if it.is_dir() {
        all.extend(files::names(path).iter().flat_map(|name| inventory(&path.join(name))));
    } else {
        stamp[2..].copy_from_slice(&[it.len().into(), it.mtime().into(), it.mtime_nsec().into()]);
    }
    all.insert(path.into(), stamp);
    all
}

/// Asserts that a call failed with a well-formed CNI error, and returns its `msg` and `details`.
#[track_caller]
pub fn cni_error(output: &Output, code: u64) -> String {
    let error = output.json();
    assert!(output.status.code() == Some(1) && error["code"] == code, "not {code}: {output:?}");
    let [version, msg, details] =
        ["cniVersion", "msg", "details"].map(|key| error[key].as_str().unwrap_or_default());
    assert!(![version, msg, details].contains(&""), "{output:?}");
    let text = format!("{msg}; {details}");
    for phrase in ["not found", "no such file or directory"] {
        assert!(!text.to_lowercase().contains(phrase), "containerd takes {text:?} for a success");
    }
    text
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in {text}");
    }
}

/// Cuts a file short, in place.
pub fn truncate(path: impl AsRef<Path>, size: u64) {
    Command::new("truncate").arg(format!("--size={size}")).arg(path.as_ref()).run().ok();
}
