//! Sets of files named like `train-00000-of-00004.parquet`, which must be there exactly once.

use std::collections::{BTreeMap, BTreeSet};

use trainio_core::{Error, Result, display};

use super::ONE_BY_ONE;
use crate::names;

/// The parts of a name such as `train-00001-of-00004.parquet`.
pub struct ShardName<'a> {
    /// All before the first number: `train-`.
    pub before: &'a str,
    pub num_digits: usize,
    index: u64,
    count: u64,
    /// What follows the numbers, such as `.en`, unless it is a hash or the extension.
    after: &'a str,
}

impl<'a> ShardName<'a> {
    pub fn of(name: &'a str) -> Option<Self> {
        let (left, right) = name.rsplit_once("-of-").or_else(|| name.rsplit_once("_of_"))?;
        let before = left.trim_end_matches(|c: char| c.is_ascii_digit());
        let index = &left[before.len()..];
        let after = right.trim_start_matches(|c: char| c.is_ascii_digit());
        let count = right[..right.len() - after.len()].parse().ok()?;
        let is_hash = |it: &str| it.len() > 8 && it.bytes().skip(1).all(|b| b.is_ascii_hexdigit());
        let after = Some(names::stem(after)).filter(|it| !is_hash(it)).unwrap_or_default();
        let shard =
            Self { before, num_digits: index.len(), index: index.parse().ok()?, count, after };
        (shard.index <= count).then_some(shard)
    }
}

/// Refuses a set with a shard missing or repeated, and a set beside another form of itself.
pub fn check(paths: &[&str]) -> Result<()> {
    // By folder and the name before the numbers.
    let mut sets: BTreeMap<(&str, &str), Vec<(ShardName, &str)>> = BTreeMap::new();
    let mut whole_files = BTreeMap::new();
    for &path in paths {
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        match ShardName::of(name) {
            Some(shard) => sets.entry((folder, shard.before)).or_default().push((shard, path)),
            None => drop(whole_files.insert((folder, name.split('.').next()), path)),
        }
    }
    let refuse = |message: String| {
        Err(Error::bad_input(message).with_hint(format!("remove one of them, or {ONE_BY_ONE}")))
    };
    for (&(folder, before), shards) in &sets {
        let (first, first_path) = &shards[0];
        // `top_500_of_9000.jsonl` is no shard.
        let is_padded = first.num_digits > first.index.to_string().len() || first.index == 0;
        if shards.len() == 1 && !is_padded && first.count >= 100 {
            continue;
        }
        let stem = before.trim_end_matches(['-', '_', '.']);
        if let Some(merged) = whole_files.get(&(folder, Some(stem))) {
            return refuse(format!(
                "`{merged}` is there beside its shards, such as `{first_path}`"
            ));
        }
        let mut indexes = BTreeMap::new();
        for (shard, path) in shards {
            if shard.count != first.count {
                return refuse(format!("`{first_path}` and `{path}` are from two sets of shards"));
            } else if let Some(other) = indexes.insert((shard.index, shard.after), path) {
                return refuse(format!("`{other}` and `{path}` are the same shard"));
            }
        }
        let Some((missing, num_missing)) =
            missing(&indexes.keys().map(|it| it.0).collect(), first.count)
        else {
            continue;
        };
        // One set may be spread over several folders.
        let alike = sets.iter().filter(|(key, _)| key.1 == before).flat_map(|(_, shards)| shards);
        let alike: Vec<_> =
            alike.filter(|it| it.0.count == first.count).map(|it| it.0.index).collect();
        let distinct = BTreeSet::from_iter(alike.iter().copied());
        if distinct.len() < alike.len() || self::missing(&distinct, first.count).is_some() {
            let (shards, width) = (display::counted(num_missing, "shard"), first.num_digits);
            return Err(Error::bad_input(format!(
                "the set of `{first_path}` lacks {shards}; the first is number {missing:0width$}"
            ))
            .with_hint(format!("copy or download the rest, or {ONE_BY_ONE}")));
        }
    }
    Ok(())
}

/// The first missing index and the number of them. Sets count from 0 or from 1.
fn missing(indexes: &BTreeSet<u64>, count: u64) -> Option<(u64, u64)> {
    let (has_zero, has_count) = (indexes.contains(&0), indexes.contains(&count));
    let first = u64::from(has_count && !has_zero);
    let last = if has_count { count } else { count - 1 };
    let first_missing = (first..=last).find(|index| !indexes.contains(index))?;
    Some((first_missing, last - first - (indexes.len() as u64 - 1)))
}
