//! The command line. Each command's file parses, calls the rest of the crate, and prints.

mod apply;
mod args;
mod attachments;
mod change;
mod context;
mod doctor;
mod flags;
mod heal;
mod history;
mod idle;
mod install;
mod list;
mod manual;
mod output;
mod pod;
mod status;
mod test;
mod trace;
mod uninstall;
mod version;
mod which;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use cni_shim_entry::layout::STORE;
use nix::sys::signal::Signal;
use nix::sys::stat::{Mode, umask};

use self::args::{Cli, Command};
use self::context::Context;
use self::output::{Exit, Report};
use crate::idle::Refusals;
use crate::{node, os};

/// Runs a command line, and returns its exit status.
pub fn run(args: Vec<OsString>, own_path: PathBuf) -> i32 {
    tidy_process();
    let mut cli = args::parse(args);
    cli.root = cli.root.or_else(|| path_from_env("CNI_SHIM_ROOT"));
    let (json, root) = (cli.json, cli.root.as_deref().unwrap_or("/".as_ref()));
    let refusals = cli.is_change.then(|| Refusals::open(root).ok()).flatten();
    let is_brief = matches!(&cli.command, Some(Command::Doctor(args)) if args.brief);
    let exit = dispatch(cli, own_path).unwrap_or_else(|error| {
        // A program that shows doctor's one line reads nothing but standard output.
        let _ = is_brief.then(|| output::print(&[output::explain(&error)]));
        output::fail(&error, json)
    });
    if let (Exit::Failed, Some(mut refusals)) = (exit, refusals) {
        let _ = refusals.add_one();
    }
    exit as i32
}

fn dispatch(cli: Cli, own_path: PathBuf) -> Result<Exit> {
    if cli.short_version {
        return output::print(&[version::line()]).map(|()| Exit::Done);
    }
    let root = cli.root;
    if let Some(Command::Idle(args)) = cli.command {
        let places = idle::Places { root, dir: cli.dir, conf_dir: cli.conf_dir };
        return idle::run(args, places, own_path);
    }
    let declared = match &cli.command {
        Some(Command::Apply(args)) => apply::read(args, &own_path, root.as_deref())?,
        _ => Vec::new(),
    };
    let is_in_pod = root.is_some();
    let home = own_path.parent().filter(|_| root.is_none()).map(PathBuf::from);
    let own_path = root.map(|root| pod::enter(&root, &own_path)).unwrap_or(Ok(own_path))?;
    let dir = resolve(&cli.dir.unwrap_or_else(|| default_dir(home)))?;
    let conf_dir = cli.conf_dir.as_deref().map(resolve).transpose()?;
    let context = &Context { dir, conf_dir, json: cli.json, is_in_pod, own_path };
    match cli.command {
        None => version::run(context),
        Some(Command::Install(args)) => install::run(context, args),
        Some(Command::Apply(args)) => apply::run(context, args, declared),
        Some(Command::Use(args)) => change::use_bundle(context, args),
        Some(Command::Rollback(args)) => change::rollback(context, args),
        Some(Command::Sync(args)) => change::sync(context, args),
        Some(Command::Adopt(args)) => change::adopt(context, args),
        Some(Command::Remove(args)) => change::remove(context, args),
        Some(Command::Prune(args)) => change::prune(context, args),
        Some(Command::Uninstall(args)) => uninstall::run(context, args),
        Some(Command::Status) => status::run(context),
        Some(Command::List) => list::run(context),
        Some(Command::History) => history::run(context),
        Some(Command::Which(args)) => which::run(context, args),
        Some(Command::Attachments(args)) => attachments::run(context, args),
        Some(Command::Test(args)) => test::run(context, args),
        Some(Command::Doctor(args)) => doctor::run(context, args),
        Some(Command::Heal(args)) => heal::run(context, args),
        Some(Command::Trace(command)) => trace::run(context, command),
        Some(Command::Idle(_)) => unreachable!("idle does not enter the node's root"),
        Some(Command::Manual { man }) => manual::run(man),
        Some(Command::CopyPrograms { to }) => {
            pod::copy_programs(&context.own_path, &to).map(|()| Exit::Done)
        }
        Some(Command::Completions { shell }) => {
            output::write(manual::completions(shell).as_bytes()).map(|()| Exit::Done)
        }
    }
}

fn path_from_env(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// The stable directory where `--dir` gives none. `home` is the directory of this program.
fn default_dir(home: Option<PathBuf>) -> PathBuf {
    path_from_env("CNI_SHIM_DIR")
        .or_else(|| home.filter(|dir| dir.join(STORE).is_dir()))
        .unwrap_or_else(node::likely_stable_dir)
}

/// The absolute path, free of links as far as it exists.
fn resolve(path: &Path) -> Result<PathBuf> {
    let path =
        std::path::absolute(path).with_context(|| format!("cannot use the path {path:?}"))?;
    let path = os::real_path(&path);
    ensure!(path.to_str().is_some(), "the path {path:?} is not UTF-8; rename it");
    Ok(path)
}

/// Undoes what a command could inherit to its harm.
fn tidy_process() {
    umask(Mode::from_bits_truncate(0o022));
    os::default_signal(Signal::SIGCHLD);
    os::open_standard_descriptors();
}
