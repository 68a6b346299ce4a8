//! `.tar` and `.tgz` sources. Members go into the stage by content, so no path in an archive is
//! ever opened; one that leaves the archive still gets it refused, as a sign of foul play.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;
use tar::EntryType;

use super::checksum;
use super::files::{Content, Member, NOT_EXECUTABLE, Standing, without_platform};
use super::stage::Stage;
use crate::names::Digest;
use crate::store;
use crate::store::disk::At;
use crate::store::top::Stamp;

const SIZE_MAX: u64 = 4 << 30;
const MEMBERS_MAX: usize = 4096;
/// The most that may stand between two members. The `tar` crate holds long names in memory.
const HEADERS_MAX: u64 = 64 << 10;
const PATH_MAX: usize = 1024;
const LINKS_MAX: usize = 40;

const GZIP: &[u8] = b"\x1f\x8b";

/// Whether a file is meant as an archive, by its content or its name.
pub fn is_archive(file: &File, path: &Path) -> Result<bool> {
    let mut start = [0; 262];
    file.read_at(&mut start, 0).at("read", path)?;
    let others: [(&[u8], _); 4] = [
        (b"\xfd7zXZ", "xz"),
        (b"\x28\xb5\x2f\xfd", "zstd"),
        (b"BZh", "bzip2"),
        (b"PK\x03\x04", "zip"),
    ];
    if let Some((_, format)) = others.iter().find(|(magic, _)| start.starts_with(magic)) {
        bail!("{} is a {format} file; unpack it, or give a .tgz or .tar", path.display());
    }
    let has_extension = path.extension().is_some_and(|it| it == "tar" || it == "tgz" || it == "gz");
    Ok(has_extension || start.starts_with(GZIP) || start.ends_with(b"ustar"))
}

enum Item {
    File(Content),
    /// To this path from the archive's root.
    Link(PathBuf),
}

/// Unpacks `file`, which the user knows as `path`.
pub fn unpack(
    mut file: File,
    path: &Path,
    stage: &mut Stage,
    sha256: Option<&Digest>,
) -> Result<Vec<Member>> {
    let refusal = || format!("refused the archive {}", path.display());
    let metadata = file.metadata()?;
    check_size(metadata.len()).with_context(refusal)?;
    if let Some(expected) = sha256 {
        checksum::compare(path, &store::hash(&file, |_| {}).at("read", path)?, expected)?;
        file.rewind()?;
    }
    let items = read_items(&file, stage).with_context(refusal)?;
    let is_unchanged = Stamp::of(&file.metadata()?) == Stamp::of(&metadata);
    ensure!(
        is_unchanged,
        "{} is still being written; try again when it is finished",
        path.display()
    );

    let is_target =
        |path| items.values().any(|item| matches!(item, Item::Link(target) if target == path));
    let member = |path| Member {
        name: without_platform(&Path::file_name(path).unwrap_or_default().to_string_lossy()),
        content: resolve(&items, path),
        standing: if is_target(path) { Standing::Multicall } else { Standing::Ordinary },
    };
    Ok(items.keys().map(PathBuf::as_path).map(member).collect())
}

fn read_items(file: &File, stage: &mut Stage) -> Result<BTreeMap<PathBuf, Item>> {
    let mut magic = [0; 2];
    file.read_at(&mut magic, 0)?;
    let buffered = BufReader::with_capacity(128 << 10, file);
    let stream: Box<dyn Read> =
        if magic == GZIP { Box::new(MultiGzDecoder::new(buffered)) } else { Box::new(buffered) };
    let allowance = Cell::new(HEADERS_MAX);
    let mut archive = tar::Archive::new(Rationed { stream, allowance: &allowance });

    let (mut items, mut total) = (BTreeMap::new(), 0u64);
    for (count, entry) in (1..).zip(archive.entries().map_err(damaged)?) {
        let entry = entry.map_err(damaged)?;
        ensure!(count <= MEMBERS_MAX, "it has over {MEMBERS_MAX} members, which is the limit");
        total = total.saturating_add(entry.size());
        check_size(total)?;

        allowance.set(entry.size());
        let name = entry.path().map_err(damaged)?.into_owned();
        let path = inside(&name).with_context(|| format!("the path {name:?} leaves it"))?;
        let item = read_item(entry, &path, stage).with_context(|| format!("member {name:?}"))?;
        items.extend(item.map(|item| (path, item)));
        allowance.set(HEADERS_MAX);
    }
    // gzip's checksum stands at the very end, after tar's padding.
    let mut padding = archive.into_inner().stream.take(16 << 20);
    io::copy(&mut padding, &mut io::sink()).map_err(damaged)?;
    ensure!(padding.limit() > 0, "it goes on after its last member");
    Ok(items)
}

/// Reads a member to its end. A directory gives no item.
fn read_item(
    mut entry: tar::Entry<impl Read>,
    path: &Path,
    stage: &mut Stage,
) -> Result<Option<Item>> {
    let link = |from: &Path| -> Result<Item> {
        let target = entry.link_name().map_err(damaged)?.unwrap_or_default();
        let leaves = || format!("its link to {target:?} leaves the archive");
        Ok(Item::Link(inside(&from.join(&target)).with_context(leaves)?))
    };
    let size = entry.size();
    let item = match entry.header().entry_type() {
        EntryType::Directory | EntryType::XGlobalHeader => None,
        EntryType::Symlink => Some(link(path.parent().unwrap_or(path))?),
        EntryType::Link => Some(link(Path::new(""))?),
        EntryType::GNUSparse => {
            bail!("it is a sparse file; unpack the archive and install the directory")
        }
        EntryType::Regular | EntryType::Continuous => {
            let mode = entry.header().mode().map_err(damaged)?;
            Some(Item::File(match mode & 0o111 {
                0 => Content::Unusable(NOT_EXECUTABLE),
                _ => Content::Staged(stage.add(&mut entry, size, mode)?),
            }))
        }
        _ => Some(Item::File(Content::Unusable("it is not a regular file"))),
    };
    io::copy(&mut entry, &mut io::sink())?;
    Ok(item)
}

fn check_size(size: u64) -> Result<()> {
    ensure!(size <= SIZE_MAX, "it holds over {} GiB, which is the limit", SIZE_MAX >> 30);
    Ok(())
}

/// `path` without `.` and `..`, if it stays under the archive's root.
fn inside(path: &Path) -> Option<PathBuf> {
    let mut plain = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => plain.push(name),
            Component::CurDir => {}
            Component::ParentDir => plain.pop().then_some(())?,
            Component::RootDir | Component::Prefix(_) => return None,
        }
    }
    (plain.as_os_str().len() <= PATH_MAX).then_some(plain)
}

fn resolve<'a>(items: &'a BTreeMap<PathBuf, Item>, mut path: &'a Path) -> Content {
    for _ in 0..LINKS_MAX {
        match items.get(path) {
            Some(Item::File(content)) => return content.clone(),
            Some(Item::Link(target)) => path = target,
            None => break,
        }
    }
    Content::Unusable("it is a dangling link")
}

/// An error that is the archive's, and not the disk's.
#[derive(Debug)]
struct Damaged(String);

impl fmt::Display for Damaged {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "it is damaged, or no tar archive ({}); download it again", self.0)
    }
}

impl std::error::Error for Damaged {}

fn damaged(error: io::Error) -> io::Error {
    match error.get_ref() {
        Some(inner) if inner.is::<Damaged>() => error,
        _ => io::Error::other(Damaged(crate::text::excerpt(&error.to_string(), 160))),
    }
}

/// A stream that gives no more than its allowance, and may not end: tar has an end marker, and
/// the `tar` crate would take a cut between two members for one.
struct Rationed<'a> {
    stream: Box<dyn Read + 'a>,
    allowance: &'a Cell<u64>,
}

impl Read for Rationed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let allowance = self.allowance.get();
        match (&mut self.stream).take(allowance).read(buffer).map_err(damaged)? {
            0 if buffer.is_empty() => Ok(0),
            0 if allowance == 0 => Err(damaged(io::Error::other("a header is too long"))),
            0 => Err(damaged(io::Error::other("it is truncated"))),
            length => {
                self.allowance.set(allowance - length as u64);
                Ok(length)
            }
        }
    }
}
