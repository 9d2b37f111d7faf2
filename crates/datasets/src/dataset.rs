//! The dataset: a pure function from sample number to sample.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trainio_core::display::{counted, grouped, percent};
use trainio_core::{Error, ErrorKind, Progress, Result};
use trainio_store::Versioned;
use trainio_tokenizer::Tokenizer;

use crate::assemble::assemble;
use crate::blend::Blend;
use crate::reader::BatchReader;
use crate::recipe::{Recipe, open_corpora};
use crate::source::{Located, Shape, Source};
use crate::vocabulary::TokenizerSpec;
use crate::{Batch, Identity, LeftOut, Order, Origin, SourceSummary, Values};

/// One split of a blend of sources. Clones, threads and forked processes share its maps.
#[derive(Clone)]
pub struct Dataset {
    pub(crate) recipe: Arc<Recipe>,
    pub(crate) sources: Arc<[Source]>,
    pub(crate) blend: Blend,
    pub(crate) num_samples: u64,
}

/// What another process needs to open the same dataset.
#[derive(Serialize, Deserialize)]
struct Saved {
    recipe: Arc<Recipe>,
    identity: Identity,
}

impl Versioned for Saved {
    const FORMAT: &'static str = "trainio.dataset";
    const VERSION: u32 = 1;
}

impl Dataset {
    /// Its length, which is at least 1.
    pub fn num_samples(&self) -> u64 {
        self.num_samples
    }

    /// The number of positions in a sample.
    pub fn seq_length(&self) -> u32 {
        self.recipe.objective.seq_length()
    }

    /// Which sample has which number.
    pub fn order(&self) -> Order {
        self.recipe.order
    }

    /// The tokenizer that was named, else the one recorded with the corpus.
    pub fn tokenizer_name(&self) -> Option<&str> {
        self.recipe.tokenizer.as_ref().map(|spec| &*spec.name)
    }

    /// Loads the tokenizer that was named, else the one recorded with the corpus, if there is one.
    pub fn tokenizer(&self) -> Option<Result<Tokenizer>> {
        self.recipe.tokenizer.as_ref().map(TokenizerSpec::load)
    }

    /// The given samples. `None` is a filler: sample 0, with no loss.
    pub fn batch(&self, samples: &[Option<u64>]) -> Result<Batch> {
        let places = samples.iter().map(|sample| self.place(sample.unwrap_or(0)));
        let places = places.collect::<Result<Vec<_>>>()?;
        let mut reader = BatchReader::new(self, samples, &places)?;
        let mut batch = self.recipe.objective.batch(&self.recipe.vocabulary, &mut reader)?;
        if self.sources.len() > 1 || self.recipe.stages[0].1.is_blend() {
            let sources = places.iter().map(|&(source, _)| source as i16).collect();
            batch.push("dataset_id", &[samples.len()], Values::I16(sources));
        }
        Ok(batch)
    }

    /// A corpus that does not suit the options should fail at once, not in the first step.
    pub(crate) fn try_first_sample(&self) -> Result<()> {
        let Some(objective) = self.recipe.objective.for_trial() else { return Ok(()) };
        let places = [self.place(0)?];
        let mut reader = BatchReader::new(self, &[Some(0)], &places)?;
        objective.batch(&self.recipe.vocabulary, &mut reader).map(drop)
    }

    /// What a range of samples takes from each source. It is cut to the length of the dataset.
    pub fn summary(&self, samples: Range<u64>) -> Result<Vec<SourceSummary>> {
        let end = samples.end.min(self.num_samples);
        let [before, after] = [samples.start.min(end), end].map(|edge| self.blend.counts(edge));
        let at_end = self.blend.counts(self.num_samples);
        let summarize = |(number, source): (usize, &Source)| {
            let (epoch, num_samples) = (source.samples.epoch(), after[number] - before[number]);
            let num_tokens = match self.recipe.objective.shape(self.recipe.split) {
                Shape::Windows(shape) if !shape.keeps_partial => num_samples * shape.seq_length,
                _ => {
                    let scaled = u128::from(num_samples) * u128::from(epoch.num_tokens);
                    (scaled / u128::from(epoch.num_samples.max(1))) as u64
                }
            };
            let tail = LeftOut {
                num_tokens: source.samples.num_tail_tokens(at_end[number]),
                ..LeftOut::new("tokens after the last full window")
            };
            let left_out = epoch.left_out.iter().cloned().chain([tail]);
            SourceSummary {
                path: source.path.clone(),
                num_samples,
                num_tokens,
                num_epochs: num_tokens as f64 / epoch.num_tokens.max(1) as f64,
                num_samples_per_epoch: epoch.num_samples,
                num_documents: source.extent.num_documents(),
                num_stored_tokens: source.extent.num_tokens(),
                left_out: left_out.filter(LeftOut::is_something).collect(),
            }
        };
        Ok(self.sources.iter().enumerate().map(summarize).collect())
    }

    /// Where a sample comes from.
    pub fn origin(&self, sample: u64) -> Result<Origin> {
        let (number, sample_in_source) = self.place(sample)?;
        let source = &self.sources[number];
        let (shape, mut located) =
            (self.recipe.objective.shape(self.recipe.split), Located::default());
        if let Shape::Windows(shape) = shape {
            source.check_listable(shape)?;
        }
        source.locate(sample_in_source, &mut located)?;
        if let Shape::Rows(_) = shape {
            // The sentences of a row are one stretch of one document.
            located.runs.dedup_by(|next, all| {
                all.end = next.end;
                true
            });
        }
        located.runs.retain(|run| !run.is_empty());
        Ok(Origin {
            source: number,
            path: source.path.clone(),
            sample_in_source,
            epoch: source.samples.epoch_of(sample_in_source),
            spans: located
                .runs
                .iter()
                .map(|run| source.corpus.describe(run))
                .collect::<Result<_>>()?,
        })
    }

    /// What a user should hear before training: options without effect, and any cause for which
    /// a hundredth or more of the tokens is left out of every epoch.
    pub fn notes(&self) -> Vec<String> {
        let mut totals: Vec<LeftOut> = Vec::new();
        let never_drawn = self.never_drawn();
        let left_out = self.sources.iter().flat_map(|source| &source.samples.epoch().left_out);
        for part in left_out.chain([&never_drawn]) {
            match totals.iter_mut().find(|total| total.cause == part.cause) {
                Some(total) => total.num_tokens += part.num_tokens,
                None => totals.push(part.clone()),
            }
        }
        let num_stored: u64 = self.sources.iter().map(|source| source.extent.num_tokens()).sum();
        let note = |LeftOut { cause, num_tokens, .. }| {
            let (split, share) = (self.recipe.split, percent(num_tokens, num_stored));
            format!(
                "the {split} split leaves out {} ({share}): {cause}",
                counted(num_tokens, "token")
            )
        };
        let large = totals.into_iter().filter(|total| total.num_tokens >= num_stored.div_ceil(100));
        self.recipe.notes.iter().cloned().chain(large.map(note)).chain(self.shortfall()).collect()
    }

    fn shortfall(&self) -> Option<String> {
        let wanted = self.recipe.num_samples.filter(|&wanted| wanted > self.num_samples)?;
        let (split, found) = (self.recipe.split, counted(self.num_samples, "sample"));
        Some(format!(
            "the {split} split has {found}, not {}: in Megatron's order a blend without weights \
             ends after one epoch",
            grouped(wanted)
        ))
    }

    /// The sources that weigh nothing, because a blend goes by lengths and they fill no window.
    fn never_drawn(&self) -> LeftOut {
        let counts = self.blend.counts(self.num_samples);
        let is_unused =
            |(source, count): &(&Source, u64)| source.samples.epoch().num_samples + count == 0;
        let unused = self.sources.iter().zip(counts).filter(is_unused);
        let num_tokens = unused.map(|(source, _)| source.extent.num_tokens()).sum();
        LeftOut { num_tokens, ..LeftOut::new("sources shorter than one sample") }
    }

    /// A text from which [`Dataset::reopen`] gives this dataset in another process. It holds
    /// the options of any URL, but no credentials.
    pub fn save(&self) -> Result<String> {
        let saved = Saved { recipe: self.recipe.clone(), identity: self.identity() };
        let json = trainio_store::with_spelled_locations(|| saved.to_json())?;
        Ok(trainio_store::without_secrets(&json))
    }

    /// Opens a [saved](Dataset::save) dataset. Files that have changed since are refused.
    pub fn reopen(saved: &str, progress: &dyn Progress) -> Result<Self> {
        let Saved { recipe, identity } = Saved::from_json(saved.as_bytes())?;
        let corpora = open_corpora(&recipe.shards, progress)?;
        assemble(Arc::unwrap_or_clone(recipe), &corpora, progress)?.resumed(&identity, u64::MAX)
    }

    /// The number of a sample's source, and its number there.
    fn place(&self, sample: u64) -> Result<(usize, u64)> {
        if sample >= self.num_samples {
            let (sample, length) = (grouped(sample), counted(self.num_samples, "sample"));
            let message = format!("no sample {sample}: the dataset has {length}");
            return Err(Error::new(ErrorKind::OutOfRange, message));
        }
        Ok(self.blend.locate(sample))
    }
}

impl fmt::Debug for Dataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Recipe { split, order, .. } = *self.recipe;
        let samples = counted(self.num_samples, "sample");
        let sources = counted(self.sources.len() as u64, "source");
        write!(f, "<Dataset: {split} split, {samples} from {sources}, {order} order>")
    }
}
