//! Downloads into the Hub's cache: `blobs/<tag>`, with a link to it in `snapshots/<commit>/`.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use aws_lc_rs::digest;
use reqwest::{Method, StatusCode};
use trainio_core::{Error, ErrorKind, Result, Unit};

use super::client::Client;
use super::{is_plain_name, settings};
use crate::http::header;
use crate::{Location, Lock, LockMode, Waiting};

/// A download fails after this many tries in a row that make no progress.
const NUM_TRIES: u32 = 6;

struct RemoteFile<'a> {
    name: &'a str,
    path: String,
    tag: String,
    num_bytes: Option<u64>,
    /// Whether the tag is the SHA-256 of the content, as it is for the Hub's large files.
    is_checksum: bool,
}

pub(super) fn files(client: &Client, commit: &str, names: &[&String]) -> Result<()> {
    let files = names.iter().map(|name| describe(client, commit, name));
    let files = files.collect::<Result<Vec<_>>>()?;
    let total = files.iter().map(|file| file.num_bytes).sum();
    let begin =
        || client.progress.begin(&format!("downloading {}", client.repository), total, Unit::Bytes);
    begin();
    let folder = client.repository.cache_folder();
    for (number, file) in files.iter().enumerate() {
        let blob = folder.join("blobs").join(&file.tag);
        let link = folder.join("snapshots").join(commit).join(file.name);
        // There is no timeout here, because the process that holds the lock has its own.
        let waiting = &mut Waiting::new(&file.name, Duration::MAX, client.progress);
        let _lock = lock(&folder, &file.tag, waiting)?;
        if waiting.has_begun() {
            begin();
            client.progress.add(files[..number].iter().filter_map(|it| it.num_bytes).sum());
        }
        match blob.exists() {
            true => client.progress.advance(file.num_bytes.unwrap_or(0))?,
            false => Transfer::open(client, file, &blob)?.finish(&blob)?,
        }
        if !link.exists() {
            create_parent(&link)?;
            let up = "../".repeat(file.name.split('/').count() + 1);
            // A link whose blob was deleted is in the way.
            let _ = fs::remove_file(&link);
            std::os::unix::fs::symlink(format!("{up}blobs/{}", file.tag), &link)
                .or_else(|_| fs::rename(&blob, &link))
                .map_err(|cause| Error::io("write", link.display(), cause))?;
        }
    }
    Ok(())
}

fn describe<'a>(client: &Client, commit: &str, name: &'a str) -> Result<RemoteFile<'a>> {
    // The URL parser escapes the rest.
    let escaped = name.replace('%', "%25").replace('?', "%3F").replace('#', "%23");
    let path = client.repository.address(commit, &escaped);
    let ask = || client.send(Method::HEAD, &path, 0, settings::metadata_timeout());
    let response = client.retry(NUM_TRIES, ask)?;
    let either = |linked, plain| header(&response, linked).or_else(|| header(&response, plain));
    let tag =
        either("x-linked-etag", "etag").map(|it| it.trim_start_matches("W/").trim_matches('"'));
    let tag = tag.filter(|tag| is_plain_name(tag));
    let tag =
        tag.ok_or_else(|| client.unreachable(&format!("it gives `{name}` no usable ETag")))?;
    let num_bytes = either("x-linked-size", "content-length").and_then(|it| it.parse().ok());
    let is_checksum = tag.len() == 64 && header(&response, "x-linked-etag").is_some();
    Ok(RemoteFile { name, path, tag: tag.to_owned(), num_bytes, is_checksum })
}

/// The lock that `huggingface_hub` takes for the same file.
fn lock(folder: &Path, tag: &str, waiting: &mut Waiting<'_>) -> Result<Lock> {
    let locks = folder.with_file_name(".locks");
    let path = locks.join(folder.file_name().unwrap_or_default()).join(format!("{tag}.lock"));
    create_parent(&path)?;
    Lock::take(&path, LockMode::Alone, waiting)
}

fn create_parent(path: &Path) -> Result<()> {
    Location::from(path).parent().create_folder()
}

/// A partial file that outlives a failure or a kill, so that the next run continues it.
struct Transfer<'a> {
    client: &'a Client<'a>,
    remote: &'a RemoteFile<'a>,
    partial: PathBuf,
    file: File,
    hasher: digest::Context,
    position: u64,
    /// The furthest position so far. A server that ignores ranges starts again from nothing.
    furthest: u64,
}

impl<'a> Transfer<'a> {
    fn open(client: &'a Client, remote: &'a RemoteFile, blob: &Path) -> Result<Self> {
        let partial = blob.with_file_name(format!("{}.trainio.incomplete", remote.tag));
        let failed = |cause| Error::io("write", blob.display(), cause);
        create_parent(&partial)?;
        let file = File::options().read(true).append(true).create(true).open(&partial);
        let (file, hasher) = (file.map_err(failed)?, digest::Context::new(&digest::SHA256));
        let mut transfer = Self { client, remote, partial, file, hasher, position: 0, furthest: 0 };
        if Some(transfer.file.metadata().map_err(failed)?.len()) > remote.num_bytes {
            transfer.restart().map_err(failed)?;
        }
        let mut block = vec![0; 1 << 20];
        while let count @ 1.. = transfer.file.read(&mut block).map_err(failed)? {
            transfer.count(&block[..count])?;
        }
        Ok(transfer)
    }

    fn finish(mut self, blob: &Path) -> Result<()> {
        let (client, RemoteFile { name, tag, .. }) = (self.client, self.remote);
        let mut is_whole = Some(self.position) == self.remote.num_bytes;
        while !is_whole {
            let before = self.furthest;
            is_whole = client
                .retry(NUM_TRIES, || match self.receive() {
                    Err(error) if error.kind() == ErrorKind::Io && self.furthest > before => {
                        Ok(Ok(false))
                    }
                    other => other.map(|written| written.map(|()| true)),
                })?
                .map_err(|cause| Error::io("write", blob.display(), cause))?;
        }
        let digest = self.hasher.finish();
        let found: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        if self.remote.is_checksum && found != *tag {
            let _ = fs::remove_file(&self.partial);
            let cause = format!("`{name}` arrived damaged: its SHA-256 is {found}, not {tag}");
            return Err(client.unreachable(&cause).with_hint("run again to download it afresh"));
        }
        let published = self.file.sync_all().and_then(|()| fs::rename(&self.partial, blob));
        published.map_err(|cause| Error::io("write", blob.display(), cause))
    }

    /// Requests the rest of the file once. The inner error is a disk error, which is not retried.
    fn receive(&mut self) -> Result<io::Result<()>> {
        let (client, remote, timeout) = (self.client, self.remote, settings::download_timeout());
        let mut response = client.send(Method::GET, &remote.path, self.position, timeout)?;
        let expected = format!("bytes {}-", self.position);
        if response.status() != StatusCode::PARTIAL_CONTENT {
            if let Err(cause) = self.restart() {
                return Ok(Err(cause));
            }
        } else if !header(&response, "content-range").is_some_and(|it| it.starts_with(&expected)) {
            return Err(
                client.unreachable(&format!("it sends the wrong part of `{}`", remote.name))
            );
        }
        let wrong_size = || client.unreachable(&format!("`{}` has the wrong size", remote.name));
        while let Some(chunk) = client.chunk(&mut response, timeout)? {
            if remote.num_bytes.is_some_and(|size| self.position + chunk.len() as u64 > size) {
                return Err(wrong_size());
            } else if let Err(cause) = self.file.write_all(&chunk) {
                return Ok(Err(cause));
            }
            self.count(&chunk)?;
        }
        remote
            .num_bytes
            .is_none_or(|size| size == self.position)
            .then_some(Ok(()))
            .ok_or_else(wrong_size)
    }

    fn count(&mut self, bytes: &[u8]) -> Result<()> {
        if self.remote.is_checksum {
            self.hasher.update(bytes);
        }
        self.position += bytes.len() as u64;
        let gained = self.position.saturating_sub(self.furthest);
        self.furthest += gained;
        self.client.progress.advance(gained)
    }

    fn restart(&mut self) -> io::Result<()> {
        (self.position, self.hasher) = (0, digest::Context::new(&digest::SHA256));
        self.file.set_len(0).and_then(|()| self.file.rewind())
    }
}
