//! Reading packed Parquet one row at a time, whoever wrote it.

use std::sync::Mutex;

use parquet::basic::Type;
use parquet::file::metadata::ParquetMetaData;
use trainio_core::display::names;
use trainio_core::{Error, Result};
use trainio_store::{Fingerprint, Source};

use super::column::ListColumn;
use super::{Footer, POSITIONS, damaged, guarded};
use crate::packed::pack::{as_counts, as_flags};
use crate::packed::{Format, Pack, PackedRecord};

const BRIDGE_COLUMNS: [&str; 3] = ["input_ids", "seq_start_id", "loss_mask"];
const HF_COLUMNS: [&str; 2] = ["input_ids", "seq_lengths"];
/// What TRL turns into labels, in data that has none. A token must be in all that are there.
const TRL_MASKS: [&str; 2] = ["completion_mask", "assistant_masks"];
const MAX_CURSORS: usize = 8;

pub struct ParquetReader {
    pub layout: Format,
    metadata: ParquetMetaData,
    /// The name and number of the ids' column, the samples' column, then any labels or masks.
    columns: Vec<(&'static str, usize)>,
    /// The number of rows through each row group.
    group_ends: Vec<u64>,
}

/// Column readers left where a read ended, so that reading in order decodes each page once.
///
/// The lock is only ever tried: a process that was forked while it was held does without.
#[derive(Default)]
pub struct Cursors(Mutex<Vec<Cursor>>);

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
    pub fn open(source: &Source) -> Result<(Self, Option<PackedRecord>)> {
        let file = source.location();
        let Footer { metadata, record } = Footer::read(source)?;
        let (layout, columns) =
            choose_columns(&metadata).map_err(|error| error.at(format!("`{file}`")))?;
        let ends = metadata.row_groups().iter().scan(0u64, |end, group| {
            *end = end.saturating_add(group.num_rows() as u64);
            Some(*end)
        });
        let reader = Self { layout, columns, group_ends: ends.collect(), metadata };
        let num_rows = reader.metadata.file_metadata().num_rows();
        if i64::try_from(reader.num_packs()) != Ok(num_rows) {
            return Err(damaged("its row groups do not add up to its rows").at(format!("`{file}`")));
        }
        Ok((reader, record))
    }

    pub fn num_packs(&self) -> u64 {
        self.group_ends.last().copied().unwrap_or(0)
    }

    /// Knows a foreign file without reading it all: by its size, its end and some blocks.
    pub fn sampled_fingerprint(source: &Source) -> Result<Fingerprint> {
        const NUM_BLOCKS: u64 = 16;
        const BLOCK_BYTES: u64 = 16 << 10;
        let size = source.num_bytes();
        let mut sample = size.to_le_bytes().to_vec();
        for block in 0..NUM_BLOCKS {
            let end = size - size / NUM_BLOCKS * block;
            sample.extend(source.read_range(end.saturating_sub(BLOCK_BYTES)..end)?);
        }
        Ok(Fingerprint::of(&sample))
    }

    /// Row `number`. `file_number` tells this file's cursors from those of others.
    pub fn pack(
        &self,
        source: &Source,
        number: u64,
        file_number: usize,
        cursors: &Cursors,
    ) -> Result<Pack> {
        let (group, first_row) = self.group_of(number);
        let (cursor, rows) = guarded(|| {
            let mut cursor = match cursors.take((file_number, group), number) {
                Some(cursor) => cursor,
                None => {
                    let open = |&(_, column)| {
                        ListColumn::open(source, self.metadata.row_group(group), column)
                    };
                    let columns = self.columns.iter().map(open).collect::<Result<_, _>>()?;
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
        self.assemble(&lists.collect::<Result<Vec<_>>>()?)
    }

    /// The row group that holds a row, and that group's first row.
    fn group_of(&self, row: u64) -> (usize, u64) {
        let group = self.group_ends.partition_point(|&end| end <= row);
        (group, group.checked_sub(1).map_or(0, |before| self.group_ends[before]))
    }

    /// A reader of `position_ids`, if the file has them. Reading a pack does not need them.
    pub fn positions(&self) -> Option<Positions<'_>> {
        let schema = self.metadata.file_metadata().schema_descr();
        let is_wanted = |&leaf: &usize| schema.get_column_root(leaf).name() == POSITIONS;
        let leaf = (0..schema.num_columns()).find(is_wanted)?;
        (self.layout == Format::Hf).then_some(Positions { file: self, leaf, next: None })
    }

    fn assemble(&self, lists: &[(&str, Vec<i64>)]) -> Result<Pack> {
        let [ids, samples] = [0, 1].map(|at| as_counts(&lists[at].1, lists[at].0));
        let (ids, samples) = (ids?, samples?);
        match &lists[2..] {
            [("labels", labels)] => Pack::from_labels(ids, labels, &samples),
            [(name @ "loss_mask", mask)] => Pack::from_shifted(ids, as_flags(mask, name)?, samples),
            masks => {
                let mut trained = vec![true; ids.len()];
                for (name, mask) in masks {
                    if mask.len() != ids.len() {
                        return Err(Error::bad_input(format!(
                            "`{name}` and `input_ids` differ in length"
                        )));
                    }
                    let flags = as_flags(mask, name)?;
                    trained.iter_mut().zip(flags).for_each(|(all, flag)| *all &= flag);
                }
                Pack::new(ids, trained, &samples)
            }
        }
    }
}

/// The `position_ids` of one file.
pub struct Positions<'a> {
    file: &'a ParquetReader,
    leaf: usize,
    /// The row after the last one read, and the column left there.
    next: Option<(u64, ListColumn)>,
}

impl Positions<'_> {
    /// Checks that the stored positions of `row` are those of `pack`.
    pub fn check(&mut self, source: &Source, row: u64, pack: &Pack) -> Result<()> {
        let (group, first_row) = self.file.group_of(row);
        let stored = guarded(|| {
            let usable = self.next.take().filter(|&(next, _)| next > first_row && next <= row);
            let (next, mut column) = match usable {
                Some(usable) => usable,
                None => {
                    let group = self.file.metadata.row_group(group);
                    (first_row, ListColumn::open(source, group, self.leaf)?)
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

fn choose_columns(metadata: &ParquetMetaData) -> Result<(Format, Vec<(&'static str, usize)>)> {
    let schema = metadata.file_metadata().schema_descr();
    let found: Vec<&str> =
        schema.root_schema().get_fields().iter().map(|field| field.name()).collect();
    let has = |name: &&str| found.contains(name);
    let (layout, wanted) = if BRIDGE_COLUMNS.iter().all(has) {
        (Format::Bridge, BRIDGE_COLUMNS.to_vec())
    } else if HF_COLUMNS.iter().all(has) {
        let marks: &[&str] = if has(&"labels") { &["labels"] } else { &TRL_MASKS };
        (Format::Hf, HF_COLUMNS.into_iter().chain(marks.iter().copied().filter(has)).collect())
    } else {
        let (bridge, hf) = (names(BRIDGE_COLUMNS), names(HF_COLUMNS));
        return Err(Error::bad_input(format!(
            "not a packed file: its columns are {}",
            names(&found)
        ))
        .with_hint(format!("packs have {bridge}, or {hf}; `trainio pack` makes them")));
    };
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
    Ok((layout, wanted.into_iter().map(locate).collect::<Result<_>>()?))
}
