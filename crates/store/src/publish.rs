//! Makes staged files visible under their final names.

use trainio_core::Result;

use crate::{Location, Replacement, Staged, remote};

/// Publishes a set of staged files together. Put last the entry file: the one that readers open
/// first, such as an index.
///
/// A failure or a kill leaves the old set or the new one: see [`Replacement`].
pub fn publish(files: impl IntoIterator<Item = Staged>) -> Result<()> {
    publish_together([files.into_iter().collect()], None)
}

/// [`publish`] for several sets that belong together, such as a training and a validation file:
/// a reader never finds one of them old and another new.
///
/// `shared` is a file that other sets use too, so it is replaced without ever being missing.
pub fn publish_together(
    sets: impl IntoIterator<Item = Vec<Staged>>,
    shared: Option<Staged>,
) -> Result<()> {
    let num_shared = usize::from(shared.is_some());
    let (mut others, mut entries) = (Vec::from_iter(shared), Vec::new());
    for mut set in sets {
        entries.extend(set.pop());
        others.extend(set);
    }
    if others.iter().chain(&entries).any(|file| file.upload.is_some()) {
        return remote::publish(others, entries);
    }
    let Some(last) = entries.last().or(others.last()) else { return Ok(()) };
    let mut replacement = Replacement::new(&Location::from(last.destination.as_path()).parent());
    for (number, file) in others.into_iter().chain(entries).enumerate() {
        replacement.stage(file, number < num_shared);
    }
    replacement.commit()
}

impl Location {
    /// Makes this a file with `content`, which appears whole or not at all.
    pub fn write(&self, content: &[u8]) -> Result<()> {
        let mut staged = Staged::create(self)?;
        staged.overwrite();
        staged.append(content)?;
        publish([staged])
    }

    /// Copies this file to `target` atomically. Within one bucket, the copy is made on the server.
    pub fn copy_to(&self, target: &Self) -> Result<()> {
        let source = self.open()?;
        if remote::copy_in_bucket(self, target, source.num_bytes())? {
            return Ok(());
        }
        let mut staged = Staged::create(target)?;
        staged.overwrite();
        source.for_each_block(|block| staged.append(block))?;
        publish([staged])
    }
}
