//! `trainio._native.checkpoint`.

mod average;
mod run;
mod stored_names;
mod tree;

use std::sync::Mutex;

use pyo3::prelude::*;
use serde_json::json;
use trainio_checkpoint::{self as checkpoint, Checkpoint, Node};
use trainio_core::Silent;
use trainio_models::locate_with_note;
use trainio_store::LocalCopy;

use self::tree::{PyTensor, to_node, to_object};
use crate::bridge::{OrRaise, from_python, run_job, to_python};

#[pyclass(name = "Checkpoint", module = "trainio._native.checkpoint", frozen)]
pub struct PyCheckpoint(Checkpoint);

#[pymethods]
impl PyCheckpoint {
    #[new]
    fn new(py: Python<'_>, path: &str) -> PyResult<Self> {
        py.detach(|| checkpoint::open(&path.parse()?)).map(Self).or_raise()
    }

    #[staticmethod]
    fn of_tree(tree: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self(Checkpoint::new(checkpoint::Format::Torch, to_node(tree)?)))
    }

    fn describe<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let Checkpoint { format, notes, metadata, .. } = &self.0;
        let step = self.0.step();
        to_python(
            py,
            &json!({"format": format, "step": step, "notes": notes, "metadata": metadata}),
        )
    }

    fn model_key(&self) -> Option<&'static str> {
        self.0.model_key
    }

    fn select(&self, prefix: &str) -> PyResult<Self> {
        self.0.clone().select(Some(prefix)).map(Self).or_raise()
    }

    fn tensors<'py>(&self, py: Python<'py>) -> PyResult<Vec<(String, Bound<'py, PyAny>)>> {
        let tensors = self.0.root.tensors().or_raise()?.into_iter();
        tensors.map(|(name, tensor)| Ok((name, to_object(py, &Node::Tensor(tensor))?))).collect()
    }

    fn value_names(&self) -> Vec<String> {
        let values = self.0.root.leaves().into_iter().filter(|(_, leaf)| !leaf.has_tensors());
        values.map(|(name, _)| name).collect()
    }

    fn check_readable(&self) -> PyResult<()> {
        self.0.root.check_readable().or_raise()
    }

    fn tree<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_object(py, &self.0.root)
    }
}

#[pyclass(name = "LocalCopy", module = "trainio._native.checkpoint", frozen)]
struct PyLocalCopy {
    copy: Mutex<Option<LocalCopy>>,
    #[pyo3(get)]
    path: String,
}

#[pymethods]
impl PyLocalCopy {
    #[new]
    fn new(py: Python<'_>, source: &str, folder: &str) -> PyResult<Self> {
        let copy =
            run_job(py, |progress| LocalCopy::new(&source.parse()?, &folder.parse()?, progress))?;
        Ok(Self { path: copy.location().to_string(), copy: Some(copy).into() })
    }

    #[staticmethod]
    fn default_folder() -> String {
        LocalCopy::default_folder().to_string()
    }

    #[staticmethod]
    fn sweep(py: Python<'_>, folder: &str) -> PyResult<()> {
        py.detach(|| folder.parse().map(|it| trainio_store::sweep_local_copies(&it))).or_raise()
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.copy.lock().map(|mut copy| copy.take())));
    }
}

#[pyfunction]
fn convert<'py>(
    source: &str,
    output: &str,
    options: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, options) = (options.py(), from_python(options)?);
    let report = run_job(py, |progress| {
        let (source, note) = locate_with_note(source, progress)?;
        let mut report = checkpoint::convert(&source, &output.parse()?, &options, progress)?;
        report.notes.extend(note);
        Ok(report)
    })?;
    to_python(py, &report)
}

#[pyfunction]
fn convert_merged<'py>(
    source: &str,
    adapter: &str,
    output: &str,
    options: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, options) = (options.py(), from_python(options)?);
    let report = run_job(py, |progress| {
        let ((source, note), output) = (locate_with_note(source, progress)?, output.parse()?);
        let mut report = checkpoint::convert_merged(&source, adapter, &output, &options, progress)?;
        report.converted.notes.extend(note);
        Ok(report)
    })?;
    to_python(py, &report)
}

#[pyfunction]
fn diff<'py>(a: &str, b: &str, options: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let (py, options) = (options.py(), from_python(options)?);
    to_python(py, &run_job(py, |it| checkpoint::diff(&a.parse()?, &b.parse()?, &options, it))?)
}

#[pyfunction]
fn inspect<'py>(py: Python<'py>, path: &str) -> PyResult<Bound<'py, PyAny>> {
    to_python(py, &py.detach(|| checkpoint::inspect(&path.parse()?)).or_raise()?)
}

#[pyfunction]
fn verify<'py>(py: Python<'py>, path: &str, allow_non_finite: bool) -> PyResult<Bound<'py, PyAny>> {
    to_python(py, &run_job(py, |it| checkpoint::verify(&path.parse()?, allow_non_finite, it))?)
}

#[pyfunction]
fn save_torch(tree: &Bound<'_, PyAny>, path: &str) -> PyResult<()> {
    let root = to_node(tree)?;
    tree.py().detach(|| checkpoint::save_torch(&root, &path.parse()?, &Silent)).or_raise()
}

#[pyfunction]
fn match_names(saved: Vec<String>, wanted: Vec<String>) -> PyResult<Vec<Option<usize>>> {
    checkpoint::match_names(&saved, &wanted).or_raise()
}

#[pyfunction]
fn best_prefix(saved: Vec<String>, wanted: Vec<String>) -> Option<String> {
    checkpoint::best_prefix(&saved, &wanted).map(Into::into)
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<PyCheckpoint>()?;
    module.add_class::<PyLocalCopy>()?;
    module.add_class::<PyTensor>()?;
    module.add_class::<stored_names::PyStoredNames>()?;
    module.add_class::<run::PyHistory>()?;
    module.add_class::<run::PySave>()?;
    module.add_class::<run::PyStep>()?;
    [
        wrap_pyfunction!(average::average, module)?,
        wrap_pyfunction!(best_prefix, module)?,
        wrap_pyfunction!(convert, module)?,
        wrap_pyfunction!(convert_merged, module)?,
        wrap_pyfunction!(diff, module)?,
        wrap_pyfunction!(inspect, module)?,
        wrap_pyfunction!(match_names, module)?,
        wrap_pyfunction!(save_torch, module)?,
        wrap_pyfunction!(verify, module)?,
        wrap_pyfunction!(run::add_metrics, module)?,
        wrap_pyfunction!(run::check_is_new_run, module)?,
        wrap_pyfunction!(run::check_retention, module)?,
        wrap_pyfunction!(run::step_folder, module)?,
        wrap_pyfunction!(run::step_metrics, module)?,
        wrap_pyfunction!(run::step_numbers, module)?,
        wrap_pyfunction!(run::survey_steps, module)?,
        wrap_pyfunction!(run::write_part, module)?,
    ]
    .into_iter()
    .try_for_each(|function| module.add_function(function))
}
