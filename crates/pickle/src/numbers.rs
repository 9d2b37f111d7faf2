//! Sequences of numbers, whether Python or NumPy pickled them.

use std::borrow::Cow;

use trainio_core::{Error, Result};

use crate::{Node, Pickle, Value, damaged};

/// A NumPy array or scalar whose elements are not Python objects.
#[derive(Clone, Debug)]
pub struct Array<'a> {
    /// The kind and width of the elements, such as `f4`.
    pub code: &'a str,
    /// Whether each number starts with its most significant byte.
    pub is_big_endian: bool,
    /// Whether the first axis varies fastest.
    pub is_column_major: bool,
    /// The length of each axis. `None` for a scalar.
    pub shape: Option<Vec<i64>>,
    /// The elements.
    pub bytes: Cow<'a, [u8]>,
}

impl Pickle {
    /// The NumPy array or scalar that `value` is.
    pub fn array(&self, value: Value) -> Option<Array<'_>> {
        let (dtype, shape, is_column_major, data) = match self.numpy_call(value)? {
            ("_reconstruct", _, &[_, shape, dtype, order, data]) => {
                (dtype, Some(shape), order == Value::Bool(true), data)
            }
            ("_frombuffer", &[data, dtype, shape, order], _) => {
                (dtype, Some(shape), self.str(order) == Some("F"), data)
            }
            ("scalar", &[dtype, data], _) => (dtype, None, false, data),
            _ => return None,
        };
        let (code, order) = self.describe_dtype(dtype)?;
        let length = |size: &Value| if let Value::Int(size) = size { Some(*size) } else { None };
        let shape = match shape {
            Some(shape) => Some(self.items(shape)?.iter().map(length).collect::<Option<_>>()?),
            None => None,
        };
        let bytes = self.raw_bytes(data)?;
        Some(Array { code, is_big_endian: order == ">", is_column_major, shape, bytes })
    }

    /// The items of a list, a tuple or a one-dimensional NumPy array. Each must be a whole number:
    /// an integer, a boolean or a float, of Python's or NumPy's.
    pub fn integers(&self, sequence: Value) -> Result<Vec<i64>> {
        let items = match self.array_parts(sequence) {
            Some((_, shape, _)) if self.items(shape).is_none_or(|shape| shape.len() != 1) => {
                return Err(Error::bad_input("found an array that is not one-dimensional"));
            }
            Some((dtype, _, data)) => match self.items(data) {
                Some(objects) => objects,
                None => return self.decode_numbers(dtype, data),
            },
            None => self.items(sequence).ok_or_else(|| self.unexpected(sequence, "a list"))?,
        };
        let mut numbers = Vec::with_capacity(items.len());
        for &item in items {
            numbers.push(match item {
                Value::Int(value) => value,
                Value::Bool(value) => value.into(),
                Value::Float(value) => whole(value)?,
                _ => self.numpy_scalar(item)?,
            });
        }
        Ok(numbers)
    }

    /// The name and arguments of a call to NumPy, and the state of its result.
    fn numpy_call(&self, value: Value) -> Option<(&str, &[Value], &[Value])> {
        let (module, name, object) = self.object(value)?;
        let state = object.state.and_then(|state| self.items(state)).unwrap_or_default();
        (module.split('.').next() == Some("numpy")).then_some((name, &object.arguments, state))
    }

    /// The dtype, shape and data of an array.
    fn array_parts(&self, value: Value) -> Option<(Value, Value, Value)> {
        match self.numpy_call(value)? {
            ("_reconstruct", _, &[_, shape, dtype, _, data])
            | ("_frombuffer", &[data, dtype, shape, ..], _) => Some((dtype, shape, data)),
            _ => None,
        }
    }

    fn numpy_scalar(&self, value: Value) -> Result<i64> {
        let Some(("scalar", &[dtype, data], _)) = self.numpy_call(value) else {
            return Err(self.unexpected(value, "a 64-bit number"));
        };
        match self.decode_numbers(dtype, data)?[..] {
            [number] => Ok(number),
            _ => Err(damaged("a NumPy scalar has the wrong size")),
        }
    }

    /// A dtype's code, such as `f4`, and its byte order, such as `<`.
    fn describe_dtype(&self, dtype: Value) -> Option<(&str, &str)> {
        match self.numpy_call(dtype)? {
            ("dtype", &[code, ..], &[_, order, ..]) => self.str(code).zip(self.str(order)),
            _ => None,
        }
    }

    fn decode_numbers(&self, dtype: Value, data: Value) -> Result<Vec<i64>> {
        let described = self.describe_dtype(dtype);
        let (Some((code, order)), Some(bytes)) = (described, self.raw_bytes(data)) else {
            return Err(damaged("a NumPy value has no type or no data"));
        };
        let (width, convert): (usize, fn(u64) -> Result<i64>) = match code {
            "b1" | "u1" => (1, |bits| Ok(bits as i64)),
            "u2" => (2, |bits| Ok(bits as i64)),
            "u4" => (4, |bits| Ok(bits as i64)),
            "u8" => (8, |bits| bits.try_into().map_err(|_| not_whole(bits))),
            "i1" => (1, |bits| Ok((bits as i8).into())),
            "i2" => (2, |bits| Ok((bits as i16).into())),
            "i4" => (4, |bits| Ok((bits as i32).into())),
            "i8" => (8, |bits| Ok(bits as i64)),
            "f4" => (4, |bits| whole(f32::from_bits(bits as u32).into())),
            "f8" => (8, |bits| whole(f64::from_bits(bits))),
            _ => return Err(Error::unsupported(format!("found NumPy values of type `{code}`"))),
        };
        if !bytes.len().is_multiple_of(width) {
            return Err(damaged("a NumPy value has the wrong size"));
        }
        let push = |bits: u64, byte: &u8| bits << 8 | u64::from(*byte);
        let numbers = bytes.chunks_exact(width).map(|item| match order {
            ">" => convert(item.iter().fold(0, push)),
            _ => convert(item.iter().rfold(0, push)),
        });
        numbers.collect()
    }

    /// The content of a `bytes` object. Before protocol 3, it is pickled as a call that encodes a
    /// string as Latin-1.
    pub fn raw_bytes(&self, value: Value) -> Option<Cow<'_, [u8]>> {
        match (self.node(value)?, self.object(value)) {
            (Node::Bytes(bytes), _) => Some(bytes.into()),
            (Node::Str(from_python_2), _) => Some(from_python_2.as_bytes().into()),
            (_, Some(("_codecs", "encode", call))) => {
                let text = self.str(*call.arguments.first()?)?;
                text.chars().map(|c| u8::try_from(c).ok()).collect()
            }
            (_, Some((_, "bytes", call))) if call.arguments.is_empty() => Some(Cow::default()),
            _ => None,
        }
    }

    fn unexpected(&self, value: Value, expected: &str) -> Error {
        Error::bad_input(format!("found `{}` where {expected} belongs", self.type_name(value)))
    }
}

fn whole(value: f64) -> Result<i64> {
    let number = value as i64;
    if number as f64 == value { Ok(number) } else { Err(not_whole(value)) }
}

fn not_whole(value: impl std::fmt::Display) -> Error {
    Error::bad_input(format!("found {value} where a 64-bit whole number belongs"))
}
