//! `cni-shim trace`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Subcommand;
use cni_shim_entry::head;
use serde::Serialize;

use super::flags::Changing;
use super::{Context, Exit, Report, change};
use crate::change::{Request, Tracing};
use crate::names::Time;
use crate::text;
use crate::trace::report::{self, Node, Timing};
use crate::trace::{self, Failure, Group, Ledger};

const SPAN_MAX: Duration = Duration::from_secs(head::TRACE_MAX);

#[derive(Subcommand)]
pub enum Command {
    /// Record each call, in the store and to syslog, until the time is up
    On {
        /// For how long, such as 90s or 24h, or `always`; 15m unless given
        #[arg(long = "for", value_name = "TIME", value_parser = parse_tracing)]
        span: Option<Tracing>,
        #[command(flatten)]
        flags: Changing,
    },
    /// Stop recording; what is recorded stays
    Off(Changing),
    /// Draw one pod's calls as a tree, and give each plugin's times
    Show {
        /// A pod's name, namespace/name, or the start of a container ID; without it, the latest
        pod: Option<String>,
        /// List the failures on record instead, by plugin and error
        #[arg(long, conflicts_with = "pod")]
        failed: bool,
    },
}

#[derive(Serialize)]
struct Shown {
    dir: PathBuf,
    tracing_until: Option<Time>,
    pod: Option<String>,
    calls: Vec<Node>,
    /// That pod's, which outlast its calls.
    failures: Vec<Group>,
    timings: Vec<Timing>,
}

#[derive(Serialize)]
struct Failed {
    dir: PathBuf,
    failures: Vec<Group>,
}

pub fn run(context: &Context, command: Command) -> Result<Exit> {
    match command {
        Command::On { span, flags } => {
            change::run(context, flags.into(), &Request::Trace(span.unwrap_or(Tracing::On(None))))
        }
        Command::Off(flags) => change::run(context, flags.into(), &Request::Trace(Tracing::Off)),
        Command::Show { pod, failed: false } => show(context, pod),
        Command::Show { failed: true, .. } => {
            let store = context.store()?;
            let failures = trace::group(&Ledger::read(&store)?.failures.0);
            context.show(&Failed { dir: store.dir().into(), failures })
        }
    }
}

fn parse_tracing(text: &str) -> Result<Tracing> {
    Ok(if text == "always" { Tracing::Always } else { Tracing::On(Some(parse_span(text)?)) })
}

pub fn parse_span(text: &str) -> Result<Duration> {
    let span = humantime::parse_duration(text)?;
    ensure!((Duration::from_secs(1)..=SPAN_MAX).contains(&span), "give a time from 1s to 24h");
    Ok(span)
}

fn show(context: &Context, pod: Option<String>) -> Result<Exit> {
    let store = context.store()?;
    let spans = trace::read(&store)?;
    let mut failures = Ledger::read(&store)?.failures.0;
    let of_failures = failures.iter().map(|it| (it.container.clone(), Some(it.pod.clone())));
    let of_spans = spans.iter().map(|it| (it.container.clone(), it.pod.clone()));
    let known = Vec::from_iter(of_failures.chain(of_spans));
    let latest = match &pod {
        Some(pod) => {
            text::of_pod(&known, pod, |(container, pod)| (container, pod.as_deref()))?.pop()
        }
        None => known.iter().rfind(|(container, _)| !container.is_empty()),
    };
    if let Some(pod) = &pod {
        ensure!(
            latest.is_some(),
            "no traced call is of {pod:?}, and no failure; to see a pod that starts, run \
             `cni-shim trace on` before it does"
        );
    }
    // A pod that fails to start gets a new container at each try.
    let is_of_pod = |container: &String, pod: Option<&String>| {
        latest.is_some_and(|it| it.0 == *container || pod.is_some() && it.1.as_ref() == pod)
    };
    failures.retain(|Failure { container, pod, .. }| is_of_pod(container, Some(pod)));
    let calls = Vec::from_iter(spans.iter().filter(|it| is_of_pod(&it.container, it.pod.as_ref())));
    context.show(&Shown {
        dir: store.dir().into(),
        tracing_until: store.state()?.tracing_until(Time::now()),
        pod: latest.map(|(container, pod)| pod.as_ref().unwrap_or(container).clone()),
        calls: report::tree(&calls),
        failures: trace::group(&failures),
        timings: report::timings(&spans),
    })
}

impl Report for Shown {
    fn lines(&self) -> Vec<String> {
        let mut lines = vec![
            format!("Stable directory: {}", self.dir.display()),
            self.tracing_until
                .map_or("Tracing is off, except after a change or a failure".into(), |until| {
                    format!("Tracing is on {}", until.as_end())
                }),
        ];
        if self.pod.is_none() && self.timings.is_empty() {
            lines.push("No call is on record".into());
            return lines;
        }
        if let Some(pod) = &self.pod {
            let mut rows = Vec::new();
            for attempt in self.calls.chunk_by(|a, b| a.span.container == b.span.container) {
                rows.extend((!rows.is_empty()).then(Default::default));
                attempt.iter().for_each(|call| draw(call, "", "", &mut rows));
            }
            lines.extend([String::new(), format!("Pod {pod}")]);
            lines.extend(text::columns(
                ["STARTED", "CALL", "INTERFACE", "BUNDLE", "TIME", "RESULT"],
                rows,
            ));
            if !self.failures.is_empty() {
                lines.push(String::new());
                lines.extend(failure_lines(&self.failures));
            }
        }
        let timing = |it: &Timing| {
            let [calls, failures] = [it.calls, it.failures].map(|count| count.to_string());
            [
                it.plugin.to_string(),
                it.verb.clone(),
                calls,
                failures,
                millis(it.p50_us),
                millis(it.p99_us),
            ]
        };
        lines.extend([String::new(), "The traced calls of all pods".into()]);
        lines.extend(text::columns(
            ["PLUGIN", "VERB", "CALLS", "FAILED", "P50", "P99"],
            self.timings.iter().map(timing),
        ));
        lines
    }
}

impl Report for Failed {
    fn lines(&self) -> Vec<String> {
        let mut lines = vec![format!("Stable directory: {}", self.dir.display())];
        match &self.failures[..] {
            [] => lines.push("No failure is on record".into()),
            failures => lines.extend([String::new()].into_iter().chain(failure_lines(failures))),
        }
        lines
    }
}

fn failure_lines(failures: &[Group]) -> Vec<String> {
    let row = |Group { cause, pods, count, first, last }: &Group| {
        let (shown, more) = pods.split_at(pods.len().min(3));
        let more =
            if more.is_empty() { String::new() } else { format!(" and {} more", more.len()) };
        [
            format!("{} {}", cause.verb, cause.plugin.as_ref().map_or("-", |it| it.as_str())),
            cause.bundle.as_ref().map_or("-".into(), ToString::to_string),
            count.to_string(),
            first.to_string(),
            last.to_string(),
            text::list(shown) + &more,
            cause.error.clone(),
        ]
    };
    text::columns(
        ["FAILED", "BUNDLE", "COUNT", "FIRST", "LAST", "PODS", "ERROR"],
        failures.iter().map(row),
    )
}

/// Adds a row for a call, behind `branch`, and rows for its delegates, behind `trunk`.
fn draw(Node { span, calls }: &Node, branch: &str, trunk: &str, rows: &mut Vec<[String; 6]>) {
    rows.push([
        if branch.is_empty() { Time(span.start_us / 1_000_000).to_string() } else { String::new() },
        format!("{branch}{} {}", span.verb, span.plugin),
        span.interface.clone(),
        span.bundle.as_ref().map_or("-".into(), |bundle| bundle.to_string()),
        span.duration_us.map_or("-".into(), millis),
        match (span.exit_status, &span.error) {
            (None, _) => "unfinished: it still runs, or its caller killed it".into(),
            (Some(status), Some(error)) => format!("exit {status}: {error}"),
            (Some(_), None) => "ok".into(),
        },
    ]);
    for (index, call) in calls.iter().enumerate() {
        let (branch, more) =
            if index + 1 == calls.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
        draw(call, &format!("{trunk}{branch}"), &format!("{trunk}{more}"), rows);
    }
}

fn millis(microseconds: u64) -> String {
    format!("{:.1} ms", microseconds as f64 / 1000.0)
}
