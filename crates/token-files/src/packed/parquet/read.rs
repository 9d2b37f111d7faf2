//! Reading packed Parquet one row at a time, whoever wrote it.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use parquet::basic::Type;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use trainio_core::display::names;
use trainio_core::{Error, Result, Task};
use trainio_store::{Fingerprint, OpenFile, Prefetch};

use super::column::{HEADER_BYTES, ListColumn};
use super::page_table::PageTable;
use super::write::MAX_PAGES_PER_GROUP;
use super::{Footer, POSITIONS, damaged, guarded};
use crate::packed::layout::Columns;
use crate::packed::{Layout, Pack, PackedRecord};

const MAX_CURSORS: usize = 8;
/// Up to this size, one request for all pages of a column in a row group is cheaper than one for
/// the header of each.
const MAX_WHOLE_CHUNK_BYTES: u64 = 512 << 10;

pub(crate) struct ParquetReader {
    pub layout: Layout,
    definition: &'static Columns,
    metadata: ParquetMetaData,
    /// The name and index of each column to read: ids, sample boundaries, then labels or masks.
    columns: Vec<(&'static str, usize)>,
    /// The cumulative number of rows at the end of each row group.
    group_ends: Vec<u64>,
    /// One table per column chunk to read, if the file is remote and trainio wrote it. Else empty.
    page_tables: Arc<[PageTable]>,
}

/// Column readers left where a read ended, so that reading in order decodes each page once.
///
/// Only `try_lock` is used, so a process forked while the lock was held just reads without cursors.
#[derive(Default)]
pub(crate) struct Cursors(Mutex<Vec<Cursor>>);

struct Cursor {
    /// The numbers of the file and the row group.
    group: (usize, usize),
    next_row: u64,
    columns: Vec<ListColumn>,
}

impl Cursors {
    fn take(&self, group: (usize, usize), row: u64) -> Option<Cursor> {
        let mut cursors = self.0.try_lock().ok()?;
        let is_before = |cursor: &Cursor| cursor.group == group && cursor.next_row <= row;
        let usable = cursors.iter().enumerate().filter(|(_, cursor)| is_before(cursor));
        let (nearest, _) = usable.max_by_key(|(_, cursor)| cursor.next_row)?;
        Some(cursors.remove(nearest))
    }

    fn keep(&self, cursor: Cursor) {
        if let Ok(mut cursors) = self.0.try_lock() {
            if cursors.len() == MAX_CURSORS {
                cursors.remove(0);
            }
            cursors.push(cursor);
        }
    }
}

impl ParquetReader {
    pub(crate) fn open(source: &OpenFile) -> Result<(Self, Option<PackedRecord>)> {
        let file = source.location();
        let footer = Footer::read(source)?;
        let (layout, definition, columns) =
            choose_columns(&footer).map_err(|error| error.at(format!("`{file}`")))?;
        let Footer { metadata, record } = footer;
        let ends = metadata.row_groups().iter().scan(0u64, |end, group| {
            *end = end.saturating_add(group.num_rows() as u64);
            Some(*end)
        });
        let has_tables = record.is_some() && !file.is_local() && layout != Layout::Prompts;
        let num_tables = if has_tables { metadata.num_row_groups() * columns.len() } else { 0 };
        let page_tables = (0..num_tables).map(|_| PageTable::default()).collect();
        let reader =
            Self { layout, definition, columns, group_ends: ends.collect(), page_tables, metadata };
        let num_rows = reader.metadata.file_metadata().num_rows();
        if i64::try_from(reader.num_packs()) != Ok(num_rows) {
            return Err(damaged("its row groups do not add up to its rows").at(format!("`{file}`")));
        }
        Ok((reader, record))
    }

    pub(crate) fn num_packs(&self) -> u64 {
        self.group_ends.last().copied().unwrap_or(0)
    }

    /// Fingerprints another tool's file from its size, its end and a few sampled blocks.
    pub(crate) fn sampled_fingerprint(source: &OpenFile) -> Result<Fingerprint> {
        const NUM_BLOCKS: u64 = 16;
        const BLOCK_BYTES: u64 = 16 << 10;
        let size = source.num_bytes();
        let mut sample = size.to_le_bytes().to_vec();
        let ends = (0..NUM_BLOCKS).map(|block| size - size / NUM_BLOCKS * block);
        let blocks = ends.map(|end| end.saturating_sub(BLOCK_BYTES)..end);
        OpenFile::prefetch(blocks.clone().map(|block| (source, block)))?;
        for block in blocks {
            sample.extend(source.read_range(block)?);
        }
        Ok(Fingerprint::of(&sample))
    }

    /// Starts to fetch what [`ParquetReader::pack`] reads.
    pub(crate) fn prefetch(&self, source: &OpenFile, number: u64) -> Result<Prefetch> {
        let (group, first_row) = self.group_of(number);
        let (row, num_rows) = (number - first_row, self.group_ends[group] - first_row);
        let (mut reads, mut searches) = (Vec::new(), Vec::new());
        for (at, &(_, column)) in self.columns.iter().enumerate() {
            let Some(chunk) = bytes_of(self.metadata.row_group(group).column(column)) else {
                continue;
            };
            let table = group * self.columns.len() + at;
            match self.page_tables.get(table).map(|table| table.page_of(row)) {
                Some(Some(page)) => reads.push(page),
                Some(None) => {
                    if chunk.end - chunk.start <= MAX_WHOLE_CHUNK_BYTES {
                        reads.push(chunk.clone());
                    }
                    searches.push((table, chunk));
                }
                // In another tool's file, the pages of a row are unknown, so fetch the whole chunk.
                // The read of the last page header goes past the chunk's end.
                None => {
                    reads.push(chunk.start..source.num_bytes().min(chunk.end + HEADER_BYTES as u64))
                }
            }
        }
        let mut prefetch = Prefetch::of(reads.into_iter().map(|range| (source, range)))?;
        for (table, chunk) in searches {
            let tables = self.page_tables.clone();
            let page_bytes = (chunk.end - chunk.start) / num_rows.min(MAX_PAGES_PER_GROUP as u64);
            prefetch.follow(source, page_bytes, |fetcher| async move {
                tables[table].find_and_fetch(&fetcher, (chunk, num_rows), row).await
            })?;
        }
        Ok(prefetch)
    }

    /// Reads row `number`. `file_number` tells this file's cursors from those of other files.
    pub(crate) fn pack(
        &self,
        source: &OpenFile,
        number: u64,
        file_number: usize,
        cursors: &Cursors,
    ) -> Result<Pack> {
        let (group, first_row) = self.group_of(number);
        let (cursor, rows) = guarded(|| {
            let mut cursor = match cursors.take((file_number, group), number) {
                Some(cursor) => cursor,
                None => {
                    let open = |(at, &(_, column))| {
                        let table = self.page_tables.get(group * self.columns.len() + at);
                        let pages = table.and_then(PageTable::pages);
                        ListColumn::open(source, self.metadata.row_group(group), column, pages)
                    };
                    let columns = self.columns.iter().enumerate().map(open);
                    let columns = columns.collect::<Result<_, _>>()?;
                    Cursor { group: (file_number, group), next_row: first_row, columns }
                }
            };
            let num_skipped = (number - cursor.next_row) as usize;
            let rows = cursor.columns.iter_mut().map(|column| column.read(num_skipped));
            let rows = rows.collect::<Result<Vec<_>, _>>()?;
            Ok((Cursor { next_row: number + 1, ..cursor }, rows))
        })?;
        if cursor.next_row < self.group_ends[group] {
            cursors.keep(cursor);
        }
        let lists = self.columns.iter().zip(rows).map(|(&(name, _), row)| {
            let flawed =
                || Error::bad_input(format!("`{name}` is empty, or has a null or a fraction"));
            Ok((name, row.ok_or_else(flawed)?))
        });
        (self.definition.read)(&lists.collect::<Result<Vec<_>>>()?)
    }

    /// The row group that holds a row, and that group's first row.
    fn group_of(&self, row: u64) -> (usize, u64) {
        let group = self.group_ends.partition_point(|&end| end <= row);
        (group, group.checked_sub(1).map_or(0, |before| self.group_ends[before]))
    }

    /// A reader of `position_ids`, if the file has them. Reading a pack does not need them.
    pub(crate) fn positions(&self) -> Option<Positions<'_>> {
        let schema = self.metadata.file_metadata().schema_descr();
        let is_wanted = |&leaf: &usize| schema.get_column_root(leaf).name() == POSITIONS;
        let leaf = (0..schema.num_columns()).find(is_wanted)?;
        let is_stored = self.definition.written.iter().any(|&(name, _)| name == POSITIONS);
        is_stored.then_some(Positions { file: self, leaf, next: None })
    }
}

/// The `position_ids` of one file.
pub(crate) struct Positions<'a> {
    file: &'a ParquetReader,
    leaf: usize,
    /// The row after the last one read, and the column reader positioned at it.
    next: Option<(u64, ListColumn)>,
}

impl Positions<'_> {
    /// Checks that the stored positions of `row` are those of `pack`.
    pub(crate) fn check(&mut self, source: &OpenFile, row: u64, pack: &Pack) -> Result<()> {
        let (group, first_row) = self.file.group_of(row);
        let stored = guarded(|| {
            let usable = self.next.take().filter(|&(next, _)| next > first_row && next <= row);
            let (next, mut column) = match usable {
                Some(usable) => usable,
                None => {
                    let group = self.file.metadata.row_group(group);
                    (first_row, ListColumn::open(source, group, self.leaf, None)?)
                }
            };
            let stored = column.read((row - next) as usize)?;
            self.next = Some((row + 1, column));
            Ok(stored)
        })?;
        if stored.is_some_and(|stored| stored.into_iter().eq(pack.positions().map(i64::from))) {
            return Ok(());
        }
        Err(Error::bad_input("`position_ids` do not count from 0 in each sample of `seq_lengths`")
            .with_hint("a model finds the samples of a pack by them, so write the file again"))
    }
}

/// The byte range of a column chunk, or `None` if the footer's offsets are invalid.
fn bytes_of(chunk: &ColumnChunkMetaData) -> Option<Range<u64>> {
    let start = chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset());
    let end = start.checked_add(chunk.compressed_size())?;
    (0 <= start && start < end).then_some(start as u64..end as u64)
}

/// A file's layout, and the name and number of each column to read.
type ColumnSelection = (Layout, &'static Columns, Vec<(&'static str, usize)>);

pub(super) fn choose_columns(Footer { metadata, record }: &Footer) -> Result<ColumnSelection> {
    let schema = metadata.file_metadata().schema_descr();
    let found: Vec<&str> =
        schema.root_schema().get_fields().iter().map(|field| field.name()).collect();
    // A file of prompts may have any columns, so only its record tells what it is.
    let is_prompts = record.as_ref().is_some_and(|record| record.layout == Layout::Prompts);
    let layouts = Layout::ALL.iter().filter(|&&it| (it == Layout::Prompts) == is_prompts);
    let layouts = layouts.filter_map(|&it| Some((it, it.definition().columns.as_ref()?)));
    let fits = |(_, it): &(_, &Columns)| it.required.iter().all(|name| found.contains(name));
    let Some((layout, columns)) = layouts.clone().find(fits) else {
        let layouts = layouts.filter(|(layout, _)| layout.task() == Task::Sft);
        let known = Vec::from_iter(layouts.map(|(_, it)| names(it.required))).join(", or ");
        let message = format!("not a packed file: its columns are {}", names(&found));
        return Err(Error::bad_input(message)
            .with_hint(format!("packs have {known}; `trainio pack` makes them")));
    };
    let wanted = [columns.required, &(columns.optional)(&found)].concat();
    let locate = |name: &'static str| {
        let mut leaves =
            (0..schema.num_columns()).filter(|&leaf| schema.get_column_root(leaf).name() == name);
        let is_number_list = |&leaf: &usize| {
            let (column, texts) =
                (schema.column(leaf), [Type::BYTE_ARRAY, Type::FIXED_LEN_BYTE_ARRAY]);
            column.max_rep_level() == 1 && !texts.contains(&column.physical_type())
        };
        match (leaves.next().filter(is_number_list), leaves.next()) {
            (Some(leaf), None) => Ok((name, leaf)),
            _ => {
                Err(Error::bad_input(format!("the column `{name}` does not hold lists of numbers")))
            }
        }
    };
    Ok((layout, columns, wanted.into_iter().map(locate).collect::<Result<_>>()?))
}
