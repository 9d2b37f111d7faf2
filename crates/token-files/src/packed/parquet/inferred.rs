//! The Arrow type of a column of JSON values, and the array that holds them.
//!
//! Values that no one type can hold, such as `42` and `"1/2"`, get Arrow's JSON type, which
//! `datasets` decodes to the values that were written.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::{
    ArrayRef, BooleanArray, Float64Array, Int64Array, ListArray, NullArray, StringArray,
    StructArray,
};
use arrow_buffer::{NullBuffer, OffsetBuffer};
use arrow_schema::{ArrowError, DataType, Field, Fields};
use serde_json::{Map, Value};

/// Objects with more keys than this among them are maps, and a column for each key would be waste.
const MAX_STRUCT_FIELDS: usize = 256;
/// Arrow's readers refuse a schema that is nested much deeper.
const MAX_DEPTH: usize = 16;
/// Every integer up to this size is exact as a 64-bit float.
const MAX_EXACT_INTEGER: u64 = 1 << f64::MANTISSA_DIGITS;

/// The narrowest type of the values that were seen so far.
#[derive(Clone, Debug, Default)]
pub(super) enum Inferred {
    #[default]
    Null,
    Flag,
    Integer {
        fits_float: bool,
    },
    Float,
    Text,
    List(Box<Self>),
    Struct(Vec<(String, Self)>),
    Json,
}

impl Inferred {
    /// Widens the type to hold `value`. A struct fills missing keys with nulls, and a float column
    /// turns 1 into 1.0. If `is_exact`, such values make the type JSON instead.
    pub(super) fn add(&mut self, value: &Value, is_exact: bool) {
        self.add_at(0, value, is_exact);
    }

    fn add_at(&mut self, depth: usize, value: &Value, is_exact: bool) {
        if matches!(self, Self::Null) {
            *self = match value {
                Value::Null => return,
                _ if depth == MAX_DEPTH => Self::Json,
                Value::Bool(_) => Self::Flag,
                Value::Number(number) if number.is_f64() => Self::Float,
                Value::Number(_) => Self::Integer { fits_float: true },
                Value::String(_) => Self::Text,
                Value::Array(_) => Self::List(Box::default()),
                Value::Object(object) => {
                    Self::Struct(object.keys().map(|key| (key.clone(), Self::Null)).collect())
                }
            };
        }
        let fits_float = || value.as_i64().is_some_and(|it| it.unsigned_abs() <= MAX_EXACT_INTEGER);
        match (&mut *self, value) {
            (_, Value::Null) | (Self::Flag, Value::Bool(_)) | (Self::Text, Value::String(_)) => {}
            (Self::Integer { fits_float: all }, _) if value.is_i64() => *all &= fits_float(),
            (Self::Integer { fits_float: true }, _) if value.is_f64() && !is_exact => {
                *self = Self::Float;
            }
            (Self::Float, _) if value.is_f64() || fits_float() && !is_exact => {}
            (Self::List(item), Value::Array(items)) => {
                items.iter().for_each(|it| item.add_at(depth + 1, it, is_exact));
            }
            (Self::Struct(fields), Value::Object(object))
                if !is_exact || fields.iter().map(|(key, _)| key).eq(object.keys()) =>
            {
                if !add_members(fields, object, |it, value| it.add_at(depth + 1, value, is_exact)) {
                    *self = Self::Json;
                }
            }
            _ => *self = Self::Json,
        }
    }

    /// Parquet has no struct without fields.
    fn is_json(&self) -> bool {
        matches!(self, Self::Json) || matches!(self, Self::Struct(fields) if fields.is_empty())
    }

    /// For each column that Parquet stores for this type, in order, whether it holds JSON.
    pub(super) fn json_leaves(&self) -> Vec<bool> {
        match self {
            Self::List(item) => item.json_leaves(),
            Self::Struct(fields) if !self.is_json() => {
                fields.iter().flat_map(|(_, kind)| kind.json_leaves()).collect()
            }
            _ => vec![self.is_json()],
        }
    }

    pub(super) fn field(&self, name: &str) -> Field {
        let field = |kind| Field::new(name, kind, true);
        match self {
            Self::Null => field(DataType::Null),
            Self::Flag => field(DataType::Boolean),
            Self::Integer { .. } => field(DataType::Int64),
            Self::Float => field(DataType::Float64),
            Self::Text => field(DataType::Utf8),
            Self::List(item) => field(DataType::List(item.item_field())),
            Self::Struct(fields) if !self.is_json() => field(DataType::Struct(fields_of(fields))),
            Self::Struct(_) | Self::Json => {
                let extension = [("name", "arrow.json"), ("metadata", "")];
                let entry =
                    |(key, value): (_, &str)| (format!("ARROW:extension:{key}"), value.into());
                field(DataType::Utf8)
                    .with_metadata(HashMap::<_, String>::from(extension.map(entry)))
            }
        }
    }

    fn item_field(&self) -> Arc<Field> {
        self.field("element").into()
    }

    /// The array of `values`, all of which this type has seen.
    pub(super) fn array(&self, values: &[&Value]) -> Result<ArrayRef, ArrowError> {
        let each = || values.iter().copied();
        let nulls = || Some(NullBuffer::from_iter(each().map(|it| !it.is_null())));
        Ok(match self {
            Self::Null => Arc::new(NullArray::new(values.len())),
            Self::Flag => Arc::new(BooleanArray::from_iter(each().map(Value::as_bool))),
            Self::Integer { .. } => Arc::new(Int64Array::from_iter(each().map(Value::as_i64))),
            Self::Float => Arc::new(Float64Array::from_iter(each().map(Value::as_f64))),
            Self::Text => Arc::new(StringArray::from_iter(each().map(Value::as_str))),
            Self::List(item) => {
                let lists = || each().map(|it| it.as_array().map_or(&[][..], Vec::as_slice));
                let offsets = OffsetBuffer::from_lengths(lists().map(<[Value]>::len));
                let items = item.array(&Vec::from_iter(lists().flatten()))?;
                Arc::new(ListArray::try_new(item.item_field(), offsets, items, nulls())?)
            }
            Self::Struct(fields) if !self.is_json() => {
                let members = members_of(fields, values)?;
                Arc::new(StructArray::try_new(fields_of(fields), members, nulls())?)
            }
            Self::Struct(_) | Self::Json => {
                let texts = each().map(|it| (!it.is_null()).then(|| it.to_string()));
                Arc::new(StringArray::from_iter(texts))
            }
        })
    }
}

/// Calls `add` on the type and the value of each key. Returns false if there are too many keys.
fn add_members(
    fields: &mut Vec<(String, Inferred)>,
    object: &Map<String, Value>,
    add: impl Fn(&mut Inferred, &Value),
) -> bool {
    object.iter().all(|(key, value)| {
        add(type_of(fields, key), value);
        fields.len() <= MAX_STRUCT_FIELDS
    })
}

/// The type of the field `key`, which is added if it is new.
pub(super) fn type_of<'a>(fields: &'a mut Vec<(String, Inferred)>, key: &str) -> &'a mut Inferred {
    let at = fields.iter().position(|(own, _)| own == key).unwrap_or(fields.len());
    fields.extend((at == fields.len()).then(|| (key.to_owned(), Inferred::Null)));
    &mut fields[at].1
}

pub(super) fn fields_of(fields: &[(String, Inferred)]) -> Fields {
    fields.iter().map(|(name, kind)| kind.field(name)).collect()
}

/// One array for each field of `objects`.
pub(super) fn members_of(
    fields: &[(String, Inferred)],
    objects: &[&Value],
) -> Result<Vec<ArrayRef>, ArrowError> {
    let column = |name: &str| Vec::from_iter(objects.iter().map(|object| &object[name]));
    fields.iter().map(|(name, kind)| kind.array(&column(name))).collect()
}
