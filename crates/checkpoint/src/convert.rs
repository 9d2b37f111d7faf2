//! From one format to another: open, transform, write, and say what did not fit.

mod merged;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};
use trainio_core::display::{counted, excerpt, names};
use trainio_core::{Error, ErrorKind, Progress, Result, Unit, choice};
use trainio_store::{Location, Staged, publish};

pub use self::merged::{MergeReport, convert_merged};
use crate::adapter::{self, Base, Peft};
use crate::blob::Blob;
use crate::folder::Folder;
use crate::formats::{dcp, hugging_face, safetensors, torch};
use crate::output::{Comparison, NewFiles, Output};
use crate::tree::ties;
use crate::{Checkpoint, Dtype, Format, Node, Tensor, open};

const DEFAULT_SHARD_BYTES: u64 = 5_000_000_000;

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
    /// Casts floats of 16 bits or more to this type.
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

struct Job<'a> {
    source: Checkpoint,
    output: &'a Location,
    target: Target,
    is_folder: bool,
    max_shard_bytes: u64,
    /// The tree to write, and its tensors.
    root: Node,
    tensors: Vec<(String, Tensor)>,
    companions: Vec<(String, Blob)>,
    is_flattened: bool,
    num_cast: usize,
    num_overflows: Arc<AtomicU64>,
    notes: Vec<String>,
}

impl<'a> Job<'a> {
    fn new(
        source: &Location,
        adapter: Option<&Peft>,
        output: &'a Location,
        options: &ConvertOptions,
    ) -> Result<Self> {
        let (target, is_folder) = kind_of_output(output, options)?;
        let max_shard_bytes = options.max_shard_size.as_deref().map(parse_size).transpose()?;
        let dtype = options.dtype.as_deref().map(str::parse::<Dtype>).transpose()?;
        if let Some(dtype) = dtype.filter(|dtype| !dtype.is_wide_float()) {
            return Err(Error::usage(format!("cannot cast to {dtype}, which would need scales"))
                .with_hint("choose bf16, fp16, fp32 or fp64"));
        }
        let stripped = options.strip_prefix.iter().map(|prefix| Ok((prefix.as_str(), "")));
        let renamed = options.rename.iter().map(|pair| {
            pair.split_once('=')
                .ok_or_else(|| Error::usage(format!("`{}` is not OLD=NEW", excerpt(pair))))
        });
        let renames = stripped.chain(renamed).collect::<Result<Vec<_>>>()?;
        let source_name = format!("`{source}`");
        let source = open(source)?;
        let in_source = |error: Error| error.at(&source_name);
        let mut root =
            source.root.select(options.select.as_deref().unwrap_or("")).map_err(in_source)?;
        let is_nested =
            root.children().iter().any(|it| !it.1.children().is_empty() && it.1.has_tensors());
        for (old, new) in &renames {
            root = root.rename_prefix(old, new).map_err(in_source)?;
        }
        let (mut notes, num_overflows) = (source.notes.clone(), Arc::<AtomicU64>::default());
        let before = root.tensors().map_err(in_source)?;
        if before.is_empty() {
            return Err(in_source(Error::bad_input("there is no tensor to convert")));
        }
        let is_flattened = is_nested && (!renames.is_empty() || adapter.is_some());
        if is_flattened && target != Target::Safetensors {
            let step = if renames.is_empty() { "merging" } else { "renaming" };
            notes.push(format!("{step} made the tree one dict of dotted names"));
        }
        if source.num_arrays > 0 && options.select.is_none() {
            notes.push(format!("{} became tensors", counted(source.num_arrays, "NumPy array")));
        }
        let mut new_config = None;
        if let Some(adapter) = adapter {
            let config = &hugging_face::config(&source)?;
            let base = Base { root: &root, config, dtype, num_overflows: &num_overflows };
            let place = format!("merging `{}` into {source_name}", adapter.folder);
            let merged = adapter::merge(adapter, &base).map_err(|it| it.at(place))?;
            (root, new_config) = (merged.root, Some(merged.config).filter(|it| it != config));
            notes.extend(merged.notes);
        }
        let mut num_cast = 0;
        if let Some(dtype) = dtype {
            let types = || before.iter().map(|(_, tensor)| tensor.dtype());
            num_cast = types().filter(|it| it.is_wide_float() && *it != dtype).count();
            let narrow = types().filter(|it| !it.is_wide_float() && it.name().starts_with("float"));
            if let count @ 1.. = narrow.count() as u64 {
                notes.push(format!(
                    "{} of 8 bits or fewer kept their type",
                    counted(count, "float tensor")
                ));
            }
            root.map_tensors(|it| match it.dtype().is_wide_float() {
                true => it.cast(dtype, &num_overflows),
                false => Ok(it.clone()),
            })?;
        }

        let mut companions = Vec::new();
        if is_folder && target != Target::Dcp {
            let passed_over;
            (companions, passed_over) = hugging_face::companions(&source, dtype)?;
            let is_in_place = source.files.iter().any(|it| it.parent().is_same_file(output));
            if is_in_place {
                companions.retain(|(name, _)| dtype.is_some() && name == "config.json");
            } else if !passed_over.is_empty() {
                notes.push(format!("not copied from the source's folder: {}", names(passed_over)));
            }
            if let Some(config) = new_config {
                hugging_face::replace_config(&mut companions, config, dtype);
            }
            if let Some(adapter) = adapter {
                notes.extend(adapter.adjust_companions(&mut companions)?);
            }
        }
        if target == Target::Dcp && !matches!(root, Node::Dict(_)) {
            root = Node::dict(root.leaves().into_iter().map(|(name, leaf)| (name, leaf.clone())));
        }
        let (tensors, max_shard_bytes) =
            (root.tensors()?, max_shard_bytes.unwrap_or(DEFAULT_SHARD_BYTES));
        Ok(Self {
            source,
            output,
            target,
            is_folder,
            max_shard_bytes,
            root,
            tensors,
            companions,
            is_flattened,
            num_cast,
            num_overflows,
            notes,
        })
    }

    /// The files of the checkpoints that are at the output now. Readers open the last ones first.
    fn replaced_files(&self) -> Result<Vec<Location>> {
        if !self.is_folder || !self.output.exists() {
            return Ok(Vec::from_iter(Some(self.output.clone()).filter(Location::exists)));
        }
        let folder = Folder::Disk(self.output.clone());
        let own_kind = |entry: &&str| {
            let stems = [false, true].map(|is_torch| hugging_face::stem(&self.source, is_torch));
            stems.iter().any(|stem| entry.split('.').next() == Some(stem))
        };
        let mut files = Vec::new();
        for entry in hugging_face::entries(&folder).filter(own_kind) {
            files.extend(
                hugging_face::read(&folder, entry)
                    .map_or(vec![self.output.join(entry)], |it| it.files),
            );
        }
        let indexes = dcp::index_names(&folder)?;
        if !indexes.is_empty() {
            let listed = indexes.iter().map(|name| self.output.join(name)).collect();
            files.extend(open(self.output).map_or(listed, |it| it.files));
            files
                .splice(..0, Some(self.output.join(crate::run::MANIFEST)).filter(Location::exists));
        }
        Ok(files)
    }

    fn would_replace_companions(&self) -> bool {
        let is_other = |(name, new): &(String, Blob)| {
            let old = self.output.join(name);
            old.exists() && old.read().ok() != new.read_all().ok()
        };
        self.companions.iter().any(is_other)
    }

    fn write(&self, output: &mut dyn Output, progress: &dyn Progress) -> Result<torch::Changes> {
        let (folder, metadata, mut changes) = (self.output, &self.source.metadata, Vec::new());
        for (name, blob) in &self.companions {
            let file = output.create(&folder.join(name))?;
            blob.stream(&trainio_core::Silent, |block| file.append(block))?;
        }
        let stem = hugging_face::stem(&self.source, self.target == Target::Torch);
        match (self.target, &self.root) {
            (Target::Safetensors, _) if self.is_folder => {
                let (place, max_bytes) = ((folder, stem.as_str()), self.max_shard_bytes);
                hugging_face::write(&self.tensors, metadata, place, max_bytes, output, progress)?;
            }
            (Target::Safetensors, _) => {
                safetensors::write(&self.tensors, metadata, output.create(self.output)?, progress)?;
            }
            (Target::Dcp, Node::Dict(root)) => {
                let name = dcp::data_name(0);
                let file = (name.as_str(), output.create(&folder.join(&name))?);
                let index =
                    dcp::write(dcp::flatten(root)?, &HashMap::new(), file, &mut changes, progress)?;
                output.create(&folder.join(dcp::INDEX))?.append(&index.to_bytes()?)?;
            }
            _ => {
                let file =
                    if self.is_folder { &folder.join(format!("{stem}.bin")) } else { folder };
                torch::write(&self.root, "", &mut changes, output.create(file)?, progress)?;
            }
        }
        Ok(changes)
    }

    fn report(&self, files: Vec<(Location, u64)>, simplified: torch::Changes) -> ConvertReport {
        let (mut left_out, mut untied, mut notes) = (Vec::new(), Vec::new(), self.notes.clone());
        if self.target == Target::Safetensors {
            let values = self.root.leaves().into_iter().filter(|(_, it)| !it.has_tensors());
            left_out.extend(values.map(|(name, _)| name));
            let pairs = self.tensors.iter().zip(ties(&self.tensors));
            untied.extend(pairs.filter_map(|((name, _), to)| Some((name.clone(), to?.to_owned()))));
        } else {
            let keys = self.source.metadata.keys().filter(|key| *key != "format");
            left_out.extend(keys.map(|key| format!("__metadata__.{key}")));
        }
        let num_overflows = self.num_overflows.load(Ordering::Relaxed);
        let target = self.target;
        if !left_out.is_empty() {
            notes
                .push(format!("left out, because {target} cannot hold them: {}", names(&left_out)));
        }
        if !untied.is_empty() {
            let copies = names(untied.iter().map(|(name, _)| name));
            notes.push(format!("written as copies, because {target} has no ties: {copies}"));
        }
        if !simplified.is_empty() {
            let objects = names(simplified.iter().map(|(name, _)| name));
            notes.push(format!("objects that are written as their plain content: {objects}"));
        }
        if num_overflows > 0 {
            notes
                .push(format!("the cast made {} infinite", counted(num_overflows, "finite value")));
        }
        ConvertReport {
            output: self.output.clone(),
            from: self.source.format,
            to: target,
            num_bytes: files.iter().map(|(_, num_bytes)| num_bytes).sum(),
            files: files.into_iter().map(|(file, _)| file).collect(),
            num_tensors: self.tensors.len(),
            num_cast: self.num_cast,
            num_overflows,
            left_out,
            untied,
            simplified,
            cached: false,
            notes,
        }
    }

    /// The source is about to be replaced, so whatever the output lacks would be gone for good.
    fn refuse_loss(&self, report: &ConvertReport, replaced: &[Location]) -> Result<()> {
        let is_unread = |old: &&Location| !self.source.files.iter().any(|it| it.is_same_file(old));
        let is_part_of_more = self.source.run_step.is_some()
            || matches!(
                self.source.format,
                Format::Nemo | Format::TorchDist | Format::MegatronLegacy
            );
        let num_unselected =
            self.source.root.leaves().len().saturating_sub(self.root.leaves().len());
        let lost = if !report.left_out.is_empty() {
            names(&report.left_out)
        } else if !report.simplified.is_empty() {
            format!("the classes of {}", names(report.simplified.iter().map(|(name, _)| name)))
        } else if num_unselected > 0 {
            format!("{} outside the selection", counted(num_unselected as u64, "value"))
        } else if report.num_overflows > 0 {
            format!("{} that the cast makes infinite", counted(report.num_overflows, "value"))
        } else if is_part_of_more || !self.source.notes.is_empty() {
            "what it holds beside these tensors".into()
        } else if let Some(other) = replaced.iter().find(is_unread) {
            format!("`{other}`")
        } else if self.is_flattened {
            "its nesting".into()
        } else if self.source.num_arrays > 0 {
            "the types of its NumPy arrays".into()
        } else {
            return Ok(());
        };
        Err(Error::bad_input(format!("converting `{}` onto itself would lose {lost}", self.output))
            .with_hint("write to another name"))
    }
}

/// The format, and whether the output is a folder.
fn kind_of_output(output: &Location, options: &ConvertOptions) -> Result<(Target, bool)> {
    let by_extension = match output.extension().as_deref().filter(|_| !output.is_folder()) {
        Some("safetensors") => Some(Target::Safetensors),
        Some("pt" | "pth" | "bin" | "ckpt") => Some(Target::Torch),
        Some(other @ ("nemo" | "gguf" | "onnx" | "h5" | "npz" | "npy" | "tar" | "zip" | "gz")) => {
            return Err(Error::usage(format!("`.{other}` files are not written"))
                .with_hint("end the name in .safetensors or .pt, or name a folder"));
        }
        _ => None,
    };
    let (target, is_folder) = match (options.to, by_extension) {
        (Some(asked), Some(implied)) if asked != implied => {
            return Err(Error::usage(format!(
                "`{output}` names a {implied} file, but --to is {asked}"
            )));
        }
        (asked, implied) => (asked.or(implied).unwrap_or(Target::Safetensors), implied.is_none()),
    };
    if is_folder && output.exists() && !output.is_folder() {
        return Err(Error::usage(format!(
            "`{output}` is a file, and this name stands for a folder"
        ))
        .with_hint("end the name of a file in .safetensors or .pt"));
    } else if options.max_shard_size.is_some() && !(is_folder && target == Target::Safetensors) {
        return Err(Error::usage("--max-shard-size needs a folder of safetensors as the output"));
    }
    Ok((target, is_folder))
}
