//! A blend of token files as GPT, BERT or T5 samples.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trainio_core::display::{counted, grouped, percent};
use trainio_core::{Progress, Result};
use trainio_store::Versioned;
use trainio_tokenizer::Tokenizer;

use crate::assemble::assemble;
use crate::recipe::{Recipe, open_corpora};
use crate::vocabulary::TokenizerSpec;
use crate::{Blend, Dataset, Identity, LeftOut, PretrainingStyle, TokenSplit};

/// One split of a blend of token files. Clones, threads and forked processes share its memory maps.
pub type PretrainingDataset = Blend<TokenSplit>;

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

impl PretrainingDataset {
    fn splits(&self) -> impl Iterator<Item = &TokenSplit> {
        self.sources.iter().map(|source| &source.dataset)
    }

    fn recipe(&self) -> &Arc<Recipe> {
        &self.sources[0].dataset.recipe
    }

    /// The style of samples, if it is not megatron-core's.
    pub fn style(&self) -> Option<PretrainingStyle> {
        self.recipe().style
    }

    /// Whether the documents of a batch are sequences of their own in one row, as in a batch of
    /// packs in the `hf` style.
    pub fn is_flattened(&self) -> bool {
        self.recipe().objective.is_flattened(self.style())
    }

    /// Loads the tokenizer that was named, else the one recorded with the corpus, if there is one.
    pub fn tokenizer(&self) -> Option<Result<Tokenizer>> {
        self.recipe().tokenizer.as_ref().map(TokenizerSpec::load)
    }

    /// A corpus that does not suit the options should fail at once, not in the first step.
    pub(crate) fn try_first_sample(&self) -> Result<()> {
        let Some(objective) = self.recipe().objective.for_trial() else { return Ok(()) };
        objective.batch(&self.recipe().vocabulary, self.style(), &self.read(&[0])?).map(drop)
    }

    /// Warnings to show before training: options that have no effect, and any cause that leaves 1%
    /// or more of the tokens out of every epoch.
    pub fn notes(&self) -> Vec<String> {
        let mut totals: Vec<LeftOut> = Vec::new();
        let never_drawn = self.never_drawn();
        let left_out = self.splits().flat_map(|source| &source.samples.epoch().left_out);
        for part in left_out.chain([&never_drawn]) {
            match totals.iter_mut().find(|total| total.cause == part.cause) {
                Some(total) => total.num_tokens += part.num_tokens,
                None => totals.push(part.clone()),
            }
        }
        let num_stored: u64 = self.splits().map(|source| source.extent.num_tokens()).sum();
        let note = |LeftOut { cause, num_tokens, .. }| {
            let (split, share) = (self.recipe().split, percent(num_tokens, num_stored));
            format!(
                "the {split} split leaves out {} ({share}): {cause}",
                counted(num_tokens, "token")
            )
        };
        let large = totals.into_iter().filter(|total| total.num_tokens >= num_stored.div_ceil(100));
        self.recipe().notes.iter().cloned().chain(large.map(note)).chain(self.shortfall()).collect()
    }

    fn shortfall(&self) -> Option<String> {
        let wanted = self.recipe().num_samples.filter(|&wanted| wanted > self.num_samples)?;
        let (split, found) = (self.recipe().split, counted(self.num_samples, "sample"));
        Some(format!(
            "the {split} split has {found}, not {}: in Megatron's order a blend without weights \
             ends after one epoch",
            grouped(wanted)
        ))
    }

    /// The sources that are never drawn: they fill no sample, so their weight by length is 0.
    fn never_drawn(&self) -> LeftOut {
        let counts = self.counts(self.num_samples);
        let is_unused =
            |(source, count): &(&TokenSplit, u64)| source.samples.epoch().num_samples + count == 0;
        let unused = self.splits().zip(counts).filter(is_unused);
        let num_tokens = unused.map(|(source, _)| source.extent.num_tokens()).sum();
        LeftOut { num_tokens, ..LeftOut::new("sources shorter than one sample") }
    }

    /// Serialises the dataset, for [`Self::reopen`] in another process. The text holds
    /// the options of any URL, but no credentials.
    pub fn save(&self) -> Result<String> {
        let saved = Saved { recipe: self.recipe().clone(), identity: self.identity() };
        let json = trainio_store::with_spelled_locations(|| saved.to_json())?;
        Ok(trainio_store::without_secrets(&json))
    }

    /// Opens a [saved](Self::save) dataset. Files that have changed since are refused.
    pub fn reopen(saved: &str, progress: &dyn Progress) -> Result<Self> {
        let Saved { recipe, identity } = Saved::from_json(saved.as_bytes())?;
        let corpora = open_corpora(&recipe.shards, progress)?;
        assemble(Arc::unwrap_or_clone(recipe), &corpora, progress)?.continuing(&identity, u64::MAX)
    }
}

impl fmt::Debug for PretrainingDataset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Recipe { split, order, .. } = **self.recipe();
        let samples = counted(self.num_samples, "sample");
        let sources = counted(self.sources.len() as u64, "source");
        write!(f, "<Dataset: {split} split, {samples} from {sources}, {order} order>")
    }
}
