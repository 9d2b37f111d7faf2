//! `trainio._native.loader`.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde_json::Value;
use trainio_core::{Error, Result};
use trainio_loader::{BatchSizes, Next, Samples, Splits, fork};
use trainio_store::Location;

use crate::arrays::{Wrap, batch_to_python};
use crate::bridge::{OrRaise, from_python, options_from, run_job, to_python};
use crate::datasets::{Dataset, Pretraining};
use crate::packed::PackedDataset;

/// How long a wait for a batch may keep Python from handling a signal.
const PATIENCE: Duration = Duration::from_millis(50);

#[pyclass(frozen, module = "trainio._native.loader")]
struct Schedule(trainio_loader::Schedule);

#[pymethods]
impl Schedule {
    #[new]
    fn new(sizes: &Bound<'_, PyAny>, seq_length: &Bound<'_, PyAny>) -> PyResult<Self> {
        let sizes: BatchSizes = options_from(sizes)?;
        let schedule = sizes.schedule(from_python(seq_length)?).or_raise()?.map(Self);
        schedule.ok_or_else(|| Error::usage("`global_batch_size` is required")).or_raise()
    }

    #[getter]
    fn last_size(&self) -> u64 {
        self.0.last_size()
    }

    fn size_at(&self, consumed: u64) -> u64 {
        self.0.size_at(consumed)
    }

    fn after_steps(&self, consumed: u64, num_steps: u64) -> u64 {
        self.0.after_steps(consumed, num_steps)
    }

    fn num_steps_within(&self, end: u64) -> u64 {
        self.0.num_steps_within(end)
    }

    fn round_down(&self, consumed: u64, end: u64) -> u64 {
        self.0.round_down(consumed, end)
    }

    fn round_up(&self, consumed: u64, end: u64) -> u64 {
        self.0.round_up(consumed, end)
    }
}

struct Serving {
    loader: trainio_loader::Loader,
    last_samples: Samples,
}

impl Serving {
    fn next(&mut self, patience: Duration) -> Result<Next> {
        let mut next = self.loader.next(patience)?;
        if let Next::Ready(ready) = &mut next {
            self.last_samples = std::mem::take(&mut ready.samples);
        }
        Ok(next)
    }
}

/// The lock is never held while Python code runs, so a signal handler can save the state.
#[pyclass(frozen, module = "trainio._native.loader")]
struct Loader(Mutex<Serving>);

impl Loader {
    /// Runs `work` under the lock without the GIL, for work that may take a while.
    fn detached<T: Send>(&self, py: Python<'_>, work: impl FnOnce(&mut Serving) -> T + Send) -> T {
        let locked = || work(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner));
        py.detach(|| fork::excluded(locked))
    }

    /// Keeps the GIL if the lock is free, for work that is quicker than reacquiring the GIL.
    fn briefly<T: Send>(&self, py: Python<'_>, work: impl FnOnce(&mut Serving) -> T + Send) -> T {
        match self.0.try_lock().ok() {
            Some(mut serving) => work(&mut serving),
            None => self.detached(py, work),
        }
    }
}

#[pymethods]
impl Loader {
    #[new]
    fn new(dataset: &Dataset, options: &Bound<'_, PyAny>) -> PyResult<Self> {
        let loader = trainio_loader::Loader::new(dataset.inner.clone(), &options_from(options)?);
        Ok(Self(Mutex::new(Serving { loader: loader.or_raise()?, last_samples: Vec::new() })))
    }

    #[getter]
    fn schedule(&self, py: Python<'_>) -> Schedule {
        Schedule(self.briefly(py, |it| it.loader.sampler().schedule().clone()))
    }

    #[getter]
    fn is_evaluation(&self, py: Python<'_>) -> bool {
        self.briefly(py, |it| it.loader.sampler().is_evaluation())
    }

    #[getter]
    fn cursor(&self, py: Python<'_>) -> (u64, u64) {
        let cursor = self.briefly(py, |it| it.loader.cursor());
        (cursor.consumed, cursor.micro_batch)
    }

    #[getter]
    fn samples(&self, py: Python<'_>) -> Samples {
        self.briefly(py, |it| it.last_samples.clone())
    }

    fn step_samples(&self, py: Python<'_>) -> PyResult<Vec<u64>> {
        self.detached(py, |it| it.loader.step_samples()).or_raise()
    }

    fn step_counts(&self, py: Python<'_>) -> PyResult<(u64, u64, u64, u64)> {
        let mut counts = self.briefly(py, |it| it.loader.step_counts(Duration::ZERO));
        loop {
            if let Some(it) = counts.or_raise()? {
                return Ok((it.num_trained_tokens, it.num_tokens, it.num_samples, it.num_pairs));
            }
            py.check_signals()?;
            counts = self.detached(py, |it| it.loader.step_counts(PATIENCE));
        }
    }

    fn len_of_pass(&self, py: Python<'_>) -> PyResult<u64> {
        self.briefly(py, |it| it.loader.len_of_pass()).or_raise()
    }

    fn len_of_first_pass(&self, py: Python<'_>) -> u64 {
        self.briefly(py, |it| it.loader.len_of_first_pass())
    }

    #[getter]
    fn is_pass_over(&self, py: Python<'_>) -> bool {
        self.briefly(py, |it| it.loader.is_pass_over())
    }

    fn begin_pass(&self, py: Python<'_>) -> PyResult<()> {
        self.briefly(py, |it| it.loader.begin_pass()).or_raise()
    }

    #[pyo3(signature = (wrap=None))]
    fn next<'py>(
        &self,
        py: Python<'py>,
        wrap: Wrap<'_, 'py>,
    ) -> PyResult<Option<Bound<'py, PyDict>>> {
        let mut next = self.briefly(py, |it| it.next(Duration::ZERO));
        loop {
            match next.or_raise()? {
                Next::Ready(ready) => return batch_to_python(py, ready.batch, wrap).map(Some),
                Next::End => return Ok(None),
                Next::Pending => py.check_signals()?,
            }
            next = self.detached(py, |it| it.next(PATIENCE));
        }
    }

    fn seek(&self, py: Python<'_>, consumed: &Bound<'_, PyAny>) -> PyResult<()> {
        let consumed = from_python(consumed)?;
        self.briefly(py, |it| it.loader.seek(consumed)).or_raise()
    }

    fn skip(&self, py: Python<'_>, count: u64) -> PyResult<()> {
        self.briefly(py, |it| it.loader.skip(count)).or_raise()
    }

    fn set_epoch(&self, py: Python<'_>, epoch: &Bound<'_, PyAny>) -> PyResult<()> {
        let epoch = from_python(epoch)?;
        self.briefly(py, |it| it.loader.set_epoch(epoch)).or_raise()
    }

    fn stop_threads(&self, py: Python<'_>) {
        self.briefly(py, |it| it.loader.stop_threads());
    }

    fn state<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let state = self.detached(py, |it| it.loader.state());
        to_python(py, &state.to_value().or_raise()?)
    }

    fn restore(&self, py: Python<'_>, state: &Bound<'_, PyAny>) -> PyResult<()> {
        let state: Value = from_python(state)?;
        self.detached(py, |it| it.loader.restore(&state)).or_raise()
    }
}

#[pyclass(frozen, module = "trainio._native.loader")]
struct RunFile(trainio_loader::RunFile);

#[pymethods]
impl RunFile {
    #[new]
    fn new(path: &str) -> PyResult<Self> {
        Location::parse(path).and_then(|at| trainio_loader::RunFile::read(&at)).map(Self).or_raise()
    }

    fn loader_options<'py>(
        &self,
        py: Python<'py>,
        is_training: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let options = if is_training { &self.0.loader } else { &self.0.evaluation_loader() };
        let options = to_python(py, options)?;
        options.set_item("tensors", self.0.tensors)?;
        Ok(options)
    }

    fn open(&self, py: Python<'_>) -> PyResult<Vec<Option<Py<PyAny>>>> {
        let opened = match run_job(py, |progress| self.0.open(progress))? {
            Splits::Pretraining(all) => {
                all.map(|it| it.map(|it| Pretraining::wrap(py, it).map(Py::into_any)))
            }
            Splits::Packed(all) => {
                all.map(|it| it.map(|it| Py::new(py, PackedDataset::wrap(it)).map(Py::into_any)))
            }
        };
        opened.into_iter().map(Option::transpose).collect()
    }
}

#[pyfunction]
fn before_fork() {
    fork::before();
}

#[pyfunction]
fn after_fork_in_parent() {
    fork::after_in_parent();
}

#[pyfunction]
fn after_fork_in_child() {
    fork::after_in_child();
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Loader>()?;
    module.add_class::<RunFile>()?;
    module.add_class::<Schedule>()?;
    module.add_function(wrap_pyfunction!(before_fork, module)?)?;
    module.add_function(wrap_pyfunction!(after_fork_in_parent, module)?)?;
    module.add_function(wrap_pyfunction!(after_fork_in_child, module)?)
}
