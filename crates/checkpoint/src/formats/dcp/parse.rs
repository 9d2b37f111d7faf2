//! Reads the `.metadata` pickle as a stream.
//!
//! Torch describes each chunk with about twenty objects, and a large job has millions of chunks.
//! Each description is folded into a few numbers as soon as it is whole.

use std::borrow::Borrow;
use std::hash::Hash;
use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};
use trainio_core::{Error, Result};
use trainio_pickle::{Node as Pickled, Object, Pickle, Value};

use super::index::{Entry, Index, OUR_VERSION, StorageRange};
use crate::blob::Blob;
use crate::failed_download::refuse_failed_download;
use crate::formats::pickled::{self, Budget, malformed, sizes};
use crate::{Dtype, Node, Region};

// The kinds of folded object. The first of its three numbers is the kind.
/// A `torch.Size`: its number in [`Tables::sizes`].
const SIZE: u32 = 0;
/// A `ChunkStorageMetadata`: its offsets and its sizes.
const CHUNK: u32 = 1;
/// A `MetadataIndex`: a name, and a chunk's offsets or [`NO_OFFSETS`].
const KEY: u32 = 2;
/// A `_StorageInfo`: its number in [`Tables::places`].
const PLACE: u32 = 3;
/// A `WriteItem`. Megatron stores one for each chunk, to reuse its plan in the next save.
const UNUSED: u32 = 4;
const NO_OFFSETS: u32 = u32::MAX;

impl Index {
    pub(crate) fn read(blob: &Blob) -> Result<Self> {
        refuse_failed_download(blob)?;
        // This also keeps the numbers in every table below 2³².
        blob.check_header_size()?;
        let mut tables = Tables::new(blob.num_stored());
        let fold = |pickle: &Pickle, instance| tables.fold(pickle, instance);
        let pickle = Pickle::load_folding(|| blob.reader(), blob.len, fold);
        let index = pickle.and_then(|pickle| {
            let mut index = Self { entries: tables.entries(&pickle)?, ..Self::default() };
            index.read_structure(&pickle, blob.num_stored()).map(|()| index)
        });
        index.map_err(|error| error.at(format!("`{}`", blob.name)))
    }

    fn read_structure(&mut self, pickle: &Pickle, num_bytes: u64) -> Result<()> {
        let mut budget = Budget::new(0);
        let mut plain = |name| {
            let value = field(pickle, pickle.root(), name).unwrap_or(Value::None);
            pickled::tree_of((pickle, num_bytes), value, &|_| Err(malformed(name)), &mut budget)
        };
        for (key, path) in plain("planner_data")?.children() {
            if let Node::Tuple(path) | Node::List(path) = path {
                self.paths.insert(key, path.clone());
            }
        }
        let ours = plain("trainio")?;
        match (ours.get("version"), ours.get("skeletons")) {
            (Some(&Node::Int(OUR_VERSION)), Some(Node::List(all))) => self.skeletons = all.clone(),
            (None, _) => {}
            _ => {
                return Err(
                    Error::unsupported("a later trainio wrote it").with_hint("upgrade trainio")
                );
            }
        }
        Ok(())
    }
}

/// Numbers the distinct values of one kind, and stores each once.
struct Distinct<T: ?Sized> {
    values: Vec<Arc<T>>,
    numbers: HashMap<Arc<T>, u32>,
}

impl<T: ?Sized + Eq + Hash> Distinct<T> {
    fn new() -> Self {
        Self { values: Vec::new(), numbers: HashMap::new() }
    }

    fn number(&mut self, value: impl Borrow<T> + Into<Arc<T>>) -> u32 {
        self.numbers.get(value.borrow()).copied().unwrap_or_else(|| {
            let (value, number) = (value.into(), self.values.len() as u32);
            self.values.push(Arc::clone(&value));
            self.numbers.insert(value, number);
            number
        })
    }

    fn get(&self, number: u32) -> &Arc<T> {
        &self.values[number as usize]
    }
}

/// A [`StorageRange`], with numbers for its file and its transforms.
struct Place {
    file: u32,
    transforms: u32,
    offset: u64,
    length: u64,
}

/// What the folded objects refer to.
struct Tables {
    names: Distinct<str>,
    sizes: Distinct<[u64]>,
    transforms: Distinct<[String]>,
    places: Vec<Place>,
    /// A pickle can refer to one object many times, so a small index could describe an enormous
    /// list of entries. The allowance bounds that by the size of the file.
    allowance: u64,
}

impl Tables {
    fn new(num_bytes: u64) -> Self {
        Self {
            names: Distinct::new(),
            sizes: Distinct::new(),
            transforms: Distinct::new(),
            places: Vec::new(),
            allowance: (16 << 20) + 64 * num_bytes,
        }
    }

    fn spend(&mut self, amount: usize) -> Result<()> {
        let left = self.allowance.checked_sub(64 + amount as u64);
        self.allowance = left.ok_or_else(|| malformed("list"))?;
        Ok(())
    }

    fn text<'a>(&mut self, pickle: &'a Pickle, value: Value) -> Result<&'a str> {
        let text = pickle.str(value).ok_or_else(|| malformed("name"))?;
        self.spend(text.len()).map(|()| text)
    }

    fn name(&mut self, pickle: &Pickle, value: Value) -> Result<u32> {
        let name = self.text(pickle, value)?;
        Ok(self.names.number(name))
    }

    fn size(&mut self, pickle: &Pickle, value: Value) -> Result<u32> {
        match pickle.folded(value) {
            Some([SIZE, number, _]) => Ok(number),
            _ => Ok(self.sizes.number(sizes(pickle, value)?)),
        }
    }

    /// Objects are told apart by their fields, since torch has moved and renamed their classes.
    fn fold(&mut self, pickle: &Pickle, instance: Value) -> Result<Option<[u32; 3]>> {
        let state = match pickle.object(instance) {
            Some(("torch", "Size", _)) => {
                return Ok(self.size(pickle, instance).ok().map(|number| [SIZE, number, 0]));
            }
            Some((.., &Object { state: Some(state), .. })) => state,
            _ => return Ok(None),
        };
        let field = |name| attribute(pickle, state, name);
        Ok(Some(if let (Some(offsets), Some(sizes)) = (field("offsets"), field("sizes")) {
            [CHUNK, self.size(pickle, offsets)?, self.size(pickle, sizes)?]
        } else if let Some(file) = field("relative_path") {
            let number = |name| match field(name) {
                Some(Value::Int(number @ 0..)) => Ok(number as u64),
                _ => Err(malformed(name)),
            };
            let listed = field("transform_descriptors").and_then(|it| pickle.items(it));
            let listed = listed.unwrap_or_default().iter().take(2);
            let transforms = listed.map(|&it| self.text(pickle, it).map(String::from));
            let transforms = transforms.collect::<Result<Vec<_>>>()?;
            let (file, transforms) = (self.name(pickle, file)?, self.transforms.number(transforms));
            let (offset, length) = (number("offset")?, number("length")?);
            self.places.push(Place { file, transforms, offset, length });
            [PLACE, self.places.len() as u32 - 1, 0]
        } else if let Some(name) = field("fqn") {
            let offsets = field("offset").filter(|&offsets| offsets != Value::None);
            let offsets = offsets.map_or(Ok(NO_OFFSETS), |it| self.size(pickle, it))?;
            [KEY, self.name(pickle, name)?, offsets]
        } else if field("tensor_data").is_some() {
            [UNUSED, 0, 0]
        } else {
            return Ok(None);
        }))
    }

    fn range(&mut self, place: u32) -> Result<StorageRange> {
        let Place { file, transforms, offset, length } = self.places[place as usize];
        let (file, transforms) = (self.names.get(file), self.transforms.get(transforms));
        let num_bytes = file.len() + transforms.iter().map(String::len).sum::<usize>();
        let range =
            StorageRange { file: file.clone(), offset, length, transforms: transforms.clone() };
        self.spend(num_bytes).map(|()| range)
    }

    fn entries(&mut self, pickle: &Pickle) -> Result<Vec<(String, Entry)>> {
        let need = |object, name| field(pickle, object, name).ok_or_else(|| malformed(name));
        let table =
            |name| pickle.entries(need(pickle.root(), name)?).ok_or_else(|| malformed(name));
        let mut places = HashMap::new();
        for &(key, place) in table("storage_data")? {
            let (Some([KEY, name, offsets]), Some([PLACE, place, _])) =
                (pickle.folded(key), pickle.folded(place))
            else {
                return Err(malformed("place in a data file"));
            };
            places.insert((name, offsets), place);
        }

        // Most tensors of a model are cut in the same way, so their chunks share regions.
        let (mut entries, mut regions) = (Vec::new(), HashMap::new());
        for &(name, entry) in table("state_dict_metadata")? {
            let number = self.name(pickle, name)?;
            let name = self.names.get(number).to_string();
            let mut place = |offsets| {
                let missing =
                    || Error::bad_input(format!("it does not say where all of `{name}` is"));
                places.remove(&(number, offsets)).ok_or_else(missing)
            };
            let Some(listed) = field(pickle, entry, "chunks").and_then(|it| pickle.items(it))
            else {
                let range = self.range(place(NO_OFFSETS)?)?;
                entries.push((name, Entry::Value(range)));
                continue;
            };
            let mut chunks = Vec::new();
            for &chunk in listed {
                self.spend(name.len())?;
                let Some([CHUNK, offsets, sizes]) = pickle.folded(chunk) else {
                    return Err(malformed("chunk"));
                };
                let region = regions.entry((offsets, sizes)).or_insert_with(|| {
                    let [offsets, sizes] = [offsets, sizes].map(|it| self.sizes.get(it).to_vec());
                    Arc::new(Region { offsets, sizes })
                });
                // An empty chunk may share its offsets with another chunk, and then has no storage
                // entry.
                if region.volume() > 0 || listed.len() == 1 {
                    chunks.push((region.clone(), self.range(place(offsets)?)?));
                }
            }
            chunks.shrink_to_fit();
            let dtype = dtype(pickle, need(entry, "properties")?).map_err(|it| it.at(&name))?;
            let shape = self.size(pickle, need(entry, "size")?)?;
            let shape = self.sizes.get(shape).to_vec();
            entries.push((name, Entry::Tensor { dtype, shape, chunks }));
        }
        Ok(entries)
    }
}

fn field(pickle: &Pickle, object: Value, name: &str) -> Option<Value> {
    attribute(pickle, pickle.object(object)?.2.state?, name)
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
