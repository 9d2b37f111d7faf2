//! What the driver and its workers say to each other. Both are of one version, so none is stored.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use trainio_core::{Error, ErrorKind, Result};
use trainio_store::Fingerprint;

use crate::Shard;

#[derive(Serialize, Deserialize)]
pub(super) enum Task {
    /// Load the job ahead of its first shard.
    WarmUp,
    Run(Shard),
    /// Take the output, and settle the number of shards.
    Open,
    /// See to it that the first so many shards are in the output.
    Append(u32),
    /// Publish, if the shards' receipts add up to this.
    Finish(Receipts),
    /// Let go of the output.
    Close {
        keep_shards: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Warm,
    Ran(Shard, ShardResult),
    Opened {
        num_shards: u32,
        is_resumed: bool,
    },
    Appended(u32),
    /// The job's own account of its output.
    Finished {
        outcome: Value,
        cached: bool,
    },
    Closed,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ShardResult {
    /// The hash of the shard's record, by which the merger proves that it took this very shard.
    pub receipt: Fingerprint,
    pub is_reused: bool,
    /// Rows that an earlier attempt had finished.
    pub num_resumed_rows: u64,
}

/// The sum of some shards' receipts, whatever their order.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Receipts(Fingerprint);

impl Receipts {
    pub(super) const NONE: Self = Self(Fingerprint(0));

    pub(super) fn add(&mut self, receipt: Fingerprint) {
        self.0.0 = self.0.0.wrapping_add(receipt.0);
    }
}

pub(super) fn encode(message: &impl Serialize) -> Result<String> {
    serde_json::to_string(message).map_err(garbled)
}

pub(super) fn decode<T: DeserializeOwned>(message: impl AsRef<[u8]>) -> Result<T> {
    serde_json::from_slice(message.as_ref()).map_err(garbled)
}

pub(super) fn garbled(cause: impl std::fmt::Display) -> Error {
    let message = format!("the driver and a worker do not understand each other: {cause}");
    Error::new(ErrorKind::Cluster, message).with_hint("install the same trainio on every node")
}
