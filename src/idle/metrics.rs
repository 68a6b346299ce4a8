//! `idle --metrics`: runs doctor from time to time, and serves its last result.

use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::Refusals;
use super::http::{self, Response};
use super::runner::{Finished, Runner};
use crate::doctor::prometheus::Page;
use crate::names::Time;

/// The pause after a run of doctor is this many times its processor time, within the two bounds.
/// So doctor takes 0.25% of a core on a slow node as on a fast one.
const PAUSE_FACTOR: u32 = 400;
const PAUSE_MIN: Duration = Duration::from_secs(10);
const PAUSE_MAX: Duration = Duration::from_secs(5 * 60);
/// An older result is not served: an alert must not rest on it.
const AGE_MAX: Duration = Duration::from_secs(10 * 60);

pub struct Metrics {
    pub url: String,
    /// When doctor is to run next.
    pub due: Instant,
    refusals: Option<Refusals>,
    /// doctor's gauges, and when it gave them.
    gauges: Option<(String, Instant)>,
    served: Arc<Mutex<Option<(Response, Instant)>>>,
}

impl Metrics {
    /// Starts the server. It has nothing to serve until [`Self::refresh`] and [`Self::publish`].
    pub fn start(address: SocketAddr, root: &Path, say: fn(&str)) -> Result<Self> {
        let listener = TcpListener::bind(address).with_context(|| {
            format!("cannot listen on {address} (give --metrics a free port of this node)")
        })?;
        let url = format!("http://{}{}", listener.local_addr()?, http::PATH);
        let refusals = Refusals::create(root).inspect_err(|error| {
            let path = Refusals::path(root);
            say(&format!("warning: refusals are not counted in {}: {error}", path.display()));
        });

        let served = Arc::new(Mutex::new(None::<(Response, Instant)>));
        let shared = Arc::clone(&served);
        let latest = move || match &*shared.lock().unwrap_or_else(PoisonError::into_inner) {
            Some((page, since)) if since.elapsed() < AGE_MAX => page.clone(),
            _ => Response::unavailable("doctor has given no recent result; see this process's log"),
        };
        http::start(listener, latest).context("cannot start the metrics server")?;
        Ok(Self { url, due: Instant::now(), refusals: refusals.ok(), gauges: None, served })
    }

    /// Runs doctor.
    pub fn refresh(&mut self, runner: &mut Runner) -> Result<()> {
        self.gauges = None;
        let result = runner.run(&["doctor", "--prometheus"]);
        let cpu = result.as_ref().map_or(Duration::ZERO, |finished| finished.cpu);
        self.due = Instant::now() + (cpu * PAUSE_FACTOR).clamp(PAUSE_MIN, PAUSE_MAX);
        let Finished { stdout, .. } = result?;
        ensure!(!stdout.is_empty(), "doctor failed, so there are no metrics");

        let mut page = Page::default();
        page.gauge("checked_timestamp_seconds", "When doctor last ran.");
        page.sample(&[], Time::now().0);
        self.gauges = Some((stdout + &page.into_text(), Instant::now()));
        Ok(())
    }

    /// From now on, serves doctor's last result and the `counters`.
    pub fn publish(&self, mut counters: Page) {
        if let Some(Ok(count)) = self.refusals.as_ref().map(Refusals::count) {
            counters.counter("changes_refused_total", "Changes that were refused or failed.");
            counters.sample(&[], count);
        }
        let counters = counters.into_text();
        let page = |(gauges, since): &(String, Instant)| {
            (Response::page(&format!("{gauges}{counters}")), *since)
        };
        *self.served.lock().unwrap_or_else(PoisonError::into_inner) =
            self.gauges.as_ref().map(page);
    }
}
