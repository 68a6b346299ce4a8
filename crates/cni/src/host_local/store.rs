//! A network's leases on disk, in the format and under the lock of the reference plugin.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, openat};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, linkat, unlinkat};

use crate::{Attachment, Context, Result};

/// Where a lease is written before it gets its address as a name.
const DRAFT: &str = "lease.draft";
const SEPARATOR: &str = "\r\n";
/// The longest owner that is stored and read back.
const MAX_OWNER_LEN: usize = 4096;

/// Whom a lease file names.
pub struct Owner<'a> {
    pub container_id: &'a str,
    /// The oldest files have none.
    pub ifname: Option<&'a str>,
}

/// The directory of one network, locked for as long as this lives.
pub struct Store {
    path: PathBuf,
    directory: File,
    _lock: File,
}

impl Store {
    pub fn create(path: PathBuf) -> Result<Self> {
        let made = DirBuilder::new().recursive(true).mode(0o755).create(&path);
        let directory = made.and_then(|()| File::open(&path));
        Self::lock(directory.cannot(format_args!("make the directory {path:?}"))?, path)
    }

    /// `None` if the network has never had a lease.
    pub fn open(path: PathBuf) -> Result<Option<Self>> {
        match File::open(&path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            opened => Self::lock(opened.cannot(format_args!("open {path:?}"))?, path).map(Some),
        }
    }

    /// Waits for no lock: `None` if another process holds it.
    pub fn try_open(path: PathBuf) -> Result<Option<Self>> {
        let directory = File::open(&path).cannot(format_args!("open {path:?}"))?;
        let lock = open_lock(&directory, &path)?;
        match lock.try_lock() {
            Ok(()) => Self::locked(directory, path, lock).map(Some),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(cause).cannot(format_args!("lock {path:?}"))?,
        }
    }

    fn lock(directory: File, path: PathBuf) -> Result<Self> {
        let lock = open_lock(&directory, &path)?;
        lock.lock().cannot(format_args!("lock {path:?}"))?;
        Self::locked(directory, path, lock)
    }

    fn locked(directory: File, path: PathBuf, lock: File) -> Result<Self> {
        let store = Self { path, directory, _lock: lock };
        // A call that was killed may have left one.
        store.remove(DRAFT)?;
        Ok(store)
    }

    /// Shows `visit` every lease.
    pub fn scan(&self, visit: impl FnMut(IpAddr, Owner)) -> Result<()> {
        scan(&self.directory, &self.path, visit)
    }

    /// Makes the lease appear with its owner already in it, so that a DEL can always free it.
    pub fn reserve(&self, ip: IpAddr, attachment: &Attachment) -> Result<()> {
        let owner = [attachment.container_id.as_str(), &attachment.ifname].join(SEPARATOR);
        let (directory, name) = (&self.directory, ip.to_string());
        let publish = || -> io::Result<()> {
            if owner.len() > MAX_OWNER_LEN {
                return Err(io::Error::other("the container ID is too long"));
            }
            open_in(&self.directory, DRAFT, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL)?
                .write_all(owner.as_bytes())?;
            Ok(linkat(directory, DRAFT, directory, name.as_str(), AtFlags::empty())?)
        };
        let published = publish().cannot(format_args!("write the lease {ip} in {:?}", self.path));
        // If the draft stays, the next call removes it.
        let _ = self.remove(DRAFT);
        published
    }

    pub fn release(&self, ip: IpAddr) -> Result<()> {
        self.remove(&ip.to_string())
    }

    /// The address that the range set with this index gave out last, if that is known.
    pub fn last_reserved(&self, set: usize) -> Option<IpAddr> {
        read(&self.directory, &last_reserved_name(set), &mut [0; 64]).ok()?.parse().ok()
    }

    pub fn set_last_reserved(&self, set: usize, ip: IpAddr) -> Result<()> {
        let (name, text) = (last_reserved_name(set), ip.to_string());
        // Truncating to nothing first would make ext4 start a disk write on close.
        let overwrite = || {
            let mut file = open_in(&self.directory, &name, OFlag::O_WRONLY | OFlag::O_CREAT)?;
            file.write_all(text.as_bytes())?;
            file.set_len(text.len() as u64)
        };
        overwrite().cannot(format_args!("write {name} in {:?}", self.path))
    }

    fn remove(&self, name: &str) -> Result<()> {
        match unlinkat(&self.directory, name, UnlinkatFlags::NoRemoveDir) {
            Err(Errno::ENOENT) => Ok(()),
            removed => removed.cannot(format_args!("remove {name} from {:?}", self.path)),
        }
    }
}

/// Shows `visit` every lease in `path`, and takes no lock and writes nothing. A lease that Go's
/// host-local is writing at this moment has an empty owner.
pub fn scan_unlocked(path: &Path, visit: impl FnMut(IpAddr, Owner)) -> Result<()> {
    match File::options().read(true).custom_flags(libc::O_DIRECTORY).open(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
        opened => scan(&opened.cannot(format_args!("open {path:?}"))?, path, visit),
    }
}

fn scan(directory: &File, path: &Path, mut visit: impl FnMut(IpAddr, Owner)) -> Result<()> {
    let mut buffer = [0; MAX_OWNER_LEN];
    // nix's `Dir` would take a read error for the end of the listing.
    for entry in fs::read_dir(path).cannot(format_args!("list {path:?}"))? {
        let name = entry.cannot(format_args!("list {path:?}"))?.file_name();
        let name = name.to_str().unwrap_or_default();
        let Ok(ip) = name.parse::<IpAddr>() else { continue };
        let content = match read(directory, name, &mut buffer) {
            // Someone is tidying up by hand.
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => continue,
            Err(cause) if cause.kind() == io::ErrorKind::IsADirectory => "",
            read => read.cannot(format_args!("read the lease {ip} in {path:?}"))?,
        };
        let owner = match content.split_once(SEPARATOR) {
            Some((container_id, ifname)) => Owner { container_id, ifname: Some(ifname) },
            None => Owner { container_id: content, ifname: None },
        };
        visit(ip, owner);
    }
    Ok(())
}

fn open_lock(directory: &File, path: &Path) -> Result<File> {
    let flags = OFlag::O_CREAT | OFlag::O_RDONLY | OFlag::O_CLOEXEC;
    let lock = openat(directory, "lock", flags, Mode::from_bits_truncate(0o750));
    Ok(lock.cannot(format_args!("open the lock in {path:?}"))?.into())
}

fn open_in(directory: &File, name: &str, flags: OFlag) -> io::Result<File> {
    let flags = flags | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
    Ok(openat(directory, name, flags, Mode::from_bits_truncate(0o600))?.into())
}

fn read<'a>(directory: &File, name: &str, buffer: &'a mut [u8]) -> io::Result<&'a str> {
    let length = open_in(directory, name, OFlag::O_RDONLY)?.read(buffer)?;
    Ok(str::from_utf8(&buffer[..length]).unwrap_or_default().trim())
}

fn last_reserved_name(set: usize) -> String {
    format!("last_reserved_ip.{set}")
}
