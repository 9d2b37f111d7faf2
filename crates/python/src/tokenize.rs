//! `trainio._native.tokenize`.

use pyo3::prelude::*;
use trainio_jobs::cluster::tokenize_on;
use trainio_jobs::tokenize::TokenizeOptions;

use crate::bridge::{options_from, run_job, run_job_with_caller, to_python};
use crate::cluster::PythonCluster;
use crate::rows::{Chunks, given_rows};

#[pyfunction]
#[pyo3(signature = (options, rows, cluster=None))]
fn tokenize<'py>(
    options: &Bound<'py, PyAny>,
    rows: Chunks,
    cluster: Option<Py<PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, mut options) = (options.py(), options_from::<TokenizeOptions>(options)?);
    let report = run_job_with_caller(py, |progress, caller| {
        options.reading.given = given_rows(rows, caller);
        match cluster {
            None => trainio_jobs::tokenize::tokenize(&options, progress),
            Some(cluster) => tokenize_on(&mut PythonCluster(cluster), &options, progress),
        }
    })?;
    to_python(py, &report)
}

#[pyfunction]
fn merge<'py>(options: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let (py, options) = (options.py(), options_from(options)?);
    to_python(py, &run_job(py, |progress| trainio_jobs::merge(&options, progress))?)
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(tokenize, module)?)?;
    module.add_function(wrap_pyfunction!(merge, module)?)
}
