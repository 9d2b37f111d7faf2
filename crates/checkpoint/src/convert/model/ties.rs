//! Drops the copies of tensors that transformers ties when it loads a model.
//!
//! Sharded saves store a tie as two tensors, so ties are told by their values. A tie that the user
//! made elsewhere in the model stays as two copies, because transformers would not make it again.

use serde_json::Value;
use trainio_core::{Progress, Result, Unit};

use super::text_config;
use crate::tree::Named;
use crate::{Tensor, same_elements};

const SETTING: &str = "tie_word_embeddings";
/// The modules that embed tokens. If a model has several, the earliest here is the stored one.
const EMBEDDINGS: [&str; 9] = [
    "shared",
    "embed_tokens",
    "wte",
    "word_embeddings",
    "tok_embeddings",
    "embed_in",
    "embeddings",
    "embedding",
    "tokens_embed",
];
const HEADS: [&str; 11] = [
    "lm_head.weight",
    "lm_head.decoder.weight",
    "cls.predictions.decoder.weight",
    "decoder.weight",
    "embed_out.weight",
    "proj_out.weight",
    "vocab_projector.weight",
    "output_projection.weight",
    "generator_lm_head.weight",
    "pred_layer.proj.weight",
    "predictions.decoder.weight",
];

fn embedding_rank(name: &str) -> Option<usize> {
    let module = name.strip_suffix(".weight")?.rsplit('.').next()?;
    EMBEDDINGS.iter().position(|it| *it == module)
}

pub(super) fn is_embedding(name: &str) -> bool {
    embedding_rank(name).is_some()
}

/// The language model's word embedding.
pub(super) fn embedding(tensors: &[(String, Tensor)]) -> Option<&(String, Tensor)> {
    let is_of_text = |name: &str| name.contains("language_model.") || name.contains("decoder.");
    let ranked = tensors.iter().filter_map(|it| Some((embedding_rank(&it.0)?, it)));
    ranked.min_by_key(|(rank, it)| (*rank, !is_of_text(&it.0), it.0.len())).map(|it| it.1)
}

pub(super) fn head(tensors: &[(String, Tensor)]) -> Option<&(String, Tensor)> {
    tensors.iter().find(|it| HEADS.contains(&it.0.as_str()))
}

/// What the config says about tying the head to the embedding.
pub(super) fn setting(config: &Value) -> Option<bool> {
    config[SETTING].as_bool().or(text_config(config)[SETTING].as_bool())
}

/// If the config ties a head that has other values, this unties it there and returns a note.
pub(super) fn store_once(
    tensors: &mut Named<Tensor>,
    config: &mut Value,
    progress: &dyn Progress,
) -> Result<Option<String>> {
    let Some((name, embedding)) =
        embedding(tensors).cloned().filter(|_| setting(config) != Some(false))
    else {
        return Ok(None);
    };
    let is_same = |a: &Tensor, b: &Tensor| {
        if a.identity() != b.identity() {
            progress.begin("comparing tied weights", Some(a.num_bytes()), Unit::Bytes);
        }
        same_elements(a, b, progress)
    };
    let mut copies = Vec::new();
    if let Some((head, tensor)) = head(tensors) {
        if !is_same(tensor, &embedding)? {
            let was_tied = setting(config).is_some();
            set(config, false);
            let note = format!("`{head}` differs from `{name}`, so `{SETTING}` is false");
            return Ok(was_tied.then_some(note));
        } else if setting(config).is_none() {
            set(config, true);
        }
        copies.push(head.clone());
    }
    for (other, tensor) in tensors.iter() {
        let original = match other.strip_suffix(".decoder.bias") {
            Some(head) => tensors.iter().find(|it| it.0 == format!("{head}.bias")).map(|it| &it.1),
            None => (name.ends_with("shared.weight")
                && other.ends_with("coder.embed_tokens.weight"))
            .then_some(&embedding),
        };
        if original.map(|it| is_same(tensor, it)).transpose()? == Some(true) {
            copies.push(other.clone());
        }
    }
    tensors.retain(|(name, _)| !copies.contains(name));
    Ok(None)
}

fn set(config: &mut Value, is_tied: bool) {
    config[SETTING] = is_tied.into();
    if let Some(inner) = config.get_mut("text_config").and_then(|it| it.get_mut(SETTING)) {
        *inner = is_tied.into();
    }
}
