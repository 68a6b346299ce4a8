//! Watches one call from its parent process.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::process;
use std::time::{Instant, SystemTime};

use cni_shim_entry::call::Call;
use nix::sys::prctl;
use nix::sys::signal::{Signal, raise};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, dup2_stdout, fork, getpid, getppid};
use serde_json::Value;

use super::failures::Cause;
use super::ledger::{Ledger, micros};
use super::{Span, file};
use crate::names::{Digest, PluginName, Time};
use crate::netconf::Fields;
use crate::secrets::{self, Secrets};
use crate::store::{Build, State, Store};
use crate::{catalog, os, text};

/// How much of a plugin's output is searched for its error.
const OUTPUT_MAX: usize = 64 << 10;
const ERROR_MAX: usize = 1024;
const PUBLIC_ERROR_MAX: usize = 400;
const FIELD_MAX: usize = 320;

/// The traced process's line to its tracer. It closes on exec.
pub struct Tracer(PipeWriter);

impl Tracer {
    /// Forks. The child returns, to serve the call as it otherwise would. The parent passes its
    /// output on, records the call and exits as the child did. If that fails, the call runs untraced.
    /// `config` is what the plugin gets on standard input. Only the child keeps `held`, so that its
    /// locks end with the `execve`.
    pub fn start<T>(
        store: &Store,
        plugin: &PluginName,
        call: &Call,
        config: &[u8],
        held: T,
    ) -> (Option<Self>, T) {
        let (Ok((output, child_output)), Ok((notes, child_notes))) = (io::pipe(), io::pipe())
        else {
            return (None, held);
        };
        let (mut span, started, tracer) = (Span::begin(plugin, call), Instant::now(), getpid());
        // While SIGCHLD is ignored, no exit status is kept.
        let was_ignored = os::default_signal(Signal::SIGCHLD);
        // SAFETY: the slow path has one thread, so the child may do all that the parent could.
        let forked = unsafe { fork() };

        if let Ok(ForkResult::Parent { child }) = forked {
            drop((child_output, child_notes, held));
            span.pid = child.as_raw().cast_unsigned();
            // All this happens while the plugin runs, and so costs the call nothing.
            span.sha256 = last_noted(notes);
            let state = store.state().unwrap_or_default();
            span.learn_bundle(store, &state);
            let is_logged = state.tracing_until(Time::now()).is_some_and(|end| end != Time::NEVER);
            let _ = file::append(store, &span);
            let (status, output) = relay(output, child);
            span.end(started, status);
            if span.has_failed() {
                let words = words_of(status, &output);
                // Only the delegate knew the values that its error may quote.
                let is_cause =
                    !file::recent(store, &span.container).iter().any(|it| span.passes_on(it));
                span.public_error = is_cause.then(|| for_all_readers(&words, plugin, call, config));
                span.error = Some(text::ends(&words, ERROR_MAX));
            }
            record(store, &span, is_logged);
            exit_as(status);
        }
        if was_ignored {
            os::ignore_signal(Signal::SIGCHLD);
        }
        if forked.is_err() {
            return (None, held);
        }
        // A runtime's timeout kills only its direct child, which is the tracer.
        if prctl::set_pdeathsig(Signal::SIGKILL).is_err() || getppid() != tracer {
            process::exit(1);
        }
        let _ = dup2_stdout(&child_output);
        (Some(Self(child_notes)), held)
    }

    /// Says which build is about to be executed.
    pub fn note_build(&self, digest: &[u8]) {
        let _ = (&self.0).write_all(digest);
    }
}

impl Span {
    fn begin(plugin: &PluginName, call: &Call) -> Self {
        let text = |bytes| text::excerpt(&String::from_utf8_lossy(bytes), FIELD_MAX);
        let pod = format!("{}/{}", text(call.pod_namespace()), text(call.pod_name()));
        Self {
            start_us: micros(SystemTime::now()),
            duration_us: None,
            verb: text(call.command),
            plugin: plugin.clone(),
            bundle: None,
            sha256: None,
            pod: (!call.pod_name().is_empty()).then_some(pod),
            container: text(call.container),
            interface: text(call.interface),
            exit_status: None,
            error: None,
            public_error: None,
            pid: 0,
            caller_pid: std::os::unix::process::parent_id(),
        }
    }

    fn learn_bundle(&mut self, store: &Store, state: &State) {
        let is_it = |build: &Build| Some(&build.digest) == self.sha256.as_ref();
        let active = store.active_table(state);
        let row = active.unwrap_or_default().remove(&self.plugin).filter(|row| is_it(&row.build));
        self.bundle = row.map(|row| row.bundle).or_else(|| {
            let mut bundles = store.bundles().ok()?.into_values();
            Some(bundles.find(|bundle| bundle.builds.get(&self.plugin).is_some_and(is_it))?.id)
        });
    }

    fn end(&mut self, started: Instant, status: WaitStatus) {
        self.duration_us = Some(started.elapsed().as_micros() as u64);
        self.exit_status = Some(match status {
            WaitStatus::Exited(_, code) => code,
            WaitStatus::Signaled(_, signal, _) => 128 + signal as i32,
            _ => 1,
        });
    }
}

/// Waits until the child has executed a build, or given up. The last that it noted is the one.
fn last_noted(notes: PipeReader) -> Option<Digest> {
    let noted = io::read_to_string(notes).ok()?;
    noted.get(noted.len().saturating_sub(64)..)?.parse().ok()
}

/// Why a call has failed.
fn words_of(status: WaitStatus, output: &[u8]) -> String {
    let answer: Value = serde_json::from_slice(output).unwrap_or_default();
    let said = Vec::from_iter(["msg", "details"].iter().filter_map(|key| answer.text(key)));
    match status {
        WaitStatus::Signaled(_, signal, _) => format!("killed by {signal}"),
        WaitStatus::Exited(..) if said.is_empty() => "it printed no CNI error".into(),
        WaitStatus::Exited(..) => said.join("; "),
        _ => "its exit status is unknown".into(),
    }
}

fn for_all_readers(words: &str, plugin: &PluginName, call: &Call, config: &[u8]) -> String {
    let mut words = Secrets::of_call(config, call.args).hide(words);
    // These may be the words of a delegate that no entry has traced.
    if catalog::adds_pods_networks(plugin.as_str()) {
        words = secrets::hide_possible_values(&words);
    }
    text::ends(&words, PUBLIC_ERROR_MAX)
}

/// Copies the child's output to the caller. Returns how the child ended, and the output's start.
fn relay(mut output: PipeReader, child: Pid) -> (WaitStatus, Vec<u8>) {
    let mut stdout = io::stdout().as_fd().try_clone_to_owned().map(File::from);
    let (mut start, mut buffer) = (Vec::new(), [0; 16 << 10]);
    while let Ok(length @ 1..) = output.read(&mut buffer) {
        start.extend(buffer[..length].iter().take(OUTPUT_MAX - start.len()));
        if !stdout.as_mut().is_ok_and(|stdout| stdout.write_all(&buffer[..length]).is_ok()) {
            break;
        }
    }
    drop(output);
    (waitpid(child, None).unwrap_or(WaitStatus::StillAlive), start)
}

/// Only a `trace on` that has an end sends every call to syslog.
fn record(store: &Store, span: &Span, is_logged: bool) {
    let _ = file::append(store, span);
    let Span { verb, plugin, pod, container, interface, .. } = span;
    // A failed ADD goes on record with its DEL, which also comes for one that hung.
    if let (Some(pod), Some(_), "DEL" | "CHECK") = (pod, &span.public_error, verb.as_str()) {
        let _ = Ledger::update(store, |ledger| ledger.add_failure(pod, container, Cause::of(span)));
    }
    if !is_logged {
        return;
    }
    let passed_on = span.has_failed().then_some("its delegate failed");
    log::info!(
        "trace: plugin={plugin} verb={verb:?} pod={:?} container={container:?} interface={interface:?} \
         bundle={} build={} duration={}us status={} error={:?}",
        pod.as_deref().unwrap_or_default(),
        span.bundle.as_ref().map_or("none", |id| id.as_str()),
        span.sha256.as_ref().map_or("none", Digest::short),
        span.duration_us.unwrap_or_default(),
        span.exit_status.unwrap_or_default(),
        span.public_error.as_deref().or(passed_on).unwrap_or_default(),
    );
}

fn exit_as(status: WaitStatus) -> ! {
    if let WaitStatus::Signaled(_, signal, _) = status {
        // The plugin has left its core, if it was to leave one.
        let _ = prctl::set_dumpable(false);
        os::default_signal(signal);
        let _ = raise(signal);
    }
    process::exit(if let WaitStatus::Exited(_, code) = status { code } else { 1 })
}
