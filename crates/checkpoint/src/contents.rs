//! Everything in a checkpoint's folder: the weights that [`open`] returns, and every other file.
//!
//! A `Trainer` or Accelerate save keeps its optimizer, scheduler and random states in files beside
//! the weights. Each entry of the folder is either part of the weights, or classified here, or
//! listed as not read. A check can therefore report exactly which files it covered.

use std::collections::HashSet;

use serde::Serialize;
use serde_json::Value;
use trainio_core::{Error, ErrorKind, Result, choice, text};
use trainio_pickle::Pickle;
use trainio_store::{Location, Pinned};

use crate::blob::Blob;
use crate::damage::{damaged, is_damage};
use crate::failed_download::refuse_failed_download;
use crate::folder::Folder;
use crate::formats::pickled::{self, Budget};
use crate::formats::weights_file::open_shares;
use crate::formats::{Signature, dcp, hugging_face};
use crate::one_save::{Opened, retry_if_replaced};
use crate::open::{is_training_state, open_even_unjoined, step_in_name};
use crate::tree::split_leaves;
use crate::{Checkpoint, Node, json, run};

/// Limits how deep folders are searched, because symlinks can make them nest forever.
const MAX_DEPTH: usize = 8;
/// A larger JSON file or bare pickle is data rather than state, and would have to fit in memory.
const MAX_PARSED_BYTES: u64 = 256 << 20;
/// A file with one of these extensions is damaged unless it can be read as a checkpoint.
const EXTENSIONS: [&str; 6] = ["safetensors", "pt", "pth", "ckpt", "pkl", "pickle"];
/// A `.bin` file must be a checkpoint only if its name starts with one of these, because other
/// programs use that extension too.
const BIN_NAMES: [&str; 8] = [
    "adapter_model",
    "diffusion_pytorch_model",
    "dl_state_dict",
    "optimizer",
    "pytorch_model",
    "sampler",
    "scheduler",
    "training_args",
];

/// What a file beside the weights is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FileKind {
    /// Tensors or other values, from `torch.save`, safetensors, `pickle` or a distributed save.
    State,
    /// JSON.
    Json,
    /// A file in no format that trainio reads.
    Other,
}

choice!(FileKind);

pub(crate) enum Content {
    State(Node),
    Json(Blob),
    /// trainio does not parse the file. The string says why.
    Opaque(String),
    /// It is damaged, or the store failed.
    Failed(Error),
}

/// A file beside the weights, or a group of them under one index.
pub(crate) struct Part {
    /// Its path below the checkpoint's folder.
    pub name: String,
    pub num_bytes: u64,
    pub content: Content,
    /// The containing folder and the file's name in it. `None` for a group of files.
    pub file: Option<(Folder, String)>,
}

impl Part {
    pub(crate) fn kind(&self) -> FileKind {
        match self.content {
            Content::State(_) => FileKind::State,
            Content::Json(_) => FileKind::Json,
            Content::Failed(_) if self.file.is_none() || must_be_state(&self.name) => {
                FileKind::State
            }
            Content::Opaque(_) | Content::Failed(_) => FileKind::Other,
        }
    }

    /// Prefixes a value's name with this file's, as in `optimizer.pt/state.0.step`.
    pub(crate) fn qualified(&self, name: &str) -> String {
        format!("{}/{name}", self.name)
    }
}

pub(crate) struct Contents {
    pub weights: Checkpoint,
    pub parts: Vec<Part>,
    /// The entries that were not looked into, each with the reason.
    pub not_read: Vec<(String, String)>,
    /// Whether the path is a folder or an archive, so that a file can be missing from it.
    pub is_folder: bool,
    pub opened: Opened,
}

impl Contents {
    /// Opens the weights and every other file, and checks that they come from the same save. It
    /// reads no tensor data.
    pub(crate) fn open(location: &Location) -> Result<Self> {
        let read = || {
            let mut weights = open_even_unjoined(location)?;
            let mut walk = Walk { own: weights.own_names(), ..Walk::default() };
            for name in &weights.partly_read {
                walk.own.remove(name);
            }
            for name in &weights.unlisted {
                walk.skip(name.clone(), "the index does not list it");
            }
            let opened_folder = weights.opened_folder.clone();
            if let Some(opened_folder) = &opened_folder {
                walk.descend_to_step(weights.own_folder.as_deref(), opened_folder, "")?;
            }
            weights.named_step = weights.named_step.or_else(|| trainer_step(&walk.parts));
            Ok((weights, walk, opened_folder.is_some()))
        };
        let ((weights, Walk { mut parts, not_read, .. }, is_folder), opened) =
            retry_if_replaced(read)?;
        parts.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Self { weights, parts, not_read, is_folder, opened })
    }

    fn has(&self, name: &str) -> bool {
        self.parts.iter().any(|part| part.name == name)
    }

    /// Whether a trainer saved it to resume from, so that every file of it matters.
    pub(crate) fn is_training_save(&self) -> bool {
        self.parts.iter().any(|part| is_training_state(&part.name))
    }

    /// The missing files that a trainer needs. Without one, it fails to resume or silently starts
    /// with a fresh optimizer.
    pub(crate) fn missing_files(&self) -> Vec<&'static str> {
        // FSDP, DeepSpeed and XLA each have names of their own for the optimizer's files.
        let has_optimizer = self.parts.iter().any(|part| part.name.contains("optim"));
        let folder_name = self.weights.own_folder.as_deref().and_then(|it| it.rsplit('/').next());
        let is_step = folder_name.and_then(step_in_name).is_some();
        let is_from_trainer = self.has("training_args.bin");
        let has_state = self.has("optimizer.pt") || self.has("scheduler.pt");
        let is_from_accelerate = self.has("random_states_0.pkl");
        let needed = [
            ("optimizer.pt", is_from_trainer && self.has("scheduler.pt") && !has_optimizer),
            ("scheduler.pt", is_from_trainer && self.has("optimizer.pt")),
            // `Trainer` writes this file last, so a step without it is unfinished.
            ("trainer_state.json", is_from_trainer && (has_state || is_step)),
            ("optimizer.bin", is_from_accelerate && self.has("scheduler.bin") && !has_optimizer),
        ];
        let is_missing = |(name, is_needed): &(&str, bool)| *is_needed && !self.has(name);
        needed.into_iter().filter(is_missing).map(|(name, _)| name).collect()
    }
}

fn trainer_step(parts: &[Part]) -> Option<i64> {
    let state = parts.iter().find(|part| part.name == "trainer_state.json")?;
    let Content::Json(file) = &state.content else { return None };
    json::read(file).ok()?["global_step"].as_i64()
}

#[derive(Default)]
struct Walk {
    /// The full names of the files that already belong to the weights or to a group.
    own: HashSet<String>,
    parts: Vec<Part>,
    not_read: Vec<(String, String)>,
    /// The stack of folders that are being walked, from the outermost.
    above: Vec<Folder>,
}

impl Walk {
    /// Descends from a folder of several steps to the chosen step's folder, `step_folder`. Every
    /// other entry on the way is recorded as not read.
    fn descend_to_step(
        &mut self,
        step_folder: Option<&str>,
        folder: &Folder,
        prefix: &str,
    ) -> Result<()> {
        if step_folder == Some(&folder.name()) {
            return self.folder(folder, "");
        }
        for name in self.entries(folder)? {
            let rest = step_folder
                .and_then(|step_folder| step_folder.strip_prefix(&folder.name_of(&name)));
            let leads_to_step = rest.is_some_and(|it| it.is_empty() || it.starts_with('/'));
            match if leads_to_step { folder.try_subfolder(&name)? } else { None } {
                Some(inner) => {
                    self.descend_to_step(step_folder, &inner, &format!("{prefix}{name}/"))?
                }
                None => self.skip(format!("{prefix}{name}"), "it is outside the chosen step"),
            }
        }
        Ok(())
    }

    /// The entries that are not claimed yet, without trainio's own hidden records and locks.
    fn entries(&self, folder: &Folder) -> Result<Vec<String>> {
        let is_new = |name: &String| !self.own.contains(&folder.name_of(name));
        let is_ours = |name: &String| name.starts_with('.') && name.contains("trainio");
        Ok(folder.list()?.into_iter().filter(|name| is_new(name) && !is_ours(name)).collect())
    }

    fn skip(&mut self, name: String, reason: &str) {
        self.not_read.push((name, reason.into()));
    }

    fn folder(&mut self, folder: &Folder, prefix: &str) -> Result<()> {
        self.above.push(folder.clone());
        // Indexes are read first, so that their shards are not also listed as separate files.
        let names = self.entries(folder)?;
        let indexes: Vec<_> = names.iter().filter(|it| dcp::is_index(it)).cloned().collect();
        let has_shards = names.iter().any(|name| name.ends_with(".distcp"));
        if !prefix.is_empty() && (has_shards || !indexes.is_empty()) {
            let read = match indexes.is_empty() {
                true => Err(dcp::unfinished(folder)),
                false => dcp::index_names(folder).and_then(|names| dcp::read(folder, &names)),
            };
            self.own.extend(indexes.iter().map(|name| folder.name_of(name)));
            self.group(prefix.trim_end_matches('/').into(), read)?;
        }
        for index in names.iter().filter(|name| hugging_face::is_index(name)) {
            let (path, parsed) = (format!("{prefix}{index}"), folder.json(index));
            let is_here = |file: &Value| names.iter().any(|name| file == name);
            match parsed.as_ref().map(|it| it["weight_map"].as_object()) {
                // Other programs' JSON files have this ending too.
                Ok(None) => continue,
                // Downloading only the safetensors shards often brings the `.bin` index too, or the
                // other way round.
                Ok(Some(weight_map)) if prefix.is_empty() && !weight_map.values().any(is_here) => {
                    self.skip(path, "none of its shards is here");
                }
                _ => self.group(path, hugging_face::read(folder, index))?,
            }
            self.own.insert(folder.name_of(index));
        }
        for name in names {
            if !self.own.contains(&folder.name_of(&name)) {
                self.entry(folder, &name, format!("{prefix}{name}"))?;
            }
        }
        self.above.pop();
        Ok(())
    }

    fn group(&mut self, name: String, read: Result<Checkpoint>) -> Result<()> {
        let mut num_bytes = 0;
        if let Ok(checkpoint) = &read {
            self.own.extend(checkpoint.own_names());
            self.not_read.extend(checkpoint.notes.iter().map(|note| (name.clone(), note.clone())));
            let tensors = split_leaves(&checkpoint.root).0;
            num_bytes = tensors.iter().map(|(_, tensor)| tensor.num_bytes()).sum();
        }
        let content = failure_as_content(read.map(|checkpoint| Content::State(checkpoint.root)))?;
        self.parts.push(Part { name, num_bytes, content, file: None });
        Ok(())
    }

    fn entry(&mut self, folder: &Folder, name: &str, path: String) -> Result<()> {
        let location = folder.location(name);
        if name.starts_with('.') {
            self.skip(path, "it is hidden");
        } else if location.as_ref().is_some_and(Location::is_stream) {
            self.skip(path, "it is no regular file");
        } else if let Some(inner) = folder.try_subfolder(name)? {
            let is_this = |above: &Folder| match (above, &location) {
                (Folder::Disk(above), Some(location)) => above.is_same_file(location),
                _ => false,
            };
            if step_in_name(name).is_some() || run::step_number(name).is_some() {
                self.skip(path, "it is another step");
            } else if self.above.len() == MAX_DEPTH || self.above.iter().any(is_this) {
                self.skip(path, "it leads in a circle, or lies too deep");
            } else {
                self.folder(&inner, &format!("{path}/"))?;
            }
        } else {
            let start = start_of(folder, name);
            let is_gone = start.as_ref().is_err_and(|it| it.kind() == ErrorKind::NotFound);
            if is_gone && !must_be_state(name) && !name.ends_with(".json") {
                self.skip(path, "it is a link that leads nowhere");
                return Ok(());
            }
            let num_bytes = start.as_ref().map_or(0, |(_, num_bytes)| *num_bytes);
            let content =
                failure_as_content(start.and_then(|(head, _)| content(folder, name, &head)))?;
            let file = Some((folder.clone(), name.into()));
            self.parts.push(Part { name: path, num_bytes, content, file });
        }
        Ok(())
    }
}

/// Records an error as the file's content, so that the walk goes on. Cancellation is still
/// returned, and so is a file that changed meanwhile, which requires opening the folder again.
fn failure_as_content(content: Result<Content>) -> Result<Content> {
    match content {
        Err(error) if Pinned::is_change(&error) || error.kind() == ErrorKind::Cancelled => {
            Err(error)
        }
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            Ok(Content::Opaque(error.message().into()))
        }
        other => Ok(other.unwrap_or_else(Content::Failed)),
    }
}

/// The first bytes of a file, and its size. The file is not pinned to one version, because it may
/// be a log that is still growing.
fn start_of(folder: &Folder, name: &str) -> Result<(Blob, u64)> {
    const NUM_BYTES: u64 = 512;
    let (head, num_bytes) = match folder.location(name) {
        Some(location) => {
            let source = location.open()?;
            (source.read_range(0..source.num_bytes().min(NUM_BYTES))?, source.num_bytes())
        }
        None => folder.file(name).and_then(|file| Ok((file.head(NUM_BYTES)?, file.len)))?,
    };
    Ok((Blob::memory(head.into()).named(&folder.name_of(name)), num_bytes))
}

fn must_be_state(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    let extension = name.rsplit_once('.').map(|it| it.1.to_lowercase()).unwrap_or_default();
    EXTENSIONS.contains(&extension.as_str())
        || extension == "bin" && BIN_NAMES.iter().any(|start| name.starts_with(start))
}

fn content(folder: &Folder, name: &str, head: &Blob) -> Result<Content> {
    let opaque = |reason: &str| Ok(Content::Opaque(reason.into()));
    let starts_with = |start: &[u8]| head.in_memory().is_some_and(|it| it.starts_with(start));
    let (signature, is_json) = (Signature::of(head)?, name.to_lowercase().ends_with(".json"));
    let is_pointer = head.in_memory().is_some_and(|it| text::refuse_lfs_pointer(it).is_err());
    if must_be_state(name) || is_pointer {
        refuse_failed_download(head)?;
    }
    match signature {
        _ if name.ends_with(".distcp") => opaque("no index that could be read names it"),
        Some(Signature::Zip | Signature::Legacy | Signature::Safetensors) => {
            Ok(Content::State(open_shares(&folder.file(name)?)?.0))
        }
        Some(Signature::Tar | Signature::Gzip) => opaque("it is an archive"),
        None if is_json || must_be_state(name) => {
            let file = folder.file(name)?;
            let is_pickle =
                starts_with(b"\x80") || name.ends_with(".pkl") || name.ends_with(".pickle");
            if !is_json && !is_pickle {
                Err(damaged(&file.name, "it does not start as a checkpoint does"))
            } else if file.len > MAX_PARSED_BYTES {
                opaque("it is too large to parse")
            } else if is_json {
                Ok(Content::Json(file))
            } else {
                read_pickle(&file)
            }
        }
        None => opaque("trainio knows no structure in it"),
    }
}

/// Reads a plain `pickle.dump` file, such as the random states of older Accelerate versions.
fn read_pickle(file: &Blob) -> Result<Content> {
    let bytes = file.read_all()?;
    let mut rest = &bytes[..];
    let no_storage = |_: &pickled::StorageId| Err(Error::unsupported("it refers to outside data"));
    let tree = Pickle::load_next(&mut rest).and_then(|pickle| {
        let budget = &mut Budget::new(file.len);
        pickled::tree_of((&pickle, file.len), pickle.root(), &no_storage, budget)
    });
    match tree {
        Ok(_) if !rest.is_empty() => Ok(Content::Opaque("more follows its first pickle".into())),
        Ok(tree) => Ok(Content::State(tree)),
        Err(error) if is_damage(&error) => Err(damaged(&file.name, error.message())),
        Err(error) => Err(error),
    }
}
