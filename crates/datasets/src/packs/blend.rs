//! Finds the files of a packed dataset, and blends them if they have weights or stages.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use trainio_core::display::redacted;
use trainio_core::{Error, Progress, Result};
use trainio_shuffle::keyed::Key;
use trainio_store::{Location, within_folder};
use trainio_token_files::packed::PackedFile;

use super::BatchOptions;
use super::collate::Collator;
use super::stored::Packs;
use crate::blend::{BlendOrder, Member};
use crate::paths::Mix;
use crate::{Blend, Dataset, Shuffled, Stage, stable};

/// The files of a [`PackedDataset`](super::PackedDataset).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PackedPaths {
    /// One path, a list of paths, or a flat list with a weight before each source. A source is a
    /// path or a list of paths.
    pub paths: Value,
    /// Later blends.
    pub stages: Vec<Stage>,
    /// Where relative paths start, if not in the working folder.
    #[serde(skip)]
    pub base_folder: Option<Location>,
}

/// What a blend of packs is made of.
pub(super) struct Blended {
    /// The files of all sources.
    pub all: Packs,
    /// It has no end.
    pub blend: Blend<Shuffled<Packs>>,
    /// The packs in the sources of the first stage.
    pub epoch_size: u64,
    /// The same blend, with each file under a name that does not depend on the working folder.
    pub absolute: PackedPaths,
}

impl PackedPaths {
    fn resolved(&self, paths: &[String]) -> Result<Vec<String>> {
        let Some(folder) = &self.base_folder else { return Ok(paths.to_vec()) };
        paths.iter().map(|path| within_folder(folder, path, Location::exists)).collect()
    }

    /// Whether the paths have weights or stages.
    pub fn is_blend(&self) -> Result<bool> {
        self.plain().map(|plain| plain.is_none())
    }

    /// The paths whose packs are read one after another, unless this is a blend.
    pub(super) fn plain(&self) -> Result<Option<Vec<String>>> {
        let items = self.paths.as_array().map_or(std::slice::from_ref(&self.paths), Vec::as_slice);
        let names: Option<Vec<String>> =
            items.iter().map(|it| it.as_str().map(Into::into)).collect();
        let Some(names) = names.filter(|_| self.stages.is_empty()) else { return Ok(None) };
        let paths = self.resolved(&names)?;
        // A weight may be given as text, and a folder may be called 2024.
        let is_weight = |(name, path): (&String, &String)| {
            name.trim().parse::<f64>().is_ok() && !Location::parse(path).is_ok_and(|it| it.exists())
        };
        let is_blend = names.len() > 1 && names.iter().zip(&paths).step_by(2).all(is_weight);
        Ok((!is_blend).then_some(paths))
    }

    pub(super) fn blend(&self, options: &BatchOptions, progress: &dyn Progress) -> Result<Blended> {
        let mixes = Mix::parse(&self.paths)?.followed_by(&self.stages)?;
        let mut files = HashMap::new();
        // A source is known by its content, so it goes on in a later stage under any name.
        let (mut sources, mut numbers, mut stages) = (Vec::new(), HashMap::new(), Vec::new());
        for (start, mix) in &mixes {
            let (mut members, mut listings) = (Vec::new(), HashMap::new());
            for (name, paths) in mix.sources() {
                if !files.contains_key(name) {
                    files.insert(name, self.open_source(name, paths, progress)?);
                }
                let (file, content) = (&files[name], files[name].fingerprint());
                let listing = (
                    content,
                    *listings.entry(content).and_modify(|count| *count += 1).or_insert(0),
                );
                members.push(*numbers.entry(listing).or_insert_with(|| {
                    sources.push((redacted(name).into_owned(), file.clone(), listing));
                    sources.len() - 1
                }));
            }
            stages.push(mix.to_stage(*start, members, |&at| sources[at].1.num_packs()));
        }
        let epoch_size = stages[0].sources.iter().map(|&at| sources[at].1.num_packs()).sum();

        let joined = PackedFile::joined(sources.iter().map(|(_, file, _)| file))?;
        let collator = Arc::new(Collator::new(&joined, options)?);
        let all = Packs::new(String::new(), joined, collator.clone());
        let order = BlendOrder::Stable(Arc::new(stable::Schedule::new(stages, sources.len())));
        let members = sources.into_iter().map(|(name, file, listing @ (content, num_earlier))| {
            let key = Key::new(options.seed.into()).with(content.0 as u64).with(num_earlier);
            let packs = Packs::new(name.clone(), file, collator.clone());
            Member::new(name, listing, Shuffled::endless(packs, options.seed, key))
        });
        let (sources, is_remote) = (members.collect(), all.traits().is_remote);
        let blend =
            Blend { sources, order, num_samples: u64::MAX, has_source_numbers: false, is_remote };

        let mut absolute = mixes.iter().map(|(start, mix)| {
            let items = mix.paths.iter().enumerate().flat_map(|(at, name)| {
                let weight = mix.weights.as_ref().map(|weights| json!(weights[at]));
                weight.into_iter().chain([files[name].files().map(Location::spelled).collect()])
            });
            Stage { start: *start, paths: items.collect() }
        });
        let paths = absolute.next().unwrap_or_default().paths;
        Ok(Blended {
            all,
            blend,
            epoch_size,
            absolute: Self { paths, stages: absolute.collect(), base_folder: None },
        })
    }

    fn open_source(
        &self,
        name: &str,
        paths: &[String],
        progress: &dyn Progress,
    ) -> Result<PackedFile> {
        let file = PackedFile::open_with_progress(&self.resolved(paths)?, progress)?;
        match file.num_packs() {
            0 => Err(Error::bad_input(format!("`{}` has no packs", redacted(name)))
                .with_hint("take it out of the blend")),
            _ => Ok(file),
        }
    }
}
