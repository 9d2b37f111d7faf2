//! Rust's vectors as NumPy arrays, or as tensors over those, without a copy.

use numpy::ndarray::ArrayD;
use numpy::{Element, PyArray};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// What each array is passed through, such as `torch.from_numpy`.
pub type Wrap<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

pub fn adopt<'py, T: Element>(
    py: Python<'py>,
    values: Vec<T>,
    shape: &[usize],
    wrap: Wrap<'_, 'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let array = ArrayD::from_shape_vec(shape, values);
    let array = array.map_err(|cause| PyValueError::new_err(cause.to_string()))?;
    let array = PyArray::from_owned_array(py, array).into_any();
    match wrap {
        Some(wrap) => wrap.call1((array,)),
        None => Ok(array),
    }
}
