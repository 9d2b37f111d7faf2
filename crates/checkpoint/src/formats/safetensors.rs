//! safetensors: the length of a JSON header, the header, then the tensors with no gaps.
//!
//! The safetensors crate is not used, because it needs whole files and tensors as slices in memory,
//! while trainio reads byte ranges from any store.

use std::cmp::Reverse;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use trainio_core::{Error, Progress, Result};

use crate::blob::Blob;
use crate::damage::damaged;
use crate::output::Sink;
use crate::{Dtype, Tensor};

/// The limit of the safetensors library.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const METADATA: &str = "__metadata__";

pub(crate) type Metadata = Map<String, Value>;

#[derive(Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: (u64, u64),
}

/// The tensors in the order of their data.
pub(crate) fn read(blob: &Blob) -> Result<(Vec<(String, Tensor)>, Metadata)> {
    let (tensors, metadata) = read_unchecked(blob)?;
    super::safetensors_shards::refuse_share(blob, &metadata)?;
    Ok((tensors, metadata))
}

/// [`read`], even if the tensors are only one rank's shards.
pub(crate) fn read_unchecked(blob: &Blob) -> Result<(Vec<(String, Tensor)>, Metadata)> {
    let broken = |cause: &dyn std::fmt::Display| damaged(&blob.name, cause);
    let mut length = [0; 8];
    blob.read_into(0, &mut length)?;
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES {
        return Err(broken(&format!("its header claims {length} bytes")));
    }
    let header = blob.slice(8, length)?.read_all()?;
    let mut header: Metadata = serde_json::from_slice(&header).map_err(|it| broken(&it))?;
    let metadata = header.shift_remove(METADATA).and_then(|it| it.as_object().cloned());
    let metadata = metadata.unwrap_or_default();

    let parse = |(name, entry): (String, Value)| match Entry::deserialize(entry) {
        Ok(entry) => Ok((name, entry)),
        Err(cause) => Err(broken(&format!("`{name}`: {cause}"))),
    };
    let mut entries = header.into_iter().map(parse).collect::<Result<Vec<_>>>()?;
    entries.sort_by_key(|(_, entry)| entry.data_offsets);
    let (mut tensors, mut position) = (Vec::new(), 0);
    for (name, Entry { dtype, mut shape, data_offsets: (start, end) }) in entries {
        if start != position || end < start {
            let cause =
                format!("`{name}` has bytes {start} to {end}, but should start at {position}");
            return Err(broken(&cause));
        }
        let Some(dtype) = Dtype::all().find(|it| it.safetensors_name() == Some(&dtype)) else {
            return Err(super::not_read(&blob.name, &format!("a file with `{name}` in {dtype}")));
        };
        if let Some(last) = shape.last_mut().filter(|it| dtype == Dtype::F4_PAIR && **it % 2 == 0) {
            *last /= 2;
        }
        let tensor = Tensor::dense(dtype, &shape, blob.slice(8 + length + start, end - start)?);
        tensors.push((name.clone(), tensor.map_err(|it| broken(&it.at(format!("`{name}`"))))?));
        position = end;
    }
    match blob.len - (8 + length + position) {
        0 => Ok((tensors, metadata)),
        surplus => Err(broken(&format!("{surplus} bytes follow its last tensor"))),
    }
}

pub(crate) fn write(
    tensors: &[(String, Tensor)],
    metadata: &Metadata,
    out: &mut dyn Sink,
    progress: &dyn Progress,
) -> Result<()> {
    // Tensors with the widest dtype come first, so that every tensor is aligned.
    let mut tensors: Vec<_> = tensors.iter().collect();
    tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().size()));
    let mut metadata = metadata.clone();
    metadata.entry("format").or_insert("pt".into());
    let mut header = Metadata::from_iter([(METADATA.to_owned(), metadata.into())]);
    let mut end = 0;
    for (name, tensor) in &tensors {
        let mut shape = tensor.shape().to_vec();
        let is_paired = tensor.dtype() == Dtype::F4_PAIR;
        let can_hold = name != METADATA && !(is_paired && shape.is_empty());
        let dtype = tensor.dtype().safetensors_name().filter(|_| can_hold).ok_or_else(|| {
            Error::unsupported(format!("safetensors cannot hold `{name}`, which is {tensor}"))
                .with_hint("convert to torch or dcp, or select another part")
        })?;
        shape.last_mut().into_iter().for_each(|last| *last <<= u8::from(is_paired));
        let offsets = [end, end + tensor.num_bytes()];
        header
            .insert(name.clone(), json!({"dtype": dtype, "shape": shape, "data_offsets": offsets}));
        end = offsets[1];
    }
    let mut header = Value::from(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    if header.len() as u64 > MAX_HEADER_BYTES {
        return Err(Error::unsupported("there are too many tensors for one safetensors file")
            .with_hint("convert to a folder, with a smaller `--max-shard-size`"));
    }
    out.append(&(header.len() as u64).to_le_bytes())?;
    out.append(&header)?;
    tensors.iter().try_for_each(|(_, tensor)| tensor.stream(progress, |block| out.append(block)))
}
