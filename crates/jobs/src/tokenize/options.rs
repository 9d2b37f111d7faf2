//! The options of `tokenize`.

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result};
use trainio_rows::ReadOptions;
use trainio_store::Location;
use trainio_token_files::indexed::TokenType;
use trainio_tokenizer::TokenizerOptions;

use crate::{FilterOptions, RunOptions};

/// Everything that `tokenize` can be told.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(default)]
pub struct TokenizeOptions {
    /// Files, globs or folders of rows, or hf://datasets/org/name. Use - for standard input
    #[arg(value_name = "INPUT")]
    pub inputs: Vec<String>,

    /// Writes PREFIX_KEY_document.bin and .idx for each key
    #[arg(short, long, visible_alias = "output-prefix", value_name = "PREFIX")]
    pub output: Location,

    /// Hub name, folder or file
    #[arg(long, default_value = "", hide_default_value = true)]
    pub tokenizer: String,

    /// List every row that was skipped or dropped in this file, with the reason
    #[arg(long, value_name = "FILE.jsonl")]
    pub rejects: Option<Location>,

    /// How rows become documents.
    #[command(flatten)]
    #[serde(flatten)]
    pub documents: DocumentOptions,

    /// Which rows are left out.
    #[command(flatten)]
    #[serde(flatten)]
    pub filtering: FilterOptions,

    /// How the input is read.
    #[command(flatten)]
    #[serde(flatten)]
    pub reading: ReadOptions,

    /// How the work is done.
    #[command(flatten)]
    #[serde(flatten)]
    pub running: RunOptions,

    /// What the tokenizer's file does not say about itself.
    #[command(flatten)]
    #[serde(flatten)]
    pub tokenizer_options: TokenizerOptions,
}

/// How rows become documents.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(default)]
pub struct DocumentOptions {
    /// The keys that hold a text or a list of sentences
    #[arg(long, alias = "json-key", num_args = 1.., default_value = "text", value_name = "KEY")]
    pub json_keys: Vec<String>,

    /// End each document with the tokenizer's EOS token, or its SEP if it has none
    #[arg(long)]
    pub append_eod: bool,

    /// End documents with this token instead
    #[arg(long, requires = "append_eod", value_name = "TOKEN")]
    pub eod_token: Option<String>,

    /// Wrap each sequence in the tokenizer's special tokens, such as BOS
    #[arg(long, visible_alias = "tokenizer-hf-include-special-tokens")]
    pub add_special_tokens: bool,

    /// Store each sentence as a sequence, in PREFIX_KEY_sentence, as BERT and T5 need
    #[arg(long)]
    pub split_sentences: bool,

    /// The language of the sentences, as a name or a two-letter code
    #[arg(long, default_value = "english")]
    pub lang: String,

    /// How to store a token [default: uint16 below 65,500 ids, else int32]
    #[arg(long)]
    pub dtype: Option<TokenType>,
}

impl Default for DocumentOptions {
    fn default() -> Self {
        trainio_core::options::defaults()
    }
}

impl DocumentOptions {
    pub(super) fn check(&self) -> Result<()> {
        if self.json_keys.is_empty() {
            return Err(Error::usage("`--json-keys` is empty"));
        }
        for (index, key) in self.json_keys.iter().enumerate() {
            if key.contains(['/', '\0']) {
                return Err(Error::usage(format!("the key `{key}` cannot be part of a file name")));
            }
            if self.json_keys[..index].contains(key) {
                return Err(Error::usage(format!("`--json-keys` has `{key}` twice")));
            }
        }
        if self.eod_token.is_some() && !self.append_eod {
            return Err(Error::usage("`--eod-token` has no effect without `--append-eod`"));
        }
        Ok(())
    }
}
