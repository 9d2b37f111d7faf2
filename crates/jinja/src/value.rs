//! The values of a template, with Python's rules for truth, equality and order.

use std::cell::Cell;
use std::cmp::Ordering;
use std::rc::Rc;

use crate::functions::Function;
use crate::origin::{ChatPlace, Part, Text, Tracked};
use crate::program::Macro;
use crate::{Budget, Fault, Outcome};

/// The deepest nesting of a value. It is above the 128 levels that JSON input can have.
const MAX_NESTING: u16 = 160;

/// A value in a template. Cloning is cheap, because strings and containers are shared.
#[derive(Clone, Default)]
pub enum Value<'a> {
    /// Jinja's undefined value, which a missing variable or key gives.
    #[default]
    Undefined,
    /// Python's `None`.
    None,
    /// `True` or `False`.
    Bool(bool),
    /// An integer, wide enough for every integer of JSON input.
    Int(Wide),
    /// A floating-point number.
    Float(f64),
    /// A string with its origins.
    Str(Text<'a>),
    /// A string that was marked with `| safe`. Any plain string that is added to it is
    /// HTML-escaped.
    Markup(Rc<Tracked>),
    /// A list, tuple, range, dict view or generator.
    Sequence(Rc<Sequence<'a>>),
    /// A dict.
    Dict(Rc<Dict<'a>>),
    /// A namespace, as an index into the render's table of namespaces. With an index, namespaces
    /// can refer to each other and still be freed.
    Namespace(usize),
    /// The `loop` variable of a `for` loop.
    Loop(Rc<Loop<'a>>),
    /// A macro that the template has defined.
    Macro(&'a Macro),
    /// A global function, such as `range`.
    Function(Function),
    /// A method that is named but not called, like `schema.items` where there is no such key.
    Method,
}

/// An `i128` that does not widen the alignment of [`Value`].
#[derive(Clone, Copy)]
#[repr(Rust, packed(8))]
pub struct Wide(i128);

impl Wide {
    pub(crate) fn get(self) -> i128 {
        self.0
    }
}

/// Python's kinds of sequence differ in how they print, and in what they allow.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    List,
    Tuple,
    Range,
    /// The keys, values or items of a dict.
    View,
    /// What `select` and `map` give: always true, and without length or index.
    Generator,
}

/// A container's size and depth. It is stored, so that limits are checked without a traversal.
#[derive(Clone, Copy, Default)]
struct Extent {
    size: usize,
    depth: u16,
}

impl Extent {
    fn around<'v, 'a: 'v>(values: impl Iterator<Item = &'v Value<'a>>) -> Outcome<Self> {
        let inner = values.map(Value::extent).fold(Self::default(), |all, one| Self {
            size: all.size.saturating_add(one.size).saturating_add(size_of::<Value>()),
            depth: all.depth.max(one.depth),
        });
        if inner.depth >= MAX_NESTING {
            return Err(Fault::limit(format_args!("{MAX_NESTING} levels in one value")));
        }
        Ok(Self { depth: inner.depth + 1, ..inner })
    }
}

/// The contents of a list, tuple, range, dict view or generator.
pub struct Sequence<'a> {
    pub(crate) kind: Kind,
    /// The items. Even a generator's are computed in advance.
    pub items: Vec<Value<'a>>,
    extent: Extent,
    is_visited: Cell<bool>,
}

/// The contents of a dict, in insertion order.
pub struct Dict<'a> {
    pub(crate) entries: Vec<(Value<'a>, Value<'a>)>,
    /// The message that this is, or is a copy of.
    pub(crate) message: Option<ChatPlace>,
    extent: Extent,
}

impl<'a> Dict<'a> {
    pub(crate) fn field(&self, name: &str) -> Option<&Value<'a>> {
        self.entries.iter().find(|(key, _)| key.is_word(name)).map(|(_, value)| value)
    }

    pub(crate) fn get(&self, wanted: &Value<'a>) -> Option<&Value<'a>> {
        self.entries.iter().find(|(key, _)| key.equals(wanted)).map(|(_, value)| value)
    }
}

/// The state of a running `for` loop.
pub struct Loop<'a> {
    pub(crate) over: Rc<Sequence<'a>>,
    pub(crate) index: Cell<usize>,
    /// Whether the template has read the number of iterations, as with `loop.length`.
    pub(crate) is_length_known: Cell<bool>,
}

impl Loop<'_> {
    pub(crate) fn len(&self) -> usize {
        self.is_length_known.set(true);
        self.over.items.len()
    }
}

impl<'a> Value<'a> {
    pub(crate) fn int(number: impl TryInto<i128>) -> Self {
        number.try_into().map_or(Self::Undefined, |number| Self::Int(Wide(number)))
    }

    pub(crate) fn sequence(kind: Kind, items: Vec<Self>) -> Outcome<Self> {
        let extent = Extent::around(items.iter())?;
        Ok(Self::Sequence(Rc::new(Sequence { kind, items, extent, is_visited: Cell::new(false) })))
    }

    /// A list. Fails if the value would be nested too deeply.
    pub fn list(items: Vec<Self>) -> Outcome<Self> {
        Self::sequence(Kind::List, items)
    }

    /// A dict, whose keys must all differ. Pass `message` if the dict is a chat message, so that a
    /// loop over it starts that message's turn. Fails if the value would be nested too deeply.
    pub fn dict(entries: Vec<(Self, Self)>, message: Option<ChatPlace>) -> Outcome<Self> {
        let extent = Extent::around(entries.iter().flat_map(|(key, value)| [key, value]))?;
        Ok(Self::Dict(Rc::new(Dict { entries, message, extent })))
    }

    /// A dict that the template builds. If it has a `role`, it counts as the message that its
    /// values were copied from.
    pub(crate) fn built_dict(pairs: Vec<(Self, Self)>, budget: &Budget) -> Outcome<Self> {
        budget.steps(pairs.len().saturating_mul(pairs.len()) / 8)?;
        let mut entries: Vec<(Self, Self)> = Vec::with_capacity(pairs.len());
        for (key, value) in pairs {
            key.need_hashable()?;
            budget.read(key.size().saturating_mul(entries.len()))?;
            match entries.iter_mut().find(|(known, _)| known.equals(&key)) {
                Some(entry) => entry.1 = value,
                None => entries.push((key, value)),
            }
        }
        let field = |name| entries.iter().find(|(key, _)| key.as_str() == Some(name));
        let sources = ["role", "content", "tool_calls"].into_iter().filter_map(field);
        let message = field("role").and(sources.filter_map(|(_, value)| value.source()).next());
        Self::dict(entries, message)
    }

    /// The message that the first piece of this value was copied from.
    fn source(&self) -> Option<ChatPlace> {
        match self {
            Self::Sequence(sequence) => sequence.items.first()?.source(),
            Self::Dict(dict) => dict.entries.last()?.1.source(),
            _ => {
                let mut found = None;
                self.as_text()?.visit(|_, origin| {
                    let part = origin.source.part;
                    if !matches!(
                        part,
                        Part::Template | Part::ToolDefinition | Part::Context | Part::Document
                    ) {
                        found.get_or_insert(origin.source);
                    }
                });
                found
            }
        }
    }

    fn extent(&self) -> Extent {
        match self {
            Self::Str(text) => Extent { size: text.size(), depth: 0 },
            Self::Markup(text) => Extent { size: text.size(), depth: 0 },
            Self::Sequence(sequence) => sequence.extent,
            Self::Dict(dict) => dict.extent,
            Self::Loop(state) => state.over.extent,
            _ => Extent::default(),
        }
    }

    /// About how many bytes a walk over the whole value would read.
    pub(crate) fn size(&self) -> usize {
        self.extent().size
    }

    /// The text, if this is a string.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Str(text) => Some(text.as_str()),
            Self::Markup(text) => Some(text.as_str()),
            _ => None,
        }
    }

    /// Whether this is the string `word`. Keys and roles are so short that a call to `memcmp` would
    /// take longer than comparing them.
    #[inline]
    pub(crate) fn is_word(&self, word: &str) -> bool {
        fn have_same_ends<const N: usize>(a: &[u8], b: &[u8]) -> bool {
            a.first_chunk::<N>() == b.first_chunk() && a.last_chunk::<N>() == b.last_chunk()
        }
        let Some(text) = self.as_str().filter(|text| text.len() == word.len()) else {
            return false;
        };
        match word.len() {
            4..=8 => have_same_ends::<4>(text.as_bytes(), word.as_bytes()),
            9..=16 => have_same_ends::<8>(text.as_bytes(), word.as_bytes()),
            _ => text == word,
        }
    }

    pub(crate) fn as_text(&self) -> Option<Text<'a>> {
        match self {
            Self::Str(text) => Some(text.clone()),
            Self::Markup(text) => Some(Text::Shared(text.clone())),
            _ => None,
        }
    }

    pub(crate) fn as_int(&self) -> Option<i128> {
        match *self {
            Self::Int(number) => Some(number.get()),
            Self::Bool(flag) => Some(flag.into()),
            _ => None,
        }
    }

    pub(crate) fn as_float(&self) -> Option<f64> {
        match *self {
            Self::Float(number) => Some(number),
            _ => self.as_int().map(|number| number as f64),
        }
    }

    pub(crate) fn need_text(&self) -> Outcome<Text<'a>> {
        self.as_text().ok_or_else(|| self.is_not("a string"))
    }

    pub(crate) fn need_int(&self) -> Outcome<i128> {
        self.as_int().ok_or_else(|| self.is_not("an integer"))
    }

    /// Fails for what Python refuses as the key of a dict.
    pub(crate) fn need_hashable(&self) -> Outcome<()> {
        match self {
            Self::Sequence(all) if matches!(all.kind, Kind::Range | Kind::Generator) => Ok(()),
            Self::Sequence(all) if all.kind == Kind::Tuple => {
                all.items.iter().try_for_each(|item| match item {
                    Self::Sequence(_) => Err(Fault::unsupported("a nested key")),
                    _ => item.need_hashable(),
                })
            }
            Self::Sequence(_) | Self::Dict(_) => Err(self.is_not("a key")),
            _ => Ok(()),
        }
    }

    /// Returns `text`, marked `safe` if `self` is.
    pub(crate) fn keep_markup(&self, text: Self) -> Self {
        match (self, &text) {
            (Self::Markup(_), Self::Str(text)) => super::strings::markup(text),
            _ => text,
        }
    }

    pub(crate) fn is_not(&self, expected: &str) -> Fault {
        Fault::failed(format!("expected {expected}, found {}", self.description()))
    }

    pub(crate) fn description(&self) -> &'static str {
        match self {
            Self::Undefined => "an undefined value",
            Self::None => "none",
            Self::Bool(_) => "a boolean",
            Self::Int(_) | Self::Float(_) => "a number",
            Self::Str(_) | Self::Markup(_) => "a string",
            Self::Sequence(sequence) => match sequence.kind {
                Kind::List => "a list",
                Kind::Tuple => "a tuple",
                Kind::Range => "a range",
                Kind::View => "a view of a dict",
                Kind::Generator => "a generator",
            },
            Self::Dict(_) => "a dict",
            Self::Namespace(_) => "a namespace",
            Self::Loop(_) => "a loop",
            Self::Macro(_) | Self::Function(_) | Self::Method => "a function",
        }
    }

    pub(crate) fn is_true(&self) -> bool {
        match self {
            Self::Undefined | Self::None => false,
            Self::Bool(flag) => *flag,
            Self::Int(number) => number.get() != 0,
            Self::Float(number) => *number != 0.0,
            Self::Str(_) | Self::Markup(_) => self.as_str() != Some(""),
            Self::Sequence(all) => all.kind == Kind::Generator || !all.items.is_empty(),
            Self::Dict(dict) => !dict.entries.is_empty(),
            _ => true,
        }
    }

    pub(crate) fn len(&self) -> Option<usize> {
        match self {
            Self::Undefined => Some(0),
            Self::Sequence(all) => (all.kind != Kind::Generator).then_some(all.items.len()),
            Self::Dict(dict) => Some(dict.entries.len()),
            Self::Loop(state) => Some(state.len()),
            _ => self.as_str().map(|text| text.chars().count()),
        }
    }

    /// What a loop over this value visits.
    pub(crate) fn iterate(&self, budget: &Budget) -> Outcome<Rc<Sequence<'a>>> {
        let items = match self {
            // A Python generator would resume wherever its first use happened to stop.
            Self::Sequence(all) if all.kind == Kind::Generator && all.is_visited.replace(true) => {
                return Err(Fault::unsupported(
                    "using a result of `select` or `map` twice without `| list`",
                ));
            }
            Self::Sequence(sequence) => return Ok(sequence.clone()),
            Self::Loop(_) => return Err(Fault::unsupported("looping over `loop`")),
            Self::Undefined => Vec::new(),
            Self::Dict(dict) => {
                budget.build_list(dict.entries.len())?;
                dict.entries.iter().map(|(key, _)| key.clone()).collect()
            }
            _ => {
                let text = self.as_text().ok_or_else(|| self.is_not("something to loop over"))?;
                budget.build_list(text.len().saturating_mul(4))?;
                let chars = text.as_str().char_indices();
                chars.map(|(at, c)| text.slice(at..at + c.len_utf8()).into()).collect()
            }
        };
        let extent = Extent::around(items.iter())?;
        Ok(Rc::new(Sequence { kind: Kind::List, items, extent, is_visited: Cell::new(false) }))
    }

    pub(crate) fn equals(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Str(a), Self::Str(b)) => a.as_str() == b.as_str(),
            (Self::Undefined, Self::Undefined) | (Self::None, Self::None) => true,
            (Self::Namespace(a), Self::Namespace(b)) => a == b,
            (Self::Macro(a), Self::Macro(b)) => std::ptr::eq(*a, *b),
            (Self::Sequence(a), Self::Sequence(b)) if a.kind == Kind::Generator => Rc::ptr_eq(a, b),
            (Self::Sequence(a), Self::Sequence(b)) => {
                (a.kind, a.items.len()) == (b.kind, b.items.len())
                    && a.items.iter().zip(&b.items).all(|(a, b)| a.equals(b))
            }
            (Self::Dict(a), Self::Dict(b)) => {
                let in_b = |(key, x): &(Self, Self)| b.get(key).is_some_and(|y| x.equals(y));
                Rc::ptr_eq(a, b) || a.entries.len() == b.entries.len() && a.entries.iter().all(in_b)
            }
            (Self::Sequence(_), _) => false,
            _ => self.order(other) == Some(Ordering::Equal),
        }
    }

    /// Python's order of two values, or `None` if Python refuses to compare them.
    pub(crate) fn order(&self, other: &Self) -> Option<Ordering> {
        if let (Some(a), Some(b)) = (self.as_int(), other.as_int()) {
            return Some(a.cmp(&b));
        }
        match (self, other) {
            (Self::Sequence(a), Self::Sequence(b))
                if a.kind == b.kind && matches!(a.kind, Kind::List | Kind::Tuple) =>
            {
                match a.items.iter().zip(&b.items).find(|(a, b)| !a.equals(b)) {
                    Some((a, b)) => a.order(b),
                    None => Some(a.items.len().cmp(&b.items.len())),
                }
            }
            (Self::Str(_) | Self::Markup(_), _) => Some(self.as_str()?.cmp(other.as_str()?)),
            _ => self.as_float()?.partial_cmp(&other.as_float()?),
        }
    }
}

impl<'a> From<Text<'a>> for Value<'a> {
    fn from(text: Text<'a>) -> Self {
        Self::Str(text)
    }
}

impl From<Tracked> for Value<'_> {
    fn from(text: Tracked) -> Self {
        Self::Str(text.into())
    }
}

impl<'a> From<&'a str> for Value<'a> {
    fn from(text: &'a str) -> Self {
        Self::Str(text.into())
    }
}
