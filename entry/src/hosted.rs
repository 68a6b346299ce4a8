//! What programs with a standard library ask about entries.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use crate::call::Call;
use crate::layout::{ENTRY_MAX, MARK};
use crate::route::Lookup;
use crate::site::Site;

/// The bytes that an entry of any release holds, and so `cni-shim` itself too.
pub fn mark() -> Vec<u8> {
    std::hint::black_box(MARK).to_ascii_uppercase()
}

fn has_mark(bytes: &[u8]) -> bool {
    let mark = mark();
    bytes.windows(mark.len()).any(|window| window[0] == mark[0] && window == mark)
}

/// The content of the file at `path`, if that is an entry of any release.
pub fn read_entry(path: &Path) -> Option<Vec<u8>> {
    let metadata = path.metadata().ok().filter(|it| it.is_file() && it.len() <= ENTRY_MAX)?;
    let mut bytes = Vec::with_capacity(usize::try_from(metadata.len()).ok()?);
    File::open(path).ok()?.take(ENTRY_MAX).read_to_end(&mut bytes).ok()?;
    has_mark(&bytes).then_some(bytes)
}

/// The site of the entry at `path`.
pub fn site_of(path: &Path) -> Option<Site> {
    let mut site = Site::default();
    site.locate(&CString::new(path.as_os_str().as_bytes()).ok()?).ok()?;
    Some(site)
}

/// The build that the file at `path` would exec if it were run with this process's environment.
/// The call is recorded as the entry would record it.
///
/// `None` if the file is no entry, or if the call needs the slow path: then execute the file.
pub fn build_behind(path: &Path) -> Option<PathBuf> {
    read_entry(path)?;
    let site = &mut site_of(path)?;
    let env: Vec<Vec<u8>> = std::env::vars_os()
        .map(|(name, value)| [name.into_vec(), value.into_vec()].join(&b'='))
        .collect();
    let call = Call::from_env(env.iter().map(Vec::as_slice));

    let mut lookup = Lookup::begin(site, &call);
    let errands = lookup.errands();
    if lookup.is_traced(&call) || errands.tear_down || errands.heal.is_some() {
        return None;
    }
    let route = lookup.settle(site, &call);
    let pick = route.pick().ok().filter(|_| !route.is_in_doubt() && !route.is_traced)?;
    Some(OsStr::from_bytes(pick.path(site).ok()?.to_bytes()).into())
}
