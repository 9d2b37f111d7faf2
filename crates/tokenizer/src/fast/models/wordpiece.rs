//! WordPiece: the longest token first, and one unknown token for a word that cannot be covered
//! entirely.

use super::{SingleWordModel, Trie, WordTokens};
use crate::vocabulary::Vocabulary;

pub(crate) struct WordPiece {
    first: Trie,
    later: Trie,
    unknown: u32,
    max_chars: usize,
}

impl WordPiece {
    pub(crate) fn new(
        vocabulary: &Vocabulary,
        unknown: u32,
        prefix: &str,
        max_chars: usize,
    ) -> Self {
        let later =
            vocabulary.entries().filter_map(|(it, id)| Some((it.strip_prefix(prefix)?, id)));
        Self { first: Trie::new(vocabulary.entries()), later: Trie::new(later), unknown, max_chars }
    }
}

impl SingleWordModel for WordPiece {
    fn encode(&self, word: &str, word_tokens: &mut WordTokens) {
        let mut at = word.len() - word.trim_start().len();
        let fits = word[at..].chars().nth(self.max_chars).is_none();
        let mut tokens = &self.first;
        while let Some((len, id)) = tokens.prefixes(&word[at..]).last().filter(|_| fits) {
            at += len;
            word_tokens.push(id, at);
            tokens = &self.later;
        }
        if at < word.len() {
            word_tokens.clear();
            word_tokens.push_unknown(self.unknown, word.len());
        }
    }
}
