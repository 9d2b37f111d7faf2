//! `trainio._native.cache`.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;
use serde_json::Value;
use trainio_cache::{BuildOptions, Cache, CacheClaim, Key, claim_output};
use trainio_core::{Error, Result};
use trainio_store::{LOCK_TIMEOUT, Location};

use crate::bridge::{OrRaise, from_python, run_job, to_python};

fn cache_in(folder: Option<&str>) -> Result<Cache> {
    folder.map_or_else(Cache::standard, |folder| folder.parse().map(Cache::at))
}

/// Holds a cached result, or the exclusive right to build it, until it is closed.
#[pyclass(name = "Claim", module = "trainio._native.cache", frozen)]
struct PyClaim {
    key: Key,
    claim: Mutex<Option<CacheClaim>>,
}

impl PyClaim {
    fn replace(&self, claim: Option<CacheClaim>) -> Option<CacheClaim> {
        std::mem::replace(&mut self.claim.lock().unwrap_or_else(PoisonError::into_inner), claim)
    }
}

#[pymethods]
impl PyClaim {
    #[new]
    fn new(
        key: &Bound<'_, PyAny>,
        folder: Option<&str>,
        output: Option<&str>,
        overwrite: bool,
        sources: Vec<String>,
        lock_timeout: f64,
    ) -> PyResult<Self> {
        let (py, key) = (key.py(), from_python(key)?);
        let claim = run_job(py, |progress| {
            let sources = sources.iter().map(|it| it.parse()).collect::<Result<_>>()?;
            // As with Python's own locks, a negative timeout means no limit.
            let lock_timeout = Duration::try_from_secs_f64(lock_timeout).unwrap_or(Duration::MAX);
            let options = BuildOptions { overwrite, sources, lock_timeout };
            match output {
                Some(output) => claim_output(&output.parse()?, &key, &options, progress),
                None => cache_in(folder)?.claim(&key, &options, progress),
            }
        })?;
        Ok(Self { key, claim: Some(claim).into() })
    }

    fn state<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let state = match &*self.claim.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(CacheClaim::Done(entry)) => serde_json::json!(entry),
            Some(CacheClaim::Build(it)) => {
                serde_json::json!({ "aside": it.aside(), "miss": it.miss() })
            }
            None => Value::Null,
        };
        to_python(py, &state)
    }

    fn finish(&self, report: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, report) = (report.py(), from_python(report)?);
        run_job(py, |progress| {
            let Some(CacheClaim::Build(build)) = self.replace(None) else {
                return Err(Error::usage("there is no build to finish"));
            };
            self.replace(Some(CacheClaim::Done(build.finish(&self.key, report, progress)?)));
            Ok(())
        })
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.replace(None)));
    }
}

/// Marks the entry that holds `path` as in use, if one does.
#[pyfunction]
fn hold(py: Python<'_>, path: &str, folder: Option<&str>) -> PyResult<PyClaim> {
    let entry = run_job(py, |progress| cache_in(folder)?.hold(&path.parse()?, progress))?;
    Ok(PyClaim { key: Key::new(path), claim: entry.map(CacheClaim::Done).into() })
}

/// Where the result for `key` belongs, and whether it is there.
#[pyfunction]
fn locate(key: &Bound<'_, PyAny>, folder: Option<&str>) -> PyResult<(String, bool)> {
    let (py, key) = (key.py(), from_python(key)?);
    let locate = |cache: Cache| Ok((cache.location(&key)?.to_string(), cache.contains(&key)?));
    py.detach(|| cache_in(folder).and_then(locate)).or_raise()
}

#[pyfunction]
fn fingerprint(
    py: Python<'_>,
    source: &str,
    folder: Option<&str>,
    output: Option<&str>,
) -> PyResult<String> {
    run_job(py, |progress| {
        let (source, output) = (source.parse()?, output.map(Location::parse).transpose()?);
        Ok(cache_in(folder)?.fingerprint_except(&source, output.as_ref(), progress)?.to_string())
    })
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("LOCK_TIMEOUT", LOCK_TIMEOUT.as_secs_f64())?;
    module.add_class::<PyClaim>()?;
    module.add_function(wrap_pyfunction!(hold, module)?)?;
    module.add_function(wrap_pyfunction!(locate, module)?)?;
    module.add_function(wrap_pyfunction!(fingerprint, module)?)
}
