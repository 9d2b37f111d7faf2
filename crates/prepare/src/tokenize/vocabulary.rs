//! The tokenizer of a job, chosen as by Megatron's `--tokenizer-type` and the flags around it.

use serde::{Deserialize, Serialize};
use trainio_core::display::excerpt;
use trainio_core::{Error, Result};
use trainio_corpus::indexed::TokenizerRecord;
use trainio_store::{Fingerprint, Location};
use trainio_tokenizer::{Encoder, Losses, TiktokenOptions, Tokenizer};

/// Megatron's names for the kinds of tokenizer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum TokenizerType {
    HuggingFaceTokenizer,
    GPT2BPETokenizer,
    BertWordPieceLowerCase,
    BertWordPieceCase,
    SentencePieceTokenizer,
    GPTSentencePieceTokenizer,
    Llama2Tokenizer,
    TikTokenizer,
    NullTokenizer,
}

trainio_core::choice!(TokenizerType);

/// What a tokenizer's file does not say about itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TokenizerOptions {
    /// Its kind, if that is not to be detected.
    pub tokenizer_type: Option<TokenizerType>,
    /// The merges that go with a `vocab.json`.
    pub merge_file: Option<Location>,
    /// For tiktoken, how many ids to keep. For `NullTokenizer`, the number of ids less EOD.
    pub vocab_size: Option<u32>,
    /// For tiktoken, how text is split.
    pub tiktoken_pattern: Option<String>,
    /// For tiktoken, how many ids are reserved for special tokens.
    pub tiktoken_num_special_tokens: Option<u32>,
    /// For tiktoken, the first special tokens. Any other tokenizer must have them already.
    pub tokenizer_special_tokens: Option<Vec<String>>,
}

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
        use TokenizerType as Type;
        let needs = |flag| Error::usage(format!("this tokenizer type needs `{flag}`"));
        let has_tiktoken_flag = options.tiktoken_pattern.is_some();
        let implied = (options.merge_file.as_ref().map(|_| Type::GPT2BPETokenizer))
            .or(has_tiktoken_flag.then_some(Type::TikTokenizer));
        let kind = options.tokenizer_type.or(implied).unwrap_or(Type::HuggingFaceTokenizer);
        if name.is_empty() && kind != Type::NullTokenizer {
            return Err(Error::usage("no tokenizer is given")
                .with_hint("give a Hub name, a folder or a file as `--tokenizer`"));
        }
        let file = || Location::parse(name);
        let tokenizer = match kind {
            Type::NullTokenizer => {
                let size = options.vocab_size.filter(|&size| size < u32::MAX);
                return size.map(Self::Numbers).ok_or_else(|| needs("--vocab-size"));
            }
            Type::TikTokenizer => {
                let options = TiktokenOptions {
                    pattern: options.tiktoken_pattern.clone(),
                    vocab_size: options.vocab_size,
                    num_special_tokens: options.tiktoken_num_special_tokens,
                    special_tokens: options.tokenizer_special_tokens.clone(),
                };
                Tokenizer::from_tiktoken(&file()?, &options)
            }
            Type::HuggingFaceTokenizer => Tokenizer::load(name),
            Type::GPT2BPETokenizer => {
                let merges = options.merge_file.as_ref().ok_or_else(|| needs("--merge-file"))?;
                Tokenizer::from_vocab_and_merges(&file()?, merges)
            }
            Type::BertWordPieceLowerCase => Tokenizer::from_wordpiece(&file()?, true),
            Type::BertWordPieceCase => Tokenizer::from_wordpiece(&file()?, false),
            Type::SentencePieceTokenizer
            | Type::GPTSentencePieceTokenizer
            | Type::Llama2Tokenizer => Tokenizer::from_sentencepiece(&file()?),
        }?;
        let mut wanted = options.tokenizer_special_tokens.iter().flatten();
        let is_known =
            |token: &str| tokenizer.token_id(token).is_some_and(|id| tokenizer.is_added(id));
        if let Some(token) = wanted.find(|token| !is_known(token)) {
            return Err(Error::unsupported(format!("`{name}` has no special token `{token}`"))
                .with_hint("add the token to the tokenizer, and give the saved folder"));
        }
        Ok(Self::Tokenizer(tokenizer))
    }

    /// Loads the tokenizer that a sidecar names, and makes sure that it is still the same.
    pub fn from_record(record: &TokenizerRecord) -> Result<Self> {
        let options = serde_json::from_value::<Option<_>>(record.load_options.clone());
        let options = options.map_err(|cause| Error::bad_input(cause.to_string()))?;
        let vocabulary = Self::load(&record.name, &options.unwrap_or_default())?;
        if vocabulary.fingerprint() != record.fingerprint {
            let name = &record.name;
            return Err(Error::bad_input(format!("`{name}` is no longer the tokenizer it was")));
        }
        Ok(vocabulary)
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
    pub fn encode(&mut self, text: &str, ids: &mut Vec<u32>) -> Result<()> {
        match self {
            Self::Tokenizer(encoder) => encoder.encode(text, ids),
            Self::Numbers(max_id) => text.split_ascii_whitespace().try_for_each(|word| {
                let bad = || Error::bad_row(format!("`{}` is no id up to {max_id}", excerpt(word)));
                ids.push(word.parse().ok().filter(|id: &u32| *id <= *max_id).ok_or_else(bad)?);
                Ok(())
            }),
        }
    }

    pub fn take_losses(&mut self) -> Losses {
        match self {
            Self::Tokenizer(encoder) => encoder.take_losses(),
            Self::Numbers(_) => Losses::default(),
        }
    }
}
