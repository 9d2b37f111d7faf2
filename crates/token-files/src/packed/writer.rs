//! Writes packs to a file of any layout.
//!
//! Workers fetch and encode runs of packs, and the runs are appended in order. Which packs form a
//! run follows from the [`FileShape`] alone, so the bytes never depend on the number of workers.

use std::ops::Range;

use trainio_core::parallel::for_each_ordered;
use trainio_core::{Error, Progress, Result};
use trainio_store::Staged;

use super::npy::NpyWriter;
use super::parquet::{ParquetWriter, PromptWriter};
use super::runs::RunWriter;
use super::{FileShape, Layout, OriginTable, Pack, PackCounts, PackedRecord};

/// A file whose packs are all written, but whose metadata is not.
pub struct PackedWriter {
    file: File,
    shape: FileShape,
    counts: PackCounts,
    json_columns: Vec<String>,
}

enum File {
    Npy(Box<NpyWriter>),
    Parquet(Box<ParquetWriter>),
}

impl PackedWriter {
    /// Writes `pack(0)`, `pack(1)` and so on, in bounded memory. Any thread may call `pack`.
    pub fn write(
        staged: Staged,
        shape: FileShape,
        num_workers: usize,
        progress: &dyn Progress,
        pack: impl Fn(usize) -> Result<Pack> + Sync,
    ) -> Result<Self> {
        let job = Job { shape, num_workers, progress, pack: &pack };
        if shape.layout == Layout::Prompts {
            let packs = (0..shape.num_packs).map(&pack);
            let mut writer = PromptWriter::create(staged, packs, progress)?;
            let (counts, json_columns) = (job.run(&mut writer)?, writer.json_columns());
            return Ok(Self {
                file: File::Parquet(writer.into_written()?.into()),
                shape,
                counts,
                json_columns,
            });
        }
        let mut file = File::create(staged, &shape)?;
        let counts = match &mut file {
            File::Npy(writer) => job.run(&mut **writer),
            File::Parquet(writer) => job.run(&mut **writer),
        }?;
        Ok(Self { file, shape, counts, json_columns: Vec::new() })
    }

    /// Totals and extremes of the packs.
    pub fn counts(&self) -> &PackCounts {
        &self.counts
    }

    /// The columns of a file of prompts that hold values as JSON, for lack of a common type.
    pub fn json_columns(&self) -> &[String] {
        &self.json_columns
    }

    /// Ends the file and stores `record` and `origins` with it. Returns the files to publish, the
    /// packs last.
    pub fn finish(self, record: PackedRecord, origins: Option<OriginTable>) -> Result<Vec<Staged>> {
        let FileShape { layout, pack_size, .. } = self.shape;
        let record = PackedRecord { layout, pack_size, counts: self.counts, ..record };
        match self.file {
            File::Npy(writer) => writer.finish(record, origins),
            File::Parquet(writer) => Ok(vec![writer.finish(record, origins)?]),
        }
    }
}

impl File {
    fn create(staged: Staged, shape: &FileShape) -> Result<Self> {
        Ok(match &shape.layout.definition().columns {
            None => Self::Npy(Box::new(NpyWriter::create(staged, shape.num_packs)?)),
            Some(columns) => Self::Parquet(Box::new(ParquetWriter::create(staged, columns)?)),
        })
    }
}

struct Job<'a> {
    shape: FileShape,
    num_workers: usize,
    progress: &'a dyn Progress,
    pack: &'a (dyn Fn(usize) -> Result<Pack> + Sync),
}

impl Job<'_> {
    fn run<W: RunWriter>(&self, writer: &mut W) -> Result<PackCounts> {
        let (num_packs, length) = (self.shape.num_packs, W::packs_per_run(&self.shape));
        let runs = (0..num_packs).step_by(length).map(|at| Ok(at..num_packs.min(at + length)));
        let encode = |(): &mut (), numbers: Range<usize>| {
            let mut counts = PackCounts::default();
            let packs = numbers.map(|number| self.fetch(number).inspect(|pack| counts.add(pack)));
            Ok((W::encode(&self.shape, packs)?, counts))
        };
        let mut total = PackCounts::default();
        for_each_ordered(
            self.num_workers.min(runs.len()),
            runs,
            || (),
            encode,
            |(run, counts)| {
                writer.append(run)?;
                total.merge(&counts);
                self.progress.advance(counts.num_packs)
            },
        )?;
        Ok(total)
    }

    fn fetch(&self, number: usize) -> Result<Pack> {
        let pack = (self.pack)(number)?;
        let (cost, size) = (pack.cost(self.shape.layout.style()), self.shape.pack_size);
        if cost > size {
            let message =
                format!("pack {number} takes {cost} positions, but the pack size is {size}");
            return Err(Error::usage(message));
        }
        Ok(pack)
    }
}
