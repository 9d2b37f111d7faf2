//! The record (manifest) of a finished result: the key that it was built for, and the files that
//! trainio wrote for it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use trainio_core::parallel::{for_each_ordered, num_workers};
use trainio_core::{Error, ErrorKind, Progress, Result};
use trainio_store::{Fingerprint, Location, Versioned};

use crate::Key;
use crate::checksums::Checksums;
use crate::files::{RECORD, folders_above, names_in, resolved, walk, within};
use crate::identity::Status;

/// A result's manifest. File names are relative to the result. If the result is a single file, that
/// file's name is the empty string.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    pub key: Key,
    /// The size of each file, with links followed.
    pub files: BTreeMap<String, u64>,
    /// The hash of each file. Records from release 0.1.0 lack this field and the next three.
    #[serde(default)]
    pub hashes: BTreeMap<String, Fingerprint>,
    /// The version of each object in object storage, so that it can be checked without a download.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub versions: BTreeMap<String, String>,
    /// The symlinks that the builder made, each with its target. The targets are never deleted.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub links: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub empty_folders: BTreeSet<String>,
    pub report: Value,
}

impl Versioned for Record {
    const FORMAT: &'static str = "trainio.result";
    const VERSION: u32 = 1;
}

impl Record {
    /// A record of no files.
    pub(crate) fn new(key: Key, report: Value) -> Self {
        let (files, hashes, versions, links, empty_folders) = Default::default();
        Self { key, files, hashes, versions, links, empty_folders, report }
    }

    /// The path of a result's record. A folder holds its record, so that one rename publishes both.
    /// The record of a single file is beside that file.
    pub(crate) fn location(result: &Location, is_folder: bool) -> Location {
        if is_folder {
            return result.join(format!(".{RECORD}"));
        }
        let real = result.local_path().and_then(|it| resolved(it).ok());
        let file = real.map_or_else(|| result.clone(), Location::from);
        file.parent().join(format!(".{}.{RECORD}", file.file_name()))
    }

    /// Makes the record of everything that a builder has written at the local path `aside`.
    pub(crate) fn describe(
        aside: &Location,
        key: Key,
        report: Value,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let (mut record, is_folder) = (Self::new(key, report), aside.is_folder());
        let mut files = match is_folder {
            true => walk(aside, &|_| true)?,
            false => vec![(String::new(), aside.clone())],
        };
        // The builder may have used trainio to make the folder. That inner record is not part of
        // the result.
        files.retain(|(_, file)| *file != Self::location(aside, true));
        record.add_links_and_folders(aside, "")?;
        let checksums = Checksums::new(None, progress);
        let measure = |(): &mut (), (name, file): (String, Location)| {
            let status = Status::of(&file)?;
            Ok((name, status.num_bytes, checksums.of(&file, &status)?))
        };
        let keep = |(name, num_bytes, hash): (String, _, _)| {
            record.add(&name, num_bytes, hash);
            Ok(())
        };
        for_each_ordered(num_workers(None)?, files.into_iter().map(Ok), || (), measure, keep)?;
        Ok(record)
    }

    fn add_links_and_folders(&mut self, aside: &Location, name: &str) -> Result<()> {
        let place = file_of(aside, name);
        if let Some(target) = link_target(&place) {
            self.links.insert(name.into(), target);
        } else if place.is_folder() {
            let inside = names_in(&place)?;
            self.empty_folders.extend((inside.is_empty() && !name.is_empty()).then(|| name.into()));
            inside
                .iter()
                .try_for_each(|it| self.add_links_and_folders(aside, &within(name, it)))?;
        }
        Ok(())
    }

    pub(crate) fn add(&mut self, name: &str, num_bytes: u64, hash: Fingerprint) {
        self.files.insert(name.into(), num_bytes);
        self.hashes.insert(name.into(), hash);
    }

    /// Copies the entries for `name` from the record `old`.
    pub(crate) fn inherit(&mut self, old: &Self, name: &str) {
        fn copy<T: Clone>(from: &BTreeMap<String, T>, to: &mut BTreeMap<String, T>, name: &str) {
            to.extend(from.get(name).map(|value| (name.to_owned(), value.clone())));
        }
        copy(&old.files, &mut self.files, name);
        copy(&old.hashes, &mut self.hashes, name);
        copy(&old.versions, &mut self.versions, name);
        copy(&old.links, &mut self.links, name);
    }

    /// The files and links that were written, without the files inside a linked folder.
    pub(crate) fn names(&self) -> BTreeSet<&str> {
        let is_direct = |name: &&str| !folders_above(name).any(|it| self.links.contains_key(it));
        self.files.keys().chain(self.links.keys()).map(String::as_str).filter(is_direct).collect()
    }

    /// The folders that were made inside the result.
    pub(crate) fn folders(&self) -> BTreeSet<&str> {
        let empty = self.empty_folders.iter().map(String::as_str);
        let above = self.names().into_iter().chain(empty.clone()).flat_map(folders_above);
        above.chain(empty).collect()
    }

    pub(crate) fn read(result: &Location) -> Result<Self> {
        let is_folder = result.try_is_folder()?;
        Self::from_json(&Self::location(result, is_folder).read()?)?.checked(is_folder)
    }

    /// Reads the record, or returns `None` if it is missing or invalid. A disk or network failure
    /// is an error.
    pub(crate) fn find(result: &Location) -> Result<Option<Self>> {
        match Self::read(result) {
            Err(error) if is_no_record(&error) => Ok(None),
            other => other.map(Some),
        }
    }

    /// Fails if a name in the record points outside the result, as `../x` does. A record may come
    /// from a download, and must not make trainio delete other files.
    pub(crate) fn checked(self, is_folder: bool) -> Result<Self> {
        let mut names = self.files.keys().chain(self.links.keys()).chain(&self.empty_folders);
        match names.find(|name| !(is_inside(name) || !is_folder && name.is_empty())) {
            Some(name) => Err(Error::bad_input(format!(
                "not a valid `{}` record: `{name}` is outside the result",
                Self::FORMAT
            ))),
            None => Ok(self),
        }
    }
}

/// Whether a relative name stays inside its folder.
pub(crate) fn is_inside(name: &str) -> bool {
    name.split('/').all(|part| !["", ".", ".."].contains(&part))
}

/// Whether this error from [`Record::read`] means that the record is missing or invalid, rather
/// than that I/O failed.
pub(crate) fn is_no_record(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::BadInput | ErrorKind::Unsupported)
}

/// The file of a result that the record calls `name`.
pub(crate) fn file_of(result: &Location, name: &str) -> Location {
    if name.is_empty() { result.clone() } else { result.join(name) }
}

/// What `place` points to, if it is a link.
pub(crate) fn link_target(place: &Location) -> Option<String> {
    Some(place.local_path()?.read_link().ok()?.to_string_lossy().into_owned())
}
