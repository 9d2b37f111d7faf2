//! From decoded columns to the JSON values that they were most likely made from.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Date32Type, Decimal128Type, Decimal256Type, Float16Type, Float32Type, Float64Type, Int8Type,
    Int16Type, Int32Type, Int64Type, UInt8Type, UInt16Type, UInt32Type, UInt64Type,
};
use arrow_array::{Array, RecordBatch, downcast_temporal_array};
use arrow_schema::DataType;
use serde_json::Value;
use trainio_core::{Error, Result, display};

use super::schema::{BYTES, JSON, TEXT};
use crate::{Row, json, keys, lines};

/// Some decoded rows.
pub(crate) struct Rows {
    pub(super) columns: RecordBatch,
    /// Every column of the file, decoded or not.
    pub(super) all_names: Arc<[String]>,
    pub num_rows_before: u64,
}

impl Rows {
    pub fn len(&self) -> usize {
        self.columns.num_rows()
    }

    pub fn parse(&self, index: usize, inexact: &mut Vec<String>) -> Result<Row> {
        let mut row = Row::with_capacity(self.columns.num_columns());
        for (field, column) in self.columns.schema_ref().fields().iter().zip(self.columns.columns())
        {
            let mut is_inexact = false;
            let value = value(column, index, &mut is_inexact).map_err(in_column(field.name()))?;
            inexact.extend(is_inexact.then(|| field.name().clone()));
            insert(&mut row, field.name().clone(), value)?;
        }
        Ok(row)
    }

    pub fn visit_texts(
        &self,
        index: usize,
        key: &str,
        each: &mut dyn FnMut(&str) -> Result<()>,
    ) -> Result<()> {
        let fields = self.columns.schema_ref().fields();
        let position = keys::position(fields.iter().map(|field| field.name().as_str()), key)?;
        let position = position.ok_or_else(|| keys::missing_key(key, self.all_names.iter()))?;
        let (column, name) = (self.columns.column(position), fields[position].name());
        match column.as_binary_view_opt() {
            Some(texts) if texts.is_valid(index) => {
                each(lines::utf8(texts.value(index)).map_err(in_column(name))?)
            }
            _ => {
                let value = value(column, index, &mut false).map_err(in_column(name))?;
                keys::visit_texts(key, &value, each)
            }
        }
    }
}

fn in_column(name: &str) -> impl Fn(Error) -> Error {
    move |error| Error::bad_row(format!("in `{name}`, {}", error.message()))
}

fn insert(object: &mut Row, key: String, value: Value) -> Result<()> {
    match object.entry(key) {
        serde_json::map::Entry::Vacant(entry) => drop(entry.insert(value)),
        serde_json::map::Entry::Occupied(entry) => {
            return Err(Error::bad_row(format!(
                "duplicate key `{}`",
                display::excerpt(entry.key())
            )));
        }
    }
    Ok(())
}

fn value(array: &dyn Array, index: usize, is_inexact: &mut bool) -> Result<Value> {
    if array.is_null(index) {
        return Ok(Value::Null);
    }
    let between = |offsets: &[i32]| offsets[index] as usize..offsets[index + 1] as usize;
    Ok(match array.data_type() {
        kind if *kind == TEXT => lines::utf8(array.as_binary_view().value(index))?.into(),
        kind if *kind == JSON => {
            json::parse_value(lines::utf8(array.as_binary::<i64>().value(index))?, is_inexact)?
        }
        DataType::List(_) => {
            let list = array.as_list::<i32>();
            let span = between(list.value_offsets());
            let mut items = Vec::with_capacity(span.len());
            for item in span {
                items.push(value(list.values(), item, is_inexact)?);
            }
            Value::Array(items)
        }
        DataType::Struct(fields) => {
            let mut object = Row::new();
            // Arrow gives each struct the fields of all the others, as nulls.
            for (field, column) in fields.iter().zip(array.as_struct().columns()) {
                if column.is_valid(index) && !field.data_type().is_null() {
                    insert(&mut object, field.name().clone(), value(column, index, is_inexact)?)?;
                }
            }
            Value::Object(object)
        }
        DataType::Map(..) => {
            let (map, mut object) = (array.as_map(), Row::new());
            for entry in between(map.value_offsets()) {
                let key = match value(map.keys(), entry, is_inexact)? {
                    Value::String(key) => key,
                    other => other.to_string(),
                };
                insert(&mut object, key, value(map.values(), entry, is_inexact)?)?;
            }
            Value::Object(object)
        }
        _ => exact_scalar(array, index).unwrap_or_else(|| {
            *is_inexact = true;
            time_text(array, index).into()
        }),
    })
}

fn exact_scalar(array: &dyn Array, index: usize) -> Option<Value> {
    macro_rules! of {
        ($type:ty) => {
            array.as_primitive::<$type>().value(index)
        };
    }
    let float = |number: f64| serde_json::Number::from_f64(number).map(Value::Number);
    // By way of its shortest digits, so that 0.1 does not become 0.10000000149.
    let short_float = |number: f32| float(number.to_string().parse().ok()?);
    Some(match array.data_type() {
        DataType::Null => Value::Null,
        DataType::Boolean => array.as_boolean().value(index).into(),
        DataType::Int8 => of!(Int8Type).into(),
        DataType::Int16 => of!(Int16Type).into(),
        DataType::Int32 => of!(Int32Type).into(),
        DataType::Int64 => of!(Int64Type).into(),
        DataType::UInt8 => of!(UInt8Type).into(),
        DataType::UInt16 => of!(UInt16Type).into(),
        DataType::UInt32 => of!(UInt32Type).into(),
        DataType::UInt64 => of!(UInt64Type).into(),
        DataType::Float16 => short_float(of!(Float16Type).to_f32())?,
        DataType::Float32 => short_float(of!(Float32Type))?,
        DataType::Float64 => float(of!(Float64Type))?,
        DataType::Decimal128(..) => {
            array.as_primitive::<Decimal128Type>().value_as_string(index).into()
        }
        DataType::Decimal256(..) => {
            array.as_primitive::<Decimal256Type>().value_as_string(index).into()
        }
        DataType::Date32 => {
            array.as_primitive::<Date32Type>().value_as_date(index)?.to_string().into()
        }
        // Old writers store text without saying so.
        kind if *kind == BYTES => {
            str::from_utf8(array.as_binary::<i32>().value(index)).ok()?.into()
        }
        _ => return None,
    })
}

/// A timestamp in UTC, or a time of day.
fn time_text(array: &dyn Array, index: usize) -> Option<String> {
    downcast_temporal_array!(
        array => match array.value_as_datetime(index) {
            Some(moment) => Some(moment.to_string()),
            None => array.value_as_time(index).map(|time| time.to_string()),
        },
        _ => None
    )
}
