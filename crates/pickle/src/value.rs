//! The values of a pickle.
//!
//! Objects are stored in one flat table and refer to each other by index. Sharing and cycles
//! therefore cost nothing, and neither loading nor dropping recurses. Code that walks a whole tree
//! must bound its own depth, since a cycle is a valid pickle.

/// A number, or a reference to anything larger.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value {
    /// `None`.
    None,
    /// A boolean.
    Bool(bool),
    /// An integer that fits 64 bits.
    Int(i64),
    /// A float.
    Float(f64),
    /// Anything else; see [`Pickle::node`]. Equal ids mean one Python object.
    Node(NodeId),
    /// What stands for an instance after [`Pickle::load_folding`].
    Folded([u32; 3]),
}

/// The index of a [`Node`] in its [`Pickle`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(pub(crate) usize);

/// A value that is not a plain number.
#[derive(Clone, Debug, PartialEq)]
pub enum Node {
    /// A string. Lone surrogates become U+FFFD.
    Str(String),
    /// `bytes`, a `bytearray`, or a Python 2 string that is not UTF-8.
    Bytes(Vec<u8>),
    /// A long integer, in little-endian two's complement.
    BigInt(Vec<u8>),
    /// A list.
    List(Vec<Value>),
    /// A tuple.
    Tuple(Vec<Value>),
    /// A set or frozen set.
    Set(Vec<Value>),
    /// A dict, in order. If a key comes twice, the later entry counts.
    Dict(Vec<(Value, Value)>),
    /// A class or function: its module and its name.
    Global(String, String),
    /// A class or function known only by its number in `copyreg`.
    Extension(u32),
    /// A call to a class or function, which is recorded but never run.
    Object(Box<Object>),
    /// A reference to something outside the pickle, such as a torch storage.
    Persistent(Value),
}

/// All that a pickle says about an instance.
#[derive(Clone, Debug, PartialEq)]
pub struct Object {
    /// The class or function.
    pub callable: Value,
    /// Its positional arguments.
    pub arguments: Vec<Value>,
    /// Its keyword arguments, as a dict.
    pub keywords: Option<Value>,
    /// What `__setstate__` would be given.
    pub state: Option<Value>,
    /// What would be appended, as to a `deque`.
    pub items: Vec<Value>,
    /// What would be set by key, as in an `OrderedDict`.
    pub entries: Vec<(Value, Value)>,
}

/// A loaded pickle: its objects and its root value.
#[derive(Clone, Debug)]
pub struct Pickle {
    pub(crate) nodes: Vec<Node>,
    pub(crate) root: Value,
}

impl Pickle {
    /// The root value, which `pickle.load` would return.
    pub fn root(&self) -> Value {
        self.root
    }

    /// What `value` refers to, unless it is a plain number or `None`.
    pub fn node(&self, value: Value) -> Option<&Node> {
        let Value::Node(id) = value else { return None };
        self.nodes.get(id.0)
    }

    /// Every reference to something outside the pickle.
    pub fn persistent_ids(&self) -> impl Iterator<Item = Value> {
        self.nodes
            .iter()
            .filter_map(|it| if let Node::Persistent(id) = it { Some(*id) } else { None })
    }

    /// The text of a string.
    pub fn str(&self, value: Value) -> Option<&str> {
        let Node::Str(text) = self.node(value)? else { return None };
        Some(text)
    }

    /// The items of a list, tuple or set.
    pub fn items(&self, value: Value) -> Option<&[Value]> {
        match self.node(value)? {
            Node::List(items) | Node::Tuple(items) | Node::Set(items) => Some(items),
            _ => None,
        }
    }

    /// The entries of a dict, or of an instance such as an `OrderedDict`.
    pub fn entries(&self, value: Value) -> Option<&[(Value, Value)]> {
        match self.node(value)? {
            Node::Dict(entries) => Some(entries),
            Node::Object(object) => Some(&object.entries),
            _ => None,
        }
    }

    /// Looks up a string key in `dict`.
    pub fn get(&self, dict: Value, key: &str) -> Option<Value> {
        let entry = self.entries(dict)?.iter().rfind(|entry| self.str(entry.0) == Some(key));
        entry.map(|entry| entry.1)
    }

    /// An instance, with the module and name of the class or function that makes it.
    pub fn object(&self, value: Value) -> Option<(&str, &str, &Object)> {
        let Node::Object(object) = self.node(value)? else { return None };
        let Node::Global(module, name) = self.node(object.callable)? else { return None };
        Some((module, name, object))
    }

    /// The name of a value's type, for messages.
    pub fn type_name(&self, value: Value) -> String {
        if let Some((module, name, _)) = self.object(value) {
            return format!("{module}.{name}");
        }
        let name = match (value, self.node(value)) {
            (Value::None, _) => "None",
            (Value::Bool(_), _) => "bool",
            (Value::Int(_), _) | (_, Some(Node::BigInt(_))) => "int",
            (Value::Float(_), _) => "float",
            (_, Some(Node::Str(_))) => "str",
            (_, Some(Node::Bytes(_))) => "bytes",
            (_, Some(Node::List(_))) => "list",
            (_, Some(Node::Tuple(_))) => "tuple",
            (_, Some(Node::Set(_))) => "set",
            (_, Some(Node::Dict(_))) => "dict",
            _ => "object",
        };
        name.to_owned()
    }
}
