//! `RUN.toml`: the arguments of `build_datasets` and of the loader, side by side.

use std::sync::Arc;

use serde_json::{Value, json};
use trainio_core::display::names;
use trainio_core::options::{Table, from_table, take, to_table};
use trainio_core::{Error, Progress, Result};
use trainio_datasets::{
    BatchOptions, Dataset, PackedDataset, PackedPaths, PretrainingDataset, PretrainingOptions,
    Stage, build_datasets, eos_id_of,
};
use trainio_store::Location;

use crate::{LoaderOptions, SamplerKind};

pub(crate) const SPLITS: [&str; 3] = ["train", "validation", "test"];

/// What a run reads, and in which batches. Relative paths start in the file's folder.
#[derive(Clone, Debug)]
pub struct RunFile {
    /// The datasets.
    pub data: Data,
    /// The options of the training loader.
    pub loader: LoaderOptions,
    /// Whether Python's loader gives torch tensors.
    pub tensors: bool,
}

/// The datasets of a run.
#[derive(Clone, Debug)]
pub enum Data {
    /// `kind` is `bert`, `gpt` or `t5`.
    Pretraining(Box<PretrainingOptions>),
    /// `kind` is `packed`.
    Packed(Box<PackedOptions>),
}

/// The arguments of `PackedDataset`, for each split.
#[derive(Clone, Debug)]
pub struct PackedOptions {
    /// The files of the training, validation and test splits. A split may have none.
    pub paths: [Option<PackedPaths>; 3],
    /// The tokenizer for the EOS id and for decoding. It defaults to the recorded one.
    pub tokenizer: Option<String>,
    /// The other options. `max_num_samples` applies only to training.
    pub options: BatchOptions,
}

impl Data {
    /// The later blends of the training split.
    pub fn stages(&self) -> &[Stage] {
        match self {
            Self::Pretraining(options) => &options.stages,
            Self::Packed(options) => options.paths[0].as_ref().map_or(&[], |train| &train.stages),
        }
    }
}

impl RunFile {
    /// Reads and checks the file, and opens nothing else.
    pub fn read(path: &Location) -> Result<Self> {
        let text = path.read_text()?;
        Self::parse(&text, &path.absolute()?.parent()).map_err(|error| error.at(path))
    }

    /// Opens the datasets, which builds and caches their indexes.
    pub fn open(&self, progress: &dyn Progress) -> Result<Splits> {
        Ok(match &self.data {
            Data::Pretraining(options) => Splits::Pretraining(build_datasets(options, progress)?),
            Data::Packed(options) => Splits::Packed(options.open(progress)?.into()),
        })
    }

    /// The options of a loader for validation or test: the same batch sizes, in stored order.
    pub fn evaluation_loader(&self) -> LoaderOptions {
        let (evaluation, sampler) = (Some(true), SamplerKind::Single);
        LoaderOptions { evaluation, sampler, shuffle: None, seed: None, ..self.loader.clone() }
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
        let keys = to_table(&LoaderOptions::default());
        let keys = keys.keys().filter(|&key| key != "seed");
        let mut loader: Table = keys.filter_map(|key| table.shift_remove_entry(key)).collect();
        let data = if is_packed {
            // The training split is read in epochs even if it is the validation file of its job.
            loader.entry("evaluation").or_insert(false.into());
            let seed = table.shift_remove("seed");
            let mut packed = PackedOptions::parse(table, folder)?;
            // `seed` is the dataset's if the dataset shuffles, and otherwise the loader's.
            let is_blend = packed.paths[0].as_ref().map_or(Ok(false), PackedPaths::is_blend)?;
            let mut seed = Table::from_iter(seed.map(|seed| ("seed".to_owned(), seed)));
            if is_blend || packed.options.max_num_samples.is_some() {
                packed.options.seed = take(&mut seed, "seed")?.unwrap_or(packed.options.seed);
            }
            loader.extend(seed);
            Data::Packed(packed.into())
        } else {
            // TOML has no null, so the later splits are left off instead.
            if let Some(sizes) = table.get_mut("num_samples") {
                let mut given = sizes.as_array().cloned().unwrap_or_else(|| vec![sizes.clone()]);
                given.resize(given.len().max(SPLITS.len()), Value::Null);
                *sizes = given.into();
            }
            let base_folder = Some(folder.clone());
            Data::Pretraining(Box::new(PretrainingOptions { base_folder, ..read_table(table)? }))
        };
        Ok(Self { data, loader: read_table(loader)?, tensors })
    }
}

impl PackedOptions {
    fn parse(mut table: Table, folder: &Location) -> Result<Self> {
        table.shift_remove("kind");
        let mut by_split = match take(&mut table, "paths")? {
            Some(Value::Object(by_split)) => by_split,
            paths => Table::from_iter([(SPLITS[0].to_owned(), json!(paths))]),
        };
        let mut stages = take(&mut table, "stages")?;
        let paths = SPLITS.map(|split| {
            let (stages, base_folder) = (stages.take().unwrap_or_default(), Some(folder.clone()));
            let paths = by_split.shift_remove(split).filter(|paths| *paths != json!([]));
            paths.map(|paths| PackedPaths { paths, stages, base_folder })
        });
        if !by_split.is_empty() {
            let (found, known) = (names(by_split.keys()), names(SPLITS));
            return Err(Error::usage(format!("`paths` has {found}, and the splits are {known}")));
        }
        let tokenizer = take::<String>(&mut table, "tokenizer")?.map(|name| {
            let beside = folder.join(&name);
            if beside.exists() { beside.spelled() } else { name }
        });
        let mut options: BatchOptions = read_table(table)?;
        options.pack_metadata_file_path =
            options.pack_metadata_file_path.map(|path| folder.join(path.spelled()));
        Ok(Self { paths, tokenizer, options })
    }

    fn open(&self, progress: &dyn Progress) -> Result<[Option<PackedDataset>; 3]> {
        let mut options = self.options.clone();
        if let (None, Some(name)) = (options.eos_id, &self.tokenizer) {
            options.eos_id = Some(eos_id_of(name)?);
        }
        let mut datasets = [None, None, None];
        for (dataset, paths) in datasets.iter_mut().zip(&self.paths) {
            if let Some(paths) = paths {
                *dataset = Some(PackedDataset::open_paths(paths, &options, progress)?);
            }
            options.max_num_samples = None;
        }
        if let [Some(train), others @ ..] = &datasets {
            others.iter().flatten().try_for_each(|other| train.file().check_apart(other.file()))?;
        }
        Ok(datasets)
    }
}

fn read_table<T: Default + serde::Serialize + serde::de::DeserializeOwned>(
    table: Table,
) -> Result<T> {
    from_table(table).map_err(|error| match error.message().ends_with("is unknown") {
        true => error.with_hint("the keys are the arguments of the datasets and of `Loader`"),
        false => error,
    })
}

/// The training, validation and test datasets of a run. A split may have none.
pub enum Splits {
    /// The splits of a run over token files.
    Pretraining([Option<PretrainingDataset>; 3]),
    /// The splits of a run over packs.
    Packed(Box<[Option<PackedDataset>; 3]>),
}

impl Splits {
    /// The datasets, whatever their kind.
    pub fn datasets(&self) -> [Option<Arc<dyn Dataset>>; 3] {
        match self {
            Self::Pretraining(all) => all.clone().map(|it| Some(Arc::new(it?) as _)),
            Self::Packed(all) => all.clone().map(|it| Some(Arc::new(it?) as _)),
        }
    }
}

pub(crate) fn training_split<T>(dataset: Option<T>) -> Result<T> {
    dataset.ok_or_else(|| {
        Error::usage("the run has no training data")
            .with_hint("give training a path, a share of `split` and a `num_samples` above 0")
    })
}
