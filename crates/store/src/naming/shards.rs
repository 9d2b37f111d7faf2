//! Checks that a set of shards, named like `train-00000-of-00004`, has each shard exactly once.

use std::collections::{BTreeMap, BTreeSet, HashMap};

/// How many missing shards an error lists.
const MAX_LISTED: usize = 10;

/// The parts of a name such as `train-00001-of-00004`.
#[derive(Clone, Copy, Debug)]
pub struct ShardName<'a> {
    /// The text before the first number: `train-`.
    pub before: &'a str,
    /// How many digits the first number has.
    pub num_digits: usize,
    index: u64,
    count: u64,
    /// What follows the numbers, such as `.en`, without the hash that `datasets` adds.
    after: &'a str,
}

impl<'a> ShardName<'a> {
    /// Reads `name`, if it is that of a shard.
    pub fn of(name: &'a str) -> Option<Self> {
        name.rmatch_indices("of").find_map(|(at, _)| {
            let left = name[..at].strip_suffix(['-', '_'])?;
            let right = name[at + "of".len()..].strip_prefix(['-', '_'])?;
            let before = left.trim_end_matches(|c: char| c.is_ascii_digit());
            let after = right.trim_start_matches(|c: char| c.is_ascii_digit());
            let digits = &left[before.len()..];
            let index = digits.parse().ok()?;
            let count = right[..right.len() - after.len()].parse::<u32>().ok()?.into();
            let past_hash = after.get(1..).unwrap_or_default();
            let past_hash = past_hash.trim_start_matches(|c: char| c.is_ascii_hexdigit());
            let after = if after.len() - past_hash.len() > 8 { past_hash } else { after };
            let num_digits = digits.len();
            (index <= count).then_some(Self { before, num_digits, index, count, after })
        })
    }

    /// Whether the name may as well be a phrase, as `top_500_of_9000` is.
    fn is_doubtful(&self) -> bool {
        self.index > 0 && self.num_digits == self.index.to_string().len() && self.count >= 100
    }
}

/// What a file's metadata says: the file is shard `index` of the `count` that make up `set`.
#[derive(Clone, Debug)]
pub struct Shard {
    /// An id that all shards of one job share.
    pub set: String,
    /// Counted from 0.
    pub index: u64,
    /// The number of shards in the set.
    pub count: u64,
}

/// A file that may be a shard.
pub struct Piece<'a> {
    /// The folder that holds it.
    pub folder: &'a str,
    /// Its name without the extension.
    pub stem: &'a str,
    /// What its metadata says, which takes precedence over its name.
    pub recorded: Option<&'a Shard>,
    /// Whether the user named this file directly, and not through a folder or glob. Such a file can
    /// complete a set, but is never reported as a fault.
    pub is_named: bool,
}

/// What is wrong with some [`Piece`]s. The numbers are indexes into the list of pieces.
#[derive(Debug)]
pub enum ShardFault {
    /// The first is named like a merge of the set that the second belongs to, as `train` is beside
    /// `train-00000-of-00004`.
    Merged(usize, usize),
    /// The two have the same name but different shard counts, as in `-of-00004` and `-of-00008`.
    TwoSets(usize, usize),
    /// The two have the same name and the same shard number.
    SameShard(usize, usize),
    /// Shards are missing from the set of this piece.
    Incomplete(usize, Missing),
}

/// The shards that a set lacks.
#[derive(Debug)]
pub struct Missing {
    /// The number of shards in the whole set.
    pub count: u64,
    /// How many are missing.
    pub num_missing: u64,
    /// The first few of them. There is at least one.
    pub first: Vec<u64>,
}

/// Shards, each with the index of its piece.
type Set<'a> = Vec<(usize, ShardName<'a>)>;

/// Finds a set with a shard missing or repeated, or a set beside a merged or differently sharded
/// copy of itself.
pub fn shard_fault(pieces: &[Piece]) -> Option<ShardFault> {
    let mut sets = BTreeMap::<_, Set>::new();
    for (at, shard) in shards(pieces) {
        // Metadata identifies the set, whatever folder the file is in.
        let folder = pieces[at].recorded.is_none().then_some(pieces[at].folder);
        sets.entry((folder, shard.before, shard.after)).or_default().push((at, shard));
    }
    let by_name = sets.iter().filter(|(key, _)| key.0.is_some()).map(|(_, set)| set);
    repeated(pieces, by_name).or_else(|| incomplete(pieces, sets.into_values()))
}

fn shards<'a>(pieces: &[Piece<'a>]) -> Set<'a> {
    let shard = |piece: &Piece<'a>| match piece.recorded {
        Some(&Shard { ref set, index, count }) => {
            Some(ShardName { before: set, num_digits: 0, index, count, after: "" })
        }
        None => ShardName::of(piece.stem),
    };
    let shards = pieces.iter().enumerate().filter_map(|(at, piece)| Some((at, shard(piece)?)));
    let mut shards: Set = shards.collect();
    let mut indexes = HashMap::<_, BTreeSet<_>>::new();
    for (_, shard) in &shards {
        indexes.entry((shard.before, shard.count)).or_default().insert(shard.index);
    }
    shards.retain(|(_, it)| !it.is_doubtful() || indexes[&(it.before, it.count)].len() > 1);
    shards
}

fn repeated<'a>(pieces: &[Piece], sets: impl Iterator<Item = &'a Set<'a>>) -> Option<ShardFault> {
    let found = pieces.iter().enumerate().filter(|(_, it)| !it.is_named && it.recorded.is_none());
    let by_name: HashMap<_, _> = found.map(|(at, it)| ((it.folder, it.stem), at)).collect();
    for set in sets {
        let mut shards = set.iter().filter(|(at, _)| !pieces[*at].is_named);
        let Some(&(first_at, first)) = shards.next() else { continue };
        let stem = first.before.trim_end_matches(['-', '_', '.']);
        for name in [stem, &[stem, first.after].concat()] {
            if let Some(&whole) = by_name.get(&(pieces[first_at].folder, name)) {
                return Some(ShardFault::Merged(whole, first_at));
            }
        }
        let mut indexes = HashMap::from([(first.index, first_at)]);
        for &(at, shard) in shards {
            if shard.count != first.count {
                return Some(ShardFault::TwoSets(first_at, at));
            } else if let Some(other) = indexes.insert(shard.index, at) {
                return Some(ShardFault::SameShard(other, at));
            }
        }
    }
    None
}

fn incomplete<'a>(pieces: &[Piece], sets: impl Iterator<Item = Set<'a>>) -> Option<ShardFault> {
    let mut partial = Vec::new();
    for mut set in sets {
        set.sort_by_key(|(_, shard)| shard.count);
        partial.extend(set.chunk_by(|a, b| a.1.count == b.1.count).map(<[_]>::to_vec));
    }
    partial.retain(|set| missing(set).is_some());
    // One set may be spread over several folders, and its names may have different suffixes. So
    // incomplete sets are joined: first those with the same suffix, then any.
    for keeps_ending in [true, false] {
        let mut pools = BTreeMap::<_, Vec<Set>>::new();
        for set in std::mem::take(&mut partial) {
            let ShardName { before, count, after, .. } = set[0].1;
            pools.entry((before, count, keeps_ending.then_some(after))).or_default().push(set);
        }
        for sets in pools.into_values() {
            let joined = sets.concat();
            match indexes(&joined).len() == joined.len() {
                true => partial.extend(missing(&joined).map(|_| joined)),
                false => partial.extend(sets),
            }
        }
    }
    partial.iter().find_map(|set| {
        let &(at, _) = set.iter().find(|(at, _)| !pieces[*at].is_named)?;
        Some(ShardFault::Incomplete(at, missing(set)?))
    })
}

fn indexes(set: &Set) -> BTreeSet<u64> {
    set.iter().map(|(_, shard)| shard.index).collect()
}

/// The shards that `set` lacks, if any. Shards may be numbered from 0 or from 1.
fn missing(set: &Set) -> Option<Missing> {
    let (present, count) = (indexes(set), set[0].1.count);
    let has_count = present.contains(&count);
    let all = u64::from(has_count && !present.contains(&0))..count + u64::from(has_count);
    let num_missing = (all.end - all.start).saturating_sub(present.len() as u64);
    let first = all.filter(|index| !present.contains(index)).take(MAX_LISTED).collect();
    (num_missing > 0).then_some(Missing { count, num_missing, first })
}
