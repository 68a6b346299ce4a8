//! `idle --metrics`: runs doctor from time to time, and serves its last result.

use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::Refusals;
use super::http::{self, Response};
use super::runner::{Finished, Runner};
use crate::metrics::Page;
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
    /// The page, and when doctor gave it.
    served: Arc<Mutex<Option<(Response, Instant)>>>,
}

impl Metrics {
    /// Starts the server. It has nothing to serve until [`Self::refresh`].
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
        Ok(Self { url, due: Instant::now(), refusals: refusals.ok(), served })
    }

    /// Runs doctor, and from then on serves its result.
    pub fn refresh(&mut self, runner: &mut Runner) -> Result<()> {
        let page = self.page(runner);
        let served = page.as_ref().ok().map(|page| (Response::page(page), Instant::now()));
        *self.served.lock().unwrap_or_else(PoisonError::into_inner) = served;
        page.map(drop)
    }

    fn page(&mut self, runner: &mut Runner) -> Result<String> {
        let result = runner.run(&["doctor", "--prometheus"]);
        let cpu = result.as_ref().map_or(Duration::ZERO, |finished| finished.cpu);
        self.due = Instant::now() + (cpu * PAUSE_FACTOR).clamp(PAUSE_MIN, PAUSE_MAX);
        let Finished { stdout, .. } = result?;
        ensure!(!stdout.is_empty(), "doctor failed, so there are no metrics");

        let mut page = Page::default();
        page.gauge("checked_timestamp_seconds", "When doctor last ran.");
        page.sample(&[], Time::now().0);
        if let Some(Ok(count)) = self.refusals.as_ref().map(Refusals::count) {
            page.counter("changes_refused_total", "Changes that were refused or failed.");
            page.sample(&[], count);
        }
        Ok(stdout + &page.into_text())
    }
}
