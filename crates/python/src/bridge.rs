//! What every binding needs: errors as exceptions, options and reports as JSON values, and long
//! calls that Ctrl-C can stop.

use std::cell::Cell;
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use trainio_core::display::printable;
use trainio_core::{Error, ErrorKind, Progress, Unit, interrupt};

use crate::keywords::with_keywords;

thread_local! {
    /// What a signal handler raised while this thread waited in the library.
    static RAISED_BY_SIGNAL: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Lets signal handlers run while this thread, usually the main one, waits for the network.
pub(crate) fn watch_signals() {
    let watching = thread::current().id();
    interrupt::watch(Some(Arc::new(move || {
        let handle = || Python::try_attach(|py| py.check_signals().err()).flatten();
        let raised = RAISED_BY_SIGNAL
            .take()
            .or_else(|| (thread::current().id() == watching).then(handle)?);
        let is_raised = raised.is_some();
        RAISED_BY_SIGNAL.set(raised);
        is_raised
    })));
}

/// Turns a library error into the exception of its kind.
pub(crate) trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for trainio_core::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        if let Some(raised) = RAISED_BY_SIGNAL.take() {
            return Err(raised);
        }
        self.map_err(|error| {
            Python::attach(|py| exception(py, &error).unwrap_or_else(|other| other))
        })
    }
}

fn exception(py: Python<'_>, error: &Error) -> PyResult<PyErr> {
    let class = match error.kind() {
        ErrorKind::Usage => "UsageError",
        ErrorKind::NotFound => "NotFoundError",
        ErrorKind::Exists => "ExistsError",
        ErrorKind::BadRow | ErrorKind::BadInput => "DataError",
        ErrorKind::Unsupported => "UnsupportedError",
        ErrorKind::OutOfRange => "OutOfRangeError",
        ErrorKind::Io => "StorageError",
        ErrorKind::Cluster => "ClusterError",
        _ => "TrainioError",
    };
    let class = py.import("trainio.errors")?.getattr(class)?;
    Ok(PyErr::from_value(class.call1((with_keywords(&error.to_string()),))?))
}

/// Reads options from plain Python values. Paths and NumPy scalars are accepted too.
pub(crate) fn from_python<T: DeserializeOwned>(value: &Bound<'_, PyAny>) -> PyResult<T> {
    from_json_text(&json_text(value)?)
}

/// Reads a dict of keywords into their groups of options. An unknown keyword is refused.
pub(crate) fn options_from<T: Default + Serialize + DeserializeOwned>(
    keywords: &Bound<'_, PyAny>,
) -> PyResult<T> {
    trainio_core::options::from_table(from_python(keywords)?).or_raise()
}

pub(crate) fn json_text(value: &Bound<'_, PyAny>) -> PyResult<String> {
    value.py().import("trainio._values")?.call_method1("to_json", (value,))?.extract()
}

pub(crate) fn from_json_text<T: DeserializeOwned>(text: &str) -> PyResult<T> {
    let wrong = |cause: &dyn Display| Error::usage(format!("wrong option: {cause}"));
    let value: Value = serde_json::from_str(text).map_err(|cause| wrong(&cause)).or_raise()?;
    serde_path_to_error::deserialize(value).map_err(|cause| wrong(&cause)).or_raise()
}

/// Gives a report as dicts, lists, numbers and strings. Its notes name options as keywords.
pub(crate) fn to_python<'py>(
    py: Python<'py>,
    value: &impl Serialize,
) -> PyResult<Bound<'py, PyAny>> {
    let text = serde_json::to_string(value).map_err(|cause| Error::bad_input(cause.to_string()));
    let value = py.import("json")?.call_method1("loads", (text.or_raise()?,))?;
    let Ok(report) = value.cast::<PyDict>() else { return Ok(value) };
    for key in ["notes", "warnings"] {
        if let Some(Ok(notes)) = report.get_item(key)?.map(|it| it.extract::<Vec<String>>()) {
            report.set_item(key, Vec::from_iter(notes.iter().map(|note| with_keywords(note))))?;
        }
    }
    Ok(value)
}

#[derive(Default)]
struct Watcher {
    is_interrupted: AtomicBool,
    /// The stage that is running, until it has been logged.
    stage: Mutex<Option<String>>,
}

impl Progress for Watcher {
    fn begin(&self, stage: &str, _: Option<u64>, _: Unit) {
        *self.stage.lock().unwrap_or_else(PoisonError::into_inner) = Some(stage.into());
    }

    fn is_cancelled(&self) -> bool {
        self.is_interrupted.load(Ordering::Relaxed)
    }
}

impl Watcher {
    /// Logs the current stage if it is new since the last poll, and raises on Ctrl-C.
    fn look(&self, py: Python<'_>) -> PyResult<()> {
        let stage = self.stage.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(stage) = stage {
            let logger = py.import("logging")?.call_method1("getLogger", ("trainio",))?;
            logger.call_method1("info", ("%s", printable(&stage)))?;
        }
        py.check_signals()
    }
}

/// Work for the thread that started a job. `None` says that the job has ended.
type Errand = Option<Box<dyn FnOnce() -> PyResult<()> + Send>>;

/// The thread that started a job. Many Python objects, such as a database's cursor, work only there.
#[derive(Clone)]
pub(crate) struct Caller(mpsc::Sender<Errand>);

impl Caller {
    /// Runs `errand` on that thread, which does not hold the GIL. An exception stops the job, and is
    /// raised in place of its result.
    pub(crate) fn run<T: Send + 'static>(
        &self,
        errand: impl FnOnce() -> PyResult<T> + Send + 'static,
    ) -> trainio_core::Result<T> {
        let (reply, replied) = mpsc::channel();
        let _ = self.0.send(Some(Box::new(move || errand().map(|value| _ = reply.send(value)))));
        replied.recv().map_err(|_| Error::new(ErrorKind::Cancelled, "Python raised an exception"))
    }
}

/// Tells the caller that the job has ended, even if it has panicked.
struct Running(Caller);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.0.send(None);
    }
}

/// Runs a long job without the GIL. Python handles signals only on its own thread, so the job gets
/// another, and this one watches for Ctrl-C.
pub(crate) fn run_job<T: Send>(
    py: Python<'_>,
    job: impl FnOnce(&dyn Progress) -> trainio_core::Result<T> + Send,
) -> PyResult<T> {
    run_job_with_caller(py, |progress, _| job(progress))
}

/// [`run_job`] for a job that needs its [`Caller`].
pub(crate) fn run_job_with_caller<T: Send>(
    py: Python<'_>,
    job: impl FnOnce(&dyn Progress, &Caller) -> trainio_core::Result<T> + Send,
) -> PyResult<T> {
    const POLL: Duration = Duration::from_millis(50);
    let watcher = &Arc::new(Watcher::default());
    py.detach(|| {
        thread::scope(|scope| {
            let (sender, errands) = mpsc::channel();
            let worker =
                thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, move || {
                    let (running, watched) = (Running(Caller(sender)), watcher.clone());
                    interrupt::watch(Some(Arc::new(move || watched.is_cancelled())));
                    job(&**watcher, &running.0)
                })?;
            loop {
                let done = match errands.recv_timeout(POLL) {
                    Ok(Some(errand)) => errand(),
                    Err(RecvTimeoutError::Timeout) => Ok(()),
                    Ok(None) | Err(RecvTimeoutError::Disconnected) => break,
                };
                done.and_then(|()| Python::attach(|py| watcher.look(py)))
                    .inspect_err(|_| watcher.is_interrupted.store(true, Ordering::Relaxed))?;
            }
            worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).or_raise()
        })
    })
}
