//! Decides what publishing into an existing folder replaces, deletes, keeps or refuses.
//!
//! The rules are the same on disk and in object storage. A file is deleted only if the old record
//! lists it and it is unchanged, or if it is the source of a conversion in place.

use std::collections::BTreeSet;

use trainio_core::display::names;
use trainio_core::{Error, ErrorKind, Result};
use trainio_store::Location;

use crate::checksums::Checksums;
use crate::inspect::{Condition, Recorded};
use crate::loading;
use crate::record::Record;

/// The files in a folder that a [`FolderWriter`](crate::FolderWriter) replaces, by relative name.
#[derive(Clone, Debug, Default)]
pub struct Superseded {
    /// The files of the checkpoint that is there. Those that trainio wrote are deleted.
    pub files: Vec<String>,
    /// Whether that checkpoint is the job's source. If so, its files are deleted even if trainio
    /// did not write them.
    pub is_source: bool,
    /// Whether the config and tokenizer that trainio wrote for that checkpoint are deleted too.
    pub has_companions: bool,
}

/// What a job may replace.
#[derive(Clone, Copy)]
pub(crate) struct ReplacePolicy<'a> {
    pub overwrite: bool,
    /// The part of the folder that the job replaces, or `None` if it replaces the whole earlier
    /// result.
    pub part: Option<&'a Superseded>,
}

/// The changes to a folder other than writing the new files.
pub(crate) struct FolderChanges {
    pub old: Option<Record>,
    /// The record that the folder will have afterwards.
    pub record: Record,
    pub removed: Vec<String>,
}

impl FolderChanges {
    pub(crate) fn new(
        result: &Location,
        new: &Record,
        policy: ReplacePolicy<'_>,
        checksums: &Checksums<'_>,
    ) -> Result<Self> {
        let old = Record::find(result)?;
        let recorded = old.as_ref().map(|record| Recorded { result, record, checksums });
        if policy.part.is_none() {
            loading::refusal_if_training_run(result, recorded.as_ref())?.map_or(Ok(()), Err)?;
        }
        let (written, mut record) = (new.names(), new.clone());
        if !policy.overwrite {
            let as_new = Recorded { result, record: new, checksums };
            for (name, condition) in as_new.conditions(written.iter().copied())? {
                let is_repair = |old: &Recorded<'_>| {
                    Ok::<_, Error>(policy.part.is_none() && old.may_delete(name)?)
                };
                if matches!(condition, Condition::Changed(_))
                    && !recorded.as_ref().map_or(Ok(false), is_repair)?
                {
                    return Err(Error::exists(result, format!("has another `{name}`")));
                }
                // The user's file is not recorded as written by trainio just because it has the
                // same bytes as the new one.
                if policy.part.is_some()
                    && condition != Condition::Missing
                    && !recorded.as_ref().map_or(Ok(false), |old| old.may_delete(name))?
                {
                    record.files.remove(name);
                    record.hashes.remove(name);
                }
            }
        }

        let is_in_place = policy.overwrite && policy.part.is_some_and(|it| it.is_source);
        let sources = policy.part.iter().filter(|_| is_in_place).flat_map(|it| &it.files);
        let mut removed: BTreeSet<_> =
            sources.map(String::as_str).filter(|it| !written.contains(it)).collect();
        if let Some(old) = &recorded {
            for name in old.record.names().into_iter().filter(|it| !written.contains(it)) {
                if removed.contains(name) {
                    continue;
                } else if !policy.supersedes(name) {
                    record.inherit(old.record, name);
                } else if old.may_delete(name)? {
                    removed.insert(name);
                }
            }
        }
        let mut conflicts = loading::conflicting_weights(result, &written, is_in_place)?;
        conflicts.retain(|name| !removed.contains(name.as_str()));
        if !conflicts.is_empty() {
            let why = "would be left beside the new weights, and could be loaded in their place";
            return Err(in_the_way(result, &conflicts, why));
        }
        let mut conflicts = loading::leftover_settings(result, &written, is_in_place)?;
        conflicts.retain(|name| !removed.contains(name.as_str()));
        if !conflicts.is_empty() {
            let why =
                "would be left beside the new model, and would change its tokens or its replies";
            return Err(in_the_way(result, &conflicts, why));
        }
        let removed = loading::in_publish_order(removed).into_iter().map(String::from).collect();
        Ok(Self { old, record, removed })
    }
}

impl ReplacePolicy<'_> {
    /// Whether the new result makes this file of the earlier result obsolete.
    fn supersedes(self, name: &str) -> bool {
        self.part.is_none_or(|part| {
            let is_companion = part.has_companions && loading::is_companion(name);
            self.overwrite && (is_companion || part.files.iter().any(|it| it == name))
        })
    }
}

/// The error that says that `result` cannot be written while `files` are in it.
pub(crate) fn in_the_way(result: &Location, files: &[String], why: &str) -> Error {
    Error::new(ErrorKind::Exists, format!("cannot write `{result}`: {} {why}", names(files)))
        .with_hint(
            "trainio deletes only files that it wrote and that have not changed; move or delete \
             these yourself, or choose another output",
        )
}
