//! `trainio._native.loader`.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;
use serde_json::Value;
use trainio_core::{Error, Result};
use trainio_loader::{
    BatchSizes, Data, MicroBatch, Next, Options, Samples, Source, fork, read_keys,
};
use trainio_store::Location;

use crate::arrays::Wrap;
use crate::bridge::{OrRaise, from_python, run_job, to_python};
use crate::{datasets, packed};

/// How long a wait for a batch may keep Python from handling a signal.
const PATIENCE: Duration = Duration::from_millis(50);

#[pyclass(frozen, module = "trainio._native.loader")]
struct Schedule(trainio_loader::Schedule);

#[pymethods]
impl Schedule {
    #[new]
    fn new(sizes: &Bound<'_, PyAny>, seq_length: &Bound<'_, PyAny>) -> PyResult<Self> {
        let sizes: BatchSizes = read_keys(from_python(sizes)?).or_raise()?;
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

#[expect(clippy::large_enum_variant, reason = "there is one for each Python object")]
enum AnyLoader {
    Pretraining(trainio_loader::Loader<trainio_datasets::Dataset>),
    Packed(trainio_loader::Loader<trainio_corpus::packed::PackedDataset>),
}

enum AnyBatch {
    Pretraining(trainio_datasets::Batch),
    Packed(trainio_corpus::packed::Batch),
}

struct Serving {
    loader: AnyLoader,
    last_samples: Samples,
}

/// Evaluates `$call` with `$loader` bound to the loader of either kind.
macro_rules! either {
    ($serving:expr, $loader:ident => $call:expr) => {
        match &mut $serving.loader {
            AnyLoader::Pretraining($loader) => $call,
            AnyLoader::Packed($loader) => $call,
        }
    };
}

impl Serving {
    fn next(&mut self, patience: Duration) -> Result<Next<AnyBatch>> {
        fn next<S: Source>(
            loader: &mut trainio_loader::Loader<S>,
            patience: Duration,
            wrap: fn(S::Batch) -> AnyBatch,
        ) -> Result<Next<AnyBatch>> {
            Ok(match loader.next(patience)? {
                Next::Ready(MicroBatch { batch, samples, cursor }) => {
                    Next::Ready(MicroBatch { batch: wrap(batch), samples, cursor })
                }
                Next::Pending => Next::Pending,
                Next::End => Next::End,
            })
        }
        let mut next = match &mut self.loader {
            AnyLoader::Pretraining(loader) => next(loader, patience, AnyBatch::Pretraining)?,
            AnyLoader::Packed(loader) => next(loader, patience, AnyBatch::Packed)?,
        };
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
    /// For work that may take a while.
    fn detached<T: Send>(&self, py: Python<'_>, work: impl FnOnce(&mut Serving) -> T + Send) -> T {
        let locked = || work(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner));
        py.detach(|| fork::excluded(locked))
    }

    /// For work that takes less time than getting the GIL back from another thread would.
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
    fn new(dataset: &Bound<'_, PyAny>, options: &Bound<'_, PyAny>) -> PyResult<Self> {
        let options: Options = read_keys(from_python(options)?).or_raise()?;
        let loader = if let Ok(dataset) = dataset.cast::<datasets::Dataset>() {
            trainio_loader::Loader::new(dataset.get().0.clone(), &options)
                .map(AnyLoader::Pretraining)
        } else if let Ok(dataset) = dataset.cast::<packed::PackedDataset>() {
            trainio_loader::Loader::new(dataset.get().0.clone(), &options).map(AnyLoader::Packed)
        } else {
            Err(Error::usage("a Loader serves a dataset of `build_datasets` or a `PackedDataset`"))
        };
        Ok(Self(Mutex::new(Serving { loader: loader.or_raise()?, last_samples: Vec::new() })))
    }

    #[getter]
    fn schedule(&self, py: Python<'_>) -> Schedule {
        Schedule(self.briefly(py, |it| either!(it, loader => loader.sampler().schedule().clone())))
    }

    #[getter]
    fn is_evaluation(&self, py: Python<'_>) -> bool {
        self.briefly(py, |it| either!(it, loader => loader.sampler().is_evaluation()))
    }

    #[getter]
    fn cursor(&self, py: Python<'_>) -> (u64, u64) {
        let cursor = self.briefly(py, |it| either!(it, loader => loader.cursor()));
        (cursor.consumed, cursor.micro_batch)
    }

    #[getter]
    fn samples(&self, py: Python<'_>) -> Samples {
        self.briefly(py, |it| it.last_samples.clone())
    }

    fn len_of_pass(&self, py: Python<'_>) -> PyResult<u64> {
        self.briefly(py, |it| either!(it, loader => loader.len_of_pass())).or_raise()
    }

    fn begin_pass(&self, py: Python<'_>) -> PyResult<()> {
        self.briefly(py, |it| either!(it, loader => loader.begin_pass())).or_raise()
    }

    #[pyo3(signature = (wrap=None))]
    fn next<'py>(
        &self,
        py: Python<'py>,
        wrap: Wrap<'_, 'py>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let mut next = self.briefly(py, |it| it.next(Duration::ZERO));
        loop {
            let batch = match next.or_raise()? {
                Next::Ready(ready) => ready.batch,
                Next::End => return Ok(None),
                Next::Pending => {
                    py.check_signals()?;
                    next = self.detached(py, |it| it.next(PATIENCE));
                    continue;
                }
            };
            return Ok(Some(match batch {
                AnyBatch::Pretraining(batch) => {
                    datasets::batch_to_python(py, batch, wrap)?.into_any()
                }
                AnyBatch::Packed(batch) => packed::batch_to_dict(py, batch, wrap)?.into_any(),
            }));
        }
    }

    fn seek(&self, py: Python<'_>, consumed: &Bound<'_, PyAny>) -> PyResult<()> {
        let consumed = from_python(consumed)?;
        self.briefly(py, |it| either!(it, loader => loader.seek(consumed))).or_raise()
    }

    fn rest(&self, py: Python<'_>) {
        self.briefly(py, |it| either!(it, loader => loader.rest()));
    }

    fn state<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let state = self.detached(py, |it| either!(it, loader => loader.state()));
        to_python(py, &state.to_value().or_raise()?)
    }

    fn restore(&self, py: Python<'_>, state: &Bound<'_, PyAny>) -> PyResult<()> {
        let state: Value = from_python(state)?;
        self.detached(py, |it| either!(it, loader => loader.restore(&state))).or_raise()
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

    fn loader_options<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let options = to_python(py, &self.0.loader)?;
        options.set_item("tensors", self.0.tensors)?;
        Ok(options)
    }

    fn packed_options<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let Data::Packed(options) = &self.0.data else { return Ok(None) };
        trainio_store::with_spelled_locations(|| to_python(py, options)).map(Some)
    }

    fn build_datasets(&self, py: Python<'_>) -> PyResult<Vec<Option<datasets::Dataset>>> {
        let Data::Pretraining(options) = &self.0.data else { return Ok(Vec::new()) };
        let built = run_job(py, |progress| trainio_datasets::build_datasets(options, progress))?;
        Ok(built.map(|dataset| dataset.map(datasets::Dataset)).into())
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

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Loader>()?;
    module.add_class::<RunFile>()?;
    module.add_class::<Schedule>()?;
    module.add_function(wrap_pyfunction!(before_fork, module)?)?;
    module.add_function(wrap_pyfunction!(after_fork_in_parent, module)?)?;
    module.add_function(wrap_pyfunction!(after_fork_in_child, module)?)
}
