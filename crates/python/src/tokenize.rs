//! `trainio._native.tokenize`.

use pyo3::prelude::*;
use trainio_prepare::tokenize as job;
use trainio_store::Location;

use crate::bridge::{from_python, run_job, to_python};
use crate::cluster::PythonCluster;

#[pyfunction]
#[pyo3(signature = (inputs, output, options, run_options, cluster=None))]
fn tokenize<'py>(
    py: Python<'py>,
    inputs: Vec<String>,
    output: &str,
    options: &Bound<'py, PyAny>,
    run_options: &Bound<'py, PyAny>,
    cluster: Option<Py<PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let (options, run_options) = (from_python(options)?, from_python(run_options)?);
    let report = run_job(py, |progress| {
        let output = Location::parse(output)?;
        match cluster.map(PythonCluster) {
            None => job::tokenize(&inputs, &output, &options, &run_options, progress),
            Some(mut cluster) => {
                job::tokenize_on(&mut cluster, &inputs, &output, &options, &run_options, progress)
            }
        }
    })?;
    to_python(py, &report)
}

#[pyfunction]
fn merge<'py>(
    py: Python<'py>,
    inputs: Vec<String>,
    output: &str,
    overwrite: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let report = run_job(py, |progress| {
        job::merge(&inputs, &Location::parse(output)?, overwrite, progress)
    })?;
    to_python(py, &report)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(tokenize, module)?)?;
    module.add_function(wrap_pyfunction!(merge, module)?)
}
