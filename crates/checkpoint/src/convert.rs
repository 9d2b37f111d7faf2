//! Converts a checkpoint to another format, and reports what the new format could not hold.

mod average;
mod dequantized;
mod exclude;
mod job;
mod merged;
mod model;
mod publish;
mod replace;

use serde::{Deserialize, Serialize};
use trainio_core::display::excerpt;
use trainio_core::{Error, Progress, Result, choice};
use trainio_store::{Location, Staged, publish};

pub use self::average::{AverageOptions, AverageReport, AveragedInput, average};
use self::job::Job;
pub use self::merged::{MergeReport, convert_merged};
pub(crate) use self::model::adapter_of_step;
use self::publish::run;
use crate::formats::torch;
use crate::{Format, KeptBecause, Node};

/// A format that can be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// A single safetensors file, or a Hugging Face folder.
    Safetensors,
    /// A zip that `torch.load` reads with `weights_only=True`.
    Torch,
    /// PyTorch's distributed checkpoint.
    Dcp,
}

choice!(Target);

/// The options of [`convert`]. The transforms apply in this order.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ConvertOptions {
    /// The format. By default it follows the extension, and a folder gets safetensors.
    pub to: Option<Target>,
    /// Turns the quantised weights of a Hugging Face model back into floats, and mends its config;
    /// see [`Quantisation`](crate::Quantisation).
    pub dequantize: bool,
    /// Keeps this subtree, and names its tensors relative to it.
    pub select: Option<String>,
    /// Leaves out the values whose names start with one of these prefixes.
    pub exclude: Vec<String>,
    /// Removes this prefix, made of whole dotted components, from the names that have it.
    pub strip_prefix: Option<String>,
    /// Prefix replacements, each given as `OLD=NEW`. They match whole components and apply in
    /// order.
    pub rename: Vec<String>,
    /// The model's config and tokenizer, for a folder that `from_pretrained` loads: a folder, a
    /// `config.json`, or a name on the Hub. By default they are those that were saved with the
    /// weights.
    pub config: Option<String>,
    /// Casts floats of 16 bits or more to this type, except those that
    /// [`CastRule`](crate::CastRule) leaves alone.
    pub dtype: Option<String>,
    /// The largest size of a shard in a safetensors folder, such as `5GB`.
    pub max_shard_size: Option<String>,
    /// Replaces an existing checkpoint. The other files of a folder stay.
    pub overwrite: bool,
}

impl ConvertOptions {
    /// Whether no option selects or renames tensors by their stored names.
    fn leaves_names(&self) -> bool {
        self.select.is_none() && self.strip_prefix.is_none() && self.rename.is_empty()
    }
}

/// What [`convert`] wrote, and what it could not.
#[derive(Clone, Debug, Serialize)]
pub struct ConvertReport {
    /// The file or folder.
    pub output: Location,
    /// The source's format.
    pub from: Format,
    /// The output's format.
    pub to: Target,
    /// Every file of the output.
    pub files: Vec<Location>,
    /// The total size of the output files.
    pub num_bytes: u64,
    /// The tensors written.
    pub num_tensors: usize,
    /// How many of the written tensors were dequantised.
    pub num_dequantized: usize,
    /// How many of the other tensors changed dtype.
    pub num_cast: usize,
    /// The tensors that the cast left in their own type, each with the reason.
    pub kept: Vec<(String, KeptBecause)>,
    /// Finite values that the cast made infinite.
    pub num_overflows: u64,
    /// The values that the format cannot hold, those that only a quantised model uses, and the
    /// parts of a trainer's save that are not the model.
    pub left_out: Vec<String>,
    /// Tied tensors that were written as copies, each with the tensor that it was tied to.
    pub untied: Vec<(String, String)>,
    /// Objects that were written as their plain content, each with its class.
    pub simplified: Vec<(String, String)>,
    /// Whether the output was already there, byte for byte.
    pub cached: bool,
    /// The notes to show the user, which also describe the fields above.
    pub notes: Vec<String>,
}

/// Reads a size such as `5GB`, `512MiB` or `1000`.
pub fn parse_size(text: &str) -> Result<u64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.trim().to_uppercase();
    let (prefix, base) = match unit.strip_suffix("IB") {
        Some(prefix) => (prefix, 1024_f64),
        None => (unit.strip_suffix('B').unwrap_or(&unit), 1000.0),
    };
    let power = ["", "K", "M", "G", "T"].iter().position(|it| *it == prefix);
    let size = number.trim().parse::<f64>().ok().zip(power).map(|(n, it)| n * base.powi(it as i32));
    size.filter(|size| *size >= 1.0).map(|size| size as u64).ok_or_else(|| {
        Error::usage(format!("`{}` is not a size", excerpt(text)))
            .with_hint("write it as 5GB or 512MiB")
    })
}

/// Writes a tree as one torch file, which appears whole or not at all.
pub fn save_torch(root: &Node, output: &Location, progress: &dyn Progress) -> Result<()> {
    let mut file = Staged::create_with_progress(output, progress)?;
    torch::write(root, "", &mut Vec::new(), &mut file, progress)?;
    publish([file])
}

/// Converts `source`, which may also be the output.
pub fn convert(
    source: &Location,
    output: &Location,
    options: &ConvertOptions,
    progress: &dyn Progress,
) -> Result<ConvertReport> {
    run(Job::new(source, None, output, options, progress)?, options, progress)
}
