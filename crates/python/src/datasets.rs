//! `trainio._native.datasets`.

use std::sync::Arc;

use numpy::PyReadonlyArray1;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use trainio_core::Silent;
use trainio_datasets::{Dataset as _, Identity, PretrainingDataset};
use trainio_loader::Predictor;

use crate::arrays::batch_to_python;
use crate::bridge::{OrRaise, from_python, options_from, run_job, to_python};

/// Any dataset, as a loader takes it.
#[pyclass(frozen, subclass, module = "trainio._native.datasets")]
pub(crate) struct Dataset {
    pub inner: Arc<dyn trainio_datasets::Dataset>,
    predictor: Predictor,
}

impl Dataset {
    /// The base of a Python object for `dataset`.
    pub(crate) fn base(
        dataset: impl trainio_datasets::Dataset + 'static,
    ) -> PyClassInitializer<Self> {
        Self { predictor: Predictor::new(&dataset), inner: Arc::new(dataset) }.into()
    }

    /// Announces the samples that are read next, so that likely remote successors are prefetched.
    pub(crate) fn predict(&self, numbers: impl Iterator<Item = Option<u64>>) {
        if self.predictor.is_active() {
            self.predictor.announce(&*self.inner, &Vec::from_iter(numbers));
        }
    }
}

#[pymethods]
impl Dataset {
    fn __len__(&self) -> usize {
        self.inner.num_samples() as usize
    }
}

#[pyclass(frozen, extends = Dataset, module = "trainio._native.datasets")]
pub(crate) struct Pretraining(PretrainingDataset);

impl Pretraining {
    pub(crate) fn wrap(py: Python<'_>, dataset: PretrainingDataset) -> PyResult<Py<Self>> {
        Py::new(py, Dataset::base(dataset.clone()).add_subclass(Self(dataset)))
    }
}

#[pymethods]
impl Pretraining {
    fn batch<'py>(
        this: &Bound<'py, Self>,
        numbers: Vec<Option<u64>>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let base = this.as_super().get();
        let batch = this.py().detach(|| {
            base.predict(numbers.iter().copied());
            base.inner.batch(&numbers)
        });
        batch_to_python(this.py(), batch.or_raise()?, None)
    }

    #[getter]
    fn style(&self) -> Option<String> {
        self.0.style().map(|style| style.to_string())
    }

    #[getter]
    fn is_flattened(&self) -> bool {
        self.0.is_flattened()
    }

    fn identity<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, &self.0.identity())
    }

    fn resumed(&self, identity: &Bound<'_, PyAny>, num_consumed: u64) -> PyResult<Py<Self>> {
        let saved: Identity = from_python(identity)?;
        Self::wrap(identity.py(), self.0.continuing(&saved, num_consumed).or_raise()?)
    }

    fn summary<'py>(&self, py: Python<'py>, start: u64, stop: u64) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, &self.0.summary(start..stop, self.0.num_samples(), &Silent).or_raise()?)
    }

    fn origin<'py>(&self, py: Python<'py>, number: u64) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, &py.detach(|| self.0.provenance(number)).or_raise()?)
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
fn build(py: Python<'_>, options: &Bound<'_, PyAny>) -> PyResult<Vec<Option<Py<Pretraining>>>> {
    let options = options_from(options)?;
    let datasets = run_job(py, |progress| trainio_datasets::build_datasets(&options, progress))?;
    datasets.into_iter().map(|it| it.map(|it| Pretraining::wrap(py, it)).transpose()).collect()
}

#[pyfunction]
fn reopen(py: Python<'_>, saved: &str) -> PyResult<Py<Pretraining>> {
    Pretraining::wrap(py, run_job(py, |progress| PretrainingDataset::reopen(saved, progress))?)
}

#[pyfunction]
fn flatten<'py>(
    ids: PyReadonlyArray1<'py, i64>,
    labels: PyReadonlyArray1<'py, i64>,
    positions: PyReadonlyArray1<'py, i64>,
    wrap: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyDict>> {
    let [ids, labels, positions] = [ids, labels, positions].map(|it| it.as_array().to_vec());
    let batch = trainio_datasets::flatten(ids, labels, positions).or_raise()?;
    batch_to_python(wrap.py(), batch, Some(wrap))
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Dataset>()?;
    module.add_class::<Pretraining>()?;
    module.add_function(wrap_pyfunction!(build, module)?)?;
    module.add_function(wrap_pyfunction!(flatten, module)?)?;
    module.add_function(wrap_pyfunction!(reopen, module)?)
}
