//! Compares a result's files with its record.
//!
//! This decides both whether a result is served and whether a file may be deleted.

use std::time::Duration;

use trainio_core::display::grouped;
use trainio_core::parallel::{for_each_ordered, num_workers};
use trainio_core::{Error, ErrorKind, Result};
use trainio_store::Location;

use crate::checksums::Checksums;
use crate::files::{RECORD, folders_above, if_present, is_scratch, names_in, status, within};
use crate::identity::Status;
use crate::record::{Record, file_of, link_target};

/// How much newer than its record a file may be and still count as unchanged. Copying a small
/// result can give its files slightly later timestamps than the record.
const COPYING_TIME: Duration = Duration::from_secs(10);

/// The current condition of a file that the record lists.
#[derive(PartialEq, Eq)]
pub(crate) enum Condition {
    /// The file is as trainio wrote it. Only such a file is ever deleted.
    Unchanged,
    /// The file may be served, but not deleted. Either the user has replaced it or a parent folder
    /// with a symlink, or the record has no hash for it and the file is newer than the record.
    Equivalent,
    Missing,
    /// The file has changed. The text says how.
    Changed(String),
}

/// A result with its record.
pub(crate) struct Recorded<'a> {
    pub result: &'a Location,
    pub record: &'a Record,
    pub checksums: &'a Checksums<'a>,
}

impl Recorded<'_> {
    /// The condition of each of `names`, in their order.
    pub(crate) fn conditions<'n>(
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

    /// Whether trainio may delete `name`. For a symlink that trainio made, this covers the link and
    /// not its target.
    pub(crate) fn may_delete(&self, name: &str) -> Result<bool> {
        let is_our_link = self.record.links.get(name).is_some_and(|target| {
            link_target(&file_of(self.result, name)).as_ref() == Some(target)
        });
        let is_linked = |folder| link_target(&self.result.join(folder)).is_some();
        Ok(is_our_link && !folders_above(name).any(is_linked)
            || self.condition(name)? == Condition::Unchanged)
    }

    pub(crate) fn condition(&self, name: &str) -> Result<Condition> {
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

    /// The first file or folder in a local result that trainio did not write, or that has changed.
    pub(crate) fn first_foreign(&self) -> Result<Option<String>> {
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
                } else if !is_our_folder && name != format!(".{RECORD}") && !is_scratch(&name) {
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

/// Whether `result` holds any data. Empty folders do not count, because a replacement that was
/// rolled back leaves behind the folders that it made.
pub(crate) fn is_taken(result: &Location) -> Result<bool> {
    if !result.try_is_folder()? {
        return result.try_exists();
    }
    let has_content =
        |it: &Location| !it.is_local() || link_target(it).is_some() || is_taken(it).unwrap_or(true);
    let names = names_in(result)?;
    Ok(names.iter().any(|name| !is_scratch(name) && has_content(&result.join(name))))
}
