//! The `.metadata` pickle.

use std::collections::{BTreeMap, HashMap, HashSet};

use trainio_core::{Error, Result};
use trainio_pickle::{Node as Pickled, Pickle, Value, Writer};

use crate::blob::Blob;
use crate::failed_download::refuse_failed_download;
use crate::formats::pickled::{self, Budget, malformed, sizes};
use crate::formats::torch::pickle_plain;
use crate::{Dtype, Node, Region};

const CLASSES: &str = "torch.distributed.checkpoint.metadata";
/// The version of the `trainio` attribute that we add to the index. Other readers ignore it.
const OUR_VERSION: i64 = 1;

/// Where the `torch.save` zip of one chunk or value is in the data files.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StorageRange {
    pub file: String,
    pub offset: u64,
    pub length: u64,
    pub transforms: Vec<String>,
}

#[derive(Clone, Debug)]
pub(crate) enum Entry {
    Value(StorageRange),
    Tensor { dtype: Dtype, shape: Vec<u64>, chunks: Vec<(Region, StorageRange)> },
}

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
    pub(crate) fn read(blob: &Blob) -> Result<Self> {
        refuse_failed_download(blob)?;
        let parsed = Pickle::load(&blob.read_all()?);
        let parsed = parsed.and_then(|it| Self::parse(&it, blob.num_stored()));
        parsed.map_err(|error| error.at(format!("`{}`", blob.name)))
    }

    fn parse(pickle: &Pickle, num_bytes: u64) -> Result<Self> {
        let field = |object, name| attribute(pickle, pickle.object(object)?.2.state?, name);
        let need = |object, name| field(object, name).ok_or_else(|| malformed(name));
        let table =
            |name| pickle.entries(need(pickle.root(), name)?).ok_or_else(|| malformed(name));
        let text = |value| pickle.str(value).ok_or_else(|| malformed("name"));
        let number = |object, name| match need(object, name)? {
            Value::Int(number @ 0..) => Ok(number as u64),
            _ => Err(malformed(name)),
        };
        // A pickle can refer to one object many times, so a small index could describe an enormous
        // list of entries. The allowance bounds that by the size of the file.
        let mut allowance = (16 << 20) + 64 * num_bytes;
        let mut spend = |amount: usize| {
            allowance =
                allowance.checked_sub(64 + amount as u64).ok_or_else(|| malformed("list"))?;
            Ok::<_, Error>(())
        };

        let mut places = HashMap::new();
        for &(key, place) in table("storage_data")? {
            let offsets = field(key, "offset").filter(|&offsets| offsets != Value::None);
            let transforms = field(place, "transform_descriptors").and_then(|it| pickle.items(it));
            let transforms = transforms.unwrap_or_default().iter().take(2);
            let place = StorageRange {
                file: text(need(place, "relative_path")?)?.into(),
                offset: number(place, "offset")?,
                length: number(place, "length")?,
                transforms: transforms
                    .map(|&it| text(it).map(Into::into))
                    .collect::<Result<_>>()?,
            };
            let name = text(need(key, "fqn")?)?;
            spend(name.len() + place.file.len() + place.transforms.concat().len())?;
            places.insert((name, offsets.map(|it| sizes(pickle, it)).transpose()?), place);
        }

        let mut index = Self::default();
        for &(name, entry) in table("state_dict_metadata")? {
            let name = text(name)?;
            spend(name.len())?;
            let mut place = |offsets: Option<Vec<u64>>| {
                let missing =
                    || Error::bad_input(format!("it does not say where all of `{name}` is"));
                places.remove(&(name, offsets)).ok_or_else(missing)
            };
            let Some(listed) = field(entry, "chunks").and_then(|it| pickle.items(it)) else {
                index.entries.push((name.into(), Entry::Value(place(None)?)));
                continue;
            };
            let mut chunks = Vec::new();
            for &chunk in listed {
                spend(name.len())?;
                let offsets = sizes(pickle, need(chunk, "offsets")?)?;
                let region = Region { offsets, sizes: sizes(pickle, need(chunk, "sizes")?)? };
                // An empty chunk may share its offsets with another chunk, and then has no storage
                // entry.
                if region.volume() > 0 || listed.len() == 1 {
                    chunks.push((region.clone(), place(Some(region.offsets))?));
                }
            }
            let dtype = dtype(pickle, need(entry, "properties")?).map_err(|it| it.at(name))?;
            let shape = sizes(pickle, need(entry, "size")?)?;
            index.entries.push((name.into(), Entry::Tensor { dtype, shape, chunks }));
        }

        let mut budget = Budget::new(0);
        let mut plain = |name| {
            let value = field(pickle.root(), name).unwrap_or(Value::None);
            pickled::tree_of((pickle, num_bytes), value, &|_| Err(malformed(name)), &mut budget)
        };
        for (key, path) in plain("planner_data")?.children() {
            if let Node::Tuple(path) | Node::List(path) = path {
                index.paths.insert(key, path.clone());
            }
        }
        let ours = plain("trainio")?;
        match (ours.get("version"), ours.get("skeletons")) {
            (Some(&Node::Int(OUR_VERSION)), Some(Node::List(all))) => index.skeletons = all.clone(),
            (None, _) => {}
            _ => {
                return Err(
                    Error::unsupported("a later trainio wrote it").with_hint("upgrade trainio")
                );
            }
        }
        Ok(index)
    }

    /// Joins the indexes that several ranks wrote.
    pub(crate) fn merge(parts: impl IntoIterator<Item = Self>) -> Result<Self> {
        let (mut whole, mut positions, mut seen) =
            (Self::default(), HashMap::new(), HashSet::new());
        let mut top_keys = HashSet::new();
        for part in parts {
            whole.paths.extend(part.paths);
            for mut skeleton in part.skeletons {
                if let Node::Dict(top) = &mut skeleton {
                    top.entries.retain(|(key, _)| top_keys.insert(key.as_key()));
                }
                whole.skeletons.push(skeleton);
            }
            for (name, mut entry) in part.entries {
                // Ranks that save without coordinating each write a copy of replicated chunks.
                if let Entry::Tensor { chunks, .. } = &mut entry {
                    chunks.retain(|(region, _)| seen.insert((name.clone(), region.clone())));
                }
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

/// Looks up an attribute in an object's state. A state with very many entries is not searched,
/// because many objects could share it and each would repeat the search.
fn attribute(pickle: &Pickle, state: Value, name: &str) -> Option<Value> {
    const MAX_ATTRIBUTES: usize = 64;
    pickle.entries(state).filter(|entries| entries.len() <= MAX_ATTRIBUTES)?;
    pickle.get(state, name)
}

/// Reads the dtype from `TensorProperties`, whose state is a tuple that starts with the dtype, or a
/// dict in old files.
fn dtype(pickle: &Pickle, properties: Value) -> Result<Dtype> {
    let state = pickle.object(properties).and_then(|it| it.2.state).unwrap_or(Value::None);
    let dtype = pickle
        .items(state)
        .and_then(|it| it.first().copied())
        .or(attribute(pickle, state, "dtype"));
    match dtype.and_then(|it| pickle.node(it)) {
        Some(Pickled::Global(_, name)) => Dtype::named(name)
            .ok_or_else(|| Error::unsupported(format!("trainio does not read the type `{name}`"))),
        _ => Err(malformed("type")),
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
