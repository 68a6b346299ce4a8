//! The trace on disk: two files of bounded size, with a line of JSON when a call begins, so that
//! one which hangs is seen, and another when it ends. A file's first line has the [`Latencies`] of all
//! earlier files.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use anyhow::Result;

use super::Span;
use super::counts::Latencies;
use crate::store::Store;
use crate::store::disk::{self, At};

/// About 2,000 calls. When the newer file reaches it, that becomes the older one.
const FILE_MAX: u64 = 1536 << 10;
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
        let next = store.path("trace.new");
        [&next, &older].into_iter().try_for_each(|path| disk::remove(path))?;
        let first_line = serde_json::to_string(&latencies(store)?)? + "\n";
        disk::create(&next, disk::PRIVATE_FILE)?.write_all(first_line.as_bytes())?;
        // The newer file is never missing, or another call would begin one with no first line.
        fs::hard_link(&newer, older)?;
        fs::rename(next, newer)?;
    }
    Ok(())
}

/// Those of all calls that were ever traced. The few lines beyond a file's limit may come after the
/// next file was begun. They are never counted, so that no count can go down.
pub fn latencies(store: &Store) -> Result<Latencies> {
    let [_, newer] = paths(store);
    let bytes = read_file(&newer)?;
    let lines = bytes[..bytes.len().min(FILE_MAX as usize)].split(|byte| *byte == b'\n');
    let earlier = lines.clone().next().and_then(|line| serde_json::from_slice(line).ok());
    let mut all: Latencies = earlier.unwrap_or_default();
    parse(lines).iter().for_each(|span| all.add(span));
    Ok(all)
}

fn read_file(path: &PathBuf) -> Result<Vec<u8>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        bytes => bytes.at("read", path),
    }
}

/// Every call on record, in the order in which they began.
pub fn read(store: &Store) -> Result<Vec<Span>> {
    let files = paths(store).iter().map(read_file).collect::<Result<Vec<_>>>()?;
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
