//! The input as numbered parts: who encodes which, and how their content is known.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Progress, Result, Unit, parallel};
use trainio_rows::{Input, Part, RowBatch};
use trainio_store::{Fingerprint, Hasher, OpenFile};
use trainio_token_files::indexed::spaced_blocks;

use super::Shard;

/// The hash of a set of parts. It is a sum, so the hashes of shards add up to that of the whole;
/// each term covers its part's number, so order still counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct InputHash(Fingerprint);

impl InputHash {
    pub(crate) const EMPTY: Self = Self(Fingerprint(0));

    pub(crate) fn add(&mut self, other: Self) {
        self.0.0 = self.0.0.wrapping_add(other.0.0);
    }
}

/// An input, cut in a way that does not depend on the number of threads or shards.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Parts {
    pub input: Input,
    parts: Vec<Part>,
    /// The stored bytes before each part, and then all of them.
    starts: Vec<u64>,
    /// The hash of each file that the job has hashed whole, which spares reading it again.
    pub file_hashes: Vec<Option<Fingerprint>>,
}

impl Parts {
    pub(crate) fn new(input: Input) -> Result<Self> {
        // Small inputs get enough parts to share out; large ones few enough to list.
        let target_bytes = (input.num_bytes().unwrap_or(0) / 128).next_power_of_two();
        let parts = input.parts(target_bytes.clamp(4 << 10, 16 << 20))?;
        Ok(Self::of(input, parts))
    }

    /// One part for each file, for a run that is not shared out.
    pub(crate) fn whole_files(input: Input) -> Result<Self> {
        let parts = input.parts(u64::MAX)?;
        Ok(Self::of(input, parts))
    }

    fn of(input: Input, parts: Vec<Part>) -> Self {
        let mut starts = vec![0];
        starts.extend(parts.iter().scan(0, |sum, part| {
            *sum += part.num_bytes;
            Some(*sum)
        }));
        Self { input, parts, starts, file_hashes: Vec::new() }
    }

    /// The parts of a shard of the whole input, or else all parts.
    pub(crate) fn of_shard(&self, shard: Option<Shard>) -> Range<usize> {
        let all = 0..self.parts.len();
        shard.map_or(all.clone(), |shard| self.share(all, shard))
    }

    /// Those of `numbers` whose middle lies in the shard's share of their bytes.
    pub(crate) fn share(&self, numbers: Range<usize>, shard: Shard) -> Range<usize> {
        let (starts, num_parts) = (&self.starts[numbers.start..=numbers.end], numbers.len());
        let edge = |index: u32| {
            if index == shard.count() {
                return num_parts;
            }
            let share = u128::from(starts[num_parts] - starts[0]) * u128::from(index);
            let byte = starts[0] + (share / u128::from(shard.count())) as u64;
            let after = starts[..num_parts].partition_point(|&start| start < byte);
            let is_mostly_later = after > 0 && starts[after - 1].midpoint(starts[after]) > byte;
            after - usize::from(is_mostly_later)
        };
        numbers.start + edge(shard.index())..numbers.start + edge(shard.index() + 1)
    }

    /// The files whose first part is in a shard, or else all files.
    pub(crate) fn files_begun_by(&self, shard: Option<Shard>) -> Range<usize> {
        let num_begun = |end: usize| self.parts[..end].last().map_or(0, |part| part.file + 1);
        let numbers = self.of_shard(shard);
        num_begun(numbers.start)..num_begun(numbers.end)
    }

    /// The parts of some files.
    pub(crate) fn of_files(&self, files: Range<usize>) -> Range<usize> {
        let first_of = |file| self.parts.partition_point(|part| part.file < file);
        first_of(files.start)..first_of(files.end)
    }

    pub(crate) fn get(&self, numbers: Range<usize>) -> &[Part] {
        &self.parts[numbers]
    }

    pub(crate) fn num_bytes(&self, numbers: Range<usize>) -> u64 {
        self.starts[numbers.end] - self.starts[numbers.start]
    }

    pub(crate) fn batches(&self, number: usize) -> impl Iterator<Item = Result<RowBatch>> + Send {
        self.input.batches_of(&self.parts[number..=number])
    }

    /// The hash of one part. A pipe has none.
    pub(crate) fn hash(&self, number: usize, progress: &dyn Progress) -> Result<InputHash> {
        if !self.input.is_repeatable() {
            return Ok(InputHash::EMPTY);
        }
        let part = &self.parts[number];
        let format = self.input.files()[part.file].format;
        let is_whole_file = self.of_files(part.file..part.file + 1).len() == 1;
        let content = match self.file_hashes.get(part.file) {
            Some(&Some(known)) if is_whole_file => known,
            _ => self.input.part_fingerprint(part, progress)?,
        };
        Ok(InputHash(Fingerprint::of(format!("{number} {format} {content}").as_bytes())))
    }

    pub(crate) fn hash_all(
        &self,
        numbers: Range<usize>,
        num_workers: usize,
        progress: &dyn Progress,
    ) -> Result<InputHash> {
        progress.begin("checking the input", Some(self.num_bytes(numbers.clone())), Unit::Bytes);
        let mut sum = InputHash::EMPTY;
        let hash = |_: &mut (), number| {
            progress.advance(self.num_bytes(number..number + 1))?;
            self.hash(number, progress)
        };
        parallel::for_each_ordered(
            num_workers,
            numbers.map(Ok),
            || (),
            hash,
            |hash| {
                sum.add(hash);
                Ok(())
            },
        )?;
        Ok(sum)
    }

    /// What every shard of one job sees alike without reading all of the input: the size of each
    /// part, and 16 MB of content, spread evenly.
    pub(crate) fn outline(&self) -> Result<Fingerprint> {
        let unshareable = || {
            Error::usage("standard input and pipes cannot be split into shards")
                .with_hint("write the data to a file first, or run each stream as a job of its own")
        };
        let total_bytes = self.input.num_bytes().ok_or_else(unshareable)?;
        let mut hasher = Hasher::new();
        self.starts.iter().for_each(|start| hasher.update(&start.to_le_bytes()));
        let mut blocks = spaced_blocks(total_bytes, 256, 64 << 10).peekable();
        let mut file_start = 0;
        for file in self.input.files() {
            let file_end = file_start + file.num_bytes.unwrap_or(0);
            let mut ranges = Vec::new();
            while let Some(block) = blocks.peek().filter(|block| block.start < file_end) {
                let within =
                    block.start.saturating_sub(file_start)..block.end.min(file_end) - file_start;
                ranges.push(within);
                if block.end > file_end {
                    break;
                }
                blocks.next();
            }
            if !ranges.is_empty() {
                let source = self.input.open_file(file)?;
                OpenFile::prefetch(ranges.iter().map(|range| (&source, range.clone())))?;
                for range in ranges {
                    hasher.update(&source.read_range(range)?);
                }
            }
            file_start = file_end;
        }
        Ok(hasher.finish())
    }
}
