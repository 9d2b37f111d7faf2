//! Checks that the token files in a folder or glob belong in one source.

use std::collections::{BTreeMap, HashMap};

use memchr::memmem;
use serde::Deserialize;
use trainio_core::{Error, Result};
use trainio_store::naming::Shard;
use trainio_store::{Fingerprint, Location};

use super::{FileNames, TokenFile, spaced_blocks};
use crate::source_check::{Member, SourceCheck};

/// How many tokens at each end of a file are compared to find possible duplicates.
const END_TOKENS: u64 = 256;
/// The most candidate offsets at which a merged file is compared with another file.
const MAX_MATCHES: usize = 16;

/// The part of a sidecar's `job` that says which text `tokenize` read.
#[derive(Deserialize)]
struct Job {
    key: String,
    /// The hashes of a job's shards add up to the hash of its whole input.
    input: Option<Fingerprint>,
    shard: Option<JobShard>,
    #[serde(default)]
    options: JobOptions,
}

#[derive(Default, Deserialize)]
struct JobOptions {
    #[serde(default)]
    dedup: bool,
}

#[derive(Deserialize)]
struct JobShard {
    place: String,
    whole_input: Fingerprint,
}

impl Job {
    fn of(file: &TokenFile) -> Option<Self> {
        Self::deserialize(&file.record()?.job).ok()
    }

    fn shard(&self) -> Option<Shard> {
        let JobShard { place, whole_input } = self.shard.as_ref()?;
        let (index, count) = place.split_once('/')?;
        let (index, count): (u32, u32) = (index.parse().ok()?, count.parse().ok()?);
        let set = format!("{whole_input}/{count}/{}", self.key);
        Some(Shard { set, index: index.into(), count: count.into() })
    }
}

/// The token files of one source. Only files that came from a folder or glob are checked, and those
/// that the user named are trusted.
pub struct TokenSource<'a> {
    files: &'a [TokenFile],
    check: SourceCheck<'a>,
}

impl<'a> TokenSource<'a> {
    /// `files` are what `patterns` expanded to. `list_example` shows, in hints, how to list files.
    pub fn new(
        patterns: &[impl AsRef<str>],
        files: &'a [TokenFile],
        list_example: &'static str,
    ) -> Result<Self> {
        // A file that occurs more often than it was named also came from a folder or glob.
        let mut times_named = HashMap::new();
        for pattern in patterns {
            *times_named.entry(Location::parse(pattern.as_ref())?.absolute()?).or_insert(0) += 1;
        }
        let mut members = Vec::new();
        for file in files {
            let FileNames { prefix, bin, idx, record } =
                FileNames::new(&file.names().prefix.absolute()?);
            let stem = prefix.file_name();
            let is_named = [prefix, bin, idx, record].iter().any(|name| {
                times_named.get_mut(name).filter(|it| **it > 0).map(|it| *it -= 1).is_some()
            });
            members.push(Member {
                location: &file.names().prefix,
                stem,
                is_named,
                is_validation: None,
                shard: Job::of(file).as_ref().and_then(Job::shard),
            });
        }
        Ok(Self { files, check: SourceCheck { members, list_example } })
    }

    /// Refuses files that repeat data, lack shards, or mix training with validation data.
    pub fn check(&self) -> Result<()> {
        let Self { files, check } = self;
        let jobs: Vec<_> = files.iter().map(Job::of).collect();
        let filled: Vec<_> = check.expanded().filter(|&at| files[at].num_tokens() > 0).collect();
        let is_open = |job: &Job| job.options.dedup && job.shard().is_some_and(|it| it.count > 1);
        if let Some(at) = check.expanded().find(|&at| jobs[at].as_ref().is_some_and(is_open)) {
            let prefix = &files[at].names().prefix;
            return Err(Error::bad_input(format!(
                "`{prefix}` is a shard of a job with `--dedup`, and may repeat documents of the others"
            ))
            .with_hint("join the shards with `trainio merge`, which drops those"));
        }
        check.check_splits()?;
        if !filled.is_empty() && check.members.iter().any(|member| member.is_named) {
            let content = |file: &TokenFile| (file.num_tokens() > 0).then(|| file.fingerprint());
            check.check_named(&Vec::from_iter(files.iter().map(content)))?;
        }
        check_inputs(check, &filled, &jobs)?;
        check_content(check, &filled, files)?;
        check.check_shards()
    }

    /// Refuses a training source that holds a file of `held_out`.
    pub fn check_apart(&self, held_out: &[TokenFile]) -> Result<()> {
        let own: Vec<_> = self.files.iter().map(TokenFile::fingerprint).collect();
        // All empty shards have the same fingerprint, so they prove no overlap.
        let is_whole = held_out.iter().map(TokenFile::fingerprint).eq(own.iter().copied());
        let held_out = held_out.iter().filter(|file| is_whole || file.num_tokens() > 0);
        self.check.check_apart(&own, &Vec::from_iter(held_out.map(TokenFile::fingerprint)))
    }
}

/// Refuses files that were made from the same text, whatever their tokens are.
fn check_inputs(check: &SourceCheck, filled: &[usize], jobs: &[Option<Job>]) -> Result<()> {
    let input = |at: usize| jobs[at].as_ref().and_then(|job| Some((&job.key, job.input?.0)));
    let mut inputs: Vec<_> = filled.iter().filter_map(|&at| Some((at, input(at)?))).collect();
    check.check_distinct(inputs.iter().copied(), "were tokenized from the same text")?;

    let mut sets = BTreeMap::new();
    for at in check.expanded() {
        if let (Some(shard), Some((key, hash))) = (&check.members[at].shard, input(at)) {
            let (_, (_, sum)) = sets.entry(&shard.set).or_insert((at, (key, 0u128)));
            *sum = sum.wrapping_add(hash);
        }
    }
    inputs.retain(|&(at, _)| check.members[at].shard.is_none());
    let shards_first = sets.into_values().filter(|(_, (_, sum))| *sum != 0).chain(inputs);
    let relation =
        "overlap: the first is a shard of text that is also there merged or in other shards";
    check.check_distinct(shards_first, relation)?;

    // Megatron's `preprocess_data.py` writes no sidecar, but adds `_document` or `_sentence`.
    let without_level = |&at: &usize| {
        let Member { location, stem, .. } = &check.members[at];
        let name = stem.strip_suffix("_document").or(stem.strip_suffix("_sentence"))?;
        Some((at, (location.parent(), name))).filter(|_| input(at).is_none())
    };
    let relation = "are named as the same text, by document and by sentence";
    check.check_distinct(filled.iter().filter_map(without_level), relation)
}

/// Refuses a file that is a copy of another, or a part of it. This needs no sidecar.
fn check_content(check: &SourceCheck, filled: &[usize], files: &[TokenFile]) -> Result<()> {
    if filled.len() < 2 {
        return Ok(());
    }
    let compare = |part: usize, whole: usize, first_sequence: u64| {
        // Two shards of one job are equal only if the input repeats itself.
        let set = |at: usize| check.members[at].shard.as_ref().map(|it| (&it.set, it.index));
        let are_siblings = set(part).zip(set(whole)).is_some_and(|(a, b)| a.0 == b.0 && a.1 != b.1);
        if are_siblings || !contains_at(&files[whole], &files[part], first_sequence)? {
            Ok(())
        } else if files[part].num_tokens() == files[whole].num_tokens() {
            check.check_distinct([(part, ()), (whole, ())], "hold the same tokens")
        } else {
            Err(check.contained(part, whole))
        }
    };
    // A merged file starts with its first input and ends with its last. Sorting files by the tokens
    // at that end puts the input next to the merged file.
    for is_start in [true, false] {
        let mut ends = Vec::new();
        for &at in filled {
            let size = files[at].num_tokens();
            let length = size.min(END_TOKENS);
            let mut ids = read_ids(&files[at], if is_start { 0 } else { size - length }, length)?;
            if !is_start {
                ids.reverse();
            }
            ends.push((ids, size, at));
        }
        ends.sort();
        for ((ids, _, part), (next_ids, _, whole)) in ends.iter().zip(&ends[1..]) {
            let spare = files[*whole].num_sequences().checked_sub(files[*part].num_sequences());
            if let Some(spare) = spare.filter(|_| next_ids.starts_with(ids)) {
                compare(*part, *whole, if is_start { 0 } else { spare })?;
            }
        }
    }
    // If its sidecar marks a file as merged, its middle is searched for inputs too.
    let is_merge = |&at: &usize| {
        files[at].record().is_some_and(|record| record.job.get("num_merged_files").is_some())
    };
    let (merges, others): (Vec<usize>, Vec<usize>) = filled.iter().copied().partition(is_merge);
    for (whole, part) in merges.iter().flat_map(|&a| others.iter().map(move |&b| (a, b))) {
        let [all, wanted] = [whole, part].map(|at| files[at].index_arrays().lengths.as_flattened());
        for offset in memmem::find_iter(all, &wanted[..wanted.len().min(256)]).take(MAX_MATCHES) {
            compare(part, whole, offset as u64 / 4)?;
        }
    }
    Ok(())
}

/// Whether `whole` has `part` at `first_sequence`, comparing all lengths and a sample of tokens.
fn contains_at(whole: &TokenFile, part: &TokenFile, first_sequence: u64) -> Result<bool> {
    let lengths = &whole.index_arrays().lengths[first_sequence as usize..];
    if !lengths.starts_with(part.index_arrays().lengths) {
        return Ok(false);
    }
    let offset = whole.token_range(first_sequence)?.start;
    for block in spaced_blocks(part.num_tokens(), 16, 4096) {
        let length = block.end - block.start;
        if read_ids(part, block.start, length)? != read_ids(whole, offset + block.start, length)? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn read_ids(file: &TokenFile, start: u64, length: u64) -> Result<Vec<u32>> {
    let ids = file.with_tokens(start..start + length, |tokens| tokens.to_ids())?;
    ids.map_err(|error| error.at(&file.names().bin))
}
