//! Joining the shards of `pack` into the packed files that one run would have written.

use trainio_core::{Error, Progress, Result, Unit, changes, parallel};
use trainio_store::{Location, expand};

use super::checks::check_whole;
use super::counts::Tally;
use super::outputs::Outputs;
use super::shard::{ShardFile, is_shard, may_be_shard};
use super::write::{Held, write_packs};
use super::{OtherOutputs, PackReport};
use crate::run::{InputHash, Journal, cannot_merge, check_whole_set};

/// The files that `patterns` stand for, if any of them is a shard of `pack`. Of a folder or glob,
/// only the shards count.
pub(crate) fn find_shards(patterns: &[String]) -> Result<Option<Vec<Location>>> {
    let (mut shards, mut fault) = (Vec::new(), None);
    for pattern in patterns {
        let num_before = shards.len();
        // An error counts only beside shards. The prefix of a token file is not itself a file.
        let files = expand(pattern, &mut may_be_shard).map_err(|error| fault.get_or_insert(error));
        for file in files.unwrap_or_default().into_iter().filter(may_be_shard) {
            match file.open().and_then(|opened| is_shard(&opened)) {
                Ok(is_shard) => shards.extend(is_shard.then_some(file)),
                Err(error) => fault = fault.or(Some(error)),
            }
        }
        if shards.len() == num_before && fault.is_none() {
            let message =
                format!("`{pattern}` is not a shard of `trainio pack`, and other inputs are");
            fault = Some(Error::bad_input(message).with_hint("give only the shards"));
        }
    }
    if shards.is_empty() { Ok(None) } else { fault.map_or(Ok(Some(shards)), Err) }
}

pub(crate) fn merge(
    names: &[Location],
    output: &Location,
    others: &OtherOutputs,
    overwrite: bool,
    progress: &dyn Progress,
) -> Result<PackReport> {
    let hidden = |name| {
        Error::bad_input(format!("`{name}` belongs to a job on Ray"))
            .with_hint("run that job again")
    };
    progress.begin("opening the files", Some(names.len() as u64), Unit::Items);
    let (mut shards, mut whole) = (Vec::<(&Location, ShardFile)>::new(), None);
    let (mut hashed, mut encoded) = (InputHash::EMPTY, InputHash::EMPTY);
    for name in names {
        let mut shard = ShardFile::read(&name.open()?)?;
        let own = shard.plan.take().ok_or_else(|| hidden(name))?;
        if let Some((first_name, first)) = shards.first()
            && let changed @ [_, ..] = &changes(&first.recipe, &shard.recipe)[..]
        {
            let cause = format!("they differ in their settings: {}", changed.join("; "));
            return Err(cannot_merge(first_name, name, &cause));
        }
        hashed.add(own.hashed_parts);
        encoded.add(shard.input);
        // Each file was hashed by the shard in which it begins. The first shard names the tokenizer.
        let mut inputs = whole.as_ref().map_or(&own, |it| it).inputs.clone();
        for (input, own) in inputs.iter_mut().zip(&own.inputs) {
            input.fingerprint = input.fingerprint.or(own.fingerprint);
        }
        let plan = whole.take().filter(|_| shard.shard.place.index() > 0).unwrap_or(own);
        whole.insert(plan).inputs = inputs;
        shards.push((name, shard));
        progress.advance(1)?;
    }
    let plan = whole.ok_or_else(|| Error::usage("there is nothing to merge"))?;
    shards.sort_by_key(|(_, file)| file.shard.place.index());
    check_whole_set(
        &Vec::from_iter(shards.iter().map(|(name, file)| (*name, file.shard))),
        "pack",
    )?;
    if hashed != encoded {
        return Err(Error::bad_input("an input file changed between two of these shards")
            .with_hint("pack every shard again, with `--overwrite`"));
    } else if plan.settings.packing.valid_fraction.is_some() != others.valid_output.is_some() {
        let cause = "`--valid-output` goes with shards that were packed with `--valid-fraction`";
        return Err(Error::usage(cause).with_hint("give both, or neither"));
    }
    let outputs = Outputs::new(output, others, &plan.settings)?;
    outputs.check_distinct(&[names, &plan.files].concat())?;
    let mut tally = Tally::default();
    shards.iter().for_each(|(_, file)| tally += file.tally.clone());
    check_whole(&plan.settings, &tally)?;

    let (claim, chat) = (Held::claim(&outputs, progress)?, tally.chat.clone());
    let finished = if overwrite { None } else { outputs.finished_totals(&plan)? };
    Journal::new(output, &[], None).forget()?;
    let mut held = claim.begin(false, overwrite)?;
    if let Some(totals) = finished {
        return Ok(PackReport {
            cached: true,
            ..PackReport::new(&plan, &outputs, totals, chat, None)
        });
    }
    progress.begin(
        "merging",
        Some(shards.iter().map(|it| it.1.spill.num_bytes).sum()),
        Unit::Bytes,
    );
    for (name, shard) in &shards {
        shard.copy(&name.open()?, progress, |bytes| held.spill.append(bytes))?;
    }
    let totals = write_packs(&plan, &outputs, held, tally, parallel::num_workers(None)?, progress)?;
    Ok(PackReport::new(&plan, &outputs, totals, chat, None))
}
