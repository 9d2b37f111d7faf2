//! NeMo's `.npy`: a NumPy header, then one pickle of an array that holds a dict for each pack.
//!
//! Ours end with an index, so that they open without a scan. It is a `bytes` object that the
//! pickle discards just before it stops, so NumPy never notices it:
//!
//! ```text
//! entries     two u64 for every pack: where it starts, and the low half of its hash
//! end         u64: where the last pack ends
//! num_packs   u64
//! checksum    u128: the hash of all bytes before it, which also ties the sidecar to this file
//! ENDING      the index's name and version, then the pickle's POP and STOP
//! ```

mod read;
mod write;

use trainio_core::{Error, Result};
use trainio_store::{Fingerprint, Source, Versioned};

use super::{Checksum, PackedRecord};

pub(super) use read::NpyReader;
pub(super) use write::NpyWriter;

const MAGIC: &[u8] = b"\x93NUMPY";
const ENDING: &[u8] = b"trainio.index.v10.";
/// The bytes from the checksum to the end of the file.
const SEAL_BYTES: u64 = 16 + ENDING.len() as u64;
const KEYS: [&str; 3] = ["input_ids", "loss_mask", "seq_start_id"];

/// What the index holds to check the bytes of one pack.
fn pack_hash(bytes: &[u8]) -> u64 {
    Fingerprint::of(bytes).0 as u64
}

pub(super) fn is_npy(source: &Source) -> Result<bool> {
    Ok(source.read_range(0..source.num_bytes().min(MAGIC.len() as u64))? == MAGIC)
}

/// The checksum at the end of a file of ours.
fn read_checksum(source: &Source) -> Result<Option<Checksum>> {
    let Some(num_bytes) = source.num_bytes().checked_sub(SEAL_BYTES) else { return Ok(None) };
    let seal = source.read_range(num_bytes..source.num_bytes())?;
    let digits = seal.strip_suffix(ENDING).and_then(|digits| digits.try_into().ok());
    Ok(digits.map(|digits| Checksum {
        num_bytes,
        fingerprint: Fingerprint(u128::from_le_bytes(digits)),
    }))
}

/// The record in the sidecar, if there is one. It must be that of this very file.
pub(super) fn read_record(source: &Source) -> Result<Option<PackedRecord>> {
    let file = source.location();
    let sidecar = PackedRecord::sidecar(file);
    if !sidecar.try_exists()? {
        return Ok(None);
    }
    let record = PackedRecord::from_json(&sidecar.read()?);
    let record = record.map_err(|error| error.at(format!("`{sidecar}`")))?;
    if read_checksum(source)? != Some(record.checksum) {
        return Err(Error::bad_input(format!(
            "`{sidecar}` does not describe `{file}`, which was replaced or damaged since"
        ))
        .with_hint("pack again; or, if another program wrote the packs, delete the sidecar"));
    }
    Ok(Some(record))
}
