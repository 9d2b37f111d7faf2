//! Takes the place of `online` in a build without the feature `hub`. Only the cache can be read.

use trainio_core::{Error, Progress, Result};

use super::{Repository, Revision};

pub(super) fn resolve(repository: &Repository, _: &dyn Progress) -> Result<Revision> {
    repository.cached()?.ok_or_else(|| refusal(repository))
}

pub(super) fn download(revision: &Revision, _: &[&String], _: &dyn Progress) -> Result<()> {
    Err(refusal(&revision.repository))
}

fn refusal(repository: &Repository) -> Error {
    Error::unsupported(format!("this build of trainio cannot download `{repository}` from the Hub"))
        .with_hint("give a local folder, or build trainio with the Cargo feature `hub`")
}
