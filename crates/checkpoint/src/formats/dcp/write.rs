//! Writes one rank's data file, with the same flat keys that torch would use.

use std::collections::HashMap;

use serde::Deserialize;
use trainio_core::{Progress, Result};

use super::index::{Entry, Index, StorageRange};
use crate::formats::torch::{self, Simplified};
use crate::output::Sink;
use crate::tree::{join, name_clash};
use crate::{Dict, Node, Region};

/// Larger tensors are split into chunks of at most this size, because torch reads a chunk at once.
const MAX_CHUNK_BYTES: u64 = 1 << 30;

/// Where a rank's shard lies within the full tensor.
#[derive(Clone, Debug, Deserialize)]
pub struct Share {
    /// The shape of the full tensor.
    pub shape: Vec<u64>,
    /// The shard's first index on each axis.
    pub offsets: Vec<u64>,
}

/// A state dict, flattened as torch flattens it.
pub(crate) struct Flat<'a> {
    pub leaves: Vec<(String, &'a Node)>,
    /// The index so far, which has the paths and the skeleton but no entries yet.
    pub index: Index,
}

pub(crate) fn flatten<'a>(root: &'a Dict) -> Result<Flat<'a>> {
    let mut flat = Flat { leaves: Vec::new(), index: Index::default() };
    let skeleton = flat.dict(root, &mut Vec::new())?;
    flat.index.skeletons.push(skeleton);
    Ok(flat)
}

impl<'a> Flat<'a> {
    fn dict(&mut self, dict: &'a Dict, path: &mut Vec<Node>) -> Result<Node> {
        let entry = |(key, value): &'a (Node, Node)| {
            Ok((key.clone(), self.child(Node::Str(key.as_key()), value, path)?))
        };
        let entries = dict.entries.iter().map(entry).collect::<Result<_>>()?;
        Ok(Node::Dict(Dict { entries, attributes: dict.attributes.clone() }))
    }

    fn child(&mut self, step: Node, node: &'a Node, path: &mut Vec<Node>) -> Result<Node> {
        path.push(step);
        let skeleton = match node {
            Node::Dict(dict) => self.dict(dict, path)?,
            Node::List(items) if should_flatten(items) => {
                let items =
                    items.iter().zip(0..).map(|(it, at)| self.child(Node::Int(at), it, path));
                Node::List(items.collect::<Result<_>>()?)
            }
            _ => {
                let key = path.iter().fold(String::new(), |key, step| join(&key, &step.as_key()));
                if self.index.paths.insert(key.clone(), path.clone()).is_some() {
                    return Err(name_clash(&key));
                }
                self.leaves.push((key.clone(), node));
                Node::Str(key)
            }
        };
        path.pop();
        Ok(skeleton)
    }
}

fn should_flatten(items: &[Node]) -> bool {
    items.iter().any(|item| match item {
        Node::List(items) => should_flatten(items),
        _ => matches!(item, Node::Dict(_) | Node::Tensor(_)),
    })
}

/// Writes the leaves into the data file called `file`, and returns their index. Tied tensors are
/// written once.
pub(crate) fn write(
    Flat { leaves, mut index }: Flat<'_>,
    shares: &HashMap<String, Share>,
    (file, out): (&str, &mut dyn Sink),
    changes: &mut Simplified,
    progress: &dyn Progress,
) -> Result<Index> {
    let mut append = |node: &Node, name: &str| -> Result<StorageRange> {
        let offset = out.num_bytes();
        torch::write(node, name, changes, out, progress)?;
        Ok(StorageRange {
            file: file.into(),
            offset,
            length: out.num_bytes() - offset,
            transforms: Default::default(),
        })
    };
    let mut written: HashMap<usize, Vec<(Region, StorageRange)>> = HashMap::new();
    for (name, leaf) in leaves {
        let Node::Tensor(tensor) = leaf else {
            index.entries.push((name.clone(), Entry::Value(append(leaf, &name)?)));
            continue;
        };
        let (share, dtype) = (shares.get(&name), tensor.dtype());
        let mut chunks = written.get(&tensor.identity()).cloned().unwrap_or_default();
        if chunks.is_empty() {
            let mut regions: Vec<_> =
                tensor.region().blocks(MAX_CHUNK_BYTES / dtype.size()).collect();
            // Torch needs one chunk even for an empty tensor. An empty shard gets none, because it
            // could have the same offsets as another rank's shard and hide it.
            if regions.is_empty() && share.is_none() {
                regions.push(tensor.region());
            }
            for region in regions {
                let place = append(&Node::Tensor(tensor.slice(&region)?), &name)?;
                chunks.push((region, place));
            }
            written.insert(tensor.identity(), chunks.clone());
        }
        for (region, _) in &mut chunks {
            let corner = share.iter().flat_map(|share| &share.offsets);
            region.offsets.iter_mut().zip(corner).for_each(|(offset, corner)| *offset += corner);
        }
        let chunks = chunks.into_iter().map(|(region, place)| (region.into(), place)).collect();
        let shape = share.map_or(tensor.shape(), |share| &share.shape).to_vec();
        index.entries.push((name, Entry::Tensor { dtype, shape, chunks }));
    }
    Ok(index)
}
