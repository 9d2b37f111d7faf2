//! What a listing says about one file or folder.

use crate::Location;

/// A file or folder, as a listing describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// Where it is.
    pub location: Location,
    /// Whether it is a folder.
    pub is_folder: bool,
    /// The size of a file.
    pub num_bytes: u64,
    /// The ETag of an object.
    pub version: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    File,
    Folder,
}

impl Kind {
    pub(crate) fn of(is_folder: bool) -> Self {
        if is_folder { Self::Folder } else { Self::File }
    }
}
