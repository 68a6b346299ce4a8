//! The top level of the stable directory: entries, links, and who may write to them.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cni_shim_entry::layout::{ATTACHMENTS, BUILDS, GENERATIONS, STATE};

use super::{Finding, Id, Node};
use crate::store::top::Kind;
use crate::store::{self, Origin, Row, Wish, place};
use crate::{executable, verify};

pub fn check(node: &Node) -> Vec<Finding> {
    let Ok(contents) = &node.contents else { return Vec::new() };
    let (top, dir) = (node.store.top(), node.store.dir());
    let mut findings = Vec::new();
    for name in contents.layers.names() {
        let wish = contents.layers.top(name);
        findings
            .extend(wish.and_then(|wish| entry(node, name.as_str(), wish, top.look(name).kind)));
    }

    for name in top.names().unwrap_or_default() {
        let (kind, path) = (top.look(&name).kind, dir.join(&name));
        // Until cni-shim is installed, k3s's links are as they should be.
        let is_expected = kind == Kind::K3sLink && !contents.state.is_managed();
        if !is_expected && !node.has_in_table(&name.to_string_lossy()) {
            findings.extend(link(&path));
        }
    }

    let command = node.store.command_path();
    if contents.state.is_managed()
        && let Err(error) = verify::check_program(&command)
    {
        let cause = format!(
            "the entries cannot hand over to it, to follow k3s or to sweep records: {error:#}"
        );
        let finding = Finding::new(Id::EntryMissing, &command, cause, "run `cni-shim install`");
        findings.push(finding.error_if(node.needs_in_use().any(|(_, need)| need.is_meta)));
    }
    findings
}

/// What is wrong with the file at a name that is in the table.
fn entry(node: &Node, name: &str, wish: &Wish, kind: Kind) -> Option<Finding> {
    let (path, row) = (&node.store.dir().join(name), &wish.row);
    let (bundle, sync) = (&row.bundle, "run `cni-shim sync`");
    let finding = match kind {
        Kind::Entry | Kind::OtherEntry => return None,
        Kind::Absent => Finding::new(
            Id::EntryMissing,
            path,
            format!("the entry for {name} of {bundle} is gone"),
            sync,
        ),
        Kind::Directory => Finding::new(
            Id::EntryMissing,
            path,
            format!("a directory is in place of the entry for {name}"),
            format!("move it away, then {sync}"),
        ),
        Kind::DanglingLink => Finding { remedy: sync.into(), ..link(path)? },
        Kind::DamagedEntry => {
            let fault = verify::check_program(path).err().map(|error| format!("{error:#}"));
            let cause = fault.as_deref().unwrap_or("its mode was changed, or it is a link");
            let finding = Finding::new(
                Id::EntryDamaged,
                path,
                format!("the entry is damaged: {cause}"),
                sync,
            );
            return Some(finding.error_if(fault.is_some() && node.runs(name)));
        }
        Kind::K3sLink => {
            let cause =
                format!("k3s's link is in place of the entry, so {name} of {bundle} is not run");
            return Some(Finding::new(Id::EntryOverwritten, path, cause, sync));
        }
        // Installers copy the same file again whenever their pod restarts.
        Kind::Foreign if is_copy_of(path, row) => return None,
        Kind::Foreign => match verify::check_program(path) {
            Ok(()) => {
                let cause = format!(
                    "another file was written over the entry, and hides {name} of {bundle}"
                );
                let remedy = match wish.origin {
                    Origin::Declaration => {
                        format!("{name} is declared, so `cni-shim sync` puts the entry back")
                    }
                    _ if executable::is_script(path) => format!(
                        "if this script needs no file beside it, keep it with `cni-shim adopt \
                         {name}`; or delete it, then {sync}"
                    ),
                    _ => format!("{sync}, which saves it and tests it on a trial pod"),
                };
                return Some(Finding::new(Id::EntryOverwritten, path, cause, remedy));
            }
            Err(error) => {
                let cause = format!("the entry was written over, and {error:#}");
                Finding::new(Id::EntryDamaged, path, cause, format!("delete it, then {sync}"))
            }
        },
    };
    Some(finding.error_if(node.runs(name)))
}

fn is_copy_of(path: &Path, row: &Row) -> bool {
    let is_alike = |meta: fs::Metadata| meta.is_file() && meta.len() == row.build.size;
    path.symlink_metadata().is_ok_and(is_alike)
        && verify::check_program(path).is_ok()
        && store::hash_file(path).is_ok_and(|digest| digest == row.build.digest)
}

fn link(path: &Path) -> Option<Finding> {
    let target = fs::read_link(path).ok()?;
    let (name, shown) = (path.file_name()?.display(), target.display());
    if !path.exists() {
        let cause = format!("it is a link to {shown}, which does not exist");
        return Some(Finding::new(
            Id::LinkDangling,
            path,
            cause,
            "install the plugin again, or remove the link",
        ));
    }
    target.is_absolute().then(|| {
        let cause =
            format!("it is a link to {shown}, which dangles in a pod that mounts this directory");
        Finding::new(Id::LinkAbsolute, path, cause, format!("run `cni-shim adopt {name}`"))
    })
}

/// Whoever can write to one of these decides what the runtime runs as root.
pub fn permissions(node: &Node) -> Vec<Finding> {
    let (store, top) = (&node.store, node.store.top());
    let dir = store.dir().canonicalize().unwrap_or_default();
    let mut paths = Vec::from_iter(dir.ancestors().map(PathBuf::from));
    let names = top.names().unwrap_or_default().into_iter();
    paths.extend(
        names.filter(|name| top.look(name).kind != Kind::DamagedEntry).map(|name| dir.join(name)),
    );
    paths.extend([store.command_path(), store.root()]);
    paths.extend([STATE, BUILDS, GENERATIONS, ATTACHMENTS].map(|name| store.path(name)));
    for number in store.generations().unwrap_or_default() {
        paths.extend([store.generation_dir(number), store.table_path(number)]);
    }
    paths.extend(store.digests().unwrap_or_default().iter().map(|digest| store.build_dir(digest)));

    let exposed = |path: &PathBuf| {
        place::exposure(path)?;
        let meta = path.metadata().ok()?;
        let (owner, mode) = (meta.uid(), meta.mode() & 0o7777);
        // In a sticky directory, such as /tmp, nobody can replace what is below.
        if owner == 0 && mode & 0o1000 != 0 && !path.starts_with(&dir) {
            return None;
        }
        let cause = format!(
            "it has mode {mode:o} and belongs to user {owner}, so others than root can choose \
             what runs as root"
        );
        Some(Finding::new(Id::PermissionsUnsafe, path, cause, "`chown root` and `chmod go-w` it"))
    };
    paths.iter().filter_map(exposed).collect()
}
