//! The definition of a tokenizer, independent of its file format and of the engine that runs it.

use std::collections::BTreeMap;

use foldhash::HashMap;
use serde::Serialize;
use tokenizers::{
    AddedToken, DecoderWrapper, NormalizedString, Normalizer, NormalizerWrapper,
    PreTokenizerWrapper,
};
use trainio_core::{Error, Result};
use trainio_store::Hasher;

use crate::vocabulary::Vocabulary;

/// How SentencePiece vocabularies write a space.
pub(crate) const SPACE_MARK: &str = "▁";

/// A BPE merge. The merge with the lowest rank is applied first, and the leftmost one on a tie.
#[derive(Clone, Copy)]
pub(crate) struct Merge {
    pub left: u32,
    pub right: u32,
    pub merged: u32,
    pub rank: u32,
}

#[derive(Default, Serialize)]
pub(crate) struct Bpe {
    #[serde(skip)]
    pub merges: Vec<Merge>,
    pub unknown: Option<String>,
    pub prefix: String,
    pub suffix: String,
    pub fuse_unknown: bool,
    pub byte_fallback: bool,
    pub ignore_merges: bool,
}

#[derive(Serialize)]
pub(crate) struct Unigram {
    /// By id.
    #[serde(skip)]
    pub scores: Vec<f64>,
    pub unknown: Option<u32>,
    pub byte_fallback: bool,
}

/// How a word becomes tokens.
#[derive(Serialize)]
pub(crate) enum Model {
    Bpe(Bpe),
    Unigram(Unigram),
    WordPiece { unknown: String, prefix: String, max_chars: usize },
    WordLevel { unknown: String },
}

/// The type of a piece in a SentencePiece model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PieceKind {
    Normal,
    Unknown,
    Control,
    UserDefined,
    Unused,
    Byte,
}

/// What a SentencePiece model has in place of the reference's normalizer and pre-tokenizer.
pub(crate) struct SentencePiece {
    /// By id.
    pub kinds: Vec<PieceKind>,
    /// The bytes of a [`Charsmap`](crate::charsmap::Charsmap). Empty if there are no rules.
    pub rules: Vec<u8>,
    pub adds_prefix: bool,
    pub trims_spaces: bool,
}

/// A token that is found in the text before the model sees it.
pub(crate) struct Added {
    pub token: AddedToken,
    /// What is searched for: the token's content, normalized if it asks for that.
    pub pattern: String,
}

pub(crate) struct Definition {
    pub vocabulary: Vocabulary,
    pub model: Model,
    pub normalizer: Option<NormalizerWrapper>,
    pub pre_tokenizer: Option<PreTokenizerWrapper>,
    pub sentencepiece: Option<SentencePiece>,
    pub decoder: Option<DecoderWrapper>,
    /// The ids that the post-processor adds before and after a text, such as BOS and EOS.
    pub wrapping: (Vec<u32>, Vec<u32>),
    /// Whether special tokens in the text are read as ordinary text.
    pub splits_special_tokens: bool,
    pub added: BTreeMap<u32, Added>,
    added_ids: HashMap<String, u32>,
}

impl Definition {
    pub(crate) fn new(vocabulary: Vocabulary, model: Model) -> Self {
        Self {
            vocabulary,
            model,
            normalizer: None,
            pre_tokenizer: None,
            sentencepiece: None,
            decoder: None,
            wrapping: Default::default(),
            splits_special_tokens: false,
            added: BTreeMap::new(),
            added_ids: HashMap::default(),
        }
    }

    /// Adds a token, or changes its flags. As in the reference, a new token takes the next free
    /// id whatever its file says. The normalizer must be set first.
    pub(crate) fn add(&mut self, token: AddedToken) -> Result<()> {
        if token.content.is_empty() {
            return Ok(());
        }
        let model_size = match &self.model {
            Model::Unigram(unigram) => unigram.scores.len() as u32,
            _ => self.vocabulary.num_distinct(),
        };
        let next = self.added.keys().next_back().map_or(0, |id| id + 1).max(model_size);
        let id = self.id(&token.content).unwrap_or(next);
        let pattern: String = match &self.normalizer {
            Some(normalizer) if token.normalized => {
                normalize(normalizer, &token.content)?.get().into()
            }
            _ => token.content.clone(),
        };
        // The reference would match an empty pattern at every position, and panic.
        if pattern.is_empty() {
            let message = format!("the added token {:?} is normalized to nothing", token.content);
            return Err(trainio_core::Error::unsupported(message)
                .with_hint("set its `normalized` to false"));
        }
        self.added_ids.insert(token.content.clone(), id);
        self.added.insert(id, Added { token, pattern });
        Ok(())
    }

    pub(crate) fn is_added(&self, token: &str) -> bool {
        self.added_ids.contains_key(token)
    }

    pub(crate) fn id(&self, token: &str) -> Option<u32> {
        self.added_ids.get(token).copied().or_else(|| self.vocabulary.id(token))
    }

    pub(crate) fn kind(&self, id: u32) -> PieceKind {
        self.sentencepiece.as_ref().map_or(PieceKind::Normal, |it| it.kinds[id as usize])
    }

    /// The largest id plus one.
    pub(crate) fn num_ids(&self) -> u32 {
        self.added.keys().next_back().map_or(0, |id| id + 1).max(self.vocabulary.num_ids())
    }

    /// The id that the model gives to text that its vocabulary cannot represent.
    pub(crate) fn unknown_id(&self) -> Option<u32> {
        match &self.model {
            Model::Bpe(bpe) => self.vocabulary.id(bpe.unknown.as_ref()?),
            Model::Unigram(unigram) => unigram.unknown,
            Model::WordPiece { unknown, .. } | Model::WordLevel { unknown } => {
                self.vocabulary.id(unknown)
            }
        }
    }

    /// Hashes all that decides ids, in a form that does not depend on how the files were laid out.
    pub(crate) fn hash(&self, hasher: &mut Hasher) {
        let added: Vec<_> = self.added.iter().map(|(id, added)| (id, &added.token)).collect();
        let stages = (&self.normalizer, &self.pre_tokenizer, &self.model, &self.wrapping);
        let mut bytes =
            serde_json::to_vec(&(stages, added, self.splits_special_tokens)).unwrap_or_default();
        for (token, id) in self.vocabulary.iter() {
            bytes.extend(id.to_le_bytes());
            bytes.extend(token.as_bytes());
            bytes.push(0xff);
        }
        match &self.model {
            Model::Bpe(bpe) => {
                for merge in &bpe.merges {
                    let fields = [merge.left, merge.right, merge.rank].map(u32::to_le_bytes);
                    bytes.extend(fields.as_flattened());
                }
            }
            Model::Unigram(unigram) => {
                // Saving a tokenizer again can move a score's last bit.
                bytes.extend(unigram.scores.iter().flat_map(|&score| (score as f32).to_le_bytes()));
            }
            Model::WordPiece { .. } | Model::WordLevel { .. } => {}
        }
        if let Some(SentencePiece { kinds, rules, adds_prefix, trims_spaces }) = &self.sentencepiece
        {
            bytes.extend(kinds.iter().map(|&kind| kind as u8));
            bytes.extend([*adds_prefix, *trims_spaces].map(u8::from));
            bytes.extend(rules);
        }
        hasher.update(&bytes);
    }
}

/// Runs one of the reference's normalizers.
pub(crate) fn normalize(normalizer: &impl Normalizer, text: &str) -> Result<NormalizedString> {
    let mut normalized = NormalizedString::from(text);
    normalizer.normalize(&mut normalized).map_err(cannot_encode)?;
    Ok(normalized)
}

/// Converts an error that the reference raised for one text.
pub(crate) fn cannot_encode(cause: tokenizers::Error) -> Error {
    Error::bad_row(format!("the tokenizer cannot encode this text: {cause}"))
}

/// The character that stands for `byte` in a byte-level vocabulary: itself if it is printable
/// Latin-1, else one from U+0100 on.
pub(crate) fn char_of_byte(byte: u8) -> char {
    let code = match u32::from(byte) {
        code @ 0..=0x20 => 0x100 + code,
        code @ 0x7f..=0xa0 => 0x121 + (code - 0x7f),
        0xad => 0x143,
        code => code,
    };
    char::from_u32(code).unwrap_or_default()
}

/// The byte that a character of a byte-level vocabulary stands for.
pub(crate) fn byte_of_char(c: char) -> Option<u8> {
    let byte = match u32::from(c) {
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7f,
        0x143 => 0xad,
        code => code,
    } as u8;
    (char_of_byte(byte) == c).then_some(byte)
}

/// The token for a byte in a vocabulary with byte fallback, such as `<0x0A>`.
pub(crate) fn byte_token(byte: u8) -> String {
    format!("<0x{byte:02X}>")
}
