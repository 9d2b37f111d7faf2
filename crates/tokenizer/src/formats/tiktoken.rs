//! tiktoken's rank files: lines of Base64 and rank, or Megatron's JSON list of the same.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use tokenizers::AddedToken;
use tokenizers::normalizers::NFC;
use trainio_core::{Error, Result};

use super::{merges_by_rank, split_bytes_by};
use crate::definition::{Bpe, Definition, Model, char_of_byte};
use crate::files::damaged;
use crate::patterns;
use crate::vocabulary::{MAX_TOKENS, VocabularyBuilder};

const MEGATRON_SPECIALS: [&str; 7] = ["<unk>", "<s>", "</s>", "<mask>", "<pad>", "<cls>", "<sep>"];
const END: &str = "<|endoftext|>";

/// The settings that a tiktoken file does not contain. The names follow Megatron's flags.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TiktokenOptions {
    /// How text is split: `v1` or `v2` (Megatron's), `gpt2`, `cl100k`, `llama3`, `qwen`, `o200k`,
    /// or a regular expression. By default `v2` for JSON, else that of a well-known file.
    pub pattern: Option<String>,
    /// Keeps only so many ids, special tokens included. For JSON the default is 131,072.
    pub vocab_size: Option<u32>,
    /// How many ids are reserved for special tokens. For JSON the default is 1,000.
    pub num_special_tokens: Option<u32>,
    /// The first special tokens. They come before the ranks in JSON, and after them otherwise.
    pub special_tokens: Option<Vec<String>>,
}

/// A published file, recognised by its number of ranks.
struct Known {
    pattern: &'static str,
    /// Special tokens by their distance from the last rank.
    specials: &'static [(usize, &'static str)],
    num_specials: usize,
}

fn known(num_ranks: usize) -> Option<Known> {
    let (pattern, specials, num_specials): (_, &[_], _) = match num_ranks {
        50_256 => ("gpt2", &[(0, END)], 1),
        100_256 => (
            "cl100k",
            &[
                (1, END),
                (2, "<|fim_prefix|>"),
                (3, "<|fim_middle|>"),
                (4, "<|fim_suffix|>"),
                (20, "<|endofprompt|>"),
            ],
            21,
        ),
        128_000 => (
            "llama3",
            &[
                (0, "<|begin_of_text|>"),
                (1, "<|end_of_text|>"),
                (6, "<|start_header_id|>"),
                (7, "<|end_header_id|>"),
                (9, "<|eot_id|>"),
            ],
            256,
        ),
        151_643 => ("qwen", &[(0, END), (1, "<|im_start|>"), (2, "<|im_end|>")], 208),
        199_998 => ("o200k", &[(1, END), (20, "<|endofprompt|>")], 21),
        _ => return None,
    };
    Some(Known { pattern, specials, num_specials })
}

pub(crate) fn read(text: &str, options: &TiktokenOptions) -> Result<Definition> {
    let is_json = text.trim_start().starts_with('[');
    let mut ranks = if is_json { json_ranks(text)? } else { line_ranks(text)? };
    let known = known(ranks.len()).filter(|_| !is_json);
    let pattern = options.pattern.as_deref().or(known.as_ref().map(|known| known.pattern));
    let pattern = pattern.or(is_json.then_some("v2")).ok_or_else(|| {
        Error::unsupported(
            "a tiktoken file does not say how text is split, and this one is not well known",
        )
        .with_hint("name its pattern, or use the model's `tokenizer.json`")
    })?;
    let specials = special_tokens(options, is_json, known)?;
    if let Some(size) = options.vocab_size.or(is_json.then_some(1 << 17)) {
        let num_ranks = (size as usize).saturating_sub(specials.len());
        if num_ranks < 256 || (num_ranks > ranks.len() && options.vocab_size.is_some()) {
            return Err(Error::usage(format!(
                "a vocabulary of {size} does not fit {} special tokens and 256 to {} ranks",
                specials.len(),
                ranks.len()
            )));
        }
        ranks.truncate(num_ranks);
    }
    let (first_rank, first_special) = if is_json { (specials.len(), 0) } else { (0, ranks.len()) };
    let mut tokens = VocabularyBuilder::default();
    ranks.iter().zip(first_rank as u32..).for_each(|(token, id)| tokens.push(token, id));
    specials.iter().zip(first_special as u32..).for_each(|(token, id)| tokens.push(token, id));
    let vocabulary = tokens.finish()?;
    let rank_of = |id: u32| id.checked_sub(first_rank as u32).filter(|&it| it < ranks.len() as u32);
    let merges = merges_by_rank(&vocabulary, rank_of);
    let model = Model::Bpe(Bpe { merges, ignore_merges: true, ..Bpe::default() });
    let mut definition = Definition::new(vocabulary, model);
    if pattern == "qwen" {
        definition.normalizer = Some(NFC.into());
    }
    split_bytes_by(expression(pattern)?, &mut definition).map_err(|_| unknown_pattern(pattern))?;
    specials.into_iter().try_for_each(|token| definition.add(AddedToken::from(token, true)))?;
    Ok(definition)
}

fn expression(pattern: &str) -> Result<&str> {
    Ok(match pattern {
        "v1" => patterns::MEGATRON_V1,
        "v2" => patterns::TEKKEN,
        "gpt2" => patterns::GPT2,
        "cl100k" | "llama3" => patterns::LLAMA3,
        "qwen" => patterns::QWEN,
        "o200k" => patterns::O200K,
        _ if pattern.contains(['\\', '[', '|']) => pattern,
        _ => return Err(unknown_pattern(pattern)),
    })
}

fn unknown_pattern(pattern: &str) -> Error {
    Error::usage(format!("`{pattern}` is not a pattern"))
        .with_hint("use v1, v2, gpt2, cl100k, llama3, qwen, o200k or a regular expression")
}

fn special_tokens(
    options: &TiktokenOptions,
    is_json: bool,
    known: Option<Known>,
) -> Result<Vec<String>> {
    let (named, usual_number): (Vec<(usize, &str)>, _) = match (&options.special_tokens, known) {
        (Some(tokens), _) => {
            (tokens.iter().map(String::as_str).enumerate().collect(), tokens.len())
        }
        (None, Some(known)) => (known.specials.to_vec(), known.num_specials),
        (None, None) if is_json => (MEGATRON_SPECIALS.into_iter().enumerate().collect(), 0),
        (None, None) => (vec![(0, END)], 1),
    };
    let usual_number = if is_json { 1000 } else { usual_number };
    let number = options.num_special_tokens.map_or(usual_number, |number| number as usize);
    if number >= MAX_TOKENS as usize || named.iter().any(|&(index, _)| index >= number) {
        return Err(Error::usage(format!("{number} is not a fitting number of special tokens")));
    }
    let mut tokens: Vec<_> = (0..number).map(|index| format!("<SPECIAL_{index}>")).collect();
    named.into_iter().for_each(|(index, token)| token.clone_into(&mut tokens[index]));
    Ok(tokens)
}

fn json_ranks(text: &str) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Entry {
        rank: usize,
        token_bytes: String,
    }
    let entries: Vec<Entry> = serde_json::from_str(text)
        .map_err(|cause| damaged(format!("it is not a list of tiktoken ranks: {cause}")))?;
    byte_level_tokens(entries.iter().map(|entry| Some((entry.token_bytes.as_str(), entry.rank))))
}

fn line_ranks(text: &str) -> Result<Vec<String>> {
    let lines = text.lines().filter(|line| !line.is_empty());
    byte_level_tokens(
        lines
            .map(|line| line.split_once(' ').and_then(|(it, rank)| Some((it, rank.parse().ok()?)))),
    )
}

/// Each token in the byte-level alphabet, by rank.
fn byte_level_tokens<'a>(
    entries: impl Iterator<Item = Option<(&'a str, usize)>>,
) -> Result<Vec<String>> {
    let convert = |(index, entry): (usize, Option<(&str, usize)>)| {
        let bytes = entry.filter(|it| it.1 == index).and_then(|it| STANDARD.decode(it.0).ok());
        let bytes = bytes.ok_or_else(|| {
            damaged(format!(
                "it is no known kind of tokenizer: as a tiktoken file, it lacks rank {index}"
            ))
        })?;
        Ok(bytes.into_iter().map(char_of_byte).collect())
    };
    let ranks: Vec<String> = entries.enumerate().map(convert).collect::<Result<_>>()?;
    match ranks.len() {
        ..256 => Err(damaged("it is no known kind of tokenizer: it has too few tokens")),
        _ => Ok(ranks),
    }
}
