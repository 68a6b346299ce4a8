//! Prometheus's text format.

use std::fmt::Display;

/// Each metric's name gets the prefix `cni_shim_`.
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

    pub fn histogram(&mut self, name: &str, help: &str) {
        self.begin("histogram", name, help);
    }

    fn begin(&mut self, kind: &str, name: &str, help: &str) {
        self.metric = format!("cni_shim_{name}");
        self.text += &format!("# HELP {0} {help}\n# TYPE {0} {kind}\n", self.metric);
    }

    pub fn sample(&mut self, labels: &[(&str, &str)], value: impl Display) {
        self.part("", labels, value);
    }

    /// A sample of a histogram, whose name ends in `suffix`.
    pub fn part(&mut self, suffix: &str, labels: &[(&str, &str)], value: impl Display) {
        let escaped =
            |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let pairs = Vec::from_iter(
            labels.iter().map(|(name, text)| format!("{name}=\"{}\"", escaped(text))),
        );
        let labels =
            if pairs.is_empty() { String::new() } else { format!("{{{}}}", pairs.join(",")) };
        self.text += &format!("{}{suffix}{labels} {value}\n", self.metric);
    }
}
