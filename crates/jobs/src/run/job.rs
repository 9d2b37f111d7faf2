//! What a kind of job supplies to the loop that runs it.

use std::ops::Range;

use serde::Serialize;
use serde::de::DeserializeOwned;
use trainio_core::display::counted;
use trainio_core::{Progress, Result, parallel};
use trainio_rows::{RawRow, RowBatch};
use trainio_store::Location;
use trainio_tokenizer::Tokenizer;

use super::parts::{InputHash, Parts};
use super::{RunOptions, ShardRecord};

/// A value that can be stored, or sent to another process.
pub(crate) trait Stored: Clone + Send + Sync + Serialize + DeserializeOwned {}

impl<T: Clone + Send + Sync + Serialize + DeserializeOwned> Stored for T {}

/// A job whose options are checked and whose input is found. It can travel to another process.
pub(crate) trait Job: Stored {
    /// The format name and version of its saved progress.
    const PROGRESS_FORMAT: &'static str;
    const PROGRESS_VERSION: u32;

    /// Everything that decides the output, apart from the input.
    type Recipe: Stored;
    /// What has become of the rows so far.
    type Counts: Stored;
    /// One thread's state.
    type Encoder<'a>;
    /// The result of one batch of rows.
    type Encoded: Send;
    /// The sole right to write the output.
    type Claim;
    /// The output while it is being written.
    type Writer: Send;
    /// How far a writer has come.
    type Mark: Stored;
    /// What a finished output says about itself.
    type Outcome: Stored;

    fn parts(&self) -> &Parts;
    fn recipe(&self) -> Self::Recipe;
    fn no_counts(&self) -> Self::Counts;

    /// Whether a run of `recipe` that counted `counts` did what this job would have done.
    fn can_continue(&self, recipe: &Self::Recipe, counts: &Self::Counts) -> bool;

    /// The files with tokens that a run writes for `output`. Its hidden files are as private.
    fn token_files(&self, output: &Location) -> Vec<Location>;

    /// The name after which the saved progress for `output` is called.
    fn progress_name(&self, output: &Location) -> Location;

    /// Any files that the job writes and that are not named after its output.
    fn other_outputs(&self) -> Vec<&Location>;

    /// Makes the job ready to encode in another process, with any tokenizer that came with it.
    fn load(&self, sent: Option<&Tokenizer>) -> Result<()>;

    fn encoder(&self) -> Result<Self::Encoder<'_>>;

    /// Encodes and filters `rows`, which are the last ones of `batch` or all of them.
    fn encode<'a>(
        &self,
        encoder: &mut Self::Encoder<'_>,
        batch: &'a RowBatch,
        rows: impl Iterator<Item = RawRow<'a>>,
    ) -> Result<Self::Encoded>;

    /// Waits until no other job writes the output.
    fn claim(&self, run: &Run) -> Result<Self::Claim>;

    /// The output's outcome, if this very job has written it. Any other file is an `Exists` error.
    fn finished(&self, run: &Run, claim: &Self::Claim) -> Result<Option<Self::Outcome>>;

    /// Whether all that was written up to `mark` is still there.
    fn has_saved(
        claim: &mut Self::Claim,
        mark: &Self::Mark,
        progress: &dyn Progress,
    ) -> Result<bool>;

    /// Starts to write, either from the mark that [`Job::has_saved`] accepted or from nothing.
    fn begin(&self, claim: Self::Claim, resumes: bool, overwrite: bool) -> Result<Self::Writer>;

    fn append(
        writer: &mut Self::Writer,
        counts: &mut Self::Counts,
        encoded: Self::Encoded,
    ) -> Result<()>;

    /// Appends the finished shard `name`, and returns its outcome and the hash of its input.
    fn append_shard(
        &self,
        writer: &mut Self::Writer,
        counts: &mut Self::Counts,
        name: &Location,
        progress: &dyn Progress,
    ) -> Result<(Self::Outcome, InputHash)>;

    fn mark(writer: &Self::Writer) -> Self::Mark;

    /// Makes what is written outlive this process.
    fn save(writer: &mut Self::Writer) -> Result<()>;

    /// Deletes what is written, even if it was saved.
    fn discard(writer: Self::Writer);

    /// Refuses a result that can never be what the user meant, such as an empty one.
    fn check(&self, run: &Run, writer: &Self::Writer, counts: &Self::Counts) -> Result<()>;

    /// Completes the output and publishes it.
    fn finish(
        &self,
        run: &Run,
        writer: Self::Writer,
        counts: Self::Counts,
        input: InputHash,
    ) -> Result<Self::Outcome>;

    /// The rows that went into an output, skipped ones included.
    fn num_rows(outcome: &Self::Outcome) -> u64;
}

/// One run of a job: which parts of the input it encodes, and where to.
pub(crate) struct Run<'a> {
    pub parts: &'a Parts,
    pub numbers: Range<usize>,
    pub output: Location,
    pub shard: Option<ShardRecord>,
    /// Whether the output is a cluster's hidden shard. It then replaces whatever it cannot reuse.
    pub is_hidden: bool,
    pub num_workers: usize,
    pub progress: &'a dyn Progress,
}

impl<'a> Run<'a> {
    /// The run that a user asked for.
    pub(crate) fn new(
        parts: &'a Parts,
        output: &Location,
        options: &RunOptions,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        let shard = |place| Ok(ShardRecord { place, whole_input: parts.outline()? });
        Ok(Self {
            parts,
            numbers: parts.of_shard(options.shard),
            output: output.clone(),
            shard: options.shard.map(shard).transpose()?,
            is_hidden: false,
            num_workers: parallel::num_workers(options.workers)?,
            progress,
        })
    }

    /// The hash of the run's first `num_parts` parts.
    pub(crate) fn hash_first(&self, num_parts: usize) -> Result<InputHash> {
        let numbers = self.numbers.start..self.numbers.start + num_parts;
        self.parts.hash_all(numbers, self.num_workers, self.progress)
    }

    /// Why an output that is `shard` of its job is not this run's, if that is the reason.
    pub(crate) fn other_shard(&self, shard: Option<ShardRecord>) -> Option<String> {
        let [theirs, ours] = [shard, self.shard].map(|shard| shard.map(|shard| shard.place));
        let what = theirs.map_or("a whole corpus".into(), |shard| format!("shard {shard}"));
        (theirs != ours).then(|| format!("is {what}; each shard needs an output of its own"))
    }

    /// A note for the user if the run's share of the input is empty.
    pub(crate) fn note(&self) -> Option<String> {
        let place = self.shard.filter(|_| self.numbers.is_empty())?.place;
        let parts = counted(self.parts.of_shard(None).len() as u64, "part");
        Some(format!("shard {place} is empty: the input can be cut into only {parts}"))
    }
}

/// A job's outcome, and how much of it an earlier run had done.
pub(crate) struct Finished<Outcome> {
    pub outcome: Outcome,
    /// Whether the finished result was there already.
    pub cached: bool,
    pub num_resumed_rows: u64,
    pub num_reused_shards: u64,
    /// Says so if saved progress could not be used.
    pub note: Option<String>,
}
