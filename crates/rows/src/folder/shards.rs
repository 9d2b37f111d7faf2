//! Checks that a folder has each shard of a set exactly once.

use trainio_core::{Error, Result, display};
use trainio_store::naming::{Piece, ShardFault, ShardName, folder_and_name, shard_fault};

use super::NAME_FILES_HINT;
use crate::names;

/// Refuses a set with a shard missing or repeated, and a set beside a merged or differently sharded
/// copy of itself.
pub(super) fn check(paths: &[&str]) -> Result<()> {
    let pieces: Vec<_> = paths.iter().map(|path| piece(path)).collect();
    let (message, remedy) = match shard_fault(&pieces) {
        None => return Ok(()),
        Some(ShardFault::Merged(a, b)) => {
            (format!("`{}` is there beside its shards, such as `{}`", paths[a], paths[b]), REMOVE)
        }
        Some(ShardFault::TwoSets(a, b)) => {
            (format!("`{}` and `{}` are from two sets of shards", paths[a], paths[b]), REMOVE)
        }
        Some(ShardFault::SameShard(a, b)) => {
            (format!("`{}` and `{}` are the same shard", paths[a], paths[b]), REMOVE)
        }
        Some(ShardFault::Incomplete(at, missing)) => {
            let (path, first) = (paths[at], missing.first[0]);
            let shards = display::counted(missing.num_missing, "shard");
            let width = ShardName::of(pieces[at].stem).map_or(0, |name| name.num_digits);
            let message =
                format!("the set of `{path}` lacks {shards}; the first is number {first:0width$}");
            (message, "copy or download the rest")
        }
    };
    Err(Error::bad_input(message).with_hint(format!("{remedy}, or {NAME_FILES_HINT}")))
}

const REMOVE: &str = "remove one of them";

fn piece(path: &str) -> Piece<'_> {
    let (folder, name) = folder_and_name(path);
    let stem = names::stem(name);
    // `c4.00000-of-00002` has no extension.
    let stem = if ShardName::of(&name[stem.len()..]).is_some() { name } else { stem };
    Piece { folder, stem, recorded: None, is_named: false }
}
