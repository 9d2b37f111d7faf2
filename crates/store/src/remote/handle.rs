//! Requests about one object or folder.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use object_store::list::PaginatedListOptions;
use object_store::path::Path as Key;
use object_store::{GetOptions, ObjectStoreExt};
use trainio_core::{Error, Result};

use super::answer::Answer;
use super::client::{Client, Store, Transport};
use super::failure::{Attempt, Failure};
use super::process::Process;
use super::scheme::Scheme;
use super::{odd_keys, web};
use crate::{Entry, Location};

/// The largest object that S3 copies in one request.
pub(super) const MAX_COPY_BYTES: u64 = 5 << 30;

/// The size and ETag of an object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Status {
    pub num_bytes: u64,
    pub version: Option<String>,
}

/// A client together with the location that its requests are about. It belongs to the current
/// process and must not cross a fork, so keep it no longer than a call.
#[derive(Clone)]
pub(crate) struct Handle {
    pub location: Location,
    pub(super) process: &'static Process,
    pub(super) client: Arc<Client>,
    pub(super) key: Key,
}

impl Handle {
    pub(crate) fn new(location: &Location) -> Result<Self> {
        let (address, path) = location.remote().ok_or_else(|| Error::usage("a path is local"))?;
        let (settings, process) = (address.settings()?, Process::current()?);
        let key = if address.scheme.is_web() { "".into() } else { path.to_string_lossy() };
        let key = Key::parse(key).map_err(|_| {
            Error::usage(format!("`{location}` is not a name that object storage takes"))
        })?;
        Ok(Self { location: location.clone(), process, client: process.client(settings)?, key })
    }

    pub(crate) fn is_web(&self) -> bool {
        self.client.settings.scheme.is_web()
    }

    /// Whether the store has the conditional writes that a lease needs.
    pub(crate) fn has_leases(&self) -> bool {
        self.client.settings.values.get("aws_conditional_put").is_none_or(|it| it != "disabled")
    }

    /// Whether this is a bucket itself.
    pub(crate) fn is_root(&self) -> bool {
        !self.is_web() && self.key.as_ref().is_empty()
    }

    pub(super) fn error(&self, action: &str, failure: &Failure) -> Error {
        failure.explain(action, &self.location, &self.client.settings)
    }

    pub(super) fn store(&self) -> Attempt<&dyn Store> {
        match &self.client.transport {
            Transport::Store(store) => Ok(&**store),
            Transport::Web(_) => {
                Err(Failure::Refused("over HTTP, trainio only reads files".into()))
            }
        }
    }

    pub(super) async fn retrying<T, F: Future<Output = Attempt<T>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Attempt<T> {
        self.client.retrying(self.client.settings.retries, attempt).await
    }

    /// Sends one request to an object store, with retries. `num_bytes` is the size of its body,
    /// which lengthens the timeout.
    pub(super) async fn call<'a, T, F: Future<Output = object_store::Result<T>>>(
        &'a self,
        num_bytes: u64,
        request: impl Fn(&'a dyn Store) -> F,
    ) -> Attempt<T> {
        let store = self.store()?;
        self.retrying(|| self.client.with_timeout(num_bytes, request(store))).await
    }

    pub(super) async fn get(&self, range: Option<Range<u64>>) -> Attempt<Answer> {
        if let (Transport::Web(client), Some(url)) =
            (&self.client.transport, self.location.remote())
        {
            return self.client.with_timeout(0, web::get(client, url, range)).await;
        } else if self.is_root() {
            return Err(Failure::Refused("it is a bucket, not a file".into()));
        }
        let options = GetOptions { range: range.map(Into::into), ..GetOptions::default() };
        let got = self.client.with_timeout(0, self.store()?.get_opts(&self.key, options)).await?;
        Ok(Answer {
            num_bytes: Some(got.meta.size),
            version: got.meta.e_tag.clone(),
            range: Some(got.range.clone()),
            body: got.into_stream().map_err(Failure::from).boxed(),
        })
    }

    /// The body of `answer`, or `None` as soon as it proves longer than `limit`.
    pub(super) async fn body(&self, mut answer: Answer, limit: u64) -> Attempt<Option<Bytes>> {
        let expected = answer.range.map(|range| range.end - range.start).or(answer.num_bytes);
        let (mut pieces, mut num_bytes) = (Vec::<Bytes>::new(), 0);
        while expected.unwrap_or(num_bytes) <= limit {
            let Some(piece) = self.client.with_timeout(0, answer.body.try_next()).await? else {
                if expected.is_some_and(|expected| expected != num_bytes) {
                    return Err(Failure::Broken("the answer is not as long as it says".into()));
                }
                return Ok(Some(pieces.concat().into()));
            };
            num_bytes += piece.len() as u64;
            pieces.push(piece);
            if expected.is_some_and(|expected| num_bytes > expected) {
                return Err(Failure::Broken("the answer is longer than it says".into()));
            }
        }
        Ok(None)
    }

    /// Requests the first `num_bytes` of the object. Unlike a HEAD, a GET returns the cause of an
    /// error, and works with a signed URL.
    pub(super) async fn start(&self, num_bytes: u64) -> Attempt<Answer> {
        match self.get(Some(0..num_bytes)).await {
            // An empty object has no first byte.
            Err(Failure::Answered(416, _) | Failure::Refused(_)) => self.get(None).await,
            other => other,
        }
    }

    /// `None` if there is no such object.
    pub(crate) async fn status(&self) -> Result<Option<Status>> {
        if self.is_root() {
            return Ok(None);
        }
        let attempt = || async {
            let answer = self.start(1).await?;
            let status = Status {
                num_bytes: answer.num_bytes.unwrap_or(0),
                version: answer.version.clone(),
            };
            // A connection is used again only if its answer was read.
            self.body(answer, 1).await.map(|_| status)
        };
        match self.retrying(attempt).await {
            Err(failure) if failure.is_missing() => Ok(None),
            other => other.map(Some).map_err(|failure| self.error("read", &failure)),
        }
    }

    /// The whole object, or `None` if `admit` rejects its size.
    pub(crate) async fn download(
        &self,
        (retries, deadline): (Option<u32>, Option<Duration>),
        admit: &(dyn Fn(u64) -> bool + Sync),
    ) -> Result<Option<Bytes>> {
        let attempt = || async {
            let answer = self.get(None).await?;
            match answer.num_bytes.is_none_or(admit) {
                true => self.body(answer, u64::MAX).await,
                false => Ok(None),
            }
        };
        let attempts =
            self.client.retrying(retries.unwrap_or(self.client.settings.retries), attempt);
        let outcome = match deadline {
            Some(limit) => tokio::time::timeout(limit, attempts).await.unwrap_or_else(|_| {
                Err(Failure::Refused(format!("it took longer than the timeout of {limit:?}")))
            }),
            None => attempts.await,
        };
        outcome.map_err(|failure| self.error("read", &failure))
    }

    /// The entries of this folder whose names start with `start`: all, or at least `enough`.
    /// The flag says whether the folder exists, which an empty marker object also shows.
    pub(crate) async fn list(
        &self,
        start: &str,
        enough: Option<usize>,
    ) -> Result<(Vec<Entry>, bool)> {
        let folder = if self.is_root() { String::new() } else { format!("{}/", self.key) };
        // object_store's Azure client leaves out a blob whose name is the whole prefix.
        let mut asked = start.to_owned();
        if self.client.settings.scheme == Scheme::Azure {
            asked.pop();
        }
        let prefix = Some(odd_keys::restore(&format!("{folder}{asked}")))
            .filter(|prefix| !prefix.is_empty());
        let (mut entries, mut exists, mut page_token) = (Vec::new(), self.is_root(), None);
        loop {
            let options = PaginatedListOptions {
                delimiter: Some("/".into()),
                max_keys: enough,
                page_token,
                ..PaginatedListOptions::default()
            };
            let page =
                self.call(0, |store| store.list_paginated(prefix.as_deref(), options.clone()));
            let page = page.await.map_err(|failure| self.error("list", &failure))?;
            let folders = page.result.common_prefixes.into_iter().map(|key| (key, true, 0, None));
            let files = page.result.objects.into_iter();
            let files = files.map(|it| (it.location, false, it.size, it.e_tag));
            for (key, is_folder, num_bytes, version) in folders.chain(files) {
                exists = true;
                let name = key.as_ref().strip_prefix(&folder);
                if let Some(name) = name.filter(|it| !it.is_empty() && it.starts_with(start)) {
                    let location = self.location.join(name);
                    entries.push(Entry { location, is_folder, num_bytes, version });
                }
            }
            page_token = page.page_token;
            if page_token.is_none() || enough.is_some() && exists {
                entries.sort_by(|a, b| a.location.cmp(&b.location));
                return Ok((entries, exists));
            }
        }
    }

    /// Makes this an object with `content`, in one request.
    pub(crate) async fn put(&self, content: Bytes) -> Result<()> {
        let put = self.call(content.len() as u64, |it| it.put(&self.key, content.clone().into()));
        put.await.map(drop).map_err(|failure| self.error("publish", &failure))
    }

    /// Deletes the object, which need not exist.
    pub(crate) async fn delete(&self) -> Result<()> {
        // Azure's client sends the key in the request's body, where `odd_keys` cannot unescape it.
        if self.client.settings.scheme == Scheme::Azure && odd_keys::is_escaped(self.key.as_ref()) {
            return Err(self.error("remove", &odd_keys::refused()));
        }
        match self.call(0, |store| store.delete(&self.key)).await {
            Err(failure) if !failure.is_missing() => Err(self.error("remove", &failure)),
            _ => Ok(()),
        }
    }

    /// Has the store copy this object of `num_bytes` to another key of the same bucket.
    pub(crate) async fn copy_to(&self, target: &Self, num_bytes: u64) -> Result<()> {
        // A copy on the server is far faster than an upload, so its timeout grows less with the
        // size.
        let copied = self.call(num_bytes / 64, |store| store.copy(&self.key, &target.key)).await;
        copied.map_err(|failure| self.error("copy", &failure))
    }
}
