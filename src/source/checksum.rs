//! `--sha256`: a hash, or a checksum file as `sha256sum`, BSD's `sha256` or OpenSSL writes it.

use std::fmt;
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest as _, Sha256};

use crate::names::Digest;
use crate::node::input;
use crate::text;

/// The hash that `argument` gives for the file `source`. If it names a checksum file, that is at `path`.
pub fn expected(argument: &str, path: &Path, source: &Path) -> Result<Digest> {
    let literal = argument.trim();
    ensure!(!literal.is_empty(), "--sha256 is empty; whatever was to produce the hash failed");
    let digest = match parse_line(literal) {
        Some((digest, _)) if !path.exists() => digest,
        _ => {
            // It may be a pipe, as from `<(curl …)`.
            let content = File::open(path).and_then(input::read_stream).with_context(|| {
                format!("--sha256 {argument:?} is neither 64 hex digits nor a checksum file")
            })?;
            in_file(&String::from_utf8_lossy(&content), source)
                .with_context(|| format!("cannot use {argument}"))?
        }
    };
    ensure!(
        digest != Digest::of(Sha256::new()),
        "--sha256 is {digest}, the hash of nothing: the download or the pipeline that computed it \
         failed silently; get the hash again"
    );
    Ok(digest)
}

/// The error for a source that does not have the expected hash.
#[derive(Debug)]
pub struct Mismatch(String);

impl fmt::Display for Mismatch {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "checksum mismatch: {}; download it again", self.0)
    }
}

pub fn compare(path: &Path, found: &Digest, expected: &Digest) -> Result<()> {
    let path = path.display();
    ensure!(found == expected, Mismatch(format!("{path} has the SHA-256 {found}, not {expected}")));
    Ok(())
}

/// A lone hash counts whatever it names, since downloads get renamed.
fn in_file(content: &str, source: &Path) -> Result<Digest> {
    ensure!(!content.contains('\0'), "it is binary, or UTF-16; give a text file in UTF-8");
    let lines: Vec<_> =
        content.trim_start_matches('\u{feff}').split(['\r', '\n']).filter_map(parse_line).collect();
    let named = |(_, name): &&(Digest, &str)| Path::new(name).file_name() == source.file_name();
    match (lines.iter().find(named), &lines[..]) {
        (Some((digest, _)), _) | (None, [(digest, _)]) => Ok(digest.clone()),
        (None, []) => bail!("it holds no SHA-256; download it again"),
        (None, _) => bail!(
            "it has no line for {:?}, only for: {}",
            source.file_name().unwrap_or_default(),
            text::list(lines.iter().take(20).map(|(_, name)| name))
        ),
    }
}

/// The hash on a line, and the file name beside it.
fn parse_line(line: &str) -> Option<(Digest, &str)> {
    let line = line.trim();
    let (hash, name) = match ["SHA256", "SHA2-256"].iter().find_map(|tag| line.strip_prefix(tag)) {
        Some(tagged) if tagged.contains('=') => {
            let (name, hash) = tagged.rsplit_once('=')?;
            (hash.trim(), name.trim().trim_matches(['(', ')']))
        }
        _ => line.split_once(char::is_whitespace).unwrap_or((line, "")),
    };
    let digest = hash.trim_start_matches("sha256:").parse().ok()?;
    Some((digest, name.trim().trim_start_matches('*')))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_checksum_files_as_people_have_them() {
        let (hash, other) = ("ab".repeat(32), "cd".repeat(32));
        for content in [
            hash.clone(),
            format!("{}\r\n", hash.to_uppercase()),
            format!("\u{feff}{hash} *renamed.tgz\r\n\r\n"),
            format!("# release\n{other}  other.tgz\n{hash}\t./dist/my plugins.tgz\n"),
            format!("SHA256 (other.tgz) = {other}\nSHA256 (my plugins.tgz) = {hash}\n"),
            format!("sha256:{hash}"),
            format!("SHA2-256(my plugins.tgz)= {hash}\n"),
            format!("{other}  other.tgz\r{hash}  my plugins.tgz\r"),
        ] {
            let found = in_file(&content, "/tmp/my plugins.tgz".as_ref());
            assert_eq!(found.unwrap().as_str(), hash, "{content:?}");
        }
        assert!(in_file(&format!("{hash}  a\n{other}  b\n"), "c".as_ref()).is_err());
    }
}
