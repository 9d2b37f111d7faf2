//! How a job travels to the workers.

use std::path::PathBuf;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};
use trainio_core::{Error, ErrorKind, Result, VERSION};
use trainio_store::{Fingerprint, Location, to_json_with_secrets};
use trainio_tokenizer::{Files, Tokenizer};

use super::task::{decode, garbled};
use crate::pack::PackJob;
use crate::tokenize::TokenizeJob;
use crate::{RunOptions, ShardRecord};

/// A tokenizer's files go with the job, so that no node needs its folder, the Hub or a token.
pub(super) struct SentTokenizer {
    files: Option<Files>,
    loaded: OnceLock<Result<Tokenizer>>,
}

impl SentTokenizer {
    /// The tokenizer that came with the job, if one did.
    pub(super) fn get(&self) -> Result<Option<&Tokenizer>> {
        let load = |files| self.loaded.get_or_init(|| Tokenizer::from_files(files)).as_ref();
        self.files.as_ref().map(load).transpose().map_err(Error::clone)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum AnyJob {
    Tokenize(Box<TokenizeJob>),
    Pack(Box<PackJob>),
}

/// What all kinds of job have in common.
#[derive(Serialize, Deserialize)]
pub(super) struct Setting {
    /// Sets this run apart from all others.
    pub run: Fingerprint,
    /// The driver's working folder, if any path is relative to it.
    pub working_folder: Option<PathBuf>,
    pub output: Location,
    /// The user's `--shard`, which the cluster divides further.
    pub shard: Option<ShardRecord>,
    pub options: RunOptions,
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
