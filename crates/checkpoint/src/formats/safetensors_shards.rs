//! What torch's `HuggingFaceStorageWriter` writes: safetensors whose header gives each tensor's
//! offsets in a whole tensor. The whole shapes and the number of ranks are stored nowhere.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::Deserialize;
use trainio_core::{Error, Result};

use super::ranks::{missing_rank, number, other_save, parse_each};
use super::safetensors::{self, Metadata};
use crate::blob::Blob;
use crate::damage::damaged;
use crate::folder::Folder;
use crate::{Checkpoint, Format, Node, Tensor};

const PLACES: &str = "DCP_SHARDING_INFO";
const VERSION: &str = "DCP_VERSION";

#[derive(Deserialize)]
struct Place {
    saved_offsets: Vec<u64>,
}

/// The numbers in `shard-00002-model-00001-of-00003.safetensors`. Each counts from 1.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct ShardName {
    rank: u64,
    file: u64,
    num_files: u64,
}

impl ShardName {
    fn parse(name: &str) -> Option<Self> {
        let (rank, rest) = name.strip_prefix("shard-")?.split_once("-model-")?;
        let (file, num_files) = rest.strip_suffix(".safetensors")?.split_once("-of-")?;
        Some(Self { rank: number(rank)?, file: number(file)?, num_files: number(num_files)? })
    }

    fn spelled(self) -> String {
        let Self { rank, file, num_files } = self;
        format!("shard-{rank:05}-model-{file:05}-of-{num_files:05}.safetensors")
    }
}

pub(crate) fn is_shard(name: &str) -> bool {
    ShardName::parse(name).is_some()
}

fn places(file: &Blob, metadata: &Metadata) -> Result<Option<HashMap<String, Place>>> {
    let parse = |text: &serde_json::Value| serde_json::from_str(text.as_str().unwrap_or_default());
    let parsed = metadata.get(PLACES).map(parse).transpose();
    parsed.map_err(|cause| damaged(&file.name, format!("`{PLACES}`: {cause}")))
}

/// Refuses a file that is opened by itself, if it holds only one rank's share.
pub(crate) fn refuse_share(file: &Blob, metadata: &Metadata) -> Result<()> {
    let Some(places) = places(file, metadata)? else { return Ok(()) };
    let has_offset = places.values().any(|place| place.saved_offsets.iter().any(|&it| it > 0));
    if file.name.rsplit('/').next().is_some_and(is_shard) {
        let message = format!("`{}` is one rank's share of a distributed checkpoint", file.name);
        return Err(Error::unsupported(message).with_hint("give the folder that it is in"));
    }
    if has_offset { Err(overwritten(&file.name)) } else { Ok(()) }
}

/// Removes this writer's entries from a header, since they would be false in a converted copy.
pub(crate) fn take_marks(metadata: &mut Metadata) {
    metadata.shift_remove(VERSION);
    metadata.shift_remove(PLACES);
}

/// Whether this writer made the file.
pub(crate) fn is_its_file(file: &Blob) -> bool {
    safetensors::read_unchecked(file).is_ok_and(|(_, metadata)| metadata.contains_key(PLACES))
}

/// Without `save_distributed`, all ranks write their shards to one name, and the last one wins.
pub(crate) fn overwritten(name: &str) -> Error {
    Error::unsupported(format!("`{name}` holds only one rank's share of the weights"))
        .with_hint("save a sharded model with `HuggingFaceStorageWriter(save_distributed=True)`")
}

/// The shards of one tensor, each with its offsets and its file.
type Shards = Vec<(Vec<u64>, Tensor, ShardName)>;

/// Joins the files of all ranks. `listed` are the names in the folder.
pub(crate) fn read(folder: &Folder, listed: &[String]) -> Result<Checkpoint> {
    let parse = |name: &String| Some((name.clone(), ShardName::parse(name)?));
    let (names, files): (Vec<_>, Vec<_>) = listed.iter().filter_map(parse).unzip();
    let Some(&last) = files.iter().max_by_key(|it| it.rank) else {
        return Err(Error::usage(format!("`{}` has no shards", folder.name())));
    };
    let full_name = |it: ShardName| folder.name_of(&it.spelled());
    if let Some(&odd) = files.iter().find(|it| it.num_files != last.num_files) {
        let cause = "their names give different numbers of files";
        return Err(other_save(&full_name(odd), &full_name(last), cause));
    }
    let numbers: HashSet<_> = files.iter().map(|it| it.file).collect();
    if let Some(file) = (1..=last.num_files).find(|file| !numbers.contains(file)) {
        return Err(missing_rank(folder, &ShardName { rank: 1, file, ..last }.spelled()));
    }

    let mut tensors = BTreeMap::<String, Shards>::new();
    parse_each(folder, &names, read_shards, |index, shards| {
        for (name, offsets, shard) in shards {
            tensors.entry(name).or_default().push((offsets, shard, files[index]));
        }
        Ok(())
    })?;
    let (files, mut entries) = (files.into_iter().collect(), Vec::new());
    for (name, shards) in tensors {
        let tensor = join(folder, (&files, last.rank), &name, shards)?;
        entries.push((name, Node::Tensor(tensor)));
    }
    let mut checkpoint = Checkpoint::new(Format::SafetensorsShards, Node::dict(entries));
    names.iter().for_each(|name| checkpoint.add_file(folder, name));
    checkpoint.notes.push(format!(
        "its files do not record how many ranks there were; the last one here is number {}",
        last.rank
    ));
    Ok(checkpoint)
}

fn read_shards(file: &Blob) -> Result<Vec<(String, Vec<u64>, Tensor)>> {
    let (tensors, metadata) = safetensors::read_unchecked(file)?;
    let mut places = places(file, &metadata)?.unwrap_or_default();
    let place = |(name, shard): (String, Tensor)| match places.remove(&name) {
        Some(it) if it.saved_offsets.len() == shard.shape().len() => {
            Ok((name, it.saved_offsets, shard))
        }
        _ => Err(damaged(&file.name, format!("its header has no offsets for `{name}`"))),
    };
    tensors.into_iter().map(place).collect()
}

fn join(
    folder: &Folder,
    (files, num_ranks): (&HashSet<ShardName>, u64),
    name: &str,
    shards: Shards,
) -> Result<Tensor> {
    let (first, file) = (shards[0].1.clone(), shards[0].2);
    let full_name = |it: ShardName| folder.name_of(&it.spelled());
    let is_alike =
        |it: &Tensor| (it.dtype(), it.shape().len()) == (first.dtype(), first.shape().len());
    let (mut shape, mut owners) = (first.shape().to_vec(), HashMap::new());
    for (offsets, shard, own) in &shards {
        let is_empty = shard.num_bytes() == 0;
        if !is_empty && !is_alike(shard) {
            let cause = format!("their shards of `{name}` are {shard} and {first}");
            return Err(other_save(&full_name(*own), &full_name(file), cause));
        } else if !is_empty && let Some(other) = owners.insert(offsets, *own) {
            let cause = format!("both have the shard of `{name}` at {offsets:?}");
            return Err(other_save(&full_name(*own), &full_name(other), cause));
        }
        // An empty shard lies at the end of the tensor, so it too shows the whole length.
        for ((len, offset), size) in shape.iter_mut().zip(offsets).zip(shard.shape()) {
            *len = offset.saturating_add(*size).max(*len);
        }
    }
    // A rank with nothing to write has no file, so an absent file alone proves nothing.
    let absent =
        (1..=num_ranks).map(|rank| ShardName { rank, ..file }).find(|it| !files.contains(it));
    // But the last rank has rows of any tensor of which all others have this many.
    let lacks_last = num_ranks > 2
        && shards.len() as u64 == num_ranks - 1
        && first.shape().first().is_some_and(|&rows| rows >= num_ranks && rows < shape[0]);
    let chunks = shards.iter().filter(|it| it.1.num_bytes() > 0);
    let chunks = chunks.map(|(offsets, shard, _)| (offsets.clone(), shard.clone())).collect();
    match (Tensor::tiled(first.dtype(), &shape, chunks), absent) {
        (Ok(_), Some(absent)) if lacks_last => Err(missing_rank(folder, &absent.spelled())),
        (Ok(tensor), _) => Ok(tensor),
        (Err(_), Some(absent)) => Err(missing_rank(folder, &absent.spelled())),
        (Err(error), None) => Err(error
            .at(format!("`{name}` in `{}` and the other ranks' files", full_name(file)))
            .with_hint("the files may be from different saves")),
    }
}
