//! Distinguishes the folder of a new run from a folder that was given by mistake.
//!
//! If training starts from scratch beside checkpoints that it did not recognise, the job is wasted,
//! often unnoticed. Logs, configs and tokenizers are not checkpoints, so a new run may have them.

use std::collections::VecDeque;

use trainio_core::{Error, Result};
use trainio_store::Location;

use super::step::is_link;
use super::supersede::SUPERSEDED;
use super::unfinished::Unfinished;
use super::{MANIFEST, delete, list, step_number};
use crate::formats::dcp::INDEX;

const MAX_DEPTH: usize = 4;
const MAX_FOLDERS: usize = 256;
const EXTENSIONS: [&str; 9] =
    ["safetensors", "pt", "pth", "ckpt", "nemo", "distcp", "gguf", "msgpack", "keras"];
/// Data sets and logs have these extensions too, so the file's name must also suggest a checkpoint.
const SHARED_EXTENSIONS: [&str; 7] = ["bin", "tar", "npz", "pkl", "pickle", "h5", "hdf5"];
const CHECKPOINT_WORDS: [&str; 5] = ["model", "weights", "checkpoint", "ckpt", "optimizer"];
/// A name with one of these words, such as `model_config.pkl`, is not a checkpoint itself.
const OTHER_WORDS: [&str; 4] = ["config", "args", "tokenizer", "class"];
/// The files by which torch, Megatron and Orbax mark their checkpoints.
const MARKERS: [&str; 4] =
    [INDEX, "latest_checkpointed_iteration.txt", "_CHECKPOINT_METADATA", "_METADATA"];
/// How trainers start the name of a step's folder, before its number.
const STEP_NAMES: [&str; 6] = ["step", "checkpoint", "ckpt", "iter", "global_step", "epoch"];

/// Fails unless it is safe to start training from scratch in `run`, which has no steps.
pub fn check_is_new(run: &Location) -> Result<()> {
    if run.is_local() && !run.try_exists()? {
        return check_links(run);
    }
    let entries = list(run)?;
    let has = |name: &str| entries.iter().any(|entry| entry.file_name() == name);
    if has(MANIFEST) && has(INDEX) {
        let number = step_number(&run.file_name()).map_or("step".into(), |it| it.to_string());
        return Err(Error::bad_input(format!("`{run}` is the folder of one step, not of a run"))
            .with_hint(format!(
                "give `Run` the folder above it, and call `restore(state, {number})`"
            )));
    } else if has(SUPERSEDED) && !list(&run.join(SUPERSEDED))?.is_empty() {
        return Err(Error::bad_input(format!("`{run}` has steps only in `{SUPERSEDED}`"))
            .with_hint("move one back to resume from it, or delete them to start over"));
    }
    // The files of a first save that is under way, or was killed, are no checkpoint yet.
    let in_progress = |it| Unfinished::of(it).map(|save| save.number).or(delete::step_of(it));
    let unfinished: Vec<_> = entries.iter().filter_map(in_progress).collect();
    let Some(found) = find_checkpoint(run, &unfinished)? else { return Ok(()) };
    let name = found.path_below(run);
    Err(Error::bad_input(format!(
        "`{run}` has no step of its own, but it holds a checkpoint that `Run` cannot resume from \
         there: `{name}`"
    ))
    .with_hint(
        "give `Run` the folder that holds its `step-` folders; to start from another program's \
         checkpoint, load it with `checkpoint.load_into` and give `Run` a new folder",
    ))
}

/// A link to a disk that is not mounted must not look like a run that has not begun.
fn check_links(run: &Location) -> Result<()> {
    let ancestors = run.local_path().into_iter().flat_map(|path| path.ancestors());
    for folder in ancestors.map(Location::from) {
        if is_link(&folder)? && !folder.try_exists()? {
            return Err(Error::bad_input(format!("`{folder}` is a link that leads nowhere"))
                .with_hint("mount or make the folder that it points at"));
        }
    }
    Ok(())
}

/// The first sign of a checkpoint in or a little below `run`, apart from the `unfinished` steps.
fn find_checkpoint(run: &Location, unfinished: &[u64]) -> Result<Option<Location>> {
    let mut pending = VecDeque::from([(run.clone(), 1)]);
    for _ in 0..MAX_FOLDERS {
        let Some((folder, depth)) = pending.pop_front() else { break };
        let is_absent = !folder.is_local() && !folder.try_exists()?;
        for entry in if is_absent { Vec::new() } else { folder.entries()? } {
            let name = entry.location.file_name();
            let own_step = step_number(&name).filter(|_| depth == 1);
            let is_hidden = name.starts_with('.') && name != INDEX;
            if is_hidden
                || name == "lost+found"
                || own_step.is_some_and(|it| unfinished.contains(&it))
            {
                continue;
            }
            let is_foreign_step = entry.is_folder && depth == 1 && own_step.is_none();
            if is_weights(&entry.location) || is_foreign_step && is_step_name(&name) {
                return Ok(Some(entry.location));
            } else if entry.is_folder && depth < MAX_DEPTH {
                pending.push_back((entry.location, depth + 1));
            }
        }
    }
    Ok(None)
}

fn is_weights(file: &Location) -> bool {
    let (name, extension) = (file.file_name(), file.extension().unwrap_or_default());
    let suggests_checkpoint = || {
        let has = |words: &[&str]| {
            name.split(|it: char| !it.is_ascii_alphabetic()).any(|it| words.contains(&it))
        };
        has(&CHECKPOINT_WORDS) && !has(&OTHER_WORDS)
            || name.contains(".pth.")
            || name.contains(".pt.")
            || name.split('.').next().is_some_and(is_step_name)
    };
    EXTENSIONS.contains(&extension.as_str())
        || MARKERS.contains(&name.as_str())
        || SHARED_EXTENSIONS.contains(&extension.as_str()) && suggests_checkpoint()
}

/// Such as `step-1000`, `checkpoint-500` or `iter_0001000`.
fn is_step_name(name: &str) -> bool {
    let stem = name.trim_end_matches(|it: char| it.is_ascii_digit());
    stem.len() < name.len() && STEP_NAMES.contains(&stem.trim_end_matches(['-', '_', '=']))
}
