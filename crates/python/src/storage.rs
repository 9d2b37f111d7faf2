//! `trainio._native.storage`.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyIterator, PyMemoryView, PyString};
use trainio_core::{Error, ErrorKind, Result};
use trainio_store::{FileReader, FileReaderOptions, Location, StorageOptions};

use crate::bridge::{OrRaise, from_python, to_python};

/// How many rows are read ahead of the caller.
const WINDOW: usize = 2048;

fn storage_options(options: &Bound<'_, PyAny>) -> PyResult<StorageOptions> {
    StorageOptions::from_json(&from_python(options)?).or_raise()
}

#[pyclass(name = "Location", module = "trainio._native.storage", frozen)]
struct PyLocation(Location);

#[pymethods]
impl PyLocation {
    #[new]
    fn new(path: &str, options: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self(Location::parse(path).or_raise()?.with_options(&storage_options(options)?)))
    }

    fn spelled(&self) -> String {
        self.0.spelled()
    }

    fn is_local(&self) -> bool {
        self.0.is_local()
    }

    fn name(&self) -> String {
        self.0.file_name()
    }

    fn parent(&self) -> String {
        self.0.parent().spelled()
    }

    fn join(&self, name: &str) -> String {
        self.0.join(name).spelled()
    }

    fn portable(&self, py: Python<'_>) -> PyResult<String> {
        Ok(py.detach(|| self.0.portable()).or_raise()?.spelled())
    }

    fn exists(&self, py: Python<'_>) -> PyResult<bool> {
        py.detach(|| self.0.try_exists()).or_raise()
    }

    fn is_folder(&self, py: Python<'_>) -> PyResult<bool> {
        py.detach(|| self.0.try_is_folder()).or_raise()
    }

    fn entries(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        Ok(py.detach(|| self.0.list()).or_raise()?.iter().map(Location::spelled).collect())
    }

    fn read(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        py.detach(|| self.0.read()).or_raise()
    }

    fn write(&self, py: Python<'_>, content: &[u8]) -> PyResult<()> {
        py.detach(|| self.0.write(content)).or_raise()
    }

    fn rename(&self, py: Python<'_>, target: &Self) -> PyResult<()> {
        py.detach(|| self.0.rename(&target.0)).or_raise()
    }

    fn remove(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.remove()).or_raise()
    }
}

/// An iterator over the contents of the files that an iterable names, one per row.
#[pyclass(module = "trainio._native.storage")]
struct Files {
    /// `None` once the iterable is exhausted.
    paths: Option<Py<PyIterator>>,
    /// `None` after a failure was raised.
    reader: Option<FileReader>,
    /// For each row ahead, its value and size if it needs no reading.
    rows: VecDeque<Option<(Py<PyAny>, u64)>>,
    ready: VecDeque<Result<Bytes>>,
    options: StorageOptions,
    raises: bool,
    max_bytes: u64,
    num_given_bytes: u64,
    num_yielded: u64,
}

#[pymethods]
impl Files {
    #[new]
    fn new(
        paths: &Bound<'_, PyAny>,
        options: &Bound<'_, PyAny>,
        raises: bool,
        limits: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let mut read = FileReaderOptions::default();
        let seconds: f64;
        (read.concurrency, seconds, read.retries, read.max_buffered_bytes) = from_python(limits)?;
        read.timeout = Duration::try_from_secs_f64(seconds.min(1e9)).unwrap_or_default();
        Ok(Self {
            paths: Some(paths.try_iter()?.unbind()),
            max_bytes: read.max_buffered_bytes,
            reader: Some(FileReader::new(read).or_raise()?),
            rows: VecDeque::new(),
            ready: VecDeque::new(),
            options: storage_options(options)?,
            raises,
            num_given_bytes: 0,
            num_yielded: 0,
        })
    }

    fn __iter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    fn __next__(&mut self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
        self.next_row(py).inspect_err(|_| (self.paths, self.reader) = (None, None))
    }
}

impl Files {
    fn next_row(&mut self, py: Python<'_>) -> PyResult<Option<Py<PyAny>>> {
        if self.rows.len() <= WINDOW / 2 {
            self.look_ahead(py)?;
        }
        let Some((reader, row)) = self.reader.as_mut().zip(self.rows.pop_front()) else {
            return Ok(None);
        };
        self.num_yielded += 1;
        if let Some((value, num_bytes)) = row {
            self.num_given_bytes -= num_bytes;
            return Ok(Some(value));
        }
        if self.ready.is_empty() {
            py.check_signals()?;
            let max_bytes = self.max_bytes / 16;
            self.ready = py.detach(|| reader.take(max_bytes)).or_raise()?.into();
        }
        let lost = || Err(Error::new(ErrorKind::Io, "the reader lost a file"));
        match self.ready.pop_front().unwrap_or_else(lost) {
            Ok(content) => Ok(Some(PyBytes::new(py, &content).into_any().unbind())),
            Err(error) if self.raises => {
                Err(error.at(format!("row {}", self.num_yielded - 1))).or_raise()
            }
            Err(error) => {
                Ok(Err::<(), _>(error).or_raise().err().map(|it| it.into_value(py).into_any()))
            }
        }
    }

    fn look_ahead(&mut self, py: Python<'_>) -> PyResult<()> {
        let Some(mut paths) = self.paths.as_ref().map(|it| it.bind(py).clone()) else {
            return Ok(());
        };
        let mut files = Vec::new();
        while self.rows.len() < WINDOW && self.num_given_bytes <= self.max_bytes / 16 {
            let Some(path) = paths.next().transpose()? else {
                self.paths = None;
                break;
            };
            let is_content = path.is_instance_of::<PyBytes>()
                || path.is_instance_of::<PyByteArray>()
                || path.is_instance_of::<PyMemoryView>();
            if is_content || path.is_none() {
                let num_bytes = if is_content { path.len()? as u64 } else { 0 };
                self.num_given_bytes += num_bytes;
                self.rows.push_back(Some((path.unbind(), num_bytes)));
            } else {
                files.push(
                    location_of(&path)
                        .map(|it| if it.is_local() { it } else { it.with_options(&self.options) }),
                );
                self.rows.push_back(None);
            }
        }
        match &mut self.reader {
            Some(reader) if !files.is_empty() => reader.extend(files).or_raise(),
            _ => Ok(()),
        }
    }
}

fn location_of(path: &Bound<'_, PyAny>) -> Result<Location> {
    if let Some(text) = path.cast::<PyString>().ok().and_then(|text| text.to_str().ok()) {
        return Location::parse(text);
    }
    let path: PathBuf = path.extract().map_err(|_| {
        let kind = path.get_type().name().map(|name| name.to_string()).unwrap_or_default();
        Error::usage(format!("expected a path, bytes or None, found a value of type `{kind}`"))
    })?;
    path.to_str().map_or_else(|| Ok(path.as_path().into()), Location::parse)
}

#[pyfunction]
fn portable_options<'py>(options: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let (py, options) = (options.py(), storage_options(options)?);
    to_python(py, &py.detach(|| options.to_portable_json()))
}

#[pyfunction]
fn options_without_secrets<'py>(options: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    to_python(options.py(), &storage_options(options)?.to_json_without_secrets())
}

#[pyfunction]
fn export_secrets(text: Option<&str>) -> Option<Vec<u8>> {
    trainio_store::export_secrets(text)
}

#[pyfunction]
fn import_secrets(message: &[u8]) -> PyResult<()> {
    trainio_store::import_secrets(message).or_raise()
}

#[pyfunction]
fn redacted(text: &str) -> String {
    trainio_core::display::redacted(text).into_owned()
}

#[pyfunction]
fn printable(text: &str) -> String {
    trainio_core::display::printable(text).into_owned()
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Files>()?;
    module.add_class::<PyLocation>()?;
    module.add_function(wrap_pyfunction!(export_secrets, module)?)?;
    module.add_function(wrap_pyfunction!(import_secrets, module)?)?;
    module.add_function(wrap_pyfunction!(options_without_secrets, module)?)?;
    module.add_function(wrap_pyfunction!(portable_options, module)?)?;
    module.add_function(wrap_pyfunction!(printable, module)?)?;
    module.add_function(wrap_pyfunction!(redacted, module)?)
}
