//! The sidecar, `PREFIX.trainio.json`, holds the metadata that Megatron's format has no room for.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use trainio_core::display::grouped;
use trainio_core::{Error, Result};
use trainio_store::{Fingerprint, Hasher, Mark, OpenFile, Versioned};

use super::{Counts, FileNames, TokenType};

/// The metadata of a token file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenRecord {
    /// The version of trainio that wrote it.
    pub trainio: String,
    /// How a token is stored.
    pub dtype: TokenType,
    /// How much it holds.
    #[serde(flatten)]
    pub counts: Counts,
    /// The size and checksum of the `.bin`.
    pub bin: Mark,
    /// The size and checksum of the `.idx`.
    pub idx: Mark,
    /// A hash of a few blocks of both files, which opening uses to check that they match.
    pub sample: Fingerprint,
    /// The tokenizer that made the ids, if it is known.
    pub tokenizer: Option<TokenizerRecord>,
    /// The options, inputs and totals of the job that wrote it, in that job's own terms.
    pub job: serde_json::Value,
}

impl Versioned for TokenRecord {
    const FORMAT: &'static str = "trainio.tokens";
    const VERSION: u32 = 1;
}

/// The tokenizer that made a token file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenizerRecord {
    /// The Hub name, folder or file that it was loaded from.
    pub name: String,
    /// The hash of the content that decides its ids.
    pub fingerprint: Fingerprint,
    /// Its largest id plus one.
    pub vocab_size: u32,
    /// The id at the end of each document, if one was appended.
    pub eod_id: Option<u32>,
    /// The other options needed to load it again.
    #[serde(default, skip_serializing_if = "serde_json::Value::is_null")]
    pub load_options: serde_json::Value,
}

impl TokenRecord {
    /// Reads the sidecar of `names`, if there is one, without checking that it matches the files.
    pub(super) fn read(names: &FileNames) -> Result<Option<Self>> {
        if !names.record.try_exists()? {
            return Ok(None);
        }
        let record = Self::from_json(&names.record.read()?);
        record.map(Some).map_err(|error| match error.hint() {
            Some(_) => error.at(&names.record),
            None => error.at(&names.record).with_hint("copy it again, or delete it to do without"),
        })
    }

    /// Checks, in constant time, that this sidecar was written with `bin` and `idx`.
    pub(super) fn check_matches(
        &self,
        names: &FileNames,
        bin: &OpenFile,
        idx: &OpenFile,
    ) -> Result<()> {
        let resized = [(bin, self.bin), (idx, self.idx)]
            .into_iter()
            .find(|(source, mark)| source.num_bytes() != mark.num_bytes);
        let cause = match resized {
            Some((source, mark)) => {
                let [found, recorded] = [source.num_bytes(), mark.num_bytes].map(grouped);
                format!("`{}` has {found} bytes, not {recorded}", source.location())
            }
            None if sample_hash(bin, idx)? != self.sample => "their content differs".to_owned(),
            None => return Ok(()),
        };
        Err(Error::bad_input(format!("`{}` does not describe its files: {cause}", names.record))
            .with_hint(
                "if another program rewrote them, delete the `.trainio.json`; otherwise they are \
                 damaged, so copy or write them again",
            ))
    }
}

/// The value of [`TokenRecord::sample`].
pub(super) fn sample_hash(bin: &OpenFile, idx: &OpenFile) -> Result<Fingerprint> {
    let mut hasher = Hasher::new();
    let blocks = || {
        let blocks = |source: &OpenFile| spaced_blocks(source.num_bytes(), 8, 4 << 10);
        [bin, idx].into_iter().flat_map(move |source| blocks(source).map(move |it| (source, it)))
    };
    OpenFile::prefetch(blocks())?;
    for (source, block) in blocks() {
        hasher.update(&source.read_range(block)?);
    }
    Ok(hasher.finish())
}

/// Evenly spaced blocks of a file, the first and last among them, or all of a small file.
pub fn spaced_blocks(
    file_bytes: u64,
    num_blocks: u64,
    block_bytes: u64,
) -> impl Iterator<Item = Range<u64>> {
    let is_small = file_bytes <= num_blocks * block_bytes;
    let (num_blocks, block_bytes) =
        if is_small { (1, file_bytes) } else { (num_blocks, block_bytes) };
    (0..num_blocks).map(move |block| {
        let last_start = u128::from(file_bytes - block_bytes);
        let start = (last_start * u128::from(block) / u128::from(num_blocks - 1).max(1)) as u64;
        start..start + block_bytes
    })
}
