//! Steps in an object store, where no folder can be renamed.
//!
//! Ranks write straight into the step's folder, under names that carry the token of their save, so
//! they disturb neither an earlier save of that step nor a later one. The manifest makes a step:
//! it comes last and goes first. A hidden folder marks each save or deletion while it lasts, and
//! tells the next save what a killed one has left.

use trainio_core::Result;
use trainio_store::{Location, Staged, publish};

use super::save::{HIDDEN, staged};
use super::{MANIFEST, step_folder};
use crate::folder::Folder;
use crate::formats::dcp::{self, INDEX};

const DELETION: &str = "deleted";

/// The work that a hidden folder stands for.
pub(super) struct Unfinished {
    marker: Location,
    step: Location,
    token: String,
}

impl Unfinished {
    /// `None` for a local folder, which holds all of its work itself.
    pub fn of(marker: &Location) -> Option<Self> {
        let name = Some(marker.file_name()).filter(|_| !marker.is_local())?;
        let (number, token) = name.strip_prefix(HIDDEN)?.split_once('-')?;
        let step = step_folder(&marker.parent(), number.parse().ok()?);
        Some(Self { marker: marker.clone(), step, token: token.into() })
            .filter(|_| !token.is_empty())
    }

    pub fn begin(&self) -> Result<()> {
        self.marker.join("begun").write(b"")
    }

    pub fn data_file(&self, rank: usize) -> Location {
        self.step.join(format!("__{rank}_0.{}.distcp", self.token))
    }

    /// Makes the data a step. An earlier save of it moves to `aside`; the result says if there was one.
    pub fn publish(&self, index: &[u8], manifest: &[u8], aside: &Location) -> Result<bool> {
        // Shares that overlap or leave gaps must fail now, and not at the restore.
        let trial = format!(".index-{}", self.token);
        self.step.join(&trial).write(index)?;
        dcp::read(&Folder::Disk(self.step.clone()), std::slice::from_ref(&trial))?;
        self.step.join(&trial).remove()?;

        let mut old = files(&self.step)?;
        old.retain(|file| !file.file_name().contains(&self.token));
        old.iter().try_for_each(|file| file.copy_to(&aside.join(file.file_name())))?;
        let new = [(INDEX, index), (MANIFEST, manifest)];
        let new = new.iter().map(|(name, content)| staged(&self.step.join(name), content));
        publish(new.collect::<Result<Vec<Staged>>>()?)?;
        let is_replaced = |file: &&Location| [INDEX, MANIFEST].contains(&file.file_name().as_str());
        old.iter().filter(|file| !is_replaced(file)).try_for_each(Location::remove)?;
        Ok(!old.is_empty())
    }

    /// Deletes whatever of this work did not become a step, and then the marker.
    pub fn clear(&self) -> Result<()> {
        let manifest = self.step.join(MANIFEST);
        let manifest = manifest.try_exists()?.then(|| manifest.read()).transpose()?;
        let is_published = |text: &Vec<u8>| String::from_utf8_lossy(text).contains(&self.token);
        if self.token == DELETION && manifest.is_none() {
            self.step.remove()?;
        } else if !manifest.as_ref().is_some_and(is_published) && self.step.try_exists()? {
            let (ours, others): (Vec<_>, Vec<_>) =
                self.step.list()?.into_iter().partition(|it| it.file_name().contains(&self.token));
            ours.iter().try_for_each(Location::remove)?;
            // An index and leases with no data are what a kill just before the manifest leaves.
            if others.iter().all(|file| file.file_name().starts_with('.')) {
                self.step.remove()?;
            }
        }
        self.marker.remove()
    }
}

/// The files of a step, with the manifest last. Leases are not among them.
fn files(step: &Location) -> Result<Vec<Location>> {
    let entries = step.entries()?.into_iter().filter(|entry| !entry.is_folder);
    let mut files: Vec<_> = entries.map(|entry| entry.location).collect();
    files.retain(|file| file.file_name() == INDEX || !file.file_name().starts_with('.'));
    files.sort_by_key(|file| file.file_name() == MANIFEST);
    Ok(files)
}

/// Takes a step out of the run, after copying it to `aside` if that is given.
pub(super) fn withdraw(run: &Location, number: u64, aside: Option<&Location>) -> Result<()> {
    let step = step_folder(run, number);
    if let Some(aside) = aside {
        files(&step)?.iter().try_for_each(|file| file.copy_to(&aside.join(file.file_name())))?;
    }
    let marker = run.join(format!("{HIDDEN}{number}-{DELETION}"));
    let deletion = Unfinished { marker, step, token: DELETION.into() };
    deletion.begin()?;
    deletion.step.join(MANIFEST).remove()?;
    deletion.clear()
}
