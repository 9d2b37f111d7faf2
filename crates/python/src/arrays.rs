//! Converts Rust vectors to NumPy arrays, or to tensors over those, without a copy.

use numpy::ndarray::ArrayD;
use numpy::{Element, PyArray};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use trainio_datasets::{Batch, Field};

/// An optional function to apply to each array, such as `torch.from_numpy`.
pub(crate) type Wrap<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

/// A batch as a dict. The arrays take over its memory.
pub(crate) fn batch_to_python<'py>(
    py: Python<'py>,
    batch: Batch,
    wrap: Wrap<'_, 'py>,
) -> PyResult<Bound<'py, PyDict>> {
    let dict = PyDict::new(py);
    for (key, field) in batch.fields {
        let value = match field {
            Field::Bool(values, shape) => adopt(py, values, &shape, wrap),
            Field::I16(values, shape) => adopt(py, values, &shape, wrap),
            Field::I32(values, shape) => adopt(py, values, &shape, wrap),
            Field::I64(values, shape) => adopt(py, values, &shape, wrap),
            Field::F32(values, shape) => adopt(py, values, &shape, wrap),
            Field::Int(value) => value.into_bound_py_any(py),
            Field::List(values) => values.into_bound_py_any(py),
            Field::Flag(value) => value.into_bound_py_any(py),
            Field::None => Ok(py.None().into_bound(py)),
        };
        dict.set_item(PyString::intern(py, key), value?)?;
    }
    // Only a batch of tensors goes straight into a model.
    if batch.needs_cache_off && wrap.is_some() {
        dict.set_item("use_cache", false)?;
    }
    Ok(dict)
}

fn adopt<'py, T: Element>(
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
