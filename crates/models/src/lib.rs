//! Converts models between Hugging Face and NeMo, Megatron-Bridge and Megatron, without
//! instantiating them.
//!
//! A config from either side is read into one framework-neutral description: towers of layers of
//! blocks. Each block yields rules, which say which tensors there must be and how the two sides
//! name and arrange them. Tensors are read lazily, so memory use does not grow with the size of the
//! model.
//!
//! ```no_run
//! use trainio_models::{ExportOptions, ImportOptions, export, import};
//! use trainio_core::Silent;
//!
//! let source = "hf://HuggingFaceTB/SmolLM2-135M-Instruct";
//! let imported = import(source, None, &ImportOptions::default(), &Silent)?;
//! let output = "smollm2".parse()?;
//! export(&imported.path, Some(&output), &ExportOptions::default(), &Silent)?;
//! # Ok::<(), trainio_core::Error>(())
//! ```

mod assets;
mod block;
mod bridge;
mod choose_family;
mod export;
mod family;
mod files;
mod framework;
mod gather;
mod hugging_face;
mod identify;
mod import;
mod megatron;
mod model;
mod model_source;
mod mtp_head;
mod nemo;
mod own_code;
mod positions;
mod report;
mod rule;
mod saved;
mod settings;
mod spec;
mod steps;
mod tower;
mod vocabulary;
mod yaml;

pub use export::{AdapterOutput, ExportOptions, export};
pub use framework::Framework;
pub use import::{ImportOptions, import};
pub use mtp_head::Mtp;
pub use report::{Content, Layout, Report};
use trainio_core::{Progress, Result};
use trainio_store::Location;

use crate::model_source::ModelSource;

/// The converter's version, which is part of every cache key. Raise it whenever the same input
/// would give different output.
const CONVERTER_VERSION: u32 = 1;

/// The names of the model families, which are transformers' `model_type`.
pub fn families() -> Vec<&'static str> {
    family::FAMILIES.iter().map(|family| family.name).collect()
}

/// Where `source` is. A Hub model, written `hf://org/name[@revision]`, is downloaded first.
pub fn locate(source: &str, progress: &dyn Progress) -> Result<Location> {
    locate_with_note(source, progress).map(|(location, _)| location)
}

/// Like [`locate`], but also returns a note if the Hub may have a newer commit than the one used.
pub fn locate_with_note(
    source: &str,
    progress: &dyn Progress,
) -> Result<(Location, Option<String>)> {
    if !source.starts_with("hf://") {
        return Ok((Location::parse(source)?, None));
    }
    let model = ModelSource::find(source, progress)?;
    Ok((model.fetch_all(progress)?, model.staleness()))
}

/// The `model_type` of a Hugging Face model, even an unsupported one, or the family of a NeMo,
/// Bridge or Megatron checkpoint.
pub fn family_of(source: &str, progress: &dyn Progress) -> Result<String> {
    match ModelSource::find(source, progress)? {
        ModelSource::Folder(folder) if !folder.join(assets::CONFIG).try_exists()? => {
            Ok(export::ExportPlan::new(&folder, &ExportOptions::default(), progress)?
                .content
                .family)
        }
        model => Ok(settings::setting(&model.config(progress)?, "model_type")?.unwrap_or_default()),
    }
}
