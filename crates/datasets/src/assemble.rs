//! Builds a dataset from a recipe by indexing each source and blending them.

use std::collections::HashMap;
use std::sync::Arc;

use trainio_core::display::{counted, grouped};
use trainio_core::parallel::{for_each_ordered, num_workers};
use trainio_core::{Error, ErrorKind, Progress, Result, Unit};

use crate::blend::{Blend, BlendOrder, Member};
use crate::cache::Cache;
use crate::corpus::Corpus;
use crate::order::{Edges, Extent, Samples, Shape};
use crate::paths::MAX_SOURCES;
use crate::recipe::{Corpora, Recipe};
use crate::{Order, TokenSplit, megatron, stable};

/// Megatron builds each source of a weighted blend with this fraction more samples than its quota.
const MEGATRON_SURPLUS: f64 = 0.005;

/// A source before it is indexed.
struct Entry<'a> {
    path: &'a str,
    corpus: &'a Arc<Corpus>,
    /// How many times the blend lists the same content earlier. Each listing has its own order.
    repetition: u64,
}

struct Assembler<'a> {
    recipe: &'a Arc<Recipe>,
    cache: Cache<'a>,
    entries: Vec<Entry<'a>>,
    /// For each stage, the indices of its sources in `entries`.
    members: Vec<Vec<usize>>,
}

/// The sources, their blend and its length.
type Assembly = (Vec<TokenSplit>, BlendOrder, u64);

pub(crate) fn assemble(
    recipe: Recipe,
    corpora: &Corpora,
    progress: &dyn Progress,
) -> Result<Blend<TokenSplit>> {
    let recipe = Arc::new(recipe);
    let assembler = Assembler::new(&recipe, corpora, progress)?;
    let (sources, order, num_samples) = match recipe.order {
        Order::Stable => assembler.stable()?,
        Order::Megatron => assembler.megatron()?,
    };
    let member = |(dataset, entry): (TokenSplit, &Entry)| {
        Member::new(dataset.path.clone(), (entry.corpus.fingerprint(), entry.repetition), dataset)
    };
    Ok(Blend {
        // A transformers model has no such argument.
        has_source_numbers: recipe.style.is_none()
            && (sources.len() > 1 || recipe.stages[0].1.is_blend()),
        is_remote: sources.iter().any(|source| source.corpus.is_remote()),
        sources: sources.into_iter().zip(&assembler.entries).map(member).collect(),
        order,
        num_samples,
    })
}

impl<'a> Assembler<'a> {
    fn new(
        recipe: &'a Arc<Recipe>,
        corpora: &'a Corpora,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        // Sources are identified by content, so one continues across stages under any name.
        let (mut entries, mut numbers, mut members) = (Vec::new(), HashMap::new(), Vec::new());
        for (_, mix) in &recipe.stages {
            let mut listings = HashMap::new();
            let number = |path: &'a String| {
                let corpus = &corpora[path];
                let listing = listings.entry(corpus.fingerprint());
                let repetition = *listing.and_modify(|count| *count += 1).or_insert(0);
                *numbers.entry((corpus.fingerprint(), repetition)).or_insert_with(|| {
                    entries.push(Entry { path, corpus, repetition });
                    entries.len() - 1
                })
            };
            members.push(mix.paths.iter().map(number).collect());
        }
        if entries.len() > MAX_SOURCES {
            let count = entries.len();
            return Err(Error::usage(format!("{count} sources are more than {MAX_SOURCES}"))
                .with_hint("name the shards of one source with one glob"));
        }
        let cache = Cache { folder: &recipe.cache_folder, progress };
        Ok(Self { recipe, cache, entries, members })
    }

    fn stable(&self) -> Result<Assembly> {
        let sources = self.index_all(|_| None)?;
        let epoch_samples = |&source: &usize| sources[source].samples.epoch().num_samples;
        let stages = self.recipe.stages.iter().zip(&self.members);
        let stages = stages
            .map(|((start, mix), members)| mix.to_stage(*start, members.clone(), epoch_samples))
            .collect();
        let one_epoch = || sources.iter().map(|source| source.samples.epoch().num_samples).sum();
        let num_samples = self.recipe.num_samples.unwrap_or_else(one_epoch);
        if num_samples == 0 {
            return Err(self.too_short(&sources[0]));
        }
        let schedule = stable::Schedule::new(stages, sources.len());
        Ok((sources, BlendOrder::Stable(Arc::new(schedule)), num_samples))
    }

    fn megatron(&self) -> Result<Assembly> {
        let (mix, request) = (&self.recipe.stages[0].1, self.recipe.num_samples);
        if let (Some(weights), Some(request)) = (&mix.weights, request) {
            return self.megatron_weighted(weights, request);
        }
        let sources = self.index_all(|_| request.filter(|_| !mix.is_blend()))?;
        let lengths: Vec<u64> = sources.iter().map(|source| source.samples.num_samples()).collect();
        if let Some(empty) = lengths.iter().position(|&length| length == 0) {
            return Err(self.too_short(&sources[empty]));
        }
        let total = lengths.iter().sum();
        if !mix.is_blend() {
            return Ok((sources, BlendOrder::Single, total));
        }
        let weights = megatron::normalize(&Vec::from_iter(lengths.iter().map(|&n| n as f64)));
        let num_samples = request.map_or(total, |request| request.min(total));
        let blend = |limits| megatron::Blend::new(&weights, limits, num_samples, self.cache);
        // Given a length, Megatron drops no exhausted source, and fails if it draws from one.
        let suffices = |blend: &megatron::Blend| {
            blend.counts(num_samples).iter().zip(&lengths).all(|(drawn, length)| drawn <= length)
        };
        let blend = match request.map(|_| blend(None)).transpose()?.filter(suffices) {
            Some(blend) => blend,
            None => blend(Some(&lengths))?,
        };
        Ok((
            sources,
            BlendOrder::Megatron(Arc::new(blend), mix.weights.as_deref().map(megatron::normalize)),
            num_samples,
        ))
    }

    fn megatron_weighted(&self, weights: &[f64], request: u64) -> Result<Assembly> {
        let weights = megatron::normalize(weights);
        let quotas: Vec<f64> =
            weights.iter().map(|share| (request as f64 * share).ceil()).collect();
        let num_samples = quotas.iter().map(|&quota| quota as u64).sum();
        let blend =
            megatron::Blend::new(&megatron::normalize(&weights), None, num_samples, self.cache)?;
        let request =
            |source: usize| Some((quotas[source] * (1.0 + MEGATRON_SURPLUS)).ceil() as u64);
        let mut sources = self.index_all(request)?;
        // Megatron fails if the blend draws more than a source was built for. Rebuild it instead.
        for ((source, entry), drawn) in
            sources.iter_mut().zip(&self.entries).zip(blend.counts(num_samples))
        {
            if source.samples.num_samples() < drawn {
                *source = self.index(entry, Some(drawn), 1)?;
            }
        }
        Ok((sources, BlendOrder::Megatron(Arc::new(blend), Some(weights)), num_samples))
    }

    /// Indexes every source. In Megatron's order, `request` gives the samples needed from each.
    fn index_all(&self, request: impl Fn(usize) -> Option<u64> + Sync) -> Result<Vec<TokenSplit>> {
        let (progress, num_sources) = (self.cache.progress, self.entries.len());
        let stage = format!("indexing the {} split", self.recipe.split);
        progress.begin(&stage, Some(num_sources as u64), Unit::Items);
        let num_cores = num_workers(None)?;
        let index = |_: &mut (), (number, entry)| {
            self.index(entry, request(number), num_cores.div_ceil(num_sources))
        };
        let mut sources = Vec::new();
        let keep = |source| {
            sources.push(source);
            progress.advance(1)
        };
        let entries = self.entries.iter().enumerate().map(Ok);
        for_each_ordered(num_cores.min(num_sources), entries, || (), index, keep)?;
        Ok(sources)
    }

    fn index(&self, entry: &Entry, request: Option<u64>, num_workers: usize) -> Result<TokenSplit> {
        let Recipe { order, seed, share, split, .. } = **self.recipe;
        let (corpus, shape, cache) = (entry.corpus, self.recipe.objective.shape(split), self.cache);
        let edges = match (shape, order) {
            (Shape::Rows(_), _) => Edges::Documents,
            (Shape::Windows(_), Order::Megatron) => Edges::Sequences,
            (Shape::Windows(_), Order::Stable) => Edges::SequencesInWholeDocuments,
        };
        let build = || {
            let extent = Extent::new(corpus, share, edges)?;
            let key = stable::source_key(seed, corpus, &extent, entry.repetition)?;
            let samples: Box<dyn Samples> = match (shape, order) {
                (Shape::Windows(shape), Order::Stable) => {
                    Box::new(stable::Windows::new(corpus, &extent, shape, key, cache, num_workers)?)
                }
                (Shape::Rows(shape), Order::Stable) => {
                    Box::new(stable::Rows::new(corpus, &extent, shape, key, cache)?)
                }
                (Shape::Windows(shape), Order::Megatron) => Box::new(megatron::Windows::new(
                    corpus,
                    &extent,
                    shape,
                    seed as u32,
                    request,
                    cache,
                )?),
                (Shape::Rows(shape), Order::Megatron) => Box::new(megatron::Rows::new(
                    corpus,
                    &extent,
                    shape,
                    seed as u32,
                    request,
                    cache,
                )?),
            };
            let (path, corpus) =
                (trainio_core::display::redacted(entry.path).into_owned(), corpus.clone());
            Ok(TokenSplit { recipe: self.recipe.clone(), path, corpus, extent, key, samples })
        };
        build().map_err(|error: Error| match error.kind() {
            ErrorKind::Cancelled => error,
            _ => error.at(self.place(entry.path)),
        })
    }

    fn place(&self, path: &str) -> String {
        format!("the {} split of `{path}`", self.recipe.split)
    }

    fn too_short(&self, source: &TokenSplit) -> Error {
        let (found, length) = (source.extent.num_tokens(), self.recipe.objective.seq_length());
        let (found, length) = (counted(found, "token"), grouped(length.into()));
        Error::bad_input(format!("it has {found}, too few for one sample of {length}"))
            .at(self.place(&source.path))
            .with_hint("give it a larger share in `split` or a share of 0, or lower `seq_length`")
    }
}
