//! What the names in a folder say about its data: which split a file is in, and which shard it is.
//!
//! Raw input, token files and packed files all follow these rules.

mod shards;
mod splits;

pub use shards::{Missing, Piece, Shard, ShardFault, ShardName, shard_fault};
pub use splits::{Label, Split, folder_and_name, labels, topic, words};
