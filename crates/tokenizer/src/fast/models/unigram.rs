//! Unigram: the tokens whose scores have the highest sum.

use std::sync::Arc;

use super::{ByteTokens, SingleWordModel, Trie, WordTokens};
use crate::definition::{self, Definition, PieceKind};

const UNKNOWN_PENALTY: f64 = 10.0;
/// SentencePiece sums in single precision, and resets the sum to zero once its magnitude exceeds
/// this.
const RESTART_SCORE: f64 = 100_000.0;

/// The best path found so far to one position in the word.
#[derive(Clone, Copy, Default)]
pub(super) struct Path {
    score: f64,
    id: u32,
    /// The length of the path's last token, in bytes. Zero if no path reaches this position yet.
    len: u32,
}

pub(crate) struct Unigram {
    definition: Arc<Definition>,
    tokens: Trie,
    scores: Vec<f64>,
    unknown: u32,
    unknown_score: f64,
    bytes: ByteTokens,
    /// Whether sums are rounded to `f32`, which breaks ties as SentencePiece does and not as the
    /// reference does.
    is_single_precision: bool,
}

impl Unigram {
    pub(crate) fn new(definition: &Arc<Definition>, model: &definition::Unigram) -> Option<Self> {
        let (vocabulary, mut scores) = (&definition.vocabulary, model.scores.clone());
        let mut lowest = f64::INFINITY;
        let tokens = Trie::new(vocabulary.entries().filter(|&(token, id)| {
            match definition.kind(id) {
                PieceKind::Normal => lowest = lowest.min(scores[id as usize]),
                PieceKind::UserDefined => {
                    scores[id as usize] = f64::from((0.1 * (token.len() - 1) as f64) as f32);
                }
                _ => return false,
            }
            true
        }));
        let mut unigram = Self {
            definition: definition.clone(),
            tokens,
            scores,
            unknown: model.unknown?,
            unknown_score: 0.0,
            bytes: ByteTokens::new(vocabulary, model.byte_fallback),
            is_single_precision: definition.sentencepiece.is_some(),
        };
        unigram.unknown_score = unigram.sum(lowest, -UNKNOWN_PENALTY);
        Some(unigram)
    }

    #[inline]
    fn sum(&self, a: f64, b: f64) -> f64 {
        if self.is_single_precision { f64::from((a + b) as f32) } else { a + b }
    }

    /// Writes the tokens of the best path, which `paths` holds from the offset `base` on.
    fn trace(paths: &[Path], base: usize, word_tokens: &mut WordTokens) {
        let (first, mut at) = (word_tokens.tokens.len(), paths.len() - 1);
        while at > 0 {
            word_tokens.push(paths[at].id, base + at);
            at -= paths[at].len as usize;
        }
        word_tokens.tokens[first..].reverse();
    }

    /// Joins each run of unknown tokens into one, or replaces it with byte-fallback tokens.
    #[cold]
    fn fuse_unknown(&self, word: &str, word_tokens: &mut WordTokens) {
        let (tokens, mut start) = (std::mem::take(&mut word_tokens.tokens), 0);
        for run in tokens.chunk_by(|a, b| a.id == self.unknown && b.id == self.unknown) {
            let (id, end) = (run[0].id, run[run.len() - 1].end as usize);
            let text = &word[start..end];
            let spelled =
                || self.definition.vocabulary.id(text).filter(|_| !self.is_single_precision);
            if let Some(id) = Some(id).filter(|&id| id != self.unknown).or_else(spelled) {
                word_tokens.push(id, end);
            } else if !self.bytes.encode(text, start, word_tokens) {
                word_tokens.push_unknown(self.unknown, end);
            }
            start = end;
        }
    }
}

impl SingleWordModel for Unigram {
    fn encode(&self, word: &str, word_tokens: &mut WordTokens) {
        let mut paths = std::mem::take(&mut word_tokens.paths);
        paths.clear();
        paths.push(Path::default());
        let mut base = 0;
        for (at, c) in word.char_indices() {
            let mut score = paths[at - base].score;
            // All paths pass through a position that no token crosses. The tokens up to it can be
            // written now, so a long text needs little memory.
            if at - base > 256 && at - base == paths.len() - 1 {
                Self::trace(&paths, base, word_tokens);
                paths.drain(..at - base);
                base = at;
            }
            if self.is_single_precision && score.abs() > RESTART_SCORE {
                paths[at - base..].iter_mut().for_each(|it| it.score = self.sum(it.score, -score));
                score = 0.0;
            }
            let mut offer = |len: usize, id: u32, own_score: f64| {
                let (end, score) = (at - base + len, self.sum(score, own_score));
                if end >= paths.len() {
                    paths.resize(end + 1, Path::default());
                }
                if paths[end].len == 0 || score > paths[end].score {
                    paths[end] = Path { score, id, len: len as u32 };
                }
            };
            let mut is_known = false;
            for (len, id) in self.tokens.prefixes(&word[at..]) {
                offer(len, id, self.scores[id as usize]);
                is_known |= len == c.len_utf8();
            }
            if !is_known {
                offer(c.len_utf8(), self.unknown, self.unknown_score);
            }
        }
        Self::trace(&paths, base, word_tokens);
        word_tokens.paths = paths;
        if word_tokens.tokens.iter().any(|token| token.id == self.unknown) {
            self.fuse_unknown(word, word_tokens);
        }
    }
}
