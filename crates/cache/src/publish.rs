//! Moves a result from its work folder to its final path on disk.
//!
//! A new folder appears in one rename. In a folder that exists, only the result's files change, in
//! one [`Replacement`], so the folder keeps its mode, its owner and all other files.

use std::fs;
use std::path::Path;

use serde_json::Value;
use trainio_core::{Error, Result};
use trainio_store::{Location, Replacement, Staged, Versioned};

use crate::checksums::Checksums;
use crate::files::{self, folders_above, if_present, names_in, resolved, status};
use crate::inspect::Recorded;
use crate::loading;
use crate::lookup::{Found, look, not_of_this_job};
use crate::plan::{FolderChanges, ReplacePolicy, in_the_way};
use crate::record::{Record, file_of, link_target};
use crate::work::Work;

pub(crate) struct Publication<'a> {
    /// The result's path as the caller gave it.
    pub output: &'a Location,
    /// `output` with symlinks resolved.
    pub place: &'a Path,
    pub work: &'a mut Work,
    /// The record of the new result in the work folder.
    pub new: &'a Record,
    pub policy: ReplacePolicy<'a>,
    pub sources: &'a [Location],
    pub checksums: &'a Checksums<'a>,
}

/// The bytes of the record at `place`. They change whenever a job publishes another result there.
pub(crate) fn record_text(place: &Path) -> Result<Option<Vec<u8>>> {
    let place = Location::from(place);
    if_present(Record::location(&place, place.try_is_folder()?).read())
}

impl Publication<'_> {
    /// Publishes the result.
    ///
    /// Where locks do not work across machines, another job may have published since this one read
    /// `first_record`. If that job's result is the same, nothing changes and its report is
    /// returned.
    pub(crate) fn run(mut self, first_record: Option<&[u8]>) -> Result<Option<Value>> {
        let (aside, place) = (self.work.aside(), Location::from(self.place));
        aside.local_path().map_or(Ok(()), files::sync)?;
        let is_folder = aside.try_is_folder()?;
        if !(is_folder && self.rename_if_free()?) {
            // Staging the record locks out the jobs on all machines until the files are replaced.
            let was_folder = place.try_is_folder()?;
            let record = Staged::create(&Record::location(&place, was_folder))?;
            if !self.policy.overwrite && record_text(self.place)?.as_deref() != first_record {
                match look(self.output, &self.new.key, self.checksums)? {
                    Found::Nothing => {}
                    Found::Whole(report) => return Ok(Some(report)),
                    _ => {
                        return Err(not_of_this_job(
                            self.output,
                            "another job has just written it",
                        ));
                    }
                }
            }
            let is_there = status(self.place)?.is_some();
            if is_there && !was_folder && !self.policy.overwrite {
                return Err(not_of_this_job(self.output, "it has appeared while this job ran"));
            }
            self.replace(record, is_folder, was_folder)?;
        }
        for (name, &hash) in &self.new.hashes {
            self.checksums.remember(&file_of(self.output, name), hash);
        }
        Ok(None)
    }

    /// Publishes a new folder with one rename. Returns false if the path exists, or if another job
    /// creates it first.
    fn rename_if_free(&self) -> Result<bool> {
        let aside = self.work.aside();
        if status(self.place)?.is_some() {
            return Ok(false);
        } else if link_target(&aside).is_some() {
            return Err(Error::usage(format!(
                "`{}` would be only a link to a folder",
                self.output
            ))
            .with_hint("make a folder at the given path, and put the link inside it"));
        }
        write_record(self.new, &Record::location(&aside, true))?;
        match aside.rename(&self.place.into()) {
            Err(_) if status(self.place)?.is_some() => Ok(false),
            renamed => renamed.map(|()| true),
        }
    }

    fn replace(&mut self, mut record: Staged, is_folder: bool, was_folder: bool) -> Result<()> {
        let (aside, place) = (self.work.aside(), Location::from(self.place));
        let plan = match is_folder && was_folder {
            true => FolderChanges::new(self.output, self.new, self.policy, self.checksums)?,
            false => FolderChanges { old: None, record: self.new.clone(), removed: Vec::new() },
        };
        let written = loading::in_publish_order(self.new.names());
        let clash = match is_folder == was_folder {
            true => self.first_needing_swap(&written, plan.old.as_ref())?,
            false => Some(""),
        };
        if let Some(name) = clash {
            drop(record);
            return self.swap(name);
        }
        self.check_links(&written, &plan.removed)?;

        let mut replacement =
            Replacement::new(&if is_folder { place.clone() } else { place.parent() });
        for name in &plan.removed {
            replacement.remove(&place.join(name));
        }
        for name in written {
            replacement.put(&file_of(&aside, name), &file_of(&place, name));
        }
        record.append(plan.record.to_json()?.as_bytes())?;
        replacement.put_staged(record);
        replacement.commit()?;
        let kept = self.new.folders();
        let emptied =
            plan.old.iter().filter(|_| self.policy.part.is_none()).flat_map(Record::folders);
        for folder in emptied.filter(|it| !kept.contains(it)).rev() {
            let _ = fs::remove_dir(self.place.join(folder));
        }
        self.new.empty_folders.iter().try_for_each(|it| place.join(it).create_folder())
    }

    /// The first name that rules out replacing the result file by file. Such a name changes between
    /// a file and a folder, or is a symlink made by a builder, which must not be followed.
    fn first_needing_swap<'n>(
        &self,
        written: &[&'n str],
        old: Option<&Record>,
    ) -> Result<Option<&'n str>> {
        let place = Location::from(self.place);
        let is_our_link = |name: &str| {
            let target = old.and_then(|old| old.links.get(name));
            target.is_some() && target == link_target(&place.join(name)).as_ref()
        };
        if let Some(link) = written.iter().find(|it| self.new.links.contains_key(**it)) {
            return Ok(Some(link));
        }
        for &name in written.iter().filter(|it| !it.is_empty()) {
            for folder in folders_above(name) {
                let exists = status(&self.place.join(folder))?.is_some();
                if exists && (is_our_link(folder) || !place.join(folder).try_is_folder()?) {
                    return Ok(Some(folder));
                }
            }
            if is_our_link(name)
                || place.join(name).try_is_folder()?
                || place.join(name).is_stream()
            {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }

    /// Replaces the whole result, because `clash` cannot be replaced on its own. Fails if that
    /// would delete a file of the user's.
    fn swap(&mut self, clash: &str) -> Result<()> {
        let (aside, place) = (self.work.aside(), Location::from(self.place));
        let (old, was_folder) = (Record::find(&place)?, place.try_is_folder()?);
        if was_folder {
            let foreign = match &old {
                _ if self.policy.part.is_some() => Some(clash.to_owned()),
                Some(record) => Recorded { result: &place, record, checksums: self.checksums }
                    .first_foreign()?,
                None => names_in(&place)?.into_iter().find(|name| !files::is_scratch(name)),
            };
            if let Some(name) = foreign {
                let clash = file_of(self.output, clash);
                let why = format!("would be lost, because `{clash}` has to be made anew");
                return Err(in_the_way(self.output, &[name], &why));
            }
        }
        if !aside.is_folder() {
            // The new record does not match the old result, so it is safe to write it first.
            write_record(self.new, &Record::location(&place, false))?;
            return self.work.swap();
        }
        write_record(self.new, &Record::location(&aside, true))?;
        let kept = self.new.folders().into_iter().chain(self.new.names());
        for name in kept.filter(|_| was_folder) {
            copy_mode(&file_of(&place, name), &file_of(&aside, name))?;
        }
        self.work.swap()?;
        if !was_folder && old.is_some() {
            Record::location(&place, false).remove()?;
        }
        Ok(())
    }

    /// Files are written through symlinks. This fails if that would overwrite a part of the source,
    /// or would replace only some files of a linked checkpoint that is converted in place.
    fn check_links(&self, written: &[&str], removed: &[String]) -> Result<()> {
        let is_in_place = self.policy.part.is_some_and(|it| it.is_source);
        let removed_link = removed.iter().find(|name| self.place.join(name).is_symlink());
        let sources: Vec<_> =
            self.sources.iter().filter_map(|it| resolved(it.local_path()?).ok()).collect();
        for name in written.iter().filter(|it| !it.is_empty()) {
            let real = resolved(&self.place.join(name))?;
            self.output.join(name).refuse_link_into_hub()?;
            let is_ours =
                |source: &Path| real.starts_with(self.place) && self.place.starts_with(source);
            let victim = if real == self.place.join(name) {
                continue;
            } else if sources.iter().any(|source| real.starts_with(source) && !is_ours(source)) {
                "a part of the source".into()
            } else if let Some(other) = removed_link.filter(|_| is_in_place) {
                format!("a part of the checkpoint there, and not its `{other}`")
            } else {
                continue;
            };
            return Err(Error::usage(format!(
                "cannot write `{}`: it is a link to `{}`, so that would replace {victim}",
                self.output.join(name),
                real.display()
            ))
            .with_hint("name a new folder as the output"));
        }
        Ok(())
    }
}

fn write_record(record: &Record, file: &Location) -> Result<()> {
    file.write(record.to_json()?.as_bytes())
}

/// Gives `to` the mode of `from`, if both are files or both are folders.
fn copy_mode(from: &Location, to: &Location) -> Result<()> {
    let (Some(from), Some(to)) = (from.local_path(), to.local_path()) else { return Ok(()) };
    if let (Ok(old), Some(new)) = (from.metadata(), status(to)?)
        && old.file_type() == new.file_type()
        && old.permissions() != new.permissions()
    {
        fs::set_permissions(to, old.permissions())
            .map_err(|it| Error::io("write", to.display(), it))?;
    }
    Ok(())
}
