//! Joining token files: the shards of one job, or any that share a tokenizer.
//!
//! Tokens are streamed from one file at a time, so time is linear and memory flat. Files that are
//! not the shards of a job are first mapped together to compare them, which takes no descriptors.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use trainio_core::display::{counted, names};
use trainio_core::{Error, Progress, Result, Unit};
use trainio_corpus::indexed::{
    Counts, FileNames, TokenFile, TokenRecord, TokenSource, TokenType, TokenizerRecord,
    WriterClaim, find_prefixes,
};
use trainio_store::{Fingerprint, Hasher, Location};

use super::existing::finished_result;
use super::report::add_counts;
use super::{JobRecord, ShardRecord, Tally};

/// What a merge did.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MergeReport {
    /// The name of the merged files, less their extensions.
    pub prefix: Location,
    /// How many token files went in.
    pub num_inputs: u64,
    /// What came out.
    #[serde(flatten)]
    pub counts: Counts,
    /// For the shards of a job, what it found empty or lost.
    #[serde(flatten)]
    pub tally: Option<Tally>,
    /// For the shards of a job, the bad rows that it left out.
    pub num_skipped_rows: Option<u64>,
    /// How a token is stored.
    pub dtype: TokenType,
    /// Whether the finished result was there already, so that nothing was written.
    pub cached: bool,
    /// A sentence for each thing that the user should know.
    pub notes: Vec<String>,
}

/// What is known of an input once it is closed again.
struct Source {
    prefix: Location,
    dtype: TokenType,
    counts: Counts,
    has_modes: bool,
    fingerprint: Fingerprint,
    tokenizer: Option<TokenizerRecord>,
    job: Option<JobRecord>,
}

impl Source {
    fn open(prefix: Location) -> Result<Self> {
        let file = TokenFile::open(&prefix)?;
        Ok(Self {
            prefix,
            dtype: file.token_type(),
            counts: file.counts(),
            has_modes: file.has_modes(),
            fingerprint: file.fingerprint(),
            tokenizer: file.record().and_then(|record| record.tokenizer.clone()),
            job: file.record().and_then(JobRecord::of),
        })
    }

    fn shard(&self) -> Option<ShardRecord> {
        self.job.as_ref()?.shard
    }

    fn mismatch(&self, other: &Self, what: &str) -> Error {
        Error::bad_input(format!("cannot merge `{}` with `{}`: {what}", self.prefix, other.prefix))
    }
}

/// Joins the token files that `inputs` name (prefixes, files or globs) under the prefix `output`.
///
/// Shards go in their own order and must be a whole set; the result is then the one that a single
/// run gives, sidecar included. Other files go in the order given.
pub fn merge(
    inputs: &[String],
    output: &Location,
    overwrite: bool,
    progress: &dyn Progress,
) -> Result<MergeReport> {
    let output = FileNames::around(output).prefix;
    let mut sources = open_sources(inputs, &output, progress)?;
    let dtype = check_alike(&sources)?;
    let mut counts = Counts::default();
    sources.iter().for_each(|source| add_counts(&mut counts, source.counts));
    let whole_job = join_shards(&mut sources)?;
    if whole_job.is_none() {
        let files = sources.iter().map(|it| TokenFile::open(&it.prefix));
        TokenSource::new(inputs, &files.collect::<Result<Vec<_>>>()?, "`trainio merge a b`")?
            .check()?;
    }
    let (tokenizer, mut notes) = shared_tokenizer(&sources);
    let job = match &whole_job {
        Some(job) => {
            job.check_not_empty(counts)?;
            notes.extend(job.notes(counts));
            json!(job)
        }
        None => merge_record(&sources),
    };

    let claim = WriterClaim::new(&output, progress)?;
    let difference = |record: &TokenRecord| {
        let is_same_job =
            record.job == job || whole_job.is_some() && JobRecord::of(record) == whole_job;
        let is_same = is_same_job && record.counts == counts;
        // A foreign file is known only by samples, so its tokens are compared in full.
        let is_same = is_same
            && (whole_job.is_some() || hash_tokens(&sources, progress)? == record.bin.checksum);
        Ok((!is_same).then(|| "is not the merge of these files".to_owned()))
    };
    let cached = !overwrite && finished_result(&output, &claim, progress, difference)?.is_some();
    let mut writer = claim.restart(dtype)?;
    if overwrite {
        writer.overwrite();
    }
    if !cached {
        progress.begin("merging", Some(counts.num_tokens * dtype.num_bytes() as u64), Unit::Bytes);
        for source in &sources {
            let file = TokenFile::open(&source.prefix)?;
            if file.fingerprint() != source.fingerprint {
                return Err(Error::bad_input(format!(
                    "`{}` changed during the merge",
                    source.prefix
                )));
            }
            writer.append_file(&file, progress)?;
        }
        writer.finish(tokenizer, job, progress)?.publish()?;
    }
    Ok(MergeReport {
        prefix: output,
        num_inputs: sources.len() as u64,
        counts,
        tally: whole_job.as_ref().map(|job| job.tally),
        num_skipped_rows: whole_job.map(|job| job.skipped.num_rows),
        dtype,
        cached,
        notes,
    })
}

fn open_sources(
    inputs: &[String],
    output: &Location,
    progress: &dyn Progress,
) -> Result<Vec<Source>> {
    let output_index = FileNames::new(output).idx;
    let (mut sources, mut seen) = (Vec::new(), HashSet::new());
    progress.begin("opening the files", None, Unit::Items);
    for pattern in inputs {
        for prefix in find_prefixes(pattern)? {
            if FileNames::new(&prefix).idx.is_same_file(&output_index) {
                return Err(Error::usage(format!("`{prefix}` is both an input and the output")));
            }
            if !seen.insert(prefix.absolute()?) {
                return Err(Error::bad_input(format!("`{prefix}` is given twice"))
                    .with_hint("to see a corpus more often, give it more weight in a blend"));
            }
            sources.push(Source::open(prefix)?);
            progress.advance(1)?;
        }
    }
    Ok(sources)
}

/// Checks that the files can be one, and returns their type.
fn check_alike(sources: &[Source]) -> Result<TokenType> {
    let first = sources.first().ok_or_else(|| Error::usage("there is nothing to merge"))?;
    let mut known = sources.iter().filter_map(|source| Some((source, source.tokenizer.as_ref()?)));
    if let Some((a, ours)) = known.next()
        && let Some((b, theirs)) = known.find(|(_, other)| other.fingerprint != ours.fingerprint)
    {
        let what = format!("their tokenizers differ (`{}` and `{}`)", ours.name, theirs.name);
        return Err(a.mismatch(b, &what).with_hint("tokenize both with the same one"));
    }
    if let Some(other) = sources.iter().find(|other| other.dtype != first.dtype) {
        let what = format!("they store `{}` and `{}`", first.dtype, other.dtype);
        return Err(first.mismatch(other, &what));
    }
    let mut filled = sources.iter().filter(|source| source.counts.num_sequences > 0);
    if let Some(a) = filled.next()
        && let Some(b) = filled.find(|other| other.has_modes != a.has_modes)
    {
        return Err(a.mismatch(b, "only one of them has modalities"));
    }
    Ok(first.dtype)
}

/// If there are shards, puts them in order and returns the record of the job that they add up to.
fn join_shards(sources: &mut [Source]) -> Result<Option<JobRecord>> {
    sources.sort_by_key(|source| source.shard().map(|shard| shard.place.index()));
    let Some(last @ Source { job: Some(model), .. }) = sources.last() else { return Ok(None) };
    let Some(set) = model.shard else { return Ok(None) };

    let mut whole: Option<JobRecord> = None;
    for (at, source) in sources.iter().enumerate() {
        let mismatch = |what: &str| {
            source
                .mismatch(last, what)
                .with_hint("merge the shards of one job and one key at a time")
        };
        let (Some(job), Some(shard)) = (&source.job, source.shard()) else {
            return Err(mismatch("only the second is a shard"));
        };
        if let Some(changed) = model.options.difference(&job.options) {
            return Err(mismatch(&format!("they differ in their settings: {changed}")));
        } else if job.key != model.key {
            return Err(mismatch("they hold different keys"));
        } else if shard.place.count() != set.place.count() {
            return Err(mismatch(&format!("they are shards {} and {}", shard.place, set.place)));
        } else if shard.whole_input != set.whole_input {
            return Err(mismatch("they are shards of different inputs"));
        } else if at > 0 && sources[at - 1].shard() == Some(shard) {
            return Err(
                sources[at - 1].mismatch(source, &format!("both are shard {}", shard.place))
            );
        }
        job.add_to(&mut whole);
    }
    check_complete(sources, set.place.count()).map(|()| whole)
}

fn check_complete(sources: &[Source], count: u32) -> Result<()> {
    let present: HashSet<_> =
        sources.iter().filter_map(|s| Some(s.shard()?.place.index())).collect();
    let num_missing = u64::from(count) - present.len() as u64;
    if num_missing == 0 {
        return Ok(());
    }
    let missing = (0..count).filter(|index| !present.contains(index)).take(10);
    let missing = names(missing.map(|index| format!("{index}/{count}")));
    let more = if num_missing > 10 { " and more" } else { "" };
    Err(Error::bad_input(format!("missing {}: {missing}{more}", counted(num_missing, "shard")))
        .with_hint("give every shard; run `trainio tokenize --shard` for those that do not exist"))
}

/// The tokenizer of all files, if all have recorded it, and notes on how else they differ.
fn shared_tokenizer(sources: &[Source]) -> (Option<TokenizerRecord>, Vec<String>) {
    let mut notes = Vec::new();
    let mut jobs = sources.iter().filter_map(|source| Some((&source.prefix, source.job.as_ref()?)));
    if let Some((a, first)) = jobs.next() {
        notes.extend(jobs.find_map(|(b, job)| {
            let changed = first.options.difference(&job.options)?;
            Some(format!("`{a}` and `{b}` differ in their settings: {changed}"))
        }));
    }
    let all: Option<Vec<_>> = sources.iter().map(|source| source.tokenizer.as_ref()).collect();
    let Some(all) = all else {
        let unknown = sources.iter().filter(|source| source.tokenizer.is_none());
        let unknown = names(unknown.map(|source| source.prefix.file_name()));
        notes.push(format!("no tokenizer is recorded for {unknown}, so that was not checked"));
        return (None, notes);
    };
    let eod_id = all[0].eod_id.filter(|&id| all.iter().all(|other| other.eod_id == Some(id)));
    (Some(TokenizerRecord { eod_id, ..all[0].clone() }), notes)
}

fn merge_record(sources: &[Source]) -> Value {
    let mut hasher = Hasher::new();
    sources.iter().for_each(|source| hasher.update(&source.fingerprint.0.to_le_bytes()));
    json!({ "num_merged_files": sources.len(), "input": hasher.finish() })
}

/// The checksum that the merged `.bin` would have.
fn hash_tokens(sources: &[Source], progress: &dyn Progress) -> Result<Fingerprint> {
    const BLOCK_BYTES: u64 = 256 << 10;
    progress.begin("checking the input", None, Unit::Bytes);
    let mut hasher = Hasher::new();
    for Source { prefix, counts, dtype, .. } in sources {
        let (bin, size) =
            (FileNames::new(prefix).bin.open()?, counts.num_tokens * dtype.num_bytes() as u64);
        for start in (0..size).step_by(BLOCK_BYTES as usize) {
            hasher.update(&bin.read_range(start..size.min(start + BLOCK_BYTES))?);
            progress.advance(BLOCK_BYTES.min(size - start))?;
        }
    }
    Ok(hasher.finish())
}
