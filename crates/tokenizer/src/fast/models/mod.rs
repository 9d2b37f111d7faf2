//! The models: how words become tokens.

mod byte_bpe;
mod char_bpe;
mod char_pairs;
mod filter;
mod merger;
mod merges;
mod trie;
mod unigram;
mod wordpiece;

use std::ops::Range;

pub(super) use byte_bpe::ByteBpe;
pub(super) use char_bpe::CharBpe;
pub(super) use char_pairs::CharPairs;
pub(super) use trie::Trie;
pub(super) use unigram::Unigram;
pub(super) use wordpiece::WordPiece;

use crate::Losses;
use crate::definition::byte_token;
use crate::vocabulary::Vocabulary;

pub(super) trait WordModel: Send + Sync {
    /// Replaces `batch_tokens` with the tokens of these words of `text`.
    fn encode_all(&self, text: &[u8], words: &[Word], batch_tokens: &mut BatchTokens);

    /// Where long words may be cut, if the model allows that.
    fn char_pairs(&self) -> Option<&CharPairs> {
        None
    }
}

/// A model that gains nothing from seeing many words at once.
trait SingleWordModel: Send + Sync {
    /// Fills a cleared `word_tokens` with the tokens of `word`.
    fn encode(&self, word: &str, word_tokens: &mut WordTokens);
}

impl<M: SingleWordModel> WordModel for M {
    fn encode_all(&self, text: &[u8], words: &[Word], batch_tokens: &mut BatchTokens) {
        let BatchTokens { results, one, .. } = batch_tokens;
        results.clear();
        for word in words {
            one.clear();
            self.encode(word.as_str(text), one);
            results.push(&one.tokens, one.losses);
        }
    }
}

pub(super) struct Word {
    pub range: Range<usize>,
    /// Whether this is only a part of what the pre-tokenizer took for a word.
    pub is_piece: bool,
}

impl Word {
    fn as_str<'a>(&self, text: &'a [u8]) -> &'a str {
        let word = str::from_utf8(&text[self.range.clone()]);
        word.expect("only a byte-level pipeline cuts inside a character")
    }
}

/// The tokens of some words, and the models' working space.
#[derive(Default)]
pub(super) struct BatchTokens {
    results: Results,
    one: WordTokens,
    merger: merger::Merger,
}

impl BatchTokens {
    #[inline]
    pub(super) fn get(&self, number: usize) -> (&[Token], Losses) {
        let (range, losses) = self.results.words[number].clone();
        (&self.results.tokens[range], losses)
    }
}

#[derive(Default)]
struct Results {
    tokens: Vec<Token>,
    /// For each word, the range of its tokens, and its losses.
    words: Vec<(Range<usize>, Losses)>,
}

impl Results {
    fn clear(&mut self) {
        self.tokens.clear();
        self.words.clear();
    }

    fn push(&mut self, tokens: &[Token], losses: Losses) {
        let first = self.tokens.len();
        self.tokens.extend_from_slice(tokens);
        self.words.push((first..self.tokens.len(), losses));
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Token {
    pub id: u32,
    /// A byte offset in the word.
    pub end: u32,
}

/// The tokens of one word.
#[derive(Default)]
struct WordTokens {
    tokens: Vec<Token>,
    losses: Losses,
    /// Unigram's working space.
    paths: Vec<unigram::Path>,
}

impl WordTokens {
    fn clear(&mut self) {
        self.tokens.clear();
        self.losses = Losses::default();
    }

    #[inline]
    fn push(&mut self, id: u32, end: usize) {
        self.tokens.push(Token { id, end: end as u32 });
    }

    fn push_unknown(&mut self, id: u32, end: usize) {
        self.push(id, end);
        self.losses.num_unknown_tokens += 1;
    }
}

/// The tokens `<0x00>` to `<0xFF>`, for characters that have none of their own.
struct ByteTokens([Option<u32>; 256]);

impl ByteTokens {
    fn new(vocabulary: &Vocabulary, are_used: bool) -> Self {
        Self(std::array::from_fn(|byte| {
            vocabulary.id(&byte_token(byte as u8)).filter(|_| are_used)
        }))
    }

    /// Appends the byte tokens of `text`, which begins at `start`, if each of its bytes has a
    /// token.
    fn encode(&self, text: &str, start: usize, word_tokens: &mut WordTokens) -> bool {
        let ids = || text.bytes().map(|byte| self.0[byte as usize]);
        let can_encode = ids().all(|id| id.is_some());
        if can_encode {
            ids().flatten().zip(start + 1..).for_each(|(id, end)| word_tokens.push(id, end));
        }
        can_encode
    }
}
