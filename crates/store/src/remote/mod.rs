//! Object stores and web servers, behind the same blocking calls as local files.
//!
//! An [`Address`] names a bucket or host, and carries the options for it. Those, the environment
//! and any profile give `Settings`, which choose a client. A [`Link`] is that client aimed at one
//! key, and retries its requests. All threads, connections and locks belong to a `Process`, which
//! a forked child never touches: it makes its own.

mod address;
mod aws;
mod azure;
mod cache;
mod client;
mod failure;
mod google;
mod lease;
mod link;
mod object;
mod odd_keys;
mod options;
mod process;
mod read_ahead;
mod settings;
mod upload;
pub(crate) mod vault;
mod web;

pub use address::without_secrets;
pub(crate) use address::{Address, ids_in, with_secrets_inline};
pub(crate) use lease::{delete, release_all};
pub(crate) use link::{Link, Status};
pub(crate) use object::{Object, prefetch};
pub use options::StorageOptions;
pub(crate) use process::{lock, wait};
pub(crate) use upload::{SentParts, Upload, spool_folder};
