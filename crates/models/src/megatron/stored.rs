//! A saved model's tensors, looked up by [`Rule`] regardless of how Megatron named and sharded
//! them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde_json::json;
use trainio_checkpoint::{Node, Tensor, same_elements};
use trainio_core::{Error, Progress, Result, Silent};
use trainio_store::{Fingerprint, Hasher};

use super::namespace::saved_args;
use crate::hugging_face::{left_over, missing};
use crate::report::Remarks;
use crate::rule::{Address, Rule, Split, check_tensor};
use crate::settings::Object;
use crate::tower::language;

const WRAPPERS: [&str; 3] = ["module.", "model.", language::ROOT];

#[derive(Default)]
pub(crate) struct Stored {
    /// Each key's tensor, or its shards in the order of tensor-parallel ranks.
    shards: BTreeMap<String, Vec<Tensor>>,
    taken: BTreeSet<String>,
    /// The command-line arguments that Megatron-LM saved.
    pub args: Option<Object>,
    pub step: Option<i64>,
    pub is_legacy: bool,
}

impl Stored {
    pub(super) fn with_common(common: &Node) -> Self {
        Self { args: saved_args(common), ..Self::default() }
    }

    pub(super) fn add(&mut self, key: &str, shards: Vec<Tensor>) -> Result<()> {
        match self.shards.insert(canonical(key), shards) {
            None => Ok(()),
            Some(_) => Err(Error::bad_input(format!("`{key}` is there under two spellings"))),
        }
    }

    /// Whether any key has `text` in it.
    pub(crate) fn mentions(&self, text: &str) -> bool {
        self.shards.keys().any(|key| key.contains(text))
    }

    /// Whether any key starts with `prefix`.
    pub(crate) fn has_any(&self, prefix: &str) -> bool {
        self.shards
            .range(prefix.to_owned()..)
            .next()
            .is_some_and(|(key, _)| key.starts_with(prefix))
    }

    fn has(&self, key: &str) -> bool {
        self.shards.contains_key(key)
    }

    /// Removes the tensors whose keys start with `prefix`, and returns those keys.
    pub(crate) fn remove_all(&mut self, prefix: &str) -> Vec<String> {
        self.shards.extract_if(.., |key, _| key.starts_with(prefix)).map(|it| it.0).collect()
    }

    /// Removes each layer's buffer `name`. Fails if it holds anything but ones.
    pub(crate) fn drop_unit_buffer(&mut self, name: &str) -> Result<()> {
        for (key, shards) in self.shards.extract_if(.., |key, _| key.ends_with(name)) {
            for shard in shards {
                if shard.values()?.iter().any(|it| *it != 1.0) {
                    return Err(left_over([key]));
                }
            }
        }
        Ok(())
    }

    /// The number of rows of a matrix that is not stacked by layer. If `is_sharded`, the rows of
    /// all shards are added up.
    pub(crate) fn num_rows(&self, key: &str, is_sharded: bool) -> Option<u64> {
        let shards = self.shards.get(key)?.iter().take(if is_sharded { usize::MAX } else { 1 });
        shards.map(|shard| shard.shape().first().copied()).sum()
    }

    /// Whether these rows of a row-sharded matrix are all zeros.
    pub(crate) fn are_rows_zero(&self, key: &str, rows: Range<u64>) -> Result<bool> {
        let whole = Tensor::concat(0, self.shards.get(key).into_iter().flatten().cloned())?;
        let part = whole.narrow(0, rows.start, rows.end - rows.start)?;
        same_elements(&part, &Tensor::zeros(part.dtype(), part.shape())?, &Silent)
    }

    /// Takes a rule's tensor, with its parts joined. Returns its key too.
    pub(crate) fn take_whole(&mut self, rule: &Rule) -> Result<(String, Tensor)> {
        let mut take = |leaf: &str| {
            let key = || format!("{}{}{leaf}", rule.place.address().prefix, rule.stems[0]);
            self.take(rule, leaf)?.ok_or_else(|| missing(&key()))
        };
        if rule.parts.is_empty() {
            return take(rule.leaf);
        }
        let (mut last_key, mut pieces) = (String::new(), Vec::new());
        for (name, num_rows) in &rule.parts {
            let (key, piece) = take(&format!("{}.{name}", rule.leaf))?;
            check_tensor(&key, &piece, &[&[*num_rows], &rule.shape[1..]].concat())?;
            pieces.push(piece);
            last_key = key;
        }
        let whole = Tensor::concat(0, pieces).map_err(|it| it.at(format!("`{last_key}`")))?;
        Ok((last_key, whole))
    }

    /// Finds a tensor of a rule's module, joins its shards and marks it as taken. `leaf` is the end
    /// of the key after the stem, such as `weight`. Returns the key and the tensor.
    pub(crate) fn take(&mut self, rule: &Rule, leaf: &str) -> Result<Option<(String, Tensor)>> {
        let mut found: Option<(String, Tensor)> = None;
        for address in rule.place.addresses() {
            for stem in &rule.stems {
                let key = canonical(&[&address.prefix, stem, leaf].concat());
                let tensor = self.take_key(&key, &address, rule.split);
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

    fn take_key(&mut self, key: &str, address: &Address, split: Split) -> Result<Option<Tensor>> {
        // Some checkpoints store the gate and up projections under separate keys.
        let halves = ["_w", "_v"].map(|half| format!("{key}{half}"));
        let (keys, split) = match self.has(key) {
            true => (vec![key.to_owned()], split),
            false if halves.iter().all(|half| self.has(half)) => {
                (halves.into(), if split == Split::GatedRows { Split::Rows } else { split })
            }
            false => return Ok(None),
        };
        let mut parts = Vec::new();
        for key in keys {
            let shards = self.shards[&key].iter().map(|shard| unstack(shard, address));
            parts.push(join_shards(shards.collect::<Result<_>>()?, split)?);
            self.taken.insert(key);
        }
        Tensor::concat(0, parts).map(Some)
    }

    /// Drops the last pipeline stage's copy of a tied embedding. Fails if the copy differs from the
    /// embedding.
    pub(crate) fn drop_tied_head(&mut self) -> Result<()> {
        let Some(head) = self.shards.remove("output_layer.weight") else { return Ok(()) };
        let embedding = self.shards.get("embedding.word_embeddings.weight");
        let mut is_same = embedding.is_some_and(|it| it.len() == head.len());
        for (a, b) in embedding.into_iter().flatten().zip(&head) {
            is_same = is_same && same_elements(a, b, &Silent)?;
        }
        is_same.then_some(()).ok_or_else(|| {
            Error::bad_input(
                "the config ties `output_layer.weight` to the embedding, but the two differ",
            )
            .with_hint("check that the config is this model's own")
        })
    }

    /// Fails if a tensor was never taken.
    pub(crate) fn check_all_taken(&self) -> Result<()> {
        let mut rest = self.shards.keys().filter(|key| !self.taken.contains(*key)).peekable();
        if rest.peek().is_some() { Err(left_over(rest)) } else { Ok(()) }
    }

    /// A hash of the content. Where torch has stored checksums, they are used instead of reading
    /// the tensors.
    pub(crate) fn fingerprint(&self, progress: &dyn Progress) -> Result<Fingerprint> {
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

/// The one spelling of a key. An MTP layer's block has had two names.
fn canonical(key: &str) -> String {
    strip_wrappers(key).replace(".mtp_model_layer.", ".transformer_layer.")
}

pub(super) fn strip_wrappers(mut key: &str) -> &str {
    while let Some(rest) = WRAPPERS.iter().find_map(|wrapper| key.strip_prefix(wrapper)) {
        key = rest;
    }
    key
}

/// Whether Transformer Engine's `_extra_state` holds any data, which happens only with FP8.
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

fn unstack(tensor: &Tensor, address: &Address) -> Result<Tensor> {
    address.axes.iter().try_fold(tensor.clone(), |tensor, &(index, count)| {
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

fn join_shards(mut shards: Vec<Tensor>, split: Split) -> Result<Tensor> {
    if split == Split::None || shards.len() == 1 {
        for copy in &shards[1..] {
            if !same_elements(&shards[0], copy, &Silent)? {
                return Err(Error::bad_input("tensor-parallel ranks hold different copies of it")
                    .with_hint("check that all `mp_rank_*` folders are of one save"));
            }
        }
        return Ok(shards.swap_remove(0));
    } else if split != Split::GatedRows {
        return Tensor::concat(usize::from(split == Split::Columns), shards);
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
