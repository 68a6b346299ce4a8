//! Attachment records, as commands see them. `cni_shim_entry::record` has their format.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use cni_shim_entry::call::Call;
use cni_shim_entry::layout::ATTACHMENTS;
use cni_shim_entry::record::{DEL_GRACE, Record, Records};
use cni_shim_entry::steering::Steering;
use cni_shim_entry::sys::{Access, Errno, File};
use cni_shim_entry::tally;
use nix::sys::statvfs::{FsFlags, statvfs};
use serde::Serialize;

use super::Store;
use super::disk::{self, At};
use crate::names::{Generation, Time};
use crate::node::libcni::{self, Cached};

#[derive(Clone, Debug, Serialize)]
pub struct Attachment {
    pub container: String,
    pub interface: String,
    /// `namespace/name`, where the runtime passed it.
    pub pod: Option<String>,
    pub netns: Option<String>,
    pub generation: Generation,
    #[serde(skip)]
    pub steering: Steering,
    pub added: Time,
    /// The time of its first DEL. It holds its generation for five minutes more.
    pub deleted: Option<Time>,
    /// cni-shim itself failed its ADD.
    pub refused: bool,
    /// A call that does not go on holds the lock of its record, which therefore cannot be changed.
    pub locked: bool,
}

/// The records of one container.
pub struct RecordFile {
    pub container: String,
    /// Those that have expired are among them.
    pub attachments: Vec<Attachment>,
    pub is_locked: bool,
}

impl Attachment {
    pub fn new(container: &str, record: &Record, locked: bool) -> Self {
        let text =
            |bytes: &[u8]| (!bytes.is_empty()).then(|| String::from_utf8_lossy(bytes).into());
        Self {
            container: container.into(),
            interface: text(record.interface.as_bytes()).unwrap_or_default(),
            pod: text(record.pod.as_bytes()),
            netns: text(record.netns.as_bytes()),
            generation: Generation(record.generation),
            steering: record.steering,
            added: Time(record.added),
            deleted: record.deleted.map(Time),
            refused: record.refused,
            locked,
        }
    }

    /// Its own generation, and those to which it has fallen back.
    pub fn generations(&self) -> impl Iterator<Item = Generation> {
        self.steering.generations().map(Generation).chain([self.generation])
    }

    pub fn is_live(&self) -> bool {
        self.deleted.is_none()
    }

    /// Whether its first DEL is long past.
    pub fn has_expired(&self) -> bool {
        self.deleted.is_some_and(|deleted| Time::now().0.abs_diff(deleted.0) > DEL_GRACE)
    }

    /// The pod's name, or else the container's ID.
    pub fn owner(&self) -> &str {
        self.pod.as_ref().unwrap_or(&self.container)
    }
}

/// "2 pods", however many interfaces each of them has.
pub fn count_pods(attachments: &[Attachment]) -> String {
    let containers =
        std::collections::BTreeSet::from_iter(attachments.iter().map(|it| &it.container));
    crate::text::count(containers.len(), "pod")
}

impl Store {
    pub fn record_path(&self, container: impl AsRef<Path>) -> PathBuf {
        self.path(ATTACHMENTS).join(container)
    }

    pub fn records(&self, container: impl AsRef<Path>, access: Access) -> Result<Records, Errno> {
        let path = self.record_path(container);
        Records::lock(access, || File::open_path(&path, access))
    }

    /// Every attachment that holds a generation. Only root can list them.
    pub fn attachments(&self) -> Result<Vec<Attachment>> {
        let all = self.record_files()?.into_iter().flat_map(|file| file.attachments);
        // While the runtime lists a pod, its DEL keeps failing, and its own builds are still needed.
        let listed = std::cell::LazyCell::new(libcni::listed_containers);
        Ok(all.filter(|it| !it.has_expired() || listed(&it.container)).collect())
    }

    pub fn record_files(&self) -> Result<Vec<RecordFile>> {
        let containers = disk::list(&self.path(ATTACHMENTS))?;
        containers.iter().filter_map(|it| self.record_file(it.as_ref()).transpose()).collect()
    }

    pub fn record_file(&self, container: &Path) -> Result<Option<RecordFile>> {
        let path = self.record_path(container);
        let open = || File::open_path(&path, Access::Read);
        let (records, is_locked) = match Records::lock(Access::Read, open) {
            Err(Errno::BUSY) => (open().and_then(Records::unlocked), true),
            records => (records, false),
        };
        let records = match records {
            Err(Errno(libc::ENOENT)) => return Ok(None),
            records => records.at("read", &path)?,
        };
        let container = container.to_string_lossy().into_owned();
        let attachments =
            records.iter().map(|(_, it)| Attachment::new(&container, &it, is_locked)).collect();
        Ok(Some(RecordFile { container, attachments, is_locked }))
    }

    /// What to tell the operator about a container whose records are locked.
    pub fn lock_warning(&self, container: &str) -> String {
        format!(
            "a stopped or hanging call holds the lock of {}, so that record cannot be changed; \
             `lslocks` shows the process",
            self.record_path(container).display()
        )
    }

    /// Moves an attachment to `generation`, if it is still on record.
    pub fn move_attachment(&self, attachment: &Attachment, generation: Generation) -> Result<()> {
        let moved = self.records(&attachment.container, Access::Update).and_then(|records| {
            records.find(attachment.interface.as_bytes()).map_or(Ok(()), |(line, record)| {
                let (generation, steering) = (generation.0, Steering::default());
                records.write(line, &Record { generation, steering, ..record })
            })
        });
        match moved {
            Err(Errno(libc::ENOENT)) => Ok(()),
            moved => moved.at("write", &self.record_path(&attachment.container)),
        }
    }

    /// Gives `generation` the attachments that libcni has cached and that have no record.
    pub fn record_running_pods(&self, generation: Generation) {
        let cached = libcni::all();
        let recorded = cached.iter().filter_map(|it| self.record_cached(it, generation));
        recorded.take(tally::CAP as usize).for_each(drop);
    }

    fn record_cached(&self, Cached { pod, .. }: &Cached, generation: Generation) -> Option<()> {
        let args = String::from_iter(pod.args.iter().map(|(key, value)| format!("{key}={value};")));
        let container = &pod.container_id;
        let call = Call {
            command: b"ADD",
            container: container.as_bytes(),
            interface: pod.ifname.as_bytes(),
            netns: pod.netns.as_bytes(),
            args: args.as_bytes(),
        };
        let records =
            call.has_attachment().then(|| self.records(container, Access::Create))?.ok()?;
        if records.find(call.interface).is_none() {
            records.add(Record::new(&call, generation.0, Time::now().0)).ok()?;
        }
        Some(())
    }

    /// Copies the records of `other`, for the containers that have none here.
    pub fn copy_records(&self, other: &Self) -> Result<()> {
        for container in disk::list(&other.path(ATTACHMENTS))? {
            let path = self.record_path(&container);
            // A record that cannot be read has been swept since.
            if let (Ok(records), false) = (fs::read(other.record_path(&container)), path.exists()) {
                disk::write(&path, records.as_slice(), disk::PRIVATE_FILE)?;
            }
        }
        Ok(())
    }

    /// Why calls run unrecorded, if they do.
    pub fn recording_obstacle(&self) -> Option<&'static str> {
        let Ok(disk) = statvfs(&self.path(ATTACHMENTS)) else {
            return Some("the directory of records is missing");
        };
        let has_no_inodes = disk.files() > 0 && disk.files_free() == 0;
        if disk.flags().contains(FsFlags::ST_RDONLY) {
            Some("the file system is read-only")
        } else if has_no_inodes || disk.blocks() > 0 && disk.blocks_free() == 0 {
            Some("the file system is full")
        } else {
            None
        }
    }
}
