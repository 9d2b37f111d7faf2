//! Publishes a folder in object storage, where nothing can be renamed. One file is open at a time.
//!
//! If the folder is empty, files are uploaded under their final names. Before each upload, a marker
//! object in `.trainio-work` notes that trainio wrote the file. If the folder is not empty, files
//! are uploaded below `.trainio-work`, so the old result stays intact. Writing the journal then
//! commits the job: the store copies the files into place, and the record is written last.
//!
//! If the job is killed after writing the journal, the next reader or writer applies the journal.
//! If it is killed before, the next writer deletes what was uploaded.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use trainio_core::{Error, ErrorKind, Progress, Result, Silent, Unit};
use trainio_store::{Location, Staged, Versioned, publish};

use crate::checksums::Checksums;
use crate::files::{LOCK, WORK, if_present, walk};
use crate::inspect::is_taken;
use crate::plan::{FolderChanges, ReplacePolicy, in_the_way};
use crate::record::{Record, is_inside};
use crate::{loading, work};

const JOURNAL: &str = "journal-v1.json";
const MARKS: &str = "uploaded";

/// The steps that remain once every file has been uploaded.
#[derive(Serialize, Deserialize)]
struct Journal {
    /// The writer's own folder in `.trainio-work`, if the new files were uploaded there.
    waiting_in: Option<String>,
    /// The new files, in the order in which they are published.
    written: Vec<String>,
    /// The version of each object that is replaced or deleted. A later version is not deleted.
    old: BTreeMap<String, String>,
    record: Record,
}

fn work_folder(output: &Location) -> Location {
    output.join(format!(".{WORK}"))
}

/// The object's version, or `None` if the object does not exist.
fn version_of(file: &Location) -> Result<Option<String>> {
    Ok(if_present(file.version())?.map(Option::unwrap_or_default))
}

/// Waits for the exclusive lease on `output`, and cleans up after a job that was killed there.
pub(crate) fn take_lease(output: &Location, progress: &dyn Progress) -> Result<Staged> {
    let name = format!("{}.{LOCK}", output.file_name());
    let lease = Staged::create_with_progress(&output.parent().join(name), progress)?;
    if !work_folder(output).try_is_folder()? {
        return Ok(lease);
    }
    let file = work_folder(output).join(JOURNAL);
    match if_present(file.read())? {
        Some(text) => Journal::parse(&text, &file)?.apply(output, progress)?,
        None => undo(output, progress)?,
    }
    Ok(lease)
}

/// Finishes a replacement that was committed, or waits for the job that is finishing it.
pub(crate) fn recover(output: &Location) -> Result<()> {
    if version_of(&work_folder(output).join(JOURNAL))?.is_some() {
        take_lease(output, &Silent).map_err(|it| it.at(format!("`{output}` is half replaced")))?;
    }
    Ok(())
}

/// Deletes the files that a killed job uploaded, except those that have changed since.
fn undo(output: &Location, progress: &dyn Progress) -> Result<()> {
    let marks = if_present(walk(&work_folder(output).join(MARKS), &|_| true))?;
    for (name, mark) in marks.into_iter().flatten() {
        let target = output.join(&name);
        // Delete the lease of the file that was being uploaded, which also aborts that upload.
        target.parent().join(format!(".{}.lock", target.file_name())).remove_file()?;
        if let Some(file) = if_present(target.open())?
            && file.fingerprint(progress)?.to_string().as_bytes() == mark.read()?
        {
            target.remove_file()?;
        }
    }
    work_folder(output).remove()
}

impl Journal {
    fn parse(text: &[u8], file: &Location) -> Result<Self> {
        let journal = serde_json::from_slice::<Self>(text).ok().filter(|it| {
            it.written.iter().chain(it.old.keys()).chain(&it.waiting_in).all(|name| is_inside(name))
        });
        journal.ok_or_else(|| Error::bad_input(format!("`{file}` is not a journal of trainio's")))
    }

    /// Moves the new files into place. Every step is idempotent, so this can run again after a
    /// kill.
    fn apply(mut self, output: &Location, progress: &dyn Progress) -> Result<()> {
        let work = work_folder(output);
        let waiting = self.waiting_in.as_ref().map(|folder| work.join(folder));
        let is_old = |name: &str| {
            let now = version_of(&output.join(name))?;
            Ok::<_, Error>(now.is_some() && now.as_ref() == self.old.get(name))
        };
        let mut copies = Vec::new();
        for (name, folder) in self.written.iter().flat_map(|name| Some(name).zip(waiting.as_ref()))
        {
            if version_of(&folder.join(name))?.is_some() {
                copies.push((name, folder.join(name)));
            } else if version_of(&output.join(name))?.is_none() || is_old(name)? {
                // Someone has deleted the uploaded file. Continuing would destroy the old result
                // without completing the new one.
                work.remove()?;
                let message = format!("cannot write `{output}`: the upload of `{name}` is gone");
                return Err(Error::new(ErrorKind::Io, message).with_hint("run again"));
            }
        }
        // All old files are deleted before any new one is copied, so other programs never see a
        // mix.
        let record = Record::location(output, true);
        record.remove_file()?;
        for name in loading::in_publish_order(self.old.keys().map(String::as_str)).into_iter().rev()
        {
            let is_copied = self.written.iter().any(|it| it == name)
                && !copies.iter().any(|(copy, _)| *copy == name);
            if !is_copied && is_old(name)? {
                output.join(name).remove_file()?;
            }
        }
        for (name, copy) in copies {
            if version_of(&output.join(name))?.is_none() {
                copy.copy_to(&output.join(name))?;
                let version = version_of(&output.join(name))?.filter(|it| !it.is_empty());
                self.record.versions.extend(version.map(|it| (name.clone(), it)));
            }
            progress.advance(0)?;
        }
        record.write(self.record.to_json()?.as_bytes())?;
        // The markers are deleted first, because markers without a journal would make the next
        // writer undo the job.
        work.join(MARKS).remove()?;
        work.join(JOURNAL).remove_file()?;
        work.remove()
    }
}

/// An upload of a folder. Dropping it before it is finished deletes what was uploaded.
pub(crate) struct Upload {
    output: Location,
    waiting_in: Option<String>,
    /// The files that were uploaded under their final names, with their versions.
    placed: BTreeMap<String, Option<String>>,
    needs_undoing: bool,
}

impl Upload {
    /// Starts an upload. The caller must hold the lease from [`take_lease`].
    pub(crate) fn begin(output: &Location) -> Result<Self> {
        let waiting_in = is_taken(output)?.then(work::token);
        Ok(Self {
            output: output.clone(),
            waiting_in,
            placed: BTreeMap::new(),
            needs_undoing: true,
        })
    }

    pub(crate) fn create(&self, name: &str, progress: &dyn Progress) -> Result<Staged> {
        if self.waiting_in.is_none() {
            // The marker gets the file's hash later. Until then it only lets `undo` find the file's
            // lease.
            work_folder(&self.output).join(MARKS).join(name).write(b"")?;
        }
        let folder = self.waiting_in.as_ref().map(|it| work_folder(&self.output).join(it));
        Staged::create_with_progress(&folder.as_ref().unwrap_or(&self.output).join(name), progress)
    }

    pub(crate) fn add(&mut self, name: &str, file: Staged) -> Result<()> {
        if self.waiting_in.is_some() {
            return publish([file]);
        }
        let hash = file.fingerprint();
        work_folder(&self.output).join(MARKS).join(name).write(hash.to_string().as_bytes())?;
        self.placed.insert(name.into(), None);
        publish([file])?;
        self.placed.insert(name.into(), self.output.join(name).version()?);
        Ok(())
    }

    /// Publishes the files that were added, which `new` describes.
    pub(crate) fn finish(
        mut self,
        new: &Record,
        policy: ReplacePolicy<'_>,
        checksums: &Checksums<'_>,
        progress: &dyn Progress,
    ) -> Result<()> {
        let written = loading::in_publish_order(new.names());
        let (mut record, mut old) = (new.clone(), BTreeMap::new());
        if self.waiting_in.is_some() {
            let plan = FolderChanges::new(&self.output, new, policy, checksums)?;
            for name in written.iter().copied().chain(plan.removed.iter().map(String::as_str)) {
                old.extend(version_of(&self.output.join(name))?.map(|it| (name.to_owned(), it)));
            }
            record = plan.record;
        }
        let versions =
            self.placed.iter().filter_map(|(name, it)| Some((name.clone(), it.clone()?)));
        record.versions.extend(versions);
        let written = written.into_iter().map(String::from).collect();
        let journal = Journal { waiting_in: self.waiting_in.clone(), written, old, record };
        let text = serde_json::to_vec(&journal).map_err(|it| Error::bad_input(it.to_string()))?;
        // A write that reports failure may still have reached the store. So from here on, the next
        // job finishes or undoes the upload, depending on whether the journal exists.
        self.needs_undoing = false;
        work_folder(&self.output).join(JOURNAL).write(&text)?;
        journal.apply(&self.output, progress)
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if self.needs_undoing {
            let work = work_folder(&self.output);
            let own = work.join(self.waiting_in.as_deref().unwrap_or(MARKS));
            let placed =
                self.placed.keys().try_for_each(|name| self.output.join(name).remove_file());
            let _ = placed.and_then(|()| own.remove());
        }
    }
}

/// Uploads the local file or folder `aside`, which `record` describes, as `output`.
pub(crate) fn send(
    aside: &Location,
    output: &Location,
    record: &Record,
    policy: ReplacePolicy<'_>,
    checksums: &Checksums<'_>,
    progress: &dyn Progress,
) -> Result<()> {
    // A symlink is uploaded as the content of its target, and object storage has no empty folders.
    let record =
        Record { links: BTreeMap::new(), empty_folders: Default::default(), ..record.clone() };
    progress.begin("uploading", Some(record.files.values().sum()), Unit::Bytes);
    let copy = |from: &Location, mut to: Staged| {
        const BLOCK_BYTES: u64 = 1 << 20;
        let source = from.open()?;
        for start in (0..source.num_bytes()).step_by(BLOCK_BYTES as usize) {
            let block = source.read_range(start..source.num_bytes().min(start + BLOCK_BYTES))?;
            to.append(&block)?;
            progress.advance(block.len() as u64)?;
        }
        Ok::<_, Error>(to)
    };
    let was_file = version_of(output)?.is_some();
    if aside.is_folder() && !was_file {
        let mut upload = Upload::begin(output)?;
        for name in loading::in_publish_order(record.names()) {
            upload.add(name, copy(&aside.join(name), upload.create(name, progress)?)?)?;
        }
        return upload.finish(&record, policy, checksums, progress);
    } else if aside.is_folder() || !was_file && is_taken(output)? {
        let why = "would have to change between a file and a folder";
        return Err(in_the_way(output, &[output.file_name()], why));
    }
    let mut beside = Staged::create(&Record::location(output, false))?;
    beside.append(record.to_json()?.as_bytes())?;
    publish([copy(aside, Staged::create(output)?)?, beside])
}
