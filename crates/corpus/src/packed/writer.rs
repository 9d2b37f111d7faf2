//! Packs streamed to a file of any format.

use trainio_core::display::counted;
use trainio_core::{Error, Result};
use trainio_store::Staged;

use super::npy::NpyWriter;
use super::parquet::ParquetWriter;
use super::{Format, Pack, PackCounts, PackedRecord};

/// Writes packs in bounded memory. The bytes depend only on the packs and the record.
pub struct PackedWriter {
    encoder: Encoder,
    format: Format,
    num_packs: u64,
    counts: PackCounts,
}

enum Encoder {
    Npy(Box<NpyWriter>),
    Parquet(Box<ParquetWriter>),
}

impl PackedWriter {
    /// Starts a file that will hold exactly `num_packs` packs.
    pub fn create(
        staged: Staged,
        format: Format,
        num_packs: u64,
        num_workers: usize,
    ) -> Result<Self> {
        let encoder = match format {
            Format::Nemo => Encoder::Npy(Box::new(NpyWriter::create(staged, num_packs)?)),
            Format::Bridge | Format::Hf => Encoder::Parquet(Box::new(ParquetWriter::create(
                staged,
                format,
                num_packs,
                num_workers,
            )?)),
        };
        Ok(Self { encoder, format, num_packs, counts: PackCounts::default() })
    }

    /// Adds a pack. `trained[i]` says whether token `i` is a target, which the first token of a
    /// sample never is.
    pub fn push(&mut self, ids: &[u32], trained: &[bool], sample_lengths: &[u32]) -> Result<()> {
        let pack = Pack::new(ids.to_vec(), trained.to_vec(), sample_lengths);
        let number = self.counts.num_packs;
        self.push_pack(pack.map_err(|error| error.at(format!("cannot write pack {number}")))?)
    }

    /// Adds a pack that is already in one piece.
    pub fn push_pack(&mut self, pack: Pack) -> Result<()> {
        self.counts.add(&pack);
        match &mut self.encoder {
            Encoder::Npy(writer) => writer.push(&pack),
            Encoder::Parquet(writer) => writer.push(pack),
        }
    }

    /// Totals and extremes of the packs so far.
    pub fn counts(&self) -> &PackCounts {
        &self.counts
    }

    /// Ends the file and stores `record` with it. Returns the files to publish, the packs last.
    pub fn finish(self, record: PackedRecord) -> Result<Vec<Staged>> {
        let Self { encoder, format, num_packs, counts } = self;
        if counts.num_packs != num_packs {
            let given = counted(counts.num_packs, "pack");
            return Err(Error::usage(format!("a file begun for {num_packs} was given {given}")));
        }
        let [_, largest] = counts.pack_costs(format);
        if largest > record.pack_size {
            let size = record.pack_size;
            return Err(Error::usage(format!("a pack of {largest} exceeds the pack size {size}")));
        }
        let record = PackedRecord { layout: format, counts, ..record };
        match encoder {
            Encoder::Npy(writer) => writer.finish(record),
            Encoder::Parquet(writer) => Ok(vec![writer.finish(record)?]),
        }
    }
}
