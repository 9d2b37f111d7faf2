//! Decides whether what exists at a result's path is the finished result for a key.

use serde_json::Value;
use trainio_core::{Error, ErrorKind, Result};
use trainio_store::Location;

use crate::checksums::Checksums;
use crate::inspect::{Condition, Recorded, is_taken};
use crate::record::{Record, file_of, is_no_record};
use crate::{Key, loading, recover};

/// What exists at a result's path.
pub(crate) enum Found {
    Nothing,
    /// The result for the key, with its report.
    Whole(Value),
    /// The result for the key, but a file is missing. Building it again loses nothing.
    Incomplete(String),
    /// A folder into which a training job has saved. No option replaces it.
    Trained(Error),
    /// Something else, and how it differs.
    Other(String),
}

/// Compares what exists at `result` with the result for `key`, after recovering from any killed
/// job.
pub(crate) fn look(result: &Location, key: &Key, checksums: &Checksums<'_>) -> Result<Found> {
    recover(result)?;
    if !is_taken(result)? {
        return Ok(Found::Nothing);
    }
    let record = match Record::read(result) {
        Err(error) if !is_no_record(&error) => return Err(error),
        other => other,
    };
    let recorded = record.as_ref().ok().map(|record| Recorded { result, record, checksums });
    if let Some(refusal) = loading::refusal_if_training_run(result, recorded.as_ref())? {
        return Ok(Found::Trained(refusal));
    }
    let record = match record {
        Ok(record) => record,
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return Ok(Found::Other("it has no record of a finished job".into()));
        }
        Err(error) => return Ok(Found::Other(error.message().into())),
    };
    // Only the key's parts are compared, and not its name, so a source that has moved still gives
    // the same result.
    let changes = key.changes_from(&record.key);
    if !changes.is_empty() {
        return Ok(Found::Other(changes.join("; ")));
    } else if let Some(file) = loading::loaded_instead(result, &record)? {
        return Ok(Found::Other(format!("`{file}` was added, and changes what is loaded")));
    }
    let recorded = Recorded { result, record: &record, checksums };
    let conditions = recorded.conditions(record.files.keys().map(String::as_str))?;
    let mut missing = None;
    for (name, condition) in conditions {
        match condition {
            Condition::Changed(how) => return Ok(Found::Other(how)),
            Condition::Missing => missing = missing.or(Some(file_of(result, name))),
            Condition::Unchanged | Condition::Equivalent => {}
        }
    }
    let incomplete = |file| Found::Incomplete(format!("`{file}` is missing"));
    Ok(missing.map_or(Found::Whole(record.report), incomplete))
}

pub(crate) fn not_of_this_job(output: &Location, how: &str) -> Error {
    Error::exists(output, format!("is not the result of this job: {how}"))
}
