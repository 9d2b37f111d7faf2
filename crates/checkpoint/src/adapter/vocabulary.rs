//! The word embedding and the output head, which may be tied and may have been resized.

use std::cmp::Ordering;
use std::collections::HashMap;

use serde_json::Value;
use trainio_core::display::counted;
use trainio_core::{Error, Result};

use crate::{BLOCK_BYTES, Tensor};

pub(super) const HEAD: &str = "lm_head.weight";
const EMBEDDINGS: [&str; 7] = [
    "embed_tokens",
    "wte",
    "word_embeddings",
    "embed_in",
    "tok_embeddings",
    "embeddings",
    "shared",
];

/// The name of the word embedding. If several match, the least deeply nested one is chosen.
pub(super) fn embedding(base: &HashMap<String, Tensor>) -> Option<String> {
    let is_embedding = |name: &&String| {
        let module = name.strip_suffix(".weight").and_then(|it| it.rsplit('.').next());
        module.is_some_and(|it| EMBEDDINGS.contains(&it))
    };
    base.keys().filter(is_embedding).min_by_key(|name| (name.matches('.').count(), *name)).cloned()
}

/// The number of tokens that the model has an embedding for.
pub(super) fn num_rows(base: &HashMap<String, Tensor>, config: &Value) -> Option<u64> {
    let rows = |name: &str| base.get(name)?.shape().first().copied();
    let stated = config["text_config"]["vocab_size"].as_u64().or(config["vocab_size"].as_u64());
    embedding(base).and_then(|name| rows(&name)).or(stated).or_else(|| rows(HEAD))
}

/// Whether an architecture in the model's config has one of `words` in its name.
pub(super) fn is_architecture(config: &Value, words: &[&str]) -> bool {
    let mut names =
        config["architectures"].as_array().into_iter().flatten().filter_map(Value::as_str);
    names.any(|name| words.iter().any(|word| name.contains(word)))
}

/// Whether the bytes are equal. It stops at the first block that differs.
pub(super) fn is_same(a: &Tensor, b: &Tensor) -> Result<bool> {
    if a.identity() == b.identity() || (a.dtype(), a.shape()) != (b.dtype(), b.shape()) {
        return Ok(a.identity() == b.identity());
    }
    let (mut of_a, mut of_b) = (Vec::new(), Vec::new());
    for block in a.region().blocks(BLOCK_BYTES) {
        a.read_to(&block, &mut of_a)?;
        b.read_to(&block, &mut of_b)?;
        if of_a != of_b {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The vocabulary size before and after the merge, if the embedding's number of rows has changed.
///
/// Any other change of shape is an error, and so is a head that was not resized with the embedding.
pub(super) fn resized(
    old: &HashMap<String, Tensor>,
    new: &HashMap<String, Tensor>,
) -> Result<Option<(u64, u64)>> {
    let rows = |tensor: &Tensor| tensor.shape().first().copied();
    let embedding = embedding(old);
    let sizes = embedding.as_ref().and_then(|it| rows(&old[it]).zip(rows(new.get(it)?)));
    let sizes = sizes.filter(|(before, after)| before != after);
    let mut names: Vec<_> = old.keys().collect();
    names.sort();
    for name in names {
        let is_head =
            ["lm_head.", "embed_out.", "cls.predictions."].iter().any(|it| name.contains(it));
        let is_by_token = Some(name) == embedding.as_ref()
            || is_head && !name.contains(".dense.") && !name.contains(".transform.");
        let mut expected = old[name].shape().to_vec();
        if let Some((_, after)) = sizes.filter(|it| is_by_token && rows(&old[name]) == Some(it.0)) {
            expected[0] = after;
        }
        let found = new.get(name).unwrap_or(&old[name]).shape();
        if found != expected {
            let message =
                format!("`{name}` would have the shape {found:?}, and needs {expected:?}");
            return Err(Error::bad_input(message)
                .with_hint("check that this is the model that the adapter was trained on"));
        }
    }
    Ok(sizes)
}

/// Sets a field of the language model's config. A multimodal model keeps that in `text_config`.
pub(super) fn set(config: &mut Value, field: &str, value: impl Into<Value>) {
    let (value, is_nested) = (value.into(), config["text_config"].is_object());
    if is_nested {
        config["text_config"][field] = value.clone();
    }
    if config.is_object() && (!is_nested || value.is_boolean() || !config[field].is_null()) {
        config[field] = value;
    }
}

/// `table` with the row of each of `ids` replaced by its row of `rows`. The table grows if the ids
/// go on from its end without a gap.
pub(super) fn with_rows(table: &Tensor, ids: &[u64], rows: &Tensor) -> Result<Tensor> {
    let (&[len, width], &[count, same]) = (table.shape(), rows.shape()) else {
        return Err(Error::bad_input(format!("rows of {rows} do not fit {table}")));
    };
    if count != ids.len() as u64 || width != same || width == 0 {
        let ids = counted(ids.len() as u64, "id");
        return Err(Error::bad_input(format!(
            "`trainable_token_indices` has {ids}, and rows of {rows} do not fit them or {table}"
        )));
    }
    let (mut sources, mut trained) =
        (Vec::from_iter(0..len), Vec::from_iter(ids.iter().zip(len..)));
    trained.sort();
    for (&id, source) in trained {
        match id.cmp(&(sources.len() as u64)) {
            Ordering::Less => sources[id as usize] = source,
            Ordering::Equal => sources.push(source),
            Ordering::Greater => {
                return Err(Error::bad_input(format!(
                    "`trainable_token_indices` has the id {id}, and nothing holds row {}",
                    sources.len()
                ))
                .with_hint(
                    "save the adapter with `save_embedding_layers=True`, or merge it into the \
                     resized base",
                ));
            }
        }
    }
    Tensor::concat(0, [table.clone(), rows.clone()])?.select_rows(sources.into())
}
