//! Which build serves a call. The entry and the slow path both decide here.
//!
//! [`Lookup::begin`] reads the store, and can be repeated. [`Lookup::errands`] says what `cni-shim`
//! should do first, and [`Lookup::settle`] records the call and gives its [`Route`].

use core::ffi::CStr;

use crate::call::{Call, Verb};
use crate::head::Head;
use crate::k3s;
use crate::layout::{BUILDS, GENERATIONS, TABLE};
use crate::record::{self, Record, Records};
use crate::site::Site;
use crate::sys::{self, Access, Errno, File, Lock, Process};
use crate::table::{self, Row};
use crate::tally::Tally;
use crate::text::decimal;

/// How often a lookup starts again because its generation was pruned under it.
const PRUNE_TRIES: u32 = 8;
/// "Text file busy" lasts while a writer holds the build open: this many pauses of 20 ms.
const BUSY_TRIES: u32 = 25;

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

/// What `cni-shim` should do before the call goes on.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Errands {
    pub follow: bool,
    pub sweep: bool,
    pub trace: bool,
}

impl Errands {
    pub fn any(self) -> bool {
        self.follow || self.sweep || self.trace
    }
}

/// What the store says about a call, before anything is written.
pub struct Lookup {
    now: u64,
    head: Option<Head>,
    active: Result<Table, Fault>,
    /// The generation on record for the attachment, if that counts for this call.
    held: Option<u64>,
    is_first_del: bool,
    /// Open only for the first ADD of an attachment.
    tally: Option<Tally>,
}

impl Lookup {
    pub fn begin(site: &mut Site, call: &Call) -> Self {
        let now = sys::now();
        let (head, active) = open_active(site);
        let is_add = call.verb() == Verb::Add;
        let counts = |it: &Record| if is_add { it.takes_more_adds() } else { !it.has_expired(now) };
        let record = match call.verb() {
            Verb::Add | Verb::Del => record::read_for_change(site, call),
            _ => record::read(site, call),
        };
        let (held, is_live) = match record.as_ref().filter(|record| counts(record)) {
            Some(record) => (Some(record.generation), record.deleted.is_none()),
            None => (None, false),
        };
        let is_first_add = is_add && held.is_none() && call.has_attachment();
        let tally = if is_first_add { Tally::open(site).ok() } else { None };
        Self { now, head, active, held, is_first_del: is_live && call.verb() == Verb::Del, tally }
    }

    pub fn errands(&self, site: &mut Site, call: &Call) -> Errands {
        let Some(head) = self.head else { return Errands::default() };
        // A DEL never waits for a sync, and nor does a call that would not use what it brings.
        let may_follow = self.held.is_none() && !matches!(call.verb(), Verb::Del | Verb::None);
        Errands {
            follow: may_follow && head.followed.is_some_and(|seen| k3s::has_moved(site, &seen)),
            sweep: self.tally.as_ref().is_some_and(|tally| tally.wants_sweep(self.now)),
            trace: call.verb() != Verb::None && head.is_tracing(self.now),
        }
    }

    /// Records the call, which never fails it, and looks the name up.
    pub fn settle(self, site: &mut Site, call: &Call) -> Route {
        if self.is_first_del {
            record::update(site, call, |record| record.deleted = record.deleted.or(Some(self.now)));
        }
        let held = self.held.or_else(|| self.record_add(site, call));

        let name = site.name();
        let active = self.active.as_ref().map_err(|fault| *fault);
        let active = active.and_then(|table| table.pick(name.as_bytes()));
        let held_table = held
            .filter(|held| !active.is_ok_and(|active| active.generation == *held))
            .filter(|_| !active.is_ok_and(|active| active.row.matches_daemon))
            .and_then(|held| Table::open(site, held).ok());
        let held = held_table.as_ref().and_then(|table| table.pick(name.as_bytes()).ok());
        Route { active, held, _tables: [self.active.ok(), held_table] }
    }

    fn record_add(&self, site: &mut Site, call: &Call) -> Option<u64> {
        let tally = self.tally.as_ref().filter(|tally| !tally.is_full())?;
        let mut record = Record::new(call, self.head?.generation, self.now);
        record.note_passing(site.name().as_bytes());
        let records = Records::open(site, call.container, Access::Create).ok()?;
        if records.is_new() {
            tally.count_one();
        }
        records.add(record).ok()
    }
}

/// The builds that could serve a call.
pub struct Route {
    pub active: Result<Pick, Fault>,
    /// The name's build in the attachment's generation, where that is not the active one.
    pub held: Option<Pick>,
    _tables: [Option<Table>; 2],
}

impl Route {
    pub fn pick(&self) -> Result<Pick, Fault> {
        self.held.map_or(self.active, Ok)
    }

    /// Whether the two builds speak different cniVersions, so that the request may have to decide.
    pub fn is_in_doubt(&self) -> bool {
        let both = self.held.zip(self.active.ok());
        both.is_some_and(|(held, active)| held.row.versions != active.row.versions)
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
