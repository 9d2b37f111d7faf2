//! Finds one step in the folder of a NeMo, Bridge or Megatron run.

use std::collections::BTreeSet;

use trainio_checkpoint::LatestSave;
use trainio_core::display::{excerpt, names};
use trainio_core::{Error, ErrorKind, Result};
use trainio_store::Location;

use crate::files::{if_exists, if_folder};
use crate::megatron::{LATEST_STATE, RELEASE, TRACKER};
use crate::report::Remarks;

pub(crate) fn is_hugging_face(folder: &Location) -> Result<bool> {
    Ok(folder.join("config.json").try_exists()? && !folder.join(".metadata").try_exists()?)
}

/// Whether NeMo's marker of a save in progress is beside the folder.
pub(crate) fn is_unfinished(folder: &Location) -> Result<bool> {
    let folder = folder.absolute()?;
    folder.parent().join(format!("{}-unfinished", folder.file_name())).try_exists()
}

/// The step in a name that Megatron or NeMo gave a folder.
fn step_in_name(name: &str) -> Option<u64> {
    if let Some(digits) = name.strip_prefix("iter_") {
        return digits.parse().ok();
    }
    let rest = name.rsplit_once("step=").filter(|_| !name.starts_with('.'))?.1;
    rest.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok()
}

/// Returns the folder of the wanted step, or else of the latest, and the step number if the
/// folder's name has one.
pub(crate) fn find_step(
    source: &Location,
    wanted: Option<u64>,
    remarks: &mut Remarks,
) -> Result<(Location, Option<u64>)> {
    trainio_cache::recover(source)?;
    // NeMo's path for a checkpoint ends in `.ckpt` although the folder's name does not.
    let without_suffix = source.strip_suffix(".ckpt").map(if_folder).transpose()?.flatten();
    let source = without_suffix.unwrap_or(source.clone());
    if !source.try_is_folder()? {
        let (kind, fault) = match source.try_exists()? {
            true => (ErrorKind::Unsupported, "is a file, such as NeMo 1 saves"),
            false => (ErrorKind::NotFound, "does not exist"),
        };
        return Err(Error::new(kind, format!("`{source}` {fault}"))
            .with_hint("give a folder that NeMo 2, Megatron-Bridge or Megatron saved"));
    } else if source.file_name() == "weights" && source.parent().join("context").try_is_folder()? {
        return Ok((source.parent(), None));
    }
    let latest = if wanted.is_none() { latest_save(&source, remarks)? } else { None };
    let chosen = match latest {
        Some(LatestSave::Release) => return Ok((source.join(RELEASE), None)),
        Some(LatestSave::Step(step)) => Some(step),
        None => wanted,
    };

    let listed = source.list()?.into_iter();
    let mut steps: Vec<_> =
        listed.filter_map(|it| Some((step_in_name(&it.file_name())?, it))).collect();
    steps.sort();
    // The chosen step is tried first, so that another step that is unreadable cannot cause an
    // error.
    steps.sort_by_key(|(step, _)| Some(*step) == chosen);
    let mut others = BTreeSet::new();
    for (step, folder) in steps.into_iter().rev() {
        // An export is often named after its step, and put beside it.
        if !folder.try_is_folder()? || is_hugging_face(&folder)? {
            continue;
        } else if chosen.is_none() && is_unfinished(&folder)? {
            remarks.note(format!("passed over `{}`, an unfinished save", folder.file_name()));
        } else if chosen.is_none_or(|it| it == step) {
            // NeMo counts steps from 0 in folder names and from 1 inside the files. The number in
            // the name is used, because that is the one that users see.
            return Ok((folder, Some(step)));
        }
        others.insert(step);
    }
    if others.is_empty() && latest.is_none() && !source.join(TRACKER).try_exists()? {
        return Ok((source, None));
    }
    let what = chosen.map_or("finished step".into(), |step| format!("step {step}"));
    Err(Error::new(ErrorKind::NotFound, format!("`{source}` has no {what}"))
        .with_hint(format!("its steps: {}", names(others))))
}

/// The checkpoint that Megatron-LM and Bridge would load: the one that the train state names, or
/// else the one that the tracker file names.
fn latest_save(root: &Location, remarks: &mut Remarks) -> Result<Option<LatestSave>> {
    let tracker = if_exists(root.join(TRACKER))?.map(|file| read_tracker(&file));
    let Some(file) = if_exists(root.join(LATEST_STATE))? else { return tracker.transpose() };
    let latest =
        read_train_state(&file).map_err(|error| error.with_hint("choose a step with `--step`"))?;
    // Those loaders ignore the tracker file if there is a train state, so a damaged one is no
    // error.
    if let Some(Ok(LatestSave::Step(step))) = tracker
        && latest != LatestSave::Step(step)
    {
        remarks.note(format!(
            "`{LATEST_STATE}` chose the step, as it does in Megatron; `{TRACKER}` names another, \
             which `--step {step}` exports"
        ));
    }
    Ok(Some(latest))
}

fn read_train_state(file: &Location) -> Result<LatestSave> {
    let latest = LatestSave::of_train_state(&trainio_checkpoint::open(file)?.root)?;
    latest.ok_or_else(|| Error::bad_input(format!("`{file}` does not give the latest step")))
}

fn read_tracker(file: &Location) -> Result<LatestSave> {
    let text = file.read_text()?;
    LatestSave::of_tracker(&text).ok_or_else(|| {
        Error::bad_input(format!("`{file}` gives `{}` as the latest step", excerpt(text.trim())))
            .with_hint("choose a step with `--step`")
    })
}
