//! `trainio._native.hub`.

use pyo3::prelude::*;
use trainio_core::{Error, Progress, Result};
use trainio_store::hub::{Model, Revision};

use crate::bridge::run_job;

fn revision(uri: &str, progress: &dyn Progress) -> Result<Revision> {
    let not_hub = || Error::usage(format!("`{uri}` does not start with hf://"));
    Model::from_uri(uri)?.ok_or_else(not_hub)?.resolve_with_progress(progress)
}

/// The commit and the names of its files.
#[pyfunction]
fn resolve(py: Python<'_>, uri: &str) -> PyResult<(String, Vec<String>)> {
    let revision = run_job(py, |progress| revision(uri, progress))?;
    Ok((revision.commit().to_owned(), revision.files().to_vec()))
}

#[pyfunction]
fn download(py: Python<'_>, uri: &str, names: Vec<String>) -> PyResult<String> {
    run_job(py, |progress| Ok(revision(uri, progress)?.download(&names, progress)?.to_string()))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(resolve, module)?)?;
    module.add_function(wrap_pyfunction!(download, module)?)
}
