//! The samples that `pack` would make of one row.

use trainio_core::display::counted;
use trainio_core::{Error, ErrorKind, Progress, Result, Sample};
use trainio_rows::{Input, ReadOptions};
use trainio_samples::{SampleCounts, SampleOptions, encoder_for};
use trainio_store::Location;
use trainio_token_files::packed::{FileLine, RowOrigin};
use trainio_tokenizer::Tokenizer;

use crate::account::input_names;

/// One row, tokenized and masked.
pub struct Preview {
    /// Where the row is.
    pub origin: RowOrigin,
    /// Its samples, before any length limit.
    pub samples: Vec<Sample>,
    /// Its shape, and what was left out of it.
    pub counts: SampleCounts,
}

/// Encodes row `index` of the input at `path`, counted from 0.
pub fn preview(
    (path, index): (&str, u64),
    tokenizer: &Tokenizer,
    (reading, samples): (&ReadOptions, &SampleOptions),
    progress: &dyn Progress,
) -> Result<Preview> {
    let task = encoder_for(tokenizer, &samples.with_files_read()?, false)?;
    let paths = [path.to_owned()];
    let input = Input::open_for(&paths, reading, &Location::default(), progress)?;
    let mut num_before = 0;
    for batch in input.batches() {
        let batch = batch?;
        let mut rows = batch.rows();
        let num_rows = rows.len() as u64;
        if let Some(row) = rows.nth((index - num_before) as usize) {
            let (mut samples, mut counts) = (Vec::new(), SampleCounts::default());
            task.encode(&row, &mut tokenizer.encoder(), &mut samples, &mut counts, None)
                .map_err(|error| error.at(row.place()))?;
            let place = FileLine::new(batch.file(), batch.line_counter().line_of(&row));
            let origin = input_names(&input, &paths)?.origin(place)?;
            return Ok(Preview { origin, samples, counts });
        }
        num_before += num_rows;
        progress.advance(0)?;
    }
    let message =
        format!("there is no row {index} among {}, counted from 0", counted(num_before, "row"));
    Err(Error::new(ErrorKind::OutOfRange, message))
}
