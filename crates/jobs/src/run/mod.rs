//! Runs any job: claim the output, look for a finished result or saved progress, encode, publish.

mod encode;
mod job;
mod journal;
mod opening;
mod options;
mod part_hash;
mod parts;
mod shard;

use trainio_core::{ErrorKind, Result};
use trainio_store::{Once, find_or_claim};

pub(crate) use self::job::{Finished, Job, Run};
use self::journal::{Checkpoint, Entry, Position};
pub(crate) use self::journal::{Journal, most_private};
pub(crate) use self::opening::open_and_load;
pub use self::options::RunOptions;
pub(crate) use self::options::check_output;
pub use self::parts::InputHash;
pub(crate) use self::parts::Parts;
pub use self::shard::{Shard, ShardRecord};
pub(crate) use self::shard::{cannot_merge, check_whole_set};

/// Writes the output of `run` unless it is there, going on from where an interrupted run stopped.
pub(crate) fn execute<J: Job>(
    job: &J,
    run: &Run,
    options: &RunOptions,
) -> Result<Finished<J::Outcome>> {
    let mut journal = Journal::of(job, &run.output, options.save_every);
    let (mut claim, finished) = claim(job, run, options.overwrite)?;
    let saved = match finished {
        Some(_) => None,
        None => saved_progress(job, run, &journal, &mut claim)?,
    };
    let is_stale = saved.is_none() && journal.exists()?;
    // A job that was killed while it removed its journal has left the lock on it.
    if is_stale || saved.is_none() && run.output.is_local() {
        journal.remove()?;
    }
    // Even beside a finished result, this clears away what a killed run has left.
    let mut writer = job.begin(claim, saved.is_some(), options.overwrite || run.is_hidden)?;
    if let Some(outcome) = finished {
        return Ok(Finished {
            outcome,
            cached: true,
            num_resumed_rows: 0,
            num_reused_shards: 0,
            note: None,
        });
    }

    let (mut position, before_open_part) = saved.unwrap_or_else(|| {
        let position = Position::start(job.no_counts());
        (position.clone(), Checkpoint::new(&position, &writer))
    });
    let num_resumed_rows = position.num_rows;
    let checked = match encode::encode(
        job,
        run,
        &mut position,
        before_open_part,
        &mut writer,
        &mut journal,
    ) {
        Ok(()) => job.check(run, &writer, &position.counts),
        // Mending the input will change the only part that was read, so nothing is worth keeping.
        Err(error) if error.kind() == ErrorKind::BadInput && position.num_parts == 0 => Err(error),
        Err(error) => return Err(journal.mention(error)),
    };
    if let Err(error) = checked {
        // The writer holds the lock, so it goes last.
        let removed = journal.remove();
        J::discard(writer);
        return removed.and(Err(error));
    }
    let outcome = job.finish(run, writer, position.counts, position.input);
    let outcome = outcome.map_err(|error| journal.mention(error))?;
    // The output is published, so the job has succeeded. A rerun removes a journal that stays.
    let _ = journal.remove();
    let note = is_stale.then(|| "started over: the saved progress did not match this job".into());
    Ok(Finished { outcome, cached: false, num_resumed_rows, num_reused_shards: 0, note })
}

/// Takes the output of `run`, and gives its outcome too if the job has finished it before.
pub(crate) fn claim<J: Job>(
    job: &J,
    run: &Run,
    overwrite: bool,
) -> Result<(J::Claim, Option<J::Outcome>)> {
    // A job looks only under its claim, because it also tidies up beside a finished result.
    let find = |claim: Option<&mut J::Claim>| match claim
        .filter(|_| !overwrite)
        .map(|it| job.finished(run, it))
    {
        Some(Err(error)) if error.kind() == ErrorKind::Exists && run.is_hidden => Ok(None),
        finished => Ok(finished.transpose()?.flatten()),
    };
    Ok(match find_or_claim(|| job.claim(run), find)? {
        Once::Found(outcome, claim) => (claim.expect("nothing is found without it"), Some(outcome)),
        Once::Claimed(claim) => (claim, None),
    })
}

/// Where to go on, and where the part that this lies in began.
type Resumption<J> = (Position<<J as Job>::Counts>, Checkpoint<J>);

/// How far an interrupted run had come through input that is still the same.
fn saved_progress<J: Job>(
    job: &J,
    run: &Run,
    journal: &Journal,
    claim: &mut J::Claim,
) -> Result<Option<Resumption<J>>> {
    let Some(Entry { options, shard, latest, before_open_part }) = journal.read::<J>()? else {
        return Ok(None);
    };
    let Position { num_parts, input, open_part, .. } = latest.position;
    let has_same_start = shard == run.shard
        && [&latest, &before_open_part]
            .iter()
            .all(|it| job.can_continue(&options, &it.position.counts))
        && run.parts.input.is_repeatable()
        && num_parts < run.numbers.len()
        && run.hash_first(num_parts)? == input;
    if !has_same_start {
        return Ok(None);
    }
    let hash = run.parts.hash(run.numbers.start + num_parts, run.progress)?;
    let checkpoint = match open_part {
        Some(part) if part.hash == hash => latest,
        _ if num_parts == 0 => return Ok(None),
        _ => before_open_part.clone(),
    };
    let is_there = J::has_saved(claim, &checkpoint.writers, run.progress)?;
    Ok(is_there.then_some((checkpoint.position, before_open_part)))
}
