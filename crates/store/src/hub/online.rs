//! The two things that need the Hub itself: finding a revision's commit, and downloading its files.

use reqwest::Method;
use serde::Deserialize;
use trainio_core::{ErrorKind, Progress, Result};

use super::client::Client;
use super::{
    Repository, Revision, download, is_asset, is_file_path, is_plain_name, is_plain_path, settings,
};

/// The latest commit of `repository`, or the cached one if the Hub is out of reach or refuses access.
pub(super) fn resolve(repository: &Repository, progress: &dyn Progress) -> Result<Revision> {
    let client = Client::new(repository, progress)?;
    match repository.ask(&client) {
        Err(error) if error.kind() == ErrorKind::Io || client.was_denied() => {
            repository.cached()?.ok_or(error)
        }
        Ok(latest) => {
            let older = repository.cached()?.filter(|it| it.commit != latest.commit);
            Ok(older.filter(|_| latest.is_access_denied(&client)).unwrap_or(latest))
        }
        other => other,
    }
}

pub(super) fn download(
    revision: &Revision,
    names: &[&String],
    progress: &dyn Progress,
) -> Result<()> {
    download::files(&Client::new(&revision.repository, progress)?, &revision.commit, names)
}

impl Repository {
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
        let answer = client.get(&format!("api/{}/{}/revision/{revision}", self.kind(), self.id))?;
        let info = serde_json::from_slice::<Info>(&answer).ok().filter(|it| is_plain_name(&it.sha));
        let info = info.ok_or_else(|| client.unreachable("its answer names no commit"))?;
        let names = info.siblings.into_iter().map(|file| file.rfilename);
        let files = names.filter(|name| is_file_path(name)).collect();
        Ok(Revision {
            repository: self.clone(),
            commit: info.sha,
            files,
            is_listed: true,
            is_stale: false,
        })
    }
}

impl Revision {
    /// Whether the Hub denies access to the files. It lists a gated model for anyone, so only a
    /// request for a file shows this.
    fn is_access_denied(&self, client: &Client) -> bool {
        self.files.iter().find(|name| is_asset(name) && is_plain_path(name)).is_some_and(|name| {
            let path = self.repository.address(&self.commit, name);
            let answer = client.send(Method::HEAD, &path, 0, settings::metadata_timeout());
            answer.is_err() && client.was_denied()
        })
    }
}
