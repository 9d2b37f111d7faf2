//! What a loader needs from a dataset.

use serde_json::json;
use trainio_core::Result;
use trainio_corpus::packed::{self, Field, PackedDataset};
use trainio_datasets::{Dataset, Order, Values};

use crate::Identity;

/// A pure function from sample numbers to a batch.
pub trait Source: Clone + Send + Sync + 'static {
    /// The arrays of some samples.
    type Batch: Send + 'static;

    /// How many samples there are.
    fn num_samples(&self) -> u64;

    /// The tokens in a sample, by which a step schedule turns tokens into samples.
    fn seq_length(&self) -> Option<u64>;

    /// Whether the samples are in stored order, so that the loader makes epochs and shuffles them.
    /// Otherwise they are already the stream of a whole run.
    fn is_one_epoch(&self) -> bool;

    /// Whether this is a validation or test split.
    fn is_for_evaluation(&self) -> bool {
        false
    }

    /// Whether sample numbers mean what they mean in Megatron and NeMo.
    fn has_megatron_order(&self) -> bool {
        false
    }

    /// The given samples. `None` is a filler that has no loss.
    fn batch(&self, samples: &[Option<u64>]) -> Result<Self::Batch>;

    /// About how much memory a batch takes.
    fn num_bytes(batch: &Self::Batch) -> usize;

    /// Everything that decides the samples, and nothing that depends on a path.
    fn identity(&self) -> Identity;

    /// This source as the continuation of a saved one. A difference is refused by name.
    fn resumed(&self, saved: &Identity, _consumed: u64) -> Result<Self> {
        crate::state::check_same(saved, &self.identity())?;
        Ok(self.clone())
    }
}

impl Source for Dataset {
    type Batch = trainio_datasets::Batch;

    fn num_samples(&self) -> u64 {
        self.num_samples()
    }

    fn seq_length(&self) -> Option<u64> {
        Some(self.seq_length().into())
    }

    fn is_one_epoch(&self) -> bool {
        false
    }

    fn is_for_evaluation(&self) -> bool {
        self.identity().get("part").is_some_and(|part| part != "train")
    }

    fn has_megatron_order(&self) -> bool {
        self.order() == Order::Megatron
    }

    fn batch(&self, samples: &[Option<u64>]) -> Result<Self::Batch> {
        self.batch(samples)
    }

    fn num_bytes(batch: &Self::Batch) -> usize {
        let sizes = batch.arrays.iter().map(|array| match &array.values {
            Values::Bool(values) => size_of_val(&values[..]),
            Values::I16(values) => size_of_val(&values[..]),
            Values::I32(values) => size_of_val(&values[..]),
            Values::I64(values) => size_of_val(&values[..]),
            Values::F32(values) => size_of_val(&values[..]),
        });
        sizes.sum()
    }

    fn identity(&self) -> Identity {
        self.identity()
    }

    fn resumed(&self, saved: &Identity, consumed: u64) -> Result<Self> {
        self.resumed(saved, consumed)
    }
}

impl Source for PackedDataset {
    type Batch = packed::Batch;

    fn num_samples(&self) -> u64 {
        self.num_items()
    }

    fn seq_length(&self) -> Option<u64> {
        self.pack_size().or(self.file().record().map(|record| record.pack_size)).map(u64::from)
    }

    /// With `max_num_samples`, the dataset has made its own epochs.
    fn is_one_epoch(&self) -> bool {
        self.shuffle_seed().is_none()
    }

    /// With `max_num_samples`, the user has asked for epochs.
    fn is_for_evaluation(&self) -> bool {
        self.is_one_epoch() && self.file().is_validation()
    }

    fn batch(&self, samples: &[Option<u64>]) -> Result<Self::Batch> {
        const FILLER: i64 = -1;
        let index = |sample: &Option<u64>| sample.map_or(FILLER, |number| number as i64);
        self.batch(&samples.iter().map(index).collect::<Vec<_>>())
    }

    fn num_bytes(batch: &Self::Batch) -> usize {
        let sizes = batch.iter().map(|(_, field)| match field {
            Field::I64(array) => size_of_val(&array.values[..]),
            Field::I32(array) => size_of_val(&array.values[..]),
            Field::Bool(array) => size_of_val(&array.values[..]),
            _ => 0,
        });
        sizes.sum()
    }

    /// The style and padding of batches may change: the packs and their order stay the same.
    fn identity(&self) -> Identity {
        let mut identity = Identity::new();
        identity.insert("kind".into(), json!("packed"));
        identity.insert("num_packs".into(), json!(self.file().num_packs()));
        identity.insert("content".into(), json!(self.file().fingerprint()));
        if let Some(seed) = self.shuffle_seed() {
            identity.insert("seed".into(), json!(seed));
        }
        identity
    }
}
