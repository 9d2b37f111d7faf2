//! `trainio._native.backend`.

use pyo3::prelude::*;
use trainio_backend::Cluster;
use trainio_store::Fingerprint;

use crate::bridge::{OrRaise, from_python, to_python};

#[pyfunction]
fn usable_cpus() -> usize {
    trainio_backend::usable_cpus()
}

#[pyfunction]
fn plan_workers<'py>(
    nodes: &Bound<'py, PyAny>,
    request: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let workers = from_python::<Cluster>(nodes)?.workers(from_python(request)?);
    to_python(nodes.py(), &workers.or_raise()?)
}

#[pyfunction]
fn num_groups(
    nodes: &Bound<'_, PyAny>,
    group: &Bound<'_, PyAny>,
    beside_data: bool,
) -> PyResult<u64> {
    let count = if beside_data { Cluster::num_groups_beside_data } else { Cluster::num_groups };
    count(&from_python(nodes)?, from_python(group)?).or_raise()
}

#[pyfunction]
fn fingerprint(py: Python<'_>, content: &[u8]) -> String {
    py.detach(|| Fingerprint::of(content).to_string())
}

#[pyclass(module = "trainio._native.backend")]
struct BatchSizeSearch(trainio_backend::BatchSizeSearch);

#[pymethods]
impl BatchSizeSearch {
    #[new]
    fn new(num_rows: u64, max_size: Option<u64>, max_trials: u32) -> PyResult<Self> {
        trainio_backend::BatchSizeSearch::new(num_rows, max_size, max_trials).map(Self).or_raise()
    }

    fn next_size(&self) -> Option<u64> {
        self.0.next_size()
    }

    fn record(&mut self, size: u64, rate: Option<f64>) -> PyResult<()> {
        self.0.record(size, rate).or_raise()
    }

    fn best(&self) -> PyResult<u64> {
        self.0.best().or_raise()
    }
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(usable_cpus, module)?)?;
    module.add_function(wrap_pyfunction!(plan_workers, module)?)?;
    module.add_function(wrap_pyfunction!(num_groups, module)?)?;
    module.add_function(wrap_pyfunction!(fingerprint, module)?)?;
    module.add_class::<BatchSizeSearch>()
}
