//! Encoding one shard, or the whole input, straight into its output files.

use std::ops::Range;

use trainio_core::{Error, ErrorKind, Progress, Result, Unit, parallel};
use trainio_corpus::indexed::{StagedTokenFile, TokenRecord, TokenWriter, WriterClaim};
use trainio_rows::Batch;
use trainio_store::Location;

use super::encode::{Encoded, RowEncoder};
use super::existing::finished_result;
use super::journal::{Checkpoint, Entry, Journal, OpenPart, Position};
use super::{JobRecord, Plan, RunOptions, ShardRecord, TokenizeReport};
use crate::parts::InputHash;

/// Encodes the shard that `options` names, or else all of the input, into the files under
/// [`Plan::prefixes`]. It goes on from where an interrupted run of the same job stopped.
pub fn run_shard(
    plan: &Plan,
    output: &Location,
    options: &RunOptions,
    progress: &dyn Progress,
) -> Result<TokenizeReport> {
    options.check()?;
    let run = Run::new(plan, output, options, progress)?;
    let Written { records, cached, num_resumed_rows, has_stale_journal } =
        run.execute(options.overwrite, options.save_every)?;
    let mut report = TokenizeReport { cached, num_resumed_rows, ..run.report(&records)? };
    if has_stale_journal && !cached {
        report.notes.push("started over: the saved progress did not match this job".into());
    }
    Ok(report)
}

/// The sidecars of a run's outputs, and how it came to them.
pub(super) struct Written {
    pub records: Vec<TokenRecord>,
    pub num_resumed_rows: u64,
    cached: bool,
    has_stale_journal: bool,
}

fn discard(writers: Vec<TokenWriter>, journal: &Journal) -> Result<()> {
    // The writers are the lock, so they go last.
    let removed = journal.remove();
    writers.into_iter().for_each(TokenWriter::discard);
    removed
}

fn mention_progress(error: Error, journal: &Journal) -> Error {
    if journal.exists() != Ok(true) {
        return error;
    }
    let folder = journal.folder();
    let kept = format!("a rerun goes on from the progress kept in hidden files in `{folder}`");
    let hint = error.hint().map_or_else(|| kept.clone(), |hint| format!("{hint}; {kept}"));
    error.with_hint(hint)
}

pub(super) struct Run<'a> {
    pub plan: &'a Plan,
    pub prefixes: Vec<Location>,
    pub shard: Option<ShardRecord>,
    pub parts: Range<usize>,
    pub num_workers: usize,
    pub progress: &'a dyn Progress,
}

enum Task {
    /// A part begins. Hashing it first means that a file changed under us is never taken for done.
    Hash(usize),
    /// A batch, and the first of its rows that is not finished yet.
    Encode(Batch, usize),
}

enum Done {
    Hash(InputHash),
    Encode(Encoded),
}

impl<'a> Run<'a> {
    pub fn new(
        plan: &'a Plan,
        output: &Location,
        options: &RunOptions,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        if output.to_string().ends_with('/') {
            let message = format!("`{output}` names a folder, and the output is a prefix");
            return Err(
                Error::usage(message).with_hint(format!("add a name, as in `{output}corpus`"))
            );
        }
        let shard_record = |place| Ok(ShardRecord { place, whole_input: plan.parts.outline()? });
        Ok(Self {
            plan,
            prefixes: plan.prefixes(output),
            shard: options.shard.map(shard_record).transpose()?,
            parts: plan.parts.of_shard(options.shard),
            num_workers: parallel::num_workers(options.workers)?,
            progress,
        })
    }
}

impl Run<'_> {
    /// Writes the outputs, unless they are there.
    pub fn execute(&self, overwrite: bool, save_every: Option<f64>) -> Result<Written> {
        let mut claims = self.claim()?;
        let mut journal = Journal::new(&self.prefixes[0], save_every);
        let finished = if overwrite { None } else { self.finished_results(&claims)? };
        let saved =
            if finished.is_some() { None } else { self.saved_progress(&journal, &mut claims)? };
        let has_stale_journal = saved.is_none() && journal.exists()?;
        // A job that was killed while it removed its journal has left the lock on it.
        if has_stale_journal || saved.is_none() && self.prefixes[0].is_local() {
            journal.remove()?;
        }
        let start = if saved.is_some() { WriterClaim::resume } else { WriterClaim::restart };
        let writers = claims.into_iter().map(|claim| start(claim, self.plan.recipe.dtype));
        let mut writers = writers.collect::<Result<Vec<_>>>()?;
        if overwrite {
            writers.iter_mut().for_each(TokenWriter::overwrite);
        }
        if let Some(records) = finished {
            return Ok(Written { records, num_resumed_rows: 0, cached: true, has_stale_journal });
        }

        let (mut position, before_open_part) = saved.unwrap_or_else(|| {
            let position = Position::start(writers.len());
            let checkpoint = Checkpoint::new(&position, &writers);
            (position, checkpoint)
        });
        let num_resumed_rows = position.num_rows;
        let jobs = match self.encode(&mut position, before_open_part, &mut writers, &mut journal) {
            Ok(()) => self.job_records(&position),
            // Mending the input will change the only part that was read, so nothing is worth keeping.
            Err(error) if error.kind() == ErrorKind::BadInput && position.num_parts == 0 => {
                return discard(writers, &journal).and(Err(error));
            }
            Err(error) => return Err(mention_progress(error, &journal)),
        };
        if let Err(error) = jobs[0].check_not_empty(writers[0].counts()) {
            return discard(writers, &journal).and(Err(error));
        }
        let records = self.publish(writers, jobs)?;
        journal.remove()?;
        Ok(Written { records, num_resumed_rows, cached: false, has_stale_journal })
    }

    pub fn publish(
        &self,
        writers: Vec<TokenWriter>,
        jobs: Vec<JobRecord>,
    ) -> Result<Vec<TokenRecord>> {
        let finish = |(writer, job): (TokenWriter, JobRecord)| {
            writer.finish(Some(self.plan.tokenizer.clone()), serde_json::json!(job), self.progress)
        };
        let staged = writers.into_iter().zip(jobs).map(finish).collect::<Result<Vec<_>>>()?;
        StagedTokenFile::publish_together(staged)
    }

    /// Claims every output in the order of their names, so that no two jobs wait for each other.
    pub fn claim(&self) -> Result<Vec<WriterClaim>> {
        let mut sorted: Vec<_> = self.prefixes.iter().zip(0..).collect();
        sorted.sort();
        let claim = |(prefix, key)| Ok((key, WriterClaim::new(prefix, self.progress)?));
        let mut claims = sorted.into_iter().map(claim).collect::<Result<Vec<(usize, _)>>>()?;
        claims.sort_by_key(|(key, _)| *key);
        Ok(claims.into_iter().map(|(_, claim)| claim).collect())
    }

    /// The sidecars of all outputs, if this very job has written them all.
    pub fn finished_results(&self, claims: &[WriterClaim]) -> Result<Option<Vec<TokenRecord>>> {
        let mut input = None;
        let mut difference = |record: &TokenRecord| {
            let Some(job) = JobRecord::of(record) else {
                return Ok(Some("is from another kind of job".to_owned()));
            };
            let place = |shard: Option<ShardRecord>| shard.map(|shard| shard.place);
            if let Some(changed) = job.options.difference(&self.plan.recipe) {
                return Ok(Some(format!("was made with other settings: {changed}")));
            } else if place(job.shard) != place(self.shard) {
                let what =
                    place(job.shard).map_or("a whole corpus".into(), |s| format!("shard {s}"));
                return Ok(Some(format!("is {what}; each shard needs an output of its own")));
            } else if !self.plan.parts.input.is_repeatable() {
                return Ok(Some("cannot be compared with the content of a pipe".to_owned()));
            } else if input.is_none() {
                input = Some(self.hash_first(self.parts.len())?);
            }
            let is_same = job.input == input && job.shard == self.shard;
            Ok((!is_same).then(|| "was made from other input".to_owned()))
        };
        let outputs = self.prefixes.iter().zip(claims);
        let records = outputs
            .map(|(prefix, claim)| finished_result(prefix, claim, self.progress, &mut difference));
        Ok(records.collect::<Result<Vec<_>>>()?.into_iter().collect())
    }

    pub fn hash_first(&self, num_parts: usize) -> Result<InputHash> {
        let numbers = self.parts.start..self.parts.start + num_parts;
        self.plan.parts.hash_all(numbers, self.num_workers, self.progress)
    }

    /// How far an interrupted run had come through input that is still the same, and where the
    /// part that it was in began.
    fn saved_progress(
        &self,
        journal: &Journal,
        claims: &mut [WriterClaim],
    ) -> Result<Option<(Position, Checkpoint)>> {
        let Plan { parts, recipe, .. } = self.plan;
        let entry = journal.read()?.filter(|entry| entry.suits(recipe, self.shard));
        let Some(Entry { latest, before_open_part, .. }) = entry else { return Ok(None) };
        let Position { num_parts, input, open_part, .. } = latest.position;
        let has_same_start = parts.input.is_repeatable()
            && num_parts < self.parts.len()
            && self.hash_first(num_parts)? == input;
        if !has_same_start {
            return Ok(None);
        }
        let hash = parts.hash(self.parts.start + num_parts, self.progress)?;
        let checkpoint = match open_part {
            Some(part) if part.hash == hash => latest,
            _ if num_parts == 0 => return Ok(None),
            _ => before_open_part.clone(),
        };
        for (claim, saved) in claims.iter_mut().zip(&checkpoint.writers) {
            self.progress.begin("checking the saved tokens", Some(saved.num_bytes()), Unit::Bytes);
            if !claim.check(saved, self.progress)? {
                return Ok(None);
            }
        }
        Ok(Some((checkpoint.position, before_open_part)))
    }

    /// All that is left to do after `position`, in order.
    fn tasks(&self, position: &Position) -> impl Iterator<Item = Result<Task>> + Send + use<'_> {
        let parts = &self.plan.parts;
        let first = self.parts.start + position.num_parts;
        let first_new = first + usize::from(position.open_part.is_some());
        let in_open_part = |part: OpenPart| position.num_rows.saturating_sub(part.num_rows_before);
        let mut num_finished = position.open_part.map_or(0, in_open_part) as usize;
        let steps = (first..self.parts.end).flat_map(move |number| {
            let hash = (number >= first_new).then_some(Ok(Task::Hash(number)));
            hash.into_iter().chain(parts.batches(number).map(|batch| Ok(Task::Encode(batch?, 0))))
        });
        steps.map(move |task| match task {
            Ok(Task::Encode(batch, _)) if num_finished > 0 => {
                let first_row = num_finished.min(batch.rows().count());
                num_finished -= first_row;
                Ok(Task::Encode(batch, first_row))
            }
            other => other,
        })
    }

    fn encode(
        &self,
        position: &mut Position,
        mut before_open_part: Checkpoint,
        writers: &mut [TokenWriter],
        journal: &mut Journal,
    ) -> Result<()> {
        let Self { plan, progress, .. } = *self;
        let vocabulary = plan.vocabulary()?;
        let is_repeatable = plan.parts.input.is_repeatable();
        let total_bytes = is_repeatable.then(|| plan.parts.num_bytes(self.parts.clone()));
        progress.begin("tokenizing", total_bytes, Unit::Bytes);
        let finished = self.parts.start..self.parts.start + position.num_parts;
        progress.advance(plan.parts.num_bytes(finished))?;

        let tasks = self.tasks(position);
        let init = || RowEncoder::new(plan, vocabulary);
        let work = |encoder: &mut RowEncoder<'_>, task| match task {
            Task::Hash(number) => plan.parts.hash(number, progress).map(Done::Hash),
            Task::Encode(batch, first_row) => {
                progress.advance(batch.num_input_bytes())?;
                encoder.encode_batch(&batch, first_row).map(Done::Encode)
            }
        };
        parallel::for_each_ordered(self.num_workers, tasks, init, work, |done| {
            let encoded = match done {
                Done::Encode(encoded) => encoded,
                Done::Hash(hash) => {
                    position.finish_part();
                    before_open_part = Checkpoint::new(position, writers);
                    let num_rows_before = position.num_rows;
                    position.open_part = Some(OpenPart { hash, num_rows_before });
                    return Ok(());
                }
            };
            for (key, (documents, tally)) in encoded.outputs.iter().enumerate() {
                writers[key].append(documents)?;
                position.tallies[key].add(*tally);
            }
            position.num_rows += encoded.num_rows;
            position.skipped.merge(encoded.skipped);
            if is_repeatable && journal.is_due() {
                writers.iter_mut().try_for_each(TokenWriter::save)?;
                journal.write(&Entry {
                    options: plan.recipe.clone(),
                    shard: self.shard,
                    latest: Checkpoint::new(position, writers),
                    before_open_part: before_open_part.clone(),
                })?;
            }
            Ok(())
        })?;
        position.finish_part();
        Ok(())
    }

    fn job_records(&self, position: &Position) -> Vec<JobRecord> {
        let Plan { recipe, parts, .. } = self.plan;
        let record = |(key, &tally): (&String, _)| JobRecord {
            key: key.clone(),
            options: recipe.clone(),
            input: parts.input.is_repeatable().then_some(position.input),
            shard: self.shard,
            tally,
            skipped: position.skipped.clone(),
        };
        recipe.json_keys.iter().zip(&position.tallies).map(record).collect()
    }
}
