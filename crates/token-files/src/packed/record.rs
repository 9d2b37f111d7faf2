//! The metadata that trainio stores with a packed file.

use std::io;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use trainio_core::{Error, Progress, Result};
use trainio_store::{Fingerprint, Hasher, Location, OpenFile, Staged, Versioned};

use super::{BatchStyle, Layout, OriginsRecord, Pack};

/// How a file was made. It is kept in Parquet's metadata, or beside a `.npy`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PackedRecord {
    /// The format of the file. The writer fills it in.
    pub layout: Layout,
    /// The most positions that a pack takes in the layout's batch style. The writer fills it in.
    pub pack_size: u32,
    /// The multiple to which each sample was padded, or 1.
    pub pad_multiple: u32,
    /// The token that pads samples and batches: the tokenizer's EOS.
    pub pad_id: Option<u32>,
    /// The tokenizer as the user named it.
    pub tokenizer_name: String,
    /// A hash of the parts of the tokenizer that determine its ids.
    pub tokenizer_fingerprint: Fingerprint,
    /// The largest id plus one, or 0 if it is not known.
    pub vocab_size: u32,
    /// A hash of everything that determined the packs: inputs, tokenizer and options.
    pub job: Fingerprint,
    /// The options of the job.
    pub options: Value,
    /// The inputs of the job.
    pub inputs: Value,
    /// The report of the job.
    pub report: Value,
    /// Whether this is the validation file or the training file of a job that wrote both.
    /// Older files lack it, so ask [`PackedRecord::validation_side`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub is_validation: Option<bool>,
    /// Totals and extremes of the packs. The writer fills them in.
    pub counts: PackCounts,
    /// The hash of the stored packs. The writer fills it in.
    pub checksum: Checksum,
    /// Where the samples came from. The writer fills it in. Version 1 has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origins: Option<OriginsRecord>,
}

impl Default for PackedRecord {
    fn default() -> Self {
        Self {
            layout: Layout::Nemo,
            pack_size: 0,
            pad_multiple: 1,
            pad_id: None,
            tokenizer_name: String::new(),
            tokenizer_fingerprint: Fingerprint(0),
            vocab_size: 0,
            job: Fingerprint(0),
            options: Value::Null,
            inputs: Value::Null,
            report: Value::Null,
            is_validation: None,
            counts: PackCounts::default(),
            checksum: Checksum { num_bytes: 0, fingerprint: Fingerprint(0) },
            origins: None,
        }
    }
}

impl Versioned for PackedRecord {
    const FORMAT: &'static str = "trainio.packed";
    const VERSION: u32 = 2;
}

impl PackedRecord {
    /// The sidecar file that holds the metadata of a `.npy`.
    pub fn sidecar(file: &Location) -> Location {
        file.with_suffix(".trainio.json")
    }

    /// True for the validation file of a job, and false for its training file. `None` if the job
    /// made no validation split.
    pub fn validation_side(&self) -> Option<bool> {
        if self.is_validation.is_some() {
            return self.is_validation;
        }
        // An older file has the totals of both splits, and its own counts match one of them.
        let valid = self.report.get("valid").filter(|valid| valid.is_object())?;
        let PackCounts { num_samples, num_packs, num_trained_tokens, .. } = self.counts;
        let is_own = |totals: &Value| {
            totals["num_samples"] == num_samples
                && totals["num_packs"] == num_packs
                && totals["num_trained_tokens"] == num_trained_tokens
        };
        if is_own(valid) != is_own(&self.report) {
            return Some(is_own(valid));
        }
        // If the counts are ambiguous, the split is recovered from the job's fingerprint.
        let inputs: Vec<_> = self.inputs.as_array()?.iter().map(|it| &it["fingerprint"]).collect();
        [false, true].into_iter().find(|side| {
            let job = json!([inputs, self.tokenizer_fingerprint, self.options, side]);
            Fingerprint::of_json(&job) == self.job
        })
    }

    /// The content hash of each input file that is not empty. A pipe has none.
    pub(super) fn input_fingerprints(&self) -> impl Iterator<Item = &str> {
        let inputs = self.inputs.as_array().into_iter().flatten();
        inputs.filter(|it| it["num_bytes"] != 0).filter_map(|it| it["fingerprint"].as_str())
    }
}

/// The size and the hash of a part of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checksum {
    /// How many bytes are covered.
    pub num_bytes: u64,
    /// Their hash.
    pub fingerprint: Fingerprint,
}

impl Checksum {
    pub(super) fn of_written(staged: &Staged) -> Self {
        Self { num_bytes: staged.num_bytes(), fingerprint: staged.fingerprint() }
    }

    /// Whether the bytes of `source` from `offset` on have this hash.
    pub(super) fn matches_from(
        &self,
        offset: u64,
        source: &OpenFile,
        progress: &dyn Progress,
    ) -> Result<bool> {
        const BLOCK_BYTES: u64 = 4 << 20;
        let end = offset.saturating_add(self.num_bytes);
        if end > source.num_bytes() {
            return Ok(false);
        }
        let mut hasher = Hasher::new();
        for start in (offset..end).step_by(BLOCK_BYTES as usize) {
            let block = source.reader(start..end.min(start + BLOCK_BYTES));
            let copied = io::copy(&mut io::BufReader::with_capacity(1 << 17, block), &mut hasher);
            progress
                .advance(copied.map_err(|cause| Error::io("read", source.location(), cause))?)?;
        }
        Ok(hasher.finish() == self.fingerprint)
    }
}

/// Totals and extremes over packs. All are 0 while there is no pack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PackCounts {
    /// Packs.
    pub num_packs: u64,
    /// Samples in all packs. A preference pair counts once.
    pub num_samples: u64,
    /// Stored tokens, with any padding inside samples.
    pub num_tokens: u64,
    /// Tokens that are targets.
    pub num_trained_tokens: u64,
    /// Labelled replies that are good ones.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub num_desirable: u64,
    /// The tokens of the longest sample, or of the longest side of a pair.
    pub max_sample_tokens: u32,
    /// The most samples in one pack.
    pub max_samples_per_pack: u32,
    /// The fewest and the most tokens in one pack.
    pub pack_tokens: [u32; 2],
    /// Like `pack_tokens`, minus one token for each sample of the pack.
    pub shifted_pack_tokens: [u32; 2],
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

impl PackCounts {
    /// Counts one more pack.
    pub fn add(&mut self, pack: &Pack) {
        self.merge(&Self {
            num_packs: 1,
            num_samples: pack.num_samples() as u64,
            num_tokens: pack.ids().len() as u64,
            num_trained_tokens: pack.trained().iter().copied().map(u32::from).sum::<u32>().into(),
            num_desirable: pack.desirable().iter().copied().map(u64::from).sum(),
            max_sample_tokens: pack.sequence_lengths().max().unwrap_or(0),
            max_samples_per_pack: pack.num_samples() as u32,
            pack_tokens: [pack.cost(BatchStyle::Hf); 2],
            shifted_pack_tokens: [pack.cost(BatchStyle::Nemo); 2],
        });
    }

    /// Counts the packs of `other` too.
    pub fn merge(&mut self, other: &Self) {
        if self.num_packs == 0 {
            *self = *other;
        } else if other.num_packs > 0 {
            let widen = |a: [u32; 2], b: [u32; 2]| [a[0].min(b[0]), a[1].max(b[1])];
            // Counts read from a file can be anything, so the sums saturate.
            self.num_packs = self.num_packs.saturating_add(other.num_packs);
            self.num_samples = self.num_samples.saturating_add(other.num_samples);
            self.num_tokens = self.num_tokens.saturating_add(other.num_tokens);
            self.num_trained_tokens =
                self.num_trained_tokens.saturating_add(other.num_trained_tokens);
            self.num_desirable = self.num_desirable.saturating_add(other.num_desirable);
            self.max_sample_tokens = self.max_sample_tokens.max(other.max_sample_tokens);
            self.max_samples_per_pack = self.max_samples_per_pack.max(other.max_samples_per_pack);
            self.pack_tokens = widen(self.pack_tokens, other.pack_tokens);
            self.shifted_pack_tokens = widen(self.shifted_pack_tokens, other.shifted_pack_tokens);
        }
    }

    /// The least and the greatest [`Pack::cost`].
    pub fn pack_costs(&self, style: BatchStyle) -> [u32; 2] {
        if style.is_shifted() { self.shifted_pack_tokens } else { self.pack_tokens }
    }

    /// The sum of all [`Pack::cost`]s.
    pub fn total_cost(&self, style: BatchStyle) -> u64 {
        self.num_tokens.saturating_sub(if style.is_shifted() { self.num_samples } else { 0 })
    }
}
