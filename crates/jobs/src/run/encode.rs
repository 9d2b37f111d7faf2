//! The loop of every job: threads encode batches of rows, and the results are written in order.

use std::thread;

use trainio_core::{Error, Result, Unit, parallel};
use trainio_rows::RowBatch;

use super::job::{Job, Run};
use super::journal::{Checkpoint, Entry, Journal, OpenPart, Position};
use super::part_hash::{Hashing, PendingHash, wait_for};
use super::parts::InputHash;

enum Task<'scope> {
    /// A part begins. It is hashed first, so a file that changes meanwhile is not taken for done.
    Hash(usize),
    /// A large part begins, which a thread of its own is hashing.
    Begin(PendingHash<'scope>),
    /// A batch, and the first of its rows that is not finished yet.
    Encode(RowBatch, usize),
    /// So many bytes of input, whose rows an interrupted run has finished.
    Pass(u64),
}

enum Done<'scope, Encoded> {
    /// A part begins. Its hash is the first value, unless the second is still working it out.
    Begin(InputHash, Option<PendingHash<'scope>>),
    /// So many rows are encoded.
    Encode(Encoded, u64),
    Pass,
}

/// Encodes all that is left of `run` after `position`, and saves the progress now and then.
pub(super) fn encode<J: Job>(
    job: &J,
    run: &Run,
    position: &mut Position<J::Counts>,
    mut before_open_part: Checkpoint<J>,
    writer: &mut J::Writer,
    journal: &mut Journal,
) -> Result<()> {
    let Run { parts, progress, num_workers, .. } = *run;
    let is_repeatable = parts.input.is_repeatable();
    let total_bytes = is_repeatable.then(|| parts.num_bytes(run.numbers.clone()));
    progress.begin("tokenizing", total_bytes, Unit::Bytes);
    progress.advance(parts.num_bytes(run.numbers.start..run.numbers.start + position.num_parts))?;

    let hashing = Hashing::new(parts, progress);
    thread::scope(|scope| {
        let tasks =
            tasks(run, position, |it| (num_workers > 1).then(|| hashing.start(scope, it))?);
        let work = |encoder: &mut Result<J::Encoder<'_>>, task| match task {
            Task::Hash(number) => Ok(Done::Begin(parts.hash(number, progress)?, None)),
            Task::Begin(hash) => Ok(Done::Begin(InputHash::EMPTY, Some(hash))),
            Task::Pass(num_bytes) => progress.advance(num_bytes).map(|()| Done::Pass),
            Task::Encode(batch, first_row) => {
                progress.advance(batch.num_input_bytes())?;
                let (encoder, rows) = (encoder.as_mut(), batch.rows().skip(first_row));
                let num_rows = rows.len() as u64;
                let encoded = job.encode(encoder.map_err(|it| Error::clone(it))?, &batch, rows)?;
                Ok(Done::Encode(encoded, num_rows))
            }
        };
        let mut pending = None;
        let write = |done| {
            match done {
                Done::Pass => {}
                Done::Begin(hash, later) => {
                    settle(position, std::mem::replace(&mut pending, later))?;
                    position.finish_part();
                    before_open_part = Checkpoint::new(position, writer);
                    position.open_part =
                        Some(OpenPart { hash, num_rows_before: position.num_rows });
                }
                Done::Encode(encoded, num_rows) => {
                    J::append(writer, &mut position.counts, encoded)?;
                    position.num_rows += num_rows;
                    let has_hash = pending.as_ref().is_none_or(PendingHash::is_finished);
                    if is_repeatable && journal.is_due() && has_hash {
                        settle(position, pending.take())?;
                        J::save(writer)?;
                        journal.write(&Entry {
                            options: job.recipe(),
                            shard: run.shard,
                            latest: Checkpoint::new(position, writer),
                            before_open_part: before_open_part.clone(),
                        })?;
                    }
                }
            }
            Ok(())
        };
        let outcome = parallel::for_each_ordered(num_workers, tasks, || job.encoder(), work, write);
        let outcome = outcome.and_then(|()| settle(position, pending.take()));
        hashing.end();
        outcome.map(|()| position.finish_part())
    })
}

/// Waits for the hash of the open part, if that is still pending.
fn settle<C>(position: &mut Position<C>, pending: Option<PendingHash<'_>>) -> Result<()> {
    if let Some((part, hash)) = position.open_part.as_mut().zip(pending) {
        part.hash = wait_for(hash)?;
    }
    Ok(())
}

/// All that is left to do after `position`, in order.
fn tasks<'a, 'scope, C, F: Fn(usize) -> Option<PendingHash<'scope>> + Send>(
    run: &Run<'a>,
    position: &Position<C>,
    start_hash: F,
) -> impl Iterator<Item = Result<Task<'scope>>> + Send + use<'a, 'scope, C, F> {
    let (parts, first) = (run.parts, run.numbers.start + position.num_parts);
    let first_new = first + usize::from(position.open_part.is_some());
    let in_open_part = |part: OpenPart| position.num_rows.saturating_sub(part.num_rows_before);
    let mut num_finished = position.open_part.map_or(0, in_open_part) as usize;
    let steps = (first..run.numbers.end).flat_map(move |number| {
        let begin = || Ok(start_hash(number).map_or(Task::Hash(number), Task::Begin));
        let hash = (number >= first_new).then(begin);
        hash.into_iter().chain(parts.batches(number).map(|batch| Ok(Task::Encode(batch?, 0))))
    });
    steps.map(move |task| match task {
        Ok(Task::Encode(batch, _)) if num_finished > 0 => {
            let num_rows = batch.rows().len();
            let first_row = num_finished.min(num_rows);
            num_finished -= first_row;
            Ok(match first_row == num_rows {
                true => Task::Pass(batch.num_input_bytes()),
                false => Task::Encode(batch, first_row),
            })
        }
        other => other,
    })
}
