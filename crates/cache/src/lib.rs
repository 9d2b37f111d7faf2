//! Results that are built once, under a lock, and kept by key.
//!
//! A result is a file or folder with a record: a JSON manifest of the [`Key`] that it was built for
//! and of each file that trainio wrote. A result is served only while those files are unchanged,
//! and they are the only files that trainio ever deletes. One caller builds it in a temporary work
//! folder while the others wait. It is then published in a [`Cache`], or at an output path of the
//! caller's choice ([`build_folder`], [`build_file`], [`FolderWriter`]).
//!
//! ```
//! use serde_json::{Value, json};
//! use trainio_cache::{Cache, Key, BuildOptions};
//! use trainio_core::Silent;
//!
//! # let folder = tempfile::tempdir()?;
//! let cache = Cache::at(folder.path().into());
//! let get = |dtype| {
//!     let key = Key::new("my model").with("options", json!({ "dtype": dtype }));
//!     cache.get_or_build(&key, &BuildOptions::default(), &Silent, |_aside| Ok(Value::Null))
//! };
//! assert!(!get("bf16")?.cached && get("bf16")?.cached);
//! assert_eq!(get("fp32")?.miss.unwrap(), r#"`options.dtype` changed from "bf16" to "fp32""#);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod areas;
mod build;
mod cache;
mod checksums;
mod files;
mod folder_writer;
mod identity;
mod inspect;
mod item;
mod key;
mod loading;
mod lookup;
mod output;
mod plan;
mod publish;
mod record;
mod recovery;
mod root;
mod survey;
mod upload;
mod work;

pub use build::{Build, BuildOptions, CacheClaim, Entry};
pub use checksums::finish_file;
pub use folder_writer::FolderWriter;
pub use item::{Item, ItemKind};
pub use key::Key;
pub use output::{build_file, build_folder, claim_output};
pub use plan::Superseded;
pub use recovery::recover;
pub use root::Cache;
pub use survey::{PruneOptions, Pruned};
pub use work::discard_builds;
