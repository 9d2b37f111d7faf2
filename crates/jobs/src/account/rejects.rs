//! Why a row was left out or cut, and the file that lists such rows.

use serde::{Deserialize, Serialize};
use trainio_core::{Error, ErrorKind, Progress, Result};
use trainio_store::{Location, Mark, Staged};
use trainio_token_files::packed::RowOrigin;

use crate::leaks::TestItem;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RejectKind {
    BadRow,
    Contaminated,
    Duplicate,
    EqualSides,
    TooLong,
    Untrained,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Reject {
    pub kind: RejectKind,
    pub reason: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub test_item: Option<TestItem>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub duplicate_of: Option<RowOrigin>,
}

impl Reject {
    pub(crate) fn new(kind: RejectKind, reason: String) -> Self {
        Self { kind, reason, test_item: None, duplicate_of: None }
    }

    pub(crate) fn bad_row(error: &Error) -> Self {
        Self::new(RejectKind::BadRow, format!("bad row: {}", error.message()))
    }

    pub(crate) fn contaminated(item: &TestItem) -> Self {
        let reason = format!("contaminated: it holds the question of {}:{}", item.file, item.line);
        Self { test_item: Some(item.clone()), ..Self::new(RejectKind::Contaminated, reason) }
    }

    pub(super) fn duplicate(first: RowOrigin) -> Self {
        let reason = format!("duplicate of {}:{}", first.file, first.line);
        Self { duplicate_of: Some(first), ..Self::new(RejectKind::Duplicate, reason) }
    }

    /// The line of the rejects file. `action` says what was done with the row.
    pub(super) fn to_line(&self, row: &RowOrigin, action: &str) -> String {
        #[derive(Serialize)]
        struct Line<'a> {
            #[serde(flatten)]
            row: &'a RowOrigin,
            action: &'a str,
            #[serde(flatten)]
            reject: &'a Reject,
        }
        format!("{}\n", serde_json::json!(Line { row, action, reject: self }))
    }
}

/// Whether a `file` of rows that a job is asked for is there, with the content that its output has
/// `recorded`. Any other file of that name is an error.
pub(crate) fn is_up_to_date(
    file: Option<&Location>,
    recorded: Option<Mark>,
    progress: &dyn Progress,
) -> Result<bool> {
    let Some(file) = file else { return Ok(true) };
    if !file.try_exists()? {
        return Ok(false);
    }
    let found = file.open()?;
    match recorded.filter(|mark| mark.num_bytes == found.num_bytes()) {
        Some(mark) if found.fingerprint(progress)? == mark.checksum => Ok(true),
        _ => Err(Error::exists(file, "is not this job's list of rows")),
    }
}

/// Claims the file for a list of rejects. Even `--overwrite` replaces only another such list, since
/// the user's own rows have the same extension.
pub(crate) fn stage_rejects(file: &Location, progress: &dyn Progress) -> Result<Staged> {
    const MAX_LINE_BYTES: u64 = 64 << 10;
    let staged = Staged::create_with_progress(file, progress)?;
    if file.try_exists()? {
        let found = file.open()?;
        let start = found.read_range(0..found.num_bytes().min(MAX_LINE_BYTES))?;
        let first = serde_json::Deserializer::from_slice(&start).into_iter::<Reject>().next();
        if first.is_some_and(|first| first.is_err()) {
            return Err(Error::new(
                ErrorKind::Exists,
                format!("`{file}` exists, and is not a list of rejects"),
            )
            .with_hint("give `--rejects` another name, or delete that file"));
        }
    }
    Ok(staged)
}
