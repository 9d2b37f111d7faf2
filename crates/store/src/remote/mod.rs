//! Object stores and web servers, behind the same blocking calls as local files.
//!
//! An [`Address`] names a bucket or host, and carries the options for it. Those options, the
//! environment and any profile resolve to `Settings`, which select a client. A [`Handle`] pairs
//! that client with one key, and retries its requests. All threads, connections and locks belong to
//! a `Process`. A forked child never touches its parent's, and creates its own.

mod address;
mod answer;
mod aws;
mod azure;
mod cache;
mod client;
mod credentials;
mod explain;
mod failure;
mod google;
mod handle;
mod held_ranges;
mod lease;
mod object;
mod objects;
mod odd_keys;
mod options;
mod portable;
mod prefetch;
mod process;
mod read_ahead;
mod replace;
mod request_limit;
mod scheme;
mod secrets;
mod settings;
mod staged;
mod task;
mod upload;
mod values;
mod variables;
mod vault;
mod web;
mod whole_file;

pub(crate) use address::Address;
pub(crate) use handle::Handle;
use handle::Status;
pub(crate) use lease::release_all;
pub(crate) use object::{Object, prefetch};
pub(crate) use objects::{copy_in_bucket, delete_all, files_below, kind, open, read};
pub use options::StorageOptions;
pub use prefetch::{Fetcher, Prefetch};
pub(crate) use process::wait;
pub(crate) use replace::listing;
pub(crate) use secrets::with_secrets_inline;
pub use secrets::{export_secrets, import_secrets, without_secrets};
pub(crate) use staged::{begin_upload, publish, spool};
pub(crate) use task::lock;
pub(crate) use upload::{Upload, spool_folder};
