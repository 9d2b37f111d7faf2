//! A saved model's tensors, found by slot whichever way Megatron keyed and sharded them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde_json::json;
use trainio_checkpoint::{self as checkpoint, Format, Node, Tensor, same_elements};
use trainio_core::{Error, Progress, Result, Silent};
use trainio_store::{Fingerprint, Hasher, Location};

use super::torch_dist::Place;
use super::{args, legacy};
use crate::hugging_face::left_over;
use crate::parts::Slot;
use crate::report::Remarks;
use crate::spec::{Object, Spec, object};

const WRAPPERS: [&str; 2] = ["module.", "model."];
const TRAINING_STATE: [&str; 4] = ["optimizer", "chained_", "rng_state", "rerun_state_machine"];

#[derive(Default)]
pub(crate) struct Stored {
    /// Each key's tensor, or its shards in the order of tensor-parallel ranks.
    pub(super) shards: BTreeMap<String, Vec<Tensor>>,
    taken: BTreeSet<String>,
    /// Megatron-LM's flags.
    pub args: Option<Object>,
    pub step: Option<i64>,
    pub is_legacy: bool,
}

impl Stored {
    /// Opens a `torch_dist` folder, or one of `mp_rank_*` folders.
    pub fn open(folder: &Location, remarks: &mut Remarks) -> Result<Self> {
        if folder.join("modelopt_state").try_exists()? {
            return Err(Error::unsupported(format!(
                "`{folder}` has ModelOpt state, so the model is quantised, pruned or distilled"
            ))
            .with_hint("export it with ModelOpt, or export the model that it was made from"));
        } else if !folder.join(".metadata").try_exists()? {
            let opened = checkpoint::open(folder)?;
            return match opened.format {
                Format::MegatronLegacy => legacy::read(&opened, remarks),
                other => Err(Error::unsupported(format!(
                    "`{folder}` is a {other} checkpoint, and not one of NeMo 2, Bridge or Megatron"
                ))
                .with_hint("`trainio convert` changes a format and keeps the names")),
            };
        } else if !folder.join("metadata.json").try_exists()? {
            return Err(Error::bad_input(format!(
                "`{folder}` is an unfinished save, or not in `torch_dist` format: it has no \
                 `metadata.json`, which Megatron writes last"
            ))
            .with_hint("wait for the save to end, or choose an earlier one with --step"));
        }

        let (mut training, mut fp8) = (Vec::new(), Vec::new());
        let opened = checkpoint::open_torch_dist(folder, &mut |key| {
            let is_training = TRAINING_STATE.iter().any(|prefix| key.starts_with(prefix));
            training.extend(is_training.then(|| key.to_owned()));
            !is_training
        })?;
        let mut stored = Self::with_common(&opened.root);
        stored.step = opened.step();
        for (key, node) in opened.root.children() {
            match node {
                _ if key.contains("_extra_state") => fp8.extend(has_content(node).then_some(key)),
                Node::Tensor(tensor) => stored.add(&key, vec![tensor.clone()])?,
                _ if node.has_tensors() => training.push(key),
                _ => {}
            }
        }
        note_training_state(remarks, training, fp8);
        Ok(stored)
    }

    pub(super) fn with_common(common: &Node) -> Self {
        let args = common.get("args").map(args::from_node).map(object);
        Self { args: args.filter(|args| !args.is_empty()), ..Self::default() }
    }

    pub(super) fn add(&mut self, key: &str, shards: Vec<Tensor>) -> Result<()> {
        match self.shards.insert(unwrapped(key).into(), shards) {
            None => Ok(()),
            Some(_) => Err(Error::bad_input(format!("`{key}` is there under two spellings"))),
        }
    }

    /// Whether any key has `text` in it.
    pub fn mentions(&self, text: &str) -> bool {
        self.shards.keys().any(|key| key.contains(text))
    }

    /// The rows of an unstacked matrix, whose shards may each have some.
    pub fn num_rows(&self, key: &str, is_sharded: bool) -> Option<u64> {
        let shards = self.shards.get(key)?.iter().take(if is_sharded { usize::MAX } else { 1 });
        shards.map(|shard| shard.shape().first().copied()).sum()
    }

    /// Whether these rows of a matrix that is split by rows hold nothing.
    pub fn are_rows_zero(&self, key: &str, rows: Range<u64>) -> Result<bool> {
        let whole = Tensor::concat(0, self.shards.get(key).into_iter().flatten().cloned())?;
        let part = whole.narrow(0, rows.start, rows.end - rows.start)?;
        same_elements(&part, &Tensor::zeros(part.dtype(), part.shape())?, &Silent)
    }

    /// The whole tensor whose key ends in `leaf` after the slot's stem, with that key.
    pub fn take(
        &mut self,
        slot: &Slot,
        spec: &Spec,
        leaf: &str,
    ) -> Result<Option<(String, Tensor)>> {
        let mut found: Option<(String, Tensor)> = None;
        let mut tried = BTreeSet::new();
        for (layers, experts) in [(true, true), (false, true), (false, false)] {
            let place = Place::of(slot, spec, layers, experts);
            for stem in slot.stems(spec) {
                let key = format!("{}{stem}{leaf}", place.prefix);
                if !tried.insert(key.clone()) {
                    continue;
                }
                let tensor = self.take_key(&key, &place, slot, spec);
                let Some(tensor) = tensor.map_err(|it| it.at(format!("`{key}`")))? else {
                    continue;
                };
                match &found {
                    Some((first, same)) if !same_elements(same, &tensor, &Silent)? => {
                        return Err(Error::bad_input(format!(
                            "`{first}` and `{key}` are one tensor, yet differ"
                        )));
                    }
                    Some(_) => {}
                    None => found = Some((key, tensor)),
                }
            }
        }
        Ok(found)
    }

    fn take_key(
        &mut self,
        key: &str,
        place: &Place,
        slot: &Slot,
        spec: &Spec,
    ) -> Result<Option<Tensor>> {
        // Some saves keep the gate and the way up under keys of their own.
        let halves = ["_w", "_v"].map(|half| format!("{key}{half}"));
        let keys = match self.shards.contains_key(key) {
            true => vec![key.to_owned()],
            false if halves.iter().all(|half| self.shards.contains_key(half)) => halves.into(),
            false => return Ok(None),
        };
        let is_gated = keys.len() == 1 && slot.is_gated(spec);
        let mut parts = Vec::new();
        for key in keys {
            let shards = self.shards[&key].iter().map(|shard| unstack(shard, place));
            parts.push(join_shards(shards.collect::<Result<_>>()?, slot, is_gated)?);
            self.taken.insert(key);
        }
        Tensor::concat(0, parts).map(Some)
    }

    /// Fails if a tensor was never taken.
    pub fn check_all_taken(&self) -> Result<()> {
        let mut rest = self.shards.keys().filter(|key| !self.taken.contains(*key)).peekable();
        if rest.peek().is_some() { Err(left_over(rest)) } else { Ok(()) }
    }

    /// A hash of the content. The checksums that torch stores spare it from reading the tensors.
    pub fn fingerprint(&self, progress: &dyn Progress) -> Result<Fingerprint> {
        let mut hasher = Hasher::new();
        for (key, shards) in &self.shards {
            for shard in shards {
                let content = match shard.stored_checksums()? {
                    Some(checksums) => json!(checksums),
                    None => json!(shard.fingerprint(progress)?),
                };
                hasher.update(json!([key, shard.to_string(), content]).to_string().as_bytes());
            }
        }
        Ok(hasher.finish())
    }
}

pub(super) fn unwrapped(mut key: &str) -> &str {
    while let Some(rest) = WRAPPERS.iter().find_map(|wrapper| key.strip_prefix(wrapper)) {
        key = rest;
    }
    key
}

/// Whether an extra state holds anything, which it does under FP8 alone.
pub(super) fn has_content(state: &Node) -> bool {
    match state {
        Node::None => false,
        Node::Tensor(tensor) => tensor.num_bytes() > 0,
        Node::List(items) => items.iter().any(has_content),
        _ => true,
    }
}

pub(super) fn note_training_state(remarks: &mut Remarks, training: Vec<String>, fp8: Vec<String>) {
    remarks.leave_out("optimizer and other training state", training);
    remarks.leave_out("Transformer Engine's FP8 training state", fp8);
}

fn unstack(tensor: &Tensor, place: &Place) -> Result<Tensor> {
    place.axes.iter().try_fold(tensor.clone(), |tensor, &(index, count)| {
        match tensor.shape().first() {
            Some(&found) if found == count => tensor.at(index),
            _ => Err(Error::bad_input(format!(
                "the config disagrees with the weights: it stacks {count} layers or experts in \
                 {tensor}"
            ))
            .with_hint("check that the config is this model's own")),
        }
    })
}

fn join_shards(mut shards: Vec<Tensor>, slot: &Slot, is_gated: bool) -> Result<Tensor> {
    let Some(axis) = slot.parallel_axis().filter(|_| shards.len() > 1) else {
        for copy in &shards[1..] {
            if !same_elements(&shards[0], copy, &Silent)? {
                return Err(Error::bad_input("tensor-parallel ranks hold different copies of it")
                    .with_hint("check that all `mp_rank_*` folders are of one save"));
            }
        }
        return Ok(shards.swap_remove(0));
    };
    if !is_gated {
        return Tensor::concat(axis, shards);
    }
    // Each rank has its own gate rows, then its own up rows.
    let half = |which: u64| {
        shards.iter().map(move |shard| {
            let rows = shard.shape().first().map_or(0, |rows| rows / 2);
            shard.narrow(0, which * rows, rows)
        })
    };
    Tensor::concat(0, half(0).chain(half(1)).collect::<Result<Vec<_>>>()?)
}
