//! The root folder of a cache, and the paths of the areas (subfolders) in it.

use std::path::{Path, PathBuf};

use trainio_core::{Error, Result};
use trainio_store::{Location, cache_folder};

use crate::files::resolved;

/// A local folder that keeps results by key. Every result in it is a folder.
#[derive(Clone, Debug)]
pub struct Cache {
    folder: Location,
}

impl Cache {
    /// The cache in `TRAINIO_CACHE`, else in the platform's cache folder.
    pub fn standard() -> Result<Self> {
        cache_folder().map(Self::at)
    }

    /// The cache in `folder`, which is made when it is first written to.
    pub fn at(folder: Location) -> Self {
        Self { folder }
    }

    /// The cache's folder.
    pub fn folder(&self) -> &Location {
        &self.folder
    }

    pub(crate) fn entries(&self) -> Result<PathBuf> {
        self.area("results-v1")
    }

    pub(crate) fn area(&self, name: impl AsRef<Path>) -> Result<PathBuf> {
        let folder = self.folder.local_path().ok_or_else(|| {
            Error::usage(format!("a cache needs a local folder, and `{}` is none", self.folder))
        })?;
        resolved(&folder.join(name))
    }
}
