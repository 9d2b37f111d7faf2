//! Finds the last whole steps of a run, whichever trainer saved them.

use trainio_core::display::counted;
use trainio_core::{Error, Result};
use trainio_store::Location;

use super::input::Opened;
use crate::damage::{damaged, is_damage};
use crate::folder::Folder;
use crate::open::{LATEST_STATE, step_in_name};
use crate::trainer_folders::{Saves, TRACKER};
use crate::{Format, LatestSave, run};

/// Opens the newest `count` steps that are whole, and returns them oldest first.
pub(super) fn open_last(
    root: &Location,
    count: usize,
    notes: &mut Vec<String>,
) -> Result<Vec<Opened>> {
    trainio_cache::recover(root)?;
    let (mut whole, mut last_number) = (Vec::new(), None);
    for (number, name) in newest_first(root, notes)? {
        if whole.len() == count {
            break;
        } else if number.is_some() && number == last_number {
            // NeMo may save one step both as the best and as the last.
            continue;
        }
        match open_step(root, &name) {
            Ok(mut step) => {
                step.checkpoint.named_step = step.checkpoint.named_step.or(number);
                whole.insert(0, step);
                last_number = number;
            }
            Err(error) if is_damage(&error) => {
                notes.push(format!("passed over `{name}`: {}", error.message()));
            }
            Err(error) => return Err(error),
        }
    }
    if whole.len() == count {
        return Ok(whole);
    }
    let found = counted(whole.len() as u64, "whole step");
    let causes: String = notes.iter().map(|note| format!("; {note}")).collect();
    Err(Error::bad_input(format!("`{root}` has {found}, fewer than `--last {count}`{causes}"))
        .with_hint("give the folder that holds the run's steps, and a number that it has"))
}

fn open_step(root: &Location, name: &str) -> Result<Opened> {
    if let Some(number) = run::step_number(name) {
        run::Step::read(root, number)?;
    }
    let step = Opened::new(&root.join(name))?;
    if name.starts_with("iter_") && step.checkpoint.format == Format::Dcp {
        return Err(damaged(name, "it has no `metadata.json`, which Megatron writes last"));
    }
    Ok(step)
}

/// The steps' numbers and names. Those after the one that the trainer would resume from are left
/// out, since they are unfinished or were given up.
fn newest_first(root: &Location, notes: &mut Vec<String>) -> Result<Vec<(Option<i64>, String)>> {
    if !root.try_is_folder()? {
        return Ok(Vec::new());
    }
    let folder = Folder::Disk(root.clone());
    let listed = folder.list()?;
    let of_run = |name: &str| run::step_number(name)?.try_into().ok();
    let of_megatron = |name: &str| name.strip_prefix("iter_")?.parse().ok();
    let kinds: [fn(&str) -> Option<i64>; 4] = [of_run, step_in_name, of_megatron, of_lightning];
    for number_of in kinds {
        let numbered = listed.iter().map(|name| (number_of(name), name.clone()));
        let mut steps: Vec<_> = numbered.filter(|(number, _)| number.is_some()).collect();
        steps.sort_by(|a, b| b.cmp(a));
        let Some((_, newest)) = steps.first().cloned() else { continue };
        let is_tracked =
            folder.try_has_file(TRACKER)? || listed.iter().any(|it| it == LATEST_STATE);
        if is_tracked && let (pointer, LatestSave::Step(latest)) = LatestSave::find(&folder)? {
            steps.retain(|(number, _)| *number <= latest.try_into().ok());
            if steps.first().is_none_or(|(_, name)| *name != newest) {
                notes.push(format!("`{pointer}` names step {latest}, so `{newest}` is not used"));
            }
        }
        return Ok(steps);
    }
    let Some(saves) = Saves::find(&folder, &listed)? else { return Ok(Vec::new()) };
    notes.extend(saves.note);
    Ok(saves.names)
}

/// The step in a name from Lightning or NeMo, such as `epoch=1-step=500.ckpt`.
fn of_lightning(name: &str) -> Option<i64> {
    let is_save = !name.starts_with('.') && !name.ends_with("-unfinished");
    let (_, rest) = name.rsplit_once("step=").filter(|_| is_save)?;
    rest.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok()
}
