//! Times reading on one thread: `cargo run --release --example read_speed -- FILE [KEY]`.

use std::hint::black_box;
use std::time::Instant;

use trainio_core::{Error, Result};
use trainio_rows::{Input, RawRow, ReadOptions, TextBuffer};

fn main() -> Result<()> {
    let mut args = std::env::args().skip(1);
    let file = args.next().ok_or_else(|| Error::usage("give a file, and a key if it has texts"))?;
    let input = Input::open(&[file], &ReadOptions::default())?;
    time("pull", &input, None)?;
    time("pull and parse", &input, Some(&mut |raw| raw.parse().map(|row| drop(black_box(row)))))?;
    let Some(key) = args.next() else { return Ok(()) };
    let mut buffer = TextBuffer::default();
    let each = |text: &str| {
        black_box(text);
        Ok(())
    };
    time("pull and visit", &input, Some(&mut |raw| raw.visit_texts(&key, &mut buffer, each)))
}

type Work<'a> = &'a mut dyn FnMut(RawRow<'_>) -> Result<()>;

/// Prints the best of a few runs.
fn time(name: &str, input: &Input, mut work: Option<Work<'_>>) -> Result<()> {
    let mut best = f64::MAX;
    for _ in 0..9 {
        let started = Instant::now();
        for batch in input.batches() {
            let batch = batch?;
            work.as_mut().map_or(Ok(()), |work| batch.rows().try_for_each(work))?;
        }
        best = best.min(started.elapsed().as_secs_f64());
    }
    let megabytes = input.num_bytes().unwrap_or(0) as f64 / 1e6;
    println!("{name}: {:.1} ms, {:.0} MB/s", best * 1e3, megabytes / best);
    Ok(())
}
