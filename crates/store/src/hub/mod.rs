//! Files of models and data sets on the Hugging Face Hub, kept in the cache that its own clients use.
//!
//! The variables in `settings` have the same meaning as in `huggingface_hub`. A timeout limits how
//! long the server may be silent, not a whole transfer, and an interrupted transfer resumes where
//! it stopped.
//!
//! The hf-hub crate (1.0) is not used, because it treats those variables differently from the
//! Python client: it has no offline mode, does not know `HUGGING_FACE_HUB_TOKEN`, and expands
//! nothing in `HF_HOME`. It also always depends on the Xet client, about a hundred crates.

mod cached;
#[cfg(feature = "hub")]
mod client;
#[cfg(feature = "hub")]
mod download;
mod model_files;
#[cfg_attr(not(feature = "hub"), path = "no_online.rs")]
mod online;
mod settings;

use std::fmt;
use std::path::PathBuf;

use trainio_core::{Error, ErrorKind, Progress, Result, Silent, display};

pub use self::model_files::{ADAPTER_WEIGHTS, WEIGHTS, is_asset, is_transformers_asset};
use crate::Location;

/// A model or a data set at one revision.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Repository {
    id: String,
    revision: String,
    is_dataset: bool,
}

/// A repository at one commit. Its files may not have been downloaded yet.
#[derive(Clone, Debug)]
pub struct Revision {
    repository: Repository,
    commit: String,
    files: Vec<String>,
    /// Whether `files` is the commit's full list. If not, it is inferred from the cache.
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

impl Repository {
    /// Reads a model's name, `[hf://]org/name[@revision]`. `None` if the Hub could not hold a model of that name.
    pub fn parse(name: &str) -> Option<Self> {
        let name = name.strip_prefix("hf://").unwrap_or(name);
        let (id, revision) = name.split_once('@').unwrap_or((name, "main"));
        let is_valid = id.split('/').count() <= 2 && is_plain_path(id) && is_plain_path(revision);
        is_valid.then(|| Self {
            id: id.to_owned(),
            revision: revision.to_owned(),
            is_dataset: false,
        })
    }

    /// Reads `hf://datasets/org/name[@revision][/path]`, and returns the path too.
    pub fn parse_dataset(name: &str) -> Result<(Self, &str)> {
        /// `text` cut at the slash after its first `count` parts.
        fn cut(text: &str, count: usize) -> (&str, &str) {
            let slash = text.match_indices('/').nth(count - 1);
            slash.map_or((text, ""), |(at, _)| (&text[..at], &text[at + 1..]))
        }
        let parsed = name.trim_end_matches('/').strip_prefix("hf://datasets/").and_then(|rest| {
            let has_slashes = cut(rest, 2).0.ends_with("@refs");
            let (repository, path) = cut(rest, if has_slashes { 4 } else { 2 });
            let repository = Self::parse(&repository.replace("%2F", "/"))?;
            Some((Self { is_dataset: true, ..repository }, path))
        });
        parsed.ok_or_else(|| {
            Error::usage(format!("`{name}` is not the name of a data set on the Hub"))
                .with_hint("write it as hf://datasets/org/name or hf://datasets/org/name@revision")
        })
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
    /// Files in the cache are not fetched again. See [`Repository::resolve`] for when the Hub is asked.
    pub fn fetch(&self, choose: impl Fn(Vec<String>) -> Vec<String>) -> Result<Location> {
        Ok(self.snapshot(choose, &Silent)?.folder)
    }

    /// [`Repository::fetch`], with progress and the commit.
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
    /// A full commit hash is looked up in the cache first. The cache is also used offline, and when
    /// the Hub cannot be reached or refuses access.
    pub fn resolve(&self) -> Result<Revision> {
        self.resolve_with_progress(&Silent)
    }

    /// [`Repository::resolve`], where the wait can be cancelled.
    pub fn resolve_with_progress(&self, progress: &dyn Progress) -> Result<Revision> {
        self.resolve_unless(|_| false, progress)
    }

    /// Asks the Hub, unless the revision is a commit hash that is cached, and either its list of
    /// files is stored or `is_enough` accepts it.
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
        online::resolve(self, progress)
    }

    fn is_pinned(&self) -> bool {
        self.revision.len() == 40 && self.revision.bytes().all(|it| it.is_ascii_hexdigit())
    }

    fn cache_folder(&self) -> PathBuf {
        settings::cache_folder().join(format!("{}--{}", self.kind(), self.id.replace('/', "--")))
    }

    /// The word for such repositories in the Hub's addresses and in its cache.
    fn kind(&self) -> &'static str {
        if self.is_dataset { "datasets" } else { "models" }
    }

    fn noun(&self) -> &'static str {
        if self.is_dataset { "data set" } else { "model" }
    }

    /// The address of a file, below that of the Hub.
    fn address(&self, commit: &str, name: &str) -> String {
        let kind = if self.is_dataset { "datasets/" } else { "" };
        format!("{kind}{}/resolve/{commit}/{name}", self.id)
    }
}

impl fmt::Display for Repository {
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

    /// Downloads those of the named files that are not cached, and returns the commit's local
    /// folder.
    pub fn download(&self, names: &[String], progress: &dyn Progress) -> Result<Location> {
        let (repository, noun) = (&self.repository, self.repository.noun());
        if let Some(name) = names.iter().find(|name| !is_file_path(name)) {
            let message = format!("the Hub {noun} `{repository}` names the file `{name}`");
            return Err(Error::bad_input(message + ", which could lead outside its folder"));
        }
        let (folder, missing) = (self.folder(), self.missing(names)?);
        let downloaded = match missing.first() {
            Some(name) if settings::is_offline() => {
                Err(not_cached(&format!("`{name}` of `{repository}`")))
            }
            Some(_) => online::download(self, &missing, progress),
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
                self.store_in_cache();
                Ok(folder)
            }
            other => other.map(|()| folder),
        }
    }

    fn folder(&self) -> Location {
        self.repository.cache_folder().join("snapshots").join(&self.commit).into()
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

/// Like [`is_file_path`], but allows only the characters of a model's name.
fn is_plain_path(path: &str) -> bool {
    path.split('/').all(is_plain_name)
}

fn is_plain_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(is_plain)
}
