//! The record that makes a file or folder a finished result.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use trainio_core::display::grouped;
use trainio_core::{ErrorKind, Result};
use trainio_store::{Location, Staged, Versioned};

use crate::Key;
use crate::files::{RECORD, walk};

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub key: Key,
    /// The size of each file by relative name. A result that is one file has the empty name.
    pub files: BTreeMap<String, u64>,
    pub report: Value,
}

impl Versioned for Record {
    const FORMAT: &'static str = "trainio.result";
    const VERSION: u32 = 1;
}

/// What is at a result's place.
pub enum Found {
    Nothing,
    /// The result for the key, with its report.
    Whole(Value),
    /// Something else, and how it differs.
    Other(String),
}

impl Record {
    /// Inside a folder, so that one rename publishes both, and beside a file.
    pub fn location(result: &Location, is_folder: bool) -> Location {
        match is_folder {
            true => result.join(format!(".{RECORD}")),
            false => result.parent().join(format!(".{}.{RECORD}", result.file_name())),
        }
    }

    pub fn describe(result: &Location, key: Key, report: Value) -> Result<Self> {
        let mut files = match result.is_folder() {
            true => walk(result, &|_| true)?,
            false => vec![(String::new(), result.clone())],
        };
        // A builder may itself have used the cache to make the folder.
        files.retain(|(_, file)| *file != Self::location(result, true));
        let sizes = files.into_iter().map(|(name, file)| Ok((name, file.open()?.num_bytes())));
        Ok(Self { key, files: sizes.collect::<Result<_>>()?, report })
    }

    pub fn read(result: &Location) -> Result<Self> {
        Self::from_json(&Self::location(result, result.try_is_folder()?).read()?)
    }

    pub fn stage(&self, location: &Location) -> Result<Staged> {
        let mut file = Staged::create(location)?;
        file.append(self.to_json()?.as_bytes())?;
        Ok(file)
    }

    /// The first file that is missing or has another size, in words.
    fn damage(&self, result: &Location) -> Result<Option<String>> {
        for (name, &expected) in &self.files {
            let file = file_of(result, name);
            match file.open().map(|it| it.num_bytes()) {
                Ok(found) if found == expected => {}
                Ok(found) => {
                    let (found, expected) = (grouped(found), grouped(expected));
                    return Ok(Some(format!(
                        "`{file}` has {found} bytes, and was written with {expected}"
                    )));
                }
                // A disk or a network that fails says nothing about the result.
                Err(error) if matches!(error.kind(), ErrorKind::Io | ErrorKind::Cancelled) => {
                    return Err(error);
                }
                Err(_) => return Ok(Some(format!("`{file}` is missing"))),
            }
        }
        Ok(None)
    }
}

/// Whether there is anything at `result` to lose.
pub fn is_taken(result: &Location) -> Result<bool> {
    Ok(result.try_exists()? && !(result.try_is_folder()? && result.list()?.is_empty()))
}

pub fn look(result: &Location, key: &Key) -> Result<Found> {
    if !is_taken(result)? {
        return Ok(Found::Nothing);
    }
    let record = match Record::read(result) {
        Ok(record) => record,
        Err(error) => match error.kind() {
            ErrorKind::NotFound => {
                return Ok(Found::Other("it has no record of a finished job".into()));
            }
            ErrorKind::BadInput | ErrorKind::Unsupported => {
                return Ok(Found::Other(error.message().into()));
            }
            _ => return Err(error),
        },
    };
    // The name is only a label, so a source that has moved still gives the same result.
    Ok(match key.changes_from(&record.key) {
        changes if !changes.is_empty() => Found::Other(changes.join("; ")),
        _ => record.damage(result)?.map_or(Found::Whole(record.report), Found::Other),
    })
}

/// The file of a result that the record calls `name`.
pub fn file_of(result: &Location, name: &str) -> Location {
    if name.is_empty() { result.clone() } else { result.join(name) }
}
