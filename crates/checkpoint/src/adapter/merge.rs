//! Matches an adapter's tensors with a model's, and merges them. The merged model computes what
//! PEFT computes with the adapter loaded.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use serde_json::Value;
use trainio_core::display::{grouped, names};
use trainio_core::{Error, Result};

use super::changes::{self, Change, Changes};
use super::experts::Batches;
use super::low_rank::quantised;
use super::names::Prefixes;
use super::stored::Stored;
use super::vocabulary::{self, HEAD, is_architecture, is_same};
use super::{Peft, classifier};
use crate::{CastRule, Node, Tensor};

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

pub(crate) fn merge(adapter: &Peft, base: &Base) -> Result<Merged> {
    if [base.config, &base.config["text_config"]]
        .iter()
        .any(|it| !it["quantization_config"].is_null())
    {
        return Err(quantised("`quantization_config` in the model's config"));
    }
    let stored = Stored::new(base.config, base.root.tensors()?)?;
    let (mut old, mut config) = (stored.tensors(), base.config.clone());
    let classifier = classifier::attach(adapter, &mut old, &mut config)?;
    let (embedding, has_head) = (vocabulary::embedding(&old), old.contains_key(HEAD));
    let ties = [&config, &config["text_config"]].map(|it| it["tie_word_embeddings"].as_bool());
    let may_be_tied = ties[0].or(ties[1]) != Some(false) || !has_head && ties[1] == Some(true);
    let task = adapter.config.task_type.as_deref();
    let is_multimodal = config["text_config"].is_object()
        && config["text_config"]["is_encoder_decoder"] != true
        && is_architecture(&config, &["ConditionalGeneration"])
        && embedding.as_ref().is_some_and(|it| it.starts_with("model."));
    let is_causal = config["is_encoder_decoder"] != true
        && !old.contains_key("cls.predictions.bias")
        && (task == Some("CAUSAL_LM")
            || is_multimodal
            || is_architecture(&config, &["CausalLM", "LMHead"]));
    if let Some(embedding) = embedding.as_ref().filter(|_| may_be_tied && is_causal && !has_head) {
        old.insert(HEAD.into(), old[embedding].clone());
    }
    let (mut changes, prefixes) = changes::find(adapter, &old, (&stored.names, &config))?;

    // This ends up as the embedding's name only if the head is tied to the embedding and the
    // adapter changes one of them.
    let mut tied = embedding.filter(|it| changes.contains_key(it) || changes.contains_key(HEAD));
    // PEFT's `ensure_weight_tying` only applies to modules named `lm_head` or `embed_tokens`.
    let is_kept_tied = adapter.config.ensure_weight_tying
        && (changes.contains_key(HEAD)
            || tied.as_ref().is_some_and(|it| it.ends_with("embed_tokens.weight")));
    let mut notes = [&adapter.notes[..], &classifier.notes].concat();
    if let Some(embedding) = &tied {
        let has_other_head =
            is_architecture(&config, &["MaskedLM", "PreTraining", "Generation", "LMHead"]);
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
    let (mut new, batches) = (HashMap::new(), Batches::default());
    for (name, change) in &changes {
        // A tied head that the checkpoint does not store is cast like its embedding.
        let source = tied.as_ref().filter(|_| name == HEAD && !has_head).unwrap_or(name);
        let own = old[name].dtype();
        let dtype = base.cast.map_or(own, |rule| rule.dtype_of(stored.origin(source), own));
        let tensor = change.apply(&old[name], dtype, base, &batches);
        new.insert(name.clone(), tensor.map_err(|it| it.at(format!("`{name}`")))?);
    }

    let resized = vocabulary::resized(&old, &new)?;
    let num_rows = resized.or(vocabulary::num_rows(&old, base.config).map(|it| (it, it)));
    if let Some((before, after)) = resized {
        vocabulary::set(&mut config, "vocab_size", after);
        notes.push(format!("`vocab_size` goes from {} to {}", grouped(before), grouped(after)));
    }
    notes.extend(unchanged_targets(adapter, (&old, &new), &stored, &prefixes));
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
    let is_bare = is_head_added && prefixes.of_base.is_empty();
    let body = if is_bare { prefixes.of_adapter.as_str() } else { "" };
    let changed = stored.store(&new, base.num_overflows)?;
    let is_removed = |name: &str| classifier.removed.iter().any(|it| stored.origin(it) == name);
    let leaves =
        base.root.leaves().into_iter().filter(|it| !is_removed(&it.0)).map(|(name, leaf)| {
            let leaf = changed.get(&name).cloned().map_or_else(|| leaf.clone(), Node::Tensor);
            (format!("{body}{name}"), leaf)
        });
    let head = tied.filter(|_| is_head_added).map(|it| (stored.new_name(HEAD, &it), HEAD));
    let added = classifier.added.iter().map(|it| (it.clone(), it.as_str())).chain(head);
    let added = added.map(|(name, own)| (name, Node::Tensor(new[own].clone())));
    Ok(Merged {
        root: Node::dict(leaves.chain(added)),
        prefix: body.into(),
        num_rows,
        config,
        notes,
    })
}

/// A note on the weights that the config selects, and that the adapter has no update for.
fn unchanged_targets(
    adapter: &Peft,
    (old, new): (&HashMap<String, Tensor>, &HashMap<String, Tensor>),
    stored: &Stored,
    prefixes: &Prefixes,
) -> Option<String> {
    // An adapter from before transformers 5 updates the parts of fused tensors.
    let has_parts = new.keys().any(|it| stored.is_part(it));
    let is_left = |name: &&String| {
        let is_target =
            name.strip_suffix(".weight").is_some_and(|it| adapter.config.is_listed_target(it))
                || adapter.config.is_target_parameter(name);
        // Transformers does not load the layers of multi-token prediction.
        let was_in_model = name.starts_with(&prefixes.of_base)
            && !name.starts_with("mtp.")
            && (has_parts || !stored.is_part(name));
        is_target && was_in_model && !new.contains_key(*name)
    };
    let left: BTreeSet<_> = old.keys().filter(is_left).collect();
    (!left.is_empty()).then(|| {
        format!("the adapter's config targets these, but it has nothing for them: {}", names(left))
    })
}

/// Applies to both the embedding and its tied head the changes that PEFT would apply to both.
fn share(changes: &mut Changes, embedding: &str, is_kept_tied: bool) {
    let [of_embedding, of_head] =
        [embedding, HEAD].map(|it| changes.remove(it).unwrap_or_default());
    let shared = of_embedding.shared.clone().or(of_head.shared.clone());
    // A head with a trained copy has left the tie.
    let tokens = of_embedding.tokens.clone().filter(|_| of_head.copy.is_none());
    let of_head = Change { tokens: of_head.tokens.or(tokens), ..of_head };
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
