//! `idle`: keeps a DaemonSet's pod up and, if asked, heals the node and serves its metrics.
//!
//! No call of a plugin depends on it. It does its work by running `cni-shim heal` and `cni-shim
//! doctor`, one at a time. So it holds little memory between runs, outlives a run that crashes or
//! hangs, and finds the stable directory anew each time.

mod healer;
mod http;
mod metrics;
mod refusals;
mod runner;

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;

use self::healer::Healer;
use self::metrics::Metrics;
pub use self::refusals::Refusals;
use self::runner::Runner;
use crate::store::disk;

pub struct Settings {
    /// The running `cni-shim`.
    pub program: PathBuf,
    /// The options that each of its commands gets.
    pub options: Vec<OsString>,
    /// The node's root directory.
    pub root: PathBuf,
    pub heal_every: Option<Duration>,
    pub metrics: Option<SocketAddr>,
}

/// Returns after SIGTERM or SIGINT. `say` writes a line to the pod's log.
pub fn run(settings: Settings, say: fn(&str)) -> Result<()> {
    let mut runner = Runner::new(settings.program, settings.options)?;
    // The readiness probe keeps containerd's answer there. If this fails, the probe is only slower.
    let _ = disk::ensure_dir(&refusals::run_dir(&settings.root), disk::PRIVATE_DIR);
    let start = |address| {
        let started = Metrics::start(address, &settings.root, say);
        started.inspect(|metrics| say(&format!("serving metrics at {}", metrics.url)))
    };
    let mut healer = settings.heal_every.map(Healer::new);
    let mut metrics = match settings.metrics.map(start).transpose() {
        // A port that is taken must not stop the healing.
        Err(error) if healer.is_some() => {
            say(&format!("error: {error:#}; trying again after each heal"));
            None
        }
        started => started?,
    };

    while !runner.is_stopping() {
        let now = Instant::now();
        let result = match (&mut healer, &mut metrics) {
            // doctor goes first, or a heal that takes its whole period would starve it.
            (_, Some(metrics)) if metrics.due <= now => metrics.refresh(&mut runner),
            (Some(healer), metrics) if healer.due <= now => {
                healer.heal(&mut runner, say).map(|has_repaired| {
                    // The gauges must not go on showing what was repaired.
                    metrics.iter_mut().filter(|_| has_repaired).for_each(|it| it.due = now);
                })
            }
            (healer, metrics) => {
                let times = healer.iter().map(|it| it.due).chain(metrics.iter().map(|it| it.due));
                runner.pause(times.min())?;
                continue;
            }
        };
        if let Err(error) = result
            && !runner.is_stopping()
        {
            say(&format!("error: {error:#}"));
        }
        metrics = metrics.or_else(|| start(settings.metrics?).ok());
    }
    Ok(())
}
