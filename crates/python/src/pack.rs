//! `trainio._native.pack`.

use pyo3::prelude::*;
use trainio_jobs::cluster::pack_on;
use trainio_jobs::pack::{self as job, Compat, PackOptions};
use trainio_rows::{Input, ReadOptions};
use trainio_samples::SampleOptions;
use trainio_samples::nemo::{self, DatasetOptions, NemoEncoder};
use trainio_tokenizer::Tokenizer;

use crate::bridge::{from_python, options_from, run_job, run_job_with_caller, to_python};
use crate::cluster::PythonCluster;
use crate::rows::{Chunks, given_rows};

#[pyfunction]
#[pyo3(signature = (options, rows, cluster=None))]
fn pack<'py>(
    options: &Bound<'py, PyAny>,
    rows: Chunks,
    cluster: Option<Py<PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, mut options) = (options.py(), options_from::<PackOptions>(options)?);
    let report = run_job_with_caller(py, |progress, caller| {
        options.reading.given = given_rows(rows, caller);
        match cluster {
            None => job::pack(&options, progress),
            Some(cluster) => pack_on(&mut PythonCluster(cluster), &options, progress),
        }
    })?;
    to_python(py, &report)
}

#[pyfunction]
fn tokenize_dataset<'py>(
    path: String,
    tokenizer: String,
    max_seq_length: u32,
    dataset_kwargs: &Bound<'py, PyAny>,
    compat: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = dataset_kwargs.py();
    let dataset_kwargs = from_python(dataset_kwargs)?;
    let keep_defects = from_python::<Option<Compat>>(compat)?.is_some();
    let examples = run_job(py, |progress| {
        let dataset = DatasetOptions::parse(&dataset_kwargs)?;
        let tokenizer = Tokenizer::load(&tokenizer)?;
        let general = SampleOptions::default();
        let nemo = NemoEncoder::new(&tokenizer, &dataset, &general, max_seq_length, keep_defects)?;
        nemo::tokenize_dataset(
            &Input::open(&[path], &ReadOptions::default())?,
            &tokenizer,
            &nemo,
            progress,
        )
    })?;
    to_python(py, &examples)
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(pack, module)?)?;
    module.add_function(wrap_pyfunction!(tokenize_dataset, module)?)
}
