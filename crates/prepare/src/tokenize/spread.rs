//! `tokenize` on a cluster: its shards are token files, which the merger joins as `merge` does.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_json::json;
use trainio_core::{Error, ErrorKind, Progress, Result, parallel};
use trainio_corpus::indexed::{TokenFile, TokenRecord, TokenWriter};
use trainio_store::{Fingerprint, Location};
use trainio_tokenizer::Files;

use super::existing::finished_result;
use super::journal::Journal;
use super::run::{Run, Written};
use super::{JobRecord, Plan, RunOptions, Shard, ShardRecord, TokenizeOptions, TokenizeReport};
use super::{TokenizerOptions, TokenizerType, Vocabulary, plan};
use crate::cluster::{
    self, AnyJob, Cluster, Context, Finished, Job, Merging, ShardResult, portable,
};
use crate::parts::Parts;

/// Shards of usual size end before their first save, which would only cost a sync.
const SAVE_EVERY_SECONDS: f64 = 30.0;

/// [`tokenize`](super::tokenize) on `cluster`, with the same files and report. Each task takes
/// `workers` cores, or else one.
pub fn tokenize_on(
    cluster: &mut dyn Cluster,
    inputs: &[String],
    output: &Location,
    options: &TokenizeOptions,
    run_options: &RunOptions,
    progress: &dyn Progress,
) -> Result<TokenizeReport> {
    run_options.check()?;
    let inputs = inputs.iter().map(|input| portable(input)).collect::<Result<Vec<_>>>()?;
    let (plan, output) = (plan(&inputs, options)?, output.portable()?);
    let shard = Run::new(&plan, &output, run_options, progress)?.shard;
    let has_usual_files = options.tokenizer_options.kind() == TokenizerType::HuggingFaceTokenizer;
    let files = has_usual_files.then(|| Files::read(&options.tokenizer)).transpose()?;
    let tokenizer = reachable_tokenizer(&plan, options)?;
    let job = SpreadJob { plan, tokenizer, output, shard, options: run_options.clone() };
    let Finished { outcome, cached, num_resumed_rows, .. } =
        cluster::drive(&job, files, run_options.workers, cluster, progress)?;
    Ok(TokenizeReport { cached, num_resumed_rows, ..job.whole(progress)?.report(&outcome)? })
}

/// The plan's own record of the tokenizer lacks credentials.
fn reachable_tokenizer(
    plan: &Plan,
    options: &TokenizeOptions,
) -> Result<(String, TokenizerOptions)> {
    let is_url = options.tokenizer.contains("://");
    let name = if is_url { portable(&options.tokenizer)? } else { plan.tokenizer.name.clone() };
    let mut options = options.tokenizer_options.clone();
    options.merge_file = options.merge_file.map(|file| file.absolute()?.portable()).transpose()?;
    Ok((name, options))
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SpreadJob {
    plan: Plan,
    /// Where a worker loads it from, if its files do not come with the job.
    tokenizer: (String, TokenizerOptions),
    output: Location,
    /// The user's `--shard`, which the cluster divides further.
    shard: Option<ShardRecord>,
    options: RunOptions,
}

impl From<SpreadJob> for AnyJob {
    fn from(job: SpreadJob) -> Self {
        Self::Tokenize(job.into())
    }
}

impl SpreadJob {
    fn whole<'a>(&'a self, progress: &'a dyn Progress) -> Result<Run<'a>> {
        Ok(Run {
            plan: &self.plan,
            prefixes: self.plan.prefixes(&self.output),
            shard: self.shard,
            parts: self.parts().1,
            num_workers: parallel::num_workers(None)?,
            progress,
        })
    }
}

/// The sidecars of a shard that an earlier attempt made from the same input and options.
fn reusable(run: &Run) -> Result<Option<Vec<TokenRecord>>> {
    let mut input = None;
    let mut difference = |record: &TokenRecord| {
        let job = JobRecord::of(record).filter(|job| {
            job.shard == run.shard && job.options.leads_to_same(&run.plan.recipe, &job.skipped)
        });
        if job.is_some() && input.is_none() {
            input = Some(run.hash_first(run.parts.len())?);
        }
        Ok(job.is_none_or(|job| job.input != input).then(String::new))
    };
    // A first attempt finds nothing, and need take no locks to see that.
    if !run.prefixes[0].with_suffix(".idx").try_exists()? {
        return Ok(None);
    }
    let records = (run.prefixes.iter().zip(run.claim()?))
        .map(|(prefix, claim)| finished_result(prefix, &claim, run.progress, &mut difference));
    match records.collect() {
        Err(error) if Error::kind(&error) == ErrorKind::Exists => Ok(None),
        other => other,
    }
}

fn receipt(records: &[TokenRecord]) -> Fingerprint {
    Fingerprint::of_json(&json!(records))
}

impl Job for SpreadJob {
    /// For each key, its writer and the sum of its shards' records.
    type Merge = Vec<(TokenWriter, Option<JobRecord>)>;
    type Outcome = Vec<TokenRecord>;

    fn parts(&self) -> (&Parts, Range<usize>) {
        (&self.plan.parts, self.plan.parts.of_shard(self.options.shard))
    }

    fn outputs(&self) -> Vec<&Location> {
        vec![&self.output]
    }

    fn token_files(&self) -> Vec<Location> {
        self.plan.prefixes(&self.output).iter().map(|prefix| prefix.with_suffix(".bin")).collect()
    }

    fn run_shard(&self, place: Shard, name: &Location, context: Context) -> Result<ShardResult> {
        self.plan.load_vocabulary(|| match context.tokenizer()? {
            Some(sent) => Ok(Vocabulary::Tokenizer(sent.clone())),
            None => Vocabulary::load(&self.tokenizer.0, &self.tokenizer.1),
        })?;
        let (parts, numbers) = self.parts();
        let run = Run {
            plan: &self.plan,
            prefixes: self.plan.prefixes(name),
            // All come from one plan. Naming the whole input would void each when any file changes.
            shard: Some(ShardRecord { place, whole_input: Fingerprint(0) }),
            parts: parts.share(numbers, place),
            num_workers: context.num_threads,
            progress: context.progress,
        };
        if let Some(records) = reusable(&run)? {
            let num_skipped = JobRecord::of(&records[0]).map_or(0, |job| job.skipped.num_rows);
            let num_resumed_rows = records[0].counts.num_documents + num_skipped;
            return Ok(ShardResult {
                receipt: receipt(&records),
                is_reused: true,
                num_resumed_rows,
            });
        }
        let save_every = self.options.save_every.or(Some(SAVE_EVERY_SECONDS));
        let Written { records, num_resumed_rows, .. } = run.execute(true, save_every)?;
        Ok(ShardResult { receipt: receipt(&records), is_reused: false, num_resumed_rows })
    }

    fn begin_merge(
        &self,
        _: bool,
        context: Context,
    ) -> Result<Merging<Self::Merge, Self::Outcome>> {
        let run = self.whole(context.progress)?;
        let claims = run.claim()?;
        let finished = if self.options.overwrite { None } else { run.finished_results(&claims)? };
        // What an interrupted run on one machine has saved is about to be written over.
        let journal = Journal::new(&run.prefixes[0], None);
        if journal.exists()? {
            journal.remove()?;
        }
        let writers = claims.into_iter().map(|it| Ok((it.restart(self.plan.recipe.dtype)?, None)));
        let mut writers: Self::Merge = writers.collect::<Result<_>>()?;
        if self.options.overwrite {
            writers.iter_mut().for_each(|(writer, _)| writer.overwrite());
        }
        Ok(finished.map_or(Merging::Needed(writers), Merging::Needless))
    }

    fn append(
        &self,
        merge: &mut Self::Merge,
        name: &Location,
        context: Context,
    ) -> Result<Fingerprint> {
        let mut records = Vec::new();
        for ((writer, whole), prefix) in merge.iter_mut().zip(self.plan.prefixes(name)) {
            let file = TokenFile::open(&prefix)?;
            let job = file.record().and_then(JobRecord::of);
            let job = job.ok_or_else(|| Error::bad_input("its sidecar is missing").at(&prefix))?;
            writer.append_file(&file, context.progress)?;
            // The shard stays until the job ends, and would double what it takes of the page cache.
            if prefix.is_local() {
                file.names().bin.open()?.release_memory();
            }
            job.add_to(whole);
            records.extend(file.record().cloned());
        }
        Ok(receipt(&records))
    }

    fn finish(&self, merge: Self::Merge, context: Context) -> Result<Self::Outcome> {
        let (writers, jobs): (Vec<_>, Vec<_>) = merge.into_iter().unzip();
        let of_whole =
            |job| JobRecord { options: self.plan.recipe.clone(), shard: self.shard, ..job };
        let jobs: Vec<_> = jobs.into_iter().flatten().map(of_whole).collect();
        jobs[0].check_not_empty(writers[0].counts())?;
        self.whole(context.progress)?.publish(writers, jobs)
    }
}
