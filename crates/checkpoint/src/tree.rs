//! A checkpoint's content: containers, plain values and lazy tensors.

use std::collections::{HashMap, HashSet};

use trainio_core::display::{excerpt, names};
use trainio_core::{Error, Result};

use crate::Tensor;

/// One value of a checkpoint, with all that is below it.
#[derive(Clone, Debug)]
pub enum Node {
    /// `None`.
    None,
    /// A boolean.
    Bool(bool),
    /// An integer of up to 64 bits.
    Int(i64),
    /// A longer integer, in little-endian two's complement.
    BigInt(Vec<u8>),
    /// A float.
    Float(f64),
    /// A string.
    Str(String),
    /// `bytes`.
    Bytes(Vec<u8>),
    /// A list.
    List(Vec<Node>),
    /// A tuple.
    Tuple(Vec<Node>),
    /// A dict.
    Dict(Dict),
    /// A tensor, or a NumPy array.
    Tensor(Tensor),
    /// A class, function or constant that was not imported, such as `torch.float32`.
    Name(String),
    /// An object that was not instantiated: its class name, and its arguments or state.
    Record(String, Box<Node>),
    /// A tensor of a kind that cannot be read, such as `sparse`.
    Unreadable(String),
}

/// A dict, in order.
#[derive(Clone, Debug, Default)]
pub struct Dict {
    /// The keys and values.
    pub entries: Vec<(Node, Node)>,
    /// For an `OrderedDict`, its attributes or `None`. Torch keeps each module's version there.
    pub attributes: Option<Box<Node>>,
}

impl Node {
    /// A plain dict with string keys.
    pub fn dict<K: Into<String>>(entries: impl IntoIterator<Item = (K, Self)>) -> Self {
        let entries = entries.into_iter().map(|(key, value)| (Self::Str(key.into()), value));
        Self::Dict(Dict { entries: entries.collect(), attributes: None })
    }

    /// The entry of a dict or a record.
    pub fn get(&self, key: &str) -> Option<&Self> {
        match self {
            Self::Dict(dict) => {
                let is_key = |node: &Self| matches!(node, Self::Str(text) if text == key);
                dict.entries.iter().rfind(|entry| is_key(&entry.0)).map(|entry| &entry.1)
            }
            Self::Record(_, content) => content.get(key),
            _ => None,
        }
    }

    /// Formats this value as a component of a dotted name.
    pub fn as_key(&self) -> String {
        match self {
            Self::Str(text) | Self::Name(text) => text.clone(),
            Self::Int(number) => number.to_string(),
            Self::Float(number) => format!("{number:?}"),
            Self::Bool(flag) => (if *flag { "True" } else { "False" }).into(),
            Self::None => "None".into(),
            Self::Tuple(items) => {
                format!("({})", items.iter().map(Self::as_key).collect::<Vec<_>>().join(", "))
            }
            Self::Record(class, content) => format!("{class}{}", content.as_key()),
            Self::Bytes(bytes) | Self::BigInt(bytes) => format!("b'{}'", bytes.escape_ascii()),
            _ => "?".into(),
        }
    }

    /// The direct children, each with its key or index.
    pub fn children(&self) -> Vec<(String, &Self)> {
        match self {
            Self::Dict(dict) => dict.entries.iter().map(|(key, it)| (key.as_key(), it)).collect(),
            Self::List(items) | Self::Tuple(items) => {
                items.iter().enumerate().map(|(index, it)| (index.to_string(), it)).collect()
            }
            Self::Record(_, content) => content.children(),
            _ => Vec::new(),
        }
    }

    /// Whether any tensor is here or below.
    pub fn has_tensors(&self) -> bool {
        match self {
            Self::Tensor(_) | Self::Unreadable(_) => true,
            Self::Dict(dict) => dict.entries.iter().any(|entry| entry.1.has_tensors()),
            Self::List(items) | Self::Tuple(items) => items.iter().any(Self::has_tensors),
            Self::Record(_, content) => content.has_tensors(),
            _ => false,
        }
    }

    /// The leaves by dotted name. A leaf is a tensor, or a whole subtree that contains no tensor.
    pub fn leaves(&self) -> Vec<(String, &Self)> {
        fn walk<'a>(node: &'a Node, name: String, leaves: &mut Vec<(String, &'a Node)>) {
            let is_branch = name.is_empty() && matches!(node, Node::Dict(_))
                || !matches!(node, Node::Tensor(_) | Node::Unreadable(_)) && node.has_tensors();
            if !is_branch {
                // A file may hold one bare value.
                return leaves.push((if name.is_empty() { "value".into() } else { name }, node));
            }
            for (key, child) in node.children() {
                walk(child, join(&name, &key), leaves);
            }
        }
        let mut leaves = Vec::new();
        walk(self, String::new(), &mut leaves);
        leaves
    }

    /// Fails if a tensor is of a kind that cannot be read.
    pub fn check_readable(&self) -> Result<()> {
        self.leaves().into_iter().try_for_each(|(name, leaf)| match leaf {
            Self::Unreadable(kind) => Err(unreadable(&name, kind)),
            _ => Ok(()),
        })
    }

    /// The tensors by dotted name. It is an error if one is unreadable, or two share a name.
    pub fn tensors(&self) -> Result<Vec<(String, Tensor)>> {
        let (mut tensors, mut seen) = (Vec::new(), HashSet::new());
        for (name, leaf) in self.leaves() {
            match leaf {
                Self::Unreadable(kind) => return Err(unreadable(&name, kind)),
                Self::Tensor(_) if !seen.insert(name.clone()) => return Err(name_clash(&name)),
                Self::Tensor(tensor) => tensors.push((name, tensor.clone())),
                _ => {}
            }
        }
        Ok(tensors)
    }

    /// The subtree under a dotted prefix. The prefix may end inside a dotted key: `model` selects
    /// from the key `model.bias`. Wrapper names such as `module` are skipped where the prefix does
    /// not match otherwise.
    pub fn select(&self, prefix: &str) -> Result<Self> {
        let (mut node, mut path) = (self.clone(), String::new());
        for part in prefix.trim_end_matches('.').split('.').filter(|_| !prefix.is_empty()) {
            node = node.descend_past_wrappers(part, 3).ok_or_else(|| {
                let mut found: Vec<_> = node.children().into_iter().map(|it| it.0).collect();
                found.iter_mut().for_each(|key| key.truncate(key.find('.').unwrap_or(key.len())));
                found.dedup();
                let place = if path.is_empty() { "the top".into() } else { format!("`{path}`") };
                Error::bad_input(format!("nothing is named `{}`", excerpt(prefix)))
                    .with_hint(format!("{place} holds {}", names(found)))
            })?;
            path = join(&path, part);
        }
        Ok(node)
    }

    fn descend_past_wrappers(&self, part: &str, max_wrappers: usize) -> Option<Self> {
        self.descend(part).or_else(|| {
            let remaining = max_wrappers.checked_sub(1)?;
            let mut inside = crate::names::WRAPPERS.iter().filter_map(|it| self.descend(it));
            inside.find_map(|node| node.descend_past_wrappers(part, remaining))
        })
    }

    fn descend(&self, part: &str) -> Option<Self> {
        let (mut exact, mut longer) = (None, Vec::new());
        for (key, child) in self.children() {
            match key.strip_prefix(part) {
                Some("") => exact = Some(child),
                Some(rest) if rest.starts_with('.') => longer.push((rest[1..].to_owned(), child)),
                _ => {}
            }
        }
        if longer.is_empty() {
            return exact.cloned();
        }
        let nested = exact.map(|node| match node {
            Self::Dict(_) => node.children(),
            _ => vec![(part.to_owned(), node)],
        });
        Some(Self::dict(nested.into_iter().flatten().chain(longer).map(|(k, v)| (k, v.clone()))))
    }

    /// Flattens the tree to one dict of dotted names, and replaces the leading components `old`
    /// with `new`. Either may be empty.
    pub fn rename_prefix(&self, old: &str, new: &str) -> Result<Self> {
        let (old, new) = (old.trim_end_matches('.'), new.trim_end_matches('.'));
        let prefix = if old.is_empty() { String::new() } else { format!("{old}.") };
        let (mut entries, mut seen, mut is_found) = (Vec::new(), HashSet::new(), false);
        for (name, leaf) in self.leaves() {
            let renamed = match name.strip_prefix(&prefix) {
                Some(rest) => Some(join(new, rest)),
                None => (name == old && !new.is_empty()).then(|| new.to_owned()),
            };
            is_found |= renamed.is_some();
            let name = renamed.unwrap_or(name);
            if !seen.insert(name.clone()) {
                return Err(name_clash(&name).at(format!("after renaming `{old}`")));
            }
            entries.push((name, leaf.clone()));
        }
        if !is_found {
            return Err(Error::bad_input(format!("no name starts with `{}`", excerpt(&prefix)))
                .with_hint("`trainio inspect` lists the names"));
        }
        Ok(Self::dict(entries))
    }

    /// Replaces each tensor. `change` sees tied tensors once, so they stay tied.
    pub fn map_tensors(&mut self, mut change: impl FnMut(&Tensor) -> Result<Tensor>) -> Result<()> {
        // The old tensors are kept alive, so that no new one takes their identity.
        let mut done: HashMap<usize, (Tensor, Tensor)> = HashMap::new();
        let mut pending = vec![self];
        while let Some(node) = pending.pop() {
            match node {
                Self::Tensor(tensor) => {
                    let new = match done.get(&tensor.identity()) {
                        Some((_, new)) => new.clone(),
                        None => change(tensor)?,
                    };
                    done.insert(tensor.identity(), (tensor.clone(), new.clone()));
                    *tensor = new;
                }
                Self::Dict(dict) => pending.extend(dict.entries.iter_mut().map(|it| &mut it.1)),
                Self::List(items) | Self::Tuple(items) => pending.extend(items),
                Self::Record(_, content) => pending.push(content),
                _ => {}
            }
        }
        Ok(())
    }
}

pub(crate) type Named<T> = Vec<(String, T)>;

/// Splits a tree's leaves into the readable tensors and all other values.
pub(crate) fn split_leaves(root: &Node) -> (Named<Tensor>, Named<&Node>) {
    let (mut tensors, mut others) = (Vec::new(), Vec::new());
    for (name, leaf) in root.leaves() {
        match leaf {
            Node::Tensor(tensor) => tensors.push((name, tensor.clone())),
            _ => others.push((name, leaf)),
        }
    }
    (tensors, others)
}

/// For each tensor, the name of an earlier one that it is tied to.
pub(crate) fn ties(tensors: &[(String, Tensor)]) -> Vec<Option<&str>> {
    let mut first = HashMap::new();
    let mut found = Vec::new();
    for (name, tensor) in tensors {
        let owner = *first.entry(tensor.identity()).or_insert(name);
        found.push((owner != name).then_some(owner.as_str()));
    }
    found
}

pub(crate) fn join(prefix: &str, key: &str) -> String {
    if prefix.is_empty() { key.to_owned() } else { format!("{prefix}.{key}") }
}

/// Whether `prefix` is the whole of `name`, or its leading components.
pub(crate) fn is_under(name: &str, prefix: &str) -> bool {
    name.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

pub(crate) fn name_clash(name: &str) -> Error {
    Error::bad_input(format!("two values would both be named `{name}`"))
        .with_hint("select one of the subtrees that they are in")
}

pub(crate) fn unreadable(name: &str, kind: &str) -> Error {
    Error::unsupported(format!("`{name}` is a {kind} tensor, which trainio does not read"))
        .with_hint("select another part of the checkpoint, or save it as a plain dense tensor")
}
