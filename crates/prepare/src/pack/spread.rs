//! `pack` on a cluster: shards are spills, which the merger gathers in one file of its own.
//!
//! Packs take samples from all over the input. One local file serves such reads quickly, and takes
//! one descriptor however many shards there are.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use serde_json::json;
use trainio_core::display::counted;
use trainio_core::{Error, ErrorKind, Progress, Result, parallel};
use trainio_store::{Fingerprint, Hasher, Location, Mark, Scratch, Staged, Versioned, publish};
use trainio_tokenizer::{Files, Tokenizer};

use super::shard::ShardEncoder;
use super::{Claim, Options, Plan, Report, Shard, Totals, merge, plan};
use crate::cluster::{self, AnyJob, Cluster, Context, Job, Merging, ShardResult, portable};
use crate::parts::Parts;
use crate::tokenize::Shard as Place;

/// [`pack`](super::pack) on `cluster`, with the same files and report. Each task takes `workers`
/// cores, or else one.
pub fn pack_on(
    cluster: &mut dyn Cluster,
    options: &Options,
    progress: &dyn Progress,
) -> Result<Report> {
    let (plan, tokenizer) = plan(&with_credentials(options)?, progress)?;
    let job = SpreadJob {
        parts: Parts::new(plan.input.clone())?,
        identity: plan.job(false),
        plan,
        encoder: Default::default(),
    };
    let files = Some(Files::read(&options.tokenizer)?);
    let finished = cluster::drive(&job, files, options.workers, cluster, progress)?;
    let mut report = Report::new(&job.plan, &tokenizer, finished.outcome, finished.cached)?;
    if finished.num_reused_shards > 0 {
        let shards = counted(finished.num_reused_shards, "shard");
        report.notes.push(format!("went on from {shards} that an earlier attempt had finished"));
    }
    Ok(report)
}

fn with_credentials(options: &Options) -> Result<Options> {
    Ok(Options {
        inputs: options.inputs.iter().map(|input| portable(input)).collect::<Result<_>>()?,
        output: portable(&options.output)?,
        valid_output: options.valid_output.as_ref().map(Location::portable).transpose()?,
        metadata: options.metadata.as_ref().map(Location::portable).transpose()?,
        ..options.clone()
    })
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SpreadJob {
    plan: Plan,
    parts: Parts,
    /// The hash of the input, the tokenizer and the options.
    identity: Option<Fingerprint>,
    #[serde(skip)]
    encoder: Arc<OnceLock<Result<ShardEncoder>>>,
}

impl From<SpreadJob> for AnyJob {
    fn from(job: SpreadJob) -> Self {
        Self::Pack(job.into())
    }
}

/// What is stored beside a shard's tokens, and published after them.
#[derive(Serialize, Deserialize)]
struct ShardRecord {
    /// The hash of the job and of the shard's place in it.
    origin: Fingerprint,
    tokens: Mark,
    samples: Shard,
}

impl Versioned for ShardRecord {
    const FORMAT: &'static str = "trainio.pack-shard";
    const VERSION: u32 = 1;
}

/// Gives `each` a shard's tokens, checks them, and returns its record and receipt.
fn read_shard(
    name: &Location,
    progress: &dyn Progress,
    mut each: impl FnMut(&[u8]) -> Result<()>,
) -> Result<(ShardRecord, Fingerprint)> {
    const BLOCK_BYTES: u64 = 1 << 20;
    let text = name.with_suffix(".json").read()?;
    let record = ShardRecord::from_json(&text).map_err(|error| error.at(name))?;
    let (source, mut hasher) = (name.with_suffix(".tokens").open()?, Hasher::new());
    let num_bytes = source.num_bytes();
    for start in (0..num_bytes).step_by(BLOCK_BYTES as usize) {
        let block = source.read_range(start..num_bytes.min(start + BLOCK_BYTES))?;
        hasher.update(&block);
        each(&block).and(progress.advance(0))?;
    }
    if record.tokens != (Mark { num_bytes, checksum: hasher.finish() }) {
        let message = format!("`{}` is not as it was written", source.location());
        return Err(Error::bad_input(message).with_hint("run the job again"));
    }
    Ok((record, Fingerprint::of(&text)))
}

fn tokenizer<'a>(context: &Context<'a>) -> Result<&'a Tokenizer> {
    context.tokenizer()?.ok_or_else(|| Error::usage("the job came without its tokenizer"))
}

impl Job for SpreadJob {
    type Merge = (Claim, Shard, Scratch);
    type Outcome = Totals;

    fn parts(&self) -> (&Parts, Range<usize>) {
        (&self.parts, self.parts.of_shard(None))
    }

    fn outputs(&self) -> Vec<&Location> {
        self.plan.outputs.packed().chain(&self.plan.outputs.metadata).collect()
    }

    fn token_files(&self) -> Vec<Location> {
        self.plan.outputs.packed().cloned().collect()
    }

    fn run_shard(&self, place: Place, name: &Location, context: Context) -> Result<ShardResult> {
        let Context { num_threads, progress, .. } = context;
        let origin = Fingerprint::of_json(&json!([self.identity, place]));
        let mut tokens = Staged::create_with_progress(&name.with_suffix(".tokens"), progress)?;
        match read_shard(name, progress, |_| Ok(())) {
            Ok((record, receipt)) if record.origin == origin => {
                return Ok(ShardResult { receipt, is_reused: true, num_resumed_rows: 0 });
            }
            Err(error) if matches!(error.kind(), ErrorKind::Io | ErrorKind::Cancelled) => {
                return Err(error);
            }
            _ => {}
        }
        let tokenizer = tokenizer(&context)?;
        let encoder = self.encoder.get_or_init(|| ShardEncoder::new(&self.plan, tokenizer));
        let parts = self.parts.get(self.parts.of_shard(Some(place)));
        let encoder = encoder.as_ref().map_err(Error::clone)?;
        let samples = encoder.run(&self.plan, parts, &mut tokens, num_threads, progress)?;

        let text = ShardRecord { origin, tokens: tokens.mark(), samples }.to_json()?;
        let mut record = Staged::create(&name.with_suffix(".json"))?;
        record.append(text.as_bytes())?;
        publish([tokens, record])?;
        let receipt = Fingerprint::of(text.as_bytes());
        Ok(ShardResult { receipt, is_reused: false, num_resumed_rows: 0 })
    }

    fn begin_merge(
        &self,
        is_retry: bool,
        context: Context,
    ) -> Result<Merging<Self::Merge, Totals>> {
        let claim = Claim::new(&self.plan, context.progress)?;
        // A file's record does not name the skipped rows, and a first report must.
        if let Some(totals) = claim.finished_totals(&self.plan)?.filter(|_| !is_retry) {
            return Ok(Merging::Needless(totals));
        }
        Ok(Merging::Needed((claim, Shard::default(), Scratch::beside(&self.plan.outputs.train)?)))
    }

    fn append(
        &self,
        (_, whole, tokens): &mut Self::Merge,
        name: &Location,
        context: Context,
    ) -> Result<Fingerprint> {
        let (record, receipt) = read_shard(name, context.progress, |block| tokens.append(block))?;
        whole.append(record.samples);
        Ok(receipt)
    }

    fn finish(&self, (claim, whole, tokens): Self::Merge, context: Context) -> Result<Totals> {
        // The shards are done, so the node's cores are free.
        let num_workers = parallel::num_workers(None)?;
        let shards = vec![(whole, tokens.into_source()?)];
        merge(&self.plan, tokenizer(&context)?, shards, claim, num_workers, context.progress)
    }
}
