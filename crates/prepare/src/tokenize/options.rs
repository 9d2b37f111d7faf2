//! What a user chooses: [`TokenizeOptions`] decide the tokens, and [`RunOptions`] never do.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result, parallel};
use trainio_corpus::indexed::TokenType;
use trainio_rows::{Format, OnBadRow, TextRows};

use super::TokenizerOptions;

/// The options that decide what is written.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TokenizeOptions {
    /// A Hub name, a folder or a file.
    pub tokenizer: String,
    /// What such a file does not say about itself.
    pub tokenizer_options: TokenizerOptions,
    /// The keys whose text is encoded, each into files of its own.
    pub json_keys: Vec<String>,
    /// Ends each document that has a token with the end-of-document token.
    pub append_eod: bool,
    /// That token, if it is not the tokenizer's EOS or, failing that, its SEP.
    pub eod_token: Option<String>,
    /// Wraps each sequence in the tokenizer's own special tokens, such as BOS.
    pub add_special_tokens: bool,
    /// Stores each sentence as a sequence.
    pub split_sentences: bool,
    /// The language of the sentences, by its English name or its ISO 639-1 code.
    pub lang: String,
    /// How a token is stored, if not as Megatron would choose.
    pub dtype: Option<TokenType>,
    /// What to do with a row that cannot be used.
    pub on_bad_row: OnBadRow,
    /// The format of every input, if it is not to be detected.
    pub input_format: Option<Format>,
    /// What makes a document in plain text.
    pub text_rows: TextRows,
    /// The split to read from a folder that holds several.
    pub split: Option<String>,
    /// The subset to read from a folder that holds several.
    pub subset: Option<String>,
    /// The encoding of text files that have no byte-order mark, if not UTF-8.
    pub encoding: Option<String>,
}

impl Default for TokenizeOptions {
    fn default() -> Self {
        Self {
            tokenizer: String::new(),
            tokenizer_options: TokenizerOptions::default(),
            json_keys: vec!["text".to_owned()],
            append_eod: false,
            eod_token: None,
            add_special_tokens: false,
            split_sentences: false,
            lang: "english".to_owned(),
            dtype: None,
            on_bad_row: OnBadRow::default(),
            input_format: None,
            text_rows: TextRows::default(),
            split: None,
            subset: None,
            encoding: None,
        }
    }
}

impl TokenizeOptions {
    pub(super) fn check(&self) -> Result<()> {
        if self.json_keys.is_empty() {
            return Err(Error::usage("`json_keys` is empty"));
        }
        for (index, key) in self.json_keys.iter().enumerate() {
            if key.contains(['/', '\0']) {
                return Err(Error::usage(format!("the key `{key}` cannot be part of a file name")));
            }
            if self.json_keys[..index].contains(key) {
                return Err(Error::usage(format!("`json_keys` has `{key}` twice")));
            }
        }
        if self.eod_token.is_some() && !self.append_eod {
            return Err(Error::usage("`eod_token` has no effect without `append_eod`"));
        }
        Ok(())
    }
}

/// The options that decide how the work is done.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RunOptions {
    /// The share of the input to encode, if not all of it.
    pub shard: Option<Shard>,
    /// The number of threads, if not one for each core.
    pub workers: Option<usize>,
    /// Replaces an existing output.
    pub overwrite: bool,
    /// Seconds between saves of the progress. By default they grow from 1 to 30.
    pub save_every: Option<f64>,
}

impl RunOptions {
    pub(super) fn check(&self) -> Result<()> {
        if self.save_every.is_some_and(|seconds| seconds.is_nan() || seconds < 0.0) {
            return Err(Error::usage("`save_every` must be 0 seconds or more"));
        }
        parallel::num_workers(self.workers).map(drop)
    }
}

/// One of several consecutive shares of the input, written `I/N` and counted from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Shard {
    index: u32,
    count: u32,
}

impl Shard {
    /// Shard `index` of `count`.
    pub fn new(index: u32, count: u32) -> Result<Self> {
        if index >= count {
            return Err(Error::usage(format!("there is no shard {index} of {count}"))
                .with_hint("shards count from 0, so the last of N is N-1"));
        }
        Ok(Self { index, count })
    }

    /// Which one it is.
    pub fn index(self) -> u32 {
        self.index
    }

    /// How many there are.
    pub fn count(self) -> u32 {
        self.count
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

impl FromStr for Shard {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_once('/').map(|(index, count)| (index.parse(), count.parse())) {
            Some((Ok(index), Ok(count))) => Self::new(index, count),
            _ => Err(Error::usage(format!("`{text}` is not a shard such as `0/8`"))),
        }
    }
}

impl From<Shard> for String {
    fn from(shard: Shard) -> Self {
        shard.to_string()
    }
}

impl TryFrom<String> for Shard {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}
