//! Reads all of a checkpoint's folder, and says what is damaged and what could not be checked.

use serde::Serialize;
use trainio_core::display::names;
use trainio_core::{Progress, Result, Silent, Unit, parallel};
use trainio_store::Location;

use super::{all_tensors, describe};
use crate::contents::{Content, Contents};
use crate::damage::is_damage;
use crate::tree::{split_leaves, ties};
use crate::{Format, Tensor, json, numbers};

/// A tensor that holds NaNs or infinities.
#[derive(Clone, Debug, Serialize)]
pub struct NonFinite {
    /// The dotted name.
    pub name: String,
    /// The number of NaNs.
    pub num_nan: u64,
    /// The number of infinities.
    pub num_infinite: u64,
}

/// The result of [`verify`].
#[derive(Clone, Debug, Serialize)]
pub struct Verification {
    /// Whether no fault was found, and all values are finite unless `allow_non_finite` was set.
    pub ok: bool,
    /// How it is stored.
    pub format: Format,
    /// The training step, if the checkpoint records one.
    pub step: Option<i64>,
    /// The number of tensors that were read, in all files. Tied tensors count once.
    pub num_tensors: usize,
    /// How many of those tensors are covered by a checksum.
    pub num_checksummed: usize,
    /// What is damaged or could not be checked.
    pub faults: Vec<String>,
    /// The tensors that hold NaNs or infinities.
    pub non_finite: Vec<NonFinite>,
    /// The files beside the weights that were read.
    pub other_files: Vec<String>,
    /// The files that were not checked, each with the reason.
    pub not_read: Vec<(String, String)>,
    /// Notes from opening the checkpoint. A skipped step is listed in `faults` instead.
    pub notes: Vec<String>,
}

/// Reads a checkpoint and the other files in its folder, and checks its structure, its checksums
/// and its values.
pub fn verify(
    location: &Location,
    allow_non_finite: bool,
    progress: &dyn Progress,
) -> Result<Verification> {
    let contents = Contents::open(location)?;
    let (checkpoint, all) = (&contents.weights, all_tensors(&contents));
    let (_, others) = split_leaves(&checkpoint.root);
    let tensors: Vec<_> =
        all.iter().zip(ties(&all)).filter(|it| it.1.is_none()).map(|it| it.0).collect();
    let (mut faults, notes): (Vec<_>, _) =
        checkpoint.notes.iter().cloned().partition(|note| note.starts_with("passed over"));
    let unreadable = others.iter().filter(|(_, value)| value.has_tensors());
    faults.extend(unreadable.map(|(name, value)| format!("`{name}` is {}", describe(value))));
    let files = check_files(&contents)?;
    // If one file is the cause, it is listed already.
    let unjoined = checkpoint.unjoined.as_ref().filter(|it| is_damage(it)).map(|it| it.message());
    faults.extend(unjoined.filter(|it| !files.faults.iter().any(|own| own == it)).map(Into::into));
    faults.extend(files.faults);
    if let Some(step) = &checkpoint.run_step {
        match step.check_content((0, 1), progress) {
            Err(error) if is_damage(&error) => faults.push(error.message().into()),
            other => other?,
        }
    }

    progress.begin("checking", Some(tensors.iter().map(|it| it.1.num_bytes()).sum()), Unit::Bytes);
    let (mut num_checksummed, mut non_finite) = (0, Vec::new());
    let check = |(): &mut (), (name, tensor): &(String, Tensor)| Ok(check(name, tensor, progress));
    let tally = |outcome: Result<(bool, NonFinite)>| {
        match outcome {
            Ok((has_checksum, found)) => {
                num_checksummed += usize::from(has_checksum);
                non_finite.extend(Some(found).filter(|it| it.num_nan + it.num_infinite > 0));
            }
            Err(error) if is_damage(&error) => faults.push(error.message().into()),
            Err(error) => return Err(error),
        }
        Ok(())
    };
    let num_workers = parallel::num_workers(None)?;
    parallel::for_each_ordered(num_workers, tensors.iter().copied().map(Ok), || (), check, tally)?;
    if !faults.is_empty() {
        // If the step was saved again during the check, its old hashes no longer match. That is
        // reported as a change rather than as damage.
        contents.opened.check_unchanged()?;
    }
    Ok(Verification {
        ok: faults.is_empty() && (allow_non_finite || non_finite.is_empty()),
        format: checkpoint.format,
        step: checkpoint.step(),
        num_tensors: tensors.len(),
        num_checksummed,
        faults,
        non_finite,
        other_files: files.read,
        not_read: files.not_read,
        notes,
    })
}

/// The result of checking the files beside the weights, before any tensor data is read.
#[derive(Default)]
pub(crate) struct FileChecks {
    pub read: Vec<String>,
    pub not_read: Vec<(String, String)>,
    pub faults: Vec<String>,
}

/// Whether transformers, PEFT or a trainer reads the JSON file of this name to load or resume.
fn is_read_by_loaders(path: &str) -> bool {
    const STEMS: [&str; 14] = [
        "config",
        "generation_config",
        "adapter_config",
        "preprocessor_config",
        "processor_config",
        "tokenizer",
        "tokenizer_config",
        "special_tokens_map",
        "added_tokens",
        "vocab",
        "chat_template",
        "trainer_state",
        "metadata",
        "model_index",
    ];
    let stem = path.rsplit('/').next().and_then(|name| name.strip_suffix(".json"));
    stem.is_some_and(|stem| STEMS.contains(&stem) || stem.ends_with(".index"))
}

pub(crate) fn check_files(contents: &Contents) -> Result<FileChecks> {
    let mut found = FileChecks::default();
    for part in &contents.parts {
        let unread = match &part.content {
            Content::State(root) => {
                let (_, others) = split_leaves(root);
                let unreadable = others.iter().filter(|(_, value)| value.has_tensors());
                let unreadable: Vec<_> = unreadable.map(|(name, _)| name).collect();
                let reason = || format!("trainio does not read its tensors {}", names(&unreadable));
                Ok((!unreadable.is_empty()).then(reason))
            }
            Content::Json(file) => match json::read(file) {
                // The user's own JSON files may have comments or another encoding, which is no
                // fault.
                Err(error) if is_damage(&error) && !is_read_by_loaders(&part.name) => {
                    Ok(Some("it is not plain JSON, or it is cut off".into()))
                }
                parsed => parsed.map(|_| None),
            },
            Content::Opaque(reason) => Ok(Some(reason.clone())),
            Content::Failed(error) => Err(error.clone()),
        };
        match unread {
            Ok(None) => found.read.push(part.name.clone()),
            Ok(Some(reason)) => found.not_read.push((part.name.clone(), reason)),
            Err(error) if is_damage(&error) => found.faults.push(error.message().into()),
            Err(error) => return Err(error),
        }
    }
    found.not_read.extend(contents.not_read.iter().cloned());
    let missing = contents.missing_files().into_iter();
    found
        .faults
        .extend(missing.map(|name| format!("`{name}` is missing, so training cannot resume")));
    Ok(found)
}

fn check(name: &str, tensor: &Tensor, progress: &dyn Progress) -> Result<(bool, NonFinite)> {
    let mut found = NonFinite { name: name.into(), num_nan: 0, num_infinite: 0 };
    let mut read = || {
        tensor.stream(progress, |block| {
            let (num_nan, num_infinite) = numbers::count_non_finite(tensor.dtype(), block);
            found.num_nan += num_nan;
            found.num_infinite += num_infinite;
            Ok(())
        })?;
        let blobs = tensor.blobs()?;
        // Reading a view of a storage does not reach all the bytes that its checksum covers.
        for blob in blobs.iter().filter(|blob| blob.awaits_check()) {
            blob.stream(&Silent, |_| progress.advance(0))?;
        }
        let is_covered = blobs.iter().all(|blob| blob.has_checksum() || blob.len == 0);
        Ok(is_covered && blobs.iter().any(|blob| blob.has_checksum()))
    };
    let has_checksum =
        read().map_err(|error: trainio_core::Error| error.at(format!("`{name}`")))?;
    Ok((has_checksum, found))
}
