//! Prints the rows of any input as JSON lines: `cargo run --example print_rows -- INPUT...`.

use std::io::{self, Write};
use std::process::ExitCode;

use trainio_core::{Error, Result};
use trainio_rows::{Input, ReadOptions};

fn main() -> ExitCode {
    let printed = print_rows(&std::env::args().skip(1).collect::<Vec<_>>());
    printed.inspect_err(|error| eprintln!("error: {error}")).map_or(1, |()| 0).into()
}

fn print_rows(patterns: &[String]) -> Result<()> {
    let input = Input::open(patterns, &ReadOptions::default())?;
    input.notes().iter().for_each(|note| eprintln!("note: {note}"));
    for batch in input.batches() {
        for raw in batch?.rows() {
            let row = serde_json::Value::from(raw.parse().map_err(|error| error.at(raw.place()))?);
            writeln!(io::stdout(), "{row}").map_err(|cause| Error::io("write", "stdout", cause))?;
        }
    }
    Ok(())
}
