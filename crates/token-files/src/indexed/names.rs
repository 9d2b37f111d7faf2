//! The three file names of a token file, and how they are found from a path or glob.

use trainio_core::{Error, ErrorKind, Result, display};
use trainio_store::{Location, expand_location};

/// The files that share one prefix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileNames {
    /// What the names start with.
    pub prefix: Location,
    /// The tokens.
    pub bin: Location,
    /// The index.
    pub idx: Location,
    /// The sidecar.
    pub record: Location,
}

const SUFFIXES: [&str; 3] = [".bin", ".idx", ".trainio.json"];

impl FileNames {
    /// The names under `prefix`.
    pub fn new(prefix: &Location) -> Self {
        let [bin, idx, record] = SUFFIXES.map(|suffix| prefix.with_suffix(suffix));
        Self { prefix: prefix.clone(), bin, idx, record }
    }

    /// The file names for `name`, which may be the prefix or one of the files.
    pub fn around(name: &Location) -> Self {
        let literal = Self::new(name);
        match SUFFIXES.iter().find_map(|suffix| name.strip_suffix(suffix)) {
            Some(prefix) if !literal.exists() => Self::new(&prefix),
            _ => literal,
        }
    }

    /// Whether the tokens or the index are there.
    pub fn exists(&self) -> bool {
        self.idx.exists() || self.bin.exists()
    }

    /// The sidecars of other token files that would be overwritten because these names are symlinks
    /// to them. Fails if only one of such a `.bin` and `.idx` would change.
    pub(super) fn linked_records(&self) -> Result<Vec<Location>> {
        let mut records: Vec<Location> = Vec::new();
        for (file, suffix) in [&self.bin, &self.idx].into_iter().zip(SUFFIXES) {
            let destination = file.destination()?;
            let prefix = destination.strip_suffix(suffix).filter(|_| destination != *file);
            let Some(other) = prefix.as_ref().map(Self::new) else { continue };
            for (ours, theirs) in [(&self.bin, &other.bin), (&self.idx, &other.idx)] {
                if !ours.is_same_file(theirs) && theirs.try_exists()? {
                    let message = format!(
                        "`{file}` is a link to `{destination}`, which would no longer match `{theirs}`"
                    );
                    return Err(Error::usage(message)
                        .with_hint("link both the .bin and the .idx, or choose another output"));
                }
            }
            let is_new =
                records.iter().chain([&self.record]).all(|it| !it.is_same_file(&other.record));
            if is_new && other.record.try_exists()? {
                records.push(other.record);
            }
        }
        Ok(records)
    }

    /// The error for a missing index, with the likeliest reason.
    pub(super) fn not_found(&self) -> Error {
        let error = Error::new(ErrorKind::NotFound, format!("`{}` does not exist", self.idx));
        if self.bin.exists() {
            return error
                .with_hint("the `.bin` is there; the job that wrote it may not have ended");
        }
        let start = self.prefix.file_name() + "_";
        let siblings = self.prefix.parent().list().unwrap_or_default();
        let similar: Vec<_> = (siblings.iter().map(Location::file_name))
            .filter_map(|name| Some(name.strip_suffix(".idx")?.to_owned()))
            .filter(|stem| stem.starts_with(&start))
            .collect();
        if similar.is_empty() {
            return error;
        }
        error.with_hint(format!(
            "give the whole prefix; that folder has {}",
            display::names(similar)
        ))
    }
}

/// The prefixes, sorted, that `pattern` stands for: a prefix, one of its files, a glob of either,
/// or a folder. There is at least one.
pub fn find_prefixes(pattern: &str) -> Result<Vec<Location>> {
    let literal = Location::parse(pattern)?;
    let names = FileNames::around(&literal);
    if names.idx.try_exists()? || names.bin.try_exists()? {
        return Ok(vec![names.prefix]);
    }
    // A lone `.bin` counts, so that an unfinished or half-copied shard is an error, not a gap.
    let is_pair = |file: &Location| matches!(file.extension().as_deref(), Some("idx" | "bin"));
    let mut prefixes = Vec::new();
    for suffix in ["", ".idx", ".bin"] {
        match expand_location(&literal.with_suffix(suffix), &mut |_| true) {
            Ok(files) => {
                let files = files.into_iter().filter(is_pair);
                let stem = |file: &Location| SUFFIXES.iter().find_map(|it| file.strip_suffix(it));
                // Remote names are not checked, because a request for each shard would be slow.
                prefixes.extend(files.map(|file| match stem(&file) {
                    Some(prefix) if !file.is_local() => prefix,
                    _ => FileNames::around(&file).prefix,
                }));
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    prefixes.sort();
    prefixes.dedup();
    match prefixes.is_empty() {
        false => Ok(prefixes),
        true if literal.is_folder() || literal.to_string().contains(['*', '?']) => {
            Err(Error::new(ErrorKind::NotFound, format!("`{pattern}` matches no token file")))
        }
        true => Err(names.not_found()),
    }
}
