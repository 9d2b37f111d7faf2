//! Tokenizes a whole file into NeMo's list of samples.

use serde::Serialize;
use serde_json::{Map, Value};
use trainio_core::{Progress, Result, Sample, parallel};
use trainio_rows::{Input, OnBadRow, SkippedRows};
use trainio_tokenizer::Tokenizer;

use super::NemoEncoder;
use crate::SampleCounts;
use crate::columns::{Columns, ParsedRow};
use crate::encoder::{separate_replies, start_row};

/// One sample, with the keys that NeMo's datasets give it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Example {
    input_ids: Vec<u32>,
    loss_mask: Vec<bool>,
    context_ids: Vec<u32>,
    answer_ids: Vec<u32>,
    metadata: Map<String, Value>,
    #[serde(flatten)]
    lengths: Option<Lengths>,
}

/// The keys that only prompt-and-answer samples have.
#[derive(Clone, Debug, PartialEq, Serialize)]
struct Lengths {
    answer_start_idx: usize,
    context_length: usize,
    token_count: usize,
}

/// Every sample of `input` as an example, in order and in memory, with notes for the user.
pub fn tokenize_dataset(
    input: &Input,
    tokenizer: &Tokenizer,
    nemo: &NemoEncoder,
    progress: &dyn Progress,
) -> Result<(Vec<Example>, Vec<String>)> {
    let (mut all_examples, mut all_counts) = (Vec::new(), SampleCounts::default());
    parallel::for_each_ordered(
        parallel::num_workers(None)?,
        input.batches(),
        || tokenizer.encoder(),
        |encoder, batch| {
            let (mut examples, mut counts) = (Vec::new(), SampleCounts::default());
            for row in batch.rows() {
                let mut samples = Vec::new();
                let encoded = ParsedRow::new(&row).and_then(|row| {
                    let columns = Columns::new(&row, &nemo.ignore_columns);
                    nemo.encode_row(&columns, encoder, start_row(&mut samples), &mut counts)
                });
                match encoded {
                    Ok(details) => {
                        separate_replies(&mut samples);
                        let example =
                            |it: Sample| Example::new(it.ids, it.trained, details.clone());
                        examples.extend(samples.into_iter().map(example));
                    }
                    Err(error) => SkippedRows::default().handle(OnBadRow::Error, &row, error)?,
                }
            }
            progress.advance(batch.num_input_bytes())?;
            Ok((examples, counts))
        },
        |(examples, counts)| {
            all_examples.extend(examples);
            all_counts += counts;
            Ok(())
        },
    )?;
    // The other columns are not lost here: they are each example's metadata.
    all_counts.unused_columns.clear();
    Ok((all_examples, all_counts.notes().into_iter().chain(nemo.options.note()).collect()))
}

impl Example {
    fn new(ids: Vec<u32>, trained: Vec<bool>, details: super::Details) -> Self {
        let lengths = details.answer.as_ref().map(|answer| Lengths {
            answer_start_idx: answer.start,
            context_length: answer.start,
            token_count: ids.len(),
        });
        // A chat's answer is its last run of trained tokens.
        let last_untrained = trained.iter().rposition(|is_trained| !is_trained);
        let answer =
            details.answer.unwrap_or(last_untrained.map_or(ids.len(), |at| at + 1)..ids.len());
        Self {
            context_ids: ids[..answer.start].to_vec(),
            answer_ids: ids[answer].to_vec(),
            input_ids: ids,
            loss_mask: trained,
            metadata: details.metadata,
            lengths,
        }
    }
}
