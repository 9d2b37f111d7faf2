//! Batches as flat arrays, which become NumPy arrays without a copy.

/// The arrays of some samples. The first axis of each counts the samples.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Batch {
    /// The arrays, under Megatron's keys.
    pub arrays: Vec<Array>,
}

impl Batch {
    /// The array called `name`.
    pub fn get(&self, name: &str) -> Option<&Array> {
        self.arrays.iter().find(|array| array.name == name)
    }

    pub(crate) fn push(&mut self, name: &'static str, shape: &[usize], values: Values) {
        self.arrays.push(Array { name, shape: shape.to_vec(), values });
    }
}

/// One named array of a [`Batch`].
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    /// Its key.
    pub name: &'static str,
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// The elements in row-major order.
    pub values: Values,
}

/// The elements of an [`Array`].
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "the names are those of the types")]
pub enum Values {
    Bool(Vec<bool>),
    I16(Vec<i16>),
    I32(Vec<i32>),
    I64(Vec<i64>),
    F32(Vec<f32>),
}
