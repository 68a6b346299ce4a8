//! The entries' slow path: a call, from the start, with everything that an entry leaves out.
//!
//! It stays as invisible as the entry is. It ends in an `execve` of the build with the caller's
//! arguments, environment, descriptors and signal dispositions, and prints only CNI errors.

mod error;
pub mod meta;
mod request;
pub mod teardown;

use std::path::Path;

use cni_shim_entry::call::{Call, Verb};
use cni_shim_entry::hosted;
use cni_shim_entry::route::{self, Fault, Lookup, Pick, Route};
use cni_shim_entry::site::Site;
use cni_shim_entry::successor;
use cni_shim_entry::sys::{self, Process};
use cni_shim_kernel::process::Program;

use self::error::CniError;
use self::request::Request;
use crate::names::{Generation, PluginName};
use crate::store::{Build, Depth, Store};
use crate::trace::Tracer;
use crate::{os, text};

/// Serves the call that the entry at `entry` handed over. Returns only if no build took over.
pub fn serve(entry: &Path, process: &Process) -> i32 {
    let call = Call::from_env(process.env());
    let mut request = Request::new(&call);
    let error = match Server::at(entry, process, call) {
        Ok(server) => server.serve(&mut request).err(),
        Err(error) => Some(error),
    };
    error.map_or(0, |error| error.report(&call, &mut request))
}

struct Server<'a> {
    /// The path that the runtime executed.
    entry: &'a Path,
    store: Store,
    site: Site,
    name: PluginName,
    process: &'a Process,
    call: Call<'a>,
    tracer: Option<Tracer>,
}

impl<'a> Server<'a> {
    fn at(entry: &'a Path, process: &'a Process, call: Call<'a>) -> Result<Self, CniError> {
        let lost = || CniError::store(&call, format!("{} is not an entry", entry.display()));
        let mut site = hosted::site_of(entry).ok_or_else(lost)?;
        let name = String::from_utf8_lossy(site.name().as_bytes()).parse().map_err(|_| lost())?;
        let dir = site.at_top(&[]).ok().and_then(|dir| sys::as_path(dir).canonicalize().ok());
        let store = Store::open(&dir.ok_or_else(lost)?);
        let store = store.map_err(|error| CniError::store(&call, format!("{name}: {error:#}")))?;
        Ok(Self { entry, store, site, name, process, call, tracer: None })
    }

    /// `Ok` means that the call succeeds with no build run.
    fn serve(mut self, request: &mut Request) -> Result<(), CniError> {
        let mut lookup = Lookup::begin(&mut self.site, &self.call);
        if lookup.is_traced(&self.call) {
            (self.tracer, lookup) =
                Tracer::start(&self.store, &self.name, &self.call, request.peek(), lookup);
        }
        let route = lookup.settle(&mut self.site, &self.call);
        let mut pick = self.choose(&route, request);
        if let (Ok(own), Some(second)) = (pick, route.second_choice())
            && own != second
        {
            match self.del_in_child(&own, request) {
                Some(true) => return Ok(()),
                Some(false) => pick = Ok(second),
                None => {}
            }
        }
        let fault = pick.map_or_else(|fault| fault, |pick| self.exec(&pick));

        if let Ok(entry) = os::c_path(self.entry) {
            successor::exec(&mut self.site, &entry, self.process);
        }
        if self.call.verb() == Verb::Del {
            self.exec_any_retained(pick.ok(), request);
        }
        if route::undoes_refusal(&mut self.site, &self.call) {
            log::warn!(
                "{}: no build can serve the DEL of a refused ADD, so it succeeds",
                self.name
            );
            return Ok(());
        }
        route::note_refusal(&mut self.site, &self.call);
        Err(self.explain(fault, pick.ok()))
    }

    /// Returns whether the build has served the DEL, or `None` if it could not be tried.
    fn del_in_child(&mut self, pick: &Pick, request: &mut Request) -> Option<bool> {
        request.cni_version();
        let stdin = request.bytes().ok()?;
        let path = sys::as_path(pick.path(&mut self.site).ok()?);
        let env = Vec::from_iter(std::env::vars_os());
        let env = &Vec::from_iter(env.iter().map(|(name, value)| (&**name, &**value)));
        self.tracer.iter().for_each(|tracer| tracer.note_build(&pick.row.digest));
        let output = Program { path, args: &[], env, stdin, timeout: teardown::TIMEOUT }.run();
        let is_served = output.is_ok_and(|output| output.status.success());
        if !is_served {
            log::warn!(
                "{}: the pod's own build fails its DEL, so the active one gets it",
                self.name
            );
        }
        Some(is_served)
    }

    /// containerd sends DEL with today's configuration, whose cniVersion an older build may lack.
    fn choose(&self, route: &Route, request: &mut Request) -> Result<Pick, Fault> {
        if route.is_in_doubt()
            && let (Some(held), Ok(active)) = (route.held, route.active)
            && let (Some(old), Some(new)) = (self.build_of(&held), self.build_of(&active))
            && !new.versions().is_subset(&old.versions())
            && request
                .cni_version()
                .is_some_and(|version| !old.speaks(&version) && new.speaks(&version))
        {
            return Ok(active);
        }
        route.pick()
    }

    fn build_of(&self, pick: &Pick) -> Option<Build> {
        Some(self.store.table(Generation(pick.generation)).ok()?.remove(&self.name)?.build)
    }

    fn exec(&mut self, pick: &Pick) -> Fault {
        if let Some(tracer) = &self.tracer {
            tracer.note_build(&pick.row.digest);
        }
        pick.exec(&mut self.site, self.process)
    }

    /// A DEL by another build is better than a lost address. The attachment's own generation is
    /// tried first, in case only its table is damaged; then the active one, then the newest.
    fn exec_any_retained(&mut self, failed: Option<Pick>, request: &mut Request) {
        let held = cni_shim_entry::record::read(&mut self.site, &self.call);
        let held = held.map(|record| Generation(record.generation));
        let state = self.store.state().unwrap_or_default();
        let retained = self.store.retained(&state).unwrap_or_default().into_iter().rev();
        let numbers = held.into_iter().chain(state.active).chain(retained);
        let in_tables =
            numbers.filter_map(|it| Some(self.store.table(it).ok()?.remove(&self.name)?.build));
        let bundles = self.store.bundles().unwrap_or_default().into_values();
        let in_bundles = bundles.filter_map(|mut bundle| bundle.builds.remove(&self.name));

        let mut tried = Vec::from_iter(failed.map(|pick| pick.row.digest.to_vec()));
        for build in in_tables.chain(in_bundles) {
            let digest = build.digest.as_str().as_bytes().to_vec();
            let is_fit = !tried.contains(&digest)
                && self.store.check_build(&self.name, &build, Depth::Content).is_ok()
                && request.cni_version().is_none_or(|version| build.speaks(&version));
            if is_fit && let Ok(path) = os::c_path(&self.store.build_path(&self.name, &build)) {
                log::warn!("{}: its build cannot run, so DEL goes to {}", self.name, build.digest);
                self.tracer.iter().for_each(|tracer| tracer.note_build(&digest));
                route::exec(&path, self.process);
            }
            tried.push(digest);
        }
    }

    fn explain(&self, fault: Fault, pick: Option<Pick>) -> CniError {
        let (name, dir) = (&self.name, self.store.dir().display());
        let row =
            pick.and_then(|pick| self.store.table(Generation(pick.generation)).ok()?.remove(name));
        let build =
            row.map_or_else(|| "its build".into(), |row| format!("its build from {}", row.bundle));
        let reinstall = "run `cni-shim sync` to restore it from its source, install it again, \
                         or run `cni-shim rollback`";
        let (cause, remedy) = match fault {
            Fault::Unknown => {
                let table = self.store.state().and_then(|state| self.store.active_table(&state));
                let names = text::excerpt(&text::list(table.unwrap_or_default().keys()), 300);
                (
                    format!("it is not in the active table, which has: {names}"),
                    "install it with `cni-shim install SOURCE`, or run `cni-shim rollback`",
                )
            }
            Fault::WrongSize(size) => {
                let expected = pick.map_or(0, |pick| pick.row.size);
                (format!("{build} is damaged: it has {size} bytes, not {expected}"), reinstall)
            }
            Fault::CannotRun(errno) => {
                (format!("{build} cannot be executed: {}", error::describe(errno)), reinstall)
            }
            Fault::Unreadable(errno) if errno.0 == nix::errno::Errno::ENOENT as i32 => {
                ("the table cannot be read: it is missing".into(), error::REPAIR)
            }
            Fault::Unreadable(errno) => {
                (format!("the table cannot be read: {}", error::describe(errno)), error::REPAIR)
            }
            Fault::Damaged => ("the table is damaged".into(), error::REPAIR),
            Fault::NewerFormat => ("the store is of a newer format".into(), "upgrade cni-shim"),
        };
        CniError {
            code: fault.code(self.call.verb()),
            msg: format!("cni-shim cannot run plugin {name}: {cause}"),
            details: format!("in {dir} on this node, {remedy}"),
        }
    }
}
