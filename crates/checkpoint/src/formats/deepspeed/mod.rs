//! One save of DeepSpeed, in any stage of ZeRO.
//!
//! It is read as the model's state dict. Trained parameters are the optimizer's float32 master
//! weights. Frozen ones and buffers have no such copy, and keep the dtype that they had in training.

mod files;
mod partitions;
mod state;

use std::collections::{HashMap, HashSet};

use trainio_core::Result;

pub(crate) use self::files::is_file;
use self::files::{RankFiles, WHOLE_MODEL, refuse, refuse_by_names};
use self::state::{ModelState, OptimizerState};
use super::ranks::{check_same, missing_rank, other_save, parse_all};
use crate::blob::Blob;
use crate::folder::Folder;
use crate::tree::Named;
use crate::{Checkpoint, Format, Node, Tensor};

/// Reads the folder of one save, such as `global_step500`. `listed` are the names in it.
pub(crate) fn read(folder: &Folder, listed: &[String]) -> Result<Checkpoint> {
    refuse_by_names(folder, listed)?;
    let (of_model, of_optimizer) =
        (RankFiles::of_model(listed), RankFiles::of_optimizer(folder, listed)?);
    let (mut model_names, optimizer_names) = (of_model.names(), of_optimizer.names());
    let optimizers =
        parse_all(folder, &optimizer_names, |file| OptimizerState::read(folder, file))?;
    let files = || optimizers.iter().map(|it| (&*it.file, it));
    let stage = |it: &OptimizerState| if it.is_stage_3 { "3" } else { "below 3" };
    check_same("the stage", files().map(|(file, it)| (file, stage(it))))?;
    check_same("the number of ranks", files().map(|(file, it)| (file, it.num_ranks)))?;
    check_same("the optimizer's step", files().filter_map(|(file, it)| Some((file, it.step?))))?;

    let is_stage_3 = optimizers.first().map_or(!model_names.is_empty(), |it| it.is_stage_3);
    if !is_stage_3 {
        model_names = vec![WHOLE_MODEL.into()];
        if !listed.contains(&model_names[0]) {
            return Err(missing_rank(folder, WHOLE_MODEL));
        }
    }
    let models = read_models(folder, &model_names)?;
    let num_ranks = optimizers.first().map(|it| it.num_ranks);
    let num_ranks = num_ranks.or(models.first().map(|it| it.num_ranks)).unwrap_or(1);
    if is_stage_3 {
        of_model.check(folder, num_ranks)?;
    }
    let (model, mut notes) = (&models[0], Vec::new());
    if !optimizers.is_empty() || is_stage_3 && !model.groups.is_empty() {
        of_optimizer.check(folder, num_ranks)?;
    } else if !model.groups.is_empty() {
        notes.push(
            "the optimizer's files are gone, so the weights are in the training dtype".to_owned(),
        );
    }
    let parameters = if is_stage_3 {
        if !model.lists_frozen {
            notes.push("it was saved without its frozen parameters, if it had any".into());
        }
        let frozen = partitions::frozen(&models)?;
        if are_quantised(model, &frozen) {
            return Err(refuse(folder, "whose frozen weights ZeRO++ has quantised"));
        }
        [partitions::of_stage_3(model, &optimizers)?, frozen].concat()
    } else if model.groups.is_empty() {
        if !optimizers.is_empty() {
            notes.push(
                "it does not list its master weights, so those of the state dict are used".into(),
            );
        }
        Vec::new()
    } else {
        partitions::of_stage_2(model, &optimizers)?
    };

    let root = state_dict(model, parameters, is_stage_3);
    let mut checkpoint = Checkpoint { notes, ..Checkpoint::new(Format::DeepSpeed, root) };
    checkpoint.named_step = model.step.and_then(|step| step.try_into().ok());
    for name in optimizer_names.iter().chain(&model_names) {
        checkpoint.add_file(folder, name);
        checkpoint.partly_read.push(folder.name_of(name));
    }
    Ok(checkpoint)
}

/// Reads the model's files, and checks that they agree. Only the first keeps what they all have.
fn read_models(folder: &Folder, names: &[String]) -> Result<Vec<ModelState>> {
    let first = names.first().map(|name| folder.name_of(name));
    let models = parse_all(folder, names, |file: &Blob| {
        let model = ModelState::read(folder, file)?;
        Ok(if first.as_deref() == Some(&file.name) { model } else { model.without_common_parts() })
    })?;
    check_same("the step", models.iter().filter_map(|it| Some((&*it.file, it.step?))))?;
    check_same("the number of ranks", models.iter().map(|it| (&*it.file, it.num_ranks)))?;
    match models.iter().find(|it| it.layout != models[0].layout) {
        Some(odd) => Err(other_save(&odd.file, &models[0].file, "their parameters differ")),
        None => Ok(models),
    }
}

/// Whether a frozen parameter that is a float in the model was saved as integer codes.
fn are_quantised(model: &ModelState, frozen: &Named<Tensor>) -> bool {
    let codes: HashSet<_> =
        frozen.iter().filter(|it| !it.1.dtype().is_wide_float()).map(|it| &it.0).collect();
    let is_float = |node: &Node| matches!(node, Node::Tensor(it) if it.dtype().is_wide_float());
    model.module.iter().any(|(name, node)| codes.contains(name) && is_float(node))
}

/// The model's own state dict, with `parameters` in place of what it has for them.
fn state_dict(model: &ModelState, parameters: Named<Tensor>, is_stage_3: bool) -> Node {
    // Activation checkpointing adds this to a parameter's name, but not to its key.
    let key = |name: &str| name.replace("_checkpoint_wrapped_module.", "");
    let whole: HashMap<_, _> = parameters.iter().map(|(name, it)| (key(name), it)).collect();
    let sources: HashMap<_, _> = model.aliases.iter().map(|it| (key(it.0), key(it.1))).collect();
    let buffers: HashSet<_> = model.buffers.iter().map(|name| key(name)).collect();
    let saved: HashSet<_> = model.module.iter().map(|(name, _)| key(name)).collect();
    let mut entries = Vec::new();
    for (name, node) in &model.module {
        let (own, source) = (key(name), sources.get(&key(name)));
        let Node::Tensor(stored) = node else {
            entries.push((name.clone(), node.clone()));
            continue;
        };
        // Stages 1 and 2 find ties by address, which an empty tensor may share with any other.
        let fits = |it: &&&Tensor| is_stage_3 || it.shape() == stored.shape();
        let found = whole.get(&own).or_else(|| whole.get(source?).filter(fits));
        let is_placeholder = is_stage_3
            && stored.num_bytes() == 0
            && !(buffers.contains(&own) || own.ends_with("_extra_state"));
        let node = match found {
            Some(&tensor) => Node::Tensor(tensor.clone()),
            None if !is_placeholder => node.clone(),
            // `exclude_frozen_parameters` removes only the first name of a tied parameter.
            None if source.is_some_and(|it| !saved.contains(it)) => continue,
            // DeepSpeed saves a parameter nowhere if it is neither frozen nor in the optimizer.
            None => Node::Unreadable("partitioned and never saved".into()),
        };
        entries.push((name.clone(), node));
    }
    let others = parameters.iter().filter(|(name, _)| !saved.contains(&key(name)));
    entries.extend(others.map(|(name, it)| (name.clone(), Node::Tensor(it.clone()))));
    Node::dict(entries)
}
