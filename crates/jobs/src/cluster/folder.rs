//! The hidden folder beside an output, in which its shards wait for the merger or for a rerun.

use serde::{Deserialize, Serialize};
use trainio_core::{Error, ErrorKind, Progress, Result};
use trainio_store::{Fingerprint, Location, Staged, Versioned, WriterId};

use crate::Shard;

const DIVISION: &str = "division.json";

/// How the input was divided. A rerun divides it alike, even on a cluster of another size.
#[derive(Serialize, Deserialize)]
struct Division {
    num_shards: u32,
    num_input_bytes: u64,
}

impl Versioned for Division {
    const FORMAT: &'static str = "trainio.shards";
    const VERSION: u32 = 1;
}

pub(super) struct ShardFolder {
    output: Location,
    pub location: Location,
    /// A file that only this run makes. Whoever sees it shares the merger's storage.
    marker: Location,
}

impl ShardFolder {
    pub(super) fn new(output: &Location, run: Fingerprint) -> Self {
        let location = output.parent().join(format!(".{}.shards", output.file_name()));
        Self { output: output.clone(), marker: location.join(format!("run-{run}")), location }
    }

    pub(super) fn name_of(&self, place: Shard) -> Location {
        self.location.join(format!("{}-of-{}", place.index(), place.count()))
    }

    /// Waits for the sole right to use the folder. The file is never published.
    pub(super) fn lock(&self, progress: &dyn Progress) -> Result<Staged> {
        Staged::create_with_progress(&self.output.with_suffix(".shards"), progress)
    }

    /// Makes the folder ready. Returns the number of shards, and whether an earlier run chose it.
    pub(super) fn open(&self, num_wanted_shards: u32, num_input_bytes: u64) -> Result<(u32, bool)> {
        let file = self.location.join(DIVISION);
        let earlier = match file.read() {
            Ok(text) => Division::from_json(&text).ok(),
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) => return Err(error),
        };
        // Mending a few rows must not cost the shards that they are not in.
        let earlier = earlier.filter(|earlier| {
            earlier.num_shards > 0
                && earlier.num_input_bytes.abs_diff(num_input_bytes) <= num_input_bytes / 2
        });
        if earlier.is_none() {
            self.clear()?;
            let division = Division { num_shards: num_wanted_shards, num_input_bytes };
            file.write(division.to_json()?.as_bytes())?;
        }
        self.marker.write(b"")?;
        Ok(earlier.map_or((num_wanted_shards, false), |earlier| (earlier.num_shards, true)))
    }

    pub(super) fn check_is_shared(&self) -> Result<()> {
        match self.marker.try_exists()? {
            true => Ok(()),
            false => Err(not_shared(format!("the folder of the output `{}`", self.output))),
        }
    }

    pub(super) fn close(&self, keep_shards: bool) -> Result<()> {
        if keep_shards {
            return self.marker.remove_file();
        }
        self.clear()?;
        if self.location.is_local() {
            self.location.remove_empty_folder().map(drop)
        } else {
            Ok(())
        }
    }

    /// Deletes what jobs have written into the folder. Anything else stays.
    fn clear(&self) -> Result<()> {
        let entries = match self.location.entries() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            other => other?,
        };
        let files = entries.into_iter().filter(|it| !it.is_folder).map(|it| it.location);
        Location::remove_files(&files.filter(|it| is_ours(&it.file_name())).collect::<Vec<_>>())
    }
}

/// Whether a job gives a file this name: a shard such as `3-of-16.tokens`, one of the folder's own
/// records, or a hidden file in which one of those is built.
fn is_ours(name: &str) -> bool {
    if let Some(hidden) = name.strip_prefix('.') {
        let Some((name, role)) = hidden.rsplit_once('.') else { return false };
        let own = name.split_once('.').filter(|(writer, _)| WriterId::parse(writer).is_some());
        return match role {
            "partial" | "previous" | "lock" => is_ours(own.map_or(name, |(_, name)| name)),
            "progress" => is_ours(&format!("{name}.bin")) || is_ours(&format!("{name}.tokens")),
            _ => false,
        };
    } else if let Some(run) = name.strip_prefix("run-") {
        return run.len() == Fingerprint(0).to_string().len()
            && u128::from_str_radix(run, 16).is_ok();
    }
    let Some((index, rest)) = name.split_once("-of-") else { return name == DIVISION };
    let suffix = rest.trim_start_matches(|it: char| it.is_ascii_digit());
    let is_token_file = |ending: &&str| {
        let stem = suffix.strip_suffix(ending).filter(|stem| stem.starts_with('_'));
        stem.is_some_and(|stem| stem.ends_with("_document") || stem.ends_with("_sentence"))
    };
    let endings =
        [".bin", ".idx", ".trainio.json", ".idx.lengths", ".idx.documents", ".idx.modes", ".rows"];
    index.parse::<u32>().is_ok()
        && suffix.len() < rest.len()
        && (matches!(suffix, ".tokens" | ".json") || endings.iter().any(is_token_file))
}

pub(super) fn not_shared(what: String) -> Error {
    Error::new(ErrorKind::Cluster, format!("the cluster's nodes do not all share {what}"))
        .with_hint("use object storage, or a folder that every node mounts under the same path")
}
