//! Attachment records: one file for each container, with one line for each of its interfaces.
//!
//! Whoever reads or writes a file holds its `flock`, for microseconds. Records are never fsynced:
//! no pod outlives the page cache.
//!
//! `heal` alone holds the lock for longer, shared, while it works on that container. An ADD or a DEL
//! needs it exclusively, and touches the file while it waits. `heal` then gives way at once.

use crate::call::{Call, Verb};
use crate::layout::ATTACHMENTS;
use crate::line::{self, ABSENT};
use crate::site::Site;
use crate::steering::Steering;
use crate::sys::{self, Access, Errno, File, Lock};
use crate::text::{Fingerprint, TAG, Text, decimal, parse_decimal, tag};

pub const WIDTH: usize = 512;
/// The most interfaces of one container that are recorded.
pub const INTERFACES_MAX: u64 = 64;
/// Seconds for which a record outlives its first DEL, once the runtime has forgotten the pod.
pub const DEL_GRACE: u64 = 300;
/// Seconds for which a container's new interfaces count as delegates of its first ADD.
pub const SETUP_WINDOW: u64 = 300;
/// How often a locked file is tried, a millisecond apart, before the call goes on without it.
const LOCK_TRIES: u32 = 1000;

/// One attachment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Record {
    pub interface: Text<16>,
    pub generation: u64,
    /// The Unix time of its first ADD.
    pub added: u64,
    /// The Unix time of its first DEL.
    pub deleted: Option<u64>,
    /// cni-shim itself failed an ADD of it.
    pub refused: bool,
    /// `namespace/name`, for people to read. Empty if unknown.
    pub pod: Text<192>,
    /// Empty if unknown.
    pub netns: Text<208>,
    /// A tag for each name whose entry has served an ADD of it. Empty if unknown.
    pub passed: Text<{ 16 * TAG + 1 }>,
    /// The fingerprint of the [watched](crate::watch) paths at its first ADD, if that is known.
    pub node: Option<Fingerprint>,
    /// The Unix time at which `cni-shim` asked for its ADDs and DELs to be traced.
    pub traced: Option<u64>,
    /// Empty, unless its pod had failed on the active builds.
    pub steering: Steering,
}

impl Record {
    pub fn new(call: &Call, generation: u64, now: u64) -> Self {
        let mut pod = Text::new();
        if !call.pod_name().is_empty() {
            pod.push(call.pod_namespace()).push("/").push(call.pod_name());
        }
        Self {
            interface: Text::of(call.interface).unwrap_or_default(),
            generation,
            added: now,
            deleted: None,
            refused: false,
            pod,
            netns: Text::of(call.netns).unwrap_or_default(),
            passed: Text::new(),
            node: None,
            traced: None,
            steering: Steering::default(),
        }
    }

    /// Whether the entry `name` has served an ADD of it, or that is unknown.
    pub fn may_have_passed(&self, name: &[u8]) -> bool {
        self.passed.as_bytes().is_empty() || self.passed_at(name).is_some()
    }

    /// How many other entries had served an ADD of it before `name` did.
    pub fn passed_at(&self, name: &[u8]) -> Option<usize> {
        self.passed.as_bytes().chunks(TAG).position(|known| known == tag(name))
    }

    pub fn is_traced(&self, now: u64) -> bool {
        self.traced.is_some_and(|since| now.abs_diff(since) <= SETUP_WINDOW)
    }

    /// If there is no room for one more tag, all of them become unknown.
    pub fn note_passing(&mut self, name: &[u8]) {
        if self.passed.push(tag(name)).as_c_str().is_none() {
            self.passed = Text::new();
        }
    }

    /// Whether its first DEL is long past. The clock may have been set either way since.
    pub fn has_expired(&self, now: u64) -> bool {
        self.deleted.is_some_and(|deleted| now.abs_diff(deleted) > DEL_GRACE)
    }

    /// Whether another ADD is part of the same setup. After a DEL or a refusal it is a new attempt.
    pub fn takes_more_adds(&self) -> bool {
        self.deleted.is_none() && !self.refused
    }

    fn decode(line: &[u8]) -> Option<Self> {
        fn optional<const N: usize>(field: &[u8]) -> Text<N> {
            Text::of(field).filter(|_| field != ABSENT).unwrap_or_default()
        }
        let [
            interface,
            generation,
            added,
            deleted,
            outcome,
            pod,
            netns,
            passed,
            node,
            traced,
            steering,
        ] = line::decode(0, line)?;
        Some(Self {
            interface: Text::of(interface)?,
            generation: parse_decimal(generation)?,
            added: parse_decimal(added)?,
            deleted: parse_decimal(deleted),
            refused: outcome == b"refused",
            pod: optional(pod),
            netns: optional(netns),
            passed: optional(passed),
            node: node.try_into().ok(),
            traced: parse_decimal(traced),
            steering: Steering(optional(steering)),
        })
    }

    fn encode(&self) -> Option<[u8; WIDTH]> {
        let optional = |field| if line::is_field(field) { field } else { ABSENT };
        let [deleted, traced] =
            [self.deleted, self.traced].map(|it| it.map(decimal).unwrap_or_default());
        let (generation, added) = (decimal(self.generation), decimal(self.added));
        let fields = [
            self.interface.as_bytes(),
            generation.as_bytes(),
            added.as_bytes(),
            optional(deleted.as_bytes()),
            if self.refused { b"refused" } else { b"served" },
            optional(self.pod.as_bytes()),
            optional(self.netns.as_bytes()),
            optional(self.passed.as_bytes()),
            self.node.as_ref().map_or(ABSENT, |node| node),
            optional(traced.as_bytes()),
            optional(self.steering.0.as_bytes()),
        ];
        // With a very long name and path there is no room for the last four.
        (0..=4).find_map(|left_out| line::encode(0, fields.get(..fields.len() - left_out)?))
    }
}

/// A container's file, locked for as long as this value lives.
pub struct Records {
    file: File,
    lines: u64,
}

impl Records {
    /// `container` must be an identifier.
    pub fn open(site: &mut Site, container: &[u8], access: Access) -> Result<Self, Errno> {
        Self::lock(access, || site.open(&[ATTACHMENTS.as_bytes(), container], access))
    }

    /// Locks the file that `open` gives, and opens it again if a sweep removed it meanwhile.
    pub fn lock(
        access: Access,
        mut open: impl FnMut() -> Result<File, Errno>,
    ) -> Result<Self, Errno> {
        let lock = if access == Access::Read { Lock::Shared } else { Lock::Exclusive };
        for _ in 0..LOCK_TRIES {
            let file = open()?;
            match file.try_lock(lock) {
                Err(Errno::BUSY) => {
                    if lock == Lock::Exclusive {
                        file.touch();
                    }
                    sys::pause(1);
                }
                Err(errno) => return Err(errno),
                Ok(()) => {
                    let stat = file.stat()?;
                    if stat.is_linked {
                        return Ok(Self::of(file, stat.size));
                    }
                }
            }
        }
        Err(Errno::BUSY)
    }

    /// For reading a file whose lock is not to be had. A line that is half written is left out.
    pub fn unlocked(file: File) -> Result<Self, Errno> {
        let size = file.stat()?.size;
        Ok(Self::of(file, size))
    }

    fn of(file: File, size: u64) -> Self {
        Self { file, lines: (size / WIDTH as u64).min(INTERFACES_MAX) }
    }

    /// Whether the file has no line yet.
    pub fn is_new(&self) -> bool {
        self.lines == 0
    }

    /// The intact records, each with its line number.
    pub fn iter(&self) -> impl Iterator<Item = (u64, Record)> {
        (0..self.lines).filter_map(|number| {
            let mut line = [0; WIDTH];
            self.file.read_at(&mut line, number * WIDTH as u64).ok()?;
            Some((number, Record::decode(&line)?))
        })
    }

    pub fn find(&self, interface: &[u8]) -> Option<(u64, Record)> {
        self.iter().find(|(_, record)| record.interface.as_bytes() == interface)
    }

    pub fn write(&self, number: u64, record: &Record) -> Result<(), Errno> {
        let line = record.encode().filter(|_| number < INTERFACES_MAX).ok_or(Errno::TOO_LONG)?;
        self.file.write_at(&line, number * WIDTH as u64)
    }

    /// Records an ADD, unless an earlier one stands. Gives the record that counts.
    pub fn add(&self, mut record: Record) -> Result<Record, Errno> {
        let mut number = self.lines;
        let mut sibling = None;
        for (at, other) in self.iter() {
            let is_live = other.takes_more_adds();
            if other.interface == record.interface {
                if is_live {
                    return Ok(other);
                }
                (number, sibling) = (at, None);
                break;
            }
            // Loopback and multus's further networks are part of the same pod's setup.
            if is_live && record.added.abs_diff(other.added) <= SETUP_WINDOW {
                sibling = Some((other.generation, other.steering, other.traced));
            }
        }
        if let Some((generation, steering, traced)) = sibling {
            (record.generation, record.steering) = (generation, steering);
            record.traced = record.traced.or(traced);
        }
        self.write(number, &record)?;
        Ok(record)
    }
}

/// The record of a call's attachment.
pub fn read(site: &mut Site, call: &Call) -> Option<Record> {
    let records = open_for(site, call, Access::Read)?;
    Some(records.find(call.interface)?.1)
}

/// Like [`read`], for an ADD or a DEL, which must not overlap a repair. An ADD's record also learns
/// that this entry has served it.
pub fn read_for_change(site: &mut Site, call: &Call) -> Option<Record> {
    let records =
        match call.has_attachment().then(|| Records::open(site, call.container, Access::Update))? {
            Err(Errno::MISSING) => return None,
            // The holder is stuck. The pod still gets its own builds.
            Err(Errno::BUSY) => {
                let file = site.open(&[ATTACHMENTS.as_bytes(), call.container], Access::Read);
                return Some(file.and_then(Records::unlocked).ok()?.find(call.interface)?.1);
            }
            // The disk may be read-only.
            Err(_) => return read(site, call),
            Ok(records) => records,
        };
    let (number, mut record) = records.find(call.interface)?;
    if call.verb() == Verb::Add && !record.may_have_passed(site.name().as_bytes()) {
        record.note_passing(site.name().as_bytes());
        let _ = records.write(number, &record);
    }
    Some(record)
}

/// Changes the record of a call's attachment, if it has one and the disk allows.
pub fn update(site: &mut Site, call: &Call, change: impl FnOnce(&mut Record)) {
    if let Some(records) = open_for(site, call, Access::Update)
        && let Some((number, mut record)) = records.find(call.interface)
    {
        change(&mut record);
        let _ = records.write(number, &record);
    }
}

fn open_for(site: &mut Site, call: &Call, access: Access) -> Option<Records> {
    call.has_attachment().then(|| Records::open(site, call.container, access).ok())?
}

/// Notes the time of the attachment's first DEL.
pub fn note_del(site: &mut Site, call: &Call, now: u64) {
    update(site, call, |record| record.deleted = record.deleted.or(Some(now)));
}
