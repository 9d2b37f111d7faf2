//! Packed Parquet: one row for each pack, with columns of integer lists.
//!
//! The footer of ours holds the record, whose checksum covers all that comes before the footer,
//! and a seal: the hash of the footer itself, taken with zeros in the seal's place. Each page has
//! Parquet's own checksum too, so every read is checked.

mod column;
mod page;
mod positions;
mod read;
mod write;

use std::ops::Range;

use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataOptions, ParquetMetaDataReader};
use trainio_core::{Error, Result, catch_quietly};
use trainio_store::{Fingerprint, Source, Versioned};

use super::PackedRecord;

pub(super) use read::{Cursors, ParquetReader, Positions};
pub(super) use write::ParquetWriter;

pub(super) const MAGIC: &[u8] = b"PAR1";
const POSITIONS: &str = "position_ids";
const CREATED_BY: &str = "trainio";
const RECORD_KEY: &str = "trainio";
const SEAL_KEY: &str = "trainio.footer_checksum";
const BLANK_SEAL: &str = "00000000000000000000000000000000";

pub(super) fn read_record(source: &Source) -> Result<Option<PackedRecord>> {
    Ok(Footer::read(source)?.record)
}

struct Footer {
    metadata: ParquetMetaData,
    record: Option<PackedRecord>,
}

impl Footer {
    fn read(source: &Source) -> Result<Self> {
        Self::decode(source).map_err(|error| error.at(format!("`{}`", source.location())))
    }

    fn decode(source: &Source) -> Result<Self> {
        let end = source.num_bytes().saturating_sub(8);
        let length = match *source.read_range(end..source.num_bytes())? {
            [a, b, c, d, ref magic @ ..] if magic == MAGIC => u32::from_le_bytes([a, b, c, d]),
            _ => return Err(damaged("it does not end as Parquet does")),
        };
        let start = end.checked_sub(length.into());
        let start = start.ok_or_else(|| damaged("its footer is longer than the file"))?;
        let mut bytes = source.read_range(start..source.num_bytes())?;
        let encoded = &bytes[..length as usize];
        trainio_core::parquet_schema::check_depth(encoded).map_err(damaged)?;
        let metadata = guarded(|| {
            // Given the schema that was checked, the library passes over any second one.
            let schema = ParquetMetaDataReader::decode_schema(encoded)?;
            let options = ParquetMetaDataOptions::new().with_schema(schema);
            ParquetMetaDataReader::decode_metadata_with_options(encoded, Some(&options))
        })?;

        let about = metadata.file_metadata();
        let value = |key| {
            let pair = about.key_value_metadata()?.iter().find(|pair| pair.key == key)?;
            pair.value.as_deref()
        };
        // A program that rewrites the rows may carry the record over, where it is no longer true.
        if about.created_by() != Some(CREATED_BY) {
            return Ok(Self { metadata, record: None });
        }
        let is_sealed = seal_place(&bytes).is_some_and(|place| {
            bytes[place].copy_from_slice(BLANK_SEAL.as_bytes());
            value(SEAL_KEY) == Some(&Fingerprint::of(&bytes).to_string())
        });
        let Some(text) = value(RECORD_KEY).filter(|_| is_sealed) else {
            return Err(damaged("its footer does not match its checksum"));
        };
        let record = PackedRecord::from_json(text.as_bytes())?;
        if record.checksum.num_bytes != start {
            return Err(damaged("bytes were added or removed before its footer"));
        }
        Ok(Self { metadata, record: Some(record) })
    }
}

/// Where the seal is in an encoded footer: after its key, and two bytes of type and length.
fn seal_place(footer: &[u8]) -> Option<Range<usize>> {
    let start = memchr::memmem::rfind(footer, SEAL_KEY.as_bytes())? + SEAL_KEY.len() + 2;
    Some(start..start + BLANK_SEAL.len()).filter(|place| place.end <= footer.len())
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::bad_input(format!("the file is cut off or damaged: {cause}"))
        .with_hint("copy or write it again")
}

/// Runs the Parquet library on bytes that may be damaged, where it sometimes panics.
fn guarded<T>(read: impl FnOnce() -> Result<T, ParquetError>) -> Result<T> {
    let result =
        catch_quietly(read).ok_or_else(|| damaged("its contents contradict each other"))?;
    result.map_err(|cause| ours(cause).unwrap_or_else(damaged))
}

/// The error of ours that passed through the library, if that is what `cause` is.
fn ours(cause: ParquetError) -> Result<Error, String> {
    let ParquetError::External(inner) = cause else { return Err(cause.to_string()) };
    match inner.downcast::<std::io::Error>() {
        Ok(cause) => cause.downcast().map_err(|cause| cause.to_string()),
        Err(other) => Err(other.to_string()),
    }
}
