//! Files of models on the Hugging Face Hub, kept in the cache that its own clients use.
//!
//! The variables in `settings` mean what they mean to `huggingface_hub`. A timeout limits one
//! silence, never a whole transfer, and a transfer that is cut off continues where it stopped.
//!
//! The hf-hub crate (1.0) is not used, because it reads those variables otherwise than the Python
//! client does: it has no offline mode, does not know `HUGGING_FACE_HUB_TOKEN`, and expands nothing
//! in `HF_HOME`. It also always brings the Xet client along, about a hundred crates.

mod cached;
mod client;
mod download;
mod model_files;
mod settings;

use std::fmt;
use std::path::PathBuf;

use reqwest::Method;
use serde::Deserialize;
use trainio_core::{Error, ErrorKind, Progress, Result, Silent, display};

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
    /// Whether `files` is the commit's own list. If not, it is what the cache suggests.
    is_listed: bool,
    /// Whether the Hub was not asked, and may have a later commit.
    is_stale: bool,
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
    /// Files in the cache are not fetched again. See [`Model::resolve`] for when the Hub is asked.
    pub fn fetch(&self, choose: impl Fn(Vec<String>) -> Vec<String>) -> Result<Location> {
        Ok(self.snapshot(choose, &Silent)?.folder)
    }

    /// [`Model::fetch`], with progress and the commit.
    pub fn snapshot(
        &self,
        choose: impl Fn(Vec<String>) -> Vec<String>,
        progress: &dyn Progress,
    ) -> Result<Snapshot> {
        let is_enough = |cached: &Revision| {
            let chosen = choose(cached.files.clone());
            !chosen.is_empty() && cached.missing(&chosen).is_ok_and(|it| it.is_empty())
        };
        let revision = self.resolve_unless(is_enough, progress)?;
        let folder = revision.download(&choose(revision.files.clone()), progress)?;
        Ok(Snapshot { folder, commit: revision.commit })
    }

    /// Finds the commit and its files.
    ///
    /// The cache answers for a commit that is named in full. It also answers offline, and when the
    /// Hub cannot be reached or refuses access.
    pub fn resolve(&self) -> Result<Revision> {
        self.resolve_with_progress(&Silent)
    }

    /// [`Model::resolve`], where the wait can be cancelled.
    pub fn resolve_with_progress(&self, progress: &dyn Progress) -> Result<Revision> {
        self.resolve_unless(|_| false, progress)
    }

    /// Asks the Hub, unless this is a cached commit that has its list of files or `is_enough`.
    fn resolve_unless(
        &self,
        is_enough: impl Fn(&Revision) -> bool,
        progress: &dyn Progress,
    ) -> Result<Revision> {
        if settings::is_offline() {
            return self.cached()?.ok_or_else(|| not_cached(&format!("`{self}`")));
        } else if self.is_pinned()
            && let Some(cached) = self.cached()?.filter(|it| it.is_listed || is_enough(it))
        {
            return Ok(cached);
        }
        let client = Client::new(self, progress)?;
        match self.ask(&client) {
            Err(error) if error.kind() == ErrorKind::Io || client.was_denied() => {
                self.cached()?.ok_or(error)
            }
            Ok(latest) => {
                let older = self.cached()?.filter(|it| it.commit != latest.commit);
                Ok(older.filter(|_| latest.is_withheld(&client)).unwrap_or(latest))
            }
            other => other,
        }
    }

    fn is_pinned(&self) -> bool {
        self.revision.len() == 40 && self.revision.bytes().all(|it| it.is_ascii_hexdigit())
    }

    fn ask(&self, client: &Client) -> Result<Revision> {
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
        let revision = self.revision.replace('/', "%2F");
        let answer = client.get(&format!("api/models/{}/revision/{revision}", self.id))?;
        let info = serde_json::from_slice::<Info>(&answer).ok().filter(|it| is_plain_name(&it.sha));
        let info = info.ok_or_else(|| client.unreachable("its answer names no commit"))?;
        let names = info.siblings.into_iter().map(|file| file.rfilename);
        let files = names.filter(|name| is_file_path(name)).collect();
        Ok(Revision {
            model: self.clone(),
            commit: info.sha,
            files,
            is_listed: true,
            is_stale: false,
        })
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

    /// Whether [`Revision::files`] is known to be all of them. It is not if the Hub was not asked
    /// and the cache has no list of the commit's files.
    pub fn is_listed(&self) -> bool {
        self.is_listed
    }

    /// A note, if the Hub may have a later commit than this one.
    pub fn staleness(&self) -> Option<String> {
        let cause = "the Hub is offline, out of reach or refuses access";
        self.is_stale.then(|| format!("{cause}, so this is the cached commit {}", self.commit))
    }

    /// The commit's local folder, once the named files are in it.
    pub fn download(&self, names: &[String], progress: &dyn Progress) -> Result<Location> {
        let Self { model, commit, .. } = self;
        if let Some(name) = names.iter().find(|name| !is_file_path(name)) {
            let message = format!("the Hub model `{model}` names the file `{name}`");
            return Err(Error::bad_input(message + ", which could lead outside its folder"));
        }
        let (folder, missing) = (self.folder(), self.missing(names)?);
        let downloaded = match missing.first() {
            Some(name) if settings::is_offline() => {
                Err(not_cached(&format!("`{name}` of `{model}`")))
            }
            Some(_) => download::files(&Client::new(model, progress)?, commit, &missing),
            None => Ok(()),
        };
        match downloaded {
            Err(error) if !self.is_listed && error.kind() != ErrorKind::Cancelled => {
                let missing = display::names(&missing);
                Err(error.with_hint(format!(
                    "the cache does not say whether the model has {missing}, which would change \
                     the result; run once with access to the Hub, or give the folder `{folder}` \
                     to use it as it is"
                )))
            }
            Ok(()) if folder.try_is_folder()? => {
                self.remember();
                Ok(folder)
            }
            other => other.map(|()| folder),
        }
    }

    /// The Hub describes a gated model to anyone, and refuses only its files.
    fn is_withheld(&self, client: &Client) -> bool {
        self.files.iter().find(|name| is_asset(name) && is_plain_path(name)).is_some_and(|name| {
            let path = format!("{}/resolve/{}/{name}", self.model.id, self.commit);
            let answer = client.send(Method::HEAD, &path, 0, settings::question_timeout());
            answer.is_err() && client.was_denied()
        })
    }

    fn folder(&self) -> Location {
        self.model.cache_folder().join("snapshots").join(&self.commit).into()
    }

    /// Those of `names` that are not in the cache.
    fn missing<'a>(&self, names: &'a [String]) -> Result<Vec<&'a String>> {
        let (folder, mut missing) = (self.folder(), Vec::new());
        for name in names {
            let path = folder.path().join(name);
            if !path.try_exists().map_err(|cause| Error::io("read", path.display(), cause))? {
                missing.push(name);
            }
        }
        Ok(missing)
    }
}

fn not_cached(what: &str) -> Error {
    Error::new(
        ErrorKind::NotFound,
        format!("{what} is not in the Hub cache, and offline mode is on"),
    )
    .with_hint("unset HF_HUB_OFFLINE, or give a local folder")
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
