//! A saved PEFT adapter: its config, its low-rank updates and the full tensors that it replaces.

use std::collections::BTreeMap;

use trainio_core::{Error, ErrorKind, Progress, Result};
use trainio_store::Location;
use trainio_store::hub::{ADAPTER_WEIGHTS as WEIGHTS, Repository};

use super::config::Config;
use super::{LowRank, token_ids};
use crate::Tensor;
use crate::blob::Blob;
use crate::folder::Folder;
use crate::formats::hugging_face::{self, Companion};
use crate::one_save::retry_if_replaced;

const CONFIG: &str = "adapter_config.json";
const TOKENIZER_FILES: [&str; 11] = [
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
];
const TEMPLATES: &str = "additional_chat_templates";

/// The key suffixes of one module's update, each with its index in the array that [`Update::new`]
/// takes.
const PARTS: [(&str, usize); 7] = [
    (".lora_A.weight", 0),
    (".lora_embedding_A", 0),
    (".lora_B.weight", 1),
    (".lora_embedding_B", 1),
    (".lora_magnitude_vector", 2),
    (".lora_magnitude_vector.weight", 2),
    (".lora_B.bias", 3),
];

pub(crate) struct Peft {
    pub folder: Location,
    pub(super) config: Config,
    /// The low-rank updates, by module name.
    pub(super) updates: BTreeMap<String, Update>,
    pub(super) replacements: Vec<Replacement>,
}

#[derive(Clone)]
pub(super) struct Update {
    /// The stored name of its `lora_A` tensor, for error messages.
    pub key: String,
    pub low_rank: LowRank,
    pub bias: Option<Tensor>,
    pub is_embedding: bool,
}

/// A parameter that the adapter stores in full, rather than as a low-rank update.
pub(super) struct Replacement {
    pub key: String,
    pub name: String,
    pub tensor: Tensor,
    /// Whether it is a trained copy from `modules_to_save`, which replaces only this parameter.
    /// Otherwise it also replaces the parameters that are tied to this one.
    pub is_copy: bool,
}

type Parts = [Option<(String, Tensor)>; 4];

impl Peft {
    /// Opens a folder, a file in it, or `hf://org/name[@revision]`.
    pub(crate) fn open(source: &str, progress: &dyn Progress) -> Result<Self> {
        let mut folder = match Repository::from_uri(source)? {
            Some(model) => model.snapshot(files_to_download, progress)?.folder,
            None => Location::parse(source)?,
        };
        trainio_cache::recover(&folder)?;
        if !folder.try_exists()? {
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("there is no adapter at `{folder}`"),
            )
            .with_hint("give the folder that PEFT saved, or hf://org/name"));
        } else if !folder.try_is_folder()?
            && [CONFIG, WEIGHTS[0], WEIGHTS[1]].contains(&&*folder.file_name())
        {
            folder = folder.parent();
        }
        let files = Folder::Disk(folder.clone());
        let mut present = Vec::new();
        for name in WEIGHTS.into_iter().chain([CONFIG]) {
            present.extend(files.try_has_file(name)?.then_some(name));
        }
        let weights = WEIGHTS.into_iter().find(|name| present.contains(name));
        let Some(weights) = weights.filter(|_| present.contains(&CONFIG)) else {
            let lacking = if weights.is_some() { CONFIG } else { WEIGHTS[0] };
            return Err(Error::bad_input(format!(
                "`{source}` is no PEFT adapter: it lacks `{lacking}`"
            ))
            .with_hint(
                "give the folder that PEFT saved; for NeMo's adapters, use `trainio export`",
            ));
        };
        let read = || Ok((files.json(CONFIG)?, hugging_face::read(&files, weights)?.root));
        let ((config, root), _) = retry_if_replaced(read)?;
        let config =
            Config::parse(config).map_err(|it| it.at(format!("`{}`", folder.join(CONFIG))))?;
        let tensors = root.tensors()?;
        Self::from_tensors(folder, config, tensors)
            .map_err(|it| it.at(format!("the adapter `{source}`")))
    }

    fn from_tensors(
        folder: Location,
        config: Config,
        tensors: Vec<(String, Tensor)>,
    ) -> Result<Self> {
        if tensors.is_empty() {
            return Err(Error::bad_input("it holds no tensor")
                .with_hint("save it again; under ZeRO-3 or FSDP, gather the weights first"));
        }
        let (mut modules, mut replacements) = (BTreeMap::<String, Parts>::new(), Vec::new());
        for (key, tensor) in tensors {
            let name = key.strip_prefix("base_model.model.").unwrap_or(&key);
            let part = PARTS.iter().find_map(|(end, at)| Some((name.strip_suffix(end)?, *at)));
            if let Some((module, at)) = part {
                let slot = &mut modules.entry(module.to_owned()).or_default()[at];
                if let Some((other, _)) = slot.replace((key.clone(), tensor)) {
                    return Err(Error::bad_input(format!(
                        "`{key}` and `{other}` are the same factor"
                    )));
                }
                continue;
            }
            let is_wrapper =
                |part: &&str| ["base_layer", "original_module", "modules_to_save"].contains(part);
            let (wrappers, parts): (Vec<_>, Vec<_>) = name.split('.').partition(is_wrapper);
            let name = parts.join(".");
            let is_copy = match wrappers.first() {
                Some(wrapper) => *wrapper == "modules_to_save",
                None => config.is_saved_whole(&name),
            };
            replacements.push(Replacement { key, name, tensor, is_copy });
        }
        let update = |(module, parts): (String, Parts)| {
            Ok((module.clone(), Update::new(&module, parts, &config)?))
        };
        let updates = modules.into_iter().map(update).collect::<Result<_>>()?;
        Ok(Self { folder, config, updates, replacements })
    }

    /// The numbers of low-rank updates and of whole tensors.
    pub(crate) fn counts(&self) -> (usize, usize) {
        (self.updates.len(), self.replacements.len())
    }

    /// If a tokenizer was saved with the adapter, uses it instead of the base's and returns a note.
    /// `num_rows` is the embedding's size before and after the merge. The tokenizer must fit it.
    pub(crate) fn adjust_companions(
        &self,
        companions: &mut Vec<Companion>,
        num_rows: Option<(u64, u64)>,
    ) -> Result<Option<String>> {
        let of_base = companions.clone();
        let note = self.replace_tokenizer(companions)?;
        if let Some((before, after)) = num_rows.filter(|it| note.is_some() || it.1 < it.0) {
            token_ids::check_fit((&of_base, before), (companions, after))
                .map_err(|it| it.at(format!("merging `{}`", self.folder)))?;
        }
        Ok(note)
    }

    fn replace_tokenizer(&self, companions: &mut Vec<Companion>) -> Result<Option<String>> {
        // With this file in its folder, transformers would take the result for an adapter.
        companions.retain(|(name, _)| name != CONFIG);
        let mut present = Vec::new();
        for name in TOKENIZER_FILES {
            present.extend(self.folder.join(name).try_exists()?.then_some(name));
        }
        let has = |name: &&str| present.contains(name);
        if !["tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt"]
            .iter()
            .any(has)
        {
            return Ok(None);
        }
        let mut names: Vec<_> = TOKENIZER_FILES.into_iter().filter(has).map(String::from).collect();
        if self.folder.join(TEMPLATES).try_is_folder()? {
            let templates = self.folder.join(TEMPLATES).list()?;
            names.extend(templates.iter().map(|it| format!("{TEMPLATES}/{}", it.file_name())));
        }
        companions.retain(|(name, _)| !is_of_tokenizer(name));
        for name in names {
            companions.push((name.clone(), Blob::open_unheld(&self.folder.join(name))?));
        }
        Ok(Some("the tokenizer is the one that was saved with the adapter".into()))
    }
}

impl Update {
    fn new(module: &str, [a, b, magnitude, bias]: Parts, config: &Config) -> Result<Self> {
        let lacks = |what: &str| Error::bad_input(format!("`{module}` lacks its {what}"));
        let ((key, a), (_, b)) =
            (a.ok_or_else(|| lacks("`lora_A`"))?, b.ok_or_else(|| lacks("`lora_B`"))?);
        let (is_embedding, (rank, scale)) =
            (key.ends_with("embedding_A"), config.rank_and_scale(module));
        let disagrees = |field: &str, cause: String| {
            Error::bad_input(format!("its config disagrees with its tensors in `{field}`: {cause}"))
                .with_hint("the two files may be from different saves")
        };
        let is_tied_head = config.ensure_weight_tying && module.ends_with("lm_head");
        if a.shape().len() != 2 || b.shape().len() != 2 {
            return Err(Error::unsupported(format!(
                "`{key}` is {a}, and only matrices are merged"
            ))
            .with_hint("merge adapters of convolutions with PEFT"));
        } else if a.shape()[0] != rank {
            let cause = format!("`{key}` has rank {}, not {rank}", a.shape()[0]);
            return Err(disagrees("r` or `rank_pattern", cause));
        } else if let Some(field) = config.excluding_field(module).filter(|_| !is_tied_head) {
            return Err(disagrees(field, format!("PEFT would ignore `{key}`")));
        }
        let optional = |field, is_on: bool, part: Option<(String, Tensor)>| match (is_on, part) {
            (true, None) => Err(disagrees(field, format!("`{module}` has no tensor for it"))),
            (false, Some((key, _))) => Err(disagrees(field, format!("PEFT would ignore `{key}`"))),
            (_, part) => Ok(part.map(|it| it.1)),
        };
        let magnitude = optional("use_dora", config.use_dora, magnitude)?;
        let bias = optional("lora_bias", config.lora_bias && !is_embedding, bias)?;
        Ok(Self { key, low_rank: LowRank { a, b, scale, magnitude }, bias, is_embedding })
    }
}

fn is_of_tokenizer(name: &str) -> bool {
    TOKENIZER_FILES.contains(&name) || name.starts_with(&format!("{TEMPLATES}/"))
}

fn files_to_download(mut names: Vec<String>) -> Vec<String> {
    let weights = WEIGHTS.into_iter().find(|it| names.iter().any(|name| name == it));
    names.retain(|name| name == CONFIG || Some(&**name) == weights || is_of_tokenizer(name));
    names
}
