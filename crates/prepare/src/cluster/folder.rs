//! The hidden folder beside an output, in which its shards wait for the merger or for a rerun.

use serde::{Deserialize, Serialize};
use trainio_core::{Error, ErrorKind, Progress, Result};
use trainio_store::{Fingerprint, Location, Staged, Versioned};

use crate::tokenize::Shard;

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
    beacon: Location,
}

impl ShardFolder {
    pub fn new(output: &Location, run: Fingerprint) -> Self {
        let location = output.parent().join(format!(".{}.shards", output.file_name()));
        Self { output: output.clone(), beacon: location.join(format!("run-{run}")), location }
    }

    pub fn name_of(&self, place: Shard) -> Location {
        self.location.join(format!("{}-of-{}", place.index(), place.count()))
    }

    /// Waits for the sole right to use the folder. The file is never published.
    pub fn lock(&self, progress: &dyn Progress) -> Result<Staged> {
        Staged::create_with_progress(&self.output.with_suffix(".shards"), progress)
    }

    /// Makes the folder ready. Returns the number of shards, and whether an earlier run chose it.
    pub fn open(&self, num_wanted_shards: u32, num_input_bytes: u64) -> Result<(u32, bool)> {
        let file = self.location.join("division.json");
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
            self.location.remove()?;
            let division = Division { num_shards: num_wanted_shards, num_input_bytes };
            file.write(division.to_json()?.as_bytes())?;
        }
        self.beacon.write(b"")?;
        Ok(earlier.map_or((num_wanted_shards, false), |earlier| (earlier.num_shards, true)))
    }

    pub fn check_is_shared(&self) -> Result<()> {
        match self.beacon.try_exists()? {
            true => Ok(()),
            false => Err(not_shared(format!("the folder of the output `{}`", self.output))),
        }
    }

    pub fn close(&self, keep_shards: bool) -> Result<()> {
        if keep_shards { self.beacon.remove() } else { self.location.remove() }
    }
}

pub(super) fn not_shared(what: String) -> Error {
    Error::new(ErrorKind::Cluster, format!("the cluster's nodes do not all share {what}"))
        .with_hint("use object storage, or a folder that every node mounts under the same path")
}
