//! Tokens and their ids, in a few allocations so that loading takes milliseconds.

use std::hash::Hasher;

use foldhash::fast::RandomState;
use trainio_core::{Error, Result};

/// Ids and merge ranks stay below this, which leaves room to pack them with other fields.
pub(crate) const MAX_TOKENS: u32 = 1 << 24;
const NONE: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Entry {
    start: u32,
    end: u32,
    id: u32,
}

/// Collects tokens. Where a token or an id repeats, the last one counts, as in the reference.
#[derive(Default)]
pub(crate) struct VocabularyBuilder {
    text: String,
    entries: Vec<Entry>,
}

impl VocabularyBuilder {
    pub(crate) fn push(&mut self, token: &str, id: u32) {
        let start = self.text.len() as u32;
        self.text.push_str(token);
        self.entries.push(Entry { start, end: self.text.len() as u32, id });
    }

    pub(crate) fn finish(self) -> Result<Vocabulary> {
        let Self { text, entries } = self;
        let largest = entries.iter().map(|entry| entry.id).max();
        let largest = largest.ok_or_else(|| Error::bad_input("the vocabulary is empty"))?;
        if largest >= MAX_TOKENS || u32::try_from(text.len()).is_err() {
            return Err(Error::unsupported(format!(
                "the vocabulary reaches id {largest}, and the limits are {MAX_TOKENS} ids and 4 GB"
            )));
        }
        let mut vocabulary = Vocabulary {
            by_id: vec![NONE; largest as usize + 1],
            by_text: vec![NONE; (entries.len() * 2).next_power_of_two()],
            hasher: RandomState::default(),
            num_distinct: 0,
            text,
            entries,
        };
        for index in 0..vocabulary.entries.len() as u32 {
            let (token, id) = vocabulary.entry(index);
            let slot = vocabulary.slot(token);
            vocabulary.num_distinct += u32::from(vocabulary.by_text[slot] == NONE);
            vocabulary.by_text[slot] = index;
            vocabulary.by_id[id as usize] = index;
        }
        Ok(vocabulary)
    }
}

/// The model's own tokens, as its file spells them.
pub(crate) struct Vocabulary {
    text: String,
    entries: Vec<Entry>,
    by_id: Vec<u32>,
    by_text: Vec<u32>,
    hasher: RandomState,
    num_distinct: u32,
}

impl Vocabulary {
    pub(crate) fn id(&self, token: &str) -> Option<u32> {
        self.entries.get(self.by_text[self.slot(token)] as usize).map(|entry| entry.id)
    }

    pub(crate) fn token(&self, id: u32) -> Option<&str> {
        self.by_id.get(id as usize).filter(|&&index| index != NONE).map(|&i| self.entry(i).0)
    }

    /// The largest id plus one.
    pub(crate) fn num_ids(&self) -> u32 {
        self.by_id.len() as u32
    }

    pub(crate) fn num_distinct(&self) -> u32 {
        self.num_distinct
    }

    /// Whether no two tokens share an id.
    pub(crate) fn has_unique_ids(&self) -> bool {
        self.iter().count() == self.entries.len()
    }

    /// Each id with its token, in the order of ids.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, u32)> {
        self.by_id.iter().filter(|&&index| index != NONE).map(|&index| self.entry(index))
    }

    /// Every entry in the order of the file, repeats included.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (&str, u32)> {
        (0..self.entries.len() as u32).map(|index| self.entry(index))
    }

    fn entry(&self, index: u32) -> (&str, u32) {
        let Entry { start, end, id } = self.entries[index as usize];
        (&self.text[start as usize..end as usize], id)
    }

    /// The slot that holds `token`, or the free one where it belongs.
    fn slot(&self, token: &str) -> usize {
        let mut hasher = std::hash::BuildHasher::build_hasher(&self.hasher);
        hasher.write(token.as_bytes());
        let mask = self.by_text.len() - 1;
        let mut slot = hasher.finish() as usize & mask;
        while self.by_text[slot] != NONE && self.entry(self.by_text[slot]).0 != token {
            slot = (slot + 1) & mask;
        }
        slot
    }
}
