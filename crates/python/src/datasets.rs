//! `trainio._native.datasets`.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use trainio_datasets::{Array, Batch, Identity, Options, Values};

use crate::arrays::{Wrap, adopt};
use crate::bridge::{OrRaise, from_python, run_job, to_python};

/// A batch as a dict of NumPy arrays, which take over its memory.
pub fn batch_to_python<'py>(
    py: Python<'py>,
    batch: Batch,
    wrap: Wrap<'_, 'py>,
) -> PyResult<Bound<'py, PyDict>> {
    let arrays = PyDict::new(py);
    for Array { name, shape, values } in batch.arrays {
        let array = match values {
            Values::Bool(values) => adopt(py, values, &shape, wrap),
            Values::I16(values) => adopt(py, values, &shape, wrap),
            Values::I32(values) => adopt(py, values, &shape, wrap),
            Values::I64(values) => adopt(py, values, &shape, wrap),
            Values::F32(values) => adopt(py, values, &shape, wrap),
        };
        arrays.set_item(PyString::intern(py, name), array?)?;
    }
    Ok(arrays)
}

#[pyclass(frozen, module = "trainio._native.datasets")]
pub struct Dataset(pub trainio_datasets::Dataset);

#[pymethods]
impl Dataset {
    fn num_samples(&self) -> u64 {
        self.0.num_samples()
    }

    fn batch<'py>(
        &self,
        py: Python<'py>,
        samples: Vec<Option<u64>>,
    ) -> PyResult<Bound<'py, PyDict>> {
        batch_to_python(py, py.detach(|| self.0.batch(&samples)).or_raise()?, None)
    }

    fn identity<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, &self.0.identity())
    }

    fn resumed(&self, identity: &Bound<'_, PyAny>, num_consumed: u64) -> PyResult<Self> {
        let identity: Identity = from_python(identity)?;
        self.0.resumed(&identity, num_consumed).map(Self).or_raise()
    }

    fn summary<'py>(&self, py: Python<'py>, start: u64, stop: u64) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, &self.0.summary(start..stop).or_raise()?)
    }

    fn origin<'py>(&self, py: Python<'py>, sample: u64) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, &py.detach(|| self.0.origin(sample)).or_raise()?)
    }

    fn notes(&self) -> Vec<String> {
        self.0.notes()
    }

    fn save(&self) -> PyResult<String> {
        self.0.save().or_raise()
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }
}

#[pyfunction]
fn build(py: Python<'_>, options: &Bound<'_, PyAny>) -> PyResult<Vec<Option<Dataset>>> {
    let options: Options = from_python(options)?;
    let datasets = run_job(py, |progress| trainio_datasets::build_datasets(&options, progress))?;
    Ok(datasets.map(|dataset| dataset.map(Dataset)).into())
}

#[pyfunction]
fn reopen(py: Python<'_>, saved: &str) -> PyResult<Dataset> {
    run_job(py, |progress| trainio_datasets::Dataset::reopen(saved, progress)).map(Dataset)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Dataset>()?;
    module.add_function(wrap_pyfunction!(build, module)?)?;
    module.add_function(wrap_pyfunction!(reopen, module)?)
}
