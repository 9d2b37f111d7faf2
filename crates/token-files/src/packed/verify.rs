//! Reading every pack, to count them or to find faults.

use std::ops::Range;

use serde::Serialize;
use trainio_core::{Error, ErrorKind, Progress, Result, Task, Unit};

use super::file::Part;
use super::{Pack, PackCounts, PackedFile};

const MAX_LISTED_FAULTS: usize = 20;
/// Reading stops after this many bad packs, since a corrupt row count could be huge.
const MAX_FAULTS: u64 = 1000;

/// The result of checking every pack of a file.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Verification {
    /// The packs that could be read.
    #[serde(flatten)]
    pub counts: PackCounts,
    /// The number of faults. Reading stops at a thousand.
    pub num_faults: u64,
    /// The first few faults.
    pub faults: Vec<Error>,
    /// Whether every file had a checksum to compare.
    pub has_checksums: bool,
    /// The size of the vocabulary against which ids were checked, if one was known.
    pub vocab_size: Option<u32>,
    /// Packs without a target, on which a loss is 0 or not a number. They are not faults.
    pub num_untrained_packs: u64,
    /// Whether every file has the `position_ids` column that transformers' `Trainer` needs.
    pub has_position_ids: bool,
}

impl Verification {
    /// Counts a fault in the data.
    pub fn add_fault(&mut self, message: String) {
        self.add(Error::bad_input(message));
    }

    /// Counts `error` as a fault if the data caused it, and otherwise returns it.
    pub fn add_error(&mut self, error: Error) -> Result<()> {
        if !matches!(error.kind(), ErrorKind::BadInput | ErrorKind::Unsupported) {
            return Err(error);
        }
        self.add(error);
        Ok(())
    }

    fn add(&mut self, fault: Error) {
        self.num_faults += 1;
        if self.faults.len() < MAX_LISTED_FAULTS {
            self.faults.push(fault);
        }
    }

    fn check_pack(&mut self, part: &Part, row: u64, pack: &Pack) {
        let place = || format!("`{}`, pack {row}", part.location);
        let largest = pack.ids().iter().copied().max().unwrap_or(0);
        if let Some(size) = self.vocab_size.filter(|&size| largest >= size) {
            self.add_fault(format!(
                "{}: id {largest} is outside the vocabulary of {size}",
                place()
            ));
        }
        let is_trained = |tokens: Range<usize>| pack.trained()[tokens].contains(&true);
        match part.layout().task() {
            Task::Sft => self.num_untrained_packs += u64::from(!is_trained(0..pack.ids().len())),
            Task::Preference | Task::Feedback => {
                if let Some(number) = pack.sequences().position(|tokens| !is_trained(tokens)) {
                    self.add_fault(format!("{}: sequence {number} has no scored token", place()));
                }
            }
            Task::Prompts => {}
        }
    }

    fn check_record(&mut self, part: &Part, counts: &PackCounts) {
        let Some(record) = &part.record else { return };
        let [_, largest] = counts.pack_costs(part.layout().style());
        if record.counts != *counts || record.layout != part.layout() || largest > record.pack_size
        {
            self.add_fault(format!(
                "`{}` does not hold the packs that its record describes",
                part.location
            ));
        }
    }
}

impl PackedFile {
    /// Totals and extremes, from the metadata if there is any, or else by reading every pack.
    pub fn counts(&self, progress: &dyn Progress) -> Result<PackCounts> {
        if let Some(record) = self.record() {
            return Ok(record.counts);
        }
        progress.begin("counting packs", Some(self.num_packs()), Unit::Items);
        let mut counts = PackCounts::default();
        for number in 0..self.num_packs() {
            counts.add(&self.pack(number)?);
            progress.advance(1)?;
        }
        Ok(counts)
    }

    /// Checks the checksums, the structure and positions of every pack, the recorded counts, and
    /// that ids are below `vocab_size`, which defaults to the recorded one.
    pub fn verify(&self, vocab_size: Option<u32>, progress: &dyn Progress) -> Result<Verification> {
        let recorded = self.record().map(|record| record.vocab_size).filter(|&size| size > 0);
        let mut found = Verification {
            has_checksums: self.parts().iter().all(|part| part.checksum.is_some()),
            has_position_ids: self.parts().iter().all(|part| part.positions().is_some()),
            vocab_size: vocab_size.or(recorded),
            ..Verification::default()
        };
        progress.begin("hashing", Some(self.num_bytes()), Unit::Bytes);
        for part in self.parts() {
            if let Some(checksum) = part.checksum
                && !checksum.matches_from(0, &*part.source()?, progress)?
            {
                found.add_fault(format!("`{}` does not match its checksum", part.location));
            }
            if let Some(origins) = part.origins()
                && !origins.is_intact(&*part.source()?, progress)?
            {
                found.add_fault(format!(
                    "the origins in `{}` do not match their checksum",
                    part.location
                ));
            }
        }
        progress.begin("reading packs", Some(self.num_packs()), Unit::Items);
        let mut numbers = 0..;
        for part in self.parts() {
            let (mut counts, mut positions) = (PackCounts::default(), part.positions());
            for (row, number) in (0..part.num_packs).zip(&mut numbers) {
                if found.num_faults >= MAX_FAULTS {
                    break;
                }
                match self.pack(number) {
                    Ok(pack) => {
                        counts.add(&pack);
                        found.check_pack(part, row, &pack);
                        if let Some(positions) = &mut positions
                            && let Err(error) = positions.check(&*part.source()?, row, &pack)
                        {
                            found.add_error(part.at_pack(error, row))?;
                        }
                    }
                    Err(error) => found.add_error(error)?,
                }
                progress.advance(1)?;
            }
            if counts.num_packs == part.num_packs {
                found.check_record(part, &counts);
            }
            found.counts.merge(&counts);
        }
        Ok(found)
    }
}
