//! Packed Parquet: one row for each pack, with columns of integer lists.
//!
//! trainio's footer holds the [`PackedRecord`], whose checksum covers all row groups, and
//! a checksum of the footer itself, computed with that field set to zeros. Each page has
//! Parquet's own checksum too, so every read is checked.

mod column;
mod inferred;
mod page;
mod page_table;
mod prompts;
mod read;
mod write;

use std::ops::Range;

use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataOptions, ParquetMetaDataReader};
use trainio_core::{Error, Result};
use trainio_store::{Fingerprint, OpenFile, Versioned};

use super::PackedRecord;

pub(super) use page::Page;
pub(super) use prompts::PromptWriter;
pub(super) use read::{Cursors, ParquetReader, Positions};
pub(super) use write::ParquetWriter;

pub(super) const MAGIC: &[u8] = b"PAR1";
const POSITIONS: &str = "position_ids";
const CREATED_BY: &str = "trainio";
const RECORD_KEY: &str = "trainio";
const CHECKSUM_KEY: &str = "trainio.footer_checksum";
const BLANK_CHECKSUM: &str = "00000000000000000000000000000000";

pub(super) fn read_record(source: &OpenFile) -> Result<Option<PackedRecord>> {
    Ok(Footer::read(source)?.record)
}

pub(super) fn has_packed_columns(source: &OpenFile) -> Result<bool> {
    Ok(read::choose_columns(&Footer::read(source)?).is_ok())
}

struct Footer {
    metadata: ParquetMetaData,
    record: Option<PackedRecord>,
}

impl Footer {
    fn read(source: &OpenFile) -> Result<Self> {
        Self::decode(source).map_err(|error| error.at(format!("`{}`", source.location())))
    }

    fn decode(source: &OpenFile) -> Result<Self> {
        let end = source.num_bytes().saturating_sub(8);
        let length = match *source.read_range(end..source.num_bytes())? {
            [a, b, c, d, ref magic @ ..] if magic == MAGIC => u32::from_le_bytes([a, b, c, d]),
            _ => return Err(damaged("it does not end as Parquet does")),
        };
        let start = end.checked_sub(length.into());
        let start = start.ok_or_else(|| damaged("its footer is longer than the file"))?;
        let mut bytes = source.read_range(start..source.num_bytes())?;
        let encoded = &bytes[..length as usize];
        trainio_parquet::check_depth(encoded).map_err(damaged)?;
        let metadata = guarded(|| {
            // Passing the checked schema makes the library skip any second schema in the footer.
            let schema = ParquetMetaDataReader::decode_schema(encoded)?;
            let options = ParquetMetaDataOptions::new().with_schema(schema);
            ParquetMetaDataReader::decode_metadata_with_options(encoded, Some(&options))
        })?;

        let about = metadata.file_metadata();
        let value = |key| {
            let pair = about.key_value_metadata()?.iter().find(|pair| pair.key == key)?;
            pair.value.as_deref()
        };
        // A program that rewrites the rows may copy trainio's metadata, which is then out of date.
        if about.created_by() != Some(CREATED_BY) {
            return Ok(Self { metadata, record: None });
        }
        let is_intact = checksum_range(&bytes).is_some_and(|range| {
            bytes[range].copy_from_slice(BLANK_CHECKSUM.as_bytes());
            value(CHECKSUM_KEY) == Some(&Fingerprint::of(&bytes).to_string())
        });
        let Some(text) = value(RECORD_KEY).filter(|_| is_intact) else {
            return Err(damaged("its footer does not match its checksum"));
        };
        let record = PackedRecord::from_json(text.as_bytes())?;
        let origin_bytes = record.origins.as_ref().map_or(0, |it| it.table.num_bytes);
        if record.checksum.num_bytes.saturating_add(origin_bytes) != start {
            return Err(damaged("bytes were added or removed before its footer"));
        }
        Ok(Self { metadata, record: Some(record) })
    }
}

/// Where the checksum is in an encoded footer: after its key and two bytes of type and length.
fn checksum_range(footer: &[u8]) -> Option<Range<usize>> {
    let start = memchr::memmem::rfind(footer, CHECKSUM_KEY.as_bytes())? + CHECKSUM_KEY.len() + 2;
    Some(start..start + BLANK_CHECKSUM.len()).filter(|range| range.end <= footer.len())
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::bad_input(format!("the file is cut off or damaged: {cause}"))
        .with_hint("copy or write it again")
}

/// Runs the Parquet library on bytes that may be damaged, where it sometimes panics.
fn guarded<T>(read: impl FnOnce() -> Result<T, ParquetError>) -> Result<T> {
    trainio_parquet::guarded(read, |cause| damaged(cause))
}
