//! Reads whatever PyYAML's safe dumper writes, as JSON values.
//!
//! A saved config holds all of a run's settings. A value that JSON cannot express, such as `.inf`
//! in the optimizer's section, must not make the file unreadable. It becomes a string, which causes
//! an error only if it is read as a number. It cannot become null, because null means the default.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, NonFiniteFloatPolicy, Options};

use crate::settings::Object;

pub(crate) fn parse(text: &str) -> Result<Value, serde_saphyr::Error> {
    let mut options = Options::default();
    options.non_finite_float_policy = NonFiniteFloatPolicy::AsString;
    options.ignore_binary_tag_for_string = true;
    // The last duplicate key wins, as in PyYAML.
    options.duplicate_keys = DuplicateKeyPolicy::LastWins;
    // A data blend lists every data file of the run, so the number of nodes is limited only by the
    // file's size. Alias expansion has a separate limit.
    if let Some(budget) = &mut options.budget {
        budget.max_nodes = budget.max_nodes.max(text.len());
        budget.max_events = budget.max_events.max(text.len());
        budget.enforce_alias_anchor_ratio = false;
    }
    serde_saphyr::from_str_with_options(text, options).map(|Any(value)| value)
}

/// A YAML value as JSON. Unlike [`Value`], it accepts keys of any type and integers of more than 64
/// bits.
struct Any(Value);

impl<'de> Deserialize<'de> for Any {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyVisitor).map(Self)
    }
}

struct AnyVisitor;

macro_rules! scalars {
    ($($method:ident($value:ident: $type:ty) => $json:expr;)*) => {$(
        fn $method<E>(self, $value: $type) -> Result<Value, E> {
            Ok($json.into())
        }
    )*};
}

impl<'de> Visitor<'de> for AnyVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a YAML value")
    }

    scalars! {
        visit_bool(it: bool) => it;
        visit_i64(it: i64) => it;
        visit_u64(it: u64) => it;
        visit_f64(it: f64) => it;
        visit_str(it: &str) => it;
        visit_i128(it: i128) => it.to_string();
        visit_u128(it: u128) => it.to_string();
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .map(|it| it.map(|Any(it)| it))
            .collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut object = Object::new();
        while let Some((Any(key), Any(value))) = entries.next_entry()? {
            object.insert(key.as_str().map_or_else(|| key.to_string(), String::from), value);
        }
        Ok(object.into())
    }
}
