//! Everything that determines one split of a pretraining dataset.
//!
//! A recipe needs no tokenizer and no working directory, so another process can rebuild from it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trainio_core::parallel::{for_each_ordered, num_workers};
use trainio_core::{Progress, Result, Unit};
use trainio_store::Location;
use trainio_token_files::indexed::TokenFile;

use crate::corpus::Corpus;
use crate::objective::Objective;
use crate::paths::Mix;
use crate::split::{Share, Split};
use crate::vocabulary::{TokenizerSpec, Vocabulary};
use crate::{Order, PretrainingStyle};

/// The shards of each source, by the name that the user gave it.
pub(crate) type Shards = BTreeMap<String, Vec<Location>>;
pub(crate) type Corpora = BTreeMap<String, Arc<Corpus>>;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Recipe {
    pub split: Split,
    pub share: Share,
    /// Each stage's first sample number and its blend. The first stage starts at 0.
    pub stages: Vec<(u64, Mix)>,
    pub num_samples: Option<u64>,
    pub order: Order,
    pub seed: u64,
    pub objective: Objective,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub style: Option<PretrainingStyle>,
    pub vocabulary: Arc<Vocabulary>,
    pub vocab_size: Option<u32>,
    pub tokenizer: Option<TokenizerSpec>,
    pub shards: Shards,
    pub cache_folder: Location,
    pub notes: Vec<String>,
}

pub(crate) fn open_corpora(shards: &Shards, progress: &dyn Progress) -> Result<Corpora> {
    let prefixes: Vec<&Location> = shards.values().flatten().collect();
    progress.begin("opening token files", Some(prefixes.len() as u64), Unit::Items);
    let mut files = Vec::new();
    let open = |_: &mut (), prefix| {
        // A file without a sidecar is hashed on first use, so do that here, in parallel.
        TokenFile::open(prefix).inspect(|file| _ = file.fingerprint())
    };
    let keep = |file| {
        files.push(file);
        progress.advance(1)
    };
    // Threads that open remote files mostly wait.
    let num_waiting = if prefixes.iter().all(|prefix| prefix.is_local()) { 1 } else { 16 };
    let num_workers = num_workers(None)?.max(num_waiting).min(prefixes.len());
    for_each_ordered(num_workers, prefixes.into_iter().map(Ok), || (), open, keep)?;
    let mut files = files.into_iter();
    let corpus = |(path, prefixes): (&String, &Vec<_>)| {
        (path.clone(), Arc::new(Corpus::new(files.by_ref().take(prefixes.len()).collect())))
    };
    Ok(shards.iter().map(corpus).collect())
}
