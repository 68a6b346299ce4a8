//! The trace on disk: two files of bounded size, with a line of JSON when a call begins, so that
//! one which hangs is seen, and another when it ends.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use anyhow::Result;

use super::Span;
use crate::store::Store;
use crate::store::disk::{self, At};

/// About 3,000 calls. When the newer file reaches it, that becomes the older one.
const FILE_MAX: u64 = 2 << 20;
/// The calls of about a hundred pods.
const RECENT: u64 = 512 << 10;

fn paths(store: &Store) -> [PathBuf; 2] {
    ["trace.old", "trace"].map(|name| store.path(name))
}

pub fn append(store: &Store, span: &Span) -> Result<()> {
    let [older, newer] = paths(store);
    let mut options = File::options();
    let mut file = options.append(true).create(true).mode(disk::PRIVATE_FILE).open(&newer)?;
    // One write, so that the lines of calls that end together do not mix.
    file.write_all(format!("{}\n", serde_json::to_string(span)?).as_bytes())?;

    let is_full = || newer.metadata().is_ok_and(|metadata| metadata.len() >= FILE_MAX);
    if is_full() && file.try_lock().is_ok() && is_full() {
        fs::rename(&newer, older)?;
    }
    Ok(())
}

/// Every call on record, in the order in which they began.
pub fn read(store: &Store) -> Result<Vec<Span>> {
    let read = |path: &PathBuf| match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        bytes => bytes.at("read", path),
    };
    let files = paths(store).iter().map(read).collect::<Result<Vec<_>>>()?;
    Ok(parse(files.iter().flat_map(|bytes| bytes.split(|byte| *byte == b'\n'))))
}

/// One container's calls among the latest, in the same order.
pub fn recent(store: &Store, container: &str) -> Vec<Span> {
    let mut bytes = Vec::new();
    for mut file in paths(store).iter().rev().flat_map(File::open) {
        let (wanted, mut end) = (RECENT.saturating_sub(bytes.len() as u64), Vec::new());
        let start = file.metadata().map_or(0, |it| it.len().saturating_sub(wanted));
        let _ = file.seek(SeekFrom::Start(start)).and_then(|_| file.read_to_end(&mut end));
        bytes = [end, bytes].concat();
    }
    let line_at = |at: usize| {
        let start = memchr::memrchr(b'\n', &bytes[..at]).map_or(0, |newline| newline + 1);
        &bytes[start..memchr::memchr(b'\n', &bytes[at..]).map_or(bytes.len(), |end| at + end)]
    };
    let field = format!("\"container\":{}", serde_json::Value::from(container));
    parse(memchr::memmem::find_iter(&bytes, &field).map(line_at))
}

/// The line of a call's end replaces that of its start.
fn parse<'a>(lines: impl Iterator<Item = &'a [u8]>) -> Vec<Span> {
    let spans = lines.filter_map(|line| serde_json::from_slice::<Span>(line).ok());
    let mut calls = BTreeMap::new();
    calls.extend(spans.map(|span| ((span.start_us, span.pid), span)));
    calls.into_values().collect()
}
