//! `trainio._native.report`.

use pyo3::prelude::*;
use trainio_core::display::printable;
use trainio_core::{Progress, Result};
use trainio_report::{Outcome, PageOptions, Subject};

use crate::bridge::{options_from, run_job, to_python};

/// A report as plain values, and as text.
type Described<'py> = PyResult<(Bound<'py, PyAny>, String)>;

fn describe<'py>(
    py: Python<'py>,
    path: &str,
    job: impl FnOnce(Subject, &dyn Progress) -> Result<Outcome> + Send,
) -> Described<'py> {
    described(py, run_job(py, |progress| job(Subject::of(path)?, progress))?)
}

fn described(py: Python<'_>, Outcome { json, text, .. }: Outcome) -> Described<'_> {
    Ok((to_python(py, &json)?, printable(&text).trim_end_matches('\n').into()))
}

#[pyfunction]
fn inspect<'py>(py: Python<'py>, path: &str) -> Described<'py> {
    describe(py, path, |subject, progress| subject.inspect(path, progress))
}

#[pyfunction]
fn show<'py>(path: &str, options: &Bound<'py, PyAny>) -> Described<'py> {
    let (py, options) = (options.py(), options_from(options)?);
    described(py, run_job(py, |progress| trainio_report::show(path, &options, progress))?)
}

#[pyfunction]
fn verify<'py>(
    py: Python<'py>,
    path: &str,
    tokenizer: Option<&str>,
    allow_non_finite: bool,
) -> Described<'py> {
    describe(py, path, |subject, progress| {
        subject.verify(path, tokenizer, allow_non_finite, progress)
    })
}

#[pyfunction]
fn write_html<'py>(
    py: Python<'py>,
    path: &str,
    output: &str,
    tokenizer: Option<String>,
    overwrite: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let options = PageOptions { tokenizer, overwrite };
    let report = run_job(py, |progress| {
        Subject::of(path)?.write_html(path, &output.parse()?, &options, progress)
    })?;
    to_python(py, &report)
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(inspect, module)?)?;
    module.add_function(wrap_pyfunction!(show, module)?)?;
    module.add_function(wrap_pyfunction!(verify, module)?)?;
    module.add_function(wrap_pyfunction!(write_html, module)?)
}
