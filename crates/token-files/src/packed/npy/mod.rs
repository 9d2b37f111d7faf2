//! NeMo's `.npy`: a NumPy header, then one pickle of an array that holds a dict for each pack.
//!
//! trainio's files end with an index, so that they open without a scan. It is a `bytes` object that
//! the pickle discards just before it stops, so NumPy never notices it:
//!
//! ```text
//! entries     two u64 for every pack: where it starts, and the low half of its hash
//! end         u64: where the last pack ends
//! num_packs   u64
//! checksum    u128: the hash of all bytes before it, which also ties the sidecar to this file
//! ENDING      the index's name and version, then the pickle's POP and STOP
//! ```
//!
//! The table of origins comes after the pickle, then its start as a u64, and `ORIGINS_ENDING`.

mod read;
mod write;

use trainio_core::{Error, Result};
use trainio_store::{Fingerprint, OpenFile, Versioned};

use super::{Checksum, PackedRecord};

pub(super) use read::NpyReader;
pub(super) use write::NpyWriter;

const MAGIC: &[u8] = b"\x93NUMPY";
const ENDING: &[u8] = b"trainio.index.v10.";
const ORIGINS_ENDING: &[u8; 18] = b"trainio.origins.v1";
/// The bytes from the checksum to the end of the pickle.
const TRAILER_BYTES: u64 = 16 + ENDING.len() as u64;
const KEYS: [&str; 3] = ["input_ids", "loss_mask", "seq_start_id"];

/// The hash of one pack's bytes, as stored in the index.
fn pack_hash(bytes: &[u8]) -> u64 {
    Fingerprint::of(bytes).0 as u64
}

pub(super) fn is_npy(source: &OpenFile) -> Result<bool> {
    Ok(source.read_range(0..source.num_bytes().min(MAGIC.len() as u64))? == MAGIC)
}

/// The checksum at the end of the file, if trainio wrote it.
fn read_checksum(source: &OpenFile) -> Result<Option<Checksum>> {
    let size = source.num_bytes();
    let last = source.read_range(size.saturating_sub(8 + ORIGINS_ENDING.len() as u64)..size)?;
    let origins_start = last.strip_suffix(ORIGINS_ENDING).and_then(|it| it.try_into().ok());
    let end = origins_start.map_or(size, u64::from_le_bytes).min(size);
    let Some(num_bytes) = end.checked_sub(TRAILER_BYTES) else { return Ok(None) };
    let trailer = source.read_range(num_bytes..end)?;
    let digits = trailer.strip_suffix(ENDING).and_then(|digits| digits.try_into().ok());
    Ok(digits.map(|digits| Checksum {
        num_bytes,
        fingerprint: Fingerprint(u128::from_le_bytes(digits)),
    }))
}

/// Reads the sidecar, if there is one. Fails if it describes a different file.
pub(super) fn read_record(source: &OpenFile) -> Result<Option<PackedRecord>> {
    let file = source.location();
    let sidecar = PackedRecord::sidecar(file);
    if !sidecar.try_exists()? {
        return Ok(None);
    }
    let record = PackedRecord::from_json(&sidecar.read()?);
    let record = record.map_err(|error| error.at(format!("`{sidecar}`")))?;
    if read_checksum(source)? != Some(record.checksum) {
        return Err(Error::bad_input(format!(
            "`{sidecar}` does not describe `{file}`, which was cut off, replaced or damaged since"
        ))
        .with_hint("pack again; or, if another program wrote the packs, delete the sidecar"));
    }
    Ok(Some(record))
}
