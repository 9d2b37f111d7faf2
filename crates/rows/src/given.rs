//! Rows that a program gives in memory.
//!
//! They are written to a nameless file as JSON lines. A job can then hash, shard and resume them like
//! any file, and equal rows have the same hash however they were batched.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use arrow_array::RecordBatch;
use trainio_core::{Progress, Result, Unit, parallel};
use trainio_store::{Location, OpenFile, Scratch};

use crate::arrow_file::slices;
use crate::columnar::Rows;
use crate::limits::Sizes;

/// Some consecutive rows.
pub enum RowChunk {
    /// Whole JSON lines, each with its line end.
    Lines(Vec<u8>),
    /// Arrow's columns.
    Columns(RecordBatch),
}

type Stream = Box<dyn Iterator<Item = Result<RowChunk>> + Send>;

/// Streams of rows by name. An input with one of these names reads that stream, once.
#[derive(Clone, Default)]
pub struct GivenRows(Arc<Mutex<HashMap<String, Stream>>>);

impl GivenRows {
    /// Adds a stream. Messages show `name` in place of a file's, so choose one such as `<rows>`.
    pub fn add(&self, name: &str, rows: impl Iterator<Item = Result<RowChunk>> + Send + 'static) {
        self.streams().insert(name.to_owned(), Box::new(rows));
    }

    /// Whether no stream is left to read.
    pub fn is_empty(&self) -> bool {
        self.streams().is_empty()
    }

    /// Writes the stream `name`, if there is one, to a nameless file on the disk of `output`.
    pub(crate) fn store(
        &self,
        name: &str,
        output: &Location,
        progress: &dyn Progress,
    ) -> Result<Option<OpenFile>> {
        let Some(stream) = self.streams().remove(name) else { return Ok(None) };
        progress.begin(&format!("reading {name}"), None, Unit::Bytes);
        let chunks = stream.flat_map(|chunk| match chunk {
            Ok(RowChunk::Columns(batch)) => {
                let slices = slices(&batch, Sizes::default().batch_bytes).into_iter();
                slices.map(|slice| Ok(RowChunk::Columns(slice))).collect()
            }
            other => vec![other],
        });
        let to_lines = |(): &mut (), chunk| match chunk {
            RowChunk::Lines(lines) => Ok(lines),
            RowChunk::Columns(batch) => {
                Rows::of_arrow(batch, 0).to_lines().map_err(|it| it.at(name))
            }
        };
        let mut file = Scratch::beside(output)?;
        let write = |lines: Vec<u8>| file.append(&lines).and(progress.advance(lines.len() as u64));
        // Converting is fast, so more threads would only wait for the one that writes.
        let num_workers = parallel::num_workers(None)?.min(4);
        parallel::for_each_ordered(num_workers, chunks, || (), to_lines, write)?;
        file.into_source().map(Some)
    }

    fn streams(&self) -> MutexGuard<'_, HashMap<String, Stream>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Rows are input, so they play no part when options are compared.
impl PartialEq for GivenRows {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for GivenRows {}

impl fmt::Debug for GivenRows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.streams().keys()).finish()
    }
}
