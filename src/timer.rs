//! The systemd timer that runs `heal`. A firewall reload on a quiet node causes no call that would.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use cni_shim_entry::layout::COMMAND;
use cni_shim_kernel::process::{Program, STANDARD_PATH};

use crate::node;
use crate::store::disk::{self, At};

/// Units here take the place of a package's, which have the same names.
const UNIT_DIR: &str = "/etc/systemd/system";
const TIMER: &str = "cni-shim-heal.timer";
const SERVICE: &str = "cni-shim-heal.service";
/// The start of each unit that is cni-shim's to rewrite and remove.
const MARK: &str = "# Written by `cni-shim install`";

pub struct Arrangement {
    pub changed: bool,
    /// One line on what the node does by itself.
    pub summary: Option<String>,
}

/// Enables the timer for the stable directory `dir` if it is wanted and can run, or else removes it.
pub fn arrange(dir: &Path, is_wanted: bool, is_in_pod: bool, dry_run: bool) -> Result<Arrangement> {
    let said = |changed, summary: &str| Arrangement { changed, summary: Some(summary.into()) };
    if !is_wanted {
        let changed = remove(dir, dry_run)?;
        let summary = match !changed && enabling_link().is_symlink() {
            true => format!(
                "pods no longer start healing, but {TIMER} is still enabled; `systemctl disable --now {TIMER}` stops it"
            ),
            false => {
                "healing is off: nothing is freed or restored until you run `cni-shim heal`".into()
            }
        };
        return Ok(said(changed, &summary));
    } else if is_in_pod {
        return Ok(Arrangement { changed: false, summary: None });
    } else if node::runtime_using(dir).is_none() {
        return Ok(said(false, "no runtime is known to use this directory, so heal gets no timer"));
    } else if !has_systemd() {
        return Ok(said(
            false,
            "heal runs when pods start or stop; there is no systemd for a timer, so lost hostPort rules come back only then",
        ));
    }

    let mut changed = false;
    for (path, content) in units(dir)? {
        let present = fs::read_to_string(&path);
        // A unit that the operator has written or masked stays as it is.
        let is_ours = present.as_ref().map_or(!path.is_symlink(), |it| it.starts_with(MARK));
        if is_ours && present.ok().as_ref() != Some(&content) {
            changed = true;
            if !dry_run {
                let staged = path.with_extension("new");
                disk::write(&staged, content.as_bytes(), disk::PUBLIC_FILE)?;
                disk::rename(&staged, &path)?;
            }
        }
    }
    changed |= !enabling_link().is_symlink();
    if changed && !dry_run {
        systemctl(&["daemon-reload"])?;
        systemctl(&["enable", "--now", TIMER])?;
        disk::sync_parent(&enabling_link())?;
        disk::sync(UNIT_DIR.as_ref())?;
    } else if !dry_run {
        // It has not started if the directory was missing at the last boot.
        systemctl(&["start", TIMER])?;
    }
    Ok(said(changed, &format!("heal runs when pods start or stop, and every minute from {TIMER}")))
}

/// Removes the timer if it was written for `dir`, and returns whether it was.
pub fn remove(dir: &Path, dry_run: bool) -> Result<bool> {
    let is_ours = |(path, content): &(PathBuf, String)| {
        fs::read_to_string(path).is_ok_and(|it| it.lines().next() == content.lines().next())
    };
    let ours = Vec::from_iter(units(dir).into_iter().flatten().filter(is_ours));
    if !ours.is_empty() && !dry_run {
        // From a pod systemd may be out of reach. Without its files the timer ends at the next boot.
        let _ = systemctl(&["disable", "--now", TIMER]);
        disk::remove(&enabling_link())?;
        ours.iter().try_for_each(|(path, _)| fs::remove_file(path).at("remove", path))?;
        let _ = systemctl(&["daemon-reload"]).and_then(|()| systemctl(&["reset-failed", SERVICE]));
    }
    Ok(!ours.is_empty())
}

/// Both are conditional, so they are inert, and do not fail, once the directory has gone.
fn units(dir: &Path) -> Result<[(PathBuf, String); 2]> {
    let is_plain =
        |text: &&str| !text.contains(|it: char| it.is_control() || "\"'\\$".contains(it));
    let shown =
        dir.to_str().filter(is_plain).context("a unit cannot name this directory; rename it")?;
    let program = Path::new(&shown.replace('%', "%%")).join(COMMAND).display().to_string();
    let unit = |name, description: &str, rest: String| {
        let head = format!("{MARK} for {shown}. `install --no-heal` or `uninstall` removes it.");
        let unit = format!(
            "Description={description}\nRequiresMountsFor=\"{program}\"\nConditionFileIsExecutable={program}"
        );
        (Path::new(UNIT_DIR).join(name), format!("{head}\n[Unit]\n{unit}\n\n{rest}"))
    };
    let service = format!(
        "[Service]\nType=oneshot\nExecStart=\"{program}\" heal\nStandardOutput=null\nTimeoutStartSec=10min\n"
    );
    let timer = "[Timer]\nOnActiveSec=30s\nOnUnitInactiveSec=1min\nAccuracySec=5s\n\n[Install]\nWantedBy=timers.target\n";
    Ok([
        unit(
            SERVICE,
            "Free what dead pods hold, and restore the rules that live pods have lost",
            service,
        ),
        unit(TIMER, "Run cni-shim heal every minute", timer.into()),
    ])
}

fn enabling_link() -> PathBuf {
    Path::new(UNIT_DIR).join("timers.target.wants").join(TIMER)
}

fn has_systemd() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

fn systemctl(args: &[&str]) -> Result<()> {
    let dirs = std::env::split_paths(STANDARD_PATH).chain(["/run/current-system/sw/bin".into()]);
    let path = dirs.map(|dir| dir.join("systemctl")).find(|path| path.is_file());
    let path = &path.context("systemctl is not installed")?;
    let program = Program { path, args, env: &[], stdin: b"", timeout: Duration::from_secs(60) };
    let output =
        program.run().map_err(|_| anyhow!("`systemctl {}` did not end", args.join(" ")))?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`systemctl {}` has failed: {}", args.join(" "), said.trim());
    Ok(())
}
