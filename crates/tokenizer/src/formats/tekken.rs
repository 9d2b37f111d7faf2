//! Mistral's `tekken.json`: tiktoken's ranks, with the pattern and the special tokens beside them.
//!
//! The ids are those of the `Tekkenizer` of `mistral-common`. Special tokens come first, and the
//! ranks follow until the vocabulary is full. The sections on images and audio change no id.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use tokenizers::{AddedToken, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer};
use trainio_core::{Error, Result};

use super::{merges_by_rank, split_bytes_by};
use crate::config::Config;
use crate::definition::{Bpe, Definition, Model, char_of_byte};
use crate::files::damaged;
use crate::vocabulary::{Vocabulary, VocabularyBuilder};

/// The default special tokens, for a file that lists none. Versions after 7 must list theirs.
const OLD_SPECIALS: [&str; 20] = [
    "<unk>",
    "<s>",
    "</s>",
    "[INST]",
    "[/INST]",
    "[AVAILABLE_TOOLS]",
    "[/AVAILABLE_TOOLS]",
    "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]",
    "[TOOL_CALLS]",
    "[IMG]",
    "<pad>",
    "[IMG_BREAK]",
    "[IMG_END]",
    "[PREFIX]",
    "[MIDDLE]",
    "[SUFFIX]",
    "[SYSTEM_PROMPT]",
    "[/SYSTEM_PROMPT]",
    "[TOOL_CONTENT]",
];
const OLD_VERSIONS: [&str; 4] = ["v1", "v2", "v3", "v7"];
const ROLES: [(&str, &str); 4] =
    [("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>"), ("pad_token", "<pad>")];
/// Published files reserve 1,000. Each costs memory, though the file need not list it.
const MAX_SPECIALS: usize = 100_000;

#[derive(Deserialize)]
struct File<'a> {
    config: Settings,
    #[serde(borrow)]
    vocab: Vec<Rank<'a>>,
    special_tokens: Option<Vec<Special>>,
}

#[derive(Deserialize)]
struct Settings {
    pattern: String,
    default_vocab_size: usize,
    default_num_special_tokens: usize,
    version: String,
}

#[derive(Deserialize)]
struct Rank<'a> {
    rank: usize,
    #[serde(borrow)]
    token_bytes: Cow<'a, str>,
}

#[derive(Deserialize)]
struct Special {
    rank: usize,
    token_str: String,
}

pub(crate) fn read(text: &str, config: &mut Config) -> Result<Definition> {
    let file: File = serde_json::from_str(text)
        .map_err(|cause| damaged(format!("it is not a whole `tekken.json`: {cause}")))?;
    let (ranks, specials) = (ranks_in_use(&file)?, special_tokens(&file)?);
    let vocabulary = vocabulary(&specials, ranks)?;
    let merges = merges_by_rank(&vocabulary, |id| id.checked_sub(specials.len() as u32));
    let model = Model::Bpe(Bpe { merges, ignore_merges: true, ..Bpe::default() });
    let mut definition = Definition::new(vocabulary, model);
    split_bytes_by(&file.config.pattern, &mut definition).map_err(|_| {
        damaged(format!("its `pattern` is not a regular expression: `{}`", file.config.pattern))
    })?;
    // `mistral-common` never matches special tokens in text.
    definition.splits_special_tokens = true;
    for token in &specials {
        refuse_word(token, &definition)?;
        definition.add(AddedToken::from(token, true))?;
    }
    config.adopt_names_of(&definition);
    for (role, token) in ROLES.into_iter().filter(|(_, token)| definition.is_added(token)) {
        config.default_to(role, token);
    }
    config.default_to("add_bos_token", true);
    Ok(definition)
}

/// Published files have more ranks than their models use.
fn ranks_in_use<'a>(file: &'a File) -> Result<&'a [Rank<'a>]> {
    let Settings { default_vocab_size: size, default_num_special_tokens: num_specials, .. } =
        file.config;
    let ranks = size.checked_sub(num_specials).and_then(|num_ranks| file.vocab.get(..num_ranks));
    ranks.filter(|ranks| ranks.len() >= 256).ok_or_else(|| {
        damaged(format!(
            "its `default_vocab_size` of {size} must be {num_specials} special tokens and at \
             least 256 of the {} tokens in `vocab`",
            file.vocab.len()
        ))
    })
}

/// Every special token, by id. Those that the file only reserves are named after their ids.
fn special_tokens(file: &File) -> Result<Vec<String>> {
    let Settings { version, default_num_special_tokens: number, .. } = &file.config;
    let mut tokens: Vec<String> = match &file.special_tokens {
        Some(listed) => {
            if let Some((index, it)) = listed.iter().enumerate().find(|(at, it)| it.rank != *at) {
                return Err(out_of_order("special_tokens", index, it.rank));
            }
            listed.iter().map(|it| it.token_str.clone()).collect()
        }
        None if OLD_VERSIONS.contains(&version.as_str()) => OLD_SPECIALS.map(Into::into).into(),
        None => {
            return Err(damaged(format!(
                "it has no `special_tokens`, which a file of version `{version}` must list"
            )));
        }
    };
    if !(tokens.len()..=MAX_SPECIALS).contains(number) {
        return Err(damaged(format!(
            "its `default_num_special_tokens` is {number}, and must be {} to {MAX_SPECIALS}",
            tokens.len()
        )));
    }
    tokens.extend((tokens.len()..*number).map(|id| format!("<SPECIAL_{id}>")));
    Ok(tokens)
}

fn vocabulary(specials: &[String], ranks: &[Rank]) -> Result<Vocabulary> {
    let mut tokens = VocabularyBuilder::default();
    specials.iter().zip(0..).for_each(|(token, id)| tokens.push(token, id));
    let (mut bytes, mut spelled) = (Vec::new(), String::new());
    for (index, Rank { rank, token_bytes }) in ranks.iter().enumerate() {
        if *rank != index {
            return Err(out_of_order("vocab", index, *rank));
        }
        bytes.clear();
        if STANDARD.decode_vec(&**token_bytes, &mut bytes).is_err() || bytes.is_empty() {
            return Err(damaged(format!("the `token_bytes` of rank {rank} are no Base64 token")));
        }
        if u8::try_from(index).is_ok_and(|byte| bytes != [byte]) {
            return Err(damaged(format!("the token of rank {rank} must be the byte {rank}")));
        }
        spelled.clear();
        spelled.extend(bytes.iter().copied().map(char_of_byte));
        tokens.push(&spelled, (specials.len() + index) as u32);
    }
    let vocabulary = tokens.finish()?;
    if vocabulary.num_distinct() != vocabulary.num_ids() {
        let repeated = vocabulary.iter().find(|&(token, id)| vocabulary.id(token) != Some(id));
        let (token, _) = repeated.unwrap_or_default();
        return Err(damaged(format!("it has the token `{token}` twice")));
    }
    Ok(vocabulary)
}

fn out_of_order(list: &str, index: usize, rank: usize) -> Error {
    damaged(format!("`{list}` has rank {rank} where rank {index} belongs"))
}

/// Refuses a special token that the pattern leaves as one word. A word that is in the vocabulary
/// always becomes that token, so ordinary text could produce the special token.
fn refuse_word(token: &str, definition: &Definition) -> Result<()> {
    let mut words = PreTokenizedString::from(token);
    let is_split = definition.pre_tokenizer.iter().all(|it| it.pre_tokenize(&mut words).is_ok());
    if is_split && words.get_splits(OffsetReferential::Original, OffsetType::Byte).len() > 1 {
        return Ok(());
    }
    Err(Error::unsupported(format!("its special token `{token}` could be a word of ordinary text"))
        .with_hint("rename the token to a form such as `[NAME]`"))
}
