//! Where bytes live. Every other crate reads and writes through this one.
//!
//! A [`Location`] names a file or folder, on this machine, in an object store or on a web server.
//! Opening it gives a [`Source`] for ranged reads. Output is written to a [`Staged`] file and
//! appears only when it is [`publish`]ed whole. Content is known by its [`Fingerprint`], never by
//! its path or date.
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

mod cache;
mod expand;
mod file_reader;
mod fingerprint;
mod folders;
mod held;
mod http;
pub mod hub;
mod listing;
mod local;
mod local_copy;
mod location;
mod lock;
pub mod naming;
mod pinned;
mod remote;
mod replace;
mod resumable;
mod scratch;
mod source;
mod spelling;
mod staged;
mod staged_remote;
mod turn;
mod versioned;
mod writer;

pub use cache::{cache_area, cache_folder};
pub use expand::{expand, expand_location, glob_root};
pub use file_reader::{FileReader, ReadOptions};
pub use fingerprint::{Fingerprint, Hasher};
pub use held::discard_staged_files;
pub use listing::Entry;
pub use local_copy::{LocalCopy, sweep_local_copies};
pub use location::Location;
pub use lock::{LOCK_TIMEOUT, Lock, LockMode, Waiting};
pub use pinned::Pinned;
pub use remote::{StorageOptions, without_secrets};
pub use replace::{Replacement, recover};
pub use resumable::{Claim, Mark};
pub use scratch::Scratch;
pub use source::{Reader, Source};
pub use spelling::{export_secrets, import_secrets, to_json_with_secrets, with_spelled_locations};
pub use staged::{Staged, publish, publish_together};
pub use versioned::Versioned;
pub use writer::WriterId;
