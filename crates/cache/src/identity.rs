//! Content fingerprints of source files.
//!
//! Files are hashed on all cores. The hash of a large file is stored in the cache as a [`Memo`],
//! and is reused for as long as the file's [`Status`] stays the same.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use trainio_core::parallel::{for_each_ordered, num_workers};
use trainio_core::{Error, ErrorKind, Progress, Result, Unit};
use trainio_store::{Fingerprint, Hasher, Location, Versioned};

use crate::Cache;
use crate::files::{is_source_content, resolved, walk};

pub(crate) const AREA: &str = "fingerprints-v1";
/// A file's fingerprint is the hash of its segments' hashes, so that threads can share one file.
const SEGMENT_BYTES: u64 = 8 << 20;
/// The size of one read, small enough to be hashed while it is still in the CPU cache.
const BLOCK_BYTES: u64 = 128 << 10;
/// Hashing a smaller file is as quick as looking it up.
pub(crate) const MIN_REMEMBERED_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) struct Memo {
    status: String,
    fingerprint: Fingerprint,
}

impl Versioned for Memo {
    const FORMAT: &'static str = "trainio.fingerprint";
    const VERSION: u32 = 1;
}

/// How a remembered hash was computed.
#[derive(Clone, Copy)]
pub(crate) enum Method {
    /// The hash of the file's segment hashes. Source files use this.
    Segments,
    /// One sequential hash. The files of a result use this, since they are hashed while they are
    /// written.
    Whole,
}

/// The metadata that changes whenever a file does: size, device, inode and timestamps on disk, or
/// size and version in object storage.
pub(crate) struct Status {
    pub text: String,
    pub num_bytes: u64,
    /// The time until the timestamp clock ticks past the last write. Until then, another write
    /// could leave the status unchanged.
    pub settles_in: Duration,
}

impl Status {
    pub(crate) fn of(file: &Location) -> Result<Self> {
        let Some(path) = file.local_path() else {
            let object = file.open()?;
            let (num_bytes, version) = (object.num_bytes(), object.version());
            let text = format!("{:?}", (num_bytes, version));
            let has_version = version.is_some_and(|it| !it.is_empty());
            let settles_in = if has_version { Duration::ZERO } else { Duration::MAX };
            return Ok(Self { text, num_bytes, settles_in });
        };
        let it = path.metadata().map_err(|cause| Error::io("read", file, cause))?;
        if !it.is_file() {
            return Err(Error::bad_input(format!("`{file}` is not a regular file")));
        }
        let changed = Duration::new(it.ctime().max(0) as u64, it.ctime_nsec() as u32);
        let tick = Duration::from_millis(if it.ctime_nsec() == 0 { 2000 } else { 20 });
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let fields = (it.len(), it.dev(), it.ino(), it.mtime(), it.mtime_nsec(), changed);
        Ok(Self {
            text: format!("{fields:?}"),
            num_bytes: it.len(),
            settles_in: (changed + tick).saturating_sub(now),
        })
    }
}

impl Cache {
    /// The fingerprint of a file's content, or of the names and content of all files in a folder.
    ///
    /// Hidden folders, such as `.git`, are ignored. So are the source's own name and location.
    pub fn fingerprint(&self, source: &Location, progress: &dyn Progress) -> Result<Fingerprint> {
        self.fingerprint_except(source, None, progress)
    }

    /// Like [`Cache::fingerprint`], but ignores `output` if it is inside the folder.
    pub fn fingerprint_except(
        &self,
        source: &Location,
        output: Option<&Location>,
        progress: &dyn Progress,
    ) -> Result<Fingerprint> {
        let is_ours = |it: &Location| {
            it.is_same_file(self.folder()) || output.is_some_and(|output| it.is_same_file(output))
        };
        let files = match source.try_is_folder()? {
            true => walk(source, &|it| is_source_content(it) && !is_ours(it))?,
            false => vec![(String::new(), source.clone())],
        };
        self.hash_named(&files, progress)
    }

    /// The fingerprint of chosen files: their content, and their names relative to `folder`.
    pub fn fingerprint_files(
        &self,
        folder: &Location,
        files: &[Location],
        progress: &dyn Progress,
    ) -> Result<Fingerprint> {
        let name = |file: &Location| {
            let path = PathBuf::from(file.to_string());
            let relative = path.strip_prefix(folder.to_string());
            relative.map_or_else(|_| file.file_name(), |it| it.display().to_string())
        };
        let mut files: Vec<_> = files.iter().map(|file| (name(file), file.clone())).collect();
        files.sort();
        files.dedup();
        self.hash_named(&files, progress)
    }

    fn hash_named(
        &self,
        files: &[(String, Location)],
        progress: &dyn Progress,
    ) -> Result<Fingerprint> {
        let statuses =
            files.iter().map(|(_, file)| Status::of(file)).collect::<Result<Vec<_>>>()?;
        let pairs = || files.iter().map(|(_, file)| file).zip(&statuses);
        let known: Vec<_> =
            pairs().map(|(file, status)| self.recall(Method::Segments, file, status)).collect();
        let unknown = || pairs().enumerate().filter(|(index, _)| known[*index].is_none());
        let num_bytes = unknown().map(|(_, (_, status))| status.num_bytes).sum();
        progress.begin("fingerprinting", Some(num_bytes), Unit::Bytes);

        let segments = unknown().flat_map(|(index, (file, status))| {
            let starts = (0..status.num_bytes).step_by(SEGMENT_BYTES as usize);
            starts.map(move |at| Ok((index, file, at..status.num_bytes.min(at + SEGMENT_BYTES))))
        });
        let mut hashed = vec![Vec::new(); files.len()];
        for_each_ordered(
            num_workers(None)?,
            segments,
            Vec::new,
            |buffer, (index, file, range)| {
                let (source, mut hasher) = (file.open()?, Hasher::new());
                // A request to object storage is expensive, so each one fetches a whole segment.
                let step = if file.is_local() { BLOCK_BYTES } else { SEGMENT_BYTES };
                for at in range.clone().step_by(step as usize) {
                    buffer.resize(step.min(range.end - at) as usize, 0);
                    source.read_into(at, buffer)?;
                    hasher.update(buffer);
                }
                progress.advance(range.end - range.start)?;
                Ok((index, hasher.finish()))
            },
            |(index, segment)| {
                hashed[index].extend(segment.0.to_le_bytes());
                Ok(())
            },
        )?;

        let mut whole = Hasher::new();
        for (index, (file, status)) in pairs().enumerate() {
            let fingerprint = known[index].unwrap_or_else(|| Fingerprint::of(&hashed[index]));
            if known[index].is_none() {
                if Status::of(file)?.text != status.text {
                    let message = format!("`{file}` changed while it was being read");
                    return Err(Error::new(ErrorKind::Io, message)
                        .with_hint("run again when it has been written"));
                }
                self.remember(Method::Segments, file, status, fingerprint);
            }
            whole.update(format!("{}\0{fingerprint}\0", files[index].0).as_bytes());
        }
        Ok(whole.finish())
    }

    fn memo_path(&self, method: Method, file: &Location, status: &Status) -> Option<PathBuf> {
        (status.settles_in.is_zero() && status.num_bytes >= MIN_REMEMBERED_BYTES).then_some(())?;
        let name = match (method, file.local_path()) {
            (Method::Segments, _) => file.absolute().ok()?.identity(),
            (Method::Whole, Some(path)) => format!("whole {}", resolved(path).ok()?.display()),
            (Method::Whole, None) => format!("whole {}", file.identity()),
        };
        self.area(Path::new(AREA).join(format!("{}.json", Fingerprint::of(name.as_bytes())))).ok()
    }

    pub(crate) fn recall(
        &self,
        method: Method,
        file: &Location,
        status: &Status,
    ) -> Option<Fingerprint> {
        let memo = Memo::from_json(&fs::read(self.memo_path(method, file, status)?).ok()?).ok()?;
        (memo.status == status.text).then_some(memo.fingerprint)
    }

    /// Stores a file's hash. The write is not synced and errors are ignored, because a lost or
    /// truncated memo only means that the file is hashed again.
    pub(crate) fn remember(
        &self,
        method: Method,
        file: &Location,
        status: &Status,
        fingerprint: Fingerprint,
    ) {
        let memo = Memo { status: status.text.clone(), fingerprint }.to_json();
        if let (Some(path), Ok(memo)) = (self.memo_path(method, file, status), memo) {
            let _ = Location::from(path.as_path()).parent().create_folder();
            let _ = fs::write(path, memo);
        }
    }
}
