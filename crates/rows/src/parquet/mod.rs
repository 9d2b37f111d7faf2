//! Parquet, decoded a few pages at a time, so memory does not grow with the size of a row group.

mod schema;

use std::ops::Range;
use std::sync::Arc;

use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder,
};
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};
use trainio_core::{Error, Result};
use trainio_parquet::Pages;
use trainio_store::{Location, OpenFile};

use crate::keys;

/// Limits a batch where the sizes in the footer understate the decoded size, as with dictionary
/// encoding.
const MAX_BATCH_ROWS: u64 = 1024;

pub(crate) fn unreadable(location: &Location, cause: &str) -> Error {
    Error::bad_input(format!("cannot read the Parquet data: {cause}"))
        .at(location)
        .with_hint("if the file is damaged, copy or download it again")
}

pub(crate) fn guarded<T>(
    location: &Location,
    read: impl FnOnce() -> Result<T, ParquetError>,
) -> Result<T> {
    trainio_parquet::guarded(read, |cause| unreadable(location, cause))
}

/// Where the footer is, if the file ends as Parquet does.
fn footer_range(source: &OpenFile) -> Result<Range<u64>> {
    let (location, end) = (source.location(), source.num_bytes().saturating_sub(8));
    let footer_bytes = match source.read_range(end..source.num_bytes())?[..] {
        [a, b, c, d, b'P', b'A', b'R', b'1'] => u64::from(u32::from_le_bytes([a, b, c, d])),
        [.., b'P', b'A', b'R', b'E'] => {
            return Err(Error::unsupported("the Parquet file is encrypted").at(location));
        }
        _ => u64::MAX,
    };
    end.checked_sub(footer_bytes).map(|start| start..end).ok_or_else(|| {
        Error::bad_input("the file is cut off: its Parquet footer is missing")
            .at(location)
            .with_hint("copy or download it again")
    })
}

/// Whether the file has no rows. The end of the file is always checked, but the footer is parsed
/// only if the file holds little else.
pub(crate) fn is_empty(source: &OpenFile) -> Result<bool> {
    const MAX_DATA_BYTES: u64 = 4 << 10;
    Ok(footer_range(source)?.start <= MAX_DATA_BYTES
        && File::open(source.clone(), None)?.num_rows_before.last() == Some(&0))
}

/// A file whose footer has been read.
pub(crate) struct File {
    source: OpenFile,
    metadata: ArrowReaderMetadata,
    pub names: Arc<[String]>,
    projection: ProjectionMask,
    /// The number of rows before each row group, and then the total.
    pub num_rows_before: Vec<u64>,
}

impl File {
    /// Reads the footer. Only the columns in `wanted` will be decoded, or all if the file has none
    /// of those.
    pub(crate) fn open(source: OpenFile, wanted: Option<&[String]>) -> Result<Self> {
        let location = source.location();
        let footer = source.read_range(footer_range(&source)?)?;
        let metadata = guarded(location, || schema::read_metadata(&footer))?;
        let names: Arc<[String]> =
            metadata.schema().fields().iter().map(|field| field.name().clone()).collect();
        let mut seen = std::collections::HashSet::new();
        if let Some(name) = names.iter().find(|&name| !seen.insert(name)) {
            return Err(Error::bad_input(format!("two columns are named `{name}`")).at(location));
        }

        let roots = metadata.parquet_schema().root_schema().get_fields().iter().enumerate();
        let is_wanted =
            |name| wanted.into_iter().flatten().any(|it| keys::same_but_for_case(it, name));
        let chosen: Vec<_> =
            roots.filter(|(_, root)| is_wanted(root.name())).map(|(at, _)| at).collect();
        let projection = match chosen.is_empty() {
            true => ProjectionMask::all(),
            false => ProjectionMask::roots(metadata.parquet_schema(), chosen),
        };

        let (mut num_rows_before, mut total) = (vec![0], 0_u64);
        for group in metadata.metadata().row_groups() {
            total = total.saturating_add(group.num_rows() as u64);
            num_rows_before.push(total);
        }
        if i64::try_from(total) != Ok(metadata.metadata().file_metadata().num_rows()) {
            return Err(unreadable(location, "its row groups do not add up to its count of rows"));
        }
        Ok(Self { source, metadata, names, projection, num_rows_before })
    }

    pub(crate) fn groups(&self) -> &[RowGroupMetaData] {
        self.metadata.metadata().row_groups()
    }

    /// Runs of row groups, each with its share of the file's bytes.
    pub(crate) fn split(&self, target_bytes: u64) -> Vec<(Range<u64>, u64)> {
        let (mut pieces, mut start, mut num_bytes) = (Vec::new(), 0, 0);
        let mut num_bytes_left = self.source.num_bytes();
        for (end, group) in (1..).zip(self.groups()) {
            let sizes = group.columns().iter().map(|column| column.compressed_size() as u64);
            num_bytes = sizes.fold(num_bytes, u64::saturating_add).min(num_bytes_left);
            if end == self.groups().len() as u64 {
                pieces.push((start..end, num_bytes_left));
            } else if num_bytes >= target_bytes {
                pieces.push((start..end, num_bytes));
                (start, num_bytes_left, num_bytes) = (end, num_bytes_left - num_bytes, 0);
            }
        }
        pieces
    }

    /// The byte ranges of the columns of some row groups, and that of the footer, which describes
    /// them.
    pub(crate) fn byte_ranges(&self, groups: Range<u64>) -> Result<Vec<Range<u64>>> {
        let groups = self.groups().iter().take(groups.end as usize).skip(groups.start as usize);
        let mut ranges = guarded(self.source.location(), || {
            let columns = groups.flat_map(RowGroupMetaData::columns);
            let ranges = columns.map(ColumnChunkMetaData::byte_range);
            Ok::<Vec<_>, _>(ranges.map(|(start, length)| start..start + length).collect())
        })?;
        ranges.push(footer_range(&self.source)?);
        Ok(ranges)
    }

    pub(crate) fn read_group(
        &self,
        index: usize,
        batch_bytes: usize,
    ) -> Result<ParquetRecordBatchReader> {
        let group = &self.groups()[index];
        let decoded_bytes = |column: &ColumnChunkMetaData| {
            let texts = column.unencoded_byte_array_data_bytes().unwrap_or(0);
            column.uncompressed_size().max(texts).max(column.num_values().saturating_mul(4)) as u64
        };
        let columns = group.columns().iter().enumerate();
        let columns = columns.filter(|&(leaf, _)| self.projection.leaf_included(leaf));
        let num_bytes =
            columns.map(|(_, column)| decoded_bytes(column)).fold(0, u64::saturating_add);
        let row_bytes = num_bytes / (group.num_rows() as u64).max(1);
        let num_rows = (batch_bytes as u64 / row_bytes.max(1)).clamp(1, MAX_BATCH_ROWS);
        guarded(self.source.location(), || {
            let pages = Pages { file: self.source.clone(), header_bytes: 1 << 10 };
            ParquetRecordBatchReaderBuilder::new_with_metadata(pages, self.metadata.clone())
                .with_row_groups(vec![index])
                .with_projection(self.projection.clone())
                .with_batch_size(num_rows as usize)
                .build()
        })
    }
}
