//! Whether the tokenizer that a merge writes fits the merged model.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde_json::Value;
use trainio_core::display::{grouped, names};
use trainio_core::{Error, Result};

use crate::blob::Blob;
use crate::damage::damaged;
use crate::formats::hugging_face::Companion;
use crate::json;

/// A model's companion files, which include its tokenizer, and the number of its embedding rows.
pub(crate) type ModelFiles<'a> = (&'a [Companion], u64);

/// Refuses a tokenizer that has ids beyond the last row of the merged model's embedding.
///
/// Some published models already have such tokens, such as the image token of Gemma 3 1B. A token
/// is therefore allowed if the base's tokenizer has it, with the same id and also without a row.
pub(crate) fn check_fit(base: ModelFiles, merged: ModelFiles) -> Result<()> {
    let mut surplus = tokens_without_rows(merged)?;
    let Some(&last) = surplus.keys().next_back() else { return Ok(()) };
    let known = tokens_without_rows(base)?;
    surplus.retain(|id, token| known.get(id) != Some(token));
    if surplus.is_empty() {
        return Ok(());
    }
    let (num_ids, num_rows) = (grouped(last.saturating_add(1)), grouped(merged.1));
    Err(Error::bad_input(format!(
        "the tokenizer has {num_ids} ids, but the merged model would have {num_rows} rows of \
         embeddings, and none for {}",
        names(surplus.values())
    ))
    .with_hint(
        "save the adapter with `save_embedding_layers=True` and with its tokenizer, or merge it \
         into the resized base; if training used none of these tokens, take the tokenizer's files \
         out of the adapter's folder to keep the base's",
    ))
}

/// The tokens that have no embedding row, by id.
fn tokens_without_rows((files, num_rows): ModelFiles) -> Result<BTreeMap<u64, String>> {
    let mut found = BTreeMap::<u64, String>::new();
    let (mut listed, mut named) = (HashSet::<String>::new(), BTreeSet::<String>::new());
    let mut add = |id: Option<u64>, token: Option<&str>| {
        listed.extend(token.map(str::to_owned));
        if let Some(id) = id.filter(|id| *id >= num_rows) {
            found.insert(id, token.unwrap_or_default().to_owned());
        }
    };
    let has_whole = files.iter().any(|(name, _)| name == "tokenizer.json");
    for (name, file) in files {
        match name.as_str() {
            "tokenizer.json" => {
                let tokenizer = json::read(file)?;
                add_vocabulary(&tokenizer["model"]["vocab"], &mut add);
                for token in tokenizer["added_tokens"].as_array().into_iter().flatten() {
                    add(token["id"].as_u64(), token["content"].as_str());
                }
            }
            "tokenizer_config.json" => {
                let config = json::read(file)?;
                named.extend(special_tokens(&config));
                for (id, token) in config["added_tokens_decoder"].as_object().into_iter().flatten()
                {
                    add(id.parse().ok(), token["content"].as_str());
                }
            }
            "special_tokens_map.json" => named.extend(special_tokens(&json::read(file)?)),
            "added_tokens.json" => add_vocabulary(&json::read(file)?, &mut add),
            // Transformers reads these only if there is no `tokenizer.json`.
            _ if has_whole => {}
            "vocab.json" => add_vocabulary(&json::read(file)?, &mut add),
            "vocab.txt" => {
                let bytes = file.read_all()?;
                let text = String::from_utf8_lossy(&bytes);
                text.lines().zip(0..).for_each(|(token, id)| add(Some(id), Some(token)));
            }
            "tokenizer.model" | "spiece.model" => {
                pieces(file)?.iter().zip(0..).for_each(|(token, id)| add(Some(id), Some(token)));
            }
            _ => {}
        }
    }
    // A special token may be named without being in the vocabulary, as happens after
    // `tokenizer.pad_token = "[PAD]"`. Transformers gives it the next free id.
    let unlisted = named.into_iter().filter(|token| !listed.contains(token));
    found.extend((listed.len() as u64..).zip(unlisted).filter(|(id, _)| *id >= num_rows));
    Ok(found)
}

/// The tokens under keys such as `pad_token` and `additional_special_tokens`.
fn special_tokens(config: &Value) -> Vec<String> {
    let mut tokens: Vec<&Value> = Vec::new();
    for (key, value) in config.as_object().into_iter().flatten() {
        match value {
            _ if key.ends_with("_token") => tokens.push(value),
            Value::Array(items) if key.ends_with("_special_tokens") => tokens.extend(items),
            Value::Object(roles) if key.ends_with("_special_tokens") => {
                tokens.extend(roles.values());
            }
            _ => {}
        }
    }
    let texts = tokens.into_iter().filter_map(|it| it.get("content").unwrap_or(it).as_str());
    texts.filter(|it| !it.is_empty()).map(String::from).collect()
}

/// Calls `add` for each token. `vocabulary` is a dict from token to id, or Unigram's list of tokens
/// with their scores.
fn add_vocabulary(vocabulary: &Value, add: &mut impl FnMut(Option<u64>, Option<&str>)) {
    for (token, id) in vocabulary.as_object().into_iter().flatten() {
        add(id.as_u64(), Some(token));
    }
    for (entry, id) in vocabulary.as_array().into_iter().flatten().zip(0..) {
        add(Some(id), entry[0].as_str());
    }
}

/// The tokens of a SentencePiece model. tiktoken also uses the name `tokenizer.model`, for a text
/// file, and then each line counts as a token.
fn pieces(file: &Blob) -> Result<Vec<String>> {
    #[derive(prost::Message)]
    struct Model {
        #[prost(message, repeated, tag = "1")]
        pieces: Vec<Piece>,
    }
    #[derive(prost::Message)]
    struct Piece {
        #[prost(bytes = "vec", tag = "1")]
        text: Vec<u8>,
    }
    let bytes = file.read_all()?;
    if bytes.first().is_some_and(u8::is_ascii_graphic) {
        return Ok(String::from_utf8_lossy(&bytes).lines().map(Into::into).collect());
    }
    let model: Model = prost::Message::decode(&bytes[..]).map_err(|it| damaged(&file.name, it))?;
    Ok(model.pieces.iter().map(|it| String::from_utf8_lossy(&it.text).into()).collect())
}
