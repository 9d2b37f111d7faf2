//! `trainio._native.hub`.

use pyo3::prelude::*;
use trainio_core::{Error, Progress, Result};
use trainio_store::hub::{self, ADAPTER_WEIGHTS, Repository, Revision, WEIGHTS};

use crate::bridge::run_job;

fn revision(uri: &str, progress: &dyn Progress) -> Result<Revision> {
    let not_hub = || Error::usage(format!("`{uri}` does not start with hf://"));
    Repository::from_uri(uri)?.ok_or_else(not_hub)?.resolve_with_progress(progress)
}

/// Returns the commit, its known file names, and whether that list may be incomplete.
#[pyfunction]
fn resolve(py: Python<'_>, uri: &str) -> PyResult<(String, Vec<String>, bool)> {
    let revision = run_job(py, |progress| revision(uri, progress))?;
    Ok((revision.commit().to_owned(), revision.files().to_vec(), !revision.is_listed()))
}

/// Downloads the config, the tokenizer and, if asked, the adapter's or else the model's weights.
#[pyfunction]
fn download_model(py: Python<'_>, uri: &str, with_weights: bool) -> PyResult<String> {
    run_job(py, |progress| {
        let revision = revision(uri, progress)?;
        let folder = revision.download_if(hub::is_transformers_asset, progress)?;
        if with_weights && !revision.download_weights(&ADAPTER_WEIGHTS, progress)? {
            revision.download_weights(&WEIGHTS, progress)?;
        }
        Ok(folder.to_string())
    })
}

#[pyfunction]
fn is_asset(name: &str) -> bool {
    hub::is_transformers_asset(name)
}

#[pyfunction]
fn download(py: Python<'_>, uri: &str, names: Vec<String>) -> PyResult<String> {
    run_job(py, |progress| Ok(revision(uri, progress)?.download(&names, progress)?.to_string()))
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(resolve, module)?)?;
    module.add_function(wrap_pyfunction!(download_model, module)?)?;
    module.add_function(wrap_pyfunction!(is_asset, module)?)?;
    module.add_function(wrap_pyfunction!(download, module)?)
}
