//! A lease: the exclusive right to write an object, in a store that has no `flock`.
//!
//! The lease is a small object, `.name.lock`, created with a conditional write that only one writer
//! can win. Its holder renews it by rewriting it. Another writer takes it over once it has not
//! changed for the term that it states, or at once if a local lock shows that the holder is dead.
//! The holder checks it again just before publishing, so a writer that was wrongly presumed dead
//! fails instead of mixing its files with its successor's.

use std::collections::HashSet;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use futures::future::join_all;
use object_store::{ObjectStoreExt, PutMode, UpdateVersion};
use serde::{Deserialize, Serialize};
use trainio_core::{Error, ErrorKind, Result};

use super::Handle;
use super::failure::{Attempt, Failure};
use super::process::{Process, wait};
use super::task::{Task, lock, random};
use crate::location::hidden_sibling;
use crate::lock::Waiting;
use crate::{Fingerprint, Location, Versioned};

const POLL: Duration = Duration::from_millis(200);
const RENEWALS_PER_TERM: u32 = 4;

#[derive(Clone, Serialize, Deserialize)]
struct LeaseContent {
    token: u64,
    process: u64,
    /// The local lock that the holder has too.
    local_lock: Option<Fingerprint>,
    term: Duration,
    /// Makes each renewal a new version.
    num_renewals: u64,
    /// The multipart upload that a successor should abort.
    upload: Option<String>,
}

impl Versioned for LeaseContent {
    const FORMAT: &'static str = "trainio.lease";
    const VERSION: u32 = 1;
}

/// The lock object as it was found.
struct StoredLease {
    content: Option<LeaseContent>,
    version: UpdateVersion,
    age: Duration,
}

/// The leases of this process, and the other processes whose leases it has seen expire.
#[derive(Default)]
pub(super) struct Leases {
    held: Vec<Weak<LockObject>>,
    dead: HashSet<u64>,
}

struct LockObject {
    target: Handle,
    lock: Handle,
    content: Mutex<LeaseContent>,
    /// Keeps a renewal from overlapping with another renewal or with the release.
    writing: tokio::sync::Mutex<()>,
}

pub(super) struct Lease {
    held: Arc<LockObject>,
    renewing: Option<Task<()>>,
}

impl Lease {
    pub(super) fn acquire(
        target: &Handle,
        local_lock: Option<Fingerprint>,
        waiting: &mut Waiting<'_>,
    ) -> Result<Self> {
        let (process, term) = (target.process, target.client.settings.timeout);
        let (token, num_renewals, upload) = (random(), 0, None);
        let content =
            LeaseContent { token, process: process.token, local_lock, term, num_renewals, upload };
        let held = Arc::new(LockObject {
            target: target.clone(),
            lock: Handle::new(&hidden_sibling(&target.location, "lock"))?,
            content: content.into(),
            writing: tokio::sync::Mutex::new(()),
        });
        let mut leases = lock(&process.leases);
        leases.held.retain(|held| held.strong_count() > 0);
        leases.held.push(Arc::downgrade(&held));
        drop(leases);

        // From here on, a failure or an interrupt drops `lease`, which releases the lock object if
        // a request has created it.
        let mut lease = Self { held: held.clone(), renewing: None };
        if held.is_enforced() {
            held.acquire(waiting)?;
            lease.renewing = Some(process.spawn(async move {
                loop {
                    tokio::time::sleep(term / RENEWALS_PER_TERM).await;
                    if matches!(held.renew().await, Ok(false)) {
                        break;
                    }
                }
            }));
        }
        Ok(lease)
    }

    /// Notes the upload to abort if this writer fails or dies.
    pub(super) fn set_upload(&self, upload: Option<String>) {
        lock(&self.held.content).upload = upload;
    }

    /// Renews the lease now, or fails if it is another's.
    pub(super) async fn confirm(&self) -> Result<()> {
        let target = &self.held.target;
        if !self.held.is_enforced()
            || self.held.renew().await.map_err(|it| target.error("write", &it))?
        {
            return Ok(());
        }
        let message = format!("cannot write `{}`: another job has taken it over", target.location);
        Err(Error::new(ErrorKind::Io, message)
            .with_hint("this job was silent for too long; let the other one end, or run again"))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let LockObject { target, .. } = &*self.held;
        if !target.process.is_current() {
            // In a forked child, the lease and its task belong to the parent.
            return std::mem::forget(self.renewing.take());
        }
        // The wait is short if the store is not answering. Otherwise it would delay the exit once
        // for each file.
        let has_answered = &target.client.has_answered;
        let limit =
            Duration::from_millis(if has_answered.load(Ordering::Relaxed) { 5000 } else { 100 });
        if target.process.run_for(limit, self.held.release()).is_none() {
            has_answered.store(false, Ordering::Relaxed);
        }
    }
}

/// Releases every lease of this process and aborts its uploads, waiting a few seconds at most.
pub(crate) fn release_all() {
    if let Some(process) = Process::started() {
        let held: Vec<_> = lock(&process.leases).held.iter().filter_map(Weak::upgrade).collect();
        process.run_for(Duration::from_secs(3), join_all(held.iter().map(|held| held.release())));
    }
}

/// Deletes an object. If it is a lease, the upload that it names is aborted too.
pub(crate) async fn delete(object: &Location) -> Result<()> {
    let (handle, name) = (Handle::new(object)?, object.file_name());
    if let Some(target) = name.strip_prefix('.').and_then(|it| it.strip_suffix(".lock"))
        && let Ok(Some(text)) =
            handle.download((None, None), &|num_bytes| num_bytes < 1 << 16).await
        && let Ok(content) = LeaseContent::from_json(&text)
    {
        abort(&Handle::new(&object.parent().join(target))?, content.upload).await;
    }
    handle.delete().await
}

/// Aborts a multipart upload. Returns false if the upload may still exist.
pub(super) async fn abort(target: &Handle, upload: Option<String>) -> bool {
    let Some(upload) = upload else { return true };
    let aborted = target.call(0, |store| store.abort_multipart(&target.key, &upload)).await;
    aborted.err().is_none_or(|failure| !failure.is_transient())
}

impl LockObject {
    fn is_enforced(&self) -> bool {
        self.lock.has_leases()
    }

    fn is_ours(&self, found: &StoredLease) -> bool {
        found.content.as_ref().is_some_and(|it| it.token == lock(&self.content).token)
    }

    fn acquire(&self, waiting: &mut Waiting<'_>) -> Result<()> {
        let failed = |failure: Failure| self.target.error("write", &failure);
        let (mut mode, mut orphan) = (Some(PutMode::Create), None);
        let mut unchanged: Option<(UpdateVersion, Instant)> = None;
        loop {
            if let Some(mode) = mode.take()
                && wait(async { self.write(mode).await.map_err(failed) })?
            {
                break;
            }
            match wait(async { self.read().await.map_err(failed) })? {
                None => mode = Some(PutMode::Create),
                // The conditional write succeeded, and only its response was lost.
                Some(found) if self.is_ours(&found) => break,
                Some(found) => {
                    unchanged.take_if(|(version, _)| *version != found.version);
                    let (_, since) =
                        unchanged.get_or_insert((found.version.clone(), Instant::now()));
                    if self.has_lapsed(&found, since.elapsed()) {
                        orphan = found.content.and_then(|content| content.upload);
                        mode = Some(PutMode::Update(found.version));
                        continue;
                    }
                }
            }
            waiting.report_and_check()?;
            thread::sleep(POLL);
        }
        wait(async { Ok(abort(&self.target, orphan).await) }).map(drop)
    }

    /// Whether the lease that was found can be taken over. Its term is measured by this machine's
    /// clock, because the clocks of machines differ.
    fn has_lapsed(&self, found: &StoredLease, unchanged: Duration) -> bool {
        let ours = lock(&self.content).clone();
        let Some(theirs) = &found.content else { return unchanged > ours.term };
        let dead = &mut lock(&self.lock.process.leases).dead;
        if unchanged > theirs.term {
            dead.insert(theirs.process);
        }
        unchanged > theirs.term
            || ours.local_lock.is_some() && ours.local_lock == theirs.local_lock
            // A job holds several leases. Once one has expired, the others are not waited out in
            // turn.
            || dead.contains(&theirs.process) && found.age > theirs.term
    }

    /// Writes the lock object. Returns false if the conditional write was rejected.
    async fn write(&self, mode: PutMode) -> Attempt<bool> {
        let text = {
            let mut content = lock(&self.content);
            content.num_renewals += 1;
            content.to_json().map_err(|error| Failure::Refused(error.to_string()))?
        };
        let key = &self.lock.key;
        match self
            .lock
            .call(0, |it| it.put_opts(key, text.clone().into(), mode.clone().into()))
            .await
        {
            Err(failure) if failure.is_conflict() => Ok(false),
            other => other.map(|_| true),
        }
    }

    async fn read(&self) -> Attempt<Option<StoredLease>> {
        let read = self.lock.call(0, |store| async move {
            let got = store.get(&self.lock.key).await?;
            let (meta, text) = (got.meta.clone(), got.bytes().await?);
            let written = Duration::from_secs(meta.last_modified.timestamp().max(0) as u64);
            Ok(StoredLease {
                content: LeaseContent::from_json(&text).ok(),
                version: UpdateVersion { e_tag: meta.e_tag, version: meta.version },
                age: SystemTime::now().duration_since(UNIX_EPOCH + written).unwrap_or_default(),
            })
        });
        match read.await {
            Err(failure) if failure.is_missing() => Ok(None),
            other => other.map(Some),
        }
    }

    /// Rewrites the lock object. Returns false if the lease is no longer ours.
    async fn renew(&self) -> Attempt<bool> {
        let _writing = self.writing.lock().await;
        // A rejected write may be the retry of one that succeeded, so the lock object is read again
        // to find out.
        for _ in 0..=self.lock.client.settings.retries.max(2) {
            let Some(found) = self.read().await?.filter(|it| self.is_ours(it)) else {
                return Ok(false);
            };
            if self.write(PutMode::Update(found.version)).await? {
                return Ok(true);
            }
        }
        Err(Failure::Answered(412, None))
    }

    /// Aborts the upload and deletes the lock object. If the abort fails, the lock object stays, so
    /// that the next writer learns of the upload.
    async fn release(&self) {
        let upload = lock(&self.content).upload.clone();
        if abort(&self.target, upload).await && self.is_enforced() {
            let _writing = self.writing.lock().await;
            if self.read().await.is_ok_and(|found| found.is_some_and(|it| self.is_ours(&it))) {
                let _ = self.lock.delete().await;
            }
        }
    }
}
