//! `trainio completions`.

use clap::CommandFactory;
use clap_complete::Shell;
use serde_json::json;
use trainio_core::Result;
use trainio_report::Outcome;

use crate::Cli;

/// Print a script that makes a shell complete trainio's commands and flags
///
/// For bash or zsh, put `source <(trainio completions SHELL)` in its start-up file; in zsh that goes
/// after `compinit`. For fish, save the script as `~/.config/fish/completions/trainio.fish`.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The shell
    shell: Shell,
}

pub(crate) fn run(args: &Args) -> Result<Outcome> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "trainio", &mut script);
    let script = String::from_utf8_lossy(&script);
    Outcome::new(&json!({ "shell": args.shell.to_string(), "script": script }), &*script)
}
