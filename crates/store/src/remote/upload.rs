//! An object on its way to the store. Nothing of it can be seen until it is committed.

use std::collections::VecDeque;
use std::fs;
use std::os::unix::fs::MetadataExt;

use bytes::Bytes;
use object_store::ObjectStoreExt;
use object_store::multipart::PartId;
use trainio_core::{Error, Result, Silent};

use super::Link;
use super::cache::private_folder;
use super::lease::Lease;
use super::process::{Task, wait};
use crate::lock::Waiting;
use crate::{Fingerprint, Location};

const FIRST_PART_BYTES: u64 = 8 << 20;
/// A store takes 10,000 parts, and the size is not known beforehand, so the parts grow.
const PARTS_PER_DOUBLING: usize = 1000;
const MAX_BYTES_IN_FLIGHT: u64 = 64 << 20;

/// Where the bytes of remote files wait on this machine.
pub(crate) fn spool_folder() -> Result<Location> {
    private_folder(crate::cache_area::UPLOADS).map(Location::from)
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
    /// Whether parts are sent as they fill, and not only at the end.
    pub is_streamed: bool,
    pub num_sent_bytes: u64,
}

impl Upload {
    /// Waits for the right to write. The caller has locked `spool`, as any writer here would.
    pub fn begin(link: Link, spool: &Location, waiting: &mut Waiting<'_>) -> Result<Self> {
        Ok(Self {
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

    /// The size of the next part, unless it is the last.
    pub fn part_bytes(&self) -> u64 {
        FIRST_PART_BYTES << (self.num_parts / PARTS_PER_DOUBLING).min(9)
    }

    /// Starts sending a part, once there is room for it.
    pub fn send(&mut self, part: Bytes) -> Result<()> {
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

    /// Makes the object appear: the parts that were sent, or else `only_part`.
    pub fn commit(&mut self, only_part: Bytes, content: Fingerprint) -> Result<()> {
        let (link, key) = (&self.link, &self.link.key);
        let failed = |failure| link.error("publish", &failure);
        let Some(id) = &self.id else {
            let put = link.call(only_part.len() as u64, |it| it.put(key, only_part.clone().into()));
            return wait(async { put.await.map(drop).map_err(failed) });
        };
        // A part that failed has left a gap, even if the caller went on after the error.
        if self.parts.len() != self.num_parts {
            return Err(Error::usage(format!(
                "cannot publish `{}` after a failed write",
                link.location
            )));
        }
        let joining = self.num_sent_bytes / 1024;
        let completed = link.call(joining, |it| it.complete_multipart(key, id, self.parts.clone()));
        match wait(async { Ok(completed.await) })? {
            Ok(_) => {}
            // The upload is gone also if an earlier try completed it, and only the answer was lost.
            Err(failure) if failure.is_missing() && self.has_arrived(content) => {}
            Err(failure) => return Err(failed(failure)),
        }
        self.lease.set_upload(None);
        Ok(())
    }

    fn has_arrived(&self, content: Fingerprint) -> bool {
        self.link.location.open().and_then(|source| source.fingerprint(&Silent)) == Ok(content)
    }
}

/// Equal only for the same lock file under the same running kernel.
fn lock_identity(spool: &Location) -> Option<Fingerprint> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let folder = spool.parent().path().metadata().ok()?;
    let identity = format!("{boot} {} {} {spool}", folder.dev(), folder.ino());
    Some(Fingerprint::of(identity.as_bytes()))
}
