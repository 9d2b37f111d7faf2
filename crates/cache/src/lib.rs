//! Results that are built once, under a lock, and kept by key.
//!
//! A result is a file or folder with a record of the [`Key`] that it was built for. It is built
//! aside, synced and renamed, so whatever has a record is whole. One caller builds while the others
//! wait on a lock file that is never deleted. The result goes into a [`Cache`], or to an output of
//! the caller's choice ([`build_folder`], [`build_file`]).
//!
//! ```
//! use serde_json::{Value, json};
//! use trainio_cache::{Cache, Key, Options};
//! use trainio_core::Silent;
//!
//! # let folder = tempfile::tempdir()?;
//! let cache = Cache::at(folder.path().into());
//! let get = |dtype| {
//!     let key = Key::new("my model").with("options", json!({ "dtype": dtype }));
//!     cache.get_or_build(&key, &Options::default(), &Silent, |_aside| Ok(Value::Null))
//! };
//! assert!(!get("bf16")?.cached && get("bf16")?.cached);
//! assert_eq!(get("fp32")?.miss.unwrap(), r#"`options.dtype` changed from "bf16" to "fp32""#);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod build;
mod cache;
mod files;
mod identity;
mod key;
mod output;
mod record;
mod survey;

pub use build::{Build, Claim, Entry, Options};
pub use cache::Cache;
pub use key::Key;
pub use output::{build_file, build_folder, claim_output};
pub use survey::{Item, ItemKind, PruneOptions, Pruned};
