//! Checks that the packed files in a folder or glob belong in one dataset.

use std::collections::HashMap;
use std::sync::Arc;

use trainio_core::{Progress, Result};
use trainio_store::Fingerprint;

use super::file::Part;
use super::{PackedFile, PackedRecord};
use crate::source_check::{Member, SourceCheck};

impl PackedFile {
    /// Refuses files that repeat data, lack shards, or mix training with validation data.
    pub(super) fn check_source(&self, progress: &dyn Progress) -> Result<()> {
        let (parts, check) = (self.parts(), self.source_check());
        check.check_splits()?;
        let content = |part: &Arc<Part>| (part.num_packs > 0).then_some(part.fingerprint);
        check.check_named(&Vec::from_iter(parts.iter().map(content)))?;
        let filled: Vec<_> = check.expanded().filter(|&at| parts[at].num_packs > 0).collect();
        let contents = filled.iter().map(|&at| (at, parts[at].fingerprint));
        check.check_distinct(contents, "hold the same packs")?;
        let inputs = filled.iter().flat_map(|&at| {
            let hashes = parts[at].record.iter().flat_map(PackedRecord::input_fingerprints);
            hashes.map(move |hash| (at, hash))
        });
        check.check_distinct(inputs, "were packed from the same input file")?;
        if filled.len() > 1 && filled.iter().any(|&at| parts[at].record.is_none()) {
            self.check_first_packs(&check, filled, progress)?;
        }
        check.check_shards()
    }

    /// Refuses training packs whose folder or glob also holds a file of `held_out`.
    pub fn check_apart(&self, held_out: &Self) -> Result<()> {
        let [own, held_out] = [self, held_out]
            .map(|it| Vec::from_iter(it.parts().iter().map(|part| part.fingerprint)));
        self.source_check().check_apart(&own, &held_out)
    }

    fn source_check(&self) -> SourceCheck<'_> {
        let members = self.parts().iter().map(|part| member(part)).collect();
        SourceCheck { members, list_example: r#"`["a.parquet", "b.parquet"]`"# }
    }

    /// Refuses a file that starts with all packs of another, as after another tool's copy or merge.
    fn check_first_packs(
        &self,
        check: &SourceCheck,
        mut filled: Vec<usize>,
        progress: &dyn Progress,
    ) -> Result<()> {
        let parts = self.parts();
        filled.sort_by_key(|&at| parts[at].num_packs);
        let mut starts = HashMap::new();
        for at in filled {
            progress.advance(0)?;
            // A damaged pack is reported when it is read for training, or by `verify`.
            let Ok(first) = self.pack_of_part(at, 0) else { continue };
            let ids: Vec<u8> = first.ids().iter().flat_map(|id| id.to_le_bytes()).collect();
            let Some(shorter) = starts.insert(Fingerprint::of(&ids), at) else { continue };
            let count = parts[shorter].num_packs;
            let is_same = |row| {
                let [a, b] = [shorter, at].map(|part| self.pack_of_part(part, row).ok());
                a.is_some() && a == b
            };
            if [0, count / 2, count - 1].into_iter().all(is_same) {
                return match count == parts[at].num_packs {
                    true => check.check_distinct([(shorter, ()), (at, ())], "hold the same packs"),
                    false => Err(check.contained(shorter, at)),
                };
            }
        }
        Ok(())
    }
}

fn member(part: &Part) -> Member<'_> {
    let name = part.location.file_name();
    Member {
        location: &part.location,
        stem: name.rsplit_once('.').map_or(name.as_str(), |(stem, _)| stem).to_owned(),
        is_named: part.is_named,
        is_validation: part.record.as_ref().and_then(PackedRecord::validation_side),
        shard: None,
    }
}
