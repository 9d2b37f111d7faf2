//! The steps of a run.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use trainio_checkpoint::Checkpoint;
use trainio_checkpoint::run::{self, History, Retention, Save, Step};
use trainio_core::{Error, ErrorKind, Progress, Silent};
use trainio_store::Location;

use super::PyCheckpoint;
use super::tree::to_node;
use crate::bridge::{OrRaise, from_python, run_job, to_python};

/// How long rank 0 waits for the other ranks' files, after it has written its own.
const RANK_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// A step, after this rank has hashed its share of the files.
#[pyclass(name = "Step", module = "trainio._native.checkpoint", frozen)]
pub struct PyStep {
    step: Step,
    opened: Result<Checkpoint, Error>,
}

#[pymethods]
impl PyStep {
    #[new]
    fn new(
        py: Python<'_>,
        folder: &str,
        step: u64,
        rank: usize,
        world_size: usize,
    ) -> PyResult<Self> {
        run_job(py, |progress| {
            let step = Step::read(&folder.parse()?, step)?;
            // Only the hashes say whether a step is damaged, so an error from `open` is deferred.
            let opened = step.open();
            step.check_content((rank, world_size), progress)?;
            Ok(Self { step, opened })
        })
    }

    #[getter]
    fn world_size(&self) -> usize {
        self.step.world_size
    }

    #[getter]
    fn identity(&self) -> String {
        self.step.identity().to_string()
    }

    fn open(&self) -> PyResult<PyCheckpoint> {
        self.opened.clone().map(PyCheckpoint).or_raise()
    }
}

#[pyclass(name = "History", module = "trainio._native.checkpoint", frozen)]
pub struct PyHistory(Arc<Mutex<History>>);

fn locked(history: &Mutex<History>) -> MutexGuard<'_, History> {
    history.lock().unwrap_or_else(PoisonError::into_inner)
}

#[pymethods]
impl PyHistory {
    #[new]
    fn new() -> Self {
        Self(Arc::default())
    }

    fn continue_from(&self, step: &PyStep) {
        *locked(&self.0) = History::after(&step.step);
    }
}

#[pyclass(name = "Save", module = "trainio._native.checkpoint", frozen)]
pub struct PySave {
    save: Mutex<Option<Save>>,
    history: Arc<Mutex<History>>,
    #[pyo3(get)]
    folder: String,
    is_cancelled: AtomicBool,
}

struct Patience<'a>(&'a AtomicBool, Instant);

impl Progress for Patience<'_> {
    fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed) || self.1.elapsed() > RANK_TIMEOUT
    }
}

impl PySave {
    fn take(&self) -> Option<Save> {
        self.save.lock().ok()?.take()
    }
}

#[pymethods]
impl PySave {
    #[new]
    fn new(py: Python<'_>, folder: &str, step: u64, history: &PyHistory) -> PyResult<Self> {
        let save = run_job(py, |progress| Save::begin(&folder.parse()?, step, progress))?;
        let folder = save.folder().to_string();
        Ok(Self {
            save: Some(save).into(),
            history: history.0.clone(),
            folder,
            is_cancelled: false.into(),
        })
    }

    fn commit<'py>(
        &self,
        world_size: usize,
        metrics: &Bound<'py, PyAny>,
        retention: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, retention) = (metrics.py(), &from_python(retention)?);
        let (metrics, patience) =
            (from_python(metrics)?, Patience(&self.is_cancelled, Instant::now()));
        let gave_up = || Error::new(ErrorKind::Io, "the save was given up: a rank wrote no files");
        let commit = || {
            self.take().ok_or_else(gave_up)?.commit(
                world_size,
                metrics,
                (retention, &mut locked(&self.history)),
                &patience,
            )
        };
        let saved = py
            .detach(commit)
            .map_err(|it| if it.kind() == ErrorKind::Cancelled { gave_up() } else { it });
        to_python(py, &saved.or_raise()?)
    }

    /// Cancels a commit that is waiting, or else deletes what was written.
    fn cancel(&self, py: Python<'_>) {
        self.is_cancelled.store(true, Ordering::Relaxed);
        py.detach(|| drop(self.take()));
    }
}

#[pyfunction]
pub(super) fn write_part(
    folder: &str,
    rank: usize,
    tree: &Bound<'_, PyAny>,
    others: HashSet<String>,
    shares: &Bound<'_, PyAny>,
) -> PyResult<()> {
    let (root, shares) = (to_node(tree)?, from_python(shares)?);
    let is_mine = |key: &str| !others.contains(key);
    tree.py()
        .detach(|| run::write_part((&folder.parse()?, rank), &root, &is_mine, &shares, &Silent))
        .or_raise()
}

#[pyfunction]
pub(super) fn step_numbers(py: Python<'_>, folder: &str) -> PyResult<Vec<u64>> {
    py.detach(|| run::step_numbers(&folder.parse()?)).or_raise()
}

#[pyfunction]
pub(super) fn step_folder(folder: &str, step: u64) -> PyResult<String> {
    Ok(run::step_folder(&folder.parse().or_raise()?, step).spelled())
}

/// Returns the complete steps, and those of them that have the metric, best first.
#[pyfunction]
pub(super) fn survey_steps(
    folder: &str,
    retention: &Bound<'_, PyAny>,
) -> PyResult<(Vec<u64>, Vec<u64>)> {
    let (py, retention) = (retention.py(), from_python::<Retention>(retention)?);
    let survey = || {
        let folder: Location = folder.parse()?;
        let numbers = run::step_numbers(&folder)?;
        // Skip only damaged steps: a disk or network failure says nothing about a step.
        let counts = |step: &Result<_, Error>| !step.as_ref().is_err_and(run::is_damage);
        let steps = numbers.iter().map(|&it| Step::read(&folder, it)).filter(counts);
        let steps = steps.collect::<Result<Vec<_>, _>>()?;
        Ok((steps.iter().map(|step| step.number).collect(), retention.ranking(&steps)))
    };
    py.detach(survey).or_raise()
}

#[pyfunction]
pub(super) fn check_retention(retention: &Bound<'_, PyAny>) -> PyResult<()> {
    from_python::<Retention>(retention)?.check().or_raise()
}

#[pyfunction]
pub(super) fn check_is_new_run(py: Python<'_>, folder: &str) -> PyResult<()> {
    py.detach(|| run::check_is_new(&folder.parse()?)).or_raise()
}

#[pyfunction]
pub(super) fn add_metrics(folder: &str, step: u64, metrics: &Bound<'_, PyAny>) -> PyResult<()> {
    let (py, metrics) = (metrics.py(), from_python(metrics)?);
    run_job(py, |progress| run::add_metrics(&folder.parse()?, step, metrics, progress))
}

#[pyfunction]
pub(super) fn step_metrics(py: Python<'_>, folder: &str, step: u64) -> PyResult<run::Metrics> {
    py.detach(|| Ok(Step::read(&folder.parse()?, step)?.metrics)).or_raise()
}
