//! WordPiece: the longest token first, and one unknown token for a word that cannot be finished.

use super::{Spell, Spelling, Trie};
use crate::vocabulary::Vocabulary;

pub struct WordPiece {
    first: Trie,
    later: Trie,
    unknown: u32,
    max_chars: usize,
}

impl WordPiece {
    pub fn new(vocabulary: &Vocabulary, unknown: u32, prefix: &str, max_chars: usize) -> Self {
        let later =
            vocabulary.entries().filter_map(|(it, id)| Some((it.strip_prefix(prefix)?, id)));
        Self { first: Trie::new(vocabulary.entries()), later: Trie::new(later), unknown, max_chars }
    }
}

impl Spell for WordPiece {
    fn spell(&self, word: &str, spelling: &mut Spelling) {
        let mut at = word.len() - word.trim_start().len();
        let fits = word[at..].chars().nth(self.max_chars).is_none();
        let mut tokens = &self.first;
        while let Some((len, id)) = tokens.prefixes(&word[at..]).last().filter(|_| fits) {
            at += len;
            spelling.push(id, at);
            tokens = &self.later;
        }
        if at < word.len() {
            spelling.clear();
            spelling.push_unknown(self.unknown, word.len());
        }
    }
}
