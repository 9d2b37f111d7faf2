//! `trainio._native.report`.

use pyo3::prelude::*;
use trainio_report::{Options, Subject};

use crate::bridge::{run_job, to_python};

#[pyfunction]
fn write_html<'py>(
    py: Python<'py>,
    path: &str,
    output: &str,
    tokenizer: Option<String>,
    overwrite: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let options = Options { tokenizer, overwrite };
    let report = run_job(py, |progress| {
        Subject::of(path)?.write_html(path, &output.parse()?, &options, progress)
    })?;
    to_python(py, &report)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(write_html, module)?)
}
