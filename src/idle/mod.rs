//! `idle`: keeps a DaemonSet's pod up and, if asked, heals the node and serves its metrics.
//!
//! No call of a plugin depends on it. It does its work by running `cni-shim heal` and `cni-shim
//! doctor`, one at a time. So it holds little memory between runs, outlives a run that crashes or
//! hangs, and finds the stable directory anew each time.

mod http;
mod metrics;
mod refusals;
mod runner;

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;

use self::metrics::Metrics;
pub use self::refusals::Refusals;
use self::runner::Runner;
use crate::doctor::prometheus::Page;

pub struct Settings {
    /// The running `cni-shim`.
    pub program: PathBuf,
    /// The options that each of its commands gets.
    pub options: Vec<OsString>,
    /// The node's root directory.
    pub root: PathBuf,
    pub metrics: Option<SocketAddr>,
}

/// Returns after SIGTERM or SIGINT. `say` writes a line to the pod's log.
pub fn run(settings: Settings, say: fn(&str)) -> Result<()> {
    let mut runner = Runner::new(settings.program, settings.options)?;
    let start = |address| Metrics::start(address, &settings.root, say);
    let mut metrics = settings.metrics.map(start).transpose()?;
    metrics.iter().for_each(|metrics| say(&format!("serving metrics at {}", metrics.url)));
    let report = |result: Result<()>| result.unwrap_or_else(|it| say(&format!("error: {it:#}")));

    while !runner.is_stopping() {
        if let Some(metrics) = &mut metrics {
            if metrics.due <= Instant::now() {
                report(metrics.refresh(&mut runner));
            }
            metrics.publish(Page::default());
        }
        if !runner.is_stopping() {
            runner.pause(metrics.as_ref().map(|it| it.due))?;
        }
    }
    Ok(())
}
