//! The entry's `main`: look the name up and exec the build. Anything rare goes to `cni-shim`, and
//! if that cannot be run, the entry does the best that it can alone.

use crate::call::{Call, Verb};
use crate::layout::{COMMAND, NOTE_FLAG, SERVE_FLAG, TEAR_DOWN_FLAG};
use crate::route::{self, Fault, Lookup};
use crate::site::Site;
use crate::sys::{self, Access, File, Process};
use crate::text::{Text, decimal};
use crate::{errand, record, started, successor};

/// Returns an exit status only if no build took this process over.
pub fn main(process: &Process) -> i32 {
    let call = Call::from_env(process.env());
    let site = &mut Site::default();
    if let Err(errno) = site.locate(process.path()) {
        return report(b"?", &call, Fault::Unreadable(errno));
    }

    let mut lookup = Lookup::begin(site, &call);
    let errands = lookup.errands();
    // Only this errand turns tracing on, so no call is handed to a `cni-shim` that cannot start.
    if errands.note && started::is_runtime(sys::parent()) {
        errand::run(NOTE_FLAG, site, process);
        lookup = Lookup::begin(site, &call);
    }
    if errands.tear_down {
        // Noted first, so that if this hangs, the runtime's next try does not wait for it again.
        record::note_del(site, &call, sys::now());
        errand::run(TEAR_DOWN_FLAG, site, process);
    }
    if let Some(watch) = errands.heal {
        errand::start_heal(site, process, watch);
    }
    if lookup.is_traced(&call) {
        hand_over(site, process);
    }
    let route = lookup.settle(site, &call);
    if route.is_in_doubt() || route.is_traced {
        hand_over(site, process);
    }
    let fault = route.pick().map_or_else(|fault| fault, |pick| pick.exec(site, process));
    successor::exec(site, process.path(), process);
    hand_over(site, process);

    if let (Verb::Del, Some(_), Ok(active)) = (call.verb(), route.held, route.active) {
        active.exec(site, process);
    }
    if route::undoes_refusal(site, &call) {
        return 0;
    }
    route::note_refusal(site, &call);
    report(site.name().as_bytes(), &call, fault)
}

/// Becomes `cni-shim`, which starts the call afresh. Returns if it cannot be run.
#[cold]
#[inline(never)]
fn hand_over(site: &mut Site, process: &Process) {
    if let Ok(command) = site.at_top(&[COMMAND.as_bytes()])
        && File::open(command, Access::Read).is_ok_and(|file| is_whole(&file))
    {
        process.exec(command, &[command, SERVE_FLAG, process.path()]);
    }
}

/// The kernel executes a half-copied ELF file, which then dies of a signal and takes the call with
/// it. Linkers put the section headers last, so a file that reaches them is whole.
fn is_whole(file: &File) -> bool {
    const WORD: usize = size_of::<usize>();
    let mut sections = [0; WORD];
    file.read_at(&mut sections, 24 + 2 * WORD as u64) == Ok(WORD)
        && file.stat().is_ok_and(|stat| stat.size > usize::from_ne_bytes(sections) as u64)
}

/// Prints a CNI error. `name` is an identifier, so it needs no escaping.
#[cold]
#[inline(never)]
fn report(name: &[u8], call: &Call, fault: Fault) -> i32 {
    let (cause, errno) = match fault {
        Fault::Unreadable(errno) => ("the table beside its entry cannot be read", Some(errno)),
        Fault::Damaged => ("the table is damaged", None),
        Fault::NewerFormat => ("the store is of a newer format than this entry", None),
        Fault::Unknown => ("it is not in the active table", None),
        Fault::WrongSize(_) => ("its build has changed size", None),
        Fault::CannotRun(errno) => ("its build cannot be executed", Some(errno)),
    };
    let mut json = Text::<512>::new();
    json.push(r#"{"cniVersion":"1.0.0","code":"#).push(decimal(fault.code(call.verb())));
    json.push(r#","msg":"cni-shim cannot run plugin "#).push(name).push(": ").push(cause);
    if let Some(errno) = errno {
        json.push(" (errno ").push(decimal(errno.0.unsigned_abs().into())).push(")");
    }
    json.push(r#"","details":"the cni-shim program beside the entry cannot be run either; "#);
    json.push("run `cni-shim install` on this node to restore it, then `cni-shim doctor`\"}\n");
    sys::print(json.as_bytes());
    1
}
