//! Writes `docs/commands.md` from the definitions of the flags, and checks that it is current.

use std::{env, fs};

use clap::{Arg, Command, CommandFactory};

use crate::Cli;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/commands.md");
const REGENERATE: &str = "UPDATE_DOCS=1 cargo test -p trainio-cli --lib";

const INTRODUCTION: &str = "\
Every command takes `--json`, which prints one JSON report on standard output, and `--help`. Progress
and errors go to standard error. The exit code is 0 on success, 1 for a failed job or check, 2 for wrong
usage and 130 after Ctrl-C.";

fn page() -> String {
    let mut cli = Cli::command().disable_help_subcommand(true);
    cli.build();
    let mut text = format!(
        "# Commands\n\n<!-- Generated from crates/cli by `{REGENERATE}`. -->\n\n{INTRODUCTION}\n\n\
         | Command | Job |\n|---|---|\n"
    );
    for command in cli.get_subcommands() {
        let about = command.get_about().expect("every command has a description");
        text += &format!("| [`{0}`](#trainio-{0}) | {1} |\n", command.get_name(), cell(about));
    }
    cli.get_subcommands().for_each(|command| describe(command, 2, &mut text));
    text
}

fn describe(command: &Command, level: usize, text: &mut String) {
    let name = command.get_bin_name().expect("`build` names every command");
    let about = command.get_long_about().or(command.get_about()).expect("it has a description");
    let sentence = |paragraph: &str| format!("{}.\n\n", prose(paragraph.trim_end_matches('.')));
    let about: String = about.to_string().split("\n\n").map(sentence).collect();
    let usage = command.clone().render_usage().to_string().replace("Usage: ", "");
    *text += &format!("\n{} {name}\n\n{about}```text\n{usage}\n```\n", "#".repeat(level));

    let is_listed =
        |arg: &&Arg| !arg.is_hide_set() && !["help", "json"].contains(&arg.get_id().as_str());
    let mut args: Vec<_> = command.get_arguments().filter(is_listed).collect();
    let headings: Vec<_> = args.iter().map(|arg| arg.get_help_heading()).collect();
    args.sort_by_key(|arg| {
        let heading = arg.get_help_heading();
        (heading.and(headings.iter().position(|&it| it == heading)), !arg.is_positional())
    });
    for group in args.chunk_by(|a, b| a.get_help_heading() == b.get_help_heading()) {
        let heading = group[0].get_help_heading().unwrap_or("Argument");
        *text += &format!("\n| {heading} | Meaning |\n|---|---|\n");
        text.extend(group.iter().map(|arg| row(name, arg)));
    }
    if let Some(more) = command.get_after_long_help().or(command.get_after_help()) {
        *text += &format!("\n{}\n", prose(&more.to_string()));
    }
    command.get_subcommands().for_each(|command| describe(command, level + 1, text));
}

fn row(command: &str, arg: &Arg) -> String {
    let short = arg.get_short().filter(|_| arg.get_long().is_some());
    let short = short.map(|letter| format!("-{letter}, ")).unwrap_or_default();
    let help = arg.get_long_help().or(arg.get_help());
    let help = help.unwrap_or_else(|| panic!("`{arg}` of `{command}` has no help")).to_string();
    let (help, default) = help.split_once(" [default: ").unwrap_or((&help, ""));
    let mut sentences = vec![help.to_owned()];
    if arg.get_action().takes_values() {
        let choices = arg.get_possible_values();
        let choices = choices.iter().filter(|it| !it.is_hide_set()).map(|it| it.get_name().into());
        let defaults = arg.get_default_values().iter().filter(|_| !arg.is_hide_default_value_set());
        let defaults = defaults.map(|it| it.to_string_lossy().into());
        let lists: [(_, Vec<String>); 2] =
            [("Choices", choices.collect()), ("Default", defaults.collect())];
        for (label, values) in lists.iter().filter(|(_, values)| !values.is_empty()) {
            sentences.push(format!("{label}: `{}`", values.join("`, `")));
        }
    }
    sentences.extend(default.strip_suffix(']').map(|default| format!("Default: {default}")));
    format!(
        "| `{short}{}` | {} |\n",
        arg.to_string().replace('|', "\\|"),
        cell(sentences.join(". "))
    )
}

fn cell(text: impl ToString) -> String {
    prose(&text.to_string()).replace("\n\n", ". ").replace('|', "\\|")
}

/// Keeps what is outside backticks from being read as a tag or as emphasis.
fn prose(text: &str) -> String {
    let escape = |(number, part): (usize, &str)| match number % 2 {
        0 => part.replace('<', "\\<").replace('*', "\\*"),
        _ => part.to_owned(),
    };
    text.split('`').enumerate().map(escape).collect::<Vec<_>>().join("`")
}

#[test]
fn the_command_reference_is_current() {
    let wanted = page();
    if env::var_os("UPDATE_DOCS").is_some() {
        fs::write(PAGE, &wanted).unwrap();
    }
    let found = fs::read_to_string(PAGE).unwrap_or_default();
    let line = 1 + found.lines().zip(wanted.lines()).take_while(|(a, b)| a == b).count();
    assert!(found == wanted, "docs/commands.md is stale from line {line} on; run `{REGENERATE}`");
}
