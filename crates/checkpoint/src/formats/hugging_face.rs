//! Hugging Face folders: one file of weights or an index of shards, beside config and tokenizer.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Map, Value, json};
use trainio_core::{Error, Progress, Result};
use trainio_store::Location;

use super::safetensors::{self, Metadata};
use super::safetensors_shards;
use super::weights_file::open_weights;
use crate::blob::Blob;
use crate::damage::damaged;
use crate::folder::Folder;
use crate::output::Output;
use crate::{Checkpoint, Dtype, Format, Node, Tensor, json};

const INDEX_SUFFIX: &str = ".index.json";
/// The files that a loader looks for, in its order.
pub(crate) const ENTRIES: [&str; 9] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.bin",
];
/// Files with these extensions are weights in some format, so a conversion does not copy them.
const WEIGHTS: [&str; 13] = [
    "bin",
    "ckpt",
    "distcp",
    "gguf",
    "h5",
    "msgpack",
    "nemo",
    "onnx",
    "ot",
    "pt",
    "pth",
    "safetensors",
    "tflite",
];

pub(crate) fn entries(folder: &Folder) -> impl Iterator<Item = &'static str> {
    ENTRIES.into_iter().filter(|name| folder.has_file(name))
}

pub(crate) fn is_index(name: &str) -> bool {
    name.ends_with(INDEX_SUFFIX)
}

/// Opens the weights file `entry`, or the shards that it lists if it is an index. Files that the
/// index does not list are never treated as shards.
pub(crate) fn read(folder: &Folder, entry: &str) -> Result<Checkpoint> {
    let mut checkpoint = match is_index(entry) {
        true => read_shards(folder, entry)?,
        false => open_weights(&folder.file(entry)?)?,
    };
    checkpoint.add_file(folder, entry);
    checkpoint.model_entry = folder.location(entry);
    Ok(Checkpoint { format: Format::HuggingFace, ..checkpoint })
}

fn read_shards(folder: &Folder, index: &str) -> Result<Checkpoint> {
    let index_name = format!("{}/{index}", folder.name());
    let mut parsed = folder.json(index)?;
    let weight_map = parsed["weight_map"].take();
    let weight_map: BTreeMap<String, String> = serde_json::from_value(weight_map)
        .map_err(|_| damaged(&index_name, "it has no `weight_map` from tensors to files"))?;
    let mut expected: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    weight_map.iter().for_each(|(name, file)| expected.entry(file).or_default().push(name));

    let (mut whole, mut entries) = (Checkpoint::new(Format::HuggingFace, Node::None), Vec::new());
    let (mut num_bytes, mut last_file) = (0, None);
    for (file, names) in expected {
        let blob = folder.file(file)?;
        let shard = open_weights(&blob)?;
        let tensors = shard.root.tensors().map_err(|it| it.at(format!("`{}`", blob.name)))?;
        num_bytes = tensors.iter().map(|it| it.1.num_bytes()).fold(num_bytes, u64::saturating_add);
        let mut is_listed: HashMap<_, _> =
            tensors.iter().map(|it| (it.0.as_str(), false)).collect();
        for name in names {
            *is_listed.get_mut(name).ok_or_else(|| {
                Error::bad_input(format!(
                    "`{}` lacks `{name}`, which the index puts there",
                    blob.name
                ))
                .with_hint("the shards and the index may be from different saves")
            })? = true;
        }
        for (name, tensor) in &tensors {
            match is_listed[name.as_str()] {
                true => entries.push((name.clone(), Node::Tensor(tensor.clone()))),
                false => {
                    whole.unlisted.push(format!("{file}/{name}"));
                    whole.notes.push(format!(
                        "`{name}` in `{file}` is left out, because the index does not put it there"
                    ));
                }
            }
        }
        whole.metadata.extend(shard.metadata);
        whole.add_file(folder, file);
        last_file = Some(blob);
    }
    // Other programs' indexes often have a wrong total, so only this writer's is held against it.
    if parsed["metadata"]["total_size"].as_u64() > Some(num_bytes)
        && let Some(file) = last_file.filter(safetensors_shards::is_its_file)
    {
        return Err(safetensors_shards::overwritten(&file.name));
    }
    Ok(Checkpoint { root: Node::dict(entries), ..whole })
}

/// The file stem for the weights in a converted copy of `source`, such as `model`.
pub(crate) fn stem(source: &Checkpoint, is_torch: bool) -> String {
    let entry = source.model_entry.as_ref().map(Location::file_name).unwrap_or_default();
    match entry.split('.').next() {
        Some(stem @ ("adapter_model" | "diffusion_pytorch_model")) => stem.into(),
        _ => (if is_torch { "pytorch_model" } else { "model" }).into(),
    }
}

/// Writes one file, or shards of at most `max_bytes` followed by their index. A tensor is never
/// split, so one that is larger gets a shard to itself.
pub(crate) fn write(
    tensors: &[(String, Tensor)],
    metadata: &Metadata,
    (folder, stem): (&Location, &str),
    max_bytes: u64,
    output: &mut dyn Output,
    progress: &dyn Progress,
) -> Result<()> {
    let (mut shards, mut start, mut filled) = (Vec::new(), 0, 0);
    for (at, (_, tensor)) in tensors.iter().enumerate() {
        if at > start && filled + tensor.num_bytes() > max_bytes {
            shards.push(&tensors[start..at]);
            (start, filled) = (at, 0);
        }
        filled += tensor.num_bytes();
    }
    shards.push(&tensors[start..]);
    let mut write = |name: &str, shard| {
        safetensors::write(shard, metadata, output.create(&folder.join(name))?, progress)
    };
    if let [only] = shards[..] {
        return write(&format!("{stem}.safetensors"), only);
    }
    let mut weight_map = Map::new();
    for (shard, number) in shards.iter().zip(1..) {
        let name = format!("{stem}-{number:05}-of-{:05}.safetensors", shards.len());
        write(&name, shard)?;
        weight_map.extend(shard.iter().map(|(tensor, _)| (tensor.clone(), name.clone().into())));
    }
    let total: u64 = tensors.iter().map(|(_, tensor)| tensor.num_bytes()).sum();
    let index = json!({"metadata": {"total_size": total}, "weight_map": weight_map});
    let file = output.create(&folder.join(format!("{stem}.safetensors{INDEX_SUFFIX}")))?;
    file.append(format!("{index:#}\n").as_bytes())
}

/// The name and content of a file that accompanies the weights, such as the config.
pub(crate) type Companion = (String, Blob);

/// Returns the files to copy with the weights, such as the config and the tokenizer, and the names
/// of the entries that are skipped.
pub(crate) fn companions(
    source: &Checkpoint,
    dtype: Option<Dtype>,
) -> Result<(Vec<Companion>, Vec<String>)> {
    let (mut kept, mut passed_over) = (Vec::new(), Vec::new());
    let Some(folder) = source.model_entry.as_ref().map(Location::parent) else {
        return Ok((kept, passed_over));
    };
    let mut files = folder.list()?;
    let templates = folder.join("additional_chat_templates");
    if templates.try_is_folder()? {
        files.retain(|file| *file != templates);
        files.extend(templates.list()?);
    }
    for file in files.into_iter().filter(|file| !source.files.contains(file)) {
        let mut name = file.file_name();
        let is_weights = file.extension().is_some_and(|it| WEIGHTS.contains(&it.as_str()));
        if name.starts_with('.') {
            continue;
        } else if is_weights || is_index(&name) || file.try_is_folder()? || file.is_stream() {
            passed_over.push(name);
            continue;
        }
        let blob = match dtype.filter(|_| name == "config.json") {
            Some(dtype) => {
                let mut config = json::read(&Blob::open_unheld(&file)?)?;
                set_dtype(&mut config, dtype, true);
                json::to_blob(&config)
            }
            None => Blob::open_unheld(&file)?,
        };
        if file.parent() == templates {
            name = format!("{}/{name}", templates.file_name());
        }
        kept.push((name, blob));
    }
    Ok((kept, passed_over))
}

/// The `config.json` beside the weights, or null.
pub(crate) fn config(source: &Checkpoint) -> Result<Value> {
    let entry = source.model_entry.as_ref().or(source.files.last());
    let folder = entry.map(|entry| Folder::Disk(entry.parent()));
    match folder {
        Some(it) if it.try_has_file("config.json")? => json::read(&it.file("config.json")?),
        _ => Ok(Value::Null),
    }
}

pub(crate) fn replace_config(
    companions: &mut [Companion],
    mut config: Value,
    dtype: Option<Dtype>,
) {
    if let Some((_, blob)) = companions.iter_mut().find(|(name, _)| name == "config.json") {
        dtype.into_iter().for_each(|dtype| set_dtype(&mut config, dtype, true));
        *blob = json::to_blob(&config);
    }
}

/// Sets the config's dtype. `from_pretrained` casts to that dtype, so the old one would undo our
/// cast.
fn set_dtype(config: &mut Value, dtype: Dtype, is_top: bool) {
    let Some(config) = config.as_object_mut() else { return };
    if is_top && !config.contains_key("torch_dtype") {
        config.entry("dtype").or_insert(Value::Null);
    }
    for (key, value) in config {
        match key.as_str() {
            "dtype" | "torch_dtype" => *value = dtype.name().into(),
            _ if key.ends_with("_config") && value.get("model_type").is_some() => {
                set_dtype(value, dtype, false);
            }
            _ => {}
        }
    }
}
