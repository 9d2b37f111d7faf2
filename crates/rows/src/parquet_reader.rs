//! Reads the row groups of a Parquet file as batches of rows.

use std::ops::Range;
use std::sync::Arc;

use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use trainio_core::Result;

use crate::batch::{Content, RowBatch};
use crate::columnar::Rows;
use crate::parquet::{File, guarded, unreadable};
use crate::place::PartInfo;

/// Reads a run of row groups.
pub(crate) struct ParquetReader {
    origin: Arc<PartInfo>,
    file: Arc<File>,
    /// The row groups that are not finished.
    groups: Range<usize>,
    decoder: Option<ParquetRecordBatchReader>,
    next_row: u64,
    num_bytes_left: u64,
}

impl ParquetReader {
    /// `None` if the file has no such row groups.
    pub(crate) fn new(
        origin: PartInfo,
        file: Arc<File>,
        groups: Option<Range<u64>>,
        num_bytes: u64,
    ) -> Option<Self> {
        let groups = groups.map_or(0..file.groups().len(), |it| it.start as usize..it.end as usize);
        file.groups().get(groups.clone())?;
        let (origin, next_row) = (Arc::new(origin), file.num_rows_before[groups.start]);
        Some(Self { origin, file, groups, decoder: None, next_row, num_bytes_left: num_bytes })
    }

    pub(crate) fn next_batch(&mut self) -> Result<Option<RowBatch>> {
        let (file, location) = (&self.file, &self.origin.location);
        while !self.groups.is_empty() {
            let mut decoder = match self.decoder.take() {
                Some(decoder) => decoder,
                None => file.read_group(self.groups.start, self.origin.sizes.batch_bytes)?,
            };
            let num_due = file.num_rows_before[self.groups.start + 1] - self.next_row;
            let columns = match guarded(location, || Ok(decoder.next().transpose()?))? {
                Some(columns) if (1..=num_due).contains(&(columns.num_rows() as u64)) => columns,
                None if num_due == 0 => {
                    self.groups.start += 1;
                    continue;
                }
                _ => return Err(unreadable(location, "a row group has the wrong number of rows")),
            };
            self.decoder = Some(decoder);
            let num_rows = columns.num_rows() as u64;
            let num_rows_left = file.num_rows_before[self.groups.end] - self.next_row;
            let share = u128::from(self.num_bytes_left) * u128::from(num_rows);
            let num_input_bytes = (share / u128::from(num_rows_left)) as u64;
            let all_names = Arc::clone(&file.names);
            let content = Content::Columns(Rows {
                columns,
                all_names,
                num_rows_before: self.next_row,
                is_parquet: true,
            });
            self.num_bytes_left -= num_input_bytes;
            self.next_row += num_rows;
            return Ok(Some(RowBatch {
                origin: Arc::clone(&self.origin),
                num_input_bytes,
                content,
            }));
        }
        Ok(None)
    }
}
