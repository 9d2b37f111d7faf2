//! One split of one corpus as a dataset of GPT windows, or of BERT or T5 rows.

use std::ops::Range;
use std::sync::Arc;

use serde_json::json;
use trainio_core::display::{counted, grouped};
use trainio_core::options::to_table;
use trainio_core::{Column, Error, Progress, Result, Sample};
use trainio_shuffle::keyed::Key;
use trainio_store::Prefetch;

use crate::corpus::Corpus;
use crate::objective::{self, room_for};
use crate::order::{Extent, Located, Samples, Shape, WindowShape};
use crate::recipe::Recipe;
use crate::split::Split;
use crate::stable::Purpose;
use crate::{Batch, Dataset, Identity, LeftOut, Measure, Order, Provenance, SourceSummary, Traits};
use crate::{megatron, stable};

/// This many samples are located and prefetched before any is read, so their cache misses overlap.
const NUM_AHEAD: usize = 4;

/// One source of a [`PretrainingDataset`](crate::PretrainingDataset). A sample has one sequence
/// for each stretch of a document in a window, or for each sentence in a row.
pub struct TokenSplit {
    pub(crate) recipe: Arc<Recipe>,
    /// The path as the user gave it.
    pub(crate) path: String,
    pub(crate) corpus: Arc<Corpus>,
    pub(crate) extent: Extent,
    /// The key from which the stable order derives this source's random draws.
    pub(crate) key: Key,
    pub(crate) samples: Box<dyn Samples>,
}

impl TokenSplit {
    fn shape(&self) -> Shape {
        self.recipe.objective.shape(self.recipe.split)
    }

    fn locate(&self, number: u64, located: &mut Located) -> Result<()> {
        located.runs.clear();
        self.samples.locate(&self.corpus, number, located)
    }

    fn read_one(&self, number: u64, located: &Located) -> Result<Sample> {
        let num_tokens = located.runs.iter().map(|run| (run.end - run.start) as usize).sum();
        let (mut ids, mut ends) =
            (room_for(&[num_tokens])?, Vec::with_capacity(located.runs.len()));
        for run in &located.runs {
            self.corpus.read(run, |tokens| tokens.append_ids(&mut ids))?;
            ends.push(ids.len());
        }
        self.check_ids(&ids, located)?;
        let mut sample = Sample { ids, ends, ..Sample::default() };
        if let Shape::Rows(_) = self.shape() {
            let seed = Purpose::Masks.under(self.key).with(number).bits();
            sample.set(objective::TARGET_LENGTH, Column::Count(located.target.into()));
            sample.set(objective::MASK_SEED, Column::Count(seed));
            if self.recipe.order == Order::Megatron {
                sample.set(objective::NUMPY_SEED, Column::Count(self.recipe.seed + number));
            }
        }
        Ok(sample)
    }

    /// Checks that every id is in the vocabulary or, if its size is unknown, fits in a `u32`.
    fn check_ids(&self, ids: &[u32], located: &Located) -> Result<()> {
        let limit = self.recipe.vocab_size.unwrap_or(u32::MAX);
        if trainio_cpu::vectorized(|| ids.iter().fold(0, |most, &id| id.max(most))) < limit {
            return Ok(());
        }
        // A stored value may have been too wide for `ids`, and the message should show it.
        let mut stored = Vec::new();
        for run in &located.runs {
            self.corpus.read(run, |tokens| tokens.append_to(&mut stored))?;
        }
        let largest = self.recipe.vocab_size.map_or(u32::MAX.into(), |size| i64::from(size) - 1);
        let Some(id) = stored.iter().find(|id| !(0..=largest).contains(id)) else { return Ok(()) };
        let message = format!("`{}` holds the id {id}, and ids go from 0 to {largest}", self.path);
        Err(Error::bad_input(message).with_hint(
            "give the tokenizer that made the corpus; if this is it, the file is damaged",
        ))
    }

    /// Refuses to list the documents of a window that holds very many.
    fn check_listable(&self, shape: WindowShape) -> Result<()> {
        const MAX_SEQUENCES: u64 = 1 << 18;
        let num_sequences = self.extent.sequences.end - self.extent.sequences.start;
        let scaled = u128::from(shape.seq_length) * u128::from(num_sequences);
        match (scaled / u128::from(self.extent.num_tokens())) as u64 {
            ..=MAX_SEQUENCES => Ok(()),
            count => Err(Error::unsupported(format!(
                "a sample of `{}` holds about {}, and {} at most are listed",
                self.path,
                counted(count, "sequence"),
                grouped(MAX_SEQUENCES)
            ))
            .with_hint("check `seq_length`")),
        }
    }
}

impl Dataset for TokenSplit {
    fn num_samples(&self) -> u64 {
        self.samples.num_samples()
    }

    fn traits(&self) -> Traits {
        Traits {
            seq_length: Some(self.recipe.objective.seq_length().into()),
            is_for_evaluation: self.recipe.split != Split::Train,
            has_megatron_order: self.recipe.order == Order::Megatron,
            is_remote: self.corpus.is_remote(),
            fixed_counts: self.recipe.objective.fixed_counts(self.recipe.split, self.recipe.style),
            has_fixed_cost: self.recipe.objective.has_fixed_cost(self.recipe.style),
            ..Traits::default()
        }
    }

    fn read(&self, numbers: &[u64]) -> Result<Vec<Sample>> {
        self.recipe.objective.check_memory(numbers.len())?;
        let mut samples = Vec::with_capacity(numbers.len());
        let mut ahead: [Located; NUM_AHEAD] = Default::default();
        for numbers in numbers.chunks(NUM_AHEAD) {
            for (&number, located) in numbers.iter().zip(&mut ahead) {
                self.locate(number, located)?;
                located.runs.iter().for_each(|run| self.corpus.warm(run));
            }
            for (&number, located) in numbers.iter().zip(&ahead) {
                samples.push(self.read_one(number, located)?);
            }
        }
        Ok(samples)
    }

    fn collate(&self, samples: Vec<Sample>) -> Result<Batch> {
        self.recipe.objective.batch(&self.recipe.vocabulary, self.recipe.style, &samples)
    }

    fn measure(&self, sample: Sample) -> Result<Measure> {
        self.recipe.objective.measure(&self.recipe.vocabulary, self.recipe.style, sample)
    }

    fn prefetch(&self, numbers: &[u64]) -> Prefetch {
        let (mut reads, mut located) = (Vec::new(), Located::default());
        for &number in numbers.iter().filter(|_| self.corpus.is_remote()) {
            if self.locate(number, &mut located).is_ok() {
                reads.extend(located.runs.iter().filter_map(|run| self.corpus.remote_bytes(run)));
            }
        }
        Prefetch::of(reads).unwrap_or_default()
    }

    fn provenance(&self, number: u64) -> Result<Provenance> {
        let mut located = Located::default();
        if let Shape::Windows(shape) = self.shape() {
            self.check_listable(shape)?;
        }
        self.locate(number, &mut located)?;
        if let Shape::Rows(_) = self.shape() {
            // The sentences of a row are one stretch of one document.
            located.runs.dedup_by(|next, all| {
                all.end = next.end;
                true
            });
        }
        let runs = located.runs.iter().filter(|run| !run.is_empty());
        Ok(Provenance {
            source: 0,
            path: self.path.clone(),
            sample_in_source: number,
            epoch: self.samples.epoch_of(number),
            spans: runs.map(|run| self.corpus.describe(run)).collect::<Result<_>>()?,
        })
    }

    fn summary(
        &self,
        numbers: Range<u64>,
        run_length: u64,
        _: &dyn Progress,
    ) -> Result<Vec<SourceSummary>> {
        let (epoch, num_samples) = (self.samples.epoch(), numbers.end - numbers.start);
        let num_tokens = match self.shape() {
            Shape::Windows(shape) if !shape.keeps_partial => num_samples * shape.seq_length,
            _ => {
                let scaled = u128::from(num_samples) * u128::from(epoch.num_tokens);
                (scaled / u128::from(epoch.num_samples.max(1))) as u64
            }
        };
        let tail = LeftOut {
            num_tokens: self.samples.num_tail_tokens(run_length),
            ..LeftOut::new("tokens after the last full window")
        };
        let left_out = epoch.left_out.iter().cloned().chain([tail]);
        Ok(vec![SourceSummary {
            path: self.path.clone(),
            num_samples,
            num_tokens,
            num_epochs: num_tokens as f64 / epoch.num_tokens.max(1) as f64,
            num_samples_per_epoch: epoch.num_samples,
            num_documents: self.extent.num_documents(),
            num_stored_tokens: self.extent.num_tokens(),
            left_out: left_out.filter(LeftOut::is_something).collect(),
        }])
    }

    /// The settings that all sources of a blend share. The blend adds their content.
    fn identity(&self) -> Identity {
        let Recipe { order, seed, split, share, num_samples, .. } = *self.recipe;
        let version = if order == Order::Stable { stable::VERSION } else { megatron::VERSION };
        let mut identity =
            to_table(&json!({"order": order, "order_version": version, "seed": seed}));
        identity.extend(to_table(&self.recipe.objective));
        identity.extend(to_table(&json!({"part": split, "split": share})));
        if !self.recipe.vocabulary.replacements.is_empty() {
            identity.insert("vocabulary".into(), json!(self.recipe.vocabulary.fingerprint()));
        }
        if order == Order::Megatron {
            identity.insert("num_samples".into(), json!(num_samples));
        }
        identity
    }
}
