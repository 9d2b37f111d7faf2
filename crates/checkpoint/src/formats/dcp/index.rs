//! The content of the `.metadata` pickle, and how it is joined and written.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use trainio_core::{Error, Result};
use trainio_pickle::Writer;

use crate::formats::torch::pickle_plain;
use crate::{Dtype, Node, Region};

const CLASSES: &str = "torch.distributed.checkpoint.metadata";
/// The version of the `trainio` attribute that we add to the index. Other readers ignore it.
pub(super) const OUR_VERSION: i64 = 1;

/// Where the `torch.save` zip of one chunk or value is in the data files.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StorageRange {
    pub file: Arc<str>,
    pub offset: u64,
    pub length: u64,
    pub transforms: Arc<[String]>,
}

#[derive(Clone, Debug)]
pub(crate) enum Entry {
    Value(StorageRange),
    Tensor { dtype: Dtype, shape: Vec<u64>, chunks: Vec<ListedChunk> },
}

/// A chunk's place in its tensor and in the data files. An index may list millions, so they share
/// their regions and names.
pub(crate) type ListedChunk = (Arc<Region>, StorageRange);

#[derive(Clone, Debug, Default)]
pub(crate) struct Index {
    pub entries: Vec<(String, Entry)>,
    /// For each key, the strings and list indexes that lead to it in the nested state.
    pub paths: BTreeMap<String, Vec<Node>>,
    /// trainio's addition: the state's nested structure, with each leaf replaced by its flat key.
    /// `paths` alone would lose integer keys, empty dicts and module versions.
    pub skeletons: Vec<Node>,
}

impl Index {
    /// Joins the indexes that several ranks wrote.
    pub(crate) fn merge(parts: impl IntoIterator<Item = Self>) -> Result<Self> {
        let (mut whole, mut positions) = (Self::default(), HashMap::new());
        let mut top_keys = HashSet::new();
        for part in parts {
            whole.paths.extend(part.paths);
            for mut skeleton in part.skeletons {
                if let Node::Dict(top) = &mut skeleton {
                    top.entries.retain(|(key, _)| top_keys.insert(key.as_key()));
                }
                whole.skeletons.push(skeleton);
            }
            for (name, entry) in part.entries {
                let at = *positions.entry(name.clone()).or_insert(whole.entries.len());
                match (whole.entries.get_mut(at).map(|it| &mut it.1), entry) {
                    (None, entry) => whole.entries.push((name, entry)),
                    (Some(Entry::Value(_)), Entry::Value(_)) => {}
                    (
                        Some(Entry::Tensor { dtype, shape, chunks }),
                        Entry::Tensor { dtype: other_dtype, shape: other_shape, chunks: more },
                    ) if (*dtype, &*shape) == (other_dtype, &other_shape) => chunks.extend(more),
                    _ => return Err(Error::bad_input(format!("the ranks disagree on `{name}`"))),
                }
            }
        }
        // Ranks that save without coordinating each write a copy of replicated chunks.
        for (_, entry) in &mut whole.entries {
            if let Entry::Tensor { chunks, .. } = entry {
                let mut seen = HashSet::new();
                chunks.retain(|(region, _)| seen.insert(region.clone()));
            }
        }
        Ok(whole)
    }

    pub(crate) fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut writer = Writer::default();
        let out = writer.protocol(2);
        begin(out, CLASSES, "Metadata").str("state_dict_metadata").dict().mark();
        for (name, entry) in &self.entries {
            describe(out.str(name), entry);
        }
        out.end_entries().str("storage_data").dict().mark();
        for (name, entry) in &self.entries {
            match entry {
                Entry::Value(place) => locate(out, name, None, place),
                Entry::Tensor { chunks, .. } => {
                    chunks.iter().zip(0..).for_each(|(chunk, index)| {
                        locate(out, name, Some((&chunk.0, index)), &chunk.1);
                    })
                }
            }
        }
        out.end_entries().str("storage_meta").none().str("version").str("1.0.0");
        let paths = self.paths.iter().map(|(key, path)| (key, Node::Tuple(path.clone())));
        pickle_plain(out.str("planner_data"), &Node::dict(paths))?;
        let skeletons = Node::List(self.skeletons.clone());
        let ours = Node::dict([("version", Node::Int(OUR_VERSION)), ("skeletons", skeletons)]);
        pickle_plain(out.str("trainio"), &ours)?;
        Ok(end(out).stop().as_bytes().to_vec())
    }
}

fn begin<'a>(out: &'a mut Writer, module: &str, class: &str) -> &'a mut Writer {
    out.instance(module, class).dict().mark()
}

fn end(out: &mut Writer) -> &mut Writer {
    out.end_entries().set_state()
}

fn size<'a>(out: &'a mut Writer, sizes: &[u64]) -> &'a mut Writer {
    out.global("torch", "Size").mark().mark();
    sizes.iter().fold(out, |out, &size| out.int(size as i64)).end_tuple().end_tuple().call()
}

fn describe(out: &mut Writer, entry: &Entry) {
    let Entry::Tensor { dtype, shape, chunks } = entry else {
        out.instance(CLASSES, "BytesStorageMetadata");
        return;
    };
    begin(out, CLASSES, "TensorStorageMetadata").str("properties");
    // Later versions of torch add strides as a sixth field, but still accept these five.
    out.instance(CLASSES, "TensorProperties").mark().global("torch", dtype.name());
    out.global("torch.serialization", "_get_layout").mark().str("torch.strided").end_tuple().call();
    out.bool(false).global(CLASSES, "_MEM_FORMAT_ENCODING").mark().int(0).end_tuple().call();
    out.bool(false).end_tuple().set_state();
    size(out.str("size"), shape).str("chunks").list().mark();
    for (region, _) in chunks {
        size(begin(out, CLASSES, "ChunkStorageMetadata").str("offsets"), &region.offsets);
        end(size(out.str("sizes"), &region.sizes));
    }
    end(out.end_items());
}

fn locate(out: &mut Writer, name: &str, chunk: Option<(&Region, i64)>, place: &StorageRange) {
    begin(out, CLASSES, "MetadataIndex").str("fqn").str(name).str("index");
    end(match chunk {
        Some((region, index)) => size(out.int(index).str("offset"), &region.offsets),
        None => out.none(),
    });
    begin(out, "torch.distributed.checkpoint.filesystem", "_StorageInfo");
    out.str("relative_path").str(&place.file).str("offset").int(place.offset as i64);
    end(out.str("length").int(place.length as i64));
}
