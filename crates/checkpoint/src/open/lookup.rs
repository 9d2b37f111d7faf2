//! Asking a folder for an entry, where a store that cannot be asked is an error and never a no.

use std::fmt;

use trainio_core::Result;

use crate::folder::Folder;

impl Folder {
    pub fn try_has_file(&self, name: &str) -> Result<bool> {
        let Some(file) = self.location(name) else { return Ok(self.has_file(name)) };
        Ok(file.try_exists()? && !file.try_is_folder()?)
    }

    pub fn try_subfolder(&self, name: &str) -> Result<Option<Self>> {
        let Some(inner) = self.location(name) else { return Ok(self.subfolder(name)) };
        Ok(inner.try_is_folder()?.then_some(Self::Disk(inner)))
    }

    /// What messages call the entry `name`.
    pub fn name_of(&self, name: &str) -> String {
        self.location(name).map_or_else(|| format!("{}/{name}", self.name()), |it| it.to_string())
    }
}

impl fmt::Debug for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}
