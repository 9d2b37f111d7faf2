//! `trainio._native.cluster`, and the Rust side of `trainio.backend._jobs`.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use trainio_core::{Error, ErrorKind, Progress, Result, interrupt};
use trainio_jobs::cluster::{self, Cluster, Recipient};

use crate::bridge::{OrRaise, run_job};

/// Wraps a Python `RayCluster`.
pub(crate) struct PythonCluster(pub Py<PyAny>);

impl PythonCluster {
    fn call<T>(&self, method: &str, arguments: impl for<'py> PyCallArgs<'py>) -> Result<T>
    where
        T: for<'a, 'py> FromPyObject<'a, 'py, Error: Into<PyErr>>,
    {
        Python::attach(|py| {
            let result = self.0.bind(py).call_method1(method, arguments);
            result.and_then(|value| value.extract().map_err(Into::into)).map_err(as_error)
        })
    }

    fn tell(&self, method: &str, arguments: impl for<'py> PyCallArgs<'py>) -> Result<()> {
        Python::attach(|py| self.0.call_method1(py, method, arguments).map(drop).map_err(as_error))
    }
}

impl Cluster for PythonCluster {
    fn num_slots(&mut self, num_cpus: usize) -> Result<usize> {
        self.call("num_slots", (num_cpus,))
    }

    fn start(&mut self, job: &[u8], num_cpus: usize) -> Result<()> {
        self.tell("start", (job, num_cpus))
    }

    fn send(&mut self, to: Recipient, task: &str) -> Result<()> {
        self.tell(if to == Recipient::Merger { "send_to_merger" } else { "send" }, (task,))
    }

    fn receive(&mut self, timeout: Duration) -> Result<Option<String>> {
        self.call("receive", (timeout.as_secs_f64(),))
    }

    fn interrupt(&mut self) -> Result<()> {
        self.tell("interrupt", ())
    }
}

fn as_error(exception: PyErr) -> Error {
    let (class, text) = Python::attach(|py| {
        let class = exception.get_type(py).name().map(|name| name.to_string());
        (class.unwrap_or_default(), exception.value(py).to_string())
    });
    let kind = if class == "UsageError" { ErrorKind::Usage } else { ErrorKind::Cluster };
    match text.rsplit_once("\n\nhint: ") {
        Some((message, hint)) => Error::new(kind, message).with_hint(hint),
        None => Error::new(kind, format!("{class}: {text}")),
    }
}

/// How the command reaches Ray.
pub(crate) struct Ray;

impl trainio_cli::Ray for Ray {
    fn with_cluster(
        &self,
        address: &str,
        job: &mut (dyn FnMut(&mut dyn Cluster) + Send),
    ) -> Result<()> {
        let visit = || {
            let join = |py: Python<'_>| {
                let module = py.import("trainio.backend._jobs")?;
                Ok(module.call_method1("join_for_command", (address,))?.unbind())
            };
            let mut cluster = PythonCluster(Python::attach(join).map_err(as_error)?);
            job(&mut cluster);
            // The job's own result is what counts, and Ray ends whatever outlives this process.
            let _ = cluster.tell("leave", ());
            Ok(())
        };
        // On Python's main thread, Ray would replace the command's Ctrl-C handler. `threading`
        // takes the thread that first imports it for the main one, so import it here.
        Python::attach(|py| py.import("threading").map(drop)).map_err(as_error)?;
        thread::scope(|scope| {
            let thread = thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, visit);
            let thread = thread.map_err(|cause| Error::io("start", "a thread", cause))?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

#[pyclass(frozen, module = "trainio._native.cluster")]
struct Worker {
    worker: Mutex<cluster::Worker>,
    is_interrupted: Arc<AtomicBool>,
}

/// Stops a job whenever its thread is told to stop.
struct Watched(interrupt::Check);

impl Progress for Watched {
    fn is_cancelled(&self) -> bool {
        self.0()
    }
}

#[pymethods]
impl Worker {
    #[new]
    fn new(py: Python<'_>, job: &[u8]) -> PyResult<Self> {
        let worker = py.detach(|| cluster::Worker::new(job)).or_raise()?;
        Ok(Self { worker: worker.into(), is_interrupted: Arc::default() })
    }

    fn run(&self, py: Python<'_>, task: &str) -> PyResult<String> {
        let is_interrupted = self.is_interrupted.clone();
        run_job(py, |_| {
            // A user can also cancel a task in Ray, which acts as Ctrl-C would.
            let ctrl_c = interrupt::current();
            let either: interrupt::Check = Arc::new(move || {
                is_interrupted.load(Ordering::Relaxed) || ctrl_c.as_ref().is_some_and(|it| it())
            });
            interrupt::watch(Some(either.clone()));
            let mut worker = self.worker.lock().unwrap_or_else(PoisonError::into_inner);
            worker.run(task, &Watched(either))
        })
    }

    fn set_interrupted(&self, is_interrupted: bool) {
        self.is_interrupted.store(is_interrupted, Ordering::Relaxed);
    }
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Worker>()
}
