//! All that is decided before any text is encoded.

use std::sync::OnceLock;

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result};
use trainio_corpus::indexed::{TokenType, TokenizerRecord};
use trainio_rows::{Input, OnBadRow, ReadOptions, SkippedRows, TextRows};
use trainio_store::{Fingerprint, Location};

use super::sentences::{SPLITTER, language_code};
use super::vocabulary::TextEncoder;
use super::{TokenizeOptions, TokenizerOptions, Vocabulary};
use crate::parts::Parts;
use crate::pool::Pool;
use crate::tokenizer_name;

/// A job that any process can run a shard of.
#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    /// What to tell the user about the options.
    pub(super) notes: Vec<String>,
    pub(super) parts: Parts,
    pub(super) recipe: Recipe,
    pub(super) tokenizer: TokenizerRecord,
    #[serde(skip)]
    vocabulary: OnceLock<Vocabulary>,
    /// Their word caches stay warm from one shard to the next.
    #[serde(skip)]
    pub(super) encoders: Pool<TextEncoder>,
}

/// All that decides the tokens, apart from the input. It holds no path.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    pub(super) tokenizer: Fingerprint,
    pub(super) json_keys: Vec<String>,
    pub(super) eod_id: Option<u32>,
    /// The ids before and after each sequence.
    pub(super) special_tokens: [Vec<u32>; 2],
    pub(super) sentences: Option<SentenceRules>,
    pub(super) dtype: TokenType,
    pub(super) on_bad_row: OnBadRow,
    pub(super) text_rows: TextRows,
    /// The encoding of unmarked text, if not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) encoding: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct SentenceRules {
    pub splitter: String,
    pub lang: String,
}

impl Recipe {
    /// Whether `other` would have done the same as this did, in a run that left out `skipped`.
    pub(super) fn leads_to_same(&self, other: &Self, skipped: &SkippedRows) -> bool {
        // Up to the first bad row, the policy for them makes no difference.
        let on_bad_row = if skipped.num_rows == 0 { other.on_bad_row } else { OnBadRow::Skip };
        Self { on_bad_row, ..self.clone() } == *other
    }

    /// The settings in which `other` differs, with both values.
    pub(super) fn difference(&self, other: &Self) -> Option<String> {
        let [ours, theirs] = [self, other].map(|recipe| serde_json::json!(recipe));
        let changed = trainio_core::changes(ours.as_object()?, theirs.as_object()?);
        (!changed.is_empty()).then(|| changed.join("; "))
    }
}

/// Checks the options, finds the input and loads the tokenizer.
pub fn plan(inputs: &[String], options: &TokenizeOptions) -> Result<Plan> {
    options.check()?;
    let lang = options.split_sentences.then(|| language_code(&options.lang)).transpose()?;
    let read_options = ReadOptions {
        format: options.input_format,
        text_rows: options.text_rows,
        columns: Some(options.json_keys.clone()),
        split: options.split.clone(),
        subset: options.subset.clone(),
        encoding: options.encoding.clone(),
    };
    let parts = Parts::new(Input::open(inputs, &read_options)?)?;

    let vocabulary = Vocabulary::load(&options.tokenizer, &options.tokenizer_options)?;
    let eod_id = options.append_eod.then(|| vocabulary.eod_id(options.eod_token.as_deref()));
    let (eod_id, vocab_size) = (eod_id.transpose()?, vocabulary.size());
    let dtype = options.dtype.unwrap_or(TokenType::for_vocab_size(vocab_size.into()));
    let max_id = vocab_size.saturating_sub(1);
    if max_id > dtype.max_id() {
        let message =
            format!("the tokenizer has ids up to {max_id}, which do not fit in `{dtype}`");
        return Err(Error::usage(message).with_hint("leave out `--dtype`"));
    }
    let (before, after) = vocabulary.wrapping();
    let wrapping = options.add_special_tokens.then(|| [before.to_vec(), after.to_vec()]);
    let mut notes = Vec::new();
    if options.add_special_tokens && before.is_empty() && after.is_empty() {
        notes.push("no special tokens were added: this tokenizer's files name none".into());
    } else if options.add_special_tokens && eod_id.is_some() && after.last() == eod_id.as_ref() {
        notes
            .push("each document ends in two EODs: the tokenizer's own, and --append-eod's".into());
    }
    let recipe = Recipe {
        tokenizer: vocabulary.fingerprint(),
        json_keys: options.json_keys.clone(),
        eod_id,
        special_tokens: wrapping.unwrap_or_default(),
        sentences: lang.map(|lang| SentenceRules { splitter: SPLITTER.into(), lang: lang.into() }),
        dtype,
        on_bad_row: options.on_bad_row,
        text_rows: options.text_rows,
        encoding: read_options.encoding_name()?.map(str::to_owned),
    };
    let (name, load_options) = findable_anywhere(&options.tokenizer, &options.tokenizer_options)?;
    let tokenizer =
        TokenizerRecord { name, fingerprint: recipe.tokenizer, vocab_size, eod_id, load_options };
    Ok(Plan {
        parts,
        recipe,
        tokenizer,
        notes,
        vocabulary: vocabulary.into(),
        encoders: Pool::default(),
    })
}

/// A tokenizer's name and options, such that they also work from another folder.
fn findable_anywhere(
    name: &str,
    options: &TokenizerOptions,
) -> Result<(String, serde_json::Value)> {
    let name = tokenizer_name::findable_anywhere(name)?;
    let merge_file = options.merge_file.as_ref().map(Location::absolute).transpose()?;
    let options = TokenizerOptions { merge_file, ..options.clone() };
    let unusual = (options != TokenizerOptions::default()).then_some(options);
    Ok((name, serde_json::to_value(unusual).map_err(|cause| Error::usage(cause.to_string()))?))
}

impl Plan {
    /// The prefix of each key's files, given the job's own.
    pub fn prefixes(&self, output: &Location) -> Vec<Location> {
        let level = if self.recipe.sentences.is_some() { "sentence" } else { "document" };
        let keys = self.recipe.json_keys.iter();
        keys.map(|key| output.with_suffix(&format!("_{key}_{level}"))).collect()
    }

    /// Has the tokenizer come from `load`, unless it is loaded already.
    pub(super) fn load_vocabulary(&self, load: impl FnOnce() -> Result<Vocabulary>) -> Result<()> {
        if self.vocabulary.get().is_none() {
            let vocabulary = load()?.checked(&self.tokenizer)?;
            self.vocabulary.get_or_init(|| vocabulary);
        }
        Ok(())
    }

    /// The tokenizer, loaded again if the plan came from another process.
    pub(super) fn vocabulary(&self) -> Result<&Vocabulary> {
        match self.vocabulary.get() {
            Some(vocabulary) => Ok(vocabulary),
            None => {
                Vocabulary::from_record(&self.tokenizer).map(|v| self.vocabulary.get_or_init(|| v))
            }
        }
    }
}
