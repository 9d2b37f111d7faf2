//! Opens the checkpoint of a published step.

use trainio_core::{Error, Result};

use super::Step;
use crate::Checkpoint;
use crate::folder::Folder;
use crate::formats::dcp::{self, INDEX};

impl Step {
    /// Opens the checkpoint, whatever other files the user has put beside it.
    pub fn open(&self) -> Result<Checkpoint> {
        let folder = self.folder.clone().ok_or_else(|| Error::usage("the step has no folder"))?;
        let checkpoint = dcp::read(&Folder::Disk(folder), &[self.stored_name(INDEX).into()])?;
        Ok(Checkpoint { run_step: Some(self.clone()), ..checkpoint })
    }
}
