//! Compares what is at a result's place with its record.
//!
//! This decides both whether a result is served and whether a file may be deleted.

use std::time::Duration;

use serde_json::Value;
use trainio_core::display::grouped;
use trainio_core::parallel::{for_each_ordered, num_workers};
use trainio_core::{Error, ErrorKind, Result};
use trainio_store::Location;

use crate::checksums::Checksums;
use crate::files::{RECORD, folders_above, if_present, names_in, status, within};
use crate::identity::Status;
use crate::record::{Record, file_of, is_no_record, link_target};
use crate::{Key, loading, recover, work};

/// Copying a small result dates its files a moment after its record.
const COPYING_TIME: Duration = Duration::from_secs(10);

/// How a recorded file is now.
#[derive(PartialEq, Eq)]
pub enum Condition {
    /// As trainio wrote it. Only such a file is ever deleted.
    Unchanged,
    /// Good enough to serve, but not to delete: the user has put it behind a link, or its record has
    /// only a size and is older than the file.
    Equivalent,
    Missing,
    /// Different, with the difference in words.
    Changed(String),
}

/// What is at a result's place.
pub enum Found {
    Nothing,
    /// The result for the key, with its report.
    Whole(Value),
    /// The result for the key, less a file. Building it again loses nothing.
    Incomplete(String),
    /// A folder into which a training job has saved. No option replaces it.
    Trained(Error),
    /// Something else, and how it differs.
    Other(String),
}

/// A result with its record.
pub struct Recorded<'a> {
    pub result: &'a Location,
    pub record: &'a Record,
    pub checksums: &'a Checksums<'a>,
}

impl Recorded<'_> {
    /// The condition of each of `names`, in their order.
    pub fn conditions<'n>(
        &self,
        names: impl IntoIterator<Item = &'n str>,
    ) -> Result<Vec<(&'n str, Condition)>> {
        let (names, mut found) = (Vec::from_iter(names), Vec::new());
        let check = |(): &mut (), name: &'n str| Ok((name, self.condition(name)?));
        let keep = |condition| {
            found.push(condition);
            Ok(())
        };
        let num_workers = num_workers(None)?.min(names.len());
        for_each_ordered(num_workers, names.into_iter().map(Ok), || (), check, keep)?;
        Ok(found)
    }

    /// Whether `name` is trainio's to delete. For a link that trainio made, that is the link alone.
    pub fn may_delete(&self, name: &str) -> Result<bool> {
        let is_our_link = self.record.links.get(name).is_some_and(|target| {
            link_target(&file_of(self.result, name)).as_ref() == Some(target)
        });
        let is_linked = |folder| link_target(&self.result.join(folder)).is_some();
        Ok(is_our_link && !folders_above(name).any(is_linked)
            || self.condition(name)? == Condition::Unchanged)
    }

    pub fn condition(&self, name: &str) -> Result<Condition> {
        let file = file_of(self.result, name);
        let changed = |how: &str| Ok(Condition::Changed(format!("`{file}` {how}")));
        let Some(&expected) = self.record.files.get(name) else {
            return if file.try_exists()? {
                changed("is not trainio's")
            } else {
                Ok(Condition::Missing)
            };
        };
        if file.is_local() && !file.try_exists()? {
            return Ok(Condition::Missing);
        }
        let now = match if_present(Status::of(&file)) {
            Ok(Some(now)) => now,
            Ok(None) => return Ok(Condition::Missing),
            Err(error) if error.kind() == ErrorKind::BadInput => {
                return changed("is no longer a file");
            }
            Err(error) => return Err(error),
        };
        if now.num_bytes != expected {
            let (found, expected) = (grouped(now.num_bytes), grouped(expected));
            return changed(&format!("has {found} bytes, and was written with {expected}"));
        }
        let is_proven = match (self.record.versions.get(name), self.record.hashes.get(name)) {
            (Some(version), _) if file.version()?.as_ref() == Some(version) => true,
            (_, Some(&hash)) if self.checksums.of(&file, &now)? == hash => true,
            (_, Some(_)) => return changed("has changed since it was written"),
            (_, None) => !self.is_newer_than_record(&file, name)?,
        };
        let mut parts = folders_above(name).chain([name]).filter(|it| !it.is_empty());
        let is_linked = parts.any(|it| link_target(&self.result.join(it)).is_some());
        Ok(if is_proven && !is_linked { Condition::Unchanged } else { Condition::Equivalent })
    }

    fn is_newer_than_record(&self, file: &Location, name: &str) -> Result<bool> {
        let written = |it: &Location| {
            let status = it.local_path().map(status).transpose()?.flatten();
            Ok::<_, Error>(status.and_then(|it| it.modified().ok()))
        };
        let record = written(&Record::location(self.result, !name.is_empty()))?;
        Ok(written(file)?.zip(record).is_some_and(|(file, record)| file > record + COPYING_TIME))
    }

    /// The first file or folder in a local result that is not trainio's to delete.
    pub fn first_foreign(&self) -> Result<Option<String>> {
        let (names, folders) = (self.record.names(), self.record.folders());
        let mut present = Vec::new();
        for folder in [""].into_iter().chain(folders.iter().copied()) {
            for name in names_in(&file_of(self.result, folder))? {
                let name = within(folder, &name);
                let place = self.result.join(&name);
                let is_our_folder =
                    folders.contains(&*name) && place.is_folder() && link_target(&place).is_none();
                if let Some(&name) = names.get(&*name) {
                    present.push(name);
                } else if !is_our_folder && name != format!(".{RECORD}") && !work::is_scratch(&name)
                {
                    return Ok(Some(name));
                }
            }
        }
        for name in present {
            if !self.may_delete(name)? {
                return Ok(Some(name.into()));
            }
        }
        Ok(None)
    }
}

/// Whether there is anything at `result` to lose. Empty folders are not, since a replacement that
/// was undone leaves those that it made.
pub fn is_taken(result: &Location) -> Result<bool> {
    if !result.try_is_folder()? {
        return result.try_exists();
    }
    let has_content =
        |it: &Location| !it.is_local() || link_target(it).is_some() || is_taken(it).unwrap_or(true);
    let names = names_in(result)?;
    Ok(names.iter().any(|name| !work::is_scratch(name) && has_content(&result.join(name))))
}

/// What `result` is to a job with `key`.
pub fn look(result: &Location, key: &Key, checksums: &Checksums<'_>) -> Result<Found> {
    recover(result)?;
    if !is_taken(result)? {
        return Ok(Found::Nothing);
    }
    let record = match Record::read(result) {
        Err(error) if !is_no_record(&error) => return Err(error),
        other => other,
    };
    let recorded = record.as_ref().ok().map(|record| Recorded { result, record, checksums });
    if let Some(refusal) = loading::training_in(result, recorded.as_ref())? {
        return Ok(Found::Trained(refusal));
    }
    let record = match record {
        Ok(record) => record,
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return Ok(Found::Other("it has no record of a finished job".into()));
        }
        Err(error) => return Ok(Found::Other(error.message().into())),
    };
    // The name is only a label, so a source that has moved still gives the same result.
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
