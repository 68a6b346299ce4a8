//! Which build serves a call. The entry and the slow path both decide here.
//!
//! [`Lookup::begin`] reads the store, and can be repeated. [`Lookup::errands`] says what `cni-shim`
//! should do beside the call, and [`Lookup::settle`] records the call and gives its [`Route`].

use core::ffi::CStr;

use crate::call::{Call, Verb};
use crate::head::Head;
use crate::layout::{BUILDS, GENERATIONS, TABLE};
use crate::record::{self, Record, Records, SETUP_WINDOW};
use crate::site::Site;
use crate::started::Started;
use crate::steering::Steering;
use crate::sys::{self, Access, Errno, File, Lock, Process};
use crate::table::{self, Row};
use crate::tally::Tally;
use crate::text::{Fingerprint, decimal};
use crate::watch::{INTERVAL, Watch};

/// How often a lookup starts again because its generation was pruned under it.
const PRUNE_TRIES: u32 = 8;
/// "Text file busy" lasts while a writer holds the build open: this many pauses of 20 ms.
const BUSY_TRIES: u32 = 25;
/// A DEL that comes this many seconds after the first is no longer part of the same chain.
const DEL_SPAN: u64 = 60;
/// While records are running out, `heal` is started this many seconds after the last.
const SWEEP_INTERVAL: u64 = 2;

/// Why a call cannot be served.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The state or the table cannot be read.
    Unreadable(Errno),
    /// The state or the table fails its checksum.
    Damaged,
    NewerFormat,
    /// The table has no such name.
    Unknown,
    /// The build has this size, which is not the table's.
    WrongSize(u64),
    CannotRun(Errno),
}

impl Fault {
    /// The CNI error code. 50 is the specification's "not available"; from 100 they are our own.
    pub fn code(self, verb: Verb) -> u64 {
        match self {
            _ if verb == Verb::Status => 50,
            Self::Unknown => 100,
            Self::WrongSize(_) | Self::CannotRun(_) => 101,
            Self::Unreadable(_) | Self::Damaged | Self::NewerFormat => 102,
        }
    }
}

/// A name's build in one generation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pick {
    pub generation: u64,
    pub row: Row,
}

impl Pick {
    /// The build's path, if its size is the table's. It ends in the plugin's name, which is all
    /// that a script can go by.
    pub fn path<'a>(&self, site: &'a mut Site) -> Result<&'a CStr, Fault> {
        let name = site.name();
        let parts = [BUILDS.as_bytes(), &self.row.digest, name.as_bytes()];
        let path = site.in_store(&parts).map_err(Fault::CannotRun)?;
        match sys::stat(path).map_err(Fault::CannotRun)?.size {
            size if size == self.row.size => Ok(path),
            size => Err(Fault::WrongSize(size)),
        }
    }

    /// Becomes the build, and so returns only what went wrong.
    pub fn exec(&self, site: &mut Site, process: &Process) -> Fault {
        self.path(site).map_or_else(|fault| fault, |path| Fault::CannotRun(exec(path, process)))
    }
}

/// Executes `path` with this process's arguments and environment.
pub fn exec(path: &CStr, process: &Process) -> Errno {
    for _ in 0..BUSY_TRIES {
        match process.exec(path, &[]) {
            Errno::TEXT_BUSY => sys::pause(20),
            errno => return errno,
        }
    }
    Errno::TEXT_BUSY
}

/// An open table. Its shared lock lasts until the `execve`, and keeps `prune` off the generation.
pub struct Table {
    generation: u64,
    file: File,
    is_held: bool,
}

impl Table {
    pub fn open(site: &mut Site, generation: u64) -> Result<Self, Fault> {
        let number = decimal(generation);
        let parts = [GENERATIONS.as_bytes(), number.as_bytes(), TABLE.as_bytes()];
        let file = site.open(&parts, Access::Read).map_err(Fault::Unreadable)?;
        let is_held = file.try_lock(Lock::Shared) != Err(Errno::BUSY)
            && file.stat().is_ok_and(|stat| stat.is_linked);
        Ok(Self { generation, file, is_held })
    }

    pub fn pick(&self, name: &[u8]) -> Result<Pick, Fault> {
        let read = |line: &mut [u8], offset| match self.file.read_at(line, offset) {
            Ok(length) if length == line.len() => Ok(()),
            Ok(_) => Err(Fault::Damaged),
            Err(errno) => Err(Fault::Unreadable(errno)),
        };
        let row = table::lookup(self.generation, name, read)?.ok_or(Fault::Unknown)?;
        Ok(Pick { generation: self.generation, row })
    }
}

/// What `cni-shim` should do beside the call.
#[derive(Default)]
pub struct Errands {
    /// `heal` is due.
    pub heal: Option<Watch>,
    /// This is a pod's first DEL, and plugins or configurations may have changed since its ADD.
    pub tear_down: bool,
    /// This pod may fail or have failed: none has started on the node as it is now, its ADD left no
    /// result, or its DEL is being repeated.
    pub note: bool,
}

/// The part of a record that routes a call.
#[derive(Clone, Copy)]
struct Held {
    generation: u64,
    /// The generation for this call's name, if the pod has fallen back from that name's build.
    steered: Option<u64>,
    is_traced: bool,
}

impl Held {
    fn of(record: &Record, site: &Site, call: &Call, now: u64) -> Self {
        let is_traced = matches!(call.verb(), Verb::Add | Verb::Del) && record.is_traced(now);
        let steered = record.steering.of(site.name().as_bytes());
        Self { generation: record.generation, steered, is_traced }
    }
}

/// What the store says about a call, before anything is written.
pub struct Lookup {
    now: u64,
    head: Option<Head>,
    active: Result<Table, Fault>,
    /// What is on record for the attachment, if that counts for this call.
    held: Option<Held>,
    is_first_del: bool,
    /// The runtime is sending the DEL again, so it may have failed.
    is_repeated_del: bool,
    /// The fingerprint of the watched paths, for the first ADD or DEL of an attachment.
    node: Option<Fingerprint>,
    errands: Errands,
    /// Open only for the first ADD of an attachment.
    tally: Option<Tally>,
}

impl Lookup {
    pub fn begin(site: &mut Site, call: &Call) -> Self {
        let now = sys::now();
        let (head, active) = open_active(site);
        let is_add = call.verb() == Verb::Add;
        let record = match call.verb() {
            Verb::Add | Verb::Del => record::read_for_change(site, call),
            _ => record::read(site, call),
        };
        let record = record.filter(|it| !is_add || it.takes_more_adds());
        let deleted = record.filter(|_| call.verb() == Verb::Del).map(|it| it.deleted);
        let is_first_del = deleted == Some(None);
        let is_repeated_del =
            deleted.flatten().is_some_and(|first| now.abs_diff(first) >= DEL_SPAN);
        let is_first_add = is_add && record.is_none() && call.has_attachment();
        let tally = if is_first_add { Tally::open(site).ok() } else { None };

        // Only one call of a chain looks.
        let watch = if is_first_add || is_first_del { Watch::look(site) } else { None };
        let node = watch.as_ref().map(|watch| watch.now);
        let wants_sweep = tally.as_ref().is_some_and(Tally::is_nearly_full);
        let ahead = if wants_sweep { INTERVAL - SWEEP_INTERVAL } else { 0 };
        let held = record.as_ref().map(|record| Held::of(record, site, call, now));
        let note = !call.pod_name().is_empty()
            && match (&record, node) {
                (None, Some(node)) => Started::read(site).is_none_or(|started| {
                    started.node != node
                        || head.is_some_and(|it| it.generation != started.generation)
                }),
                (Some(record), Some(_)) => {
                    record.traced.is_some()
                        || now.abs_diff(record.added) <= SETUP_WINDOW
                            && !Started::read(site).is_some_and(|it| it.is_cached(call.container))
                }
                // Once a DEL has succeeded, containerd repeats it with no namespace.
                (_, None) => {
                    is_repeated_del
                        && !call.netns.is_empty()
                        && held.is_some_and(|it| !it.is_traced)
                }
            };
        let errands = Errands {
            note,
            heal: watch.filter(|watch| watch.is_due(now, ahead)),
            tear_down: is_first_del && node.is_some() && record.is_some_and(|it| it.node != node),
        };
        Self { now, head, active, held, is_first_del, is_repeated_del, node, errands, tally }
    }

    /// The errands, for whoever will run them.
    pub fn errands(&mut self) -> Errands {
        core::mem::take(&mut self.errands)
    }

    pub fn is_traced(&self, call: &Call) -> bool {
        call.verb() != Verb::None && self.head.is_some_and(|head| head.is_tracing(self.now))
            || self.held.is_some_and(|held| held.is_traced)
    }

    /// Records a first ADD, so that its pod is traced and gets the builds of `steering`.
    pub fn follow(self, site: &mut Site, call: &Call, steering: Steering) {
        self.record_add(site, call, |it| (it.traced, it.steering) = (Some(self.now), steering));
    }

    /// Records the call, which never fails it, and looks the name up.
    pub fn settle(self, site: &mut Site, call: &Call) -> Route {
        if self.is_first_del {
            record::note_del(site, call, self.now);
        }
        let held = self.held.or_else(|| self.record_add(site, call, |_| ()));
        let is_traced = self.held.is_none() && held.is_some_and(|held| held.is_traced);

        let name = site.name();
        let active = self.active.as_ref().map_err(|fault| *fault);
        let active = active.and_then(|table| table.pick(name.as_bytes()));
        // A plugin that must match its daemon follows every change, whatever the pod has.
        let held_table = held
            .and_then(|held| match active {
                Ok(active) if active.generation == held.generation => held.steered,
                Ok(active) if active.row.matches_daemon => None,
                _ => held.steered.or(Some(held.generation)),
            })
            .and_then(|generation| Table::open(site, generation).ok());
        let held = held_table.as_ref().and_then(|table| table.pick(name.as_bytes()).ok());
        Route {
            active,
            held,
            is_traced,
            is_repeated_del: self.is_repeated_del,
            _tables: [self.active.ok(), held_table],
        }
    }

    fn record_add(
        &self,
        site: &mut Site,
        call: &Call,
        complete: impl FnOnce(&mut Record),
    ) -> Option<Held> {
        let tally = self.tally.as_ref().filter(|tally| !tally.is_full())?;
        let mut record = Record::new(call, self.head?.generation, self.now);
        record.node = self.node;
        complete(&mut record);
        record.note_passing(site.name().as_bytes());
        let records = Records::open(site, call.container, Access::Create).ok()?;
        if records.is_new() {
            tally.count_one();
        }
        Some(Held::of(&records.add(record).ok()?, site, call, self.now))
    }
}

/// The builds that could serve a call.
pub struct Route {
    pub active: Result<Pick, Fault>,
    /// The name's build in the attachment's generation, where that is not the active one.
    pub held: Option<Pick>,
    /// It has turned out to be a further interface of a pod that is traced.
    pub is_traced: bool,
    is_repeated_del: bool,
    _tables: [Option<Table>; 2],
}

impl Route {
    pub fn pick(&self) -> Result<Pick, Fault> {
        self.held.map_or(self.active, Ok)
    }

    /// Whether the active build may have to take over: the two speak different cniVersions, or the
    /// pod's own may keep failing.
    pub fn is_in_doubt(&self) -> bool {
        let both = self.held.zip(self.active.ok());
        both.is_some_and(|(held, active)| held.row.versions != active.row.versions)
            || self.second_choice().is_some()
    }

    /// The build that gets a repeated DEL if the pod's own fails it, so that an upgrade can cure that.
    pub fn second_choice(&self) -> Option<Pick> {
        let (held, active) = self.held.zip(self.active.ok()).filter(|_| self.is_repeated_del)?;
        (held.row.digest != active.row.digest).then_some(active)
    }
}

/// Notes that cni-shim itself failed the call, if it is an ADD.
pub fn note_refusal(site: &mut Site, call: &Call) {
    if call.verb() == Verb::Add {
        record::update(site, call, |record| record.refused = true);
    }
}

/// Whether this is the DEL of an ADD that cni-shim failed. With no build to run it must succeed,
/// or the runtime would never let the rest of the chain clean up.
pub fn undoes_refusal(site: &mut Site, call: &Call) -> bool {
    call.verb() == Verb::Del && record::read(site, call).is_some_and(|record| record.refused)
}

fn open_active(site: &mut Site) -> (Option<Head>, Result<Table, Fault>) {
    let mut tries = 1;
    loop {
        let head = Head::read(site);
        let table = head.and_then(|head| Table::open(site, head.generation));
        if head.is_err() || table.as_ref().is_ok_and(|table| table.is_held) || tries == PRUNE_TRIES
        {
            return (head.ok(), table);
        }
        tries += 1;
    }
}
