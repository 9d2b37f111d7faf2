//! The hidden folder of a save that is in progress or was interrupted.

use trainio_core::Result;
use trainio_store::Location;

use super::{is_token, step_folder, token};

const HIDDEN: &str = ".unpublished-";

/// A save that has not ended. A local one writes its files in `folder`. In an object store the data
/// goes straight to `step`, and `folder` marks the save while it lasts.
pub(super) struct Unfinished {
    pub folder: Location,
    pub step: Location,
    pub number: u64,
    pub token: String,
}

impl Unfinished {
    pub(super) fn new(run: &Location, number: u64) -> Self {
        let (token, step) = (token(), step_folder(run, number));
        Self { folder: run.join(format!("{HIDDEN}{number}-{token}")), step, number, token }
    }

    /// The save that a hidden folder belongs to. `None` for a name that trainio does not make.
    pub(super) fn of(folder: &Location) -> Option<Self> {
        let name = folder.file_name();
        let (number, token) = name.strip_prefix(HIDDEN)?.split_once('-')?;
        let number = number.parse().ok()?;
        let step = step_folder(&folder.parent(), number);
        is_token(token).then(|| Self { folder: folder.clone(), step, number, token: token.into() })
    }

    pub(super) fn begin(&self) -> Result<()> {
        match self.folder.is_local() {
            true => self.folder.create_folder(),
            false => self.folder.join("begun").write(b""),
        }
    }
}
