//! The loaded tokenizer that threads share.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use serde_json::{Map, Value};
use tokenizers::Decoder;
use trainio_core::{Error, ErrorKind, Result};
use trainio_store::{Fingerprint, Hasher, Location};

use crate::config::Config;
use crate::definition::Definition;
use crate::engine::Engine;
use crate::files::{self, Files};
use crate::losses::Deletions;
use crate::special::Family;
use crate::{SpecialTokens, TiktokenOptions, formats};

/// A tokenizer with its special tokens and chat templates. Clones share everything.
#[derive(Clone)]
pub struct Tokenizer(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    name: String,
    fingerprint: Fingerprint,
    specials: SpecialTokens,
    /// The kind of each token, by id.
    kinds: Vec<Kind>,
    /// The smallest range that holds every added token.
    added_ids: Range<u32>,
    chat_templates: Vec<(String, String)>,
    never_finds_special: bool,
    pub definition: Arc<Definition>,
    pub deletions: Option<Deletions>,
    pub engine: Engine,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Ordinary,
    Added,
    Special,
}

impl Tokenizer {
    /// Loads a Hub model's tokenizer, a folder, or one file of any kind that it recognises.
    pub fn load(spec: &str) -> Result<Self> {
        Self::from_files(&Files::read(spec)?)
    }

    /// Loads files that are in memory.
    pub fn from_files(files: &Files) -> Result<Self> {
        Self::build(files, |config| formats::read(files, config))
    }

    /// BERT's tokenizer from a `vocab.txt`. `lowercase` also strips accents.
    pub fn from_wordpiece(vocab: &Location, lowercase: bool) -> Result<Self> {
        let files = Files::of(&[(files::VOCAB_TXT, vocab)])?;
        Self::build(&files, |config| {
            config.family = Some(Family::Bert);
            formats::plain::wordpiece(files.text(files::VOCAB_TXT)?, Some(lowercase), config)
        })
    }

    /// GPT-2's tokenizer from a `vocab.json` and a `merges.txt`.
    pub fn from_vocab_and_merges(vocab: &Location, merges: &Location) -> Result<Self> {
        Self::from_files(&Files::of(&[(files::VOCAB_JSON, vocab), (files::MERGES, merges)])?)
    }

    /// A SentencePiece model, with the ids that the `sentencepiece` library gives.
    pub fn from_sentencepiece(model: &Location) -> Result<Self> {
        Self::from_files(&Files::of(&[(files::MODEL, model)])?)
    }

    /// A tiktoken rank file, or Megatron's JSON form of one.
    pub fn from_tiktoken(file: &Location, options: &TiktokenOptions) -> Result<Self> {
        Self::from_tiktoken_files(&Files::of(&[(files::MODEL, file)])?, options)
    }

    /// The same, for a file that is in memory.
    pub fn from_tiktoken_files(files: &Files, options: &TiktokenOptions) -> Result<Self> {
        Self::build(files, |_| formats::tiktoken::read(files.text(files::MODEL)?, options))
    }

    fn build(files: &Files, read: impl FnOnce(&mut Config) -> Result<Definition>) -> Result<Self> {
        let build = || -> Result<Shared> {
            let mut config = Config::read(files)?;
            let mut definition = read(&mut config)?;
            let specials = config.apply(&mut definition)?;
            if !files.has(files::TOKENIZER_JSON) {
                definition.wrapping = formats::wrapping_by_class(&config, &specials);
            }
            let definition = Arc::new(definition);
            let added_ids = definition.added.keys().copied();
            Ok(Shared {
                name: files.name.clone(),
                fingerprint: fingerprint(&definition, &specials),
                kinds: kinds(&definition, &specials),
                added_ids: added_ids.clone().min().unwrap_or(0)
                    ..added_ids.max().map_or(0, |id| id + 1),
                specials,
                never_finds_special: definition.splits_special_tokens
                    && config.flag("split_special_tokens").is_none(),
                chat_templates: config.chat_templates,
                deletions: Deletions::of(&definition)?,
                engine: Engine::new(&definition)?,
                definition,
            })
        };
        let place = |error: Error| error.at(format!("cannot load the tokenizer `{}`", files.name));
        Ok(Self(Arc::new(build().map_err(place)?)))
    }

    /// The name or path that it was loaded by.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// A hash of what decides ids: vocabulary, pipeline, added tokens, wrapping, BOS and EOS.
    /// Chat templates and the other roles are not in it.
    pub fn fingerprint(&self) -> Fingerprint {
        self.0.fingerprint
    }

    /// Which engine encodes: `trainio` and the kind of model, or `tokenizers 0.23`.
    pub fn engine(&self) -> &str {
        self.0.engine.name()
    }

    /// The largest id plus one, added tokens included.
    pub fn vocab_size(&self) -> u32 {
        self.0.definition.num_ids()
    }

    /// The id of a token, spelled as in the vocabulary.
    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.0.definition.id(token)
    }

    /// A token, spelled as in the vocabulary.
    pub fn token(&self, id: u32) -> Option<String> {
        let Definition { added, vocabulary, .. } = &*self.0.definition;
        let added = added.get(&id).map(|added| added.token.content.as_str());
        added.or_else(|| vocabulary.token(id)).map(str::to_owned)
    }

    /// Whether this token is found in the text as a whole, before the model runs.
    #[inline]
    pub fn is_added(&self, id: u32) -> bool {
        self.0.kinds.get(id as usize).is_some_and(|&kind| kind != Kind::Ordinary)
    }

    /// Whether any of `ids` is an added token.
    pub fn has_added(&self, ids: &[u32]) -> bool {
        // Added tokens usually have adjacent ids, and the compiler vectorises a range test.
        let Range { start, end } = self.0.added_ids;
        let is_near =
            ids.iter().fold(false, |any, id| any | (id.wrapping_sub(start) < end - start));
        is_near && ids.iter().any(|&id| self.is_added(id))
    }

    /// Whether this token is marked as special, or has a role.
    #[inline]
    pub fn is_special(&self, id: u32) -> bool {
        self.0.kinds.get(id as usize) == Some(&Kind::Special)
    }

    /// The special tokens that have an id but are never matched in text, although
    /// `split_special_tokens` is not set. Their text is encoded as ordinary text. This is true of
    /// all special tokens in SentencePiece and Tekken files.
    pub fn unfound_special_tokens(&self) -> impl Iterator<Item = &str> {
        let tokens = self.0.definition.added.values().map(|added| &added.token);
        tokens.filter(|it| it.special && self.0.never_finds_special).map(|it| it.content.as_str())
    }

    /// The text of `ids`, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let Definition { added, vocabulary, decoder, .. } = &*self.0.definition;
        let token = |id: &u32| {
            let token = added.get(id).map(|it| it.pattern.as_str()).or(vocabulary.token(*id));
            token.map(str::to_owned).ok_or_else(|| {
                let message = format!("the tokenizer `{}` has no token {id}", self.name());
                Error::new(ErrorKind::OutOfRange, message)
            })
        };
        let tokens: Vec<String> = ids.iter().map(token).collect::<Result<_>>()?;
        match decoder {
            Some(decoder) if !tokens.is_empty() => decoder
                .decode(tokens)
                .map_err(|cause| Error::bad_input(format!("cannot decode these ids: {cause}"))),
            _ => Ok(tokens.join(" ")),
        }
    }

    /// The tokens that have a role.
    pub fn special_tokens(&self) -> &SpecialTokens {
        &self.0.specials
    }

    /// What transformers passes to a chat template: `bos_token` and the other named tokens.
    pub fn template_variables(&self) -> Map<String, Value> {
        let named = self.0.specials.named();
        named.map(|(name, special)| (name.to_owned(), special.text.as_str().into())).collect()
    }

    /// The name and source of each chat template. One without a name is called `default`.
    pub fn chat_templates(&self) -> &[(String, String)] {
        &self.0.chat_templates
    }

    /// The ids that `add_special_tokens=True` puts before and after one text.
    pub fn wrapping(&self) -> (&[u32], &[u32]) {
        let (before, after) = &self.0.definition.wrapping;
        (before, after)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tokenizer").field(&self.name()).finish()
    }
}

fn kinds(definition: &Definition, specials: &SpecialTokens) -> Vec<Kind> {
    let mut kinds = vec![Kind::Ordinary; definition.num_ids() as usize];
    for (&id, added) in &definition.added {
        kinds[id as usize] = if added.token.special { Kind::Special } else { Kind::Added };
    }
    let with_role = specials.named().map(|it| it.1).chain(&specials.additional);
    for special in with_role.filter(|special| definition.added.contains_key(&special.id)) {
        kinds[special.id as usize] = Kind::Special;
    }
    kinds
}

fn fingerprint(definition: &Definition, specials: &SpecialTokens) -> Fingerprint {
    let mut hasher = Hasher::new();
    definition.hash(&mut hasher);
    for special in [&specials.bos, &specials.eos] {
        hasher.update(&special.as_ref().map_or(u32::MAX, |special| special.id).to_le_bytes());
    }
    hasher.finish()
}
