//! Batches as flat arrays, which become NumPy arrays without a copy.

/// What a trainer gets for one forward pass: values under the keys that it expects.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Batch {
    /// The keys with their values, in order.
    pub fields: Vec<(&'static str, Field)>,
    /// Whether a transformers model must be called with `use_cache=False`. With its cache on, it
    /// lets the samples of a pack see each other.
    pub needs_cache_off: bool,
}

/// One value of a [`Batch`]. An array has its elements in row-major order, then its shape.
#[derive(Clone, Debug, PartialEq)]
pub enum Field {
    /// An array of booleans.
    Bool(Vec<bool>, Vec<usize>),
    /// An array of 16-bit integers.
    I16(Vec<i16>, Vec<usize>),
    /// An array of 32-bit integers.
    I32(Vec<i32>, Vec<usize>),
    /// An array of 64-bit integers.
    I64(Vec<i64>, Vec<usize>),
    /// An array of 32-bit floats.
    F32(Vec<f32>, Vec<usize>),
    /// A plain integer.
    Int(u32),
    /// A plain list of integers.
    List(Vec<u32>),
    /// A plain boolean.
    Flag(bool),
    /// Python's `None`.
    None,
}

impl Batch {
    /// The value under `key`.
    pub fn get(&self, key: &str) -> Option<&Field> {
        self.fields.iter().find(|(own, _)| *own == key).map(|(_, field)| field)
    }

    /// The memory that the arrays take.
    pub fn num_bytes(&self) -> usize {
        let sizes = self.fields.iter().map(|(_, field)| match field {
            Field::Bool(values, _) => size_of_val(&values[..]),
            Field::I16(values, _) => size_of_val(&values[..]),
            Field::I32(values, _) => size_of_val(&values[..]),
            Field::I64(values, _) => size_of_val(&values[..]),
            Field::F32(values, _) => size_of_val(&values[..]),
            Field::Int(_) | Field::List(_) | Field::Flag(_) | Field::None => 0,
        });
        sizes.sum()
    }

    pub(crate) fn push(&mut self, key: &'static str, field: Field) {
        self.fields.push((key, field));
    }
}
