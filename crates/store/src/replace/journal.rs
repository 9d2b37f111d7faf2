//! The journal of a replacement in one folder, and how to undo or finish what it lists.
//!
//! A journal is the file `.trainio-replacing/ID.OWNER.STATE`. The folder exists only while it holds
//! one, so a reader learns from one `stat` that there is nothing to do. Renaming a journal changes
//! its owner and its state in one step that only one process can win, on any node.
//!
//! A journal names only files of its own folder. A replacement that spans folders has a journal in
//! each. The first is the leader, whose state decides for the others, its followers.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result};

use crate::held_locks::touch;
use crate::local::{Access, Stamp, found, own_name, remove_file, rename_new, sync_folder};
use crate::{Versioned, WriterId};

pub(crate) const FOLDER: &str = ".trainio-replacing";
/// The owner in the name of a journal that a process abandoned while it kept running.
const NO_OWNER: &str = "nobody";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    /// The writer may still commit.
    Pending,
    /// The old files must be restored.
    Aborted,
    /// The new files are final.
    Committed,
}

impl State {
    fn name(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Aborted => "aborted",
            Self::Committed => "committed",
        }
    }
}

/// A name or path, which is stored as text unless it is not UTF-8.
#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
enum Name {
    Text(String),
    Bytes(Vec<u8>),
}

impl Name {
    fn of(name: &OsStr) -> Self {
        name.to_str()
            .map_or_else(|| Self::Bytes(name.as_encoded_bytes().into()), |it| Self::Text(it.into()))
    }

    /// The relative path from one folder to another, which stays valid when both are moved or
    /// mounted elsewhere.
    fn between(from: &Path, to: &Path) -> Self {
        let num_common = from.iter().zip(to).take_while(|(a, b)| a == b).count();
        let up = from.iter().skip(num_common).map(|_| OsStr::new(".."));
        Self::of(up.chain(to.iter().skip(num_common)).collect::<PathBuf>().as_os_str())
    }

    fn get(&self) -> OsString {
        match self {
            Self::Text(text) => text.into(),
            Self::Bytes(bytes) => OsString::from_vec(bytes.clone()),
        }
    }

    fn is_file_name(&self) -> bool {
        let name = self.get();
        Path::new(&name).file_name() == Some(&name)
    }
}

/// What happens to one file.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Change {
    name: Name,
    pub old: Option<Stamp>,
    new: Option<Stamp>,
    /// The writer that staged the new file. An undo renames the file back to that writer's partial
    /// file.
    staged_by: Option<String>,
}

impl Change {
    pub(super) fn new(
        path: &Path,
        old: Option<Stamp>,
        new: Option<Stamp>,
        staged: Option<&Path>,
    ) -> Self {
        let partial = staged.and_then(Path::file_name).map(OsStr::to_string_lossy);
        let staged_by = partial.and_then(|name| Some(name.split('.').nth(1)?.to_owned()));
        Self { name: Name::of(path.file_name().unwrap_or_default()), old, new, staged_by }
    }

    fn path(&self, folder: &Path) -> PathBuf {
        folder.join(self.name.get())
    }

    /// The hidden name of the old file during the replacement.
    pub(super) fn aside(&self, folder: &Path, id: WriterId) -> PathBuf {
        own_name(&self.path(folder), id, "previous")
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct JournalContent {
    leader: Option<Name>,
    followers: Vec<Name>,
    changes: Vec<Change>,
}

impl Versioned for JournalContent {
    const FORMAT: &'static str = "trainio.replacement";
    const VERSION: u32 = 1;
}

impl JournalContent {
    pub(super) fn leading(folder: &Path, followers: &[PathBuf], changes: Vec<Change>) -> Self {
        let followers = followers.iter().map(|it| Name::between(folder, it)).collect();
        Self { leader: None, followers, changes }
    }

    pub(super) fn following(folder: &Path, leader: &Path, changes: Vec<Change>) -> Self {
        Self { leader: Some(Name::between(folder, leader)), changes, ..Self::default() }
    }
}

/// What the name of a journal says.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Label {
    pub id: WriterId,
    pub owner: Option<WriterId>,
    pub state: State,
}

impl Label {
    /// The labels of all journals in `folder`.
    pub(super) fn list(folder: &Path) -> io::Result<Vec<Self>> {
        let mut labels = Vec::new();
        for entry in found(fs::read_dir(folder.join(FOLDER)))?.into_iter().flatten() {
            labels.extend(found(entry)?.and_then(|it| Self::parse(it.file_name().to_str()?)));
        }
        Ok(labels)
    }

    fn parse(name: &str) -> Option<Self> {
        let (id, rest) = name.split_once('.')?;
        let (owner, state) = rest.split_once('.')?;
        let states = [State::Pending, State::Aborted, State::Committed];
        Some(Self {
            id: WriterId::parse(id)?,
            owner: if owner == NO_OWNER { None } else { Some(WriterId::parse(owner)?) },
            state: states.into_iter().find(|it| it.name() == state)?,
        })
    }

    fn path(&self, folder: &Path) -> PathBuf {
        let owner = self.owner.map_or(NO_OWNER.to_owned(), |owner| owner.to_string());
        folder.join(FOLDER).join(format!("{}.{owner}.{}", self.id, self.state.name()))
    }
}

/// Which file is at the path of a change now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Occupant {
    None,
    Old,
    New,
    /// A file that someone has written since.
    Foreign,
}

pub(super) struct ChangeState {
    pub path: PathBuf,
    pub occupant: Occupant,
    pub is_put: bool,
    pub has_aside: bool,
}

pub(super) struct Journal {
    pub folder: PathBuf,
    pub label: Label,
    pub status: Metadata,
    content: JournalContent,
    file: File,
    /// Whether this process owns the journal and has yet to delete it.
    is_ours: bool,
}

impl Journal {
    /// Stores a journal durably.
    pub(super) fn create(folder: &Path, id: WriterId, content: JournalContent) -> Result<Self> {
        let failed = |cause| Error::io("write in", folder.display(), cause);
        let label = Label { id, owner: Some(id), state: State::Pending };
        let text = content.to_json()?;
        let file = create_file(folder, &label.path(folder)).map_err(failed)?;
        let _ = file.try_lock();
        let _ = file.set_permissions(Permissions::from_mode(0o644));
        let status = file.metadata().map_err(failed)?;
        let mut journal =
            Self { folder: folder.to_owned(), label, status, content, file, is_ours: true };
        let written =
            journal.file.write_all(text.as_bytes()).and_then(|()| journal.file.sync_all());
        written.inspect_err(|_| drop(journal.delete())).map_err(failed)?;
        sync_folder(&folder.join(FOLDER));
        sync_folder(folder);
        Ok(journal)
    }

    /// `None` if it has been renamed or deleted meanwhile.
    pub(super) fn open(folder: &Path, label: Label) -> Result<Option<Self>> {
        let path = label.path(folder);
        let failed = |cause| Error::io("read", path.display(), cause);
        let mut options = File::options();
        options.read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
        let mut file = match found(options.open(&path)) {
            // A journal may be unreadable until its writer has set its mode, and is empty until
            // then.
            Err(_) if path.metadata().is_ok_and(|it| it.len() == 0) => return Ok(None),
            Ok(None) => return Ok(None),
            Ok(Some(file)) => file,
            Err(cause) => return Err(failed(cause)),
        };
        let (status, mut text) = (file.metadata().map_err(failed)?, Vec::new());
        file.read_to_end(&mut text).map_err(failed)?;
        let content = match serde_json::from_slice::<serde::de::IgnoredAny>(&text) {
            // No file is moved before the whole journal is stored.
            Err(cause) if cause.is_eof() => JournalContent::default(),
            _ => JournalContent::from_json(&text).map_err(|error| error.at(path.display()))?,
        };
        if !content.changes.iter().all(|change| change.name.is_file_name()) {
            let message = format!("`{}` names a file outside its folder", path.display());
            return Err(Error::bad_input(message).with_hint("trainio did not write it; delete it"));
        }
        Ok(Some(Self { folder: folder.to_owned(), label, status, content, file, is_ours: false }))
    }

    pub(super) fn names(&self) -> impl Iterator<Item = OsString> {
        self.content.changes.iter().map(|change| change.name.get())
    }

    pub(super) fn leader(&self) -> Option<PathBuf> {
        self.content.leader.as_ref().map(|way| self.folder.join(way.get()))
    }

    pub(super) fn followers(&self) -> Vec<PathBuf> {
        self.content.followers.iter().map(|way| self.folder.join(way.get())).collect()
    }

    /// Whether another process has the journal under `flock`.
    pub(super) fn is_locked(&self) -> bool {
        let locked = self.file.try_lock_shared();
        let _ = self.file.unlock();
        matches!(locked, Err(fs::TryLockError::WouldBlock))
    }

    /// Whether another unfinished journal names one of the same files. Each writer stores its
    /// journal before it checks, so of two conflicting writers at least one sees the other.
    pub(super) fn has_conflict(&self) -> Result<bool> {
        let names: HashSet<_> = self.names().collect();
        let labels = Label::list(&self.folder);
        for label in labels.map_err(|cause| Error::io("list", self.folder.display(), cause))? {
            if label.id != self.label.id
                && label.state != State::Committed
                && let Some(other) = Self::open(&self.folder, label)?
                && other.names().any(|name| names.contains(&name))
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Touches the journal, to show other nodes that its owner is alive. Fails if another process
    /// has taken the journal over.
    pub(super) fn renew(&self) -> io::Result<()> {
        match touch(&self.label.path(&self.folder)) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Err(cause),
            _ => Ok(()),
        }
    }

    /// Takes the journal from a dead owner. It fails if another process was quicker.
    pub(super) fn take(&mut self, state: State) -> io::Result<()> {
        self.relabel(Label { owner: Some(WriterId::unique()), state, ..self.label })?;
        self.is_ours = true;
        let _ = self.file.try_lock_shared();
        self.renew()
    }

    pub(super) fn set_state(&mut self, state: State) -> io::Result<()> {
        if self.label.state == state { Ok(()) } else { self.relabel(Label { state, ..self.label }) }
    }

    fn relabel(&mut self, label: Label) -> io::Result<()> {
        fs::rename(self.label.path(&self.folder), label.path(&self.folder))?;
        self.label = label;
        sync_folder(&self.folder.join(FOLDER));
        Ok(())
    }

    /// Checks on disk how far each change has come.
    pub(super) fn inspect_changes(&self) -> io::Result<Vec<ChangeState>> {
        let look = |change: &Change| {
            let path = change.path(&self.folder);
            let aside = Stamp::at(&change.aside(&self.folder, self.label.id))?;
            let occupant = match Stamp::at(&path)? {
                None => Occupant::None,
                now if now == change.new && (aside.is_some() || now != change.old) => Occupant::New,
                now if now == aside || change.old.is_some() && aside.is_none() => Occupant::Old,
                Some(_) => Occupant::Foreign,
            };
            Ok(ChangeState {
                path,
                occupant,
                is_put: change.new.is_some(),
                has_aside: aside.is_some(),
            })
        };
        self.content.changes.iter().map(look).collect()
    }

    /// Takes the new files out, puts the old ones back, and deletes the journal. A file that
    /// someone else has written stays, and the old one of that name keeps its hidden name.
    pub(super) fn undo(&mut self) -> io::Result<()> {
        let (folder, id, states) = (&self.folder, self.label.id, self.inspect_changes()?);
        let changes = self.content.changes.iter().zip(&states);
        for (change, now) in changes.clone().rev().filter(|(_, it)| it.occupant == Occupant::New) {
            let _ = self.renew();
            match change.staged_by.as_deref().and_then(WriterId::parse) {
                Some(writer) => {
                    // A rename does nothing where both names are links to one file.
                    let partial = own_name(&now.path, writer, "partial");
                    remove_file(&partial).and_then(|()| fs::rename(&now.path, partial))?;
                }
                None => remove_file(&now.path)?,
            }
        }
        for (change, now) in changes.filter(|(_, now)| now.has_aside) {
            let _ = self.renew();
            match now.occupant {
                Occupant::None | Occupant::New => rename_new(&change.aside(folder, id), &now.path)?,
                Occupant::Old => remove_file(&change.aside(folder, id))?,
                Occupant::Foreign => {}
            }
        }
        sync_folder(folder);
        self.delete()
    }

    /// Deletes the old files and then the journal.
    pub(super) fn finish(&mut self) -> io::Result<()> {
        self.set_state(State::Committed)?;
        for change in self.content.changes.iter().filter(|change| change.old.is_some()) {
            let aside = change.aside(&self.folder, self.label.id);
            if Stamp::at(&aside)? == change.old {
                remove_file(&aside)?;
            }
        }
        self.delete()
    }

    pub(super) fn delete(&mut self) -> io::Result<()> {
        remove_file(&self.label.path(&self.folder))?;
        self.is_ours = false;
        let _ = fs::remove_dir(self.folder.join(FOLDER));
        Ok(())
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        if self.is_ours {
            // This process may run for days yet, and others must not wait for it.
            let _ = self.relabel(Label { owner: None, ..self.label });
        }
    }
}

/// Makes a file in the folder of journals, which others make and delete at the same time.
fn create_file(folder: &Path, path: &Path) -> io::Result<File> {
    const MAX_ATTEMPTS: usize = 1000;
    let journals = folder.join(FOLDER);
    let mut last = io::Error::from(ErrorKind::NotFound);
    for _ in 0..MAX_ATTEMPTS {
        match fs::create_dir(&journals) {
            // The folder of journals gets its parent's permissions, so that any user who may write
            // there can also recover.
            Ok(()) => drop(Access::at(folder)?.map(|access| access.give(&journals))),
            Err(cause) if cause.kind() != ErrorKind::AlreadyExists => return Err(cause),
            Err(_) if found(journals.symlink_metadata())?.is_some_and(|it| !it.is_dir()) => {
                return Err(io::Error::other(format!("its `{FOLDER}` is not a folder")));
            }
            Err(_) => {}
        }
        match File::options().read(true).write(true).create_new(true).open(path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => last = cause,
            // Another user's job was killed before it had set the permissions of the folder of
            // journals.
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied => {
                let _ = fs::remove_dir(&journals);
                last = cause;
            }
            other => return other,
        }
    }
    Err(last)
}
