//! Where bytes live. Every other crate reads and writes through this one.
//!
//! A [`Location`] names a file or folder, on this machine, in an object store or on a web server.
//! Opening it gives an [`OpenFile`] for ranged reads. Output is written to a [`Staged`] file and
//! appears only when it is [published](publish()) whole. Content is identified by its
//! [`Fingerprint`], never by its path or modification time.
//!
//! ```
//! use std::io::Write;
//! use trainio_store::{Location, Staged, publish};
//!
//! # let folder = tempfile::tempdir()?;
//! let greeting = Location::from(folder.path().join("greeting.txt"));
//! let mut staged = Staged::create(&greeting)?;
//! staged.write_all(b"hello")?;
//! assert!(!greeting.exists());
//! publish([staged])?;
//! assert_eq!(greeting.read()?, b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![cfg_attr(
    not(all(feature = "hub", feature = "remote")),
    allow(dead_code, reason = "some helpers serve only code that a feature leaves out")
)]

mod cache;
mod early_sync;
mod entry;
mod expand;
#[cfg(feature = "remote")]
mod file_reader;
mod fingerprint;
mod folders;
mod held_locks;
#[cfg(any(feature = "hub", feature = "remote"))]
mod http;
pub mod hub;
mod listing;
mod local;
mod local_copy;
mod location;
mod lock;
mod lock_file;
pub mod naming;
mod once;
mod pinned;
mod publish;
#[cfg_attr(not(feature = "remote"), path = "no_remote.rs")]
mod remote;
mod replace;
mod resumable;
mod scratch;
mod source;
mod spelling;
mod staged;
mod versioned;
mod write_lock;
mod writer;

pub use cache::{cache_area, cache_folder};
pub use entry::Entry;
pub use expand::{expand, expand_location, glob_root, within_folder};
#[cfg(feature = "remote")]
pub use file_reader::{FileReader, FileReaderOptions};
pub use fingerprint::{Fingerprint, Hasher};
pub use held_locks::discard_staged_files;
pub use local_copy::{LocalCopy, sweep_local_copies};
pub use location::{Location, hidden_sibling};
pub use lock::{LOCK_TIMEOUT, Lock, LockMode, Waiting};
pub use once::{Once, find_or_claim};
pub use pinned::Pinned;
pub use publish::{publish, publish_together};
pub use remote::{Fetcher, Prefetch, without_secrets};
#[cfg(feature = "remote")]
pub use remote::{StorageOptions, export_secrets, import_secrets};
pub use replace::{Replacement, recover};
pub use resumable::{FileClaim, Mark};
pub use scratch::Scratch;
pub use source::{OpenFile, Reader};
pub use spelling::{to_json_with_secrets, with_spelled_locations};
pub use staged::Staged;
pub use versioned::Versioned;
pub use writer::WriterId;
