//! A packed file as a trainer sees it: items in an order, and batches in a style.

use std::sync::Arc;

use trainio_core::display::counted;
use trainio_core::{Error, ErrorKind, Result};
use trainio_shuffle::NumpyRandom;

use super::collate::Collator;
use super::{Batch, BatchOptions, Format, Pack, PackedFile};

/// Items by number, and batches of them. Clones are cheap, and any thread may use one.
#[derive(Clone)]
pub struct PackedDataset {
    file: PackedFile,
    collator: Collator,
    /// With `max_num_samples`, the pack of each item.
    order: Option<Arc<Vec<u32>>>,
    seed: u32,
}

impl PackedDataset {
    /// Settles `options` against the file's record.
    pub fn new(file: PackedFile, options: &BatchOptions) -> Result<Self> {
        let collator = Collator::new(&file, options)?;
        let shuffle = |num_items| shuffled_epochs(file.num_packs(), num_items, options.seed);
        let order = options.max_num_samples.map(shuffle).transpose()?.map(Arc::new);
        Ok(Self { file, collator, order, seed: options.seed })
    }

    /// The file that is read.
    pub fn file(&self) -> &PackedFile {
        &self.file
    }

    /// The style of items and batches.
    pub fn style(&self) -> Format {
        self.collator.style
    }

    /// The most places that a pack may take. Only unpadded `hf` batches can do without a limit.
    pub fn pack_size(&self) -> Option<u32> {
        self.collator.pack_size
    }

    /// The number of items: `max_num_samples` if it is set, else the number of packs.
    pub fn num_items(&self) -> u64 {
        self.order.as_ref().map_or(self.file.num_packs(), |order| order.len() as u64)
    }

    /// The seed of the items' order, if `max_num_samples` has shuffled them.
    pub fn shuffle_seed(&self) -> Option<u32> {
        self.order.as_ref().map(|_| self.seed)
    }

    /// The pack behind an item, which must be below [`Self::num_items`].
    pub fn pack_number(&self, item: u64) -> u64 {
        self.order.as_ref().map_or(item, |order| order[item as usize].into())
    }

    /// An item. A negative index counts from the end and gives filler, in which nothing is trained:
    /// Megatron's samplers pad a last batch that way.
    pub fn item(&self, index: i64) -> Result<Pack> {
        let num_items = self.num_items();
        let number =
            if index < 0 { num_items.checked_add_signed(index) } else { Some(index as u64) };
        let Some(number) = number.filter(|&number| number < num_items) else {
            let items = counted(num_items, "item");
            return Err(Error::new(
                ErrorKind::OutOfRange,
                format!("index {index} is outside {items}"),
            ));
        };
        // NeMo looks at the sign only after the index has been mapped.
        let loses_sign = self.order.is_some() && self.collator.copies_nemo();
        let mut pack = self.file.pack(self.pack_number(number))?;
        self.collator.set_targets(&mut pack, index < 0 && !loses_sign);
        Ok(pack)
    }

    /// One batch of items, by index.
    pub fn batch(&self, indices: &[i64]) -> Result<Batch> {
        self.collate(&indices.iter().map(|&index| self.item(index)).collect::<Result<Vec<_>>>()?)
    }

    /// One batch of packs.
    pub fn collate(&self, packs: &[Pack]) -> Result<Batch> {
        self.collator.collate(packs)
    }
}

/// NeMo's order: each epoch is a fresh shuffle by NumPy's legacy generator.
fn shuffled_epochs(num_packs: u64, num_items: u64, seed: u32) -> Result<Vec<u32>> {
    let Some(epoch) = u32::try_from(num_packs).ok().filter(|&epoch| epoch > 0) else {
        return Err(Error::bad_input(format!(
            "cannot draw `max_num_samples` from {num_packs} packs"
        )));
    };
    let mut order = Vec::new();
    if num_items > u32::MAX.into() || order.try_reserve_exact(num_items as usize).is_err() {
        return Err(Error::usage(format!("`max_num_samples` of {num_items} is too large")));
    }
    let mut random = NumpyRandom::new(seed);
    while let missing @ 1.. = num_items as usize - order.len() {
        order.extend(random.permutation(epoch).into_iter().take(missing));
    }
    Ok(order)
}
