//! The pass over a whole ledger, which finds the duplicates and lists the rejects.

use trainio_core::Result;
use trainio_store::Staged;
use trainio_token_files::packed::{FileLine, InputNames};

use super::ledger::Entry;
use super::{Findings, FirstRows, Reject, RejectKind};

/// What becomes of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    Kept,
    /// It is kept, although it equals an earlier row.
    KeptDuplicate,
    LeftOut(RejectKind),
}

pub(crate) struct Audit<'a> {
    names: &'a InputNames,
    dedup: bool,
    rejects: Option<&'a mut Staged>,
    firsts: FirstRows,
    findings: Findings,
}

impl<'a> Audit<'a> {
    pub(crate) fn new(names: &'a InputNames, dedup: bool, rejects: Option<&'a mut Staged>) -> Self {
        Self { names, dedup, rejects, firsts: FirstRows::default(), findings: Findings::default() }
    }

    /// Decides on the next row of the input.
    pub(crate) fn judge(
        &mut self,
        (entry, place, reject): (&Entry, FileLine, Option<&Reject>),
    ) -> Result<Fate> {
        let first = entry.hash.and_then(|hash| self.firsts.first(hash, place.0));
        self.findings.num_duplicates += u64::from(first.is_some());
        if let Some(first) = first.filter(|_| self.dedup) {
            if self.rejects.is_some() {
                let reject = Reject::duplicate(self.names.origin(FileLine(first))?);
                self.list(place, "dropped", &reject)?;
            }
            return Ok(Fate::LeftOut(RejectKind::Duplicate));
        }
        let kept = if first.is_some() { Fate::KeptDuplicate } else { Fate::Kept };
        let Some(reject) = reject else { return Ok(kept) };
        if let Some(item) = &reject.test_item {
            self.findings.num_contaminated += 1;
            if self.findings.first_contaminated.is_none() {
                let row = self.names.origin(place)?;
                self.findings.first_contaminated = Some(format!(
                    "{}:{}, which holds that of {}:{}",
                    row.file, row.line, item.file, item.line
                ));
            }
        }
        let (action, fate) = match reject.kind {
            RejectKind::BadRow => ("skipped", Fate::LeftOut(reject.kind)),
            _ if entry.num_samples == 0 => ("dropped", Fate::LeftOut(reject.kind)),
            _ => ("cut", kept),
        };
        self.list(place, action, reject).map(|()| fate)
    }

    fn list(&mut self, place: FileLine, action: &str, reject: &Reject) -> Result<()> {
        let Some(file) = &mut self.rejects else { return Ok(()) };
        file.append(reject.to_line(&self.names.origin(place)?, action).as_bytes())
    }

    pub(crate) fn finish(self) -> Findings {
        self.findings
    }
}
