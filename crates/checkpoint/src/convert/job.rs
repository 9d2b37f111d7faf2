//! One conversion: transforms the tree, writes it, and reports what the format could not hold.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use trainio_core::display::{counted, excerpt, names};
use trainio_core::{Error, Progress, Result};
use trainio_store::Location;

use super::dequantized::Dequantizing;
use super::exclude::Exclusion;
use super::model::{self, ModelFolder};
use super::{ConvertOptions, ConvertReport, Target, parse_size};
use crate::adapter::{self, Base, Peft};
use crate::blob::Blob;
use crate::cast::CastPlan;
use crate::formats::{dcp, hugging_face, safetensors, torch};
use crate::output::Output;
use crate::tree::ties;
use crate::{CastRule, Checkpoint, Dtype, KeptBecause, Node, Tensor, open};

const DEFAULT_SHARD_BYTES: u64 = 5_000_000_000;

pub(super) struct Job<'a> {
    pub source: Checkpoint,
    pub output: &'a Location,
    target: Target,
    pub is_folder: bool,
    max_shard_bytes: u64,
    /// The tree to write, and its tensors.
    pub root: Node,
    pub tensors: Vec<(String, Tensor)>,
    pub companions: Vec<(String, Blob)>,
    pub is_flattened: bool,
    /// Whether the output is an adapter that was taken out of a PEFT model.
    is_adapter: bool,
    num_dequantized: usize,
    /// The tensors that only the quantised model used, and the parts that are not the model.
    pub unused: Vec<String>,
    num_cast: usize,
    kept: Vec<(String, KeptBecause)>,
    num_overflows: Arc<AtomicU64>,
    pub notes: Vec<String>,
}

impl<'a> Job<'a> {
    pub(super) fn new(
        source: &Location,
        adapter: Option<&Peft>,
        output: &'a Location,
        options: &ConvertOptions,
        progress: &dyn Progress,
    ) -> Result<Self> {
        Self::of((source, &|| open(source)), adapter, output, options, progress)
    }

    /// Like [`Job::new`], for a source that the caller opens.
    pub(super) fn of(
        (source, open): (&Location, &dyn Fn() -> Result<Checkpoint>),
        adapter: Option<&Peft>,
        output: &'a Location,
        options: &ConvertOptions,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let (target, is_folder) = kind_of_output(output, options)?;
        let max_shard_bytes = options.max_shard_size.as_deref().map(parse_size).transpose()?;
        let dtype = options.dtype.as_deref().map(str::parse::<Dtype>).transpose()?;
        if let Some(dtype) = dtype.filter(|dtype| !dtype.is_wide_float()) {
            return Err(Error::usage(format!("cannot cast to {dtype}, which would need scales"))
                .with_hint("choose bf16, fp16, fp32 or fp64"));
        }
        let renames = renames(options)?;
        let source_name = format!("`{source}`");
        let (mut source, num_overflows) = (open()?, Arc::<AtomicU64>::default());
        let in_source = |error: Error| error.at(&source_name);
        let dequantizing = match options.dequantize {
            true => Dequantizing::apply(&mut source, dtype, &num_overflows).map_err(in_source)?,
            false => Dequantizing::default(),
        };
        let mut root =
            source.root.select(options.select.as_deref().unwrap_or("")).map_err(in_source)?;
        let mut exclusion = Exclusion::new(&options.exclude);
        exclusion.prune(&mut root);
        let is_for_loading =
            is_folder && (target == Target::Safetensors || options.config.is_some());
        if let Some(key) = source.model_key.filter(|_| is_for_loading && options.leaves_names()) {
            root = root.select(key).map_err(in_source)?;
        }
        let is_nested =
            root.children().iter().any(|it| !it.1.children().is_empty() && it.1.has_tensors());
        for (old, new) in &renames {
            root = root.rename_prefix(old, new).map_err(in_source)?;
        }
        exclusion.prune(&mut root);
        let mut notes = [&source.notes[..], &dequantizing.notes].concat();
        let mut model = None;
        if is_for_loading && !options.dequantize {
            let request =
                model::Request { source: &source, options, wants_base: adapter.is_some() };
            model =
                request.folder(&root, &mut exclusion, &mut notes, progress).map_err(in_source)?;
        }
        notes.extend(exclusion.finish().map_err(in_source)?);
        let is_in_place = source.files.iter().any(|it| it.parent().is_same_file(output));
        if let Some(model) = &model {
            if is_in_place {
                return Err(Error::usage(format!(
                    "cannot write the model into `{output}`, which holds its source"
                ))
                .with_hint("write to another name"));
            }
            root =
                Node::dict(model.tensors.iter().map(|(name, it)| (name, Node::Tensor(it.clone()))));
        }
        let before = root.tensors().map_err(in_source)?;
        if before.is_empty() {
            return Err(in_source(Error::bad_input("there is no tensor to convert")));
        }
        let is_flattened = is_nested && (!renames.is_empty() || adapter.is_some());
        if is_flattened && target != Target::Safetensors && model.is_none() {
            let step = if renames.is_empty() { "merging" } else { "renaming" };
            notes.push(format!("{step} made the tree one dict of dotted names"));
        }
        if source.num_arrays > 0 && options.select.is_none() && model.is_none() {
            notes.push(format!("{} became tensors", counted(source.num_arrays, "NumPy array")));
        }
        let plan = |to| match &model {
            Some(model) => Ok(model.cast_plan(to)),
            None => CastPlan::new(to, &source, &before),
        };
        let mut cast = dtype.map(plan).transpose()?;
        let num_dequantized = before.iter().filter(|it| dequantizing.has_made(&it.1)).count();
        let of_model = model.as_ref().map(|it| it.config.clone());
        let is_adapter = of_model.as_ref().is_some_and(|it| it.is_null());
        let (mut new_config, mut num_rows) = (of_model.or(dequantizing.config), None);
        if let Some(adapter) = adapter {
            let config = &new_config.clone().map_or_else(|| hugging_face::config(&source), Ok)?;
            let rule = cast.as_ref().map(|it| &it.rule);
            let base = Base { root: &root, config, cast: rule, num_overflows: &num_overflows };
            let place = format!("merging `{}` into {source_name}", adapter.folder);
            let merged = adapter::merge(adapter, &base).map_err(|it| it.at(place))?;
            root = merged.root;
            new_config = Some(merged.config).filter(|it| it != config).or(new_config);
            num_rows = merged.num_rows;
            notes.extend(merged.notes);
            cast.iter_mut().for_each(|cast| cast.add_prefix(&merged.prefix));
        }
        if let Some(cast) = &cast {
            cast.apply(&mut root, &num_overflows)?;
        }
        let (num_cast, kept) = cast.map(|it| (it.num_cast, it.kept)).unwrap_or_default();
        notes.extend(CastRule::notes(&kept));

        let (mut companions, mut unused, mut config_dtype) =
            (Vec::new(), dequantizing.left_out, dtype);
        if let Some(ModelFolder { companions: files, left_out, config, .. }) = model {
            config_dtype = dtype.or(model::dtype_of(&root.tensors()?, &config));
            (companions, unused) = (files, left_out);
        } else if is_folder && target != Target::Dcp {
            companions = copied_files(&source, dtype, is_in_place, &mut notes)?;
        }
        if is_folder && target != Target::Dcp {
            if let Some(config) = new_config {
                hugging_face::replace_config(&mut companions, config, config_dtype);
            }
            if let Some(adapter) = adapter {
                notes.extend(adapter.adjust_companions(&mut companions, num_rows)?);
            }
        }
        if target == Target::Dcp && !matches!(root, Node::Dict(_)) {
            root = Node::dict(root.leaves().into_iter().map(|(name, leaf)| (name, leaf.clone())));
        }
        // PEFT reads an adapter only from one file.
        let max_shard_bytes = if is_adapter { Some(u64::MAX) } else { max_shard_bytes };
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
            is_adapter,
            num_dequantized,
            unused,
            num_cast,
            kept,
            num_overflows,
            notes,
        })
    }

    /// The stem of the weights' file name in a folder, such as `model`.
    pub(super) fn stem(&self, is_torch: bool) -> String {
        match self.is_adapter {
            true => "adapter_model".into(),
            false => hugging_face::stem(&self.source, is_torch),
        }
    }

    pub(super) fn write(
        &self,
        output: &mut dyn Output,
        progress: &dyn Progress,
    ) -> Result<torch::Simplified> {
        let (folder, metadata, mut changes) = (self.output, &self.source.metadata, Vec::new());
        for (name, blob) in &self.companions {
            let file = output.create(&folder.join(name))?;
            blob.stream(&trainio_core::Silent, |block| file.append(block))?;
        }
        let stem = self.stem(self.target == Target::Torch);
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

    pub(super) fn report(
        &self,
        files: Vec<(Location, u64)>,
        simplified: torch::Simplified,
    ) -> ConvertReport {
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
        left_out.extend(self.unused.iter().cloned());
        ConvertReport {
            output: self.output.clone(),
            from: self.source.format,
            to: target,
            num_bytes: files.iter().map(|(_, num_bytes)| num_bytes).sum(),
            files: files.into_iter().map(|(file, _)| file).collect(),
            num_tensors: self.tensors.len(),
            num_dequantized: self.num_dequantized,
            num_cast: self.num_cast,
            kept: self.kept.clone(),
            num_overflows,
            left_out,
            untied,
            simplified,
            cached: false,
            notes,
        }
    }
}

/// The old and the new prefix of each renaming, in order.
fn renames(options: &ConvertOptions) -> Result<Vec<(&str, &str)>> {
    let stripped = options.strip_prefix.iter().map(|prefix| Ok((prefix.as_str(), "")));
    let renamed = options.rename.iter().map(|pair| {
        pair.split_once('=')
            .ok_or_else(|| Error::usage(format!("`{}` is not OLD=NEW", excerpt(pair))))
    });
    stripped.chain(renamed).collect()
}

/// The small files that go from one Hugging Face folder to another.
fn copied_files(
    source: &Checkpoint,
    dtype: Option<Dtype>,
    is_in_place: bool,
    notes: &mut Vec<String>,
) -> Result<Vec<(String, Blob)>> {
    let (mut files, passed_over) = hugging_face::companions(source, dtype)?;
    if is_in_place {
        files.retain(|(name, _)| dtype.is_some() && name == "config.json");
    } else if !passed_over.is_empty() {
        notes.push(format!("not copied from the source's folder: {}", names(passed_over)));
    }
    Ok(files)
}

/// The format, and whether the output is a folder.
pub(super) fn kind_of_output(
    output: &Location,
    options: &ConvertOptions,
) -> Result<(Target, bool)> {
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
                "`{output}` names a {implied} file, but `--to` is {asked}"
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
        return Err(Error::usage("`--max-shard-size` needs a folder of safetensors as the output"));
    } else if options.config.is_some() && (!is_folder || target == Target::Dcp) {
        return Err(Error::usage("`--config` needs a Hugging Face folder as the output"));
    } else if options.config.is_some() && options.dequantize {
        return Err(Error::usage("`--dequantize` goes by the source's own config")
            .with_hint("leave out `--config`"));
    }
    Ok((target, is_folder))
}
