//! Reads torch's zip and legacy formats, without reading any tensor data.

use std::collections::HashMap;

use trainio_core::{Error, ErrorKind, Result};
use trainio_pickle::{Op, OpReader, Pickle, Value};
use zip::read::{ArchiveOffset, Config};
use zip::result::ZipError;
use zip::{CompressionMethod, ZipArchive};

use crate::Node;
use crate::blob::Blob;
use crate::damage::damaged;
use crate::formats::not_read;
use crate::formats::pickled::{self, Budget, Shares, StorageId};

pub(crate) fn read_zip(blob: &Blob, budget: &mut Budget) -> Result<Node> {
    read_zip_with(blob, budget, None)
}

/// [`read_zip`], with `shares` as in [`pickled::tree_with`].
pub(crate) fn read_zip_with(
    blob: &Blob,
    budget: &mut Budget,
    shares: Option<&mut Shares>,
) -> Result<Node> {
    let members = members(blob)?;
    // Zip members may overlap, so the same stored bytes could expand any number of times.
    let expanded = members.values().try_for_each(|member| budget.spend_on_expanding(member));
    expanded.map_err(|error| error.at(format!("`{}`", blob.name)))?;
    if members.contains_key("constants.pkl") {
        return Err(not_read(&blob.name, "a TorchScript archive"));
    }
    let Some(pickle) = members.get("data.pkl") else {
        return Err(not_read(&blob.name, "a zip archive that `torch.save` did not write"));
    };
    if members.get("byteorder").map(|it| it.head(3)).transpose()?.is_some_and(|it| it == b"big") {
        return Err(not_read(&blob.name, "from a big-endian machine"));
    }
    let (bytes, stored_len) = (pickle.read_all()?, pickle.num_stored());
    let storage = |id: &StorageId| match members.get(&format!("data/{}", id.key)) {
        Some(member) if member.len == id.num_bytes => Ok(member.clone()),
        Some(member) => Err(wrong_size(id, member.len)),
        None => Err(Error::bad_input(format!("storage `{}` is missing", id.key))),
    };
    let tree = Pickle::load(&bytes)
        .and_then(|it| pickled::tree_with((&it, stored_len), it.root(), &storage, budget, shares));
    tree.map_err(|error| error.at(format!("`{}`", blob.name)))
}

fn wrong_size(id: &StorageId, found: u64) -> Error {
    Error::bad_input(format!("storage `{}` has {found} bytes, not {}", id.key, id.num_bytes))
}

/// The members by their names below the top folder.
fn members(blob: &Blob) -> Result<HashMap<String, Blob>> {
    let broken = |cause| match cause {
        ZipError::Io(cause) => cause.downcast().unwrap_or_else(|it| damaged(&blob.name, it)),
        _ => damaged(&blob.name, cause),
    };
    // On a truncated file, the zip crate would search the whole file backwards for the directory,
    // and could find a zip inside a tensor's data.
    let tail_start = blob.len.saturating_sub(1 << 16);
    let has_end = |start: u64| -> Result<bool> {
        let tail = blob.slice(start, blob.len - start)?.read_all()?;
        Ok(tail.windows(4).any(|it| it == b"PK\x05\x06"))
    };
    if !has_end(blob.len.saturating_sub(22))? && !has_end(tail_start)? {
        return Err(damaged(&blob.name, "the zip directory at its end is missing"));
    }
    let config = Config { archive_offset: ArchiveOffset::Known(0) };
    let mut archive = ZipArchive::with_config(config, blob.reader()).map_err(broken)?;
    let mut members = HashMap::new();
    for index in 0..archive.len() {
        let entry = archive.by_index_raw(index).map_err(broken)?;
        let path = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let name = path.split_once('/').map_or(path.as_str(), |(_, name)| name);
        let stored = blob.slice(entry.data_start().unwrap_or(u64::MAX), entry.compressed_size())?;
        let stored = stored.named(&format!("{}/{name}", blob.name));
        let member = match entry.compression() {
            _ if entry.encrypted() => return Err(not_read(&blob.name, "an encrypted zip archive")),
            CompressionMethod::STORE => stored,
            // Deflate cannot shrink anything more than 1,032 times.
            CompressionMethod::DEFLATE if entry.size() / 1032 <= stored.len => {
                stored.deflated(entry.size(), blob)
            }
            CompressionMethod::DEFLATE => return Err(damaged(&stored.name, "its size is false")),
            _ => return Err(not_read(&blob.name, "a zip archive with an unusual compression")),
        };
        // Torch writes zero when it is told to compute no checksums.
        let has_checksum = entry.crc32() != 0;
        members
            .insert(name.into(), if has_checksum { member.checked(entry.crc32()) } else { member });
    }
    Ok(members)
}

pub(crate) fn has_legacy_magic(head: &[u8]) -> bool {
    let forms = [&b"\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"[..], b"119547037146038801333356"];
    let head = &head[..head.len().min(32)];
    forms.iter().any(|magic| head.windows(magic.len()).any(|it| it == *magic))
}

/// Reads the legacy format. It starts with five pickles: a magic number, a version, system
/// information, the content and the storage keys. Each storage follows, prefixed with its number of
/// elements.
pub(crate) fn read_legacy(blob: &Blob, budget: &mut Budget) -> Result<Node> {
    let read = |budget| {
        let mut ops = OpReader::new(blob.reader(), blob.len);
        let mut next = || {
            let start = ops.offset();
            while ops.next_op()? != Op::Stop {}
            Pickle::load(&blob.slice(start, ops.offset() - start)?.read_all()?)
        };
        let [_, _, machine, content, keys] = [next()?, next()?, next()?, next()?, next()?];
        if machine.get(machine.root(), "little_endian") == Some(Value::Bool(false)) {
            return Err(not_read(&blob.name, "from a big-endian machine"));
        }
        let ids = content.persistent_ids().map(|id| StorageId::parse(&content, id));
        let ids =
            ids.map(|id| id.map(|id| (id.key.clone(), id))).collect::<Result<HashMap<_, _>>>()?;
        let (mut storages, mut position) = (HashMap::new(), ops.offset());
        for key in keys.items(keys.root()).unwrap_or_default() {
            let id = keys.str(*key).and_then(|key| ids.get(key));
            let id = id.ok_or_else(|| pickled::malformed("storage"))?;
            storages.insert(id.key.as_str(), blob.slice(position + 8, id.num_bytes)?);
            position += 8 + id.num_bytes;
        }
        let storage = |id: &StorageId| match storages.get(id.key.as_str()) {
            Some(storage) if storage.len == id.num_bytes => Ok(storage.clone()),
            found => Err(wrong_size(id, found.map_or(0, |storage| storage.len))),
        };
        let stored_len = ops.offset().min(blob.num_stored());
        pickled::tree_of((&content, stored_len), content.root(), &storage, budget)
    };
    read(budget).map_err(|error| match error.kind() {
        ErrorKind::Io => error,
        _ if error.message().contains(&*blob.name) => error,
        _ => error.at(format!("`{}`", blob.name)),
    })
}
