//! `cni-shim doctor`.

use std::path::PathBuf;

use anyhow::Result;

use super::{Context, Exit, Report, output};
use crate::doctor::{self, Diagnosis};
use crate::status::Status;
use crate::{metrics, text};

#[derive(clap::Args)]
pub struct Args {
    /// NetworkAttachmentDefinitions (YAML or JSON) or network configurations to check too; - is stdin
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,

    /// Print the node's metrics, in Prometheus's text format
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,

    /// Print one line, which begins with the worst finding
    #[arg(long, conflicts_with_all = ["json", "prometheus"])]
    pub brief: bool,
}

pub fn run(context: &Context, args: Args) -> Result<Exit> {
    let (store, conf_dir) = (context.store()?, context.conf_dir.as_ref());
    let diagnosis = doctor::diagnose(&store, conf_dir, &args.files);
    if args.prometheus {
        let status = Status::read(&store, conf_dir, diagnosis.pods()).ok();
        output::write(metrics::render(&store, &diagnosis, status.as_ref()).as_bytes())?;
    } else if args.brief {
        output::print(&[brief(&diagnosis)])?;
    } else {
        context.show(&diagnosis)?;
    }
    Ok(if diagnosis.errors > 0 { Exit::Failed } else { Exit::Done })
}

fn brief(diagnosis: &Diagnosis) -> String {
    match (&diagnosis.findings[..], diagnosis.unchecked.first()) {
        ([], None) => "No findings".into(),
        ([], Some(gap)) => format!("No findings, but not checked: {gap}"),
        ([worst, others @ ..], _) => {
            let cause = worst.headline.as_ref().unwrap_or(&worst.cause);
            let more = (!others.is_empty()).then(|| format!(" (and {} more)", others.len()));
            format!("{}: {cause}{}", worst.id.as_str(), more.unwrap_or_default())
        }
    }
}

impl Report for Diagnosis {
    fn lines(&self) -> Vec<String> {
        let mut lines = vec![
            format!("Stable directory: {}", self.dir),
            format!("Runtime:          {}", self.runtime.as_deref().unwrap_or("unknown")),
            match &self.conf_dir {
                Some(_) => format!("Pods use:         {}", text::list(&self.configs)),
                None => {
                    "Configurations:   unknown, so none are checked; --conf-dir names them".into()
                }
            },
        ];
        lines.extend(self.assumption.iter().map(|it| format!("Not certain:      {it}")));
        if !self.given.is_empty() {
            lines.push(format!("Also checked:     {}", text::count(self.given.len(), "network")));
        }
        lines.extend(self.unchecked.iter().map(|gap| format!("Not checked:      {gap}")));
        for finding in &self.findings {
            lines.extend([
                String::new(),
                format!("{}[{}] {}", finding.severity.as_str(), finding.id.as_str(), finding.place),
                format!("  cause:  {}", finding.cause),
                format!("  remedy: {}", finding.remedy),
            ]);
        }
        lines.push(String::new());
        lines.push(if self.findings.is_empty() && !self.unchecked.is_empty() {
            "Nothing was found in what could be checked".into()
        } else if self.findings.is_empty() {
            "No findings".into()
        } else {
            format!(
                "{}, {}",
                text::count(self.errors, "error"),
                text::count(self.warnings, "warning")
            )
        });
        lines
    }
}
