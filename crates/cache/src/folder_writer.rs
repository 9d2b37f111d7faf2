//! Writes a set of files into a folder that may hold others, as `convert` does.

use serde_json::{Value, json};
use trainio_core::{Error, Progress, Result};
use trainio_store::{Fingerprint, Location, Staged, publish};

use crate::checksums::Checksums;
use crate::inspect::Recorded;
use crate::output::local_path_for;
use crate::plan::ReplacePolicy;
use crate::record::Record;
use crate::upload::Upload;
use crate::{Build, BuildOptions, Cache, Key, Superseded};

/// Writes files into a folder while holding its lock. The files appear together when the writer is
/// finished, and are recorded as written by trainio. One file is open at a time. For object
/// storage, no file is kept on local disk.
pub struct FolderWriter {
    // Fields are dropped in this order, so an unfinished write is undone before the lock is
    // released.
    current: Option<(String, Staged)>,
    upload: Option<Upload>,
    written: Record,
    build: Build,
}

impl FolderWriter {
    /// Waits for the folder's lock. Nothing is written until the first file is created, so the
    /// caller can first inspect the folder while other jobs are locked out.
    pub fn begin(
        folder: &Location,
        options: &BuildOptions,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let mut build = Build::begin(
            folder,
            local_path_for(folder)?,
            options,
            Cache::standard().ok(),
            progress,
        )?;
        build.lock.removes_file = true;
        let written = Record::new(Key::new("converted"), Value::Null);
        Ok(Self { upload: None, written, current: None, build })
    }

    /// Whether the folder has a file of this name that trainio did not write, or that has changed.
    pub fn has_foreign(&self, name: &str, progress: &dyn Progress) -> Result<bool> {
        let result = &self.build.output;
        if !result.join(name).try_exists()? {
            return Ok(false);
        }
        let Some(record) = Record::find(result)? else { return Ok(true) };
        let checksums = &Checksums::new(self.build.hash_cache.as_ref(), progress);
        let recorded = Recorded { result, record: &record, checksums };
        Ok(!recorded.may_delete(name)?)
    }

    /// Closes the previous file, and starts a new one with this relative name.
    pub fn create(&mut self, name: &str, progress: &dyn Progress) -> Result<&mut Staged> {
        self.close_file()?;
        let Build { output, work, .. } = &mut self.build;
        if self.written.files.contains_key(name) {
            return Err(Error::usage(format!("two files would both be `{}`", output.join(name))));
        } else if !output.is_local() && self.upload.is_none() {
            self.upload = Some(Upload::begin(output)?);
        }
        let file = match &self.upload {
            Some(upload) => upload.create(name, progress)?,
            None => work.open().and_then(|()| Staged::create(&work.aside().join(name)))?,
        };
        Ok(&mut self.current.insert((name.into(), file)).1)
    }

    /// The size of a file that has been created.
    pub fn num_bytes(&self, name: &str) -> Option<u64> {
        let current = self.current.as_ref().filter(|(current, _)| current == name);
        current.map(|(_, file)| file.num_bytes()).or(self.written.files.get(name).copied())
    }

    fn close_file(&mut self) -> Result<()> {
        let Some((name, file)) = self.current.take() else { return Ok(()) };
        self.written.add(&name, file.num_bytes(), file.fingerprint());
        match &mut self.upload {
            Some(upload) => upload.add(&name, file),
            None => publish([file]),
        }
    }

    /// Publishes the files, and deletes those of the `superseded` files that trainio may delete.
    pub fn finish(mut self, superseded: &Superseded, progress: &dyn Progress) -> Result<()> {
        self.close_file()?;
        let content = Fingerprint::of_json(&json!(self.written.hashes));
        self.written.key = self.written.key.clone().with("converted", content.to_string());
        let policy =
            ReplacePolicy { overwrite: self.build.options.overwrite, part: Some(superseded) };
        match self.upload.take() {
            Some(upload) => {
                let checksums = &Checksums::new(self.build.hash_cache.as_ref(), progress);
                upload.finish(&self.written, policy, checksums, progress)
            }
            None => self.build.publish(&self.written, policy, progress).map(drop),
        }
    }
}
