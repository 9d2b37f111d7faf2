//! Choosing a tokenizer as Megatron's `--tokenizer-type` and the flags around it do.

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result};
use trainio_store::Location;

use crate::{TiktokenOptions, Tokenizer};

/// Megatron's names for the kinds of tokenizer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the manual explains each under its name")]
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

/// The settings that a tokenizer's files do not contain.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields)]
#[command(next_help_heading = "Megatron's flags")]
pub struct TokenizerOptions {
    /// The kind of tokenizer [default: detected]
    #[arg(long, value_name = "TYPE")]
    pub tokenizer_type: Option<TokenizerType>,

    /// GPT-2's merges.txt
    #[arg(long, value_name = "FILE")]
    pub merge_file: Option<Location>,

    /// The number of ids of a TikTokenizer, or of a NullTokenizer less its EOD
    #[arg(long, value_name = "N")]
    pub vocab_size: Option<u32>,

    /// How a TikTokenizer splits text: v1, v2 or a regular expression
    #[arg(long, value_name = "PATTERN")]
    pub tiktoken_pattern: Option<String>,

    /// The number of ids that a TikTokenizer reserves
    #[arg(long, value_name = "N")]
    pub tiktoken_num_special_tokens: Option<u32>,

    /// The first special tokens of a TikTokenizer
    #[arg(long, alias = "tiktoken-special-tokens", num_args = 1.., value_name = "TOKEN")]
    pub tokenizer_special_tokens: Option<Vec<String>>,
}

impl TokenizerOptions {
    /// The kind that is given, or else the one that the other options imply.
    pub fn kind(&self) -> TokenizerType {
        self.tokenizer_type.unwrap_or(match self {
            Self { merge_file: Some(_), .. } => TokenizerType::GPT2BPETokenizer,
            Self { tiktoken_pattern: Some(_), .. } => TokenizerType::TikTokenizer,
            _ => TokenizerType::HuggingFaceTokenizer,
        })
    }
}

impl Tokenizer {
    /// Loads the Hub model, folder or file `name` as `options` say.
    pub fn load_with(name: &str, options: &TokenizerOptions) -> Result<Self> {
        use TokenizerType as Type;
        let kind = options.kind();
        if name.is_empty() && kind != Type::NullTokenizer {
            return Err(Error::usage("no tokenizer is given")
                .with_hint("give a Hub name, a folder or a file as `--tokenizer`"));
        }
        let file = || Location::parse(name);
        let tokenizer = match kind {
            Type::NullTokenizer => {
                return Err(Error::unsupported("a `NullTokenizer` has no vocabulary"));
            }
            Type::TikTokenizer => {
                let options = TiktokenOptions {
                    pattern: options.tiktoken_pattern.clone(),
                    vocab_size: options.vocab_size,
                    num_special_tokens: options.tiktoken_num_special_tokens,
                    special_tokens: options.tokenizer_special_tokens.clone(),
                };
                Self::from_tiktoken(&file()?, &options)
            }
            Type::HuggingFaceTokenizer => Self::load(name),
            Type::GPT2BPETokenizer => {
                let merges = options
                    .merge_file
                    .as_ref()
                    .ok_or_else(|| Error::usage("this tokenizer type needs `--merge-file`"))?;
                Self::from_vocab_and_merges(&file()?, merges)
            }
            Type::BertWordPieceLowerCase => Self::from_wordpiece(&file()?, true),
            Type::BertWordPieceCase => Self::from_wordpiece(&file()?, false),
            Type::SentencePieceTokenizer
            | Type::GPTSentencePieceTokenizer
            | Type::Llama2Tokenizer => Self::from_sentencepiece(&file()?),
        }?;
        let mut wanted = options.tokenizer_special_tokens.iter().flatten();
        let is_known =
            |token: &str| tokenizer.token_id(token).is_some_and(|id| tokenizer.is_added(id));
        if let Some(token) = wanted.find(|token| !is_known(token)) {
            return Err(Error::unsupported(format!("`{name}` has no special token `{token}`"))
                .with_hint("add the token to the tokenizer, and give the saved folder"));
        }
        Ok(tokenizer)
    }
}
