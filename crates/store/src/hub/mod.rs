//! Files of models on the Hugging Face Hub, kept in the cache that its own clients use.
//!
//! `HF_HOME`, `HF_HUB_CACHE`, `HF_TOKEN`, `HF_TOKEN_PATH`, `HF_ENDPOINT`, `HF_HUB_OFFLINE` and the
//! two `HF_HUB_*_TIMEOUT` variables mean what they mean to `huggingface_hub`. A timeout limits one
//! silence, never a whole transfer, and a transfer that is cut off continues where it stopped.
//!
//! The hf-hub crate would bring the whole Xet client along, about a hundred crates, for two kinds
//! of request.

mod client;
mod download;
mod model_files;
mod settings;

use std::path::{Path, PathBuf};
use std::{fmt, fs};

use serde::Deserialize;
use trainio_core::{Error, ErrorKind, Progress, Result, Silent};

use self::client::Client;
pub use self::model_files::{ADAPTER_WEIGHTS, WEIGHTS, is_asset, is_transformers_asset};
use crate::Location;

/// A model at one revision, written `[hf://]org/name[@revision]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Model {
    id: String,
    revision: String,
}

/// A model at one commit, of which nothing need have been downloaded.
#[derive(Clone, Debug)]
pub struct Revision {
    model: Model,
    commit: String,
    files: Vec<String>,
    is_local: bool,
}

/// Downloaded files of one commit.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Snapshot {
    /// The local folder that holds them.
    pub folder: Location,
    /// The commit.
    pub commit: String,
}

impl Model {
    /// Reads a model's name. `None` if the Hub could not hold a model of that name.
    pub fn parse(name: &str) -> Option<Self> {
        let name = name.strip_prefix("hf://").unwrap_or(name);
        let (id, revision) = name.split_once('@').unwrap_or((name, "main"));
        let is_valid = id.split('/').count() <= 2 && is_plain_path(id) && is_plain_path(revision);
        is_valid.then(|| Self { id: id.to_owned(), revision: revision.to_owned() })
    }

    /// The model that `source` names, if it starts with `hf://`.
    pub fn from_uri(source: &str) -> Result<Option<Self>> {
        let malformed = || {
            Error::usage(format!("`{source}` is not the name of a Hub model"))
                .with_hint("write it as hf://org/name or hf://org/name@revision")
        };
        source.starts_with("hf://").then(|| Self::parse(source).ok_or_else(malformed)).transpose()
    }

    /// The name without the revision, such as `org/name`.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// A local folder with the files that `choose` picks from the model's list of files.
    ///
    /// Files in the cache are not fetched again. Offline, or when the Hub cannot be reached, the
    /// cached revision is used as it is.
    pub fn fetch(&self, choose: impl FnOnce(Vec<String>) -> Vec<String>) -> Result<Location> {
        Ok(self.snapshot(choose, &Silent)?.folder)
    }

    /// [`Model::fetch`], with progress and the commit.
    pub fn snapshot(
        &self,
        choose: impl FnOnce(Vec<String>) -> Vec<String>,
        progress: &dyn Progress,
    ) -> Result<Snapshot> {
        let revision = self.resolve_with_progress(progress)?;
        let mut chosen = choose(revision.files.clone());
        chosen.retain(|name| !revision.is_local || revision.files.contains(name));
        Ok(Snapshot { folder: revision.download(&chosen, progress)?, commit: revision.commit })
    }

    /// Finds the commit and its files. Offline, or when the Hub cannot be reached, those are the
    /// cached commit and the files of it that the cache has.
    pub fn resolve(&self) -> Result<Revision> {
        self.resolve_with_progress(&Silent)
    }

    /// [`Model::resolve`], where the wait can be cancelled.
    pub fn resolve_with_progress(&self, progress: &dyn Progress) -> Result<Revision> {
        if settings::is_offline() {
            return self.cached().ok_or_else(|| not_cached(&format!("`{self}`")));
        }
        match self.ask(progress) {
            Err(error) if error.kind() == ErrorKind::Io => self.cached().ok_or(error),
            other => other,
        }
    }

    fn ask(&self, progress: &dyn Progress) -> Result<Revision> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
            #[serde(default)]
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let client = Client::new(self, progress)?;
        let revision = self.revision.replace('/', "%2F");
        let answer = client.get(&format!("api/models/{}/revision/{revision}", self.id))?;
        let info = serde_json::from_slice::<Info>(&answer).ok().filter(|it| is_plain_name(&it.sha));
        let info = info.ok_or_else(|| client.unreachable("its answer names no commit"))?;
        let names = info.siblings.into_iter().map(|file| file.rfilename);
        let files = names.filter(|name| is_file_path(name)).collect();
        Ok(Revision { model: self.clone(), commit: info.sha, files, is_local: false })
    }

    fn cached(&self) -> Option<Revision> {
        let folder = self.cache_folder();
        let reference = fs::read_to_string(folder.join("refs").join(&self.revision));
        let commit = reference.as_deref().unwrap_or(&self.revision).trim().to_owned();
        let snapshot = Some(folder.join("snapshots").join(&commit));
        let snapshot = snapshot.filter(|it| is_plain_name(&commit) && it.is_dir())?;
        let mut files = files_in(&snapshot);
        files.sort();
        Some(Revision { model: self.clone(), commit, files, is_local: true })
    }

    fn cache_folder(&self) -> PathBuf {
        settings::cache_folder().join(format!("models--{}", self.id.replace('/', "--")))
    }
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.revision.as_str() {
            "main" => f.write_str(&self.id),
            revision => write!(f, "{}@{revision}", self.id),
        }
    }
}

impl Revision {
    /// The commit, which identifies the content.
    pub fn commit(&self) -> &str {
        &self.commit
    }

    /// The names of its files.
    pub fn files(&self) -> &[String] {
        &self.files
    }

    /// Whether the Hub was not asked or did not answer, so that [`Revision::files`] may be a part.
    pub fn is_from_cache(&self) -> bool {
        self.is_local
    }

    /// A note, if the Hub may have a later commit than this one.
    pub fn staleness(&self) -> Option<String> {
        let cause = "the Hub is offline or out of reach";
        self.is_local.then(|| format!("{cause}, so this is the cached commit {}", self.commit))
    }

    /// The commit's local folder, once the named files are in it.
    pub fn download(&self, names: &[String], progress: &dyn Progress) -> Result<Location> {
        let Self { model, commit, .. } = self;
        let folder = model.cache_folder();
        let snapshot = folder.join("snapshots").join(commit);
        if let Some(name) = names.iter().find(|name| !is_file_path(name)) {
            let message = format!("the Hub model `{model}` names the file `{name}`");
            return Err(Error::bad_input(message + ", which could lead outside its folder"));
        }
        let missing: Vec<_> = names.iter().filter(|name| !snapshot.join(name).exists()).collect();
        match missing.first() {
            Some(name) if settings::is_offline() => {
                return Err(not_cached(&format!("`{name}` of `{model}`")));
            }
            Some(_) => download::files(&Client::new(model, progress)?, commit, &missing)?,
            None => {}
        }
        // This is how the revision's name is understood offline. A read-only cache does without.
        let reference = Location::from(folder.join("refs").join(&model.revision));
        let is_known = reference.read_text().is_ok_and(|it| it == *commit);
        if !is_known && model.revision != *commit && snapshot.is_dir() {
            let _ = crate::Staged::create(&reference).and_then(|mut file| {
                file.append(commit.as_bytes()).and_then(|()| crate::publish([file]))
            });
        }
        Ok(snapshot.into())
    }
}

fn not_cached(what: &str) -> Error {
    Error::new(
        ErrorKind::NotFound,
        format!("{what} is not in the Hub cache, and offline mode is on"),
    )
    .with_hint("unset HF_HUB_OFFLINE, or give a local folder")
}

/// The files in a snapshot, by relative name.
fn files_in(folder: &Path) -> Vec<String> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type().is_ok_and(|it| it.is_dir()) {
            names.extend(files_in(&entry.path()).iter().map(|inner| format!("{name}/{inner}")));
        } else if entry.path().exists() {
            names.push(name);
        }
    }
    names.retain(|name| is_file_path(name));
    names
}

/// Whether `path` is not hidden, and stays inside any folder that it is joined to.
fn is_file_path(path: &str) -> bool {
    let is_visible = |name: &str| !name.is_empty() && !name.starts_with('.');
    path.split('/').all(is_visible) && !path.contains(|c: char| c.is_control() || c == '\\')
}

/// The same, in the few characters of a model's name.
fn is_plain_path(path: &str) -> bool {
    path.split('/').all(is_plain_name)
}

fn is_plain_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(is_plain)
}
