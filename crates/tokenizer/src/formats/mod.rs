//! Each kind of vocabulary file, read into a [`Definition`].

pub(crate) mod json;
pub(crate) mod plain;
mod score;
pub(crate) mod sentencepiece;
pub(crate) mod tekken;
pub(crate) mod tiktoken;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use trainio_core::{Error, Result};

use crate::config::Config;
use crate::definition::{Definition, Merge};
use crate::files::{self, Files, damaged};
use crate::special::{Family, SpecialTokens};
use crate::vocabulary::Vocabulary;

const SAVE_IT: &str =
    "load it with transformers' `AutoTokenizer`, and call `save_pretrained` to write one";

/// Reads the best vocabulary among `files`. Some formats also set the tokenizer's family in
/// `config`.
pub(crate) fn read(files: &Files, config: &mut Config) -> Result<Definition> {
    if files.has(files::TOKENIZER_JSON) {
        json::read(files.text(files::TOKENIZER_JSON)?, config.flag("exact_scores") == Some(true))
    } else if files.has(files::VOCAB_JSON) {
        settle_family(config, &[Family::Gpt2, Family::GptNeoX, Family::Qwen2, Family::Roberta])?;
        plain::bpe(files.text(files::VOCAB_JSON)?, files.text(files::MERGES)?, config)
    } else if files.has(files::VOCAB_TXT) {
        settle_family(config, &[Family::Bert])?;
        plain::wordpiece(files.text(files::VOCAB_TXT)?, config.flag("do_lower_case"), config)
    } else if files.has(files::TEKKEN) {
        tekken::read(files.text(files::TEKKEN)?, config)
    } else if sentencepiece::is_model(files.bytes(files::MODEL)?) {
        if let Some(class) = &config.class {
            return Err(needs_class(class).with_hint(format!(
                "{SAVE_IT}; or name the `.model` file itself, for the ids of SentencePiece"
            )));
        }
        sentencepiece::read(files.bytes(files::MODEL)?, config)
    } else {
        tiktoken::read(files.text(files::MODEL)?, &config.tiktoken_options()?)
    }
}

/// Sets or checks the family for `vocab.json` and `vocab.txt`. These files hold no pipeline, so
/// only the tokenizer's class says how text is split.
fn settle_family(config: &mut Config, known: &[Family]) -> Result<()> {
    match &config.class {
        None => config.family = Some(known[0]),
        Some(_) if config.family.is_some_and(|family| known.contains(&family)) => {}
        Some(class) => return Err(needs_class(class).with_hint(SAVE_IT)),
    }
    Ok(())
}

fn needs_class(class: &str) -> Error {
    Error::unsupported(format!(
        "there is no `tokenizer.json`, and only the code of `{class}` knows how to use the \
         other files"
    ))
}

/// The ids to add before and after a text, for formats that have no post-processor.
pub(crate) fn wrapping_by_class(config: &Config, specials: &SpecialTokens) -> (Vec<u32>, Vec<u32>) {
    let (before, after) = match config.family {
        Some(Family::Bert | Family::Roberta) => (&specials.cls, &specials.sep),
        _ => {
            let adds_bos = config.flag("add_bos_token").unwrap_or(false);
            let adds_eos = config.flag("add_eos_token").unwrap_or(false);
            (
                if adds_bos { &specials.bos } else { &None },
                if adds_eos { &specials.eos } else { &None },
            )
        }
    };
    (before.iter().map(|it| it.id).collect(), after.iter().map(|it| it.id).collect())
}

/// A stage of the reference's pipeline, from its form in `tokenizer.json`.
fn stage<T: DeserializeOwned>(value: Value) -> Result<Option<T>> {
    // Some stages borrow strings while they are read, which a `Value` cannot lend.
    serde_json::from_str(&value.to_string())
        .map_err(|cause| damaged(format!("a stage of the pipeline cannot be read: {cause}")))
}

/// Makes `definition` a byte-level one whose words are the matches of `pattern`.
fn split_bytes_by(pattern: &str, definition: &mut Definition) -> Result<()> {
    let bytes = ByteLevel::new(false, true, false);
    let split = json!({
        "type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false
    });
    definition.pre_tokenizer = stage(json!({"type": "Sequence", "pretokenizers": [split, bytes]}))?;
    definition.decoder = Some(bytes.into());
    Ok(())
}

/// Derives the merges of a vocabulary that lists none. Any two tokens whose concatenation is a
/// third token merge, at the rank of that third token. Tokens without a rank are never merged.
fn merges_by_rank(vocabulary: &Vocabulary, rank_of: impl Fn(u32) -> Option<u32>) -> Vec<Merge> {
    let id = |token: &str| vocabulary.id(token).filter(|&id| rank_of(id).is_some());
    const LONG_BYTES: usize = 256;
    let lengths = vocabulary.iter().map(|(token, _)| token.len()).filter(|&it| it >= LONG_BYTES);
    let (lengths, mut merges) = (std::collections::HashSet::<_>::from_iter(lengths), Vec::new());
    for (token, merged) in vocabulary.iter() {
        let Some(rank) = rank_of(merged) else { continue };
        // A lookup takes as long as its key, so a very long token is not cut where no token fits.
        let fits = |&(at, _): &(usize, char)| {
            token.len() < LONG_BYTES
                || [at, token.len() - at].iter().all(|it| lengths.contains(it) || *it < LONG_BYTES)
        };
        merges.extend(token.char_indices().skip(1).filter(fits).filter_map(|(at, _)| {
            Some(Merge { left: id(&token[..at])?, right: id(&token[at..])?, merged, rank })
        }));
    }
    merges
}
