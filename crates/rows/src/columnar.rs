//! Converts Arrow's columns to the JSON values that they were most likely made from. The columns
//! come from Parquet, from an Arrow file or from memory.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{
    Date32Type, Decimal32Type, Decimal64Type, Decimal128Type, Decimal256Type, Float16Type,
    Float32Type, Float64Type, Int8Type, Int16Type, Int32Type, Int64Type, UInt8Type, UInt16Type,
    UInt32Type, UInt64Type,
};
use arrow_array::{
    Array, MapArray, RecordBatch, StructArray, downcast_dictionary_array, downcast_temporal_array,
};
use arrow_schema::{DataType, Field};
use serde_json::Value;
use trainio_core::{Error, Result, display};

use crate::{Row, json, keys, lines};

/// The types that Parquet's text and JSON are decoded to. Views point into the page, so text is
/// never copied.
pub(crate) const PARQUET_TEXT: DataType = DataType::BinaryView;
pub(crate) const PARQUET_JSON: DataType = DataType::LargeBinary;

/// Some decoded rows.
pub(crate) struct Rows {
    pub columns: RecordBatch,
    /// Every column of the file, decoded or not.
    pub all_names: Arc<[String]>,
    pub num_rows_before: u64,
    /// Whether [`PARQUET_TEXT`] and [`PARQUET_JSON`] stand for text, and not for binary data.
    pub is_parquet: bool,
}

/// One value, as it lies in its column.
enum Cell<'a> {
    /// Text that may not be valid UTF-8.
    Text(&'a [u8]),
    Json(&'a [u8]),
    List(&'a Field, &'a dyn Array, Range<usize>),
    Struct(&'a StructArray, usize),
    Map(&'a MapArray, Range<usize>),
    Exact(Value),
    /// What stands in for a value that JSON cannot hold.
    Inexact(Value),
}

impl Rows {
    /// Rows whose columns have Arrow's own types.
    pub(crate) fn of_arrow(columns: RecordBatch, num_rows_before: u64) -> Self {
        let all_names = columns.schema_ref().fields().iter().map(|it| it.name().clone()).collect();
        Self { columns, all_names, num_rows_before, is_parquet: false }
    }

    pub(crate) fn len(&self) -> usize {
        self.columns.num_rows()
    }

    pub(crate) fn parse(&self, index: usize, inexact: &mut Vec<String>) -> Result<Row> {
        let mut row = Row::with_capacity(self.columns.num_columns());
        for (field, column) in self.columns.schema_ref().fields().iter().zip(self.columns.columns())
        {
            let mut is_inexact = false;
            let value = self.value(self.cell(field, column, index), &mut is_inexact);
            let value = value.map_err(in_column(field.name()))?;
            inexact.extend(is_inexact.then(|| field.name().clone()));
            insert(&mut row, field.name().clone(), value)?;
        }
        Ok(row)
    }

    pub(crate) fn visit_texts(
        &self,
        index: usize,
        key: &str,
        each: &mut dyn FnMut(&str) -> Result<()>,
    ) -> Result<()> {
        let fields = self.columns.schema_ref().fields();
        let position = keys::position(fields.iter().map(|field| field.name().as_str()), key)?;
        let position = position.ok_or_else(|| keys::missing_key(key, self.all_names.iter()))?;
        let (field, column) = (&fields[position], self.columns.column(position));
        match self.cell(field, column, index) {
            Cell::Text(text) => each(lines::utf8(text).map_err(in_column(field.name()))?),
            cell => {
                let value = self.value(cell, &mut false).map_err(in_column(field.name()))?;
                keys::visit_texts(key, &value, each)
            }
        }
    }

    /// The rows as JSON lines. A value that JSON cannot hold is written as `NaN`, unless it has a
    /// text.
    pub(crate) fn to_lines(&self) -> Result<Vec<u8>> {
        let (mut text, fields) = (Vec::new(), self.columns.schema_ref().fields());
        for index in 0..self.len() {
            let columns = fields.iter().zip(self.columns.columns());
            let cells = columns.map(|(field, it)| Ok((field.name(), self.cell(field, it, index))));
            self.write_object(cells, &mut text)?;
            text.push(b'\n');
        }
        Ok(text)
    }

    fn write(&self, cell: Cell<'_>, text: &mut Vec<u8>) -> Result<()> {
        match cell {
            Cell::Text(bytes) => json::write_string(lines::utf8(bytes)?, text),
            Cell::List(field, items, span) => {
                text.push(b'[');
                for item in span.clone() {
                    text.extend((item > span.start).then_some(b','));
                    self.write(self.cell(field, items, item), text)?;
                }
                text.push(b']');
            }
            Cell::Struct(array, index) => {
                self.write_object(self.members(array, index).map(Ok), text)?;
            }
            Cell::Map(map, span) => self.write_object(self.entries(map, span), text)?,
            Cell::Inexact(Value::Null) => text.extend(b"NaN"),
            other => text.extend(self.value(other, &mut false)?.to_string().as_bytes()),
        }
        Ok(())
    }

    fn write_object<'a>(
        &self,
        members: impl Iterator<Item = Result<(impl AsRef<str>, Cell<'a>)>>,
        text: &mut Vec<u8>,
    ) -> Result<()> {
        text.push(b'{');
        for (number, member) in members.enumerate() {
            let (name, cell) = member?;
            text.extend((number > 0).then_some(b','));
            json::write_string(name.as_ref(), text);
            text.push(b':');
            self.write(cell, text)?;
        }
        text.push(b'}');
        Ok(())
    }

    fn value(&self, cell: Cell<'_>, is_inexact: &mut bool) -> Result<Value> {
        let mut object = Row::new();
        match cell {
            Cell::Text(text) => return Ok(lines::utf8(text)?.into()),
            Cell::Json(text) => return json::parse_value(lines::utf8(text)?, is_inexact),
            Cell::Exact(value) => return Ok(value),
            Cell::Inexact(value) => {
                *is_inexact = true;
                return Ok(value);
            }
            Cell::List(field, values, span) => {
                let mut items = Vec::with_capacity(span.len());
                for item in span {
                    items.push(self.value(self.cell(field, values, item), is_inexact)?);
                }
                return Ok(Value::Array(items));
            }
            Cell::Struct(array, index) => {
                for (name, cell) in self.members(array, index) {
                    insert(&mut object, name.clone(), self.value(cell, is_inexact)?)?;
                }
            }
            Cell::Map(map, span) => {
                for entry in self.entries(map, span) {
                    let (key, cell) = entry?;
                    insert(&mut object, key, self.value(cell, is_inexact)?)?;
                }
            }
        }
        Ok(Value::Object(object))
    }

    /// Nulls are left out, because Arrow gives each struct in a column the fields of all the
    /// others, as nulls.
    fn members<'a>(
        &self,
        array: &'a StructArray,
        index: usize,
    ) -> impl Iterator<Item = (&'a String, Cell<'a>)> {
        let members = array.fields().iter().zip(array.columns());
        let cells = members.map(move |(field, it)| (field.name(), self.cell(field, it, index)));
        cells.filter(|(_, cell)| !matches!(cell, Cell::Exact(Value::Null)))
    }

    fn entries<'a>(
        &self,
        map: &'a MapArray,
        span: Range<usize>,
    ) -> impl Iterator<Item = Result<(String, Cell<'a>)>> {
        let (key_field, value_field) = map.entries_fields();
        span.map(move |entry| {
            let key = match self.value(self.cell(key_field, map.keys(), entry), &mut false)? {
                Value::String(key) => key,
                other => other.to_string(),
            };
            Ok((key, self.cell(value_field, map.values(), entry)))
        })
    }

    fn cell<'a>(&self, field: &Field, array: &'a dyn Array, index: usize) -> Cell<'a> {
        macro_rules! list {
            ($item:expr, $list:expr) => {{
                let (start, length) = ($list.value_offsets()[index], $list.value_length(index));
                Cell::List($item, $list.values(), start as usize..(start + length) as usize)
            }};
        }
        if array.is_null(index) {
            return Cell::Exact(Value::Null);
        }
        let text = |text: &'a str| match field.extension_type_name() {
            Some("arrow.json") => Cell::Json(text.as_bytes()),
            _ => Cell::Text(text.as_bytes()),
        };
        // Old writers store text as bytes, without saying that it is text.
        let binary =
            |bytes: &'a [u8]| str::from_utf8(bytes).map_or(Cell::Inexact(Value::Null), text);
        match array.data_type() {
            kind if self.is_parquet && *kind == PARQUET_TEXT => {
                Cell::Text(array.as_binary_view().value(index))
            }
            kind if self.is_parquet && *kind == PARQUET_JSON => {
                Cell::Json(array.as_binary::<i64>().value(index))
            }
            DataType::Utf8 => text(array.as_string::<i32>().value(index)),
            DataType::LargeUtf8 => text(array.as_string::<i64>().value(index)),
            DataType::Utf8View => text(array.as_string_view().value(index)),
            DataType::Binary => binary(array.as_binary::<i32>().value(index)),
            DataType::LargeBinary => binary(array.as_binary::<i64>().value(index)),
            DataType::BinaryView => binary(array.as_binary_view().value(index)),
            DataType::List(item) => list!(item, array.as_list::<i32>()),
            DataType::LargeList(item) => list!(item, array.as_list::<i64>()),
            DataType::ListView(item) => {
                let list = array.as_list_view::<i32>();
                let start = list.value_offset(index) as usize;
                Cell::List(item, list.values(), start..start + list.value_size(index) as usize)
            }
            DataType::FixedSizeList(item, length) => {
                let (list, length) = (array.as_fixed_size_list(), *length as usize);
                Cell::List(item, list.values(), index * length..(index + 1) * length)
            }
            DataType::Struct(_) => Cell::Struct(array.as_struct(), index),
            DataType::Map(..) => {
                let offsets = array.as_map().value_offsets();
                Cell::Map(array.as_map(), offsets[index] as usize..offsets[index + 1] as usize)
            }
            DataType::Dictionary(..) => downcast_dictionary_array!(
                array => match array.key(index) {
                    Some(key) => self.cell(field, array.values(), key),
                    None => Cell::Exact(Value::Null),
                },
                _ => Cell::Inexact(Value::Null)
            ),
            _ => exact_scalar(array, index)
                .map_or_else(|| Cell::Inexact(time_text(array, index).into()), Cell::Exact),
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

fn exact_scalar(array: &dyn Array, index: usize) -> Option<Value> {
    macro_rules! of {
        ($type:ty) => {
            array.as_primitive::<$type>().value(index)
        };
    }
    let float = |number: f64| serde_json::Number::from_f64(number).map(Value::Number);
    // An `f32` is converted through its shortest decimal form, so that 0.1 does not become
    // 0.10000000149.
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
        DataType::Decimal32(..) => {
            array.as_primitive::<Decimal32Type>().value_as_string(index).into()
        }
        DataType::Decimal64(..) => {
            array.as_primitive::<Decimal64Type>().value_as_string(index).into()
        }
        DataType::Decimal128(..) => {
            array.as_primitive::<Decimal128Type>().value_as_string(index).into()
        }
        DataType::Decimal256(..) => {
            array.as_primitive::<Decimal256Type>().value_as_string(index).into()
        }
        DataType::Date32 => {
            array.as_primitive::<Date32Type>().value_as_date(index)?.to_string().into()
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
