//! The table of transformers' stored names.

use pyo3::prelude::*;
use trainio_checkpoint::Tensor;
use trainio_checkpoint::stored_names::StoredNames;

use super::tree::PyTensor;
use crate::bridge::{OrRaise, from_python};

type Named<T> = Vec<(String, T)>;

#[pyclass(name = "StoredNames", module = "trainio._native.checkpoint", frozen)]
pub struct PyStoredNames(StoredNames);

#[pymethods]
impl PyStoredNames {
    #[new]
    fn new(config: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self(StoredNames::of(&from_python(config)?)))
    }

    #[staticmethod]
    fn model_types() -> Vec<&'static str> {
        StoredNames::model_types().collect()
    }

    fn to_memory(&self, tensors: Named<PyRef<'_, PyTensor>>) -> PyResult<Named<PyTensor>> {
        self.0.to_memory(unwrapped(tensors)).map(wrapped).or_raise()
    }

    fn to_stored(&self, tensors: Named<PyRef<'_, PyTensor>>) -> PyResult<Named<PyTensor>> {
        self.0.to_stored(unwrapped(tensors)).map(wrapped).or_raise()
    }
}

fn unwrapped(tensors: Named<PyRef<'_, PyTensor>>) -> Named<Tensor> {
    tensors.into_iter().map(|(name, it)| (name, it.0.clone())).collect()
}

fn wrapped(tensors: Named<Tensor>) -> Named<PyTensor> {
    tensors.into_iter().map(|(name, it)| (name, PyTensor(it))).collect()
}
