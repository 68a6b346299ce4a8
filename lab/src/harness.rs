//! Runs tests, each in this process, on a node or in a guest, and skips those that cannot run.

use std::any::type_name;
use std::fmt::Display;
use std::io::{Read, Seek};
use std::process::{ExitCode, Stdio};
use std::{env, iter};

use libtest_mimic::{Arguments, Completion, Failed, Trial};

use crate::{Component, Guest, node};

/// Names the one test that a re-executed suite runs.
const SELECTED: &str = "LAB_TEST";
/// Set, it fails a test that cannot run, unless [`EXPECTED_SKIPS`] lists something that it lacks.
const CI: &str = "LAB_CI";
const EXPECTED_SKIPS: &str = include_str!("../../.ci/expected-skips");

pub struct Test {
    name: String,
    body: Box<dyn FnOnce() + Send>,
    needs: Vec<Component>,
    root: bool,
    node: bool,
    guest: Option<Guest>,
}

impl Test {
    /// A test named after its function: `module::function`.
    pub fn new<F: FnOnce() + Send + 'static>(body: F) -> Self {
        Self::named(function_name::<F>(), body)
    }

    /// One case of a test that takes a parameter: `module::function::value`.
    pub fn case<F, T>(body: F, value: T) -> Self
    where
        F: FnOnce(T) + Send + 'static,
        T: Display + Send + 'static,
    {
        Self::named(format!("{}::{value}", function_name::<F>()), move || body(value))
    }

    pub fn named(name: impl Into<String>, body: impl FnOnce() + Send + 'static) -> Self {
        let (name, body) = (name.into(), Box::new(body));
        Self { name, body, needs: Vec::new(), root: false, node: false, guest: None }
    }

    pub fn needs(mut self, components: impl IntoIterator<Item = Component>) -> Self {
        self.needs.extend(components);
        self
    }

    /// Runs the test as root, in a process of its own. Its output is shown only if it fails.
    pub fn needs_root(self) -> Self {
        Self { root: true, ..self }
    }

    /// Runs the test as root on a [`node`] of its own.
    pub fn in_node(self) -> Self {
        Self { node: true, ..self.needs_root() }
    }

    /// Runs the test as root in a virtual machine of its own, and there on a node if it asks for one.
    /// `make kernel-test` finds such tests by the end that this gives their names.
    pub fn in_guest(self, guest: Guest) -> Self {
        let name = format!("{}::in_a_guest", self.name);
        Self { name, guest: Some(guest), ..self }.needs([Component::Kernel])
    }

    /// Why the test is skipped, if it is. An error is a skip that CI does not expect.
    fn skip(&self) -> Result<Option<String>, String> {
        let Some(reason) = node::obstacle(self.root, &self.needs) else { return Ok(None) };
        let is_expected = |need: &Component| {
            need.missing().is_some() && EXPECTED_SKIPS.lines().any(|line| line == need.to_string())
        };
        if env::var_os(CI).is_none() || self.needs.iter().any(is_expected) {
            return Ok(Some(reason));
        }
        Err(format!(
            "CI does not expect this test to be skipped, but it {reason}. Have scripts/setup-lab.sh \
             provide that or, if CI cannot have it, add its name to .ci/expected-skips"
        ))
    }

    fn run(self, show_output: bool) -> Result<Completion, Failed> {
        if let Some(reason) = self.skip()? {
            return Ok(Completion::ignored_with(reason));
        }
        if !self.root && self.guest.is_none() {
            (self.body)();
            return Ok(Completion::Completed);
        }
        let mut log = tempfile::tempfile()?;
        let mut command = match &self.guest {
            Some(guest) => guest.command(&self.needs),
            None => node::as_root(&self.needs),
        };
        command.arg(format!("{SELECTED}={}", self.name));
        if self.node {
            let limit = if env::var_os("LAB_SOAK").is_some() { "2h" } else { "10m" };
            node::wrap(&mut command, &self.needs, limit);
        }
        command.arg(env::current_exe()?).stdin(Stdio::null());
        if !show_output {
            command.stdout(log.try_clone()?).stderr(log.try_clone()?);
        }
        let status = command.status()?;
        if status.success() {
            return Ok(Completion::Completed);
        }
        let mut output = Vec::new();
        log.rewind()?;
        log.read_to_end(&mut output)?;
        Err(format!("{}\n{status}", String::from_utf8_lossy(&output)).into())
    }
}

/// The `main` of a suite. It takes libtest's arguments. `--list --ignored` names the tests that
/// would be skipped.
pub fn run(topics: impl IntoIterator<Item = Vec<Test>>) -> ExitCode {
    let tests: Vec<Test> = topics.into_iter().flatten().collect();
    for (test, index) in iter::zip(&tests, 0..) {
        assert!(tests[..index].iter().all(|t| t.name != test.name), "{} repeats", test.name);
    }
    if let Ok(name) = env::var(SELECTED) {
        let test = tests.into_iter().find(|test| test.name == name);
        (test.expect("the selected test exists").body)();
        return ExitCode::SUCCESS;
    }
    let arguments = Arguments::from_args();
    let show_output = arguments.nocapture;
    let trial = |test: Test| {
        // In a run, the flag would hide the reason.
        let is_ignored = arguments.list && matches!(test.skip(), Ok(Some(_)));
        Trial::ignorable_test(test.name.clone(), move || test.run(show_output))
            .with_ignored_flag(is_ignored)
    };
    libtest_mimic::run(&arguments, tests.into_iter().map(trial).collect()).exit_code()
}

fn function_name<F>() -> &'static str {
    let path = type_name::<F>();
    path.split_once("::").map_or(path, |(_suite, name)| name)
}
