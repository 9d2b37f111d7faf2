//! Packed fine-tuning files as a dataset.

mod blend;
mod collate;
mod hf;
mod measure;
mod megatron;
mod options;
mod sources;
mod stored;

use std::ops::Range;
use std::sync::Arc;

use trainio_core::display::redacted;
use trainio_core::{Error, Progress, Result, Sample, Task};
use trainio_store::{Location, Prefetch};
use trainio_token_files::packed::{BatchStyle, Pack, PackedFile};

use self::blend::Blended;
pub use self::blend::PackedPaths;
use self::collate::Collator;
pub use self::options::{BatchOptions, NemoRelease, eos_id_of};
use self::stored::Packs;
use crate::shuffled::out_of_range;
use crate::{
    Batch, Blend, Dataset, Identity, Provenance, Shuffled, SourceSummary, Traits, check_same,
};

/// The most packs in a blend, which keeps sums of positions within 64 bits.
const MAX_PACKS: u64 = 1 << 62;

/// Packs by number, and batches of them in any trainer's style. Clones are cheap.
#[derive(Clone)]
pub struct PackedDataset {
    all: Packs,
    order: PackOrder,
    length: u64,
    absolute: Arc<PackedPaths>,
}

#[derive(Clone)]
enum PackOrder {
    Files(Shuffled<Packs>),
    Blend(Blend<Shuffled<Packs>>),
}

impl PackedDataset {
    /// Opens packed files, globs of them or folders of Parquet, and reads them one after another.
    pub fn open(
        paths: &[impl AsRef<str>],
        options: &BatchOptions,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let file = PackedFile::open_with_progress(paths, progress)?;
        let name = Vec::from_iter(paths.iter().map(|path| redacted(path.as_ref()))).join(", ");
        let absolute = PackedPaths {
            paths: file.files().map(Location::spelled).collect(),
            ..PackedPaths::default()
        };
        let collator = Collator::new(&file, options)?.into();
        let all = Packs::new(name, file, collator);
        let epochs = Shuffled::epochs(all.clone(), options.max_num_samples, options.seed)?;
        Ok(Self {
            all,
            length: epochs.num_samples(),
            order: PackOrder::Files(epochs),
            absolute: absolute.into(),
        })
    }

    /// Like [`PackedDataset::open`], but paths with weights or stages are blended.
    pub fn open_paths(
        paths: &PackedPaths,
        options: &BatchOptions,
        progress: &dyn Progress,
    ) -> Result<Self> {
        if let Some(plain) = paths.plain()? {
            return Self::open(&plain, options, progress);
        } else if let Some(length) = options.max_num_samples.filter(|&it| it > MAX_PACKS) {
            return Err(Error::usage(format!("`max_num_samples` of {length} is too large")));
        }
        let Blended { all, blend, epoch_size, absolute } = paths.blend(options, progress)?;
        let length = options.max_num_samples.unwrap_or(epoch_size);
        Ok(Self { all, order: PackOrder::Blend(blend), length, absolute: absolute.into() })
    }

    /// The files that are read.
    pub fn file(&self) -> &PackedFile {
        &self.all.file
    }

    /// The paths that open the same dataset from any working folder.
    pub fn absolute_paths(&self) -> &PackedPaths {
        &self.absolute
    }

    /// Whether its packs are drawn from weighted sources.
    pub fn is_blend(&self) -> bool {
        matches!(self.order, PackOrder::Blend(_))
    }

    /// The names of the samples' sources. A batch's `source_ids` are indices into them.
    pub fn source_names(&self) -> &[String] {
        &self.all.collator.sources.names
    }

    /// The options that the dataset was opened with.
    pub fn options(&self) -> &BatchOptions {
        &self.all.collator.options
    }

    /// The style of items and batches.
    pub fn style(&self) -> BatchStyle {
        self.all.collator.style
    }

    /// What the samples are for.
    pub fn task(&self) -> Task {
        self.file().layout().task()
    }

    /// The most positions that a pack may take. Unpadded `hf` batches may have no limit.
    pub fn pack_size(&self) -> Option<u32> {
        self.all.collator.pack_size
    }

    /// Packs by Python index. A negative index counts from the end and gives a padding sample,
    /// because Megatron's samplers fill a last batch that way.
    pub fn items(&self, indices: &[i64]) -> Result<Vec<Sample>> {
        let number = |&index: &i64| {
            let number = if index < 0 { self.length } else { 0 }.checked_add_signed(index);
            number
                .filter(|&it| it < self.length)
                .ok_or_else(|| out_of_range(index.into(), self.length))
        };
        let mut items = self.read(&indices.iter().map(number).collect::<Result<Vec<_>>>()?)?;
        for (item, _) in items.iter_mut().zip(indices).filter(|(_, index)| **index < 0) {
            self.traits().make_padding(item);
        }
        Ok(items)
    }

    /// The keys of the lists that [`Self::item_of`] takes, in order.
    pub fn item_keys(&self) -> Vec<&'static str> {
        let sources = self.options().return_sources.then_some(sources::KEY);
        self.file().layout().item_keys(self.style()).into_iter().chain(sources).collect()
    }

    /// One of the [items](Self::items) as lists of numbers, with their keys.
    pub fn to_lists(&self, item: Sample) -> Result<Vec<(&'static str, Vec<i64>)>> {
        let sources = self.options().return_sources.then(|| sources::of(&item)).transpose()?;
        let mut lists = Pack::try_from(item)?.to_item(self.file().layout(), self.style());
        lists.extend(sources.map(|numbers| (sources::KEY, numbers)));
        Ok(lists)
    }

    /// The item with these lists under its [keys](Self::item_keys).
    pub fn item_of(&self, lists: &[&[i64]]) -> Result<Sample> {
        let num_own = lists.len().saturating_sub(self.options().return_sources.into());
        let (own, sources) = lists.split_at(num_own);
        let mut item = self.file().layout().pack_of_item(self.style(), own)?.into();
        sources.iter().for_each(|numbers| sources::set(&mut item, numbers.iter().copied()));
        Ok(item)
    }

    /// This dataset, resumed from one that had the identity `saved` and has served `num_consumed`
    /// packs. Any change that would alter those is refused.
    pub fn continuing(&self, saved: &Identity, num_consumed: u64) -> Result<Self> {
        let order = match &self.order {
            PackOrder::Files(_) => {
                check_same(saved, &self.identity()).map(|()| self.order.clone())?
            }
            PackOrder::Blend(blend) => PackOrder::Blend(blend.continuing(saved, num_consumed)?),
        };
        Ok(Self { order, ..self.clone() })
    }

    fn ordered(&self) -> &dyn Dataset {
        match &self.order {
            PackOrder::Files(files) => files,
            PackOrder::Blend(blend) => blend,
        }
    }
}

impl Dataset for PackedDataset {
    fn num_samples(&self) -> u64 {
        self.length
    }

    fn traits(&self) -> Traits {
        if !self.is_blend() {
            return self.ordered().traits();
        }
        let (files, is_endless) = (self.all.traits(), self.options().max_num_samples.is_none());
        let is_for_evaluation = is_endless && files.is_for_evaluation;
        Traits {
            is_one_epoch: false,
            is_endless,
            is_for_evaluation,
            trains_padding: false,
            ..files
        }
    }

    fn read(&self, numbers: &[u64]) -> Result<Vec<Sample>> {
        self.ordered().read(numbers)
    }

    fn collate(&self, samples: Vec<Sample>) -> Result<Batch> {
        self.all.collate(samples)
    }

    fn measure(&self, sample: Sample) -> Result<crate::Measure> {
        self.all.measure(sample)
    }

    fn prefetch(&self, numbers: &[u64]) -> Prefetch {
        self.ordered().prefetch(numbers)
    }

    fn provenance(&self, number: u64) -> Result<Provenance> {
        self.ordered().provenance(number)
    }

    fn summary(
        &self,
        numbers: Range<u64>,
        run_length: u64,
        progress: &dyn Progress,
    ) -> Result<Vec<SourceSummary>> {
        self.ordered().summary(numbers, run_length, progress)
    }

    fn identity(&self) -> Identity {
        self.ordered().identity()
    }

    fn resumed(&self, saved: &Identity, num_consumed: u64) -> Result<Option<Arc<dyn Dataset>>> {
        let resumed = self.continuing(saved, num_consumed)?;
        Ok(self.is_blend().then(|| Arc::new(resumed) as _))
    }
}
