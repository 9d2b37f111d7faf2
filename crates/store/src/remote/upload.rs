//! An object on its way to the store. Nothing of it can be seen until it is committed.

use std::collections::VecDeque;
use std::fs;
use std::os::unix::fs::MetadataExt;

use bytes::Bytes;
use object_store::multipart::PartId;
use serde::{Deserialize, Serialize};
use trainio_core::{Error, ErrorKind, Result, Silent};

use super::Handle;
use super::cache::private_folder;
use super::lease::{Lease, abort};
use super::process::wait;
use super::scheme::Scheme;
use super::task::Task;
use crate::lock::Waiting;
use crate::{Fingerprint, Location};

const MAX_PARTS: usize = 10_000;
const PART_BYTES: u64 = 8 << 20;
/// Cloudflare R2 takes only parts of one size, so there they start large enough for 625 GiB.
const R2_PART_BYTES: u64 = 64 << 20;
/// On other stores, the part size starts doubling after this many parts, so that a long stream does
/// not run out of them.
const NUM_EQUAL_PARTS: usize = 8000;
const PARTS_PER_DOUBLING: usize = 200;
const MAX_PART_BYTES: u64 = 5 << 30;
const MAX_BYTES_IN_FLIGHT: u64 = 64 << 20;

/// Where the bytes of remote files wait on this machine.
pub(crate) fn spool_folder() -> Result<Location> {
    private_folder(crate::cache_area::UPLOADS).map(Location::from)
}

/// A multipart upload whose parts have all arrived. Any process can complete it.
#[derive(Serialize, Deserialize)]
pub(crate) struct SentParts {
    id: String,
    parts: Vec<String>,
}

impl SentParts {
    /// Makes the object appear. False if the store no longer has the upload.
    pub(crate) fn complete(&self, handle: &Handle, num_bytes: u64) -> Result<bool> {
        let parts = || self.parts.iter().map(|it| PartId { content_id: it.clone() }).collect();
        // Joining the parts takes far less time than sending them.
        let completed = handle
            .call(num_bytes / 1024, |it| it.complete_multipart(&handle.key, &self.id, parts()));
        match wait(async { Ok(completed.await) })? {
            Ok(_) => Ok(true),
            Err(failure) if failure.is_missing() => Ok(false),
            Err(failure) => Err(handle.error("publish", &failure)),
        }
    }

    /// Frees the parts, unless the upload has been completed.
    pub(crate) fn abort(&self, handle: &Handle) -> Result<()> {
        wait(async { Ok(abort(handle, Some(self.id.clone())).await) }).map(drop)
    }
}

pub(crate) struct Upload {
    // This field is dropped first, so that no part is still being sent when the lease aborts the
    // upload.
    in_flight: VecDeque<Task<Result<PartId>>>,
    lease: Lease,
    handle: Handle,
    id: Option<String>,
    /// The parts that have arrived, out of the `num_parts` that were sent.
    parts: Vec<PartId>,
    num_parts: usize,
    /// The size of every part but the last, where the options, the store or the file decide it.
    fixed_part_bytes: Option<u64>,
    /// Whether parts are sent as they fill, and not only at the end.
    pub is_streamed: bool,
    pub num_sent_bytes: u64,
}

impl Upload {
    /// Waits for the lease. The caller has locked `spool`, as every writer of this object on this
    /// machine does.
    pub(crate) fn begin(
        handle: Handle,
        spool: &Location,
        waiting: &mut Waiting<'_>,
    ) -> Result<Self> {
        let settings = &handle.client.settings;
        let is_r2 = settings.endpoint().is_some_and(|it| it.contains(".r2.cloudflarestorage.com"));
        Ok(Self {
            fixed_part_bytes: settings.part_bytes.or(is_r2.then_some(R2_PART_BYTES)),
            in_flight: VecDeque::new(),
            lease: Lease::acquire(&handle, lock_identity(spool), waiting)?,
            handle,
            id: None,
            parts: Vec::new(),
            num_parts: 0,
            is_streamed: false,
            num_sent_bytes: 0,
        })
    }

    /// Whether deleting the old object discards the parts that were sent for the new one.
    pub(crate) fn is_lost_with_object(&self) -> bool {
        self.handle.client.settings.scheme == Scheme::Azure
    }

    /// The size of the next part, unless it is the last.
    pub(crate) fn part_bytes(&self) -> u64 {
        self.fixed_part_bytes.unwrap_or_else(|| stream_part_bytes(self.num_parts))
    }

    /// Chooses equal parts that hold a file of `num_bytes`, unless a part has been sent already.
    pub(crate) fn fit(&mut self, num_bytes: u64) {
        if self.num_parts == 0 {
            self.fixed_part_bytes =
                Some(self.part_bytes().max(num_bytes.div_ceil(MAX_PARTS as u64)));
        }
    }

    /// Starts sending a part, once there is room for it.
    pub(crate) fn send(&mut self, part: Bytes) -> Result<()> {
        if self.num_parts == MAX_PARTS {
            let message = format!(
                "cannot write `{}`: it takes more than {MAX_PARTS} parts of {} bytes",
                self.handle.location,
                self.part_bytes()
            );
            return Err(Error::unsupported(message).with_hint(
                "set TRAINIO_STORAGE_PART_SIZE or the option `part_size` to more bytes",
            ));
        }
        let id = self.id()?;
        self.wait_for_parts((MAX_BYTES_IN_FLIGHT / self.part_bytes()).max(2) as usize - 1)?;
        let (handle, number) = (self.handle.clone(), self.num_parts);
        let num_bytes = part.len() as u64;
        self.in_flight.push_back(self.handle.process.spawn(async move {
            let sent = handle
                .call(num_bytes, |it| it.put_part(&handle.key, &id, number, part.clone().into()));
            sent.await.map_err(|failure| handle.error("write", &failure))
        }));
        self.num_parts += 1;
        self.num_sent_bytes += num_bytes;
        Ok(())
    }

    fn id(&mut self) -> Result<String> {
        if let Some(id) = &self.id {
            return Ok(id.clone());
        }
        let (handle, lease) = (&self.handle, &self.lease);
        let id = wait(async {
            let id = handle.call(0, |store| store.create_multipart(&handle.key)).await;
            let id = id.map_err(|failure| handle.error("write", &failure))?;
            lease.set_upload(Some(id.clone()));
            lease.confirm().await.map(|()| id)
        })?;
        Ok(self.id.insert(id).clone())
    }

    /// Waits until no more than `num_left` parts are on their way.
    pub(crate) fn wait_for_parts(&mut self, num_left: usize) -> Result<()> {
        while self.in_flight.len() > num_left {
            self.parts.extend(self.in_flight.pop_front().map(wait).transpose()?);
        }
        Ok(())
    }

    /// Fails unless this is still the sole writer.
    pub(crate) fn confirm(&self) -> Result<()> {
        wait(self.lease.confirm())
    }

    /// The parts that were sent. The caller has waited for them.
    pub(crate) fn sent_parts(&mut self) -> Result<SentParts> {
        // A part that failed has left a gap, even if the caller went on after the error.
        if self.parts.len() != self.num_parts {
            let location = &self.handle.location;
            return Err(Error::usage(format!("cannot publish `{location}` after a failed write")));
        }
        let parts = self.parts.iter().map(|it| it.content_id.clone()).collect();
        Ok(SentParts { id: self.id()?, parts })
    }

    /// Sets whether the upload is aborted when the lease ends, which is the default.
    pub(crate) fn set_aborted_with_lease(&self, is_aborted: bool) {
        self.lease.set_upload(self.id.clone().filter(|_| is_aborted));
    }

    /// Publishes the object, by completing the multipart upload or, if there is none, by putting
    /// `only_part`.
    pub(crate) fn commit(&mut self, only_part: Bytes, content: Fingerprint) -> Result<()> {
        if self.id.is_none() {
            return wait(self.handle.put(only_part));
        }
        // The upload is also gone if an earlier try completed it and only the response was lost.
        if !self.sent_parts()?.complete(&self.handle, self.num_sent_bytes)?
            && !self.has_arrived(content)?
        {
            let location = &self.handle.location;
            let message = format!("cannot publish `{location}`: the store no longer has its parts");
            return Err(Error::new(ErrorKind::Io, message).with_hint("run the job again"));
        }
        self.id = None;
        self.lease.set_upload(None);
        Ok(())
    }

    fn has_arrived(&self, content: Fingerprint) -> Result<bool> {
        Ok(wait(self.handle.status())?.is_some()
            && self.handle.location.open()?.fingerprint(&Silent)? == content)
    }
}

/// The size of the part after `num_parts` others, in a stream of unknown length.
fn stream_part_bytes(num_parts: usize) -> u64 {
    let num_doublings =
        (num_parts + 1).saturating_sub(NUM_EQUAL_PARTS).div_ceil(PARTS_PER_DOUBLING);
    (PART_BYTES << num_doublings).min(MAX_PART_BYTES)
}

/// Identifies the local lock on `spool`. It is equal only for the same file on the same machine
/// since its last boot.
fn lock_identity(spool: &Location) -> Option<Fingerprint> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let folder = spool.parent().path().metadata().ok()?;
    let identity = format!("{boot} {} {} {spool}", folder.dev(), folder.ino());
    Some(Fingerprint::of(identity.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_has_equal_parts_for_62_gib_and_room_for_2_tib() {
        let sizes: Vec<_> = (0..MAX_PARTS).map(stream_part_bytes).collect();
        assert!(sizes.iter().take_while(|&&it| it == PART_BYTES).sum::<u64>() > 62 << 30);
        assert!(sizes.iter().sum::<u64>() > 2 << 40);
    }
}
