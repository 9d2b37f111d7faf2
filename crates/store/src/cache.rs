//! The cache folder, which holds only data that can be rebuilt.

use std::env;
use std::path::PathBuf;

use trainio_core::{Error, Result};

use crate::Location;

/// Names of the cache's subfolders that are written outside the crate that lists and prunes the
/// cache.
pub mod cache_area {
    use std::path::PathBuf;

    use rustix::fs::{Access, access};
    use rustix::io::Errno;

    /// Indexes of datasets.
    pub const INDEXES: &str = "indexes";
    /// Blocks and whole files that were read from object storage.
    pub const OBJECTS: &str = "objects-v1";
    /// The file of blocks in [`OBJECTS`].
    pub const BLOCKS: &str = "blocks";
    /// Files that wait to be uploaded to object storage.
    pub const UPLOADS: &str = "uploads-v1";
    /// Tokenizers that were passed as in-memory objects rather than by name.
    pub const TOKENIZERS: &str = "tokenizers-v1";

    /// This user's folder for an area that only its owner may read. In a cache that several users
    /// share, the first user gets the plain name, and the others get their user id as a suffix, as
    /// in `objects-v1-1001`.
    pub fn private(area: PathBuf) -> PathBuf {
        if access(&area, Access::READ_OK | Access::WRITE_OK) != Err(Errno::ACCESS) {
            return area;
        }
        let mut name = area.into_os_string();
        name.push(format!("-{}", rustix::process::geteuid().as_raw()));
        name.into()
    }
}

/// `TRAINIO_CACHE`, else `trainio` in the platform's cache folder.
pub fn cache_folder() -> Result<Location> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let in_home = if cfg!(target_os = "macos") { "Library/Caches" } else { ".cache" };
    let platform = || variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(in_home)));
    let folder = variable("TRAINIO_CACHE").or_else(|| Some(platform()?.join("trainio")));
    folder.map(Location::from).ok_or_else(|| {
        Error::usage("there is no home folder to keep a cache in").with_hint("set TRAINIO_CACHE")
    })
}
