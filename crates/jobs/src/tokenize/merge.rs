//! Joining token files: the shards of one job, or any that share a tokenizer.
//!
//! Tokens are streamed from one file at a time, so time is linear and memory flat. Files that are
//! not the shards of a job are first mapped together to compare them, which takes no descriptors.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use trainio_core::display::names;
use trainio_core::{Error, Progress, Result, Unit};
use trainio_store::{Fingerprint, Hasher, Location, Staged};
use trainio_token_files::indexed::{
    Counts, FileNames, StagedTokenFile, TokenFile, TokenRecord, TokenSource, TokenType,
    TokenizerRecord, find_prefixes,
};

use super::existing::finished_result;
use super::job::check_rejects;
use super::output::{Extras, Output, OutputClaim};
use super::record::{JobRecord, Tally, add_counts, check_not_empty};
use crate::Findings;
use crate::account::is_up_to_date;
use crate::run::{ShardRecord, cannot_merge, check_whole_set};

/// What a merge of token files did.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MergedTokens {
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
    /// For the shards of a job that looked for them, its duplicates and rows with a test question.
    #[serde(flatten)]
    pub findings: Option<Findings>,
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
struct MergeInput {
    prefix: Location,
    dtype: TokenType,
    counts: Counts,
    has_modes: bool,
    fingerprint: Fingerprint,
    tokenizer: Option<TokenizerRecord>,
    job: Option<JobRecord>,
}

impl MergeInput {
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

    /// The prefix of the same shard's file for the first key, beside which its ledger lies.
    fn first_prefix(&self) -> Location {
        let renamed = self.job.as_ref().and_then(|job| {
            let level = if job.options.sentences.is_some() { "sentence" } else { "document" };
            let output = self.prefix.strip_suffix(&format!("_{}_{level}", job.key))?;
            Some(output.with_suffix(&format!("_{}_{level}", job.options.json_keys.first()?)))
        });
        renamed.unwrap_or_else(|| self.prefix.clone())
    }

    fn mismatch(&self, other: &Self, what: &str) -> Error {
        cannot_merge(&self.prefix, &other.prefix, what)
    }
}

/// Joins the token files that `inputs` name (prefixes, files or globs) under the prefix `output`.
///
/// Shards go in their own order and must be a whole set; the result is then the one that a single
/// run gives, sidecar included. Other files go in the order given.
pub(crate) fn merge(
    inputs: &[String],
    output: &Location,
    rejects: Option<&Location>,
    overwrite: bool,
    progress: &dyn Progress,
) -> Result<MergedTokens> {
    let output = FileNames::around(output).prefix;
    let mut sources = open_sources(inputs, &output, progress)?;
    let dtype = check_alike(&sources)?;
    let mut counts = Counts::default();
    sources.iter().for_each(|source| add_counts(&mut counts, source.counts));
    let mut whole_job = join_shards(&mut sources)?;
    check_rejects(rejects, &[])?;
    if whole_job.is_none() && rejects.is_some() {
        return Err(Error::usage("`--rejects` is for shards, and these files are not shards"));
    } else if whole_job.is_none() {
        let files = sources.iter().map(|it| TokenFile::open(&it.prefix));
        TokenSource::new(inputs, &files.collect::<Result<Vec<_>>>()?, "`trainio merge a b`")?
            .check()?;
    }
    let (tokenizer, mut notes) = shared_tokenizer(&sources);
    if let Some(job) = &whole_job {
        check_not_empty(counts, &job.skipped, &job.options)?;
    }
    let has_ledger = rejects.is_some()
        || whole_job
            .as_ref()
            .is_some_and(|it| it.options.dedup || it.options.decontaminate.is_some());
    let extras = Extras { has_ledger, is_shard: false, rejects };
    let claim = OutputClaim::new(vec![output.clone()], extras, progress)?;
    let has_leftovers = claim.files[0].has_leftovers();
    let Output { mut files, log, rejects: mut listed } = claim.begin(dtype, false, overwrite)?;
    let mut keep = Vec::new();
    if let Some((mut log, job)) = log.zip(whole_job.as_mut()) {
        for source in &sources {
            let ledger = source.job.as_ref().and_then(|job| job.ledger.as_ref());
            keep.push(log.append_shard(&source.first_prefix(), ledger, progress)?);
        }
        let names =
            sources[0].job.iter().flat_map(|job| &job.ledger).map(|it| it.names.clone()).next();
        job.findings = Some(log.audit(&names.unwrap_or_default(), listed.as_mut(), progress)?);
        job.rejects = listed.as_ref().map(Staged::mark);
    }
    let job = whole_job.as_ref().map_or_else(|| merge_record(&sources), |job| json!(job));

    let difference = |record: &TokenRecord| {
        // A list of rejects changes nothing else.
        let bare = |job: JobRecord| JobRecord { rejects: None, findings: None, ..job };
        let is_same = match whole_job.clone() {
            Some(job) => JobRecord::of(record).map(bare) == Some(bare(job)),
            None => record.job == job && record.counts == counts,
        };
        // A foreign file is known only by samples, so its tokens are compared in full.
        let is_same = is_same
            && (whole_job.is_some() || hash_tokens(&sources, progress)? == record.bin.checksum);
        Ok((!is_same).then(|| "is not the merge of these files".to_owned()))
    };
    let mut finished = None;
    if !overwrite {
        finished = finished_result(&output, has_leftovers, progress, difference)?;
        let has_rejects = is_up_to_date(rejects, listed.as_ref().map(Staged::mark), progress)?;
        finished.take_if(|_| !has_rejects);
    }
    let (mut writer, cached) = (files.remove(0), finished.is_some());
    if !cached {
        progress.begin("merging", Some(counts.num_tokens * dtype.num_bytes() as u64), Unit::Bytes);
        for (at, source) in sources.iter().enumerate() {
            let file = TokenFile::open(&source.prefix)?;
            if file.fingerprint() != source.fingerprint {
                return Err(Error::bad_input(format!(
                    "`{}` changed during the merge",
                    source.prefix
                )));
            }
            match keep.get(at) {
                Some(keep) => writer.append_selected(&file, keep, progress)?,
                None => writer.append_file(&file, progress)?,
            }
        }
        let staged = vec![writer.finish(tokenizer, job, progress)?];
        finished = StagedTokenFile::publish_together(staged, listed)?.pop();
    }
    let counts = finished.map_or(counts, |record| record.counts);
    notes.extend(whole_job.iter().flat_map(|job| job.notes(counts)));
    Ok(MergedTokens {
        prefix: output,
        num_inputs: sources.len() as u64,
        counts,
        tally: whole_job.as_ref().map(|job| job.tally),
        findings: whole_job.as_ref().and_then(|job| job.findings.clone()),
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
) -> Result<Vec<MergeInput>> {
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
            sources.push(MergeInput::open(prefix)?);
            progress.advance(1)?;
        }
    }
    Ok(sources)
}

/// Checks that the files can be one, and returns their type.
fn check_alike(sources: &[MergeInput]) -> Result<TokenType> {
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
fn join_shards(sources: &mut [MergeInput]) -> Result<Option<JobRecord>> {
    sources.sort_by_key(|source| source.shard().map(|shard| shard.place.index()));
    let Some(last @ MergeInput { job: Some(model), .. }) = sources.last() else { return Ok(None) };
    if model.shard.is_none() {
        return Ok(None);
    }

    let (mut whole, mut shards) = (None, Vec::new());
    for source in &*sources {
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
        }
        job.add_to(&mut whole);
        shards.push((&source.prefix, shard));
    }
    check_whole_set(&shards, "tokenize").map(|()| whole)
}

/// The tokenizer of all files, if all have recorded it, and notes on how else they differ.
fn shared_tokenizer(sources: &[MergeInput]) -> (Option<TokenizerRecord>, Vec<String>) {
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

fn merge_record(sources: &[MergeInput]) -> Value {
    let mut hasher = Hasher::new();
    sources.iter().for_each(|source| hasher.update(&source.fingerprint.0.to_le_bytes()));
    json!({ "num_merged_files": sources.len(), "input": hasher.finish() })
}

/// The checksum that the merged `.bin` would have.
fn hash_tokens(sources: &[MergeInput], progress: &dyn Progress) -> Result<Fingerprint> {
    const BLOCK_BYTES: u64 = 256 << 10;
    progress.begin("checking the input", None, Unit::Bytes);
    let mut hasher = Hasher::new();
    for MergeInput { prefix, counts, dtype, .. } in sources {
        let (bin, size) =
            (FileNames::new(prefix).bin.open()?, counts.num_tokens * dtype.num_bytes() as u64);
        for start in (0..size).step_by(BLOCK_BYTES as usize) {
            hasher.update(&bin.read_range(start..size.min(start + BLOCK_BYTES))?);
            progress.advance(BLOCK_BYTES.min(size - start))?;
        }
    }
    Ok(hasher.finish())
}
