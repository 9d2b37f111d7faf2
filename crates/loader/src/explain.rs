//! Finds the documents in one step of a run, without replaying it.

use std::ops::Range;

use serde::Serialize;
use trainio_core::display::{counted, grouped};
use trainio_core::{Error, ErrorKind, Progress, Result, Unit};
use trainio_datasets::{Dataset, RowOrigin};
use trainio_tokenizer::Tokenizer;

use crate::run_file::training_split;
use crate::{Cursor, Data, LoaderOptions, RunFile, Sampler, Splits, balance};

/// A whole step is held in memory, so these bound its size. Both exceed any published run's.
const MAX_PASSAGES: u64 = 1 << 20;
const MAX_TOKENS: u64 = 1 << 27;

/// What one optimiser step reads.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Explanation {
    /// The step number, from 0.
    pub step: u64,
    /// The samples consumed before this step.
    pub first_sample: u64,
    /// The number of samples in this step.
    pub global_batch_size: u64,
    /// The samples of this step, ordered by micro batch and then by rank.
    pub samples: Vec<SampleOrigin>,
    /// Why the ids could not be decoded, if they were not.
    pub notes: Vec<String>,
}

/// One sample of a step.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct SampleOrigin {
    /// Its number in the dataset.
    pub sample: u64,
    /// The rank that gets it.
    pub dp_rank: u64,
    /// Which of that rank's micro batches in the step holds it.
    pub micro_batch: u64,
    /// Its source, as the run file names it.
    pub source: String,
    /// The source's epoch, from 0, where the order has epochs.
    pub epoch: Option<u64>,
    /// The stored text, before any masking.
    pub documents: Vec<Passage>,
}

/// A part of one document, or one sample of a pack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Passage {
    /// The prefix of the token file, or the pack.
    pub file: String,
    /// The document's number in that file.
    pub document: u64,
    /// The range of tokens within the document.
    pub tokens: Range<u64>,
    /// The ids of those tokens.
    pub ids: Vec<u32>,
    /// The source, file and line of the row that a packed sample was made from, if that is recorded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub row: Option<RowOrigin>,
    /// The decoded text, if there is a tokenizer.
    pub text: Option<String>,
}

/// Lists what the run reads in step `step`, counted from 0.
pub fn explain(run: &RunFile, step: u64, progress: &dyn Progress) -> Result<Explanation> {
    // The other splits need no index.
    let (mut run, mut named) = (run.clone(), None);
    match &mut run.data {
        Data::Pretraining(options) => options.num_samples[1..].fill(Some(0)),
        Data::Packed(options) => named = options.tokenizer.clone(),
    }
    let splits = run.open(progress)?;
    let [train, ..] = splits.datasets();
    let mut explanation = trace(&*training_split(train)?, &run.loader, step, progress)?;
    let tokenizer = match &splits {
        Splits::Pretraining([train, ..]) => train.as_ref().and_then(|train| train.tokenizer()),
        Splits::Packed(packs) => {
            let recorded = || Some(packs[0].as_ref()?.file().record()?.tokenizer_name.clone());
            named.or_else(recorded).filter(|it| !it.is_empty()).as_deref().map(Tokenizer::load)
        }
    };
    match tokenizer.unwrap_or_else(|| Err(Error::usage("the data records no tokenizer"))) {
        Ok(tokenizer) => {
            for passage in explanation.samples.iter_mut().flat_map(|sample| &mut sample.documents) {
                passage.text = Some(tokenizer.decode(&passage.ids)?);
            }
        }
        Err(error) => explanation.notes.push(format!(
            "there are ids and no text ({}); name a `tokenizer` in the run file",
            error.message()
        )),
    }
    Ok(explanation)
}

fn trace(
    dataset: &dyn Dataset,
    options: &LoaderOptions,
    step: u64,
    progress: &dyn Progress,
) -> Result<Explanation> {
    let mut sampler = Sampler::new(dataset, options)?;
    sampler.check_position(0)?;
    let schedule = sampler.schedule().clone();
    let consumed = schedule.after_steps(0, step);
    let end = sampler.end().map_or(crate::sampler::MAX_POSITION, |_| sampler.end_of_pass(0));
    if consumed >= end {
        let num_steps = schedule.num_steps_within(end);
        let message =
            format!("no step {}: the run has {}", grouped(step), counted(num_steps, "step"));
        return Err(Error::new(ErrorKind::OutOfRange, message).with_hint("steps count from 0"));
    }
    let global_batch_size = schedule.size_at(consumed);
    // Check early: each sample has a passage, and even assigning that many would take seconds.
    check_size(step, global_batch_size, 0)?;
    let mut dealt = None;
    if options.balance && balance::is_useful(dataset, &sampler) {
        progress.begin("measuring samples", Some(global_batch_size), Unit::Items);
        let on_read = |count| progress.advance(count as u64);
        dealt = balance::read_and_deal(dataset, &mut sampler, consumed, on_read)?;
    }
    progress.begin("reading samples", Some(global_batch_size), Unit::Items);
    let (mut samples, mut num_passages, mut num_tokens) = (Vec::new(), 0, 0);
    for micro_batch in 0..sampler.num_micro_batches(consumed) {
        for dp_rank in 0..sampler.dp_size() {
            let numbers = match &dealt {
                Some(dealt) => dealt[dp_rank as usize][micro_batch as usize].clone(),
                None => sampler.samples(Cursor { consumed, micro_batch }, dp_rank),
            };
            for sample in numbers.into_iter().flatten() {
                let found = sample_origin(dataset, sample)?;
                num_passages += found.documents.len() as u64;
                num_tokens += found.documents.iter().map(|it| it.ids.len() as u64).sum::<u64>();
                check_size(step, num_passages, num_tokens)?;
                samples.push(SampleOrigin { sample, dp_rank, micro_batch, ..found });
                progress.advance(1)?;
            }
        }
    }
    Ok(Explanation { step, first_sample: consumed, global_batch_size, samples, notes: Vec::new() })
}

fn check_size(step: u64, num_passages: u64, num_tokens: u64) -> Result<()> {
    let excess = match (num_passages > MAX_PASSAGES, num_tokens > MAX_TOKENS) {
        (true, _) => counted(MAX_PASSAGES, "document"),
        (_, true) => counted(MAX_TOKENS, "token"),
        _ => return Ok(()),
    };
    Err(Error::unsupported(format!("step {} has over {excess}, too many to list", grouped(step)))
        .with_hint("in Python, `dataset.origin(index)` gives one sample at a time"))
}

fn sample_origin(dataset: &dyn Dataset, sample: u64) -> Result<SampleOrigin> {
    let origin = dataset.provenance(sample)?;
    let documents = origin.spans.into_iter().map(|span| Passage {
        file: span.prefix,
        document: span.document,
        tokens: span.tokens,
        ids: span.ids,
        row: span.row,
        text: None,
    });
    let (source, epoch, documents) = (origin.path, origin.epoch, documents.collect());
    Ok(SampleOrigin { source, epoch, documents, ..SampleOrigin::default() })
}
