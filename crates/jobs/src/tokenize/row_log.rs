//! The ledger of `tokenize`, which it keeps only if it drops duplicates or test questions, or lists
//! its rejects.
//!
//! A document is not written if the same run has written an equal one. A shard keeps its ledger
//! beside its first token file, so that a merge can drop the documents that earlier shards have too.

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Progress, Result};
use trainio_rows::BatchPosition;
use trainio_store::{Fingerprint, Location, Mark, Staged};
use trainio_token_files::packed::InputNames;

use crate::Findings;
use crate::account::ledger::{Rows, for_each_block};
use crate::account::{Audit, FirstRows};

pub(super) const SUFFIX: &str = ".rows";

/// What a shard's sidecar says about its ledger.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct LedgerRecord {
    #[serde(flatten)]
    pub mark: Mark,
    /// The names that its numbers stand for. A cluster's hidden shards leave them out.
    #[serde(flatten)]
    pub names: InputNames,
}

pub(super) struct RowLog {
    pub ledger: Staged,
    /// For each hash, the last shard that has written such a document.
    seen: FirstRows,
    num_shards: u64,
}

impl RowLog {
    /// Goes on from what `ledger` holds.
    pub(super) fn new(mut ledger: Staged) -> Result<Self> {
        let mut seen = FirstRows::default();
        for_each_block(&ledger.read_back()?, 0, |block| {
            block
                .rows()
                .filter_map(|(entry, ..)| entry.hash)
                .for_each(|hash| seen.replace(hash, 0));
            Ok(())
        })?;
        Ok(Self { ledger, seen, num_shards: 0 })
    }

    /// Adds a batch, and returns for each of its documents whether it is the first of its kind.
    pub(super) fn append(&mut self, rows: &Rows, position: BatchPosition) -> Result<Vec<bool>> {
        rows.write(position, &[], &mut self.ledger)?;
        let documents = rows.entries.iter().filter(|entry| entry.num_samples > 0);
        Ok(documents
            .map(|it| it.hash.and_then(|hash| self.seen.first(hash, 0)).is_none())
            .collect())
    }

    /// Adds the ledger of the shard whose first token file is `prefix`. Returns for each document in
    /// the shard whether no earlier shard has it.
    pub(super) fn append_shard(
        &mut self,
        prefix: &Location,
        recorded: Option<&LedgerRecord>,
        progress: &dyn Progress,
    ) -> Result<Vec<bool>> {
        let name = prefix.with_suffix(SUFFIX);
        let Some(recorded) = recorded else {
            return Err(Error::bad_input(format!("the shard `{prefix}` has no list of its rows"))
                .with_hint("tokenize every shard again, with `--rejects`"));
        };
        let keep = "a shard's `.rows` file must stay beside it until it is merged";
        let file = name.open().map_err(|error| error.with_hint(keep))?;
        let mut hasher = trainio_store::Hasher::new();
        for start in (0..file.num_bytes()).step_by(1 << 20) {
            let bytes = file.read_range(start..file.num_bytes().min(start + (1 << 20)))?;
            hasher.update(&bytes);
            self.ledger.append(&bytes).and(progress.advance(0))?;
        }
        if hasher.finish() != recorded.mark.checksum {
            return Err(Error::bad_input(format!("`{name}` does not belong to its shard"))
                .with_hint("write this shard again, with `--overwrite`"));
        }
        self.num_shards += 1;
        let mut is_first = Vec::new();
        for_each_block(&file, 0, |block| {
            let documents = block.rows().filter(|(entry, ..)| entry.num_samples > 0);
            is_first.extend(documents.filter_map(|(entry, ..)| self.is_first(entry.hash)));
            Ok(())
        })?;
        Ok(is_first)
    }

    /// `None` if the present shard has itself left the document out.
    fn is_first(&mut self, hash: Option<Fingerprint>) -> Option<bool> {
        let Some(hash) = hash else { return Some(true) };
        match self.seen.first(hash, self.num_shards) {
            None => Some(true),
            Some(shard) if shard == self.num_shards => None,
            Some(_) => {
                self.seen.replace(hash, self.num_shards);
                Some(false)
            }
        }
    }

    /// Counts the findings, and writes the list of `rejects`.
    pub(super) fn audit(
        &mut self,
        names: &InputNames,
        rejects: Option<&mut Staged>,
        progress: &dyn Progress,
    ) -> Result<Findings> {
        self.seen = FirstRows::default();
        // Only a job that drops duplicates has hashes.
        let mut audit = Audit::new(names, true, rejects);
        for_each_block(&self.ledger.read_back()?, 0, |block| {
            block.rows().try_for_each(|row| audit.judge(row).map(drop)).and(progress.advance(0))
        })?;
        Ok(audit.finish())
    }
}
