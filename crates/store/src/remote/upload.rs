//! An object on its way to the store. Nothing of it can be seen until it is committed.

use std::collections::VecDeque;
use std::fs;
use std::os::unix::fs::MetadataExt;

use bytes::Bytes;
use object_store::multipart::PartId;
use serde::{Deserialize, Serialize};
use trainio_core::{Error, ErrorKind, Result, Silent};

use super::Link;
use super::address::Scheme;
use super::cache::private_folder;
use super::lease::{Lease, abort};
use super::process::{Task, wait};
use crate::lock::Waiting;
use crate::{Fingerprint, Location};

const MAX_PARTS: usize = 10_000;
const PART_BYTES: u64 = 8 << 20;
/// Cloudflare R2 takes only parts of one size, so there they start large enough for 625 GiB.
const R2_PART_BYTES: u64 = 64 << 20;
/// Elsewhere, a stream that is about to run out of parts goes on with larger ones.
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
    pub fn complete(&self, link: &Link, num_bytes: u64) -> Result<bool> {
        let parts = || self.parts.iter().map(|it| PartId { content_id: it.clone() }).collect();
        // Joining the parts takes far less time than sending them.
        let completed =
            link.call(num_bytes / 1024, |it| it.complete_multipart(&link.key, &self.id, parts()));
        match wait(async { Ok(completed.await) })? {
            Ok(_) => Ok(true),
            Err(failure) if failure.is_missing() => Ok(false),
            Err(failure) => Err(link.error("publish", &failure)),
        }
    }

    /// Frees the parts, unless the upload has been completed.
    pub fn abort(&self, link: &Link) -> Result<()> {
        wait(async { Ok(abort(link, Some(self.id.clone())).await) }).map(drop)
    }
}

pub(crate) struct Upload {
    // First, so that no part is still being sent when the lease aborts the upload.
    in_flight: VecDeque<Task<Result<PartId>>>,
    lease: Lease,
    link: Link,
    id: Option<String>,
    /// Those that have arrived, of the `num_parts` that were sent.
    parts: Vec<PartId>,
    num_parts: usize,
    /// The size of every part but the last, where the options, the store or the file decide it.
    fixed_part_bytes: Option<u64>,
    /// Whether parts are sent as they fill, and not only at the end.
    pub is_streamed: bool,
    pub num_sent_bytes: u64,
}

impl Upload {
    /// Waits for the right to write. The caller has locked `spool`, as any writer here would.
    pub fn begin(link: Link, spool: &Location, waiting: &mut Waiting<'_>) -> Result<Self> {
        let settings = &link.client.settings;
        let is_r2 = settings.endpoint().is_some_and(|it| it.contains(".r2.cloudflarestorage.com"));
        Ok(Self {
            fixed_part_bytes: settings.part_bytes.or(is_r2.then_some(R2_PART_BYTES)),
            in_flight: VecDeque::new(),
            lease: Lease::acquire(&link, lock_identity(spool), waiting)?,
            link,
            id: None,
            parts: Vec::new(),
            num_parts: 0,
            is_streamed: false,
            num_sent_bytes: 0,
        })
    }

    /// Whether deleting the old object discards the parts that were sent for the new one.
    pub fn is_lost_with_object(&self) -> bool {
        self.link.client.settings.scheme == Scheme::Azure
    }

    /// The size of the next part, unless it is the last.
    pub fn part_bytes(&self) -> u64 {
        self.fixed_part_bytes.unwrap_or_else(|| stream_part_bytes(self.num_parts))
    }

    /// Chooses equal parts that hold a file of `num_bytes`, unless a part has been sent already.
    pub fn fit(&mut self, num_bytes: u64) {
        if self.num_parts == 0 {
            self.fixed_part_bytes =
                Some(self.part_bytes().max(num_bytes.div_ceil(MAX_PARTS as u64)));
        }
    }

    /// Starts sending a part, once there is room for it.
    pub fn send(&mut self, part: Bytes) -> Result<()> {
        if self.num_parts == MAX_PARTS {
            let message = format!(
                "cannot write `{}`: it takes more than {MAX_PARTS} parts of {} bytes",
                self.link.location,
                self.part_bytes()
            );
            return Err(Error::unsupported(message).with_hint(
                "set TRAINIO_STORAGE_PART_SIZE or the option `part_size` to more bytes",
            ));
        }
        let id = self.id()?;
        self.wait_for_parts((MAX_BYTES_IN_FLIGHT / self.part_bytes()).max(2) as usize - 1)?;
        let (link, number) = (self.link.clone(), self.num_parts);
        let num_bytes = part.len() as u64;
        self.in_flight.push_back(self.link.process.spawn(async move {
            let sent =
                link.call(num_bytes, |it| it.put_part(&link.key, &id, number, part.clone().into()));
            sent.await.map_err(|failure| link.error("write", &failure))
        }));
        self.num_parts += 1;
        self.num_sent_bytes += num_bytes;
        Ok(())
    }

    fn id(&mut self) -> Result<String> {
        if let Some(id) = &self.id {
            return Ok(id.clone());
        }
        let (link, lease) = (&self.link, &self.lease);
        let id = wait(async {
            let id = link.call(0, |store| store.create_multipart(&link.key)).await;
            let id = id.map_err(|failure| link.error("write", &failure))?;
            lease.set_upload(Some(id.clone()));
            lease.confirm().await.map(|()| id)
        })?;
        Ok(self.id.insert(id).clone())
    }

    /// Waits until no more than `num_left` parts are on their way.
    pub fn wait_for_parts(&mut self, num_left: usize) -> Result<()> {
        while self.in_flight.len() > num_left {
            self.parts.extend(self.in_flight.pop_front().map(wait).transpose()?);
        }
        Ok(())
    }

    /// Fails unless this is still the sole writer.
    pub fn confirm(&self) -> Result<()> {
        wait(self.lease.confirm())
    }

    /// The parts that were sent. The caller has waited for them.
    pub fn sent_parts(&mut self) -> Result<SentParts> {
        // A part that failed has left a gap, even if the caller went on after the error.
        if self.parts.len() != self.num_parts {
            let location = &self.link.location;
            return Err(Error::usage(format!("cannot publish `{location}` after a failed write")));
        }
        let parts = self.parts.iter().map(|it| it.content_id.clone()).collect();
        Ok(SentParts { id: self.id()?, parts })
    }

    /// Sets whether the upload is aborted when the lease ends, as it is at first.
    pub fn set_aborted_with_lease(&self, is_aborted: bool) {
        self.lease.set_upload(self.id.clone().filter(|_| is_aborted));
    }

    /// Makes the object appear: the parts that were sent, or else `only_part`.
    pub fn commit(&mut self, only_part: Bytes, content: Fingerprint) -> Result<()> {
        if self.id.is_none() {
            return wait(self.link.put(only_part));
        }
        // The upload is gone also if an earlier try completed it, and only the answer was lost.
        if !self.sent_parts()?.complete(&self.link, self.num_sent_bytes)?
            && !self.has_arrived(content)?
        {
            let location = &self.link.location;
            let message = format!("cannot publish `{location}`: the store no longer has its parts");
            return Err(Error::new(ErrorKind::Io, message).with_hint("run the job again"));
        }
        self.id = None;
        self.lease.set_upload(None);
        Ok(())
    }

    fn has_arrived(&self, content: Fingerprint) -> Result<bool> {
        Ok(wait(self.link.status())?.is_some()
            && self.link.location.open()?.fingerprint(&Silent)? == content)
    }
}

/// The size of the part after `num_parts` others, in a stream of unknown length.
fn stream_part_bytes(num_parts: usize) -> u64 {
    let num_doublings =
        (num_parts + 1).saturating_sub(NUM_EQUAL_PARTS).div_ceil(PARTS_PER_DOUBLING);
    (PART_BYTES << num_doublings).min(MAX_PART_BYTES)
}

/// Equal only for the same lock file under the same running kernel.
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
