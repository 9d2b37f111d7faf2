//! Matches an adapter's tensors with a model's, and merges them. The merged model computes what
//! PEFT computes with the adapter loaded.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use serde_json::Value;
use trainio_core::display::{counted, grouped, names};
use trainio_core::{Error, Result};

use super::Peft;
use super::low_rank::quantised;
use super::names::Prefixes;
use super::peft::Update;
use super::vocabulary::{self, HEAD, is_architecture, is_same};
use crate::{CastRule, Dtype, Node, Tensor};

/// Model types whose linear layers, except the head, store their weights as `[in, out]`.
const TRANSPOSED_TYPES: [&str; 4] = ["gpt2", "openai-gpt", "imagegpt", "decision_transformer"];
const TRANSPOSED_LAYERS: [&str; 4] = ["c_attn", "q_attn", "c_proj", "c_fc"];

pub(crate) struct Base<'a> {
    pub root: &'a Node,
    /// Its `config.json`, or null.
    pub config: &'a Value,
    /// The requested cast, if any. Merged tensors are rounded once, directly to their new dtype.
    pub cast: Option<&'a CastRule>,
    pub num_overflows: &'a Arc<AtomicU64>,
}

pub(crate) struct Merged {
    /// The merged model, as a flat dict with dotted names.
    pub root: Node,
    /// The prefix that the merge added to every name of the base model, such as `transformer.`.
    pub prefix: String,
    /// The number of rows in the word embedding before and after the merge, if it is known.
    pub num_rows: Option<(u64, u64)>,
    pub config: Value,
    pub notes: Vec<String>,
}

/// What happens to one tensor of the base.
#[derive(Clone, Default)]
struct Change {
    /// A replacement for this tensor and for any tensor that is tied to it.
    shared: Option<Tensor>,
    copy: Option<Tensor>,
    update: Option<Update>,
    /// The bias that `lora_bias` adds to this one, and the scale to multiply it by.
    addition: Option<(Tensor, f64)>,
}

pub(crate) fn merge(adapter: &Peft, base: &Base) -> Result<Merged> {
    if !base.config["quantization_config"].is_null() {
        return Err(quantised("`quantization_config` in the model's config"));
    }
    let mut old: HashMap<_, _> = base.root.tensors()?.into_iter().collect();
    let (embedding, has_head) = (vocabulary::embedding(&old), old.contains_key(HEAD));
    let may_be_tied = base.config["tie_word_embeddings"] != false;
    let task = adapter.config.task_type.as_deref();
    let is_causal = base.config["is_encoder_decoder"] != true
        && !old.contains_key("cls.predictions.bias")
        && (task == Some("CAUSAL_LM") || is_architecture(base.config, &["CausalLM", "LMHead"]));
    if let Some(embedding) = embedding.as_ref().filter(|_| may_be_tied && is_causal && !has_head) {
        old.insert(HEAD.into(), old[embedding].clone());
    }
    let (mut changes, prefixes) = match_tensors(adapter, &old)?;

    // This ends up as the embedding's name only if the head is tied to the embedding and the
    // adapter changes one of them.
    let mut tied = embedding.filter(|it| changes.contains_key(it) || changes.contains_key(HEAD));
    // PEFT's `ensure_weight_tying` only applies to modules named `lm_head` or `embed_tokens`.
    let is_kept_tied = adapter.config.ensure_weight_tying
        && (changes.contains_key(HEAD)
            || tied.as_ref().is_some_and(|it| it.ends_with("embed_tokens.weight")));
    let mut notes = Vec::new();
    if let Some(embedding) = &tied {
        let has_other_head =
            is_architecture(base.config, &["MaskedLM", "PreTraining", "Generation", "LMHead"]);
        let is_head_in_use = matches!(task, None | Some("CAUSAL_LM" | "SEQ_2_SEQ_LM"))
            && prefixes.of_base.is_empty();
        let is_untied =
            changes.get(embedding).is_some_and(|it| it.copy.is_some() || it.update.is_some());
        let moves_head = may_be_tied && !is_causal && has_other_head && is_untied && !is_kept_tied;
        if moves_head && !is_head_in_use {
            notes.push(format!("the head is tied to `{embedding}`, and so changes with it"));
        }
        if moves_head && is_head_in_use {
            return Err(Error::unsupported(format!(
                "it changes `{embedding}` but not the head that is tied to it, and only causal \
                 language models can be untied"
            ))
            .with_hint("merge it with PEFT, into a model loaded with tie_word_embeddings=False"));
        } else if !(may_be_tied && old.contains_key(HEAD) && is_same(&old[embedding], &old[HEAD])?)
        {
            tied = None;
        }
    }
    if let Some(embedding) = &tied {
        share(&mut changes, embedding, is_kept_tied);
    }
    let mut new = HashMap::new();
    for (name, change) in &changes {
        // A tied head that the checkpoint does not store is cast like its embedding.
        let stored = tied.as_ref().filter(|_| name == HEAD && !has_head).unwrap_or(name);
        let own = old[name].dtype();
        let dtype = base.cast.map_or(own, |rule| rule.dtype_of(stored, own));
        let tensor = change.apply((name, &old[name]), dtype, adapter, base);
        new.insert(name.clone(), tensor.map_err(|it| it.at(format!("`{name}`")))?);
    }

    let mut config = base.config.clone();
    let resized = vocabulary::resized(&old, &new)?;
    let num_rows = resized.or(vocabulary::num_rows(&old, base.config).map(|it| (it, it)));
    if let Some((before, after)) = resized {
        vocabulary::set(&mut config, "vocab_size", after);
        notes.push(format!("`vocab_size` goes from {} to {}", grouped(before), grouped(after)));
    }
    let is_left = |name: &&String| {
        !new.contains_key(*name)
            && name.strip_suffix(".weight").is_some_and(|it| adapter.config.is_listed_target(it))
    };
    let left: BTreeSet<_> = old.keys().filter(is_left).collect();
    if !left.is_empty() {
        notes.push(format!(
            "`target_modules` names these, but the adapter has nothing for them: {}",
            names(left)
        ));
    }
    let mut is_head_added = false;
    match &tied {
        Some(embedding) if is_same(&new[embedding], &new[HEAD])? => {
            new.insert(HEAD.into(), new[embedding].clone());
        }
        Some(embedding) => {
            vocabulary::set(&mut config, "tie_word_embeddings", false);
            notes.push(format!(
                "`{HEAD}` now differs from `{embedding}`, so `tie_word_embeddings` is false"
            ));
            is_head_added = !has_head;
        }
        None => {}
    }
    // Once a head is added, the checkpoint is that of the full model, so the backbone's tensors
    // need the backbone's prefix, such as `transformer.`.
    let body = if is_head_added { prefixes.of_adapter.as_str() } else { "" };
    let leaves = base.root.leaves().into_iter().map(|(name, leaf)| {
        (
            format!("{body}{name}"),
            new.get(&name).cloned().map_or_else(|| leaf.clone(), Node::Tensor),
        )
    });
    let head = is_head_added.then(|| (HEAD.to_owned(), Node::Tensor(new[HEAD].clone())));
    Ok(Merged {
        root: Node::dict(leaves.chain(head)),
        prefix: body.into(),
        num_rows,
        config,
        notes,
    })
}

/// Finds the change to each tensor of the base. Fails if an adapter tensor matches none of them.
fn match_tensors(
    adapter: &Peft,
    old: &HashMap<String, Tensor>,
) -> Result<(BTreeMap<String, Change>, Prefixes)> {
    let weights = adapter.updates.keys().map(|module| format!("{module}.weight"));
    let wanted: Vec<_> =
        weights.chain(adapter.replacements.iter().map(|it| it.name.clone())).collect();
    let prefixes = Prefixes::best(&wanted, old);
    let (mut changes, mut unmatched) = (BTreeMap::<String, Change>::new(), Vec::new());
    let mut change =
        |name: &str, key: &str, edit: &dyn Fn(&mut Change)| match prefixes.find(name, old) {
            Some(name) => edit(changes.entry(name).or_default()),
            None => unmatched.push(key.to_owned()),
        };
    for (module, update) in &adapter.updates {
        change(&format!("{module}.weight"), &update.key, &|it| it.update = Some(update.clone()));
        if let Some(bias) = &update.bias {
            let (key, scale) =
                (update.key.replace("lora_A.weight", "lora_B.bias"), update.low_rank.scale);
            change(&format!("{module}.bias"), &key, &|it| {
                it.addition = Some((bias.clone(), scale))
            });
        }
    }
    for new in &adapter.replacements {
        change(&new.name, &new.key, &|it| {
            *(if new.is_copy { &mut it.copy } else { &mut it.shared }) = Some(new.tensor.clone());
        });
    }
    if unmatched.is_empty() {
        return Ok((changes, prefixes));
    }
    let count = counted(unmatched.len() as u64, "tensor");
    Err(Error::bad_input(format!("the model has no place for {count}: {}", names(unmatched))).with_hint(
        "check that this is the model that the adapter was trained on, saved with the same head",
    ))
}

/// Applies to both the embedding and its tied head the changes that PEFT would apply to both.
fn share(changes: &mut BTreeMap<String, Change>, embedding: &str, is_kept_tied: bool) {
    let [of_embedding, of_head] =
        [embedding, HEAD].map(|it| changes.remove(it).unwrap_or_default());
    let shared = of_embedding.shared.clone().or(of_head.shared.clone());
    let of_head = match is_kept_tied {
        true => Change {
            copy: of_head.copy.or(of_embedding.copy.clone()),
            update: of_head.update.or(of_embedding.update.clone()),
            ..of_head
        },
        false => of_head,
    };
    changes.insert(HEAD.into(), Change { shared: shared.clone(), ..of_head });
    changes.insert(embedding.into(), Change { shared, ..of_embedding });
}

impl Change {
    fn apply(
        &self,
        (name, old): (&str, &Tensor),
        dtype: Dtype,
        adapter: &Peft,
        base: &Base,
    ) -> Result<Tensor> {
        let start = self.copy.as_ref().or(self.shared.as_ref()).unwrap_or(old);
        if let Some(update) = &self.update {
            let is_transposed = is_transposed(name, update, start, adapter, base.config);
            return update.low_rank.merge(start, is_transposed, dtype, base.num_overflows);
        }
        let value = match &self.addition {
            Some((bias, _)) if bias.shape() != start.shape() => {
                return Err(Error::bad_input(format!("a bias of {bias} does not fit {start}")));
            }
            Some((bias, scale)) => {
                let pairs = start.values()?.into_iter().zip(bias.values()?);
                let sums = pairs.flat_map(|(old, new)| (old + scale * new).to_le_bytes());
                Tensor::from_bytes(Dtype::F64, start.shape(), sums.collect::<Vec<_>>())?
            }
            None => start.clone(),
        };
        if value.dtype() == dtype { Ok(value) } else { value.cast(dtype, base.num_overflows) }
    }
}

/// Whether the weight is stored as `[in, out]`. `fan_in_fan_out` alone is unreliable: PEFT decides
/// by each layer's class, and saves the value that it used for the last layer.
fn is_transposed(
    name: &str,
    update: &Update,
    weight: &Tensor,
    adapter: &Peft,
    config: &Value,
) -> bool {
    let layer = name.rsplit('.').nth(1).unwrap_or_default();
    if update.is_embedding {
        true
    } else if config["model_type"].as_str().is_some_and(|it| TRANSPOSED_TYPES.contains(&it)) {
        TRANSPOSED_LAYERS.contains(&layer)
    } else {
        let fits = update.low_rank.shape(true).is_some_and(|it| it == weight.shape());
        adapter.config.fan_in_fan_out && fits
    }
}
