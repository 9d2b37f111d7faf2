//! An open checkpoint: its tree, its format and the files that it came from.

use std::collections::HashSet;

use serde::Serialize;
use trainio_core::{Error, Result, choice};
use trainio_store::Location;

use crate::Node;
use crate::folder::Folder;
use crate::formats::safetensors::Metadata;
use crate::run::Step;

/// A kind of checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    /// `torch.save`, as Lightning also uses it.
    Torch,
    /// `torch.save` before torch 1.6.
    TorchLegacy,
    /// One safetensors file.
    Safetensors,
    /// A Hugging Face folder.
    HuggingFace,
    /// PyTorch's distributed checkpoint.
    Dcp,
    /// Megatron's `torch_dist`.
    TorchDist,
    /// A torch file for each of Megatron's ranks.
    MegatronLegacy,
    /// A `.nemo` archive or a NeMo 2 folder.
    Nemo,
    /// A save of DeepSpeed, in any stage of ZeRO.
    #[serde(rename = "deepspeed")]
    DeepSpeed,
    /// A torch file with each rank's shards, as verl saves a model under FSDP.
    Fsdp,
    /// Safetensors with each rank's shards, from torch's `HuggingFaceStorageWriter`.
    SafetensorsShards,
}

choice!(Format);

/// An open checkpoint.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// How it is stored.
    pub format: Format,
    /// What it holds.
    pub root: Node,
    /// Notes from opening it, such as a damaged step that was skipped.
    pub notes: Vec<String>,
    /// The strings in the header of safetensors.
    pub metadata: Metadata,
    /// The files on disk that hold it. The entry file, such as the index, comes last.
    pub files: Vec<Location>,
    /// The folder beside a trainer's save that has `config.json` and the tokenizer, such as verl's
    /// `huggingface/` or the `Trainer`'s `checkpoint-500/`.
    pub model_files: Option<Location>,
    /// The key under which the writer put the model's state dict, if it saved nothing else there.
    /// Accelerate under FSDP uses `model`.
    pub model_key: Option<&'static str>,
    /// Why the ranks' files of a trainer's step could not be joined. `root` is then empty.
    pub(crate) unjoined: Option<Error>,
    /// The full names of the other files that were read for it, such as members of an archive.
    pub(crate) members: Vec<String>,
    /// The full names of those of its files that hold more than `root` shows, such as an
    /// optimizer's moments. `verify` and `diff` also read them by themselves.
    pub(crate) partly_read: Vec<String>,
    /// Tensors that a shard contains but that the index does not assign to that shard.
    pub(crate) unlisted: Vec<String>,
    /// The folder or archive that was opened. `None` for a single file.
    pub(crate) opened_folder: Option<Folder>,
    /// The full name of the folder that holds this checkpoint. It is a subfolder of `opened_folder`
    /// if that holds several steps.
    pub(crate) own_folder: Option<String>,
    /// For a Hugging Face folder, the entry file: the index, or the only weights file.
    pub(crate) model_entry: Option<Location>,
    /// The manifest, if the checkpoint is a step of a trainio run.
    pub(crate) run_step: Option<Step>,
    /// The step according to the name of its folder or file.
    pub(crate) named_step: Option<i64>,
    /// The number of tensors that are stored as NumPy arrays.
    pub(crate) num_arrays: u64,
}

impl Checkpoint {
    /// A checkpoint that has no files.
    pub fn new(format: Format, root: Node) -> Self {
        let (notes, metadata, files) = Default::default();
        let (model_entry, run_step, named_step) = Default::default();
        Self {
            format,
            root,
            notes,
            metadata,
            files,
            model_files: None,
            model_key: None,
            unjoined: None,
            members: Vec::new(),
            partly_read: Vec::new(),
            unlisted: Vec::new(),
            opened_folder: None,
            own_folder: None,
            model_entry,
            run_step,
            named_step,
            num_arrays: 0,
        }
    }

    /// Records that the file `name` of `folder` holds some of it.
    pub(crate) fn add_file(&mut self, folder: &Folder, name: &str) {
        match folder.location(name) {
            Some(file) => self.files.push(file),
            None => self.members.push(folder.name_of(name)),
        }
    }

    /// The full names of all files that were read for it.
    pub(crate) fn own_names(&self) -> HashSet<String> {
        self.files.iter().map(Location::to_string).chain(self.members.iter().cloned()).collect()
    }

    /// The training step, if the checkpoint records one.
    pub fn step(&self) -> Option<i64> {
        let number =
            |key| if let Some(Node::Int(it)) = self.root.get(key) { Some(*it) } else { None };
        let of_run = self.run_step.as_ref().map(|step| step.number as i64);
        let stored = || ["global_step", "iteration", "step"].into_iter().find_map(number);
        of_run.or_else(stored).or(self.named_step)
    }

    /// Narrows it to a subtree; see [`Node::select`].
    pub fn select(mut self, prefix: Option<&str>) -> Result<Self> {
        if let Some(prefix) = prefix {
            self.named_step = self.step();
            self.root = self.root.select(prefix)?;
            self.model_key = None;
        }
        Ok(self)
    }

    /// Narrows it to [`Checkpoint::model_key`], so that its tensors have the model's own names.
    pub fn into_model(self) -> Result<Self> {
        let key = self.model_key;
        self.select(key)
    }
}
