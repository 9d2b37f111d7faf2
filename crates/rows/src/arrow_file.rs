//! Arrow's IPC files (Feather 2) and streams, which is how `datasets` stores its rows.
//!
//! One record batch is in memory at a time, so memory depends on the size that the writer chose.

use std::io::BufRead;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_schema::ArrowError;
use trainio_core::{Error, Result, catch_panic};
use trainio_store::{Location, OpenFile};

use crate::batch::{Content, RowBatch};
use crate::columnar::Rows;
use crate::limits::cut_off;
use crate::place::PartInfo;

pub(crate) const FILE_MAGIC: &[u8] = b"ARROW1";
/// A stream that was cut between two batches would read without an error, but it lacks this.
const END_OF_STREAM: &[u8] = &[0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0];
const MAX_BATCH_ROWS: usize = 1024;

type Batches = Box<dyn Iterator<Item = Result<RecordBatch, ArrowError>> + Send>;

pub(crate) struct ArrowReader {
    origin: Arc<PartInfo>,
    batches: Batches,
    /// The slices of the last record batch that have not been given out.
    slices: std::vec::IntoIter<RecordBatch>,
    next_row: u64,
    num_bytes_left: u64,
}

/// Whether the file has no rows. It fails if the file's start or end is damaged.
pub(crate) fn is_empty(file: &OpenFile) -> Result<bool> {
    const MAX_EMPTY_BYTES: u64 = 64 << 10;
    let mut batches = open(file)?;
    Ok(file.num_bytes() <= MAX_EMPTY_BYTES
        && guarded(
            file.location(),
            || Ok(batches.all(|it| it.is_ok_and(|it| it.num_rows() == 0))),
        )?)
}

fn open(file: &OpenFile) -> Result<Batches> {
    let (location, size) = (file.location(), file.num_bytes());
    let is_file = file.read_range(0..size.min(FILE_MAGIC.len() as u64))? == FILE_MAGIC;
    let ending = if is_file { FILE_MAGIC } else { END_OF_STREAM };
    if file.read_range(size.saturating_sub(ending.len() as u64)..size)? != ending {
        return Err(cut_off("its Arrow data").at(location));
    }
    let reader = file.reader(0..size);
    guarded(location, || match is_file {
        true => Ok(Box::new(FileReader::try_new_buffered(reader, None)?) as Batches),
        false => {
            let mut stream = StreamReader::try_new_buffered(reader, None)?;
            Ok(Box::new(std::iter::from_fn(move || {
                stream.next().or_else(|| check_end(stream.get_mut()).err().map(Err))
            })))
        }
    })
}

fn check_end(rest: &mut impl BufRead) -> Result<(), ArrowError> {
    let cause = "more follows the end of its stream, as if several files were joined";
    if rest.fill_buf()?.is_empty() { Ok(()) } else { Err(ArrowError::IpcError(cause.into())) }
}

fn guarded<T>(location: &Location, read: impl FnOnce() -> Result<T, ArrowError>) -> Result<T> {
    let cause = match catch_panic(read) {
        Some(Ok(value)) => return Ok(value),
        Some(Err(ArrowError::IoError(text, cause))) => match cause.downcast::<Error>() {
            Ok(ours) => return Err(ours),
            Err(_) => text,
        },
        Some(Err(cause)) => cause.to_string(),
        None => "its parts contradict each other".to_owned(),
    };
    Err(Error::bad_input(format!("cannot read the Arrow data: {cause}"))
        .at(location)
        .with_hint("if the file is damaged, copy or download it again"))
}

/// Cuts `batch` into slices of about `num_bytes`, without copying.
pub(crate) fn slices(batch: &RecordBatch, num_bytes: usize) -> Vec<RecordBatch> {
    let sizes = batch.columns().iter().map(|it| it.to_data().get_slice_memory_size().unwrap_or(0));
    let row_bytes = sizes.sum::<usize>() / batch.num_rows().max(1);
    let length = (num_bytes / row_bytes.max(1)).clamp(1, MAX_BATCH_ROWS);
    let starts = (0..batch.num_rows()).step_by(length);
    starts.map(|start| batch.slice(start, length.min(batch.num_rows() - start))).collect()
}

impl ArrowReader {
    pub(crate) fn new(origin: PartInfo, file: &OpenFile) -> Result<Self> {
        let (origin, batches, slices) = (Arc::new(origin), open(file)?, Default::default());
        Ok(Self { origin, batches, slices, next_row: 0, num_bytes_left: file.num_bytes() })
    }

    pub(crate) fn next_batch(&mut self) -> Result<Option<RowBatch>> {
        let batch_bytes = self.origin.sizes.batch_bytes;
        let (columns, num_input_bytes) = loop {
            if let Some(slice) = self.slices.next() {
                break (slice, self.num_bytes_left.min(batch_bytes as u64 / 2));
            }
            match guarded(&self.origin.location, || self.batches.next().transpose())? {
                Some(batch) => self.slices = slices(&batch, batch_bytes).into_iter(),
                None if self.num_bytes_left == 0 => return Ok(None),
                // The bytes of a slice are only estimated, so an empty batch accounts for the rest.
                None => {
                    let schema = Arc::new(arrow_schema::Schema::empty());
                    self.batches = Box::new(std::iter::empty());
                    break (RecordBatch::new_empty(schema), self.num_bytes_left);
                }
            }
        };
        let rows = Rows::of_arrow(columns, self.next_row);
        self.next_row += rows.len() as u64;
        self.num_bytes_left -= num_input_bytes;
        let (origin, content) = (Arc::clone(&self.origin), Content::Columns(rows));
        Ok(Some(RowBatch { origin, num_input_bytes, content }))
    }
}
