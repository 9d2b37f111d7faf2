//! Finds where one rank's `DTensor` or `ShardedTensor` lies in the whole tensor.

use trainio_core::{Error, Result};
use trainio_pickle::{Pickle, Value};

use crate::formats::pickled::{malformed, sizes};
use crate::{Dtype, Region};

/// One rank's share of a tensor. `T` is a local shard.
pub(crate) struct Share<T> {
    pub dtype: Dtype,
    /// The shape of the whole tensor.
    pub shape: Vec<u64>,
    /// The local shards, each with its place. A rank may have none.
    pub shards: Vec<(Region, T)>,
    /// The rank that saved it. The meshes of older torch versions do not record it.
    pub rank: Option<u64>,
    /// The job had at least this many ranks.
    pub min_ranks: u64,
}

/// How one axis of the mesh divides the tensor.
struct Split {
    axis: usize,
    num_parts: u64,
    part: u64,
    /// For a `_StridedShard`, the number of parts that the axis was cut into before this split.
    split_factor: Option<u64>,
}

impl Share<Value> {
    /// Parses the arguments of `_rebuild_wrapper_subclass` and the state of the tensor. Gives
    /// `None` for other subclasses, and an `Unsupported` error whose message is the kind of tensor
    /// if its place cannot be known exactly.
    pub(crate) fn parse(
        pickle: &Pickle,
        class: &str,
        arguments: &[Value],
        state: Value,
    ) -> Result<Option<Self>> {
        let place =
            match class.strip_prefix("torch.distributed.").and_then(|it| it.rsplit('.').next()) {
                Some("DTensor") => Self::place_dtensor,
                Some("ShardedTensor") => Self::place_sharded_tensor,
                _ => return Ok(None),
            };
        let &[_, dtype, shape, ..] = arguments else { return Err(malformed("sharded tensor")) };
        let Some(trainio_pickle::Node::Global(_, dtype)) = pickle.node(dtype) else {
            return Err(malformed("sharded tensor"));
        };
        let dtype = Dtype::named(dtype).ok_or_else(|| Error::unsupported(format!("`{dtype}`")))?;
        let shape = sizes(pickle, shape)?;
        let mut share = Self { dtype, shape, shards: Vec::new(), rank: None, min_ranks: 1 };
        place(&mut share, pickle, state)?;
        Ok(Some(share))
    }

    fn place_sharded_tensor(&mut self, pickle: &Pickle, state: Value) -> Result<()> {
        let Some(&[shards, _, group, ..]) = pickle.items(state) else {
            return Err(malformed("`ShardedTensor`"));
        };
        for &shard in pickle.items(shards).unwrap_or_default() {
            let metadata = needed(pickle, shard, "metadata")?;
            let list = |name| sizes(pickle, needed(pickle, metadata, name)?);
            let region = Region { offsets: list("shard_offsets")?, sizes: list("shard_sizes")? };
            self.shards.push((region, needed(pickle, shard, "tensor")?));
        }
        self.rank = count(pickle, group, "global_rank");
        self.min_ranks = count(pickle, group, "global_world_size").unwrap_or(1);
        Ok(())
    }

    fn place_dtensor(&mut self, pickle: &Pickle, state: Value) -> Result<()> {
        let spec = needed(pickle, state, "_spec")?;
        let mesh = needed(pickle, spec, "mesh")?;
        let mesh_shape = mesh_shape(pickle, mesh)
            .ok_or_else(|| Error::unsupported("`DTensor` (its mesh has an unknown form)"))?;
        self.rank = count(pickle, mesh, "_rank");
        self.min_ranks = Region::whole(&mesh_shape).volume();
        let coordinate = match needed(pickle, mesh, "_coordinate_on_dim")? {
            // The rank is not in this mesh.
            Value::None => return Ok(()),
            coordinate => sizes(pickle, coordinate)?,
        };
        let placements = pickle.items(needed(pickle, spec, "placements")?).unwrap_or_default();
        let is_inside = coordinate.iter().zip(&mesh_shape).all(|(part, count)| part < count);
        if !is_inside || [placements.len(), coordinate.len()] != [mesh_shape.len(); 2] {
            return Err(malformed("`DTensor`"));
        }
        let mut splits = Vec::new();
        for ((&placement, part), num_parts) in placements.iter().zip(coordinate).zip(mesh_shape) {
            let split_factor = match pickle.object(placement).map_or("", |it| it.1) {
                "Replicate" => continue,
                "Shard" => None,
                "_StridedShard" => Some(count(pickle, placement, "split_factor").unwrap_or(0)),
                other => {
                    return Err(Error::unsupported(format!("`DTensor` (placed as `{other}`)")));
                }
            };
            let axis = count(pickle, placement, "dim").filter(|&it| it < self.shape.len() as u64);
            let axis = axis.ok_or_else(|| malformed("`Shard`"))? as usize;
            splits.push(Split { axis, num_parts, part, split_factor });
        }
        let is_strided = splits.iter().any(|it| it.split_factor.is_some());
        let region = region_of(&self.shape, &splits)
            .filter(|_| is_strided || is_split_in_mesh_order(pickle, spec))
            .ok_or_else(|| Error::unsupported("`DTensor` (in uneven or unusual strides)"))?;
        self.shards.push((region, needed(pickle, state, "_local_tensor")?));
        Ok(())
    }
}

/// Applies the splits as `torch.chunk` does: 5 rows on 4 ranks are 2, 2, 1 and 0 rows.
///
/// FSDP2 cuts rows that tensor parallelism has cut already, although it comes first in the mesh. It
/// marks that with a `_StridedShard`, which is therefore applied last. Any other strides give
/// `None`, and so do uneven ones, whose layout has changed between versions of torch.
fn region_of(shape: &[u64], splits: &[Split]) -> Option<Region> {
    for (index, split) in splits.iter().enumerate() {
        let Some(split_factor) = split.split_factor else { continue };
        let on_axis = |it: &&Split| it.axis == split.axis;
        let parts = |all: &[Split]| {
            all.iter().filter(on_axis).try_fold(1, |count, it| it.num_parts.checked_mul(count))
        };
        let num_strided = splits.iter().filter(on_axis).filter_map(|it| it.split_factor).count();
        let is_even = shape[split.axis].is_multiple_of(parts(splits)?);
        if num_strided > 1 || !is_even || parts(&splits[index + 1..])? != split_factor {
            return None;
        }
    }
    let mut region = Region::whole(shape);
    let (plain, strided): (Vec<_>, Vec<_>) =
        splits.iter().partition(|it| it.split_factor.is_none());
    for &Split { axis, num_parts, part, .. } in plain.into_iter().chain(strided) {
        let len = region.sizes[axis];
        let step = len.div_ceil(num_parts);
        let start = step.saturating_mul(part).min(len);
        region.offsets[axis] += start;
        region.sizes[axis] = step.min(len - start);
    }
    Some(region)
}

/// Whether the axes of the mesh that split one axis of the tensor do so from left to right.
fn is_split_in_mesh_order(pickle: &Pickle, spec: Value) -> bool {
    let entries = field(pickle, spec, "shard_order").and_then(|it| pickle.items(it));
    entries.unwrap_or_default().iter().take(64).all(|&entry| {
        let order = pickle.object(entry).and_then(|it| it.2.arguments.get(1).copied());
        order.and_then(|it| sizes(pickle, it).ok()).is_some_and(|it| it.is_sorted())
    })
}

/// The number of ranks along each axis. A mesh has a layout, or in older torch a tensor of ranks.
fn mesh_shape(pickle: &Pickle, mesh: Value) -> Option<Vec<u64>> {
    if let Some(ranks) = field(pickle, mesh, "mesh").or_else(|| field(pickle, mesh, "_mesh")) {
        return sizes(pickle, *pickle.object(ranks)?.2.arguments.get(2)?).ok();
    }
    let layout = field(pickle, mesh, "_layout")?;
    let axes = field(pickle, layout, "axes").or_else(|| field(pickle, layout, "shape"))?;
    let length = |&axis: &Value| match field(pickle, axis, "shape").unwrap_or(axis) {
        Value::Int(length) => u64::try_from(length).ok(),
        factors => Some(Region::whole(&sizes(pickle, factors).ok()?).volume()),
    };
    match axes {
        Value::Int(_) => Some(vec![length(&axes)?]),
        _ => pickle.items(axes).filter(|it| it.len() <= 64)?.iter().map(length).collect(),
    }
}

/// An attribute of an instance, or an entry of its state. Classes with slots pickle a pair.
fn field(pickle: &Pickle, value: Value, name: &str) -> Option<Value> {
    let state = match pickle.node(value)? {
        trainio_pickle::Node::Object(object) => object.state?,
        _ => value,
    };
    match pickle.items(state) {
        Some(&[own, slots]) => pickle.get(slots, name).or_else(|| pickle.get(own, name)),
        _ => pickle.get(state, name),
    }
}

fn needed(pickle: &Pickle, value: Value, name: &str) -> Result<Value> {
    field(pickle, value, name)
        .ok_or_else(|| Error::unsupported(format!("sharded (with no `{name}`)")))
}

fn count(pickle: &Pickle, value: Value, name: &str) -> Option<u64> {
    if let Value::Int(count) = field(pickle, value, name)? { count.try_into().ok() } else { None }
}
