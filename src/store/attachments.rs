//! Attachment records, as commands see them. `cni_shim_entry::record` has their format.

use std::path::{Path, PathBuf};

use anyhow::Result;
use cni_shim_entry::call::Call;
use cni_shim_entry::layout::ATTACHMENTS;
use cni_shim_entry::record::{Record, Records};
use cni_shim_entry::sys::{Access, Errno, File};
use cni_shim_entry::tally;
use nix::sys::statvfs::{FsFlags, statvfs};
use serde::Serialize;
use serde_json::Value;

use super::Store;
use super::disk::{self, At};
use crate::names::{Generation, Time};
use crate::netconf::Fields;
use crate::node::libcni;

#[derive(Clone, Debug, Serialize)]
pub struct Attachment {
    pub container: String,
    pub interface: String,
    /// `namespace/name`, where the runtime passed it.
    pub pod: Option<String>,
    pub netns: Option<String>,
    pub generation: Generation,
    pub added: Time,
    /// The time of its first DEL. It holds its generation for five minutes more.
    pub deleted: Option<Time>,
    /// cni-shim itself failed its ADD.
    pub refused: bool,
}

impl Attachment {
    pub fn new(container: &str, record: &Record) -> Self {
        let text =
            |bytes: &[u8]| (!bytes.is_empty()).then(|| String::from_utf8_lossy(bytes).into());
        Self {
            container: container.into(),
            interface: text(record.interface.as_bytes()).unwrap_or_default(),
            pod: text(record.pod.as_bytes()),
            netns: text(record.netns.as_bytes()),
            generation: Generation(record.generation),
            added: Time(record.added),
            deleted: record.deleted.map(Time),
            refused: record.refused,
        }
    }

    pub fn is_live(&self) -> bool {
        self.deleted.is_none()
    }

    /// The pod's name, or else the container's ID.
    pub fn owner(&self) -> &str {
        self.pod.as_ref().unwrap_or(&self.container)
    }
}

impl Store {
    pub fn record_path(&self, container: impl AsRef<Path>) -> PathBuf {
        self.path(ATTACHMENTS).join(container)
    }

    pub(super) fn records(
        &self,
        container: impl AsRef<Path>,
        access: Access,
    ) -> Result<Records, Errno> {
        let path = self.record_path(container);
        Records::lock(access, || File::open_path(&path, access))
    }

    /// Every attachment that holds a generation. Only root can list them.
    pub fn attachments(&self) -> Result<Vec<Attachment>> {
        let now = Time::now().0;
        let mut attachments = Vec::new();
        for container in disk::list(&self.path(ATTACHMENTS))? {
            let records = match self.records(&container, Access::Read) {
                Err(Errno(libc::ENOENT)) => continue,
                records => records.at("read", &self.record_path(&container))?,
            };
            let current = records.iter().filter(|(_, record)| !record.has_expired(now));
            let container = container.to_string_lossy();
            attachments.extend(current.map(|(_, record)| Attachment::new(&container, &record)));
        }
        Ok(attachments)
    }

    /// Moves an attachment to `generation`, if it is still on record.
    pub fn move_attachment(&self, attachment: &Attachment, generation: Generation) -> Result<()> {
        let moved = self.records(&attachment.container, Access::Update).and_then(|records| {
            records.find(attachment.interface.as_bytes()).map_or(Ok(()), |(line, record)| {
                records.write(line, &Record { generation: generation.0, ..record })
            })
        });
        match moved {
            Err(Errno(libc::ENOENT)) => Ok(()),
            moved => moved.at("write", &self.record_path(&attachment.container)),
        }
    }

    /// Gives `generation` the attachments that libcni has cached and that have no record.
    /// Returns how many of them have one now.
    pub fn record_running_pods(&self, generation: Generation) -> usize {
        let recorded = libcni::all().filter_map(|it| self.record_cached(&it.content, generation));
        recorded.take(tally::CAP as usize).count()
    }

    fn record_cached(&self, cached: &Value, generation: Generation) -> Option<()> {
        let pairs = cached.list("cniArgs").iter();
        let args =
            pairs.filter_map(|pair| Some(format!("{}={};", pair[0].as_str()?, pair[1].as_str()?)));
        let (container, args) = (cached.text("containerId")?, args.collect::<String>());
        let call = Call {
            command: b"ADD",
            container: container.as_bytes(),
            interface: cached.text("ifName")?.as_bytes(),
            netns: cached.text("netns").unwrap_or_default().as_bytes(),
            args: args.as_bytes(),
        };
        let records =
            call.has_attachment().then(|| self.records(container, Access::Create))?.ok()?;
        if records.find(call.interface).is_none() {
            records.add(Record::new(&call, generation.0, Time::now().0)).ok()?;
        }
        Some(())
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
