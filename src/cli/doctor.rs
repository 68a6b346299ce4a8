//! `cni-shim doctor`.

use std::path::PathBuf;

use anyhow::Result;

use super::{Context, Exit, Report, output};
use crate::doctor::{self, Diagnosis, prometheus};
use crate::status::Status;
use crate::text;

#[derive(clap::Args)]
pub struct Args {
    /// NetworkAttachmentDefinitions (YAML or JSON) or network configurations to check too; - is stdin
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,

    /// Print the active versions, findings and attachments in Prometheus's text format
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,
}

pub fn run(context: &Context, args: Args) -> Result<Exit> {
    let (store, conf_dir) = (context.store()?, context.conf_dir.as_ref());
    let diagnosis = doctor::diagnose(&store, conf_dir, &args.files);
    if args.prometheus {
        let status = Status::read(&store, conf_dir).ok();
        output::write(prometheus::render(&diagnosis, status.as_ref()).as_bytes())?;
    } else {
        context.show(&diagnosis)?;
    }
    Ok(if diagnosis.errors > 0 { Exit::Failed } else { Exit::Done })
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
