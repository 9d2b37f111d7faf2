//! Staging and publishing in object stores, which cannot rename.
//!
//! A single object appears atomically, with the request that puts it or completes its upload. Until
//! then its bytes are invisible parts in the store, or wait in a partial file in the cache. A lease
//! keeps other writers away. The files of a set are committed in the same order as local ones, so
//! the entry file, which readers open first, comes last.

use std::fs;
use std::io::{Seek, Write};

use bytes::Bytes;
use trainio_core::{Error, Result};

use super::handle::MAX_COPY_BYTES;
use super::replace::{self, Journal, Member, Replaced, backup_of, restore};
use super::{Handle, Upload, spool_folder, wait};
use crate::held_locks::Committing;
use crate::local::{Access, folder_of, sync_folder};
use crate::staged::not_a_file;
use crate::{Fingerprint, Location, Staged, Waiting};

/// The local name under which a remote target is staged. It is the same for every process on this
/// machine.
pub(crate) fn spool(location: &Location) -> Result<Location> {
    let target = Handle::new(location)?;
    if target.is_web() {
        return Err(Error::usage(format!(
            "cannot write `{location}`: over HTTP, trainio only reads"
        ))
        .with_hint("give a local path, or an s3, gs or az URL"));
    } else if target.is_root() || location.to_string().ends_with('/') {
        return Err(not_a_file(location));
    }
    let name = Fingerprint::of(location.identity().as_bytes());
    Ok(spool_folder()?.join(name.to_string()))
}

/// Waits for the lease on the target of `file`, and finishes what a killed writer left there.
pub(crate) fn begin_upload(file: &mut Staged, waiting: &mut Waiting<'_>) -> Result<()> {
    let spool = Location::from(file.destination.as_path());
    file.upload = Some(Upload::begin(Handle::new(file.target())?, &spool, waiting)?.into());
    replace::finish(file.target())
}

impl Staged {
    /// Appends `bytes`, and uploads each part once it is full. The partial file holds only the part
    /// that is being filled.
    pub(crate) fn append_streamed(&mut self, mut bytes: &[u8]) -> Result<()> {
        while let Some(upload) = self.upload.as_ref().filter(|_| !bytes.is_empty()) {
            let room = upload.part_bytes().saturating_sub(self.num_bytes - upload.num_sent_bytes);
            if room == 0 {
                self.send_spooled()?;
                self.with_writer(|it| it.get_ref().set_len(0).and_then(|()| it.rewind()))?;
                continue;
            }
            let (now, later) = bytes.split_at(bytes.len().min(room as usize));
            self.with_writer(|writer| writer.write_all(now))?;
            self.hasher.update(now);
            self.num_bytes += now.len() as u64;
            bytes = later;
        }
        Ok(())
    }

    /// Keeps all bytes on this machine from now on.
    pub(crate) fn stop_streaming(&mut self) -> Result<()> {
        match &mut self.upload {
            Some(upload) if upload.num_sent_bytes > 0 => Err(Error::unsupported(format!(
                "the start of `{}` has been uploaded, and cannot be read back or saved",
                self.target()
            ))),
            upload => {
                upload.iter_mut().for_each(|upload| upload.is_streamed = false);
                Ok(())
            }
        }
    }

    fn send_spooled(&mut self) -> Result<()> {
        let (spooled, mut start) = (self.spooled()?, 0);
        while let Some(upload) = self.upload.as_mut().filter(|_| start < spooled.num_bytes()) {
            let end = spooled.num_bytes().min(start + upload.part_bytes());
            upload.send(spooled.read_range(start..end)?.into())?;
            start = end;
        }
        Ok(())
    }

    /// Does all the work that readers cannot see yet. The upload of an entry file is put off if
    /// deleting the old object would discard the uploaded parts.
    fn prepare(&mut self, is_entry: bool) -> Result<()> {
        self.upload.iter_mut().for_each(|upload| upload.fit(self.num_bytes));
        let Some(upload) = &self.upload else { return self.sync().and_then(|()| self.confirm()) };
        let waits = is_entry && upload.num_sent_bytes == 0 && upload.is_lost_with_object();
        if self.num_bytes > upload.part_bytes() && !waits {
            self.send_spooled()?;
        }
        self.close()
    }

    /// Whether the old object can be deleted before this file replaces it.
    fn may_delete_old(&self) -> bool {
        self.upload.as_ref().is_none_or(|it| it.num_sent_bytes == 0 || !it.is_lost_with_object())
    }

    /// Describes this file for the journal. Even a small file is sent as a multipart upload, so
    /// that another process could complete it.
    fn as_member(&mut self, old: &OldFile) -> Result<Option<Member>> {
        if self.upload.as_ref().is_some_and(|it| it.num_sent_bytes == 0) {
            self.send_spooled()?;
            self.close()?;
        }
        let (num_bytes, content) = (self.num_bytes, self.fingerprint());
        let Some((upload, (_, key))) = self.upload.as_mut().zip(old.target.remote()) else {
            return Ok(None);
        };
        Ok(Some(Member {
            key: key.to_string_lossy().into(),
            is_entry: old.is_entry,
            old_version: old.version.clone(),
            num_bytes,
            content,
            upload: upload.sent_parts()?,
        }))
    }

    /// Publishes a local member of a set that also has remote ones.
    fn rename(&self) -> std::io::Result<()> {
        Access::at(&self.destination)?.map_or(Ok(()), |access| access.give(self.partial()))?;
        fs::rename(self.partial(), &self.destination)?;
        sync_folder(folder_of(&self.destination));
        Ok(())
    }

    fn commit(&mut self) -> Result<()> {
        let Some(upload) = &self.upload else {
            return self.rename().map_err(|cause| Error::io("publish", self.target(), cause));
        };
        let only_part = match upload.num_sent_bytes {
            0 if self.num_bytes > upload.part_bytes() => {
                self.send_spooled().map(|()| Bytes::new())?
            }
            0 => self.spooled()?.read_range(0..self.num_bytes)?.into(),
            _ => Bytes::new(),
        };
        self.close()?;
        let content = self.fingerprint();
        self.upload.iter_mut().try_for_each(|upload| upload.commit(only_part.clone(), content))
    }
}

/// The part of `publish_together` for sets in which some files are remote.
pub(crate) fn publish(mut files: Vec<Staged>, entries: Vec<Staged>) -> Result<()> {
    let num_others = files.len();
    files.extend(entries);
    files
        .iter_mut()
        .enumerate()
        .try_for_each(|(number, file)| file.prepare(number >= num_others))?;
    // A single object is replaced in one request, and needs no backup.
    let members = files.iter().enumerate().filter(|_| files.len() > 1);
    let olds = members.map(|(number, file)| {
        let local = Location::from(file.destination.as_path());
        OldFile::find(
            if file.upload.is_some() { file.target() } else { &local },
            number >= num_others,
        )
    });
    let olds = olds.collect::<Result<Vec<_>>>()?;
    let journal = journal_of(&mut files, &olds)?;
    let remove_journal = || journal.iter().try_for_each(|it| it.remove(&olds[0].target));
    let ready = (olds.iter().try_for_each(OldFile::back_up))
        .and_then(|()| journal.iter().try_for_each(|it| it.store(&olds[0].target)));

    let committing = Committing::begin();
    // After a kill, the next command needs the uploads that the journal names.
    uploads(&files).for_each(|it| it.set_aborted_with_lease(journal.is_none()));
    let ready = ready.and_then(|()| uploads(&files).try_for_each(Upload::confirm));
    let is_begun = ready.is_ok();
    let old_entries = olds
        .iter()
        .zip(&files)
        .filter(|(old, file)| old.is_entry && old.existed && file.may_delete_old());
    let old_entries: Vec<_> = old_entries.map(|(old, _)| &old.target).rev().collect();
    let committed = ready
        .and_then(|()| old_entries.into_iter().try_for_each(Location::remove_file))
        .and_then(|()| files.iter_mut().try_for_each(Staged::commit));
    if let Err(error) = committed {
        // If the journal cannot be removed, the next command finishes the work instead.
        if remove_journal().is_ok() || !is_begun {
            uploads(&files).for_each(|it| it.set_aborted_with_lease(true));
            // If the rollback fails, the set has no entry file, and the backups stay for the user.
            let _ = if is_begun {
                roll_back(&olds)
            } else {
                olds.iter().try_for_each(OldFile::delete_backup)
            };
        }
        return Err(error);
    }
    drop(committing);
    files.iter_mut().try_for_each(|file| file.set_kept(false))?;
    olds.iter().try_for_each(OldFile::delete_backup)?;
    remove_journal()
}

fn uploads(files: &[Staged]) -> impl Iterator<Item = &Upload> {
    files.iter().filter_map(|file| file.upload.as_deref())
}

/// The journal that lets the next command finish this replacement. A new set needs none. A set
/// cannot have one if it spans buckets, if an old object has no ETag, if deleting the old entry
/// file would discard uploaded parts, or if the store has no leases, without which a reader cannot
/// tell a live writer from a dead one.
fn journal_of(files: &mut [Staged], olds: &[OldFile]) -> Result<Option<Journal>> {
    let bucket_of = |old: &OldFile| old.target.with_path("".into());
    if !olds.iter().any(|old| old.is_entry && old.existed)
        || olds.iter().any(|old| old.existed && old.version.is_none())
        || olds.iter().any(|old| bucket_of(old) != bucket_of(&olds[0]))
        || uploads(files).any(Upload::is_lost_with_object)
        || Handle::new(&olds[0].target).is_ok_and(|it| !it.has_leases())
    {
        return Ok(None);
    }
    let members = files.iter_mut().zip(olds).map(|(file, old)| file.as_member(old));
    Ok(members.collect::<Result<Option<_>>>()?.map(|files| Journal { files }))
}

/// The file or object that a member of a set replaces.
struct OldFile {
    target: Location,
    is_entry: bool,
    existed: bool,
    version: Option<String>,
    has_backup: bool,
}

impl OldFile {
    fn find(target: &Location, is_entry: bool) -> Result<Self> {
        let (num_bytes, version) = match target.is_local() {
            true if target.try_exists()? => (Some(target.open()?.num_bytes()), None),
            true => (None, None),
            false => {
                let status = wait(Handle::new(target)?.status())?;
                (status.as_ref().map(|it| it.num_bytes), status.and_then(|it| it.version))
            }
        };
        // The store cannot copy a larger object, so its backup would pass through this machine.
        let has_backup = num_bytes.is_some_and(|it| is_entry || it <= MAX_COPY_BYTES);
        Ok(Self {
            target: target.clone(),
            is_entry,
            existed: num_bytes.is_some(),
            version,
            has_backup,
        })
    }

    fn backup(&self) -> Location {
        backup_of(&self.target)
    }

    fn back_up(&self) -> Result<()> {
        if self.has_backup { self.target.copy_to(&self.backup()) } else { Ok(()) }
    }

    /// Deletes the backup. A killed job may have left one, even if this job made none.
    fn delete_backup(&self) -> Result<()> {
        self.backup().remove_file()
    }

    /// Whether the target is unchanged. The store is asked, because a write that reported a failure
    /// may still have taken effect.
    fn is_in_place(&self) -> Result<bool> {
        let now = Self::find(&self.target, self.is_entry)?;
        Ok(match self.existed {
            true => self.version.is_some() && self.version == now.version,
            false => !now.existed,
        })
    }
}

/// Restores the old set after a failure. If that cannot be done, the backups stay.
fn roll_back(olds: &[OldFile]) -> Result<()> {
    let mut changed = Vec::new();
    for old in olds {
        if !old.is_in_place()? {
            let OldFile { is_entry, existed, has_backup, .. } = *old;
            changed.push(Replaced { file: old.target.clone(), is_entry, existed, has_backup });
        }
    }
    if restore(&changed)? { olds.iter().try_for_each(OldFile::delete_backup) } else { Ok(()) }
}
