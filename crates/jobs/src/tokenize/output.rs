//! The files that a run of `tokenize` holds: a token file for each key, its ledger and its rejects.

use serde::{Deserialize, Serialize};
use trainio_core::{Progress, Result, Unit};
use trainio_store::{FileClaim, Location, Mark, Staged};
use trainio_token_files::indexed::{SavedWriter, TokenType, TokenWriter, WriterClaim};

use super::row_log::{self, RowLog};
use crate::account::stage_rejects;

/// The sole right to write those files.
pub(crate) struct OutputClaim {
    pub(super) files: Vec<WriterClaim>,
    ledger: Option<FileClaim>,
    /// Whether the ledger is published, as a shard's is.
    keeps_ledger: bool,
    prefix: Location,
    rejects: Option<Staged>,
}

/// The files while they are being written.
pub(crate) struct Output {
    pub(super) files: Vec<TokenWriter>,
    pub(super) log: Option<RowLog>,
    pub(super) rejects: Option<Staged>,
}

/// How far they have come.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct OutputMark {
    writers: Vec<SavedWriter>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    ledger: Option<Mark>,
}

/// Which files there are besides the token files.
#[derive(Clone, Copy)]
pub(super) struct Extras<'a> {
    pub has_ledger: bool,
    pub is_shard: bool,
    pub rejects: Option<&'a Location>,
}

impl OutputClaim {
    /// Claims the outputs in the order of their names, so that no two jobs wait for each other.
    pub(super) fn new(
        prefixes: Vec<Location>,
        extras: Extras,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let prefix = prefixes[0].clone();
        let mut sorted: Vec<_> = prefixes.into_iter().zip(0..).collect();
        sorted.sort();
        let claim = |(prefix, key)| Ok((key, WriterClaim::new(&prefix, progress)?));
        let mut claims = sorted.into_iter().map(claim).collect::<Result<Vec<(usize, _)>>>()?;
        claims.sort_by_key(|(key, _)| *key);
        let ledger = || Staged::claim(&prefix.with_suffix(row_log::SUFFIX), progress);
        let rejects = extras.rejects.filter(|_| !extras.is_shard);
        Ok(Self {
            files: claims.into_iter().map(|(_, claim)| claim).collect(),
            ledger: extras.has_ledger.then(ledger).transpose()?,
            keeps_ledger: extras.is_shard,
            rejects: rejects.map(|it| stage_rejects(it, progress)).transpose()?,
            prefix,
        })
    }

    /// Whether all that was written up to `mark` is still there.
    pub(super) fn has_saved(&mut self, mark: &OutputMark, progress: &dyn Progress) -> Result<bool> {
        for (claim, saved) in self.files.iter_mut().zip(&mark.writers) {
            progress.begin("checking the saved tokens", Some(saved.num_bytes()), Unit::Bytes);
            if !claim.check(saved, progress)? {
                return Ok(false);
            }
        }
        Ok(self.files.len() == mark.writers.len()
            && match (&mut self.ledger, mark.ledger) {
                (Some(claim), Some(saved)) => claim.check(saved, progress)?,
                (claim, saved) => claim.is_none() && saved.is_none(),
            })
    }

    pub(super) fn begin(self, dtype: TokenType, resumes: bool, overwrite: bool) -> Result<Output> {
        let start = if resumes { WriterClaim::resume } else { WriterClaim::restart };
        let files = self.files.into_iter().map(|claim| start(claim, dtype));
        let (mut files, mut rejects) = (files.collect::<Result<Vec<_>>>()?, self.rejects);
        let mut ledger = self
            .ledger
            .map(if resumes { FileClaim::resume } else { FileClaim::restart })
            .transpose()?;
        let tokens = self.prefix.with_suffix(".bin");
        for file in ledger.iter_mut().chain(&mut rejects) {
            file.take_mode_of(&tokens)?;
            overwrite.then(|| file.overwrite());
        }
        files.iter_mut().filter(|_| overwrite).for_each(TokenWriter::overwrite);
        ledger.iter_mut().filter(|_| !self.keeps_ledger).for_each(|it| it.make_temporary(&tokens));
        Ok(Output { files, log: ledger.map(RowLog::new).transpose()?, rejects })
    }
}

impl Output {
    pub(super) fn mark(&self) -> OutputMark {
        let ledger = self.log.as_ref().map(|log| log.ledger.mark());
        OutputMark { writers: self.files.iter().map(TokenWriter::mark).collect(), ledger }
    }

    pub(super) fn save(&mut self) -> Result<()> {
        self.log.iter_mut().try_for_each(|log| log.ledger.save().map(drop))?;
        self.files.iter_mut().try_for_each(TokenWriter::save)
    }

    pub(super) fn discard(self) {
        self.log.into_iter().for_each(|log| log.ledger.discard());
        self.files.into_iter().for_each(TokenWriter::discard);
    }
}
