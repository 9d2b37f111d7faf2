//! Reads the rows that Python holds. `trainio._rows` gives them in chunks.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use arrow_array::ffi_stream::RecordBatchStreamReader;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyCapsule, PyIterator};
use trainio_core::Error;
use trainio_rows::{GivenRows, RowChunk};

use crate::bridge::{Caller, OrRaise};

/// Iterators by the names of their inputs. A chunk is JSON lines, or has Arrow's stream interface.
pub(crate) type Chunks = HashMap<String, Py<PyIterator>>;

/// Streams that read `all` on the caller's thread.
pub(crate) fn given_rows(all: Chunks, caller: &Caller) -> GivenRows {
    let given = GivenRows::default();
    for (name, chunks) in all {
        let reader = Reader { name: name.clone(), chunks, stream: None };
        let (reader, caller) = (Arc::new(Mutex::new(reader)), caller.clone());
        let next = move || {
            let reader = reader.clone();
            caller
                .run(move || reader.lock().unwrap_or_else(PoisonError::into_inner).next())
                .transpose()
        };
        given.add(&name, std::iter::from_fn(next));
    }
    given
}

struct Reader {
    name: String,
    chunks: Py<PyIterator>,
    stream: Option<RecordBatchStreamReader>,
}

impl Reader {
    fn next(&mut self) -> PyResult<Option<RowChunk>> {
        loop {
            if let Some(batch) = self.stream.as_mut().and_then(Iterator::next) {
                return batch
                    .map(|batch| Some(RowChunk::Columns(batch)))
                    .map_err(|cause| self.failed(cause))
                    .or_raise();
            }
            self.stream = None;
            let lines = Python::attach(|py| {
                let Some(chunk) = self.chunks.bind(py).clone().next().transpose()? else {
                    return Ok(None);
                };
                match chunk.cast::<PyBytes>() {
                    Ok(lines) => Ok(Some(RowChunk::Lines(lines.as_bytes().to_vec()))),
                    Err(_) => self.open_stream(&chunk).map(|()| None),
                }
            })?;
            if self.stream.is_none() {
                return Ok(lines);
            }
        }
    }

    fn open_stream(&mut self, chunk: &Bound<'_, PyAny>) -> PyResult<()> {
        let capsule = chunk.call_method0("__arrow_c_stream__")?.cast_into::<PyCapsule>()?;
        let stream = capsule.pointer_checked(Some(c"arrow_array_stream"))?;
        // SAFETY: Arrow's interface promises that a capsule of this name holds an
        // `ArrowArrayStream`. The capsule is alive, and `from_raw` moves the stream out and marks
        // the original as released, so the capsule's destructor does not release it again.
        let reader = unsafe { RecordBatchStreamReader::from_raw(stream.as_ptr().cast()) };
        self.stream = Some(reader.map_err(|cause| self.failed(cause)).or_raise()?);
        Ok(())
    }

    fn failed(&self, cause: impl std::fmt::Display) -> Error {
        Error::bad_input(format!("its Arrow stream failed: {cause}")).at(&self.name)
    }
}
