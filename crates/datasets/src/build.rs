//! Builds the three splits from the user's options, resolving every path and default.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use trainio_core::{Error, Progress, Result};
use trainio_store::{Location, cache_area, cache_folder};
use trainio_token_files::indexed::TokenSource;

use crate::assemble::assemble;
use crate::objective::{Objective, check_options};
use crate::paths::{Mix, find_shards, parse_splits, within};
use crate::recipe::{Corpora, Recipe, Shards, open_corpora};
use crate::split::{Share, Split};
use crate::vocabulary::Tokenizers;
use crate::{Kind, Order, PretrainingDataset, PretrainingOptions};

/// The most tokens in a run, which keeps all arithmetic on them within 64 bits.
const MAX_TOKENS: u64 = 1 << 62;

/// The training, validation and test datasets. One with no share or no samples is `None`.
pub fn build_datasets(
    options: &PretrainingOptions,
    progress: &dyn Progress,
) -> Result<[Option<PretrainingDataset>; 3]> {
    check_options(options)?;
    check_numbers(options)?;
    let wanted = wanted_splits(options)?;
    let base_folder = options.base_folder.as_ref();
    let mixes = wanted.iter().flat_map(|wanted| &wanted.stages);
    let sources: BTreeMap<_, _> = mixes.flat_map(|(_, mix)| mix.sources()).collect();
    let mut shards = Shards::new();
    for (&name, &paths) in &sources {
        for path in paths {
            shards.entry(name.clone()).or_default().extend(find_shards(path, base_folder)?);
        }
    }
    let corpora = open_corpora(&shards, progress)?;
    check_sources(&sources, &wanted, &corpora, base_folder)?;
    let mut tokenizers = Tokenizers::new(options, corpora.values())?;
    let mut notes = Vec::new();
    let (objective, vocabulary) = Objective::new(options, &mut tokenizers, &mut notes)?;
    let vocabulary = Arc::new(vocabulary);
    let cache_folder = match &options.cache_dir {
        Some(name) => {
            Location::parse(name).map(|own| base_folder.map_or(own, |at| at.join(name)))?
        }
        None => cache_folder()?.join(cache_area::INDEXES),
    };

    let mut datasets = [None, None, None];
    for wanted in wanted {
        let recipe = Recipe {
            shards: wanted.paths().map(|path| (path.clone(), shards[path].clone())).collect(),
            split: wanted.split,
            share: wanted.share,
            stages: wanted.stages,
            num_samples: wanted.num_samples,
            order: options.order,
            seed: options.seed,
            objective: objective.clone(),
            style: options.style,
            vocabulary: vocabulary.clone(),
            vocab_size: tokenizers.vocab_size(),
            tokenizer: tokenizers.spec.clone(),
            cache_folder: cache_folder.absolute()?,
            notes: notes.clone(),
        };
        let dataset = assemble(recipe, &corpora, progress)?;
        dataset.try_first_sample()?;
        datasets[wanted.split as usize] = Some(dataset);
    }
    Ok(datasets)
}

/// Refuses a folder or glob whose files do not belong in one source.
fn check_sources(
    sources: &BTreeMap<&String, &[String]>,
    wanted: &[Wanted],
    corpora: &Corpora,
    base_folder: Option<&Location>,
) -> Result<()> {
    // With `split`, every split reads its own share of the same sources.
    let whole_sources = |is_training: bool| -> BTreeSet<&String> {
        let splits = wanted.iter().filter(|it| (it.split == Split::Train) == is_training);
        splits.filter(|it| it.share == Share::WHOLE).flat_map(Wanted::paths).collect()
    };
    let (training, held_out) = (whole_sources(true), whole_sources(false));
    for (&name, paths) in sources {
        let patterns = paths.iter().map(|path| within(base_folder, path));
        let patterns = patterns.collect::<Result<Vec<_>>>()?;
        let source =
            TokenSource::new(&patterns, corpora[name].shards(), r#"`paths=[["a", "b"]]`"#)?;
        source.check()?;
        for &other in held_out.iter().filter(|_| training.contains(name)) {
            source.check_apart(corpora[other].shards())?;
        }
    }
    Ok(())
}

fn check_numbers(options: &PretrainingOptions) -> Result<()> {
    let PretrainingOptions { seed, seq_length, .. } = *options;
    let max_samples = MAX_TOKENS / u64::from(seq_length);
    if let Some(count) = options.num_samples.iter().flatten().find(|&&count| count > max_samples) {
        return Err(Error::usage(format!(
            "`num_samples` is {count}, and can be {max_samples} at most"
        )));
    }
    let max_seed = if options.kind == Kind::Gpt { u32::MAX } else { i32::MAX as u32 - 1 };
    if options.order == Order::Megatron && seed > max_seed.into() {
        return Err(Error::usage(format!(
            "`seed` is {seed}, and Megatron takes {max_seed} at most"
        )));
    }
    Ok(())
}

/// A split to build.
struct Wanted {
    split: Split,
    share: Share,
    stages: Vec<(u64, Mix)>,
    num_samples: Option<u64>,
}

impl Wanted {
    fn paths(&self) -> impl Iterator<Item = &String> {
        self.stages.iter().flat_map(|(_, mix)| &mix.paths)
    }
}

fn wanted_splits(options: &PretrainingOptions) -> Result<Vec<Wanted>> {
    let splits = parse_splits(&options.paths, options.split.as_deref())?;
    if !options.stages.is_empty() && (options.order != Order::Stable || splits[0].is_none()) {
        return Err(Error::usage("`stages` needs a training split in the stable order"));
    }
    let mut wanted = Vec::new();
    for ((split, sources), mut num_samples) in
        Split::ALL.into_iter().zip(splits).zip(options.num_samples)
    {
        let Some((mut mix, share)) = sources else { continue };
        if options.full_validation && split != Split::Train {
            (mix.weights, num_samples) = (None, None);
        }
        if options.order == Order::Megatron && mix.weights.is_some() && num_samples.is_none() {
            return Err(Error::usage(format!(
                "in Megatron's order a weighted blend needs `num_samples`, and the {split} split \
                 has none"
            ))
            .with_hint("give it one, or 0 to leave it out"));
        }
        let stages = mix.followed_by(if split == Split::Train { &options.stages } else { &[] })?;
        if num_samples != Some(0) {
            wanted.push(Wanted { split, share, stages, num_samples });
        }
    }
    Ok(wanted)
}
