//! `tokenizer.json`. We read the model ourselves, which is many times faster than building the
//! reference's, and let the reference read the small stages.

use std::borrow::Cow;
use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use serde::de::{Deserializer, Error as _, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use tokenizers::AddedToken;
use trainio_core::{Error, Result, display};

use super::score::Score;
use super::stage;
use crate::charsmap::Charsmap;
use crate::definition::{Bpe, Definition, Merge, Model, Unigram};
use crate::files::damaged;
use crate::vocabulary::{MAX_TOKENS, Vocabulary, VocabularyBuilder};

/// Truncation, padding and dropout are left out: they would lose text or make ids random.
#[derive(Deserialize)]
struct File<'a> {
    version: Option<String>,
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    #[serde(default)]
    decoder: Value,
    #[serde(borrow)]
    model: ModelFields<'a>,
}

#[derive(Deserialize)]
struct ModelFields<'a> {
    #[serde(rename = "type")]
    kind: Option<String>,
    vocab: Tokens,
    #[serde(borrow)]
    merges: Option<Vec<Pair<'a>>>,
    unk_token: Option<String>,
    unk_id: Option<u32>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    max_input_chars_per_word: Option<usize>,
    fuse_unk: Option<bool>,
    byte_fallback: Option<bool>,
    ignore_merges: Option<bool>,
}

/// `has_exact_scores` is for a file that was dumped from a tokenizer in memory, whose scores must
/// be read without the reference's rounding error; see [`Score`].
pub(crate) fn read(text: &str, has_exact_scores: bool) -> Result<Definition> {
    let file: File = serde_json::from_str(text)
        .map_err(|cause| damaged(format!("it is not a whole `tokenizer.json`: {cause}")))?;
    if let Some(version) = file.version.filter(|version| version != "1.0") {
        return Err(Error::unsupported(format!(
            "its format is `{version}`, and only 1.0 is known"
        )));
    }
    let mut definition = model(file.model, has_exact_scores)?;
    check_rules(&file.normalizer)?;
    definition.normalizer = stage(file.normalizer)?;
    definition.pre_tokenizer = stage(file.pre_tokenizer)?;
    definition.decoder = stage(file.decoder)?;
    wrap(&file.post_processor, &mut definition.wrapping)
        .ok_or_else(|| damaged("its `post_processor` cannot be read"))?;
    file.added_tokens.into_iter().try_for_each(|token| definition.add(token))?;
    Ok(definition)
}

/// The reference panics on damaged SentencePiece rules.
fn check_rules(normalizer: &Value) -> Result<()> {
    if normalizer["type"] == "Precompiled" || normalizer.get("precompiled_charsmap").is_some() {
        let text = normalizer["precompiled_charsmap"].as_str().unwrap_or_default();
        Charsmap::new(&STANDARD.decode(text).unwrap_or_default())?;
    }
    normalizer["normalizers"].as_array().into_iter().flatten().try_for_each(check_rules)
}

fn model(fields: ModelFields, has_exact_scores: bool) -> Result<Definition> {
    let Tokens { tokens, scores } = fields.vocab;
    let value = |score: &Score| if has_exact_scores { score.exact } else { score.as_reference };
    let scores: Vec<f64> = scores.iter().map(value).collect();
    let vocabulary = tokens.finish()?;
    let prefix = fields.continuing_subword_prefix;
    let byte_fallback = fields.byte_fallback.unwrap_or(false);
    let is_unigram = !scores.is_empty();
    // Old files do not name the kind.
    let model = match (fields.kind.as_deref(), fields.merges, fields.unk_token) {
        (Some("Unigram") | None, ..) if is_unigram => {
            if fields.unk_id.is_some_and(|id| id as usize >= scores.len()) {
                return Err(damaged("its `unk_id` is outside the vocabulary"));
            }
            Model::Unigram(Unigram { scores, unknown: fields.unk_id, byte_fallback })
        }
        (Some("BPE") | None, Some(pairs), unknown) => {
            let prefix = prefix.unwrap_or_default();
            let pairs = pairs.iter().filter_map(Pair::halves);
            Model::Bpe(Bpe {
                merges: merges(pairs, &vocabulary, prefix.len())?,
                unknown,
                prefix,
                suffix: fields.end_of_word_suffix.unwrap_or_default(),
                fuse_unknown: fields.fuse_unk.unwrap_or(false),
                byte_fallback,
                ignore_merges: fields.ignore_merges.unwrap_or(false),
            })
        }
        (Some("WordPiece") | None, _, Some(unknown)) if prefix.is_some() => Model::WordPiece {
            unknown,
            prefix: prefix.unwrap_or_default(),
            max_chars: fields.max_input_chars_per_word.unwrap_or(100),
        },
        (Some("WordLevel") | None, _, Some(unknown)) => Model::WordLevel { unknown },
        _ => return Err(damaged("its model is not a whole BPE, Unigram, WordPiece or WordLevel")),
    };
    Ok(Definition::new(vocabulary, model))
}

/// The two tokens on a line of `merges.txt`, or `None` for its `#version` header.
pub(crate) fn halves(line: &str) -> Option<(&str, &str)> {
    let space = line.bytes().position(|byte| byte == b' ');
    let halves = space.map_or((line, ""), |at| (&line[..at], &line[at + 1..]));
    (!line.starts_with("#version")).then_some(halves)
}

/// Looks up merges that are listed by rank. The right half loses its first `prefix_len` bytes.
pub(crate) fn merges<'a>(
    pairs: impl Iterator<Item = (&'a str, &'a str)>,
    vocabulary: &Vocabulary,
    prefix_len: usize,
) -> Result<Vec<Merge>> {
    let mut joined = String::new();
    let mut look_up = |left: &str, right: &str, rank: u32| {
        joined.clear();
        joined.push_str(left);
        joined.push_str(right.get(prefix_len..).filter(|_| rank < MAX_TOKENS)?);
        let merged = vocabulary.id(&joined)?;
        Some(Merge { left: vocabulary.id(left)?, right: vocabulary.id(right)?, merged, rank })
    };
    let resolve = |((left, right), rank)| {
        look_up(left, right, rank).ok_or_else(|| {
            let pair = display::excerpt(&format!("{left} {right}"));
            damaged(format!("merge {} (`{pair}`) does not fit the vocabulary", rank + 1))
        })
    };
    pairs.zip(0..).map(resolve).collect()
}

/// Adds what `processor` puts around a single text.
fn wrap(processor: &Value, wrapping: &mut (Vec<u32>, Vec<u32>)) -> Option<()> {
    let id = |value: &Value| u32::try_from(value.as_u64()?).ok();
    let mut sides = [Vec::new(), Vec::new()];
    if let Some(steps) = processor["processors"].as_array() {
        steps.iter().try_for_each(|step| wrap(step, wrapping))?;
    } else if let Some(template) = processor["single"].as_array() {
        let mut side = 0;
        for piece in template {
            let Some(name) = piece["SpecialToken"]["id"].as_str() else {
                side = 1;
                continue;
            };
            for value in processor["special_tokens"][name]["ids"].as_array()? {
                sides[side].push(id(value)?);
            }
        }
    } else if processor.get("cls").is_some() {
        sides = [vec![id(&processor["cls"][1])?], vec![id(&processor["sep"][1])?]];
    } else if !processor.is_null() && processor["type"] != "ByteLevel" {
        return None;
    }
    let [before, after] = sides;
    wrapping.0.splice(..0, before);
    wrapping.1.extend(after);
    Some(())
}

/// A string that is copied only if it holds escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// A map from tokens to ids, or a list of tokens with scores.
#[derive(Default)]
pub(crate) struct Tokens {
    pub tokens: VocabularyBuilder,
    scores: Vec<Score>,
}

impl<'de> Deserialize<'de> for Tokens {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Tokens {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a vocabulary")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((Text(token), id)) = map.next_entry()? {
            self.tokens.push(&token, id);
        }
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some((Text(token), score)) = list.next_element::<(Text, Score)>()? {
            self.tokens.push(&token, self.scores.len() as u32);
            self.scores.push(score);
        }
        Ok(self)
    }
}

/// A merge, as `"a b"` or as `["a", "b"]`.
enum Pair<'a> {
    Line(Cow<'a, str>),
    Halves(Cow<'a, str>, Cow<'a, str>),
}

impl Pair<'_> {
    fn halves(&self) -> Option<(&str, &str)> {
        match self {
            Self::Line(line) => halves(line),
            Self::Halves(left, right) => Some((left, right)),
        }
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Pair<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(PairVisitor)
    }
}

struct PairVisitor;

impl<'de> Visitor<'de> for PairVisitor {
    type Value = Pair<'de>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("two tokens to merge")
    }

    fn visit_borrowed_str<E>(self, line: &'de str) -> Result<Self::Value, E> {
        Ok(Pair::Line(line.into()))
    }

    fn visit_str<E>(self, line: &str) -> Result<Self::Value, E> {
        Ok(Pair::Line(line.to_owned().into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        match (list.next_element()?, list.next_element()?) {
            (Some(Text(left)), Some(Text(right))) => Ok(Pair::Halves(left, right)),
            _ => Err(A::Error::invalid_length(1, &self)),
        }
    }
}
