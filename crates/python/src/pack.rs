//! `trainio._native.pack`.

use pyo3::prelude::*;
use trainio_prepare::pack::{self as job, Compat, Options};
use trainio_rows::{Input, ReadOptions};
use trainio_text::SampleOptions;
use trainio_text::nemo::{self, DatasetOptions, NemoEncoder};
use trainio_tokenizer::Tokenizer;

use crate::bridge::{from_python, run_job, to_python};
use crate::cluster::PythonCluster;

#[pyfunction]
#[pyo3(signature = (options, cluster=None))]
fn pack<'py>(
    options: &Bound<'py, PyAny>,
    cluster: Option<Py<PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = options.py();
    let options: Options = from_python(options)?;
    let report = run_job(py, |progress| match cluster {
        None => job::pack(&options, progress),
        Some(cluster) => job::pack_on(&mut PythonCluster(cluster), &options, progress),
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

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(pack, module)?)?;
    module.add_function(wrap_pyfunction!(tokenize_dataset, module)?)
}
