//! Finds out from its content what kind of checkpoint a path holds, and reads it.

use trainio_core::display::names;
use trainio_core::{Error, ErrorKind, Result};
use trainio_store::{Location, Pinned};

use crate::blob::{Blob, Codec};
use crate::damage::{damaged, is_damage};
use crate::folder::Folder;
use crate::formats::weights_file::open_weights;
use crate::formats::{Signature, dcp, deepspeed, fsdp, hugging_face, not_read, safetensors_shards};
use crate::one_save::retry_if_replaced;
use crate::trainer_folders::{
    FSDP_WEIGHTS, Saves, TRACKER, add_surroundings, is_rest_of_verl, weights_of_verl,
};
use crate::{Checkpoint, Dict, Format, Node, expansion_limit, run};

pub(crate) const LATEST_STATE: &str = "latest_train_state.pt";
const EXTENSIONS: [&str; 5] = ["safetensors", "pt", "pth", "ckpt", "nemo"];
/// Limits how many nested folders are followed, because symlinks can form a loop.
const MAX_HOPS: usize = 8;

/// Opens a file or folder of any format, and reads no tensor data. For a folder of several steps,
/// it opens the newest complete one.
///
/// All tensors come from the same save: reading one whose file has since been replaced is an error.
pub fn open(location: &Location) -> Result<Checkpoint> {
    let open_whole = || {
        let mut checkpoint = open_even_unjoined(location)?;
        checkpoint.unjoined.take().map_or(Ok(checkpoint), Err)
    };
    Ok(retry_if_replaced(open_whole)?.0)
}

/// Like [`open`], but a trainer's step whose DeepSpeed files cannot be joined opens with no weights,
/// so that its files can still be checked one by one. The caller retries if a file is replaced.
pub(crate) fn open_even_unjoined(location: &Location) -> Result<Checkpoint> {
    trainio_cache::recover(location)?;
    // NeMo refers to its checkpoint folder `X` as `X.ckpt`.
    let nemo_folder = match location.strip_suffix(".ckpt") {
        Some(folder) if !location.try_exists()? && folder.try_is_folder()? => Some(folder),
        _ => None,
    };
    let location = nemo_folder.as_ref().unwrap_or(location);
    let open_top = |folder: Folder| {
        let checkpoint = open_folder(&folder, MAX_HOPS)?;
        Ok::<_, Error>(Checkpoint { opened_folder: Some(folder), ..checkpoint })
    };
    if location.try_is_folder()? {
        return open_top(Folder::Disk(location.clone()));
    } else if hugging_face::is_index(&location.file_name()) {
        return hugging_face::read(&Folder::Disk(location.parent()), &location.file_name());
    }
    let blob = Blob::open(location)?;
    let archive = match Signature::of(&blob)? {
        Some(Signature::Tar) => Some(blob.clone()),
        Some(Signature::Gzip) => Some(blob.expand(Codec::Gzip, expansion_limit(blob.len))?),
        _ => None,
    };
    let checkpoint = match archive {
        Some(tar) if Signature::of(&tar)? == Some(Signature::Tar) => {
            open_top(Folder::of_tar(&tar)?)?
        }
        Some(file) => open_weights(&file)?,
        None => open_weights(&blob)?,
    };
    Ok(Checkpoint { files: vec![location.clone()], ..checkpoint })
}

/// Whether a path should be read with [`open`]. This is also true for a damaged checkpoint, so that
/// `open` can report the damage.
pub fn looks_like_checkpoint(location: &Location) -> bool {
    let has_extension = location.extension().is_some_and(|it| EXTENSIONS.contains(&it.as_str()));
    // A killed job may have left the folder under another name. If that fails, `open` says why.
    if location.is_local() && trainio_cache::recover(location).is_err() {
        return true;
    } else if location.is_folder() {
        let is_dataset = |file: &Location| {
            matches!(file.extension().as_deref(), Some("parquet" | "npy" | "idx"))
        };
        // If the folder cannot be read, `open` says why.
        let is_known = !matches!(Layout::of(&Folder::Disk(location.clone())), Ok(None));
        return is_known || location.list().is_ok_and(|files| !files.iter().any(is_dataset));
    }
    let signature = Blob::open(location).and_then(|blob| Signature::of(&blob));
    has_extension
        || hugging_face::is_index(&location.file_name())
        || signature.is_ok_and(|it| it.is_some_and(|it| it != Signature::Gzip))
}

/// What a folder holds, judged by its names alone.
enum Layout {
    Distributed(Vec<String>),
    Run(Location),
    Model(&'static str),
    /// Megatron's root, with a file that names the latest step.
    Tracked,
    /// A NeMo folder, with the name of the file or folder that holds its weights.
    Nemo(&'static str),
    Ranks(Vec<String>),
    /// Files or folders that each hold one step, as `(number, name)`, newest first.
    Steps(Vec<(i64, String)>),
    /// The one file or folder that holds the weights.
    Weights(String),
    /// The files of all ranks of one save: their reader, and the names in the folder.
    Shards(fn(&Folder, &[String]) -> Result<Checkpoint>, Vec<String>),
    /// Folders that each hold one save. True if they are part of a step of `Trainer` or Accelerate.
    Saves(Saves, bool),
    /// One file of weights, such as a final model, beside folders that each hold one save.
    BesideSaves(String, Saves),
    /// A trainer's state without weights.
    OnlyState,
}

impl Layout {
    fn of(folder: &Folder) -> Result<Option<Self>> {
        let (listed, indexes) = (folder.list()?, dcp::index_names(folder)?);
        let matching = |wanted: fn(&str) -> bool| -> Vec<String> {
            listed.iter().filter(|name| wanted(name)).cloned().collect()
        };
        let first_of = |names: &[&'static str]| {
            names.iter().copied().find(|it| listed.iter().any(|name| name == it))
        };
        let nemo = ["weights", "model_weights", "model_weights.ckpt"];
        let ranks = matching(|name| name.starts_with("mp_rank_") || name.starts_with("tp_rank_"));
        let files = matching(has_extension);
        let mut steps: Vec<_> =
            listed.iter().filter_map(|name| Some((step_in_name(name)?, name.clone()))).collect();
        steps.sort_by(|a, b| b.cmp(a));
        let has = |wanted: fn(&str) -> bool| listed.iter().any(|name| wanted(name));
        let is_of_trainer = first_of(&["trainer_state.json", "random_states_0.pkl"]).is_some();
        let is_megatron = first_of(&[LATEST_STATE, TRACKER]).is_some()
            && !has(|name| name.starts_with("global_step"));
        Ok(Some(match folder {
            _ if !indexes.is_empty() => Self::Distributed(indexes),
            Folder::Disk(run) if listed.iter().any(|it| run::step_number(it).is_some()) => {
                Self::Run(run.clone())
            }
            _ if let Some(entry) = first_of(&hugging_face::ENTRIES) => Self::Model(entry),
            _ if is_megatron => Self::Tracked,
            _ if let Some(name) = first_of(&FSDP_WEIGHTS) => Self::Weights(name.into()),
            _ if has(deepspeed::is_file) => Self::Shards(deepspeed::read, listed),
            _ if has(fsdp::is_rank_file) => Self::Shards(fsdp::read, listed),
            _ if has(safetensors_shards::is_shard) => {
                Self::Shards(safetensors_shards::read, listed)
            }
            _ if let Some(name) = first_of(&nemo) => Self::Nemo(name),
            _ if !ranks.is_empty() => Self::Ranks(ranks),
            _ if !steps.is_empty() => Self::Steps(steps),
            _ if let Some(saves) = Saves::find(folder, &listed)? => match &matching(is_weights)[..]
            {
                [only] => Self::BesideSaves(only.clone(), saves),
                _ => Self::Saves(saves, is_of_trainer),
            },
            _ if let Some(name) = weights_of_verl(folder, &listed)? => Self::Weights(name.into()),
            _ if is_rest_of_verl(folder, &listed) => Self::OnlyState,
            // `common.pt` alone is the unsharded part of a Megatron checkpoint whose tensors are in
            // another format.
            _ if files == ["common.pt"] => return Ok(None),
            _ if let [only] = &matching(is_weights)[..] => Self::Weights(only.clone()),
            _ if is_of_trainer => Self::OnlyState,
            _ if let [only] = &files[..] => Self::Weights(only.clone()),
            _ => return Ok(None),
        }))
    }
}

fn has_extension(name: &str) -> bool {
    let extension = name.rsplit_once('.').map(|it| it.1.to_lowercase()).unwrap_or_default();
    !name.starts_with('.') && EXTENSIONS.contains(&extension.as_str())
}

fn is_weights(name: &str) -> bool {
    has_extension(name) && !is_training_state(name)
}

/// Whether `Trainer` or Accelerate stores training state, rather than weights, under this name. The
/// name may include a number, as in `optimizer_1.bin` and `rng_state_3.pth`.
pub(crate) fn is_training_state(name: &str) -> bool {
    const STEMS: [&str; 7] = [
        "optimizer",
        "scheduler",
        "scaler",
        "sampler",
        "rng_state",
        "random_states",
        "trainer_state",
    ];
    let stem = name.split('.').next().unwrap_or(name);
    STEMS.contains(&stem.trim_end_matches(|c: char| c == '_' || c.is_ascii_digit()))
}

/// The step number in a name from MegaTTS3, `Trainer` or Accelerate, such as `checkpoint-500`.
pub(crate) fn step_in_name(name: &str) -> Option<i64> {
    let of_megatts = name.strip_prefix("model_ckpt_steps_").and_then(|it| it.strip_suffix(".ckpt"));
    let digits =
        of_megatts.or(name.strip_prefix("checkpoint-")).or(name.strip_prefix("checkpoint_"))?;
    digits.parse().ok().filter(|_| digits.bytes().all(|byte| byte.is_ascii_digit()))
}

fn open_folder(folder: &Folder, hops: usize) -> Result<Checkpoint> {
    let here = folder.name();
    let hops = hops.checked_sub(1).ok_or_else(|| damaged(&here, "its folders lead in a circle"))?;
    let open_inner = |inner: &Folder| {
        if let Folder::Disk(location) = inner {
            trainio_cache::recover(location)?;
        }
        open_folder(inner, hops)
    };
    let entry = |name: &str| match (folder.try_subfolder(name)?, folder.location(name)) {
        (Some(inner), _) => open_inner(&inner),
        (None, Some(file)) => open(&file),
        (None, None) => Ok(Checkpoint {
            members: vec![folder.name_of(name)],
            ..open_weights(&folder.file(name)?)?
        }),
    };
    refuse_unfinished(folder)?;
    let layout = Layout::of(folder)?.ok_or_else(|| no_checkpoint(folder))?;
    let holds_steps = matches!(
        layout,
        Layout::Run(_) | Layout::Tracked | Layout::Steps(_) | Layout::Saves(_, false)
    );
    let mut checkpoint = match layout {
        Layout::Distributed(indexes) => distributed(folder, &indexes),
        Layout::Run(location) => open_newest_step(&location).map(|mut step| {
            let own = step.run_step.as_ref().map(|it| run::step_folder(&location, it.number));
            step.members.extend(own.iter().map(|it| it.join(run::MANIFEST).to_string()));
            Checkpoint { own_folder: own.map(|it| it.to_string()), ..step }
        }),
        Layout::Model(entry) => hugging_face::read(folder, entry),
        Layout::Nemo(name) => Ok(Checkpoint { format: Format::Nemo, ..entry(name)? }),
        Layout::Weights(name) => entry(&name),
        Layout::OnlyState => Err(damaged(&here, "it has a trainer's state, but no weights")),
        Layout::Shards(read, listed) => read(folder, &listed),
        Layout::BesideSaves(name, saves) => entry(&name).map(|mut file| {
            let save = folder.name_of(&saves.names[0].1);
            file.notes.push(format!("`{name}` is used; for the trainer's save, give `{save}`"));
            file
        }),
        Layout::Saves(Saves { names, pointer, note }, is_of_trainer) => {
            let open = |(step, name): &(Option<i64>, String)| {
                let save = entry(name)?;
                Ok(Checkpoint { named_step: save.named_step.or(*step), ..save })
            };
            let newest = match &names[..] {
                [only] => open(only),
                _ => newest_complete(&here, names.iter().map(|it| (it.1.clone(), open(it)))),
            };
            newest.or_else(|error| if is_of_trainer { unjoined(error) } else { Err(error) }).map(
                |mut save| {
                    save.members.extend(pointer.map(|name| folder.name_of(name)));
                    save.notes.extend(note);
                    save
                },
            )
        }
        Layout::Tracked => {
            let (pointer, latest) = LatestSave::find(folder)?;
            let named_step = match latest {
                LatestSave::Release => None,
                LatestSave::Step(step) => Some(step as i64),
            };
            let name = named_step.map_or("release".into(), |step| format!("iter_{step:07}"));
            let inner = folder.try_subfolder(&name)?;
            let missing =
                || damaged(&here, format!("`{pointer}` names `{name}`, which is missing"));
            let mut step = open_inner(&inner.ok_or_else(missing)?)?;
            step.members.push(folder.name_of(pointer));
            Ok(Checkpoint { named_step, ..step })
        }
        Layout::Ranks(ranks) => {
            let mut whole = Checkpoint::new(Format::MegatronLegacy, Node::None);
            let mut entries = Vec::new();
            for rank in ranks {
                let name = match folder.try_subfolder(&rank)? {
                    Some(inner) if inner.try_has_file("model_optim_rng.pt")? => {
                        format!("{rank}/model_optim_rng.pt")
                    }
                    _ => rank.clone(),
                };
                let part = entry(&name)?;
                whole.named_step = part.step();
                whole.files.extend(part.files);
                whole.members.extend(part.members);
                entries.push((rank, part.root));
            }
            whole
                .notes
                .push("each rank's tensors are under its own name, and are not joined".into());
            Ok(Checkpoint { root: Node::dict(entries), ..whole })
        }
        Layout::Steps(steps) => {
            let open = |(step, name): &(i64, String)| {
                Ok(Checkpoint { named_step: Some(*step), ..entry(name)? })
            };
            newest_complete(&here, steps.iter().map(|step| (step.1.clone(), open(step))))
        }
    }?;
    add_surroundings(&mut checkpoint, folder)?;
    Ok(if holds_steps { checkpoint } else { Checkpoint { own_folder: Some(here), ..checkpoint } })
}

/// What the folder of a Megatron-LM or Bridge run names as its latest save.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LatestSave {
    /// The weights that the run starts from.
    Release,
    /// A training step.
    Step(u64),
}

impl LatestSave {
    /// Reads it from the content of `latest_train_state.pt`.
    pub fn of_train_state(state: &Node) -> Result<Option<Self>> {
        let number = |name| match state.get(name) {
            Some(Node::Tensor(it)) if it.region().volume() == 1 => {
                it.values().map(|it| Some(it[0]))
            }
            _ => Ok(None),
        };
        Ok(match (number("release")?, number("step")?) {
            (Some(1.0), _) => Some(Self::Release),
            (_, Some(step)) if step >= 0.0 && step.fract() == 0.0 => Some(Self::Step(step as u64)),
            _ => None,
        })
    }

    /// Reads it from the text of `latest_checkpointed_iteration.txt`.
    pub fn of_tracker(text: &str) -> Option<Self> {
        match text.trim() {
            "release" => Some(Self::Release),
            text => text.parse().ok().map(Self::Step),
        }
    }

    /// The file that Megatron-LM and Bridge would follow, and what it names.
    pub(crate) fn find(folder: &Folder) -> Result<(&'static str, Self)> {
        let (name, latest) = if folder.try_has_file(LATEST_STATE)? {
            (LATEST_STATE, Self::of_train_state(&open_weights(&folder.file(LATEST_STATE)?)?.root)?)
        } else {
            (TRACKER, Self::of_tracker(&String::from_utf8_lossy(&folder.file(TRACKER)?.head(64)?)))
        };
        let unclear = || damaged(&folder.name_of(name), "it does not give the latest step");
        Ok((name, latest.ok_or_else(unclear)?))
    }
}

fn open_newest_step(location: &Location) -> Result<Checkpoint> {
    let steps = run::step_numbers(location)?.into_iter().rev().map(|number| {
        let folder = run::step_folder(location, number);
        let opened = run::Step::read(location, number).and_then(|_| open(&folder));
        (folder.file_name(), opened)
    });
    newest_complete(&location.to_string(), steps)
}

/// Returns the first of `steps` that opens, with a note for each damaged step that was skipped.
fn newest_complete(
    folder: &str,
    steps: impl Iterator<Item = (String, Result<Checkpoint>)>,
) -> Result<Checkpoint> {
    let mut notes = Vec::new();
    for (name, opened) in steps {
        let whole = opened.and_then(|it| it.unjoined.clone().filter(is_damage).map_or(Ok(it), Err));
        match whole {
            Ok(checkpoint) => {
                notes.extend(checkpoint.notes.iter().cloned());
                return Ok(Checkpoint { notes, ..checkpoint });
            }
            Err(error) if is_damage(&error) => {
                notes.push(format!("passed over `{name}`: {}", error.message()));
            }
            Err(error) => return Err(error),
        }
    }
    Err(Error::bad_input(format!("`{folder}` has no whole step: {}", notes.join("; "))))
}

/// A checkpoint with no weights, if `error` says that the ranks' files are damaged or of a kind that
/// is not read.
fn unjoined(error: Error) -> Result<Checkpoint> {
    if Pinned::is_change(&error) || !(is_damage(&error) || error.kind() == ErrorKind::Unsupported) {
        return Err(error);
    }
    let notes = vec![format!("its weights are not joined: {}", error.message())];
    let empty = Checkpoint::new(Format::DeepSpeed, Node::Dict(Dict::default()));
    Ok(Checkpoint { notes, unjoined: Some(error), ..empty })
}

fn refuse_unfinished(folder: &Folder) -> Result<()> {
    let Folder::Disk(location) = folder else { return Ok(()) };
    let marker = location.parent().join(format!("{}-unfinished", location.file_name()));
    match marker.try_exists()? {
        true => {
            Err(Error::bad_input(format!("`{location}` is an unfinished save: `{marker}` exists"))
                .with_hint("wait for the save to end, or use an earlier one"))
        }
        false => Ok(()),
    }
}

fn no_checkpoint(folder: &Folder) -> Error {
    let (here, listed) = match folder.list() {
        Ok(listed) => (folder.name(), listed),
        Err(error) => return error,
    };
    let backend = folder.json("metadata.json").map(|mut it| it["sharded_backend"].take());
    if let Some(backend) = backend.as_ref().ok().and_then(|it| it.as_str())
        && backend != "torch_dist"
    {
        return not_read(&here, &format!("a Megatron checkpoint in the `{backend}` format"));
    } else if listed.iter().any(|name| [".zarray", ".zgroup", "zarr.json"].contains(&name.as_str()))
    {
        return not_read(&here, "a zarr store");
    } else if listed.iter().any(|name| name.ends_with(".distcp")) {
        return dcp::unfinished(folder);
    }
    Error::bad_input(format!(
        "`{here}` is not the folder of one checkpoint; it holds {}",
        names(listed)
    ))
    .with_hint("name the file or folder that you mean; shards need their `.index.json`")
}

/// Opens a distributed checkpoint, with Megatron's common state or a run's manifest if it has one.
fn distributed(folder: &Folder, indexes: &[String]) -> Result<Checkpoint> {
    let mut checkpoint = dcp::read(folder, indexes)?;
    if let Folder::Disk(location) = folder {
        checkpoint.run_step = run::Step::within(location)?;
    }
    if checkpoint.run_step.is_none() {
        return with_common_state(folder, checkpoint);
    }
    checkpoint.members.push(folder.name_of(run::MANIFEST));
    Ok(checkpoint)
}

/// Adds Megatron's unsharded common state, if the folder is a Megatron checkpoint.
pub(crate) fn with_common_state(folder: &Folder, mut checkpoint: Checkpoint) -> Result<Checkpoint> {
    if !folder.try_has_file("metadata.json")? {
        return Ok(checkpoint);
    }
    checkpoint.format = Format::TorchDist;
    let Node::Dict(root) = &mut checkpoint.root else { return Ok(checkpoint) };
    let has_common = folder.try_has_file("common.pt")?;
    let is_common = |(key, _): &(Node, Node)| key.as_key() == "common_state/shard_0_1";
    let common = match root.entries.iter().position(is_common).map(|at| root.entries.remove(at).1) {
        _ if has_common => open_weights(&folder.file("common.pt")?)?.root,
        Some(Node::List(mut shards)) if shards.len() == 1 => shards.remove(0),
        other => other.unwrap_or(Node::Dict(Dict::default())),
    };
    match common {
        Node::Dict(common) => root.entries.extend(common.entries),
        other => root.entries.push((Node::Str("common_state".into()), other)),
    }
    let data = std::mem::take(&mut checkpoint.files);
    let own = has_common.then_some("common.pt").into_iter().chain(["metadata.json"]);
    own.for_each(|name| checkpoint.add_file(folder, name));
    checkpoint.files.extend(data);
    Ok(checkpoint)
}
