//! Staging and publishing where nothing can be renamed.
//!
//! An object appears whole by itself, in the one request that puts it or completes its upload.
//! Until then its bytes are invisible parts in the store, or wait in a partial file in the cache.
//! A lease keeps other writers away, and a set is committed in the order of local renames.

use std::fs;
use std::io::{Seek, Write};

use bytes::Bytes;
use trainio_core::{Error, Result};

use crate::held::Committing;
use crate::listing::MAX_COPY_BYTES;
use crate::local::{Access, folder_of, sync_folder};
use crate::remote::{Link, Upload, spool_folder, wait};
use crate::replace::objects::{Journal, Member, copy_of};
use crate::staged::not_a_file;
use crate::{Fingerprint, Location, Staged};

/// The local name under which a remote target is staged. Every process here finds the same one.
pub(crate) fn spool(target: &Link) -> Result<Location> {
    let location = &target.location;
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

impl Staged {
    /// The partial file holds only the part that is being filled.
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

    /// Does all that can be done unseen. The parts of an entry wait if deleting the old one would
    /// discard them.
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

    /// Sends even a small file as a multipart upload, which another process could complete.
    fn as_member(&mut self, old: &Old) -> Result<Option<Member>> {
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

/// As `publish_together` does it, for files of which some are remote.
pub(crate) fn publish(mut files: Vec<Staged>, entries: Vec<Staged>) -> Result<()> {
    let num_others = files.len();
    files.extend(entries);
    files
        .iter_mut()
        .enumerate()
        .try_for_each(|(number, file)| file.prepare(number >= num_others))?;
    // One object replaces another in one request, and needs no way back.
    let members = files.iter().enumerate().filter(|_| files.len() > 1);
    let olds = members.map(|(number, file)| {
        let local = Location::from(file.destination.as_path());
        Old::find(if file.upload.is_some() { file.target() } else { &local }, number >= num_others)
    });
    let olds = olds.collect::<Result<Vec<_>>>()?;
    let journal = journal_of(&mut files, &olds)?;
    let remove_journal = || journal.iter().try_for_each(|it| it.remove(&olds[0].target));
    let ready = (olds.iter().try_for_each(Old::set_aside))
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
            // If the way back fails, there is no entry, and the copies stay for the user.
            let _ = if is_begun { take_back(&olds) } else { olds.iter().try_for_each(Old::forget) };
        }
        return Err(error);
    }
    drop(committing);
    files.iter_mut().try_for_each(|file| file.set_kept(false))?;
    olds.iter().try_for_each(Old::forget)?;
    remove_journal()
}

fn uploads(files: &[Staged]) -> impl Iterator<Item = &Upload> {
    files.iter().filter_map(|file| file.upload.as_deref())
}

/// What lets the next command finish this replacement. A set that is new needs none, and one that
/// is spread over several buckets or has no ETags cannot have one. Nor can one whose parts would
/// go with the old entry, or whose writer a reader could not tell from a dead one.
fn journal_of(files: &mut [Staged], olds: &[Old]) -> Result<Option<Journal>> {
    let bucket_of = |old: &Old| old.target.with_path("".into());
    if !olds.iter().any(|old| old.is_entry && old.existed)
        || olds.iter().any(|old| old.existed && old.version.is_none())
        || olds.iter().any(|old| bucket_of(old) != bucket_of(&olds[0]))
        || uploads(files).any(Upload::is_lost_with_object)
        || Link::new(&olds[0].target).is_ok_and(|it| !it.has_leases())
    {
        return Ok(None);
    }
    let members = files.iter_mut().zip(olds).map(|(file, old)| file.as_member(old));
    Ok(members.collect::<Result<Option<_>>>()?.map(|files| Journal { files }))
}

/// What a member of a set replaces.
struct Old {
    target: Location,
    is_entry: bool,
    existed: bool,
    version: Option<String>,
    has_copy: bool,
}

impl Old {
    fn find(target: &Location, is_entry: bool) -> Result<Self> {
        let (num_bytes, version) = match target.is_local() {
            true if target.try_exists()? => (Some(target.open()?.num_bytes()), None),
            true => (None, None),
            false => {
                let status = wait(Link::new(target)?.status())?;
                (status.as_ref().map(|it| it.num_bytes), status.and_then(|it| it.version))
            }
        };
        // A larger copy would pass through this machine.
        let has_copy = num_bytes.is_some_and(|it| is_entry || it <= MAX_COPY_BYTES);
        Ok(Self {
            target: target.clone(),
            is_entry,
            existed: num_bytes.is_some(),
            version,
            has_copy,
        })
    }

    fn aside(&self) -> Location {
        copy_of(&self.target)
    }

    fn set_aside(&self) -> Result<()> {
        if self.has_copy { self.target.copy_to(&self.aside()) } else { Ok(()) }
    }

    /// A killed job may have left a copy, even where this one made none.
    fn forget(&self) -> Result<()> {
        self.aside().remove_file()
    }

    /// A write that failed may still have arrived, so the store is asked.
    fn is_in_place(&self) -> Result<bool> {
        let now = Self::find(&self.target, self.is_entry)?;
        Ok(match self.existed {
            true => self.version.is_some() && self.version == now.version,
            false => !now.existed,
        })
    }
}

/// Puts the old set back, with its entries last. It stops at a file that has no copy.
fn take_back(olds: &[Old]) -> Result<()> {
    let mut changed = Vec::new();
    for old in olds {
        if !old.is_in_place()? {
            changed.push(old);
        }
    }
    let mut new = changed.iter().rev().filter(|old| old.is_entry || !old.existed);
    new.try_for_each(|old| old.target.remove_file())?;
    let mut replaced = changed.iter().filter(|old| old.existed);
    if replaced.clone().any(|old| !old.has_copy) {
        return Ok(());
    }
    replaced.try_for_each(|old| old.aside().copy_to(&old.target))?;
    olds.iter().try_for_each(Old::forget)
}
