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
    let most_shards = tensors.values().map(Vec::len).max().unwrap_or(0) as u64;
    let ranks = Ranks { files: files.into_iter().collect(), count: last.rank, most_shards };
    let mut entries = Vec::new();
    for (name, shards) in &tensors {
        entries.push((name, Node::Tensor(join(folder, &ranks, name, shards)?)));
    }
    check_known_lengths(folder, &tensors)?;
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

/// The ranks, as far as the files that are here show them.
struct Ranks {
    files: HashSet<ShardName>,
    count: u64,
    /// The largest number of shards that a tensor has.
    most_shards: u64,
}

/// The number of rows in each shard, if all have as many and no other axis is cut. Only then can
/// further shards follow, since torch gives the short and the empty ones to the last ranks.
fn even_rows(shards: &Shards) -> Option<u64> {
    let rows = *shards[0].1.shape().first()?;
    let is_even = shards.iter().all(|(offsets, shard, _)| {
        shard.shape().first() == Some(&rows) && offsets.iter().skip(1).all(|&it| it == 0)
    });
    (is_even && rows > 0).then_some(rows)
}

/// Without the last ranks, every tensor only looks shorter. But a language model shows two true
/// lengths: its final norm is as long as its embedding is wide, and its config has the vocabulary.
fn check_known_lengths(folder: &Folder, tensors: &BTreeMap<String, Shards>) -> Result<()> {
    const PAIRS: [(&str, &str); 4] = [
        ("embed_tokens.weight", "norm.weight"),
        ("tok_embeddings.weight", "norm.weight"),
        ("embed_in.weight", "final_layer_norm.weight"),
        ("wte.weight", "ln_f.weight"),
    ];
    let config = folder.json("config.json").unwrap_or_default();
    let vocabulary = config["text_config"]["vocab_size"].as_u64().or(config["vocab_size"].as_u64());
    let mut lengths = Vec::new();
    for (name, shards) in tensors {
        for (embedding, norm) in PAIRS {
            let (Some(body), &[_, width]) = (name.strip_suffix(embedding), shards[0].1.shape())
            else {
                continue;
            };
            if let Some(norm) = tensors.get_key_value(&format!("{body}{norm}")) {
                lengths.push((norm, width));
                // A config can be that of another model, so it needs several shards to bear it out.
                lengths
                    .extend(vocabulary.filter(|_| shards.len() > 1).map(|it| ((name, shards), it)));
            }
        }
    }
    for ((name, shards), wanted) in lengths {
        let Some(rows) = even_rows(shards) else { continue };
        let (num_parts, found) = (wanted.div_ceil(rows), rows.saturating_mul(shards.len() as u64));
        if found < wanted && wanted.div_ceil(num_parts) == rows {
            let rank = shards.iter().map(|it| it.2.rank).max().unwrap_or(0).saturating_add(1);
            let next = ShardName { rank, ..shards[0].2 }.spelled();
            let cause = format!("`{name}` has {found} of its {wanted} rows");
            return Err(missing_rank(folder, &next).at(cause));
        }
    }
    Ok(())
}

fn join(folder: &Folder, ranks: &Ranks, name: &str, shards: &Shards) -> Result<Tensor> {
    let (first, file) = (shards[0].1.clone(), shards[0].2);
    let full_name = |it: ShardName| folder.name_of(&it.spelled());
    let is_alike =
        |it: &Tensor| (it.dtype(), it.shape().len()) == (first.dtype(), first.shape().len());
    let (mut shape, mut owners) = (first.shape().to_vec(), HashMap::new());
    for (offsets, shard, own) in shards {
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
    let of_rank = |rank| ShardName { rank, ..file };
    let absent = (1..=ranks.count).map(of_rank).find(|it| !ranks.files.contains(it));
    // But it is missing if the ranks cannot have cut a tensor into so few parts. Replicas would make
    // the parts a divisor of the ranks, and would leave no tensor with a part on every rank.
    let num_parts = shards.len() as u64;
    let lacks_last = (2..ranks.count).contains(&num_parts)
        && even_rows(shards).is_some_and(|rows| rows >= ranks.count)
        && (!ranks.count.is_multiple_of(num_parts) || ranks.most_shards == ranks.count);
    let chunks = shards.iter().filter(|it| it.1.num_bytes() > 0);
    let chunks = chunks.map(|(offsets, shard, _)| (offsets.clone(), shard.clone())).collect();
    match (Tensor::tiled(first.dtype(), &shape, chunks), absent) {
        (Ok(_), Some(absent)) if lacks_last => Err(missing_rank(folder, &absent.spelled())),
        (Ok(tensor), _) => Ok(tensor),
        (Err(_), Some(absent)) => Err(missing_rank(folder, &absent.spelled())),
        (Err(error), None) => Err(error
            .at(format!("`{name}` in `{}` and the other ranks' files", full_name(file)))
            .with_hint(format!(
                "`{}` may be missing, or the files may be from different saves",
                of_rank(ranks.count.saturating_add(1)).spelled()
            ))),
    }
}
