//! Converts a pickle's values to a tree. Calls to torch's `_rebuild_*` functions become lazy
//! tensors, and other calls become [`Node::Record`].

use std::collections::{HashMap, HashSet};

use trainio_core::{Error, ErrorKind, Result};
use trainio_pickle::{Array, Node as Pickled, NodeId, Object, Pickle, Value};

use super::fsdp::share::Share;
use crate::blob::Blob;
use crate::tensor::dense_strides;
use crate::{Dict, Dtype, Node, Tensor, expansion_limit};

const MAX_DEPTH: usize = 128;
/// Real storage keys are short numbers. The length is limited because each use copies the key.
const MAX_ID_BYTES: usize = 256;

/// A storage that a pickle refers to.
pub(crate) struct StorageId {
    pub key: String,
    pub dtype: Dtype,
    pub num_bytes: u64,
}

impl StorageId {
    pub(crate) fn parse(pickle: &Pickle, id: Value) -> Result<Self> {
        let fields = match (pickle.items(id), pickle.str(id)) {
            (Some(&[_, class, key, _, Value::Int(count), ref view @ ..]), _) => {
                match (pickle.node(class), view) {
                    (Some(Pickled::Global(_, class)), [] | [Value::None]) => {
                        pickle.str(key).map(|key| (class.as_str(), key, count))
                    }
                    _ => None,
                }
            }
            (_, Some(text)) if text.len() <= MAX_ID_BYTES => Self::fields_of_text(text),
            _ => None,
        };
        let fields = fields.filter(|(_, key, _)| key.len() <= MAX_ID_BYTES);
        let (class, key, count) = fields.ok_or_else(|| malformed("storage"))?;
        let plain = Dtype::all().find(|it| it.storage_class() == Some(class));
        // The other classes are untyped, or belong to quantised tensors, which are never read.
        let dtype = plain.or_else(|| Dtype::named("int32").filter(|_| class == "QInt32Storage"));
        let dtype = dtype.unwrap_or(Dtype::U8);
        let num_bytes = u64::try_from(count).ok().and_then(|it| it.checked_mul(dtype.size()));
        Ok(Self {
            key: key.into(),
            dtype,
            num_bytes: num_bytes.ok_or_else(|| malformed("storage"))?,
        })
    }

    /// Protocol 0 prints the tuple: `('storage', <class 'torch.FloatStorage'>, '0', 'cpu', 6)`.
    fn fields_of_text(text: &str) -> Option<(&str, &str, i64)> {
        let bare = |field| str::trim_matches(field, |c| "()'>".contains(c));
        let [_, class, key, _, count, ..] = text.split(", ").map(bare).collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some((class.rsplit('.').next()?, key, count.parse().ok()?))
    }
}

/// Limits on the size of a tree and its tensors. A pickle can refer to one object many times, so a
/// tiny file could otherwise expand to a huge tree.
pub(crate) struct Budget {
    tree_bytes: u64,
    tensor_bytes: u64,
    expanded_bytes: u64,
    /// The NumPy arrays that have become tensors.
    pub num_arrays: u64,
}

impl Budget {
    pub(crate) fn new(num_stored: u64) -> Self {
        let limit = expansion_limit(num_stored);
        Self { tree_bytes: 64 << 20, tensor_bytes: limit, expanded_bytes: limit, num_arrays: 0 }
    }

    fn spend(allowance: &mut u64, amount: u64, what: &str) -> Result<()> {
        *allowance = allowance.checked_sub(amount).ok_or_else(|| {
            Error::unsupported(format!("it declares far more {what} than a file of its size holds"))
        })?;
        Ok(())
    }

    pub(crate) fn spend_on_tensor(&mut self, tensor: &Tensor) -> Result<()> {
        Self::spend(&mut self.tensor_bytes, tensor.num_bytes(), "tensor data")
    }

    pub(crate) fn spend_on_expanding(&mut self, blob: &Blob) -> Result<()> {
        Self::spend(&mut self.expanded_bytes, blob.len, "bytes")
    }
}

/// One rank's shares of the sharded tensors in its file, by dotted name.
pub(crate) type Shares = HashMap<String, Share<Tensor>>;

/// Builds the tree of a value in a pickle of `num_bytes`. `storage` finds the bytes of a storage.
pub(crate) fn tree_of(
    pickle: (&Pickle, u64),
    value: Value,
    storage: &dyn Fn(&StorageId) -> Result<Blob>,
    budget: &mut Budget,
) -> Result<Node> {
    tree_with(pickle, value, storage, budget, None)
}

/// [`tree_of`]. With `shares`, a sharded tensor becomes its local shard, and its place is added to
/// `shares`. Without, it is unreadable, so that nobody takes a shard for the whole.
pub(crate) fn tree_with(
    (pickle, num_bytes): (&Pickle, u64),
    value: Value,
    storage: &dyn Fn(&StorageId) -> Result<Blob>,
    budget: &mut Budget,
    shares: Option<&mut Shares>,
) -> Result<Node> {
    budget.tree_bytes += 128 * num_bytes;
    let (open, views, path) = Default::default();
    Builder { pickle, storage, budget, shares, open, views, path }.node(value)
}

/// A storage's key, and a view's type, offset, shape and strides.
type ViewKey = (String, Dtype, u64, Vec<u64>, Vec<u64>);

struct Builder<'a> {
    pickle: &'a Pickle,
    storage: &'a dyn Fn(&StorageId) -> Result<Blob>,
    budget: &'a mut Budget,
    shares: Option<&'a mut Shares>,
    /// The stack of objects that are being built, which detects cycles and limits the depth.
    open: HashSet<NodeId>,
    /// Identical views of a storage map to the same `Tensor`, so tied weights stay tied.
    views: HashMap<ViewKey, Tensor>,
    path: String,
}

impl<'a> Builder<'a> {
    fn spend(&mut self, num_bytes: usize) -> Result<()> {
        Budget::spend(&mut self.budget.tree_bytes, num_bytes as u64, "values")
    }

    fn node(&mut self, value: Value) -> Result<Node> {
        self.spend(size_of::<Node>() + self.path.len())?;
        let id = match value {
            Value::None | Value::Folded(_) => return Ok(Node::None),
            Value::Bool(flag) => return Ok(Node::Bool(flag)),
            Value::Int(number) => return Ok(Node::Int(number)),
            Value::Float(number) => return Ok(Node::Float(number)),
            Value::Node(id) => id,
        };
        if !self.open.insert(id) {
            return Ok(Node::Record("cycle".into(), Node::None.into()));
        } else if self.open.len() > MAX_DEPTH {
            return Err(Error::unsupported(format!("its values nest more than {MAX_DEPTH} deep")));
        }
        let node = match self.pickle.node(value).ok_or_else(|| malformed("value"))? {
            Pickled::Str(text) => Node::Str(text.clone()),
            Pickled::Bytes(bytes) => Node::Bytes(bytes.clone()),
            Pickled::BigInt(bytes) => Node::BigInt(bytes.clone()),
            Pickled::List(items) => Node::List(self.items(items)?),
            Pickled::Tuple(items) => Node::Tuple(self.items(items)?),
            Pickled::Set(items) => {
                let arguments = Node::Tuple(vec![Node::List(self.items(items)?)]);
                Node::Record("builtins.set".into(), arguments.into())
            }
            Pickled::Dict(entries) => Node::Dict(self.dict(entries)?),
            Pickled::Global(module, name) => Node::Name(full_name(module, name)),
            Pickled::Extension(number) => Node::Name(format!("copyreg.{number}")),
            Pickled::Object(object) => self.object(value, object)?,
            Pickled::Persistent(id) => {
                let id = StorageId::parse(self.pickle, *id)?;
                let shape = vec![id.num_bytes / id.dtype.size()];
                self.view(&id, (id.key.clone(), id.dtype, 0, shape, vec![1]))?
            }
        };
        match &node {
            Node::Str(text) | Node::Name(text) | Node::Record(text, _) => self.spend(text.len())?,
            Node::Bytes(bytes) | Node::BigInt(bytes) => self.spend(bytes.len())?,
            _ => {}
        }
        self.open.remove(&id);
        Ok(node)
    }

    fn items(&mut self, items: &[Value]) -> Result<Vec<Node>> {
        items.iter().map(|&item| self.node(item)).collect()
    }

    fn dict(&mut self, entries: &[(Value, Value)]) -> Result<Dict> {
        let (mut dict, length) = (Dict::default(), self.path.len());
        for &(key, value) in entries {
            let key = self.node(key)?;
            self.path += if length == 0 { "" } else { "." };
            self.path += &key.as_key();
            dict.entries.push((key, self.node(value)?));
            self.path.truncate(length);
        }
        Ok(dict)
    }

    fn object(&mut self, value: Value, object: &'a Object) -> Result<Node> {
        let class = self.name_of(object.callable)?;
        if let Some(node) = self.rebuild_tensor(&class, &object.arguments, 4)? {
            return Ok(node);
        } else if let Some(bytes) = self.pickle.raw_bytes(value) {
            return Ok(Node::Bytes(bytes.into()));
        } else if let Some(array) = self.pickle.array(value) {
            self.spend(array.bytes.len())?;
            if let Some(node) = of_numpy(array) {
                self.budget.num_arrays += u64::from(node.has_tensors());
                return Ok(node);
            }
        }
        let (mut dict, mut arguments) =
            (self.dict(&object.entries)?, self.items(&object.arguments)?);
        let state = self.node(object.state.unwrap_or(Value::None))?;
        match (class.as_str(), &mut arguments[..]) {
            ("collections.defaultdict", _) => return Ok(Node::Dict(dict)),
            ("collections.OrderedDict", arguments) => {
                // Python 2 gives the entries as a list of pairs.
                if let [Node::List(pairs)] = arguments {
                    dict.entries.extend(pairs.iter().filter_map(|pair| {
                        match pair {
                            Node::List(pair) | Node::Tuple(pair) => {
                                <[_; 2]>::try_from(pair.clone()).ok()
                            }
                            _ => None,
                        }
                        .map(Into::into)
                    }));
                }
                return Ok(Node::Dict(Dict { attributes: Some(state.into()), ..dict }));
            }
            _ => {}
        }
        // Before protocol 2, an instance is a call with its class, its base and the base's value.
        let class = match (class.as_str(), &arguments[..]) {
            ("copyreg._reconstructor", [Node::Name(own), _, base]) => {
                let own = own.clone();
                arguments = if matches!(base, Node::None) { vec![] } else { vec![base.clone()] };
                own
            }
            _ => class,
        };
        let keywords = self.node(object.keywords.unwrap_or(Value::None))?;
        let others = [
            ("__items__", Node::List(self.items(&object.items)?)),
            ("__arguments__", Node::Tuple(arguments)),
            ("__keywords__", keywords),
            ("__state__", module_content(state)),
        ];
        Ok(Node::Record(class, content(dict, others).into()))
    }

    fn name_of(&mut self, callable: Value) -> Result<String> {
        let name = match self.pickle.node(callable) {
            Some(Pickled::Global(module, name)) => full_name(module, name),
            _ => "object".into(),
        };
        self.spend(name.len()).map(|()| name)
    }

    /// The tensor that a `_rebuild_*` function of torch would return. `None` for other functions.
    fn rebuild_tensor(
        &mut self,
        function: &str,
        arguments: &[Value],
        depth: u8,
    ) -> Result<Option<Node>> {
        let name =
            function.strip_prefix("torch._utils.").or(function.strip_prefix("torch._tensor."));
        let Some(name) = name.and_then(|name| name.strip_prefix("_rebuild_")) else {
            return Ok(None);
        };
        let unreadable = |kind: &str| Ok(Some(Node::Unreadable(kind.into())));
        match (name, arguments) {
            ("tensor" | "tensor_v2" | "tensor_v3", _) => {
                let place = format!("`{}`", self.path);
                self.tensor(name == "tensor_v3", arguments).map(Some).map_err(|it| it.at(place))
            }
            ("parameter" | "parameter_with_state", &[data, ..]) => self.node(data).map(Some),
            ("device_tensor_from_cpu_tensor" | "device_tensor_from_numpy", &[data, ..]) => {
                self.node(data).map(Some)
            }
            ("from_type" | "from_type_v2", &[inner, class, arguments, ref state @ ..])
                if depth > 0 =>
            {
                let arguments = self.pickle.items(arguments).unwrap_or_default();
                let inner = self.name_of(inner)?;
                if let (Some(_), &[state]) = (&self.shares, state)
                    && let Some(node) = self.local_shards(class, arguments, state)?
                {
                    return Ok(Some(node));
                }
                self.rebuild_tensor(&inner, arguments, depth - 1)
            }
            ("wrapper_subclass", &[class, ..]) => {
                unreadable(&format!("`{}`", self.name_of(class)?))
            }
            ("qtensor", _) => unreadable("quantised"),
            _ => unreadable(name.split("_tensor").next().unwrap_or(name)),
        }
    }

    /// This rank's shard of a `DTensor` or `ShardedTensor`, or a list if it has not exactly one.
    /// `None` for other subclasses of `Tensor`.
    fn local_shards(
        &mut self,
        class: Value,
        arguments: &[Value],
        state: Value,
    ) -> Result<Option<Node>> {
        let unreadable = |kind: &str| Ok(Some(Node::Unreadable(kind.into())));
        let share = match Share::parse(self.pickle, &self.name_of(class)?, arguments, state) {
            Ok(Some(share)) => share,
            Ok(None) => return Ok(None),
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                return unreadable(error.message());
            }
            Err(error) => return Err(error.at(format!("`{}`", self.path))),
        };
        let Share { dtype, shape, shards: pickled, rank, min_ranks } = share;
        let (mut shards, mut nodes) = (Vec::new(), Vec::new());
        for (region, local) in pickled {
            let shard = match self.node(local)? {
                Node::Tensor(shard) => shard,
                other @ Node::Unreadable(_) => return Ok(Some(other)),
                _ => return Err(malformed("shard")),
            };
            let is_empty = region.volume() == 0 && shard.num_bytes() == 0;
            if shard.dtype() != dtype || shard.shape() != region.sizes && !is_empty {
                return unreadable("sharded (not as its placements say)");
            }
            nodes.push(Node::Tensor(shard.clone()));
            shards.push((region, shard));
        }
        if let Some(shares) = &mut self.shares {
            shares.insert(self.path.clone(), Share { dtype, shape, shards, rank, min_ranks });
        }
        Ok(if nodes.len() == 1 { nodes.pop() } else { Some(Node::List(nodes)) })
    }

    fn tensor(&mut self, names_dtype: bool, arguments: &[Value]) -> Result<Node> {
        let &[storage, Value::Int(offset @ 0..), shape, strides, ref rest @ ..] = arguments else {
            return Err(malformed("tensor"));
        };
        let Some(Pickled::Persistent(id)) = self.pickle.node(storage) else {
            return Ok(Node::Unreadable("separately pickled".into()));
        };
        let id = StorageId::parse(self.pickle, *id)?;
        let named = self.name_of(rest.get(2).copied().unwrap_or(Value::None))?;
        let dtype = if names_dtype {
            named.strip_prefix("torch.").and_then(Dtype::named)
        } else {
            Some(id.dtype)
        };
        let Some(dtype) = dtype else { return Ok(Node::Unreadable(format!("`{named}`"))) };
        let flags = rest.get(2 + usize::from(names_dtype)).and_then(|&it| self.pickle.entries(it));
        self.spend(flags.map_or(0, <[_]>::len))?;
        if flags.is_some_and(|flags| flags.iter().any(|flag| flag.1 == Value::Bool(true))) {
            return Ok(Node::Unreadable("lazily conjugated or negated".into()));
        }
        let (shape, strides) = (sizes(self.pickle, shape)?, sizes(self.pickle, strides)?);
        self.view(&id, (id.key.clone(), dtype, offset as u64, shape, strides))
    }

    fn view(&mut self, id: &StorageId, key: ViewKey) -> Result<Node> {
        self.spend(key.0.len() + 32 * key.3.len())?;
        let tensor = match self.views.get(&key) {
            Some(tensor) => tensor.clone(),
            None => Tensor::view(key.1, &key.3, (self.storage)(id)?, key.2, key.4.clone())?,
        };
        self.budget.spend_on_tensor(&tensor)?;
        self.views.insert(key, tensor.clone());
        Ok(Node::Tensor(tensor))
    }
}

/// The lengths in a tuple or a `torch.Size`.
pub(crate) fn sizes(pickle: &Pickle, value: Value) -> Result<Vec<u64>> {
    let inner = pickle.object(value).and_then(|(_, _, size)| size.arguments.first().copied());
    let size =
        |item: &Value| if let Value::Int(size @ 0..) = *item { Some(size as u64) } else { None };
    let items = pickle.items(inner.unwrap_or(value)).filter(|items| items.len() <= 64);
    items.and_then(|items| items.iter().map(size).collect()).ok_or_else(|| malformed("shape"))
}

pub(crate) fn malformed(what: &str) -> Error {
    Error::bad_input(format!("a {what} is not described as torch describes one"))
}

fn full_name(module: &str, name: &str) -> String {
    match module {
        "__builtin__" => format!("builtins.{name}"),
        "copy_reg" => format!("copyreg.{name}"),
        _ => format!("{module}.{name}"),
    }
}

/// Combines an instance's entries, items, arguments and state. If only one of them is non-empty,
/// that is the content. Otherwise the non-empty ones go into one dict.
fn content(mut dict: Dict, others: [(&str, Node); 4]) -> Node {
    let is_empty = |node: &Node| match node {
        Node::List(items) | Node::Tuple(items) => items.is_empty(),
        Node::Dict(dict) => dict.entries.is_empty(),
        _ => matches!(node, Node::None),
    };
    let mut others: Vec<_> = others.into_iter().filter(|(_, node)| !is_empty(node)).collect();
    if dict.entries.is_empty() && others.len() <= 1 {
        return others.pop().map_or(Node::Tuple(Vec::new()), |(_, node)| node);
    }
    dict.entries.extend(others.into_iter().map(|(key, node)| (Node::Str(key.into()), node)));
    Node::Dict(dict)
}

/// Gives the tensors of a pickled module the names that they have in its state dict.
fn module_content(state: Node) -> Node {
    const TABLES: [&str; 3] = ["_parameters", "_buffers", "_modules"];
    if TABLES.iter().any(|table| state.get(table).is_none()) {
        return state;
    }
    let Node::Dict(dict) = state else { return state };
    let entries = dict.entries.into_iter().flat_map(|entry| match entry {
        (Node::Str(key), Node::Dict(table)) if TABLES.contains(&key.as_str()) => table.entries,
        other => vec![other],
    });
    Node::Dict(Dict { entries: entries.collect(), attributes: None })
}

/// Converts a NumPy array to a tensor, and a real-valued NumPy scalar to a plain number.
fn of_numpy(array: Array<'_>) -> Option<Node> {
    let (dtype, mut bytes) = (Dtype::of_numpy(array.code)?, array.bytes.into_owned());
    if array.is_big_endian {
        let width = dtype.size() as usize / crate::numbers::values_per_element(dtype);
        bytes.chunks_mut(width).for_each(<[u8]>::reverse);
    }
    let shape = array.shape.iter().flatten().map(|&size| u64::try_from(size).ok());
    let mut shape: Vec<u64> = shape.collect::<Option<_>>()?;
    let dense = Tensor::from_bytes(dtype, &shape, bytes).ok()?;
    if array.shape.is_none() {
        match (array.code.as_bytes()[0], &dense.values().ok()?[..]) {
            (b'f', &[value]) => return Some(Node::Float(value)),
            (b'b', &[value]) => return Some(Node::Bool(value != 0.0)),
            (_, &[value]) if value.abs() < 9e15 => return Some(Node::Int(value as i64)),
            _ => {}
        }
    }
    if !array.is_column_major {
        return Some(Node::Tensor(dense));
    }
    shape.reverse();
    let strides = dense_strides(&shape).into_iter().rev().collect();
    Tensor::view(dtype, dense.shape(), dense.blobs().ok()?.pop()?, 0, strides)
        .ok()
        .map(Node::Tensor)
}
