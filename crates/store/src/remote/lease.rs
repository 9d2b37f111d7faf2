//! The sole right to write an object, where there is no `flock`.
//!
//! The right is a small object, `.name.lock`, made with a write that only one can win. Its holder
//! keeps rewriting it. Another writer takes it over once it has stood still for the time that it
//! names, or at once if a local lock shows that the holder is dead. The holder looks again just
//! before it publishes, so one that was given up for dead fails instead of mixing its files in.

use std::collections::HashSet;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use futures::future::join_all;
use object_store::{ObjectStoreExt, PutMode, UpdateVersion};
use serde::{Deserialize, Serialize};
use trainio_core::{Error, ErrorKind, Result};

use super::Link;
use super::failure::{Attempt, Failure};
use super::process::{Process, Task, lock, random, wait};
use crate::lock::Waiting;
use crate::staged::hidden_sibling;
use crate::{Fingerprint, Location, Versioned};

const POLL: Duration = Duration::from_millis(200);
const RENEWALS_PER_TERM: u32 = 4;

#[derive(Clone, Serialize, Deserialize)]
struct Record {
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

impl Versioned for Record {
    const FORMAT: &'static str = "trainio.lease";
    const VERSION: u32 = 1;
}

/// The lock object as it was found.
struct Found {
    record: Option<Record>,
    version: UpdateVersion,
    age: Duration,
}

/// The leases of this process, and the processes that it has seen let one lapse.
#[derive(Default)]
pub(super) struct Leases {
    held: Vec<Weak<Held>>,
    dead: HashSet<u64>,
}

struct Held {
    target: Link,
    lock: Link,
    record: Mutex<Record>,
    /// Keeps a renewal from crossing another, or the release.
    turn: tokio::sync::Mutex<()>,
}

pub(super) struct Lease {
    held: Arc<Held>,
    renewing: Option<Task<()>>,
}

impl Lease {
    pub fn acquire(
        target: &Link,
        local_lock: Option<Fingerprint>,
        waiting: &mut Waiting<'_>,
    ) -> Result<Self> {
        let (process, term) = (target.process, target.client.settings.timeout);
        let (token, num_renewals, upload) = (random(), 0, None);
        let record =
            Record { token, process: process.token, local_lock, term, num_renewals, upload };
        let held = Arc::new(Held {
            target: target.clone(),
            lock: Link::new(&hidden_sibling(&target.location, "lock"))?,
            record: record.into(),
            turn: tokio::sync::Mutex::new(()),
        });
        let mut leases = lock(&process.leases);
        leases.held.retain(|held| held.strong_count() > 0);
        leases.held.push(Arc::downgrade(&held));
        drop(leases);

        // From here on, a failure or an interrupt releases whatever a request may have won.
        let mut lease = Self { held: held.clone(), renewing: None };
        if held.is_enforced() {
            held.win(waiting)?;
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
    pub fn set_upload(&self, upload: Option<String>) {
        lock(&self.held.record).upload = upload;
    }

    /// Renews the lease now, or fails if it is another's.
    pub async fn confirm(&self) -> Result<()> {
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
        let Held { target, .. } = &*self.held;
        if !target.process.is_current() {
            // It is the parent's.
            return std::mem::forget(self.renewing.take());
        }
        // A store that is down would otherwise hold up the exit once for each file.
        let has_answered = &target.client.has_answered;
        let limit =
            Duration::from_millis(if has_answered.load(Ordering::Relaxed) { 5000 } else { 100 });
        if target.process.run_for(limit, self.held.release()).is_none() {
            has_answered.store(false, Ordering::Relaxed);
        }
    }
}

/// Gives up every lease and upload of this process, as far as the network allows in a moment.
pub(crate) fn release_all() {
    if let Some(process) = Process::started() {
        let held: Vec<_> = lock(&process.leases).held.iter().filter_map(Weak::upgrade).collect();
        process.run_for(Duration::from_secs(3), join_all(held.iter().map(|held| held.release())));
    }
}

/// Deletes an object. If it is a lease, the upload that it names goes too.
pub(crate) async fn delete(object: &Location) -> Result<()> {
    let (link, name) = (Link::new(object)?, object.file_name());
    if let Some(target) = name.strip_prefix('.').and_then(|it| it.strip_suffix(".lock"))
        && let Ok(Some(text)) = link.download((None, None), &|num_bytes| num_bytes < 1 << 16).await
        && let Ok(record) = Record::from_json(&text)
    {
        abort(&Link::new(&object.parent().join(target))?, record.upload).await;
    }
    link.delete().await
}

/// False if the upload may still be there.
pub(super) async fn abort(target: &Link, upload: Option<String>) -> bool {
    let Some(upload) = upload else { return true };
    let aborted = target.call(0, |store| store.abort_multipart(&target.key, &upload)).await;
    aborted.err().is_none_or(|failure| !failure.is_passing())
}

impl Held {
    fn is_enforced(&self) -> bool {
        self.lock.has_leases()
    }

    fn is_ours(&self, found: &Found) -> bool {
        found.record.as_ref().is_some_and(|it| it.token == lock(&self.record).token)
    }

    fn win(&self, waiting: &mut Waiting<'_>) -> Result<()> {
        let failed = |failure: Failure| self.target.error("write", &failure);
        let (mut mode, mut orphan) = (Some(PutMode::Create), None);
        let mut standing: Option<(UpdateVersion, Instant)> = None;
        loop {
            if let Some(mode) = mode.take()
                && wait(async { self.write(mode).await.map_err(failed) })?
            {
                break;
            }
            match wait(async { self.read().await.map_err(failed) })? {
                None => mode = Some(PutMode::Create),
                // The write did win, and only its answer was lost.
                Some(found) if self.is_ours(&found) => break,
                Some(found) => {
                    standing.take_if(|(version, _)| *version != found.version);
                    let (_, since) =
                        standing.get_or_insert((found.version.clone(), Instant::now()));
                    if self.has_lapsed(&found, since.elapsed()) {
                        orphan = found.record.and_then(|record| record.upload);
                        mode = Some(PutMode::Update(found.version));
                        continue;
                    }
                }
            }
            waiting.go_on()?;
            thread::sleep(POLL);
        }
        wait(async { Ok(abort(&self.target, orphan).await) }).map(drop)
    }

    /// Only our own clock measures the term, since machines disagree about the time.
    fn has_lapsed(&self, found: &Found, standing: Duration) -> bool {
        let ours = lock(&self.record).clone();
        let Some(theirs) = &found.record else { return standing > ours.term };
        let dead = &mut lock(&self.lock.process.leases).dead;
        if standing > theirs.term {
            dead.insert(theirs.process);
        }
        standing > theirs.term
            || ours.local_lock.is_some() && ours.local_lock == theirs.local_lock
            // A job holds several leases, which need not be waited out one after the other.
            || dead.contains(&theirs.process) && found.age > theirs.term
    }

    /// False if the condition did not hold.
    async fn write(&self, mode: PutMode) -> Attempt<bool> {
        let text = {
            let mut record = lock(&self.record);
            record.num_renewals += 1;
            record.to_json().map_err(|error| Failure::Refused(error.to_string()))?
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

    async fn read(&self) -> Attempt<Option<Found>> {
        let read = self.lock.call(0, |store| async move {
            let got = store.get(&self.lock.key).await?;
            let (meta, text) = (got.meta.clone(), got.bytes().await?);
            let written = Duration::from_secs(meta.last_modified.timestamp().max(0) as u64);
            Ok(Found {
                record: Record::from_json(&text).ok(),
                version: UpdateVersion { e_tag: meta.e_tag, version: meta.version },
                age: SystemTime::now().duration_since(UNIX_EPOCH + written).unwrap_or_default(),
            })
        });
        match read.await {
            Err(failure) if failure.is_missing() => Ok(None),
            other => other.map(Some),
        }
    }

    /// False if the lease is no longer ours.
    async fn renew(&self) -> Attempt<bool> {
        let _turn = self.turn.lock().await;
        // A write that is refused may be the repeat of one that won, so only a read can tell.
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

    /// If the upload cannot be aborted, the lease stays, to tell the next writer about it.
    async fn release(&self) {
        let upload = lock(&self.record).upload.clone();
        if abort(&self.target, upload).await && self.is_enforced() {
            let _turn = self.turn.lock().await;
            if self.read().await.is_ok_and(|found| found.is_some_and(|it| self.is_ours(&it))) {
                let _ = self.lock.delete().await;
            }
        }
    }
}
