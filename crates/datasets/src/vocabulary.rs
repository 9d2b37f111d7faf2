//! What the objectives need of a tokenizer, and checking it against the corpus.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result};
use trainio_store::{Fingerprint, Hasher, Location};
use trainio_token_files::indexed::TokenizerRecord;
use trainio_tokenizer::{Tokenizer, TokenizerOptions, TokenizerType};

use crate::corpus::Corpus;
use crate::{Order, PretrainingOptions};

/// The tokenizer that was given, and the one that the corpus records. They agree.
pub(crate) struct Tokenizers {
    pub loaded: Option<Tokenizer>,
    pub recorded: Option<TokenizerRecord>,
    /// How to load the given tokenizer, else the recorded one, if that is known.
    pub spec: Option<TokenizerSpec>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct TokenizerSpec {
    pub name: String,
    options: TokenizerOptions,
}

impl TokenizerSpec {
    pub(crate) fn load(&self) -> Result<Tokenizer> {
        Tokenizer::load_with(&self.name, &self.options)
    }
}

impl Tokenizers {
    pub(crate) fn new<'a>(
        options: &PretrainingOptions,
        corpora: impl Iterator<Item = &'a Arc<Corpus>>,
    ) -> Result<Self> {
        let mut records = corpora.flat_map(|corpus| corpus.tokenizer_records());
        let first = records.next();
        if let Some((first_file, first)) = first
            && let Some((file, other)) = records.find(|(_, r)| r.fingerprint != first.fingerprint)
        {
            let (first_prefix, prefix) = (&first_file.names().prefix, &file.names().prefix);
            return Err(Error::bad_input(format!(
                "`{first_prefix}` was made with the tokenizer `{}`, and `{prefix}` with a \
                 different one, `{}`",
                first.name, other.name
            ))
            .with_hint("tokenize all sources with one tokenizer"));
        }
        let recorded = first.map(|(_, record)| record.clone());
        let in_base_folder = |name: &String| {
            let path = options.base_folder.as_ref().map(|folder| folder.join(name));
            path.filter(Location::exists).map_or_else(|| name.clone(), |path| path.spelled())
        };
        let mut tokenizers = Self { loaded: None, recorded, spec: None };
        let recorded_options = tokenizers.recorded_options()?;
        if let Some(name) = options.tokenizer.as_ref().map(in_base_folder) {
            tokenizers.load_given(name, recorded_options)?;
        } else if recorded_options.kind() != TokenizerType::NullTokenizer {
            let name = tokenizers.recorded.as_ref().map(|record| in_base_folder(&record.name));
            tokenizers.spec = name.map(|name| TokenizerSpec { name, options: recorded_options });
        }
        Ok(tokenizers)
    }

    fn recorded_options(&self) -> Result<TokenizerOptions> {
        let Some(record) = &self.recorded else { return Ok(TokenizerOptions::default()) };
        Option::deserialize(&record.load_options).map(Option::unwrap_or_default).map_err(|cause| {
            Error::bad_input(format!("the record of the corpus's tokenizer is damaged: {cause}"))
        })
    }

    /// A bare file, such as a `vocab.txt`, is read as it was when the corpus was made.
    fn load_given(&mut self, name: String, recorded_options: TokenizerOptions) -> Result<()> {
        let mut attempt = |options| {
            let spec = TokenizerSpec { name: name.clone(), options };
            (self.loaded, self.spec) = (Some(spec.load()?), Some(spec));
            self.check()
        };
        if recorded_options != TokenizerOptions::default() && attempt(recorded_options).is_ok() {
            return Ok(());
        }
        attempt(TokenizerOptions::default())
    }

    /// The given tokenizer, else the recorded one. `purpose` says what needs it.
    pub(crate) fn require(&mut self, purpose: &str) -> Result<Tokenizer> {
        if let Some(tokenizer) = &self.loaded {
            return Ok(tokenizer.clone());
        }
        let spec = self.spec.as_ref().ok_or_else(|| {
            Error::usage(format!("{purpose} needs a tokenizer, and the corpus records none"))
                .with_hint("give `tokenizer`")
        })?;
        let tokenizer = spec.load().map_err(|error| {
            let place = format!("{purpose} needs the tokenizer recorded with the corpus");
            error.at(place).with_hint("give `tokenizer`")
        })?;
        self.loaded = Some(tokenizer.clone());
        self.check().map(|()| tokenizer)
    }

    pub(crate) fn vocab_size(&self) -> Option<u32> {
        let recorded = self.recorded.as_ref().map(|record| record.vocab_size);
        self.loaded.as_ref().map(Tokenizer::vocab_size).or(recorded)
    }

    fn check(&self) -> Result<()> {
        match (&self.loaded, &self.recorded) {
            (Some(loaded), Some(recorded)) if loaded.fingerprint() != recorded.fingerprint => {
                Err(Error::bad_input(format!(
                    "the tokenizer `{}` ({}) differs from the one that made the corpus, `{}` ({})",
                    loaded.name(),
                    loaded.fingerprint(),
                    recorded.name,
                    recorded.fingerprint
                ))
                .with_hint("give the corpus's tokenizer; further ids can go in `special_tokens`"))
            }
            _ => Ok(()),
        }
    }
}

/// What masking needs to know of each id.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Vocabulary {
    /// For each id, whether the token continues the previous word.
    pub continues_word: Vec<bool>,
    /// The ids that may stand in for a masked token.
    pub replacements: Vec<u32>,
}

impl Vocabulary {
    /// `reserved` are special ids that the tokenizer may not know as such.
    pub(crate) fn new(tokenizer: &Tokenizer, order: Order, reserved: &[u32]) -> Result<Self> {
        let tokens: Vec<_> = (0..tokenizer.vocab_size()).map(|id| tokenizer.token(id)).collect();
        let is_ordinary = |id| !tokenizer.is_special(id) && !reserved.contains(&id);
        let marker = match order {
            Order::Megatron => Marker::Hashes,
            Order::Stable => Marker::commonest(&tokens),
        };
        let mut vocabulary = Self::default();
        for (token, id) in tokens.iter().zip(0..) {
            let counts = token.as_ref().filter(|_| order == Order::Megatron || is_ordinary(id));
            vocabulary.continues_word.push(counts.is_some_and(|token| marker.continues(token)));
            vocabulary.replacements.extend(counts.map(|_| id));
        }
        if vocabulary.replacements.is_empty() {
            let name = tokenizer.name();
            return Err(Error::bad_input(format!(
                "the tokenizer `{name}` has only special tokens"
            )));
        }
        Ok(vocabulary)
    }

    pub(crate) fn fingerprint(&self) -> Fingerprint {
        let mut hasher = Hasher::new();
        hasher.update(&Vec::from_iter(self.continues_word.iter().map(|&flag| u8::from(flag))));
        hasher.update(&Vec::from_iter(self.replacements.iter().flat_map(|id| id.to_le_bytes())));
        hasher.finish()
    }
}

/// How a vocabulary shows where words start.
#[derive(Clone, Copy)]
enum Marker {
    /// WordPiece: `##` continues a word.
    Hashes,
    /// SentencePiece: `▁` starts a word.
    LowBlock,
    /// Byte-level BPE: `Ġ` starts a word.
    SpaceByte,
}

impl Marker {
    fn commonest(tokens: &[Option<String>]) -> Self {
        let count =
            |start| tokens.iter().flatten().filter(|token| token.starts_with(start)).count();
        // A tie goes to the last.
        let markers = [("Ġ", Self::SpaceByte), ("▁", Self::LowBlock), ("##", Self::Hashes)];
        markers.into_iter().max_by_key(|&(start, _)| count(start)).map_or(Self::Hashes, |m| m.1)
    }

    /// Only Latin, Greek and Cyrillic letters continue a word, or a script without spaces would
    /// make a sentence one word. The ranges are fixed because Unicode's tables change over time.
    fn continues(self, token: &str) -> bool {
        match self {
            Self::Hashes => token.starts_with("##"),
            Self::LowBlock => token.starts_with(|c| matches!(c, 'a'..='z' | 'A'..='Z' | 'À'..='ԯ')),
            Self::SpaceByte => token.starts_with(|c: char| c.is_ascii_alphabetic()),
        }
    }
}
