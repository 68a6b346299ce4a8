//! Tells the entries what to watch, and when `heal` is next due. [`cni_shim_entry::watch`] has the
//! file's format. A failure to write it costs only a `heal` too many, so none is reported.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use cni_shim_entry::hosted;
use cni_shim_entry::layout::{K3S_CURRENT, K3S_MULTICALL, WATCH};
use cni_shim_entry::text::Fingerprint;
use cni_shim_entry::watch::{INTERVAL, Last, SIZE, WIDTH, Watch};

use crate::names::Time;
use crate::netconf::ConfFile;
use crate::store::{Store, disk};

/// Each path costs a call about two microseconds.
const PATHS_MAX: usize = 32;

/// Lists what is to be watched, the most important first, and returns its fingerprint.
pub fn renew(store: &Store, conf_dir: Option<&Path>, files: &[ConfFile]) -> Option<Fingerprint> {
    let table = store.state().and_then(|state| store.active_table(&state)).unwrap_or_default();
    // A file that is not in the table may be one that an installer is still writing.
    let mut names = store.top().names().unwrap_or_default();
    names.sort_by_key(|name| table.keys().any(|it| it.as_str() == name));
    let chosen = || files.iter().filter(|file| file.chosen);
    let needs = || chosen().flat_map(|file| &file.needs);
    let current = Path::new("..").join(K3S_CURRENT);
    let of_k3s = store.k3s().map(|_| [&*current, Path::new(K3S_MULTICALL)]);
    let paths = [Path::new(".")].into_iter().chain(of_k3s.into_iter().flatten()).chain(conf_dir);
    let paths =
        paths.chain(chosen().map(|file| &*file.path)).chain(needs().map(|need| &*need.file));
    // `cp` writes into a file that is there, which does not change the directory.
    let needed = needs().map(|need| Path::new(need.plugin.as_str()));

    let (mut list, mut seen) = (Vec::new(), BTreeSet::new());
    for path in paths
        .chain(needed)
        .chain(names.iter().map(Path::new))
        .filter(|path| seen.insert(*path))
        .take(PATHS_MAX)
    {
        let path = path.as_os_str().as_bytes();
        if WIDTH + list.len() + path.len() < SIZE - 1
            && path.first() > Some(&b' ')
            && !path.contains(&b'\n')
        {
            list.extend(path.iter().chain(b"\n"));
        }
    }
    list.resize(SIZE - WIDTH, b' ');
    // It is written in place, since a running heal holds its lock.
    let file = disk::open_or_create(&store.path(WATCH), disk::PRIVATE_FILE).ok()?;
    let mut listed = vec![0; list.len()];
    if file.read_exact_at(&mut listed, WIDTH as u64).is_err() || listed != list {
        file.write_all_at(&list, WIDTH as u64).ok()?;
    }
    fingerprint(store)
}

pub fn fingerprint(store: &Store) -> Option<Fingerprint> {
    look(store).map(|watch| watch.now)
}

/// Whether nothing waits for `heal` to see it. So it is in a store that is not made yet.
pub fn is_current(store: &Store) -> bool {
    !store.path(WATCH).exists() || look(store).is_some_and(|watch| watch.is_current())
}

/// Notes which state has been `seen`, and in what time `heal` is `due`. `None` leaves either as it is.
pub fn note(store: &Store, seen: Option<Fingerprint>, due: Option<Duration>) {
    let Some(watch) = look(store) else { return };
    let (now, last) = (Time::now().0, watch.last);
    let Some(seen) = seen.or(last.map(|last| last.seen)) else { return };
    let due = due.map(|due| now + due.as_secs().min(INTERVAL)).or(last.map(|last| last.due));
    let due = due.unwrap_or(now + INTERVAL);
    if last.is_none_or(|last| (last.due, last.seen) != (due, seen)) {
        watch.note(Last { due, seen });
    }
}

fn look(store: &Store) -> Option<Watch> {
    Watch::look(&mut hosted::site_of(&store.command_path())?)
}
