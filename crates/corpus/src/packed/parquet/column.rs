//! One column of one row group, decoded a row at a time. Only the current page is in memory.

use std::io::{self, BufReader};
use std::sync::Arc;

use bytes::Bytes;
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader};
use parquet::data_type::DataType;
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;
use trainio_store::{Reader, Source};

/// Enough for most page headers.
const HEADER_BYTES: usize = 256;

pub struct ListColumn(ColumnReader);

/// A row's numbers, or `None` if it has a null or a fraction, or is empty.
pub type Row = Option<Vec<i64>>;

impl ListColumn {
    pub fn open(source: &Source, group: &RowGroupMetaData, number: usize) -> Result<Self> {
        let chunk = group.column(number);
        let source = Arc::new(Chunks(source.clone()));
        let pages = SerializedPageReader::new(source, chunk, group.num_rows() as usize, None)?;
        Ok(Self(get_column_reader(chunk.column_descr_ptr(), Box::new(FilledPages(pages)))))
    }

    /// Passes over `num_skipped` rows, and reads the next.
    pub fn read(&mut self, num_skipped: usize) -> Result<Row> {
        let whole = |value: f64| (value.fract() == 0.0).then_some(value as i64);
        match &mut self.0 {
            ColumnReader::Int32ColumnReader(reader) => {
                Ok(read_row(reader, num_skipped)?
                    .map(|row| row.into_iter().map(i64::from).collect()))
            }
            ColumnReader::Int64ColumnReader(reader) => read_row(reader, num_skipped),
            ColumnReader::BoolColumnReader(reader) => {
                Ok(read_row(reader, num_skipped)?
                    .map(|row| row.into_iter().map(i64::from).collect()))
            }
            ColumnReader::FloatColumnReader(reader) => Ok(read_row(reader, num_skipped)?
                .and_then(|row| row.into_iter().map(f64::from).map(whole).collect())),
            ColumnReader::DoubleColumnReader(reader) => {
                Ok(read_row(reader, num_skipped)?
                    .and_then(|row| row.into_iter().map(whole).collect()))
            }
            _ => Ok(None),
        }
    }
}

fn read_row<T: DataType>(
    reader: &mut ColumnReaderImpl<T>,
    num_skipped: usize,
) -> Result<Option<Vec<T::T>>> {
    let (mut definitions, mut repetitions, mut values) = (Vec::new(), Vec::new(), Vec::new());
    let num_passed = reader.skip_records(num_skipped)?;
    let (num_rows, num_values, num_places) =
        reader.read_records(1, Some(&mut definitions), Some(&mut repetitions), &mut values)?;
    if num_passed != num_skipped || num_rows != 1 {
        return Err(ParquetError::EOF("a column has fewer rows than its row group".into()));
    }
    Ok((num_values == num_places).then_some(values))
}

/// The pages that hold values. pyarrow sometimes writes an empty one, which the library's column
/// reader takes for the end of the column.
struct FilledPages(SerializedPageReader<Chunks>);

impl PageReader for FilledPages {
    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        loop {
            match self.0.peek_next_page()? {
                Some(page) if !page.is_dict && page.num_levels == Some(0) => {
                    self.0.skip_next_page()?
                }
                next => return Ok(next),
            }
        }
    }

    fn get_next_page(&mut self) -> Result<Option<Page>> {
        self.peek_next_page()?;
        self.0.get_next_page()
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.peek_next_page()?;
        self.0.skip_next_page()
    }
}

impl Iterator for FilledPages {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}

/// A [`Source`] as the Parquet library reads it.
struct Chunks(Source);

impl Length for Chunks {
    fn len(&self) -> u64 {
        self.0.num_bytes()
    }
}

impl ChunkReader for Chunks {
    type T = BufReader<Reader>;

    fn get_read(&self, start: u64) -> Result<Self::T> {
        Ok(BufReader::with_capacity(HEADER_BYTES, self.0.reader(start..u64::MAX)))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        let bytes = self.0.read_range(start..start.saturating_add(length as u64));
        Ok(bytes.map_err(io::Error::from)?.into())
    }
}
