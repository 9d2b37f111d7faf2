//! What a kind of job must be able to do, and how a job travels.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::OnceLock;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use trainio_core::{Error, ErrorKind, Progress, Result, VERSION};
use trainio_store::{Fingerprint, Location, to_json_with_secrets};
use trainio_tokenizer::{Files, Tokenizer};

use super::task::{decode, garbled};
use crate::parts::Parts;
use crate::tokenize::Shard;
use crate::{pack, tokenize};

/// A planned job. `name` is where a shard's files are, less any suffix.
pub(crate) trait Job {
    /// The output while it is being put together.
    type Merge;
    /// What the driver needs for its report.
    type Outcome: Serialize + DeserializeOwned;

    /// The input, and the parts of it that the shards divide.
    fn parts(&self) -> (&Parts, Range<usize>);

    /// Every output. The shards are kept beside the first.
    fn outputs(&self) -> Vec<&Location>;

    /// The files that will hold the tokens. The shards are kept as private as those are.
    fn token_files(&self) -> Vec<Location>;

    /// Publishes the shard, unless it is there already.
    fn run_shard(&self, place: Shard, name: &Location, context: Context) -> Result<ShardResult>;

    /// Takes the outputs. `is_retry` if this merger replaces a lost one, which may have finished.
    fn begin_merge(
        &self,
        is_retry: bool,
        context: Context,
    ) -> Result<Merging<Self::Merge, Self::Outcome>>;

    /// Adds the next shard, and returns its receipt.
    fn append(
        &self,
        merge: &mut Self::Merge,
        name: &Location,
        context: Context,
    ) -> Result<Fingerprint>;

    fn finish(&self, merge: Self::Merge, context: Context) -> Result<Self::Outcome>;
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ShardResult {
    /// The hash of the shard's record, by which the merger proves that it took this very shard.
    pub receipt: Fingerprint,
    pub is_reused: bool,
    /// Rows that an earlier attempt had finished.
    pub num_resumed_rows: u64,
}

pub(crate) enum Merging<Merge, Outcome> {
    Needed(Merge),
    /// The output is this job's result already.
    Needless(Outcome),
}

/// What a worker lends to a task.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub num_threads: usize,
    pub progress: &'a dyn Progress,
    pub(super) sent: &'a SentTokenizer,
}

impl<'a> Context<'a> {
    /// The tokenizer that came with the job, if one did.
    pub fn tokenizer(&self) -> Result<Option<&'a Tokenizer>> {
        let SentTokenizer { files, loaded } = self.sent;
        let load = |files| loaded.get_or_init(|| Tokenizer::from_files(files)).as_ref();
        files.as_ref().map(load).transpose().map_err(Error::clone)
    }
}

/// A tokenizer's files go with the job, so that no node needs its folder, the Hub or a token.
pub(super) struct SentTokenizer {
    files: Option<Files>,
    loaded: OnceLock<Result<Tokenizer>>,
}

/// `name`, and if it is a URL, with the credentials that this process has for it.
pub(crate) fn portable(name: &str) -> Result<String> {
    match Location::parse(name) {
        Ok(url) if !url.is_local() => Ok(url.portable()?.spelled()),
        _ => Ok(name.to_owned()),
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum AnyJob {
    Tokenize(Box<tokenize::SpreadJob>),
    Pack(Box<pack::SpreadJob>),
}

/// What all kinds of job have in common.
#[derive(Serialize, Deserialize)]
pub(super) struct Setting {
    /// Sets this run apart from all others.
    pub run: Fingerprint,
    /// The driver's working folder, if any path is relative to it.
    pub working_folder: Option<PathBuf>,
    pub num_threads: usize,
    pub num_wanted_shards: u32,
}

/// The name of the tokenizer, and the name and size of each of its files.
type Listing = Option<(String, Vec<(String, usize)>)>;

/// Two lines, the version and the job as JSON, and then the tokenizer's files.
pub(super) fn to_bytes(job: &AnyJob, setting: &Setting, files: Option<Files>) -> Result<Vec<u8>> {
    let listing: Listing = files.as_ref().map(|Files { name, contents }| {
        (name.clone(), contents.iter().map(|(name, it)| (name.clone(), it.len())).collect())
    });
    let json = to_json_with_secrets(&(job, setting, listing))?;
    let mut bytes = format!("{VERSION}\n{json}\n").into_bytes();
    bytes.extend(files.into_iter().flat_map(|files| files.contents.into_values()).flatten());
    Ok(bytes)
}

pub(super) fn from_bytes(bytes: &[u8]) -> Result<(AnyJob, Setting, SentTokenizer)> {
    let mut pieces = bytes.splitn(3, |&byte| byte == b'\n');
    let [version, json, mut rest] = [(); 3].map(|()| pieces.next().unwrap_or_default());
    if version != VERSION.as_bytes() {
        let theirs = String::from_utf8_lossy(version);
        let message = format!("a worker has trainio {VERSION}, but the driver has {theirs}");
        return Err(Error::new(ErrorKind::Cluster, message)
            .with_hint("install the same trainio on every node"));
    }
    let (job, setting, listing): (_, _, Listing) = decode(json)?;
    let mut files = None;
    if let Some((name, sizes)) = listing {
        let take = |(name, size): (String, usize)| Some((name, rest.split_off(..size)?.to_vec()));
        let contents = sizes.into_iter().map(take).collect::<Option<_>>();
        files = Some(Files { name, contents: contents.ok_or_else(|| garbled("a cut-off job"))? });
    }
    Ok((job, setting, SentTokenizer { files, loaded: OnceLock::new() }))
}
