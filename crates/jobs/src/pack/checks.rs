//! Results that are refused, once all rows have been counted.

use trainio_core::display::{counted, excerpt, grouped};
use trainio_core::{Error, Result, Task};

use super::Overflow;
use super::counts::Tally;
use super::settings::Settings;

/// Refuses samples that are too long, unless the user has said what to do with them.
pub(super) fn check_lengths(settings: &Settings, tally: &Tally) -> Result<()> {
    let counts = &tally.counts;
    if settings.packing.overflow == Overflow::Error && counts.num_too_long > 0 {
        let limit = match settings.packing.max_length {
            Some(_) if settings.is_unpacked() => "`--max-length`",
            Some(_) => "`--max-length` and `--pack-size`",
            None => "`--pack-size`",
        };
        let (task, pack_size) = (settings.task(), grouped(settings.packing.pack_size.into()));
        let most = grouped(settings.longest_sample().into());
        let (most, policies) = match task {
            Task::Sft => (format!("{most} tokens"), "`--overflow truncate`, drop or split"),
            Task::Preference if settings.is_unpacked() && settings.packing.max_length.is_some() => {
                (format!("{most} tokens on one side"), "`--overflow drop` or truncate")
            }
            Task::Preference if most != pack_size => (
                format!("{most} tokens on one side or {pack_size} on both together"),
                "`--overflow drop` or truncate",
            ),
            Task::Preference => {
                (format!("{most} tokens on both sides together"), "`--overflow drop` or truncate")
            }
            Task::Feedback => (format!("{most} tokens"), "`--overflow drop` or truncate"),
            Task::Prompts => (format!("{most} tokens"), "`--overflow drop` to leave them out"),
        };
        return Err(Error::bad_input(format!(
            "{} of {} {} longer than {most}; the longest has {} ({})",
            grouped(counts.num_too_long),
            counted(counts.num_rows + counts.num_extra_samples, task.noun()),
            if counts.num_too_long == 1 { "is" } else { "are" },
            grouped(counts.longest_sample),
            tally.longest_place.as_deref().unwrap_or("place unknown"),
        ))
        .with_hint(format!("raise {limit}, or choose {policies}")));
    }
    Ok(())
}

/// Refuses what only the whole input shows, such as a side of the split without a sample.
pub(super) fn check_whole(settings: &Settings, tally: &Tally) -> Result<()> {
    let (counts, num_kept) =
        (&tally.counts, tally.kept.iter().map(|it| it.num_samples).sum::<u64>());
    for &(source, ref absent) in &tally.absent_columns {
        let Some(name) = absent.first().map(|name| excerpt(name)) else { continue };
        let error =
            Error::bad_input(format!("no row has the column `{name}` that `--columns` names"));
        return Err(settings.at_source(source, error));
    }
    check_lengths(settings, tally)?;
    if num_kept == 0 {
        let mut causes = counts.notes(settings.dedup);
        if counts.num_too_long > 0 {
            causes.insert(0, format!("{} too long", counted(counts.num_too_long, "sample")));
        }
        let causes =
            if causes.is_empty() { "the input has no rows".to_owned() } else { causes.join("; ") };
        return Err(Error::bad_input(format!("there is no sample to pack: {causes}")));
    }
    if let Some(fraction) = settings.packing.valid_fraction {
        for (kept, side) in tally.kept.iter().zip(["training", "validation"]) {
            if kept.num_samples == 0 {
                let samples = counted(num_kept, "sample");
                return Err(Error::bad_input(format!(
                    "of {samples}, no sample falls in the {side} file at the fraction {fraction}"
                ))
                .with_hint(
                    "change `--valid-fraction`, or give more data; rows with the same first prompt \
                     stay on one side, unless `--valid-key` names another column to split by",
                ));
            }
        }
    }
    Ok(())
}
