//! `trainio._native.models`.

use pyo3::prelude::*;
use trainio_models::{ExportOptions, ImportOptions};
use trainio_store::Location;

use crate::bridge::{OrRaise, from_python, run_job, to_python};

fn parse(output: Option<String>) -> PyResult<Option<Location>> {
    output.as_deref().map(Location::parse).transpose().or_raise()
}

#[pyfunction]
fn import_model<'py>(
    source: String,
    output: Option<String>,
    options: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, output) = (options.py(), parse(output)?);
    let options: ImportOptions = from_python(options)?;
    to_python(
        py,
        &run_job(py, |it| trainio_models::import(&source, output.as_ref(), &options, it))?,
    )
}

#[pyfunction]
fn export_model<'py>(
    source: String,
    output: Option<String>,
    options: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, output) = (options.py(), parse(output)?);
    let (source, options) =
        (Location::parse(&source).or_raise()?, from_python::<ExportOptions>(options)?);
    to_python(
        py,
        &run_job(py, |it| trainio_models::export(&source, output.as_ref(), &options, it))?,
    )
}

#[pyfunction]
fn families() -> Vec<&'static str> {
    trainio_models::families()
}

#[pyfunction]
fn family_of(py: Python<'_>, source: String) -> PyResult<String> {
    run_job(py, |progress| trainio_models::family_of(&source, progress))
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(import_model, module)?)?;
    module.add_function(wrap_pyfunction!(export_model, module)?)?;
    module.add_function(wrap_pyfunction!(families, module)?)?;
    module.add_function(wrap_pyfunction!(family_of, module)?)
}
