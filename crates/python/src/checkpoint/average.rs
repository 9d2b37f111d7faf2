//! `trainio._native.checkpoint.average`.

use pyo3::prelude::*;
use trainio_core::Result;
use trainio_models::locate_with_note;

use crate::bridge::{from_python, run_job, to_python};

#[pyfunction]
pub(super) fn average<'py>(
    sources: Vec<String>,
    output: &str,
    options: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, options) = (options.py(), from_python(options)?);
    let report = run_job(py, |progress| {
        let located = sources.iter().map(|source| locate_with_note(source, progress));
        let (sources, notes): (Vec<_>, Vec<_>) = located.collect::<Result<_>>()?;
        let mut report =
            trainio_checkpoint::average(&sources, &output.parse()?, &options, progress)?;
        report.converted.notes.extend(notes.into_iter().flatten());
        Ok(report)
    })?;
    to_python(py, &report)
}
