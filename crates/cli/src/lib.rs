//! The `trainio` command: flags in, one library call, a report out.
//!
//! Each command is a module with an `Args` type and a `run` function that returns an `Outcome`.
//! Reports go to standard output; progress and errors go to standard error.

mod average;
mod cache;
mod checkpoint;
mod completions;
mod examine;
mod explain;
mod html;
mod merge;
mod models;
mod pack;
mod plan;
mod progress;
mod ray;
#[cfg(test)]
mod reference;
mod tokenize;

use std::ffi::OsString;
use std::io::{self, Write};

use clap::{CommandFactory, Parser, Subcommand};
use trainio_core::display::{is_unprintable, printable, redacted};
use trainio_core::{Error, ErrorKind, Progress, Result};
use trainio_report::Outcome;

use crate::progress::TerminalProgress;
pub use crate::ray::Ray;

const FAILURE: u8 = 1;
const WRONG_USAGE: u8 = 2;
const INTERRUPTED: u8 = 130;

/// Prepare, convert and check the training data and checkpoints of language models.
#[derive(Parser)]
#[command(name = "trainio", bin_name = "trainio", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// Print one JSON report on standard output
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    Pack(Box<pack::Args>),
    Tokenize(Box<tokenize::Args>),
    Merge(merge::Args),
    Inspect(examine::InspectArgs),
    Show(Box<examine::ShowArgs>),
    Verify(examine::VerifyArgs),
    Plan(plan::Args),
    Explain(explain::Args),
    Convert(checkpoint::ConvertArgs),
    Average(average::Args),
    Diff(checkpoint::DiffArgs),
    Import(models::ImportArgs),
    Export(models::ExportArgs),
    Cache(cache::Args),
    Completions(completions::Args),
}

impl Command {
    fn run(self, as_json: bool, ray: &dyn Ray, progress: &dyn Progress) -> Result<Printout> {
        let outcome = match self {
            Self::Pack(args) => pack::run(*args, ray, progress),
            Self::Tokenize(args) => tokenize::run(*args, ray, progress),
            Self::Merge(args) => merge::run(args, progress),
            Self::Inspect(args) => examine::inspect(&args, as_json, progress),
            Self::Show(args) => trainio_report::show(&args.path, &args.options, progress),
            Self::Verify(args) => examine::verify(&args, progress),
            Self::Plan(args) => plan::run(&args, as_json, progress),
            Self::Explain(args) => return explain::run(args, as_json, progress),
            Self::Convert(args) => checkpoint::convert(args, progress),
            Self::Average(args) => average::run(args, progress),
            Self::Diff(args) => checkpoint::diff(args, progress),
            Self::Import(args) => models::import(args, progress),
            Self::Export(args) => models::export(args, progress),
            Self::Cache(args) => cache::run(args),
            Self::Completions(args) => completions::run(&args),
        };
        let Outcome { json, text, is_success } = outcome?;
        Ok(Printout { text: if as_json { json.to_string() } else { text }, is_success })
    }
}

/// What goes to standard output: JSON with `--json`, and text otherwise.
struct Printout {
    text: String,
    is_success: bool,
}

/// Keeps the panics that the library turns into errors off standard error. It sets the panic hook,
/// so only a program calls it.
pub fn hide_caught_panics() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !trainio_core::is_panic_caught() {
            report(panic);
        }
    }));
}

/// The long flags of all commands, each with whether it takes a value.
pub fn flags() -> Vec<(String, bool)> {
    let mut cli = Cli::command();
    cli.build();
    let args = cli.get_subcommands().flat_map(clap::Command::get_arguments);
    let args = args.filter(|arg| !arg.is_hide_set() && !arg.is_global_set());
    args.filter_map(|it| Some((it.get_long()?.to_owned(), it.get_action().takes_values())))
        .collect()
}

/// Runs a command line, program name first, and returns its exit code.
pub fn run(args: impl IntoIterator<Item = OsString>) -> u8 {
    run_with_ray(args, &ray::NoRay)
}

/// Like [`run`], for a caller that can support `--ray`.
pub fn run_with_ray(args: impl IntoIterator<Item = OsString>, ray: &dyn Ray) -> u8 {
    let cli = match Cli::try_parse_from(args) {
        Ok(cli) => cli,
        Err(error) if error.use_stderr() => {
            // The message quotes arguments, which a shell glob can fill with arbitrary file names.
            let _ = write!(io::stderr(), "{}", printable(&redacted(&error.to_string())));
            return WRONG_USAGE;
        }
        Err(help) => {
            let _ = help.print();
            return 0;
        }
    };
    // If this fails, Ctrl-C kills the process, which also publishes no partial result.
    let _ = ctrlc::set_handler(|| {
        if !ray::stop_gently() {
            trainio_store::discard_staged_files(|| {
                trainio_cache::discard_builds();
                std::process::exit(INTERRUPTED.into())
            });
        }
    });
    let outcome = cli.command.run(cli.json, ray, &TerminalProgress::new());
    match outcome.and_then(|outcome| report(&outcome, cli.json)) {
        Ok(code) => code,
        Err(error) => fail(&error, cli.json),
    }
}

fn report(outcome: &Printout, as_json: bool) -> Result<u8> {
    if as_json {
        print(&printable_json(&outcome.text))?;
    } else {
        print(printable(&outcome.text).trim_end_matches('\n'))?;
    }
    Ok(if outcome.is_success { 0 } else { FAILURE })
}

fn fail(error: &Error, as_json: bool) -> u8 {
    let _ = writeln!(io::stderr(), "error: {error}");
    if as_json {
        let _ = print(&printable_json(&serde_json::json!({ "error": error }).to_string()));
    }
    match error.kind() {
        ErrorKind::Usage => WRONG_USAGE,
        ErrorKind::Cancelled => INTERRUPTED,
        _ => FAILURE,
    }
}

/// Escapes the control codes and direction overrides that JSON allows unescaped in a string.
fn printable_json(json: &str) -> String {
    let mut text = String::new();
    for c in json.chars() {
        match is_unprintable(c) {
            true => text += &format!("\\u{:04x}", u32::from(c)),
            false => text.push(c),
        }
    }
    text
}

fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match writeln!(stdout, "{text}").and_then(|()| stdout.flush()) {
        // A reader such as `head` has closed the pipe, which is no error.
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other.map_err(|cause| Error::io("write", "standard output", cause)),
    }
}
