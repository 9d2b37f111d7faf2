//! One rank's data file, under the keys that torch itself would give.

use std::collections::HashMap;

use serde::Deserialize;
use trainio_core::{Progress, Result};

use super::index::{Entry, Index, Place};
use crate::formats::torch::{self, Changes};
use crate::output::Sink;
use crate::tree::{join, name_clash};
use crate::{Dict, Node, Region};

/// The largest chunk of a tensor that one process writes whole. Torch reads each chunk at once.
const MAX_CHUNK_BYTES: u64 = 1 << 30;

/// Where a rank's tensor lies within the whole one.
#[derive(Clone, Debug, Deserialize)]
pub struct Share {
    /// The shape of the whole.
    pub shape: Vec<u64>,
    /// The first index on each axis.
    pub offsets: Vec<u64>,
}

/// A state as torch flattens it.
pub(crate) struct Flat<'a> {
    pub leaves: Vec<(String, &'a Node)>,
    /// Has the paths and the skeleton, and no entries yet.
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
            Node::List(items) if is_taken_apart(items) => {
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

fn is_taken_apart(items: &[Node]) -> bool {
    items.iter().any(|item| match item {
        Node::List(items) => is_taken_apart(items),
        _ => matches!(item, Node::Dict(_) | Node::Tensor(_)),
    })
}

/// Writes the leaves into the data file called `file`, and gives their index. Ties are written once.
pub(crate) fn write(
    Flat { leaves, mut index }: Flat<'_>,
    shares: &HashMap<String, Share>,
    (file, out): (&str, &mut dyn Sink),
    changes: &mut Changes,
    progress: &dyn Progress,
) -> Result<Index> {
    let mut append = |node: &Node, name: &str| -> Result<Place> {
        let offset = out.num_bytes();
        torch::write(node, name, changes, out, progress)?;
        Ok(Place {
            file: file.into(),
            offset,
            length: out.num_bytes() - offset,
            transforms: vec![],
        })
    };
    let mut written: HashMap<usize, Vec<(Region, Place)>> = HashMap::new();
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
            // Torch wants a chunk for an empty tensor, but an empty share would hide another's.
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
        let shape = share.map_or(tensor.shape(), |share| &share.shape).to_vec();
        index.entries.push((name, Entry::Tensor { dtype, shape, chunks }));
    }
    Ok(index)
}
