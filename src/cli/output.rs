//! How results and errors reach the user. Whatever is printed is made harmless first.

use std::io::{self, Write};

use anyhow::{Context, Error, Result};
use serde::Serialize;
use serde_json::json;

use crate::change::{FailedTrial, Unfinished};
use crate::store::disk;
use crate::text::{visible, visible_json};

#[derive(Clone, Copy, PartialEq)]
pub enum Exit {
    Done = 0,
    Failed = 1,
    Usage = 2,
    ChangeDue = 3,
}

/// A command's result. Its JSON is the value itself.
pub trait Report: Serialize {
    fn lines(&self) -> Vec<String>;

    /// For standard error, beside the text.
    fn warnings(&self) -> &[String] {
        &[]
    }
}

pub fn show(report: &impl Report, json: bool) -> Result<()> {
    if json {
        return print_json(report);
    }
    print(&report.lines())?;
    report.warnings().iter().for_each(|warning| say(&format!("warning: {}", visible(warning))));
    Ok(())
}

fn print_json(value: &impl Serialize) -> Result<()> {
    write((visible_json(&serde_json::to_string_pretty(value)?) + "\n").as_bytes())
}

pub fn print(lines: &[String]) -> Result<()> {
    write(lines.iter().map(|line| visible(line) + "\n").collect::<String>().as_bytes())
}

pub fn write(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout();
    stdout.write_all(bytes).and_then(|()| stdout.flush()).context("cannot write to standard output")
}

/// Tells the user something on standard error. An indented line goes on from the one before.
pub fn say(message: &str) {
    say_plain(&format!(
        "cni-shim: {}\n",
        message.split("\n  ").map(visible).collect::<Vec<_>>().join("\n  ")
    ));
}

pub fn say_plain(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

pub fn fail(error: &Error, json: bool) -> Exit {
    let message = explain(error);
    say(&format!("error: {message}"));
    if json {
        let mut report = json!({ "error": message, "changed": error.is::<Unfinished>() });
        if let Some(failed) = error.downcast_ref::<FailedTrial>() {
            report["trial"] = json!(failed.trial);
        }
        let _ = print_json(&report);
    }
    Exit::Failed
}

/// The error with its causes and its remedy.
pub fn explain(error: &Error) -> String {
    let to_finish = error.is::<Unfinished>().then_some("; `cni-shim sync` finishes it");
    format!("{error:#}{}", disk::remedy(error).or(to_finish).unwrap_or_default())
}
