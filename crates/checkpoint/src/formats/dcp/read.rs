//! A distributed checkpoint as a tree. A chunk's zip is opened when the chunk is first needed.

use std::collections::HashMap;
use std::collections::hash_map::Entry as Slot;
use std::sync::{Arc, OnceLock};

use trainio_core::{Error, Result};

use super::INDEX;
use super::index::{Entry, Index, ListedChunk, StorageRange};
use crate::blob::{Blob, Codec};
use crate::damage::damaged;
use crate::folder::Folder;
use crate::formats::pickled::Budget;
use crate::formats::{Signature, not_read, torch};
use crate::one_save::retry_if_replaced;
use crate::tensor::{Elements, check_tiling};
use crate::tree::name_clash;
use crate::{Checkpoint, Dict, Dtype, Format, Node, Region, Tensor, expansion_limit};

/// The chunks of untied tensors may add up to at most this many times the size of the data files.
const MAX_USES: u128 = 64;

/// The data files by name.
type Files = HashMap<Arc<str>, Blob>;

/// The index files: `.metadata`, or else one per rank. Empty if the folder is not a distributed
/// checkpoint.
pub(crate) fn index_names(folder: &Folder) -> Result<Vec<String>> {
    if folder.try_has_file(INDEX)? {
        return Ok(vec![INDEX.into()]);
    }
    Ok(folder.list()?.into_iter().filter(|name| is_index(name)).collect())
}

pub(crate) fn is_index(name: &str) -> bool {
    name == INDEX || name.starts_with("__") && name.ends_with(INDEX)
}

/// The error for data files that have no index.
pub(crate) fn unfinished(folder: &Folder) -> Error {
    damaged(&folder.name(), format!("it has no `{INDEX}`, so its save did not finish"))
}

pub(crate) fn read(folder: &Folder, index_names: &[String]) -> Result<Checkpoint> {
    Ok(retry_if_replaced(|| read_some(folder, index_names, &mut |_| true))?.0)
}

pub(crate) fn read_some(
    folder: &Folder,
    index_names: &[String],
    is_wanted: &mut dyn FnMut(&str) -> bool,
) -> Result<Checkpoint> {
    let here = |error: Error| error.at(format!("`{}`", folder.name()));
    let parts = index_names.iter().map(|name| Index::read(&folder.file(name)?));
    let mut index = Index::merge(parts.collect::<Result<Vec<_>>>()?).map_err(here)?;
    index.entries.retain(|(name, _)| is_wanted(name));
    let mut files = HashMap::new();
    for (_, entry) in &index.entries {
        for place in entry.places() {
            if !files.contains_key(&place.file) {
                files.insert(place.file.clone(), folder.file(&place.file)?);
            }
        }
    }
    let files = Arc::new(files);
    let mut budget = Budget::new(files.values().map(Blob::num_stored).sum());
    // Stored bytes are parsed again for each entry that points at them. The allowance stops an
    // index from causing unbounded work by pointing at the same bytes repeatedly.
    let mut allowance: u128 = files.values().map(|it| u128::from(it.len) * MAX_USES).sum();
    let mut check = |place: &StorageRange, num_uses: u128| {
        let len = u128::from(Stored::find(&files, place)?.blob.len);
        let left = allowance.checked_sub(len * num_uses);
        allowance =
            left.ok_or_else(|| damaged(&folder.name(), "its index repeats the same data"))?;
        Ok::<_, Error>(())
    };

    // Entries that point at the same bytes are tied tensors.
    let mut tensors: HashMap<_, Tensor> = HashMap::new();
    let mut leaves = Vec::new();
    for (name, entry) in std::mem::take(&mut index.entries) {
        let leaf = match entry {
            // Values stay in memory, and no real writer points two at the same bytes. So each is
            // charged `MAX_USES` times, which leaves no allowance for repeats.
            Entry::Value(place) => {
                check(&place, MAX_USES)?;
                let blob = Stored::find(&files, &place)?.named(&name).expand(u64::MAX)?;
                budget.spend_on_expanding(&blob).map_err(here)?;
                read_saved(&blob, &mut budget)?
            }
            Entry::Tensor { dtype, shape, chunks } => {
                let at_name = |error: Error| here(error.at(format!("`{name}`")));
                let tensor = match tensors.entry((dtype, shape, Arc::new(chunks))) {
                    Slot::Occupied(tied) => tied.get().clone(),
                    Slot::Vacant(slot) => {
                        let (_, shape, chunks) = slot.key();
                        chunks.iter().try_for_each(|(_, place)| check(place, 1))?;
                        let tensor = assemble(&name, (dtype, shape), chunks, &files);
                        slot.insert(tensor.map_err(at_name)?).clone()
                    }
                };
                budget.spend_on_tensor(&tensor).map_err(at_name)?;
                Node::Tensor(tensor)
            }
        };
        leaves.push((name, leaf));
    }
    let mut checkpoint = Checkpoint::new(Format::Dcp, nest(&index, leaves).map_err(here)?);
    checkpoint.num_arrays = budget.num_arrays;
    let mut names: Vec<&str> = files.keys().map(|name| &**name).collect();
    names.sort();
    names.extend(index_names.iter().map(String::as_str));
    names.into_iter().for_each(|name| checkpoint.add_file(folder, name));
    Ok(checkpoint)
}

/// A tensor of chunks. They are checked now, but get tensors of their own only when it is read.
fn assemble(
    name: &str,
    (dtype, shape): (Dtype, &[u64]),
    chunks: &Arc<Vec<ListedChunk>>,
    files: &Arc<Files>,
) -> Result<Tensor> {
    check_tiling(shape, chunks.iter().map(|(region, _)| &**region))?;
    let (name, whole, chunks, files) =
        (name.to_owned(), shape.to_vec(), chunks.clone(), files.clone());
    Tensor::deferred(dtype, shape, move || {
        let chunk = |(region, place): &ListedChunk| {
            let (stored, shape) = (Stored::find(&files, place)?.named(&name), region.sizes.clone());
            let chunk = Chunk { stored, dtype, shape, opened: OnceLock::new() };
            Ok((region.offsets.clone(), Tensor::new(dtype, &region.sizes, chunk)?))
        };
        Tensor::tiled(dtype, &whole, chunks.iter().map(chunk).collect::<Result<_>>()?)
    })
}

impl Entry {
    fn places(&self) -> Vec<&StorageRange> {
        match self {
            Self::Value(place) => vec![place],
            Self::Tensor { chunks, .. } => chunks.iter().map(|(_, place)| place).collect(),
        }
    }
}

struct Stored {
    blob: Blob,
    is_compressed: bool,
}

impl Stored {
    fn find(files: &Files, place: &StorageRange) -> Result<Self> {
        let blob = files[&place.file].slice(place.offset, place.length)?;
        let is_compressed = match &place.transforms[..] {
            [] => false,
            [only] if only == "stream.zstd/1" => true,
            [first, ..] => return Err(not_read(&blob.name, &format!("transformed by `{first}`"))),
        };
        Ok(Self { blob, is_compressed })
    }

    /// Adds the entry's name to the file's name, for messages.
    fn named(self, name: &str) -> Self {
        let name = format!("{}[{name}]", self.blob.name);
        Self { blob: self.blob.named(&name), ..self }
    }

    /// The bytes, decompressed if necessary. Decompressing fails beyond `limit` bytes.
    fn expand(&self, limit: u64) -> Result<Blob> {
        match self.is_compressed {
            true => self.blob.expand(Codec::Zstd, expansion_limit(self.blob.len).min(limit)),
            false => Ok(self.blob.clone()),
        }
    }
}

fn read_saved(blob: &Blob, budget: &mut Budget) -> Result<Node> {
    blob.with_ends_read(|blob| match Signature::of(blob)? {
        Some(Signature::Zip) => torch::read_zip(blob, budget),
        Some(Signature::Legacy) => torch::read_legacy(blob, budget),
        Some(Signature::Safetensors) => Err(not_read(&blob.name, "a chunk in safetensors form")),
        _ => Err(damaged(&blob.name, "it is not what `torch.save` writes")),
    })
}

struct Chunk {
    stored: Stored,
    dtype: Dtype,
    shape: Vec<u64>,
    opened: OnceLock<Result<Tensor>>,
}

impl Chunk {
    fn tensor(&self) -> Result<Tensor> {
        let Self { stored, dtype, shape, opened } = self;
        // The elements were charged to the budget when the index was read. Anything else in the zip
        // is limited in proportion to the zip's stored size.
        let limit = Region::whole(shape).volume() * dtype.size();
        let limit = limit.saturating_add(stored.blob.len.saturating_mul(1 << 11));
        let budget = &mut Budget::new(stored.blob.num_stored());
        let open = || match read_saved(&stored.expand(limit)?, budget)? {
            Node::Tensor(tensor) if (tensor.dtype(), tensor.shape()) == (*dtype, shape) => {
                Ok(tensor)
            }
            _ => Err(damaged(&stored.blob.name, format!("it is not {dtype} {shape:?}, as listed"))),
        };
        opened.get_or_init(open).clone()
    }
}

impl Elements for Chunk {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        self.tensor()?.read(region, out)
    }

    fn blobs(&self, found: &mut Vec<Blob>) -> Result<()> {
        found.extend(self.tensor()?.blobs()?);
        Ok(())
    }
}

/// Rebuilds the nested state dict from the flat entries.
fn nest(index: &Index, leaves: Vec<(String, Node)>) -> Result<Node> {
    let (names, nodes): (Vec<_>, Vec<_>) = leaves.into_iter().unzip();
    let order: Vec<&str> = names.iter().map(String::as_str).collect();
    let mut leaves: HashMap<_, _> = order.iter().copied().zip(nodes).collect();
    let mut root = Dict::default();
    for skeleton in &index.skeletons {
        if let Node::Dict(part) = fill(skeleton.clone(), &mut leaves)? {
            root.entries.extend(part.entries);
            root.attributes = root.attributes.or(part.attributes);
        }
    }
    let rest = order.into_iter().filter_map(|name| {
        let path = index.paths.get(name).filter(|path| (1..=64).contains(&path.len()));
        Some((path.cloned().unwrap_or_else(|| vec![Node::Str(name.into())]), leaves.remove(name)?))
    });
    root.entries.extend(group(rest.collect(), 0)?);
    Ok(Node::Dict(root))
}

fn fill(mut skeleton: Node, leaves: &mut HashMap<&str, Node>) -> Result<Node> {
    let slots: Vec<&mut Node> = match &mut skeleton {
        Node::Dict(dict) => dict.entries.iter_mut().map(|entry| &mut entry.1).collect(),
        Node::List(items) => items.iter_mut().collect(),
        key => {
            let missing = || Error::bad_input(format!("no rank wrote `{}`", key.as_key()));
            return leaves.remove(key.as_key().as_str()).ok_or_else(missing);
        }
    };
    for slot in slots {
        *slot = fill(std::mem::replace(slot, Node::None), leaves)?;
    }
    Ok(skeleton)
}

/// Groups leaves by the component of their paths at `depth`. Keys 0, 1, 2 and so on become a list.
fn group(leaves: Vec<(Vec<Node>, Node)>, depth: usize) -> Result<Vec<(Node, Node)>> {
    let (mut groups, mut positions) = (Vec::<Vec<(Vec<Node>, Node)>>::new(), HashMap::new());
    for leaf in leaves {
        let at = *positions.entry(leaf.0[depth].as_key()).or_insert(groups.len());
        groups.resize_with(groups.len().max(at + 1), Vec::new);
        groups[at].push(leaf);
    }
    let build = |mut leaves: Vec<(Vec<Node>, Node)>| {
        let key = leaves[0].0[depth].clone();
        match leaves.iter().position(|(path, _)| path.len() == depth + 1) {
            Some(_) if leaves.len() > 1 => return Err(name_clash(&key.as_key())),
            Some(at) => return Ok((key, leaves.swap_remove(at).1)),
            None => {}
        }
        let mut entries = group(leaves, depth + 1)?;
        let index =
            |(key, _): &(Node, Node)| if let Node::Int(it) = key { Some(*it) } else { None };
        entries.sort_by_key(index);
        let is_list = entries.iter().zip(0..).all(|(entry, at)| index(entry) == Some(at));
        Ok(match is_list {
            true => (key, Node::List(entries.into_iter().map(|entry| entry.1).collect())),
            false => (key, Node::Dict(Dict { entries, attributes: None })),
        })
    };
    groups.into_iter().map(build).collect()
}
