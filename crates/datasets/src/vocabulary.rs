//! What the objectives need of a tokenizer, and checking it against the corpus.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result};
use trainio_corpus::indexed::TokenizerRecord;
use trainio_store::{Fingerprint, Hasher, Location};
use trainio_tokenizer::Tokenizer;

use crate::corpus::Corpus;
use crate::{Options, Order};

/// The tokenizer that was given, and the one that the corpus records. They agree.
pub struct Tokenizers {
    pub loaded: Option<Tokenizer>,
    pub recorded: Option<TokenizerRecord>,
    /// What `Tokenizer::load` takes, where that is known.
    pub name: Option<String>,
}

impl Tokenizers {
    pub fn new<'a>(
        options: &Options,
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
            path.filter(Location::exists).map_or_else(|| name.clone(), |path| path.to_string())
        };
        let named = options.tokenizer.as_ref().map(in_base_folder);
        let loaded = named.as_deref().map(Tokenizer::load).transpose()?;
        let recorded_name = recorded.as_ref().map(|record| &record.name);
        let name = named.or(recorded_name.filter(|name| !name.is_empty()).map(in_base_folder));
        let tokenizers = Self { loaded, recorded, name };
        tokenizers.check()?;
        Ok(tokenizers)
    }

    /// Whether a tokenizer is given or recorded. Megatron's `NullTokenizer` has nothing to load.
    pub fn can_load(&self) -> bool {
        self.name.is_some()
    }

    /// The given tokenizer, else the recorded one. `purpose` says what needs it.
    pub fn require(&mut self, purpose: &str) -> Result<Tokenizer> {
        if let Some(tokenizer) = &self.loaded {
            return Ok(tokenizer.clone());
        }
        let name = self.name.as_ref().ok_or_else(|| {
            Error::usage(format!("{purpose} needs a tokenizer, and the corpus records none"))
                .with_hint("give `tokenizer`")
        })?;
        let tokenizer = Tokenizer::load(name).map_err(|error| {
            error.at("the tokenizer recorded with the corpus").with_hint("give `tokenizer`")
        })?;
        self.loaded = Some(tokenizer.clone());
        self.check().map(|()| tokenizer)
    }

    pub fn vocab_size(&self) -> Option<u32> {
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
pub struct Vocabulary {
    /// Whether the token goes on with the word before it.
    pub continues_word: Vec<bool>,
    /// The ids that may stand in for a masked token.
    pub replacements: Vec<u32>,
}

impl Vocabulary {
    /// `reserved` are special ids that the tokenizer may not know as such.
    pub fn new(tokenizer: &Tokenizer, order: Order, reserved: &[u32]) -> Result<Self> {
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

    pub fn fingerprint(&self) -> Fingerprint {
        let mut hasher = Hasher::new();
        hasher.update(&Vec::from_iter(self.continues_word.iter().map(|&flag| u8::from(flag))));
        hasher.update(&Vec::from_iter(self.replacements.iter().flat_map(|id| id.to_le_bytes())));
        hasher.finish()
    }
}

/// How a vocabulary shows where words start.
#[derive(Clone, Copy)]
enum Marker {
    /// WordPiece: `##` goes on with a word.
    Hashes,
    /// SentencePiece: `▁` starts one.
    LowBlock,
    /// Byte-level BPE: `Ġ` starts one.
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

    /// Scripts written without spaces would make one word of a sentence, so only Latin, Greek and
    /// Cyrillic letters go on with one. The ranges are fixed: Unicode's tables change over time.
    fn continues(self, token: &str) -> bool {
        match self {
            Self::Hashes => token.starts_with("##"),
            Self::LowBlock => token.starts_with(|c| matches!(c, 'a'..='z' | 'A'..='Z' | 'À'..='ԯ')),
            Self::SpaceByte => token.starts_with(|c: char| c.is_ascii_alphabetic()),
        }
    }
}
