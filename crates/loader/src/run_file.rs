//! `RUN.toml`: the arguments of `build_datasets` and of the loader, side by side.

use serde::Serialize;
use serde_json::{Value, json};
use trainio_core::display::names;
use trainio_core::{Error, Result};
use trainio_corpus::packed::{BatchOptions, PackedDataset, PackedFile};
use trainio_store::Location;
use trainio_tokenizer::Tokenizer;

use crate::Options;
use crate::keys::{Table, defaults, read_keys, take};

pub(crate) const SPLITS: [&str; 3] = ["train", "validation", "test"];

/// What a run reads, and in which batches. Relative paths start in the file's folder.
#[derive(Clone, Debug)]
pub struct RunFile {
    /// The datasets.
    pub data: Data,
    /// The options of the training loader.
    pub loader: Options,
    /// Whether Python's loader gives torch tensors.
    pub tensors: bool,
}

/// The datasets of a run.
#[derive(Clone, Debug)]
pub enum Data {
    /// `kind` is `bert`, `gpt` or `t5`.
    Pretraining(Box<trainio_datasets::Options>),
    /// `kind` is `packed`.
    Packed(PackedOptions),
}

/// The arguments of `PackedDataset`, for each split.
#[derive(Clone, Debug, Serialize)]
pub struct PackedOptions {
    /// The files of the training, validation and test splits. A split may have none.
    pub paths: [Vec<String>; 3],
    /// What gives the EOS id and the text, if not the one recorded with the packs.
    pub tokenizer: Option<String>,
    /// The rest. `max_num_samples` applies to training alone.
    pub options: BatchOptions,
}

impl RunFile {
    /// Reads and checks the file, and opens nothing else.
    pub fn read(path: &Location) -> Result<Self> {
        let text = path.read_text()?;
        Self::parse(&text, &path.absolute()?.parent()).map_err(|error| error.at(path))
    }

    fn parse(text: &str, folder: &Location) -> Result<Self> {
        let mut table: Table =
            toml::from_str(text).map_err(|cause| Error::usage(cause.to_string().trim_end()))?;
        let is_packed = table.get("kind").is_some_and(|kind| kind == "packed");
        let required = ["kind", "paths", "micro_batch_size"];
        if let Some(key) = required.iter().find(|&&key| !table.contains_key(key)) {
            return Err(Error::usage(format!("`{key}` is missing"))
                .with_hint("a run file needs `kind`, `paths` and `micro_batch_size`"));
        }
        let tensors = take(&mut table, "tensors")?.unwrap_or(false);
        // `seed` is the dataset's if the dataset shuffles, and otherwise the loader's.
        let loader_shuffles = is_packed && !table.contains_key("max_num_samples");
        let mut loader = Table::new();
        for key in defaults::<Options>().keys().filter(|&key| loader_shuffles || key != "seed") {
            loader.extend(table.shift_remove_entry(key));
        }
        let data = if is_packed {
            // The training split is read in epochs even if it is the validation file of its job.
            loader.entry("evaluation").or_insert(false.into());
            Data::Packed(PackedOptions::parse(table, folder)?)
        } else {
            // TOML has no null, so the later splits are left off instead.
            if let Some(sizes) = table.get_mut("num_samples") {
                let mut given = sizes.as_array().cloned().unwrap_or_else(|| vec![sizes.clone()]);
                given.resize(given.len().max(SPLITS.len()), Value::Null);
                *sizes = given.into();
            }
            let base_folder = Some(folder.clone());
            Data::Pretraining(Box::new(trainio_datasets::Options {
                base_folder,
                ..read_keys(table)?
            }))
        };
        Ok(Self { data, loader: read_keys(loader)?, tensors })
    }
}

impl PackedOptions {
    fn parse(mut table: Table, folder: &Location) -> Result<Self> {
        table.shift_remove("kind");
        let mut by_split = match take(&mut table, "paths")? {
            Some(Value::Object(by_split)) => by_split,
            paths => Table::from_iter([(SPLITS[0].to_owned(), json!(paths))]),
        };
        let mut paths = <[Vec<String>; 3]>::default();
        for (split, paths) in SPLITS.into_iter().zip(&mut paths) {
            if let Some(one @ Value::String(_)) = by_split.get_mut(split) {
                *one = json!([one]);
            }
            let given: Vec<String> = take(&mut by_split, split)?.unwrap_or_default();
            *paths = given.iter().map(|path| within(folder, path)).collect::<Result<_>>()?;
        }
        if !by_split.is_empty() {
            let (found, known) = (names(by_split.keys()), names(SPLITS));
            return Err(Error::usage(format!("`paths` has {found}, and the splits are {known}")));
        }
        let tokenizer = take::<String>(&mut table, "tokenizer")?.map(|name| {
            let beside = folder.join(&name);
            if beside.exists() { beside.spelled() } else { name }
        });
        let mut options: BatchOptions = read_keys(table)?;
        options.pack_metadata_file_path =
            options.pack_metadata_file_path.map(|path| folder.join(path.spelled()));
        Ok(Self { paths, tokenizer, options })
    }

    /// The training, validation and test datasets.
    pub fn open(&self) -> Result<[Option<PackedDataset>; 3]> {
        let mut options = self.options.clone();
        if let (None, Some(name)) = (options.eos_id, &self.tokenizer) {
            options.eos_id = Tokenizer::load(name)?.special_tokens().eos.as_ref().map(|eos| eos.id);
        }
        let mut datasets = [None, None, None];
        for (dataset, paths) in datasets.iter_mut().zip(&self.paths) {
            if !paths.is_empty() {
                *dataset = Some(PackedDataset::new(PackedFile::open_all(paths)?, &options)?);
            }
            options.max_num_samples = None;
        }
        if let [Some(train), others @ ..] = &datasets {
            others.iter().flatten().try_for_each(|other| train.file().check_apart(other.file()))?;
        }
        Ok(datasets)
    }
}

/// A path or pattern from `folder`, whose own name is never a pattern.
fn within(folder: &Location, path: &str) -> Result<String> {
    if !Location::parse(path)?.is_local() {
        return Ok(path.to_owned());
    }
    let literal = folder.join(path);
    if literal.exists() || !path.contains(['*', '?', '[']) {
        return Ok(literal.spelled());
    }
    Ok(Location::parse(&glob::Pattern::escape(&folder.spelled()))?.join(path).spelled())
}

pub(crate) fn training_split<T>(dataset: Option<T>) -> Result<T> {
    dataset.ok_or_else(|| {
        Error::usage("the run has no training data")
            .with_hint("give training a path, a share of `split` and a `num_samples` above 0")
    })
}
