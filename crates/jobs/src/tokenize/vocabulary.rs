//! The tokenizer of a job, or Megatron's stand-in for text that is ids already.

use trainio_core::display::excerpt;
use trainio_core::{Error, Result};
use trainio_store::Fingerprint;
use trainio_token_files::indexed::TokenizerRecord;
use trainio_tokenizer::{Encoder, Tokenizer, TokenizerOptions, TokenizerType};

use super::Tally;

/// What turns a job's text into ids.
#[derive(Clone)]
pub enum Vocabulary {
    /// A tokenizer.
    Tokenizer(Tokenizer),
    /// Megatron's `NullTokenizer`: the text is ids in decimal, and this one ends a document.
    Numbers(u32),
}

impl Vocabulary {
    /// Loads the Hub model, folder or file `name`.
    pub fn load(name: &str, options: &TokenizerOptions) -> Result<Self> {
        if options.kind() != TokenizerType::NullTokenizer {
            return Tokenizer::load_with(name, options).map(Self::Tokenizer);
        }
        let size = options.vocab_size.filter(|&size| size < u32::MAX);
        size.map(Self::Numbers)
            .ok_or_else(|| Error::usage("this tokenizer type needs `--vocab-size`"))
    }

    /// Loads the tokenizer that a sidecar names, and makes sure that it is still the same.
    pub fn from_record(record: &TokenizerRecord) -> Result<Self> {
        let options = serde_json::from_value::<Option<_>>(record.load_options.clone());
        let options = options.map_err(|cause| Error::bad_input(cause.to_string()))?;
        Self::load(&record.name, &options.unwrap_or_default())?.checked(record)
    }

    pub(super) fn checked(self, record: &TokenizerRecord) -> Result<Self> {
        if self.fingerprint() != record.fingerprint {
            let name = &record.name;
            return Err(Error::bad_input(format!("`{name}` is no longer the tokenizer it was")));
        }
        Ok(self)
    }

    /// The hash of all that decides the ids.
    pub fn fingerprint(&self) -> Fingerprint {
        match self {
            Self::Tokenizer(tokenizer) => tokenizer.fingerprint(),
            Self::Numbers(eod) => Fingerprint::of(format!("NullTokenizer {eod}").as_bytes()),
        }
    }

    /// The largest id plus one.
    pub fn size(&self) -> u32 {
        match self {
            Self::Tokenizer(tokenizer) => tokenizer.vocab_size(),
            Self::Numbers(eod) => eod + 1,
        }
    }

    /// The text of `ids`.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        match self {
            Self::Tokenizer(tokenizer) => tokenizer.decode(ids),
            Self::Numbers(_) => Ok(ids.iter().map(u32::to_string).collect::<Vec<_>>().join(" ")),
        }
    }

    pub(super) fn engine(&self) -> &str {
        match self {
            Self::Tokenizer(tokenizer) => tokenizer.engine(),
            Self::Numbers(_) => "none",
        }
    }

    pub(super) fn wrapping(&self) -> (&[u32], &[u32]) {
        match self {
            Self::Tokenizer(tokenizer) => tokenizer.wrapping(),
            Self::Numbers(_) => (&[], &[]),
        }
    }

    /// The id of `token`, or else of EOS or SEP, in the order in which Megatron tries them.
    pub(super) fn eod_id(&self, token: Option<&str>) -> Result<u32> {
        let id = match (self, token) {
            (Self::Numbers(eod), None) => Some(*eod),
            (Self::Numbers(eod), Some(token)) => token.parse().ok().filter(|id| id <= eod),
            (Self::Tokenizer(tokenizer), Some(token)) => tokenizer.token_id(token),
            (Self::Tokenizer(tokenizer), None) => {
                let special = tokenizer.special_tokens();
                special.eos.as_ref().or(special.sep.as_ref()).map(|token| token.id)
            }
        };
        id.ok_or_else(|| match token {
            Some(token) => Error::usage(format!("the tokenizer has no token `{token}`")),
            None => Error::usage("the tokenizer names no token that ends a document")
                .with_hint("give one as `--eod-token`"),
        })
    }

    pub(super) fn encoder(&self) -> TextEncoder {
        match self {
            Self::Tokenizer(tokenizer) => TextEncoder::Tokenizer(Box::new(tokenizer.encoder())),
            Self::Numbers(eod) => TextEncoder::Numbers(*eod),
        }
    }
}

/// One thread's side of a [`Vocabulary`].
pub(super) enum TextEncoder {
    Tokenizer(Box<Encoder>),
    Numbers(u32),
}

impl TextEncoder {
    pub(super) fn encode(&mut self, text: &str, ids: &mut Vec<u32>) -> Result<()> {
        match self {
            Self::Tokenizer(encoder) => encoder.encode(text, ids),
            Self::Numbers(max_id) => text.split_ascii_whitespace().try_for_each(|word| {
                let bad = || Error::bad_row(format!("`{}` is no id up to {max_id}", excerpt(word)));
                ids.push(word.parse().ok().filter(|id: &u32| *id <= *max_id).ok_or_else(bad)?);
                Ok(())
            }),
        }
    }

    /// What was lost, and the special tokens that were found, since the last call.
    pub(super) fn take_tally(&mut self) -> Tally {
        match self {
            Self::Tokenizer(encoder) => Tally {
                num_empty_documents: 0,
                losses: encoder.take_losses(),
                num_special_tokens_in_text: Some(encoder.take_num_special_tokens()),
            },
            Self::Numbers(_) => Tally::default(),
        }
    }
}
