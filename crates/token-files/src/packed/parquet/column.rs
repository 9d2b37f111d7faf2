//! One column of one row group, decoded a row at a time. Only the current page is in memory.

use std::sync::Arc;

use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader};
use parquet::data_type::DataType;
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::page_index::offset_index::PageLocation;
use parquet::file::serialized_reader::SerializedPageReader;
use trainio_parquet::Pages;
use trainio_store::OpenFile;

/// Enough for most page headers.
pub(super) const HEADER_BYTES: usize = 256;

pub(super) struct ListColumn(ColumnReader);

/// A row's numbers, or `None` if it has a null or a fraction, or is empty.
pub(super) type Row = Option<Vec<i64>>;

impl ListColumn {
    /// With `locations`, only the pages whose rows are read are touched.
    pub(super) fn open(
        source: &OpenFile,
        group: &RowGroupMetaData,
        number: usize,
        locations: Option<&[PageLocation]>,
    ) -> Result<Self> {
        let (chunk, num_rows) = (group.column(number), group.num_rows() as usize);
        let source = Arc::new(Pages { file: source.clone(), header_bytes: HEADER_BYTES });
        let pages = SerializedPageReader::new(source, chunk, num_rows, locations.map(Vec::from))?;
        Ok(Self(get_column_reader(chunk.column_descr_ptr(), Box::new(NonEmptyPages(pages)))))
    }

    /// Skips `num_skipped` rows, and reads the next.
    pub(super) fn read(&mut self, num_skipped: usize) -> Result<Row> {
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
    let (num_rows, num_values, num_levels) =
        reader.read_records(1, Some(&mut definitions), Some(&mut repetitions), &mut values)?;
    if num_passed != num_skipped || num_rows != 1 {
        return Err(ParquetError::EOF("a column has fewer rows than its row group".into()));
    }
    Ok((num_values == num_levels).then_some(values))
}

/// A page reader that skips empty pages. pyarrow sometimes writes one, and the library's column
/// reader mistakes it for the end of the column.
struct NonEmptyPages(SerializedPageReader<Pages>);

impl PageReader for NonEmptyPages {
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

impl Iterator for NonEmptyPages {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}
