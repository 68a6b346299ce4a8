//! What is generated from the grammar: `docs/commands.md`, the manual pages and completions.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::builder::StyledStr;
use clap::{Arg, Command, CommandFactory};
use clap_complete::Shell;

use super::args::Cli;
use super::{Exit, output};

/// The options of a change, which the reference explains once.
const SHARED: [&str; 4] = ["dry-run", "exit-code", "force", "no-trial"];

pub fn run(man: Option<PathBuf>) -> Result<Exit> {
    let Some(dir) = man else {
        return output::write(markdown().as_bytes()).map(|()| Exit::Done);
    };
    let source = super::version::line();
    for command in with_descendants(&grammar()) {
        let page = clap_mangen::Man::new(command.clone()).source(&source);
        page.generate_to(&dir).with_context(|| format!("cannot write in {}", dir.display()))?;
    }
    Ok(Exit::Done)
}

pub fn completions(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "cni-shim", &mut script);
    // For bash, clap_complete spells the hyphen of this name in two ways, and so no command matches.
    String::from_utf8_lossy(&script).replace("cni__subcmd__shim", "cni__shim")
}

fn grammar() -> Command {
    let mut grammar = Cli::command().disable_help_subcommand(true);
    grammar.build();
    grammar
}

fn with_descendants(command: &Command) -> Vec<&Command> {
    let visible = command.get_subcommands().filter(|inner| !inner.is_hide_set());
    [command].into_iter().chain(visible.flat_map(with_descendants)).collect()
}

fn markdown() -> String {
    let grammar = grammar();
    let mut blocks = vec![
        "# Commands".to_owned(),
        "<!-- `make docs` generates this page from the grammar in src/cli. -->".into(),
        description(&grammar),
    ];
    let (everywhere, alone) = grammar.get_arguments().partition(|arg| arg.is_global_set());
    blocks.push("These options go with every command, before or after it.".into());
    blocks.extend(arguments(everywhere));
    blocks.push("These stand in place of a command.".into());
    blocks.extend(arguments(alone));

    let shared = Vec::from_iter(SHARED.iter().filter_map(|name| {
        let install = grammar.find_subcommand("install")?;
        install.get_arguments().find(|arg| arg.get_long() == Some(name))
    }));
    blocks.push("These go with each command that shows them in its usage line.".into());
    blocks.extend(arguments(shared.clone()));

    for command in with_descendants(&grammar).into_iter().skip(1) {
        let (common, own): (Vec<_>, Vec<_>) = command
            .get_arguments()
            .filter(|arg| !arg.is_global_set())
            .partition(|arg| shared.contains(arg));
        let common: String = common.iter().map(|arg| format!(" [{arg}]")).collect();
        let usage = command.clone().render_usage().to_string();
        blocks.push(format!("## {}", title(command)));
        blocks.push(format!("`{}{common}`", usage.trim_start_matches("Usage: ")));
        blocks.push(description(command));
        blocks.extend(arguments(own));
    }
    blocks.join("\n\n") + "\n"
}

/// The words after `cni-shim`.
fn title(command: &Command) -> &str {
    command.get_bin_name().unwrap_or_default().trim_start_matches("cni-shim ")
}

fn description(command: &Command) -> String {
    prose(command.get_long_about().or(command.get_about()))
}

fn arguments(mut args: Vec<&Arg>) -> Option<String> {
    args.retain(|arg| !arg.is_hide_set() && arg.get_id() != "help");
    args.sort_by_key(|arg| !arg.is_positional());
    let item = |arg: &Arg| {
        let mut help = prose(arg.get_long_help().or(arg.get_help()));
        if arg.get_action().takes_values() {
            let choices = arg.get_possible_values();
            let choices: Vec<_> = choices.iter().map(|choice| choice.get_name()).collect();
            if !choices.is_empty() {
                help += &format!(" One of: {}.", choices.join(", "));
            }
            if let Some(default) = arg.get_default_values().first() {
                help += &format!(" Default: {}.", default.display());
            }
        }
        format!("- `{arg}`: {}", help.trim().replace("\n\n", " "))
    };
    (!args.is_empty()).then(|| Vec::from_iter(args.into_iter().map(item)).join("\n"))
}

/// Help text as Markdown. clap drops the full stop of a summary, which a page needs.
fn prose(help: Option<&StyledStr>) -> String {
    let help = help.map(StyledStr::to_string).unwrap_or_default();
    let sentences =
        help.split_terminator("\n\n").map(|it| format!("{}.", it.trim_end_matches('.')));
    sentences.collect::<Vec<_>>().join("\n\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_reference_is_current() {
        let is_current = markdown() == include_str!("../../docs/commands.md");
        assert!(is_current, "docs/commands.md is out of date; run `make docs`");
    }

    #[test]
    fn bash_completes_the_options_of_a_command() {
        let script = completions(Shell::Bash)
            + r#"COMP_WORDS=(cni-shim install --no-a) COMP_CWORD=2
                 $(complete -p cni-shim | grep -o '_cni[^ ]*') cni-shim --no-a install
                 echo "${COMPREPLY[@]}""#;
        let output = std::process::Command::new("bash").args(["-c", &script]).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout), "--no-activate\n");
    }

    #[test]
    fn each_command_that_help_shows_has_a_manual_page() {
        let dir = tempfile::tempdir().unwrap();
        run(Some(dir.path().into())).unwrap();
        let page = |name: &str| std::fs::read_to_string(dir.path().join(format!("{name}.1")));

        for command in Cli::command().get_subcommands() {
            let name = format!("cni-shim-{}", command.get_name());
            assert_eq!(page(&name).is_ok(), !command.is_hide_set(), "{name}");
        }
        assert!(page("cni-shim").unwrap().contains("Exit status"));
        assert!(page("cni-shim-trace-show").unwrap().contains(r"\-\-json"));
    }
}
