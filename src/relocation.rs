//! Notices that k3s has left the stable directory that has the store.
//!
//! A k3s with `--data-dir` runs from the default data dir whenever its release is unpacked there, as
//! after `k3s kubectl`. Its containerd then runs that directory's plugins, until an upgrade that is
//! unpacked in the usual place brings it back.

use crate::node;
use crate::store::Store;

pub struct Relocation {
    /// Has the latest wishes, and k3s no longer uses it.
    pub from: Store,
    /// k3s uses it. It has no store, or one that k3s left earlier.
    pub to: Store,
}

impl Relocation {
    /// The move that is due, if `store` is at either end of it.
    pub fn of(store: &Store) -> Option<Self> {
        store.k3s()?;
        let dirs = node::k3s_stable_dirs();
        if dirs.len() < 2 || !dirs.iter().any(|dir| dir == store.dir()) {
            return None;
        }
        let stores = dirs.iter().filter_map(|dir| Store::open(dir).ok());
        let (mut used, unused): (Vec<_>, Vec<_>) =
            stores.partition(|it| node::runtime_using(it.dir()).is_some());
        let to = used.pop().filter(|_| used.is_empty())?;
        let moves = |it: &Store| it.state().ok().filter(|it| it.is_managed()).map(|it| it.moves);
        let from = unused.into_iter().max_by_key(moves).filter(|from| moves(from) > moves(&to))?;
        Some(Self { from, to })
    }
}
