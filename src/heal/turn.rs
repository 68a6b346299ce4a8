//! Keeps a repair and the runtime's own calls apart. The runtime always has the right of way.
//!
//! While a repair runs plugins for a pod, it holds the lock of that pod's record. An entry needs the
//! lock for an ADD or a DEL, and touches the file while it waits. The repair sees that within
//! milliseconds, kills its plugin and lets go. Not every call passes an entry, so it also watches
//! the pod's files and the running calls.

use std::cell::{Cell, RefCell};
use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cni_shim_cni::caller::Failure;
use cni_shim_entry::layout::is_identifier;
use cni_shim_entry::record::{Record, Records};
use cni_shim_entry::sys::{Access, Errno, File};

use super::plugins::{Plugins, Request};
use super::report::Busy;
use crate::names::Time;
use crate::node::libcni::Cached;
use crate::node::stamp::Seen;
use crate::pods::{Call, Diagnosis, Pod, State, calls};
use crate::store::Store;

/// The least time between two lists of the running calls. On a large node, where one takes
/// milliseconds, it is longer.
const CALLS_PERIOD: Duration = Duration::from_millis(15);

/// The right to work on one pod, for as long as the runtime leaves it alone.
pub struct Turn<'a> {
    store: &'a Store,
    pub plugins: &'a Plugins<'a>,
    pub diagnosis: &'a Diagnosis,
    pod: Option<&'a Pod>,
    /// The pod's files, which any call for it changes in the end.
    files: RefCell<Vec<Seen>>,
    /// It is taken for the first plugin, since most repairs run none.
    lock: RefCell<Option<Lock>>,
    /// The repair also gives way to the ADD of any other pod.
    is_alone: Cell<bool>,
}

/// The shared lock of a container's record.
struct Lock {
    records: Records,
    file: Seen,
}

impl<'a> Turn<'a> {
    /// Nothing is done to a pod on the strength of a look that missed something.
    pub fn take(
        store: &'a Store,
        plugins: &'a Plugins<'a>,
        diagnosis: &'a Diagnosis,
        pod: Option<&'a Pod>,
    ) -> Result<Self> {
        if pod.is_some() {
            diagnosis.pods.sight.required()?;
            diagnosis.pods.rules.required()?;
            diagnosis.pods.calls.required()?;
        }
        let files = RefCell::new(pod.into_iter().flat_map(Pod::files).collect());
        Ok(Self {
            store,
            plugins,
            diagnosis,
            pod,
            files,
            lock: RefCell::default(),
            is_alone: false.into(),
        })
    }

    /// For work on what may pass to a new pod at any moment: a device, or an address with no lease.
    /// From here on, the arrival of any pod ends the turn.
    pub fn alone(&self) -> Result<()> {
        self.diagnosis.pods.calls.required()?;
        self.is_alone.set(true);
        let is_arriving = |pod: &Pod| pod.calls.iter().any(|call| self.is_in_the_way(call));
        ensure!(!self.diagnosis.pods.all.iter().any(is_arriving), Busy::runtime());
        self.check()
    }

    /// Fails with [`Busy`] if the runtime has come in between since the pod was judged.
    pub fn check(&self) -> Result<()> {
        ensure!(self.is_unchanged() && !self.has_call_in_the_way(), Busy::runtime());
        Ok(())
    }

    /// Runs a plugin, and kills it if the runtime comes. The inner error is the plugin's own.
    pub fn call(&self, request: &Request) -> Result<Result<(), Failure>> {
        let launch = self.plugins.launch(request)?;
        if launch.may_pass_entries {
            // Its delegates would wait for the lock, and may remove any file but the runtime's own.
            self.check()?;
            self.unlock();
            let of_runtime =
                self.pod.iter().flat_map(|pod| &pod.cached).filter(|it| !it.is_delegate);
            self.files.replace(of_runtime.map(Cached::seen).collect());
        } else if self.lock.borrow().is_none() {
            self.lock.replace(self.lock_record()?);
            self.check()?;
        }
        // The DELs that a plugin's daemon runs for it cannot be told from the runtime's.
        let is_daemons = |call: &Call| launch.has_daemon && call.command == "DEL";
        let (next_list, was_stopped) = (Cell::new(Instant::now() + CALLS_PERIOD), Cell::new(false));
        let may_go_on = || {
            let (now, mut is_met) = (Instant::now(), false);
            if now >= next_list.get() {
                is_met =
                    calls::running().all.iter().any(|it| self.is_in_the_way(it) && !is_daemons(it));
                next_list.set(Instant::now() + CALLS_PERIOD.max(now.elapsed() * 8));
            }
            was_stopped.set(is_met || !self.is_unchanged());
            !was_stopped.get()
        };
        ensure!(may_go_on(), Busy::runtime());
        let result = launch.run(request, &may_go_on);
        ensure!(!was_stopped.get(), Busy::runtime());
        Ok(result)
    }

    /// Ends the part of the turn in which plugins run, before work that may have to wait.
    pub fn let_go(&self) -> Result<()> {
        ensure!(self.is_unchanged(), Busy::runtime());
        self.unlock();
        Ok(())
    }

    /// Notes in the pod's record that it has had its DEL, so that it holds its builds no longer.
    pub fn record_del(&self) -> Result<()> {
        self.let_go()?;
        let Some(pod) = self.pod.filter(|pod| !pod.records.is_empty()) else { return Ok(()) };
        // A failure to record fails no DEL, here as in an entry.
        let Ok(records) = self.store.records(&pod.id.container, Access::Update) else {
            return Ok(());
        };
        ensure!(has_no_new_add(&records, pod), Busy::runtime());
        for (line, record) in records.iter().filter(|(_, record)| record.deleted.is_none()) {
            let _ = records.write(line, &Record { deleted: Some(Time::now().0), ..record });
        }
        Ok(())
    }

    fn is_unchanged(&self) -> bool {
        self.files.borrow().iter().all(Seen::is_unchanged)
            && self.lock.borrow().as_ref().is_none_or(|lock| lock.file.is_unchanged())
            && (!self.is_alone.get()
                || self.diagnosis.signs_of_arrival.iter().all(Seen::is_unchanged))
    }

    fn has_call_in_the_way(&self) -> bool {
        calls::running().all.iter().any(|call| self.is_in_the_way(call))
    }

    fn is_in_the_way(&self, call: &Call) -> bool {
        let is_own = self.pod.is_some_and(|pod| pod.id.container == call.container);
        // A daemon that an ADD left running was there at the look, and is no call.
        let is_daemon =
            |pod: &Pod| !pod.awaits(call) && pod.calls.iter().any(|it| it.pid == call.pid);
        // An ADD that hangs must not block every run. If it goes on, it starts new processes.
        (is_own || self.is_alone.get() && call.command == "ADD" && call.age() < calls::HANG)
            && !self.diagnosis.pods.get(&call.container).is_some_and(is_daemon)
    }

    /// A pod with no record gets an empty one, so that there is something to lock.
    fn lock_record(&self) -> Result<Option<Lock>> {
        let Some(pod) = self.pod.filter(|pod| is_identifier(pod.id.container.as_bytes())) else {
            return Ok(None);
        };
        let path = self.store.record_path(&pod.id.container);
        let records = match Records::lock(Access::Read, || File::open_path(&path, Access::Create)) {
            Ok(records) => records,
            Err(Errno::BUSY) => return Err(Busy::runtime().into()),
            // The directory is not managed, or its disk is full.
            Err(_) => return Ok(None),
        };
        let deleted = records.iter().filter(|(_, record)| record.deleted.is_some()).count();
        let has_new_del = deleted > pod.records.iter().filter(|it| !it.is_live()).count();
        // A dead pod's DEL may be this turn's own, if that has passed an entry.
        let is_over = has_new_del && pod.state != State::Dead;
        ensure!(has_no_new_add(&records, pod) && !is_over, Busy::runtime());
        Ok(Some(Lock { records, file: Seen::now(path) }))
    }

    fn unlock(&self) {
        // An entry that waits for the lock of a removed file makes a new one.
        if let Some(Lock { file, .. }) = self.lock.take().filter(|it| it.records.is_new()).as_ref()
        {
            let _ = fs::remove_file(&file.path);
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.unlock();
    }
}

/// Whether no ADD has been recorded since the pod was judged.
fn has_no_new_add(records: &Records, pod: &Pod) -> bool {
    let is_known = |now: &Record| {
        pod.records.iter().any(|then| {
            (then.interface.as_bytes(), then.added.0) == (now.interface.as_bytes(), now.added)
                && (then.is_live() || now.deleted.is_some())
        })
    };
    records.iter().all(|(_, record)| is_known(&record))
}
