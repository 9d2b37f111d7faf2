//! From one format to another: open, transform, write, and say what did not fit.

mod job;
mod merged;
mod replace;

use serde::{Deserialize, Serialize};
use trainio_core::display::excerpt;
use trainio_core::{Error, ErrorKind, Progress, Result, Unit, choice};
use trainio_store::{Location, Staged, publish};

use self::job::Job;
pub use self::merged::{MergeReport, convert_merged};
use crate::formats::torch;
use crate::output::{Comparison, NewFiles};
use crate::{Format, KeptBecause, Node};

/// A format that can be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// One file, or a folder as Hugging Face has them.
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
    /// Keeps this subtree, and names its tensors relative to it.
    pub select: Option<String>,
    /// Takes these leading components off the names that have them.
    pub strip_prefix: Option<String>,
    /// Replaces leading components, each given as `OLD=NEW`, one after the other.
    pub rename: Vec<String>,
    /// Casts floats of 16 bits or more to this type, except those that [`CastRule`](crate::CastRule)
    /// leaves alone.
    pub dtype: Option<String>,
    /// The most that a shard of a safetensors folder holds, such as `5GB`.
    pub max_shard_size: Option<String>,
    /// Replaces an existing checkpoint.
    pub overwrite: bool,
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
    /// Their size.
    pub num_bytes: u64,
    /// The tensors written.
    pub num_tensors: usize,
    /// Those of them that changed type.
    pub num_cast: usize,
    /// The tensors that the cast left in their own type, each with the reason.
    pub kept: Vec<(String, KeptBecause)>,
    /// Finite values that the cast made infinite.
    pub num_overflows: u64,
    /// The values that the format cannot hold.
    pub left_out: Vec<String>,
    /// Tied tensors that are now copies, each with the one that it was tied to.
    pub untied: Vec<(String, String)>,
    /// Objects that were written as their plain content, each with its class.
    pub simplified: Vec<(String, String)>,
    /// Whether the output was already there, byte for byte.
    pub cached: bool,
    /// All of that, in words.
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
    run(&Job::new(source, None, output, options)?, options, progress)
}

fn run(job: &Job, options: &ConvertOptions, progress: &dyn Progress) -> Result<ConvertReport> {
    let output = job.output;
    // Held from the look at the old output until the new one stands.
    let _turn = Staged::create_with_progress(&lock_name(output)?, progress)?;
    let replaced = job.replaced_files()?;
    let num_bytes = job.tensors.iter().map(|(_, tensor)| tensor.num_bytes()).sum();
    if !options.overwrite && (!replaced.is_empty() || job.would_replace_companions()) {
        progress.begin("comparing", Some(num_bytes), Unit::Bytes);
        let mut old = Comparison::default();
        return match job.write(&mut old, progress).and_then(|it| old.end_file().map(|()| it)) {
            Ok(simplified) => {
                Ok(ConvertReport { cached: true, ..job.report(old.files, simplified) })
            }
            Err(error) if error.kind() == ErrorKind::Exists => {
                Err(Error::exists(output, "has other content"))
            }
            Err(error) => Err(error),
        };
    }

    progress.begin("converting", Some(num_bytes), Unit::Bytes);
    let mut new = NewFiles { files: Vec::new(), progress };
    let simplified = job.write(&mut new, progress)?;
    let files = new.files.iter().map(|file| (file.target().clone(), file.num_bytes())).collect();
    let report = job.report(files, simplified);
    if replaced.iter().any(|old| job.source.files.iter().any(|it| it.is_same_file(old))) {
        job.refuse_loss(&report, &replaced)?;
    }
    publish(new.files)?;
    replaced
        .iter()
        .rev()
        .filter(|old| !report.files.contains(old))
        .try_for_each(Location::remove)?;
    Ok(report)
}

/// A file beside the output, so that a failed job leaves no empty folder.
fn lock_name(output: &Location) -> Result<Location> {
    let output = output.absolute()?;
    Ok(match output.is_folder() {
        true => output.join("convert.lock"),
        false => output.parent().join(format!("{}.lock", output.file_name())),
    })
}
