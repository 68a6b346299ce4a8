//! A diagnosis in Prometheus's text format, for `idle --metrics` and node_exporter.

use super::{Diagnosis, Id};
use crate::names::Digest;
use crate::status::{Entry, Status};

/// Stands for the bundle of a file that an installer wrote over an entry. No bundle has this name.
const FOREIGN: &str = "(foreign)";
const UNKNOWN: &str = "unknown";

/// Without `status`, which a damaged store cannot give, the findings are all that there is.
pub fn render(diagnosis: &Diagnosis, status: Option<&Status>) -> String {
    let mut page = Page::default();
    page.gauge("info", "The version of cni-shim, and its stable directory.");
    page.sample(&[("version", env!("CARGO_PKG_VERSION")), ("dir", &diagnosis.dir)], 1);

    page.gauge("findings", "Findings of doctor, by severity. An error stops pods.");
    page.sample(&[("severity", "error")], diagnosis.errors);
    page.sample(&[("severity", "warning")], diagnosis.warnings);
    page.gauge("findings_by_id", "Findings of doctor, by ID.");
    for &id in Id::ALL {
        page.sample(
            &[("id", id.as_str())],
            diagnosis.findings.iter().filter(|it| it.id == id).count(),
        );
    }

    let Some(status) = status else { return page.text };
    page.gauge("generation", "The active generation, or 0 before the first.");
    page.sample(&[], status.generation.map_or(0, |generation| generation.0));
    describe_plugins(&mut page, status);
    page.gauge("held", "Whether a command on the node has moved it off its declaration.");
    page.sample(&[], u8::from(status.declaration.as_ref().is_some_and(|it| !it.held.is_empty())));
    if status.attachments.live.is_some() {
        page.gauge("attachments", "Live attachments, by the generation that they hold.");
        let mut counts = status.attachments.by_generation.clone();
        if let Some(active) = status.generation {
            counts.entry(active).or_default();
        }
        for (generation, count) in counts {
            page.sample(&[("generation", &generation.to_string())], count);
        }
    }
    page.text
}

/// Describes the file that a runtime would run for each name, even if the table names another.
fn describe_plugins(page: &mut Page, status: &Status) {
    let served = Vec::from_iter(status.plugins.iter().filter(|it| it.entry != Entry::Missing));
    page.gauge("plugin_info", "The bundle that serves each name in the active table.");
    for plugin in &served {
        let (bundle, version) = match &plugin.overwritten_by {
            Some(file) if file.sha256.as_ref() != Some(&plugin.sha256) => {
                (FOREIGN, file.version.as_deref().unwrap_or(UNKNOWN))
            }
            _ => (plugin.bundle.name(), plugin.bundle.version()),
        };
        page.sample(
            &[("plugin", plugin.name.as_str()), ("bundle", bundle), ("version", version)],
            1,
        );
    }
    page.gauge(
        "build_info",
        "The version in the banner, and the SHA-256, of what serves each name.",
    );
    for plugin in &served {
        let (version, sha256) = match &plugin.overwritten_by {
            Some(file) => (&file.version, file.sha256.as_ref()),
            None => (&plugin.version, Some(&plugin.sha256)),
        };
        let labels = [
            ("plugin", plugin.name.as_str()),
            ("version", version.as_deref().unwrap_or(UNKNOWN)),
            ("sha256", sha256.map_or(UNKNOWN, Digest::as_str)),
        ];
        page.sample(&labels, 1);
    }
}

/// Metrics in Prometheus's text format. Each name gets the prefix `cni_shim_`.
#[derive(Default)]
pub struct Page {
    text: String,
    /// The metric that samples are added to.
    metric: String,
}

impl Page {
    pub fn into_text(self) -> String {
        self.text
    }

    pub fn gauge(&mut self, name: &str, help: &str) {
        self.begin("gauge", name, help);
    }

    pub fn counter(&mut self, name: &str, help: &str) {
        self.begin("counter", name, help);
    }

    fn begin(&mut self, kind: &str, name: &str, help: &str) {
        self.metric = format!("cni_shim_{name}");
        self.text += &format!("# HELP {0} {help}\n# TYPE {0} {kind}\n", self.metric);
    }

    pub fn sample(&mut self, labels: &[(&str, &str)], value: impl std::fmt::Display) {
        let escaped =
            |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let pairs = Vec::from_iter(
            labels.iter().map(|(name, text)| format!("{name}=\"{}\"", escaped(text))),
        );
        let labels =
            if pairs.is_empty() { String::new() } else { format!("{{{}}}", pairs.join(",")) };
        self.text += &format!("{}{labels} {value}\n", self.metric);
    }
}
