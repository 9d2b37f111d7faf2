//! Files of models on the Hugging Face Hub, kept in the cache that its own clients use.
//!
//! `HF_HOME`, `HF_HUB_CACHE`, `HF_TOKEN`, `HF_ENDPOINT`, `HF_HUB_OFFLINE` and the two
//! `HF_HUB_*_TIMEOUT` variables mean what they mean to `huggingface_hub`.

use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};
use trainio_core::{Error, ErrorKind, Result};

use crate::Location;

/// A model at one revision, written `[hf://]org/name[@revision]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Model {
    id: String,
    revision: String,
}

impl Model {
    /// Reads a model's name. `None` if the Hub could not hold a model of that name.
    pub fn parse(name: &str) -> Option<Self> {
        let name = name.strip_prefix("hf://").unwrap_or(name);
        let (id, revision) = name.split_once('@').unwrap_or((name, "main"));
        let is_valid = id.split('/').count() <= 2 && is_plain_path(id) && is_plain_path(revision);
        is_valid.then(|| Self { id: id.to_owned(), revision: revision.to_owned() })
    }

    /// A local folder with the files that `choose` picks from the model's list of files.
    ///
    /// Files in the cache are not fetched again. Offline, or when the Hub cannot be reached, the
    /// cached revision is used as it is.
    pub fn fetch(&self, choose: impl FnOnce(Vec<String>) -> Vec<String>) -> Result<Location> {
        if is_offline() {
            return self.cached_snapshot().ok_or_else(|| {
                let message =
                    format!("`{}` is not in the Hub cache, and offline mode is on", self.id);
                Error::new(ErrorKind::NotFound, message)
                    .with_hint("unset HF_HUB_OFFLINE, or give a local folder")
            });
        }
        let revision = self.revision.clone();
        let timeout = seconds_from_env("HF_HUB_ETAG_TIMEOUT", 10);
        let info = match self.request(timeout, |repo| repo.info().revision(revision).send()) {
            Err(error) if error.kind() == ErrorKind::Io => {
                return self.cached_snapshot().ok_or(error);
            }
            other => other?,
        };
        let commit = info.sha.filter(|commit| is_plain_path(commit)).ok_or_else(|| {
            Error::new(ErrorKind::Io, format!("the Hub names no commit for `{}`", self.id))
        })?;
        let snapshot = self.cache_folder().join("snapshots").join(commit);
        let names = info.siblings.into_iter().flatten().map(|file| file.rfilename);
        for name in choose(names.filter(|name| is_plain_path(name)).collect()) {
            // Downloading by the revision's name also records it for offline use.
            if !snapshot.join(&name).exists() || self.cached_snapshot().as_ref() != Some(&snapshot)
            {
                self.download(name)?;
            }
        }
        Ok(snapshot)
    }

    fn download(&self, name: String) -> Result<()> {
        // The variable limits one silence, and we can only limit the whole transfer.
        let timeout = seconds_from_env("HF_HUB_DOWNLOAD_TIMEOUT", 10).saturating_mul(60);
        let revision = self.revision.clone();
        self.request(timeout, |repo| {
            repo.download_file().filename(name).revision(revision).send()
        })?;
        Ok(())
    }

    /// Makes one request on a thread of its own, because the client has no time limit.
    fn request<T: Send + 'static>(
        &self,
        timeout: Duration,
        send: impl FnOnce(HFRepositorySync<RepoTypeModel>) -> Result<T, HFError> + Send + 'static,
    ) -> Result<T> {
        let (sender, receiver) = mpsc::channel();
        let id = self.id.clone();
        thread::spawn(move || {
            let (owner, name) = hf_hub::split_id(&id);
            let client = HFClient::builder().retry_max_attempts(2).build_sync();
            let _ = sender.send(client.and_then(|client| send(client.model(owner, name))));
        });
        match receiver.recv_timeout(timeout) {
            Ok(answer) => answer.map_err(|cause| self.explain(&cause)),
            Err(_) => Err(self.unreachable(&format!("no answer in {} s", timeout.as_secs()))),
        }
    }

    fn explain(&self, cause: &HFError) -> Error {
        let Self { id, revision } = self;
        let not_found = |message| Error::new(ErrorKind::NotFound, message);
        match cause {
            HFError::RepoNotFound { .. } => not_found(format!("the Hub has no model `{id}`"))
                .with_hint("check the name; for a private model, set HF_TOKEN"),
            HFError::RevisionNotFound { .. } => {
                not_found(format!("the Hub model `{id}` has no revision `{revision}`"))
            }
            HFError::EntryNotFound { path, .. } => {
                not_found(format!("the Hub model `{id}` has no file `{path}`"))
            }
            HFError::AuthRequired { .. } | HFError::Forbidden { .. } => not_found(format!(
                "the Hub refuses access to `{id}`: it is gated, private or missing"
            ))
            .with_hint("check the name, accept the model's terms, and set HF_TOKEN"),
            _ => self.unreachable(&cause.to_string()),
        }
    }

    fn unreachable(&self, cause: &str) -> Error {
        Error::new(ErrorKind::Io, format!("cannot fetch `{}` from the Hub: {cause}", self.id))
            .with_hint("check the network, or give a local folder")
    }

    fn cache_folder(&self) -> Location {
        let name = format!("models--{}", self.id.replace('/', "--"));
        Location::from(hf_hub::resolve_cache_dir()).join(name)
    }

    fn cached_snapshot(&self) -> Option<Location> {
        let folder = self.cache_folder();
        let reference = folder.join("refs").join(&self.revision).read_text();
        let commit = reference.unwrap_or_else(|_| self.revision.clone());
        Some(folder.join("snapshots").join(commit.trim())).filter(Location::is_folder)
    }
}

/// Whether `path` stays inside any folder that it is joined to.
fn is_plain_path(path: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    path.split('/')
        .all(|part| !part.is_empty() && !part.starts_with('.') && part.chars().all(is_plain))
}

fn is_offline() -> bool {
    ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]
        .iter()
        .filter_map(|name| env::var(name).ok())
        .any(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

fn seconds_from_env(name: &str, default: u64) -> Duration {
    Duration::from_secs(env::var(name).ok().and_then(|text| text.parse().ok()).unwrap_or(default))
}
