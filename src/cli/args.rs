//! The grammar of the command line. `--help`, the manual pages and completions come from here.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use super::flags::Checked;
use super::{apply, attachments, change, doctor, heal, idle, install, test, trace, which};

/// Verified, atomic and reversible upgrades of CNI plugins
///
/// cni-shim keeps a small entry for each plugin in the directory that the container runtime runs
/// plugins from. An entry looks its name up in a table and execs the real, versioned binary.
///
/// Exit status: 0 done or nothing to do, 1 refused or failed, 2 wrong usage, 3 a change is due
/// (--dry-run --exit-code).
#[derive(Parser)]
#[command(name = "cni-shim", bin_name = "cni-shim", disable_version_flag = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,

    /// The stable directory
    ///
    /// Without it: $CNI_SHIM_DIR, else the stable directory that this program is in, else k3s's,
    /// else the one that the runtime is configured with, else /opt/cni/bin.
    #[arg(long, global = true, value_name = "DIR", display_order = 100)]
    pub dir: Option<PathBuf>,

    /// The directory of network configurations; a change remembers it
    ///
    /// Without it: that of the runtime which uses the stable directory.
    #[arg(long, global = true, value_name = "DIR", display_order = 101)]
    pub conf_dir: Option<PathBuf>,

    /// Work on the node whose root is mounted here, as from a pod
    ///
    /// Every other path is then one of that node, except for the file of apply. Without it: $CNI_SHIM_ROOT.
    #[arg(long, global = true, value_name = "DIR", display_order = 102)]
    pub root: Option<PathBuf>,

    /// Print JSON
    #[arg(long, global = true, display_order = 103)]
    pub json: bool,

    /// Print what a bug report needs: the build, the stable directory and what is active there
    #[arg(long)]
    pub version: bool,

    /// Print the version on one line
    #[arg(short = 'V')]
    pub short_version: bool,

    /// The command changes the plugins, and this is no dry run.
    #[arg(skip)]
    pub is_change: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Take the stable directory over, or verify and activate the plugins of a source
    ///
    /// The first change keeps the plugins that are already there as generation 1. On a directory
    /// that is already managed, install with no source only upgrades cni-shim and syncs.
    Install(install::Args),
    /// Keep the node on the plugins that a file names
    ///
    /// The whole file is one change. If an installer overwrites one of its plugins, the next change
    /// or heal puts it back. After a rollback or use on the node, apply leaves the plugins alone
    /// until the declaration changes. Like install, apply also upgrades cni-shim and syncs.
    #[command(after_long_help = apply::EXAMPLE)]
    Apply(apply::Args),
    /// Activate a bundle that is installed
    Use(change::Use),
    /// Undo the last change, or return to a given generation
    Rollback(change::Rollback),
    /// Switch to an upgraded k3s's plugins now, and restore what is missing or damaged
    Sync(change::Sync),
    /// Take files in the stable directory that cni-shim does not take unasked, such as scripts
    Adopt(change::Adopt),
    /// Stop serving a plugin, or remove a bundle
    Remove(change::Remove),
    /// Remove the generations, bundles and builds that nothing needs
    Prune(change::Prune),
    /// Replace each entry with its plugin, and remove cni-shim from the stable directory
    Uninstall(Checked),
    /// Show which build serves each plugin, and the foreign files and attachments
    Status,
    /// List the installed bundles
    List,
    /// List the generations, and the latest changes
    History,
    /// Print the path of the build that serves a plugin
    Which(which::Args),
    /// Show which generation set up each running pod
    Attachments(attachments::Args),
    /// Try the node's networks on trial pods, with the active builds or a bundle's; change nothing
    ///
    /// The pods run on a throwaway node in private namespaces. Prints each step with its time, and
    /// what was not tried. Exits with 1 if a step fails.
    Test(test::Args),
    /// Look for faults that stop pods now or could later; change nothing
    ///
    /// Checks the store, the entries, the runtime's configuration, the network configurations and
    /// the node. Each finding has a severity, an ID, a cause and a remedy. Exits with 1 on an error.
    Doctor(doctor::Args),
    /// Free what dead pods hold, and restore the rules that live pods have lost
    ///
    /// Sends a dead pod's DEL, frees leases and rules that no live pod has, and repeats the ADD of
    /// portmap and firewall where their rules are gone. It is safe to run beside live pods, and safe
    /// to kill. Exits with 1 if a fault remains.
    Heal(heal::Args),
    /// Record each call, and show the calls of a pod
    #[command(subcommand)]
    Trace(trace::Command),
    /// Stay up as a DaemonSet's pod, and heal the node or serve metrics if asked
    ///
    /// With no option it only waits for SIGTERM. No call of a plugin depends on it.
    Idle(idle::Args),
    /// Print the completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Generate the command reference or the manual pages
    #[command(hide = true)]
    Manual {
        /// Write manual pages into this directory, instead of printing Markdown
        #[arg(long, value_name = "DIR")]
        man: Option<PathBuf>,
    },
    /// Copy both programs into a directory, for the chart's pod
    #[command(hide = true)]
    CopyPrograms { to: PathBuf },
}

/// Exits on wrong usage, and after `--help`.
pub fn parse(args: Vec<OsString>) -> Cli {
    let mut grammar = Cli::command();
    let args = commands_first(&grammar, args).unwrap_or_else(|stray| {
        let message = format!(
            "unexpected second command {stray:?}; for a file of that name, write ./{stray}"
        );
        grammar.error(ErrorKind::UnknownArgument, message).exit()
    });
    let matches = Cli::command().get_matches_from(args);
    let mut cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    cli.is_change = matches.subcommand().is_some_and(|(name, flags)| {
        ["install", "apply", "use", "rollback", "sync", "adopt", "remove"].contains(&name)
            && !flags.get_flag("dry_run")
    });
    if cli.command.is_none() && !cli.version && !cli.short_version {
        super::output::say_plain(&grammar.render_help().to_string());
        std::process::exit(super::Exit::Usage as i32);
    }
    cli
}

/// Moves the words that name a command to the front, so that any option may stand on either side
/// of them, and one that is given twice is always seen. Fails with a command that is repeated.
fn commands_first(grammar: &clap::Command, args: Vec<OsString>) -> Result<Vec<OsString>, String> {
    let mut args = args.into_iter();
    let (mut front, mut rest) = (vec![args.next().unwrap_or_default()], Vec::new());
    let (mut command, mut operands) = (grammar, 0);
    while let Some(arg) = args.next() {
        let word = arg.to_string_lossy().into_owned();
        if word == "--" || word == "help" && front.len() == 1 {
            rest.extend([arg].into_iter().chain(args.by_ref()));
        } else if word.starts_with('-') {
            let value = takes_value(grammar, &word).then(|| args.next()).flatten();
            rest.extend([arg].into_iter().chain(value));
        } else if let Some(inner) = command.find_subcommand(&word).filter(|_| operands == 0) {
            command = inner;
            front.push(arg);
        } else if front[1..].contains(&arg)
            || is_source(&front) && grammar.find_subcommand(&word).is_some()
        {
            return Err(word);
        } else {
            operands += 1;
            rest.push(arg);
        }
    }
    Ok([front, rest].concat())
}

/// Whether an operand of this command would be taken for a file, and its mistake so go unseen.
fn is_source(front: &[OsString]) -> bool {
    front.get(1).is_some_and(|command| {
        ["install", "apply", "doctor", "test"].map(OsStr::new).contains(&&**command)
    })
}

fn takes_value(command: &clap::Command, word: &str) -> bool {
    let is_it =
        |arg: &clap::Arg| arg.get_long().is_some_and(|long| word.strip_prefix("--") == Some(long));
    command.get_arguments().any(|arg| is_it(arg) && arg.get_action().takes_values())
        || command.get_subcommands().any(|inner| takes_value(inner, word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_grammar_is_consistent() {
        Cli::command().debug_assert();
    }
}
