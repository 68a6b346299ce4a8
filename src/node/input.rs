//! Bounded reading of files that other programs own.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Result, anyhow, ensure};
use serde_json::Value;
use serde_saphyr::budget::BudgetBreach;

use crate::os;

const MAX_BYTES: u64 = 16 << 20;
pub const MAX_DEPTH: usize = 128;
/// About 5,000 objects as kubectl prints them. A value can take 350 bytes of memory.
const MAX_YAML_VALUES: usize = 150_000;
/// A runtime's file has a few KiB, and TOML can take 200 times its size in memory.
const MAX_TOML_BYTES: usize = 256 << 10;

/// Reads a regular file. A FIFO or a device is refused, since it may never end.
pub fn read(path: &Path) -> io::Result<String> {
    let bytes = read_stream(os::open_regular(path)?)?;
    if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
        return Err(io::Error::other("it is in UTF-16 and must be saved as UTF-8"));
    }
    // Go replaces bytes that are not UTF-8, too.
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Reads to the end, or fails at the limit.
pub fn read_stream(stream: impl Read) -> io::Result<Vec<u8>> {
    // Most files fit, and then take one read. An empty vector would begin with 32 bytes.
    let mut bytes = Vec::with_capacity(8 << 10);
    if stream.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(io::Error::other(format!("it is over the limit of {} MiB", MAX_BYTES >> 20)));
    }
    Ok(bytes)
}

/// The documents of a YAML stream. The parser's budget also bounds what aliases expand to.
pub fn yaml(text: &str) -> Result<Vec<Value>> {
    let parse = || {
        let options = serde_saphyr::options! {
            budget: serde_saphyr::budget! {
                max_depth: MAX_DEPTH,
                max_documents: MAX_YAML_VALUES,
                max_nodes: MAX_YAML_VALUES,
                max_events: 2 * MAX_YAML_VALUES,
            },
            alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: 100_000 },
            duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins,
            strict_booleans: true,
            with_snippet: false,
        };
        serde_saphyr::from_multiple_with_options(text, options).map_err(|error| explain(&error))
    };
    // The parser recurses in large frames, and the caller's stack may be small.
    thread::scope(|scope| {
        let parser = thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, parse)?;
        parser.join().map_err(|_| anyhow!("the YAML parser failed"))?
    })
}

fn explain(error: &serde_saphyr::Error) -> anyhow::Error {
    use serde_saphyr::Error::{AliasError, AliasReplayLimitExceeded, Budget};
    match error {
        AliasError { error, .. } => explain(error),
        Budget { breach: BudgetBreach::Depth { .. }, .. } => too_deep(),
        Budget { .. } | AliasReplayLimitExceeded { .. } => {
            anyhow!("it holds over {MAX_YAML_VALUES} values, or its aliases expand to too many")
        }
        _ => anyhow!("invalid YAML: {error}"),
    }
}

pub fn too_deep() -> anyhow::Error {
    anyhow!("it is nested beyond the limit of {MAX_DEPTH} levels")
}

pub fn toml(path: &Path) -> Result<toml::Table> {
    let text = read(path)?;
    ensure!(text.len() <= MAX_TOML_BYTES, "it is over the limit of {} KiB", MAX_TOML_BYTES >> 10);
    text.parse().map_err(|error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        anyhow!("{} at line {}", error.message(), before.matches('\n').count() + 1)
    })
}

/// The value that `keys` lead to through nested tables.
pub fn lookup<'a>(table: &'a toml::Table, keys: &[&str]) -> Option<&'a toml::Value> {
    let (first, rest) = keys.split_first()?;
    rest.iter().try_fold(table.get(*first)?, |value, key| value.get(key))
}

pub fn strings(list: Option<&toml::Value>) -> impl Iterator<Item = &str> {
    list.and_then(toml::Value::as_array).into_iter().flatten().filter_map(toml::Value::as_str)
}

/// The paths that match `pattern` under `dir`, sorted.
pub fn matching(dir: &Path, pattern: &str) -> Vec<PathBuf> {
    let pattern = Path::new(&glob::Pattern::escape(&dir.to_string_lossy())).join(pattern);
    glob::glob(&pattern.to_string_lossy()).into_iter().flatten().flatten().collect()
}
