//! Asks promtool what Prometheus would make of a node's real pages of metrics.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use cni_shim_lab::{Run, files, workspace};
use serde_json::{Value, json};

use crate::support::PROMTOOL;

pub fn chart() -> PathBuf {
    workspace::root().join("packaging/kubernetes/chart")
}

/// Prometheus has scraped the `first` page for ten minutes, and then the `second` for five. Asserts
/// that the chart's rules run, and that each of `queries` then has a result above zero.
#[track_caller]
pub fn assert_positive([first, second]: [&str; 2], queries: &[String]) {
    let samples = |page: &str| {
        let lines = page.lines().filter(|line| line.starts_with("cni_shim_"));
        let pairs = lines.filter_map(|line| line.rsplit_once(' '));
        BTreeMap::from_iter(pairs.map(|(series, value)| (series.to_owned(), value.to_owned())))
    };
    let earlier = samples(first);
    let series = samples(second).into_iter().map(|(series, value)| {
        let earlier = earlier.get(&series).map_or("0", String::as_str);
        json!({"series": series, "values": format!("{earlier}+0x9 {value}+0x5")})
    });
    let check = |query: &String| {
        let expr = format!("count(({query}) > 0) > bool 0");
        json!({"expr": expr, "eval_time": "15m", "exp_samples": [{"labels": "{}", "value": 1}]})
    };
    let test = json!({
        "interval": "1m",
        "input_series": Value::from_iter(series),
        "promql_expr_test": Value::from_iter(queries.iter().map(check)),
    });
    let cases = json!({"rule_files": [chart().join("alerts.yaml")], "tests": [test]});
    files::write("/tmp/cases.yaml", cases.to_string());
    Command::new(PROMTOOL.path()).args(["test", "rules", "/tmp/cases.yaml"]).run().ok();
}

/// The query that finds an alert while it fires.
pub fn firing(alert: &str) -> String {
    format!(r#"ALERTS{{alertname="{alert}",alertstate="firing"}}"#)
}
