//! The remote half of [`Location`]'s methods: looking for, reading, copying and deleting objects.

use futures::{StreamExt, TryStreamExt, stream};
use trainio_core::Result;

use super::handle::MAX_COPY_BYTES;
use super::lease::delete;
use super::replace::{read_with_recovery, recover_object};
use super::{Handle, Object, Status, wait};
use crate::entry::Kind;
use crate::{Entry, Location};

const NUM_DELETIONS_AT_ONCE: usize = 32;

pub(crate) fn kind(location: &Location) -> Result<Option<Kind>> {
    let handle = Handle::new(location)?;
    let is_file = || Ok(wait(handle.status())?.is_some());
    if is_file()? {
        Ok(Some(Kind::File))
    } else if !handle.is_web() && wait(handle.list("", Some(1)))?.1 {
        Ok(Some(Kind::Folder))
    } else {
        Ok((recover_object(location)? && is_file()?).then_some(Kind::File))
    }
}

pub(crate) fn open(location: &Location) -> Result<Object> {
    read_with_recovery(location, || Object::open(location))
}

pub(crate) fn read(location: &Location) -> Result<Vec<u8>> {
    read_with_recovery(location, || {
        let content = wait(Handle::new(location)?.download((None, None), &|_| true))?;
        Ok(content.unwrap_or_default().into())
    })
}

/// The object at `location`, or else every object below that name.
pub(crate) fn files_below(location: &Location) -> Result<Vec<Entry>> {
    let handle = Handle::new(location)?;
    if let Some(Status { num_bytes, version }) = wait(handle.status())? {
        return Ok(vec![Entry {
            location: location.clone(),
            is_folder: false,
            num_bytes,
            version,
        }]);
    } else if handle.is_web() {
        return Err(location.not_found());
    }
    let (mut objects, mut pending) = (Vec::new(), location.entries()?);
    while let Some(entry) = pending.pop() {
        match entry.is_folder {
            true => pending.extend(wait(Handle::new(&entry.location)?.list("", None))?.0),
            false => objects.push(entry),
        }
    }
    Ok(objects)
}

/// Deletes objects concurrently. They need not exist.
pub(crate) fn delete_all(objects: &[&Location]) -> Result<()> {
    let deletions = stream::iter(objects).map(|object| delete(object));
    wait(deletions.buffer_unordered(NUM_DELETIONS_AT_ONCE).try_collect())
}

/// Has the store copy an object. Returns false if it cannot, because the target is in another
/// bucket or the object is too large.
pub(crate) fn copy_in_bucket(from: &Location, to: &Location, num_bytes: u64) -> Result<bool> {
    let is_one_bucket = from.remote().zip(to.remote()).is_some_and(|(a, b)| a.0 == b.0);
    if !is_one_bucket || num_bytes > MAX_COPY_BYTES {
        return Ok(false);
    }
    wait(Handle::new(from)?.copy_to(&Handle::new(to)?, num_bytes)).map(|()| true)
}
