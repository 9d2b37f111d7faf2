//! The hot loop: words to ids, through the cache.

use super::Output;
use super::cache::{Cache, Key, MAX_WORD, Value};
use super::spell::{Spell, Spelling};
use super::split::{Cuts, MAX_WORDS, Split};

/// One thread's cache and working space.
pub struct Words {
    cache: Cache,
    spelling: Spelling,
    cuts: Cuts,
    keys: [Key; MAX_WORDS],
    hashes: [u32; MAX_WORDS],
    ids: [u32; 4 * MAX_WORDS],
    ends: [u32; 4 * MAX_WORDS],
}

impl Words {
    pub fn new() -> Box<Self> {
        Box::new(Self {
            cache: Cache::default(),
            spelling: Spelling::default(),
            cuts: [0; _],
            keys: [Key::default(); _],
            hashes: [0; _],
            ids: [0; _],
            ends: [0; _],
        })
    }

    /// Appends the tokens of `text`, with ends that count from its start.
    pub fn encode(&mut self, split: &dyn Split, spell: &dyn Spell, text: &str, out: &mut Output) {
        let mut start = 0;
        while start < text.len() {
            let num_words = split.split(text, start, &mut self.cuts);
            self.fetch(text.as_bytes(), start, num_words);
            let mut index = 0;
            loop {
                index = match out.ends {
                    Some(_) => self.copy_hits::<true>(index..num_words, start, out),
                    None => self.copy_hits::<false>(index..num_words, start, out),
                };
                start = index.checked_sub(1).map_or(start, |last| self.cuts[last]);
                if index == num_words {
                    break;
                }
                self.encode_word(index, spell, &text[start..self.cuts[index]], start, out);
                start = self.cuts[index];
                index += 1;
            }
        }
    }

    fn fetch(&mut self, text: &[u8], mut start: usize, num_words: usize) {
        let words = self.cuts[..num_words].iter().zip(&mut self.keys).zip(&mut self.hashes);
        for ((&end, key), hash) in words {
            *key = self.cache.key(text, start, end);
            *hash = Cache::hash(*key);
            self.cache.prefetch(*hash);
            start = end;
        }
    }

    /// Copies tokens until a word has none at hand, and returns that word's index.
    #[inline(never)]
    fn copy_hits<const WITH_ENDS: bool>(
        &mut self,
        words: std::ops::Range<usize>,
        mut start: usize,
        out: &mut Output,
    ) -> usize {
        let (mut index, mut count) = (words.start, 0);
        while index < words.end.min(MAX_WORDS) {
            let value = self.cache.get(self.keys[index], self.hashes[index]);
            let Some(value) = value.filter(|value| value.num_tokens() <= 4) else { break };
            // Storing all four lanes is faster than asking how many are in use.
            self.ids[count..count + 4].copy_from_slice(&value.ids());
            if WITH_ENDS {
                self.ends[count..count + 4].copy_from_slice(&value.ends(start as u32));
                start = self.cuts[index];
            }
            count += value.num_tokens();
            index += 1;
        }
        out.ids.extend_from_slice(&self.ids[..count]);
        if let Some(ends) = &mut out.ends {
            ends.extend_from_slice(&self.ends[..count]);
        }
        index
    }

    fn encode_word(
        &mut self,
        index: usize,
        spell: &dyn Spell,
        word: &str,
        start: usize,
        out: &mut Output,
    ) {
        let key = self.keys[index];
        let spilled = |value: Value| self.cache.spilled(value, word.as_bytes());
        if let Some((tokens, losses)) = self.cache.get(key, self.hashes[index]).and_then(spilled) {
            return out.extend(tokens, start, losses);
        }
        self.spelling.clear();
        spell.spell(word, &mut self.spelling);
        out.extend(&self.spelling.tokens, start, self.spelling.losses);
        if word.len() <= MAX_WORD {
            self.cache.insert(key, word.as_bytes(), &self.spelling);
        }
    }
}
