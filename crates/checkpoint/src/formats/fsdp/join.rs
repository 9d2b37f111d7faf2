//! Joins the state dicts of all ranks into one.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use trainio_core::{Error, Result, Silent};

use super::share::Share;
use crate::formats::pickled::Shares;
use crate::formats::ranks::{other_save, read_padding};
use crate::tree::{join, name_clash};
use crate::{Dtype, Node, Region, Tensor, same_elements};

/// One entry of a rank's state dict.
enum Part {
    Share(Share<Tensor>),
    /// A value that is no tensor, or one that cannot be read.
    Other(Node),
}

/// One entry of the joined state dict.
enum Whole {
    /// The dtype, the shape, and each distinct shard with the first rank that has it.
    Shards(Dtype, Vec<u64>, HashMap<Region, (usize, Tensor)>),
    Other(Node),
}

/// The state dicts of the ranks so far.
pub(super) struct Joined<'a> {
    /// The full name of each rank's file.
    files: &'a [String],
    entries: Vec<(String, Whole)>,
    /// The job had at least this many ranks.
    pub min_ranks: u64,
    /// The ranks that only repeat the shards of others.
    pub replicas: Vec<usize>,
}

impl<'a> Joined<'a> {
    pub(super) fn new(files: &'a [String]) -> Self {
        Self { files, entries: Vec::new(), min_ranks: 1, replicas: Vec::new() }
    }

    /// Adds a rank. Ranks must come in order.
    pub(super) fn add(&mut self, rank: usize, root: Node, mut shares: Shares) -> Result<()> {
        let (files, mut parts) = (self.files, Vec::new());
        flatten(root, String::new(), &mut shares, &mut parts);
        if rank == 0 {
            let empty = |(name, part): &(String, Part)| match part {
                Part::Share(it) => {
                    (name.clone(), Whole::Shards(it.dtype, it.shape.clone(), HashMap::new()))
                }
                Part::Other(node) => (name.clone(), Whole::Other(node.clone())),
            };
            self.entries = parts.iter().map(empty).collect();
        }
        let mut by_name = HashMap::new();
        for (name, part) in parts {
            match by_name.entry(name) {
                Entry::Occupied(taken) => return Err(name_clash(taken.key())),
                Entry::Vacant(free) => free.insert(part),
            };
        }
        let differs = |other: usize, cause: String| other_save(&files[rank], &files[other], cause);
        let mut is_replica = true;
        for (name, whole) in &mut self.entries {
            let (dtype, shape, shards, share) = match (whole, by_name.remove(name)) {
                (Whole::Other(_), Some(Part::Other(_))) => continue,
                (Whole::Shards(dtype, shape, shards), Some(Part::Share(share))) => {
                    (*dtype, shape, shards, share)
                }
                _ => return Err(differs(0, format!("only one has the tensor `{name}`"))),
            };
            if (share.dtype, &share.shape) != (dtype, shape) {
                let found = format!("{} {:?}", share.dtype, share.shape);
                return Err(differs(0, format!("`{name}` is {found} and {dtype} {shape:?}")));
            } else if let Some(saver) = share.rank.filter(|&saver| saver != rank as u64) {
                return Err(Error::bad_input(format!(
                    "`{}` was saved by rank {saver}",
                    files[rank]
                ))
                .with_hint("copy each rank's file under its own name"));
            }
            self.min_ranks = self.min_ranks.max(share.min_ranks);
            for (region, shard) in share.shards.into_iter().filter(|it| it.0.volume() > 0) {
                if let Some((other, first)) = shards.get(&region) {
                    if !is_copy(first, &shard)? {
                        return Err(differs(*other, format!("their copies of `{name}` differ")));
                    }
                    continue;
                }
                is_replica = false;
                read_padding(&shard)?;
                shards.insert(region, (rank, shard));
            }
        }
        self.replicas.extend(is_replica.then_some(rank));
        match by_name.keys().min() {
            Some(name) => Err(differs(0, format!("only one has `{name}`"))),
            None => Ok(()),
        }
    }

    /// The state dict. Tensors whose shards are tied on every rank are tied.
    pub(super) fn finish(self, folder: &str) -> Result<Node> {
        let (mut entries, mut made) = (Vec::new(), HashMap::new());
        for (name, whole) in self.entries {
            let (dtype, shape, shards) = match whole {
                Whole::Shards(dtype, shape, shards) => (dtype, shape, shards),
                Whole::Other(node) => {
                    entries.push((name, node));
                    continue;
                }
            };
            let mut shards: Vec<_> =
                shards.into_iter().map(|(at, it)| (at.offsets, it.1)).collect();
            shards.sort_by(|a, b| a.0.cmp(&b.0));
            let identities: Vec<_> = shards.iter().map(|(_, shard)| shard.identity()).collect();
            let key = (dtype, shape.clone(), identities);
            let tensor = match made.get(&key).filter(|_| !shards.is_empty()) {
                Some(tied) => Tensor::clone(tied),
                None => Tensor::tiled(dtype, &shape, shards).map_err(|error| {
                    error
                        .at(format!("`{name}` in `{folder}`"))
                        .with_hint("one rank's file may be a copy of another's; copy them again")
                })?,
            };
            made.insert(key, tensor.clone());
            entries.push((name, Node::Tensor(tensor)));
        }
        Ok(Node::dict(entries))
    }
}

fn flatten(node: Node, name: String, shares: &mut Shares, parts: &mut Vec<(String, Part)>) {
    let part = match (shares.remove(&name), node) {
        (_, node @ Node::Unreadable(_)) => Part::Other(node),
        (Some(share), _) => Part::Share(share),
        (None, Node::Dict(dict)) => {
            for (key, child) in dict.entries {
                flatten(child, join(&name, &key.as_key()), shares, parts);
            }
            return;
        }
        (None, Node::Tensor(tensor)) => Part::Share(Share {
            dtype: tensor.dtype(),
            shape: tensor.shape().to_vec(),
            shards: vec![(tensor.region(), tensor)],
            rank: None,
            min_ranks: 1,
        }),
        (None, node) if node.has_tensors() => {
            Part::Other(Node::Unreadable("listed per-rank".into()))
        }
        (None, node) => Part::Other(node),
    };
    parts.push((name, part));
}

/// Whether two ranks hold the same values. The stored checksums tell without reading them. In files
/// that have none, only the first elements are compared, so that opening stays quick.
fn is_copy(a: &Tensor, b: &Tensor) -> Result<bool> {
    const NUM_COMPARED: u64 = 16 << 10;
    match (a.stored_checksums()?, b.stored_checksums()?) {
        (Some(of_a), Some(of_b)) => Ok(of_a == of_b || same_elements(a, b, &Silent)?),
        _ => {
            a.region().blocks(NUM_COMPARED).next().map_or(Ok(true), |start| {
                same_elements(&a.slice(&start)?, &b.slice(&start)?, &Silent)
            })
        }
    }
}
