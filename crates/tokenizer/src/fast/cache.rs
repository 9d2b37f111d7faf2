//! One thread's memory of the words that it has spelled. A hit reads one cache line.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;

use super::spell::{Spelling, Token};
use crate::Losses;
use crate::vocabulary::MAX_TOKENS;

/// Words up to this length are their own key.
const MAX_SHORT: usize = 15;
/// Longer words are not kept: they hardly ever repeat.
pub const MAX_WORD: usize = 128;
const FIRST_BUCKETS: usize = 1 << 8;
/// 16 MiB.
const MAX_BUCKETS: usize = 1 << 18;
/// 8 MiB.
const MAX_SPILLED: usize = 1 << 21;

/// A short word with its length in the last byte, or a long word's hash. Never zero.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Key(u128);

/// Up to four tokens, each as an id (24 bits) and an end (4 bits), with their number on top of the
/// first. Anything else is spilled: the first lane is all ones, and the second says where to.
#[derive(Clone, Copy, Default)]
pub struct Value([u32; 4]);

impl Value {
    const SPILLED: u32 = u32::MAX;

    /// More than four if the tokens are spilled.
    #[inline(always)]
    pub fn num_tokens(self) -> usize {
        (self.0[0] >> 28) as usize
    }

    #[inline(always)]
    pub fn ids(self) -> [u32; 4] {
        self.0.map(|lane| lane % MAX_TOKENS)
    }

    #[inline(always)]
    pub fn ends(self, start: u32) -> [u32; 4] {
        self.0.map(|lane| start.wrapping_add(lane >> 24 & 15))
    }
}

#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Bucket([(Key, Value); 2]);

pub struct Cache {
    buckets: Vec<Bucket>,
    /// Records of: the counts of tokens and losses, the tokens, and a long word's bytes.
    spilled: Vec<u32>,
    num_inserted: usize,
    hasher: RandomState,
}

impl Default for Cache {
    fn default() -> Self {
        let buckets = vec![Bucket::default(); FIRST_BUCKETS];
        Self { buckets, spilled: Vec::new(), num_inserted: 0, hasher: RandomState::default() }
    }
}

impl Cache {
    /// The key of `text[start..end]`.
    #[inline(always)]
    pub fn key(&self, text: &[u8], start: usize, end: usize) -> Key {
        static MASKS: [u128; MAX_SHORT + 1] = {
            let (mut masks, mut len) = ([0; MAX_SHORT + 1], 0);
            while len <= MAX_SHORT {
                masks[len] = (1 << (8 * len)) - 1;
                len += 1;
            }
            masks
        };
        let len = end - start;
        match text[start..].first_chunk() {
            Some(&bytes) if len <= MAX_SHORT => {
                Key(u128::from_le_bytes(bytes) & MASKS[len] | (len as u128) << 120)
            }
            _ => self.awkward_key(&text[start..end]),
        }
    }

    #[inline(never)]
    fn awkward_key(&self, word: &[u8]) -> Key {
        if word.len() > MAX_SHORT {
            let hash = if word.len() > MAX_WORD { 0 } else { self.hasher.hash_one(word) };
            return Key(u128::from(hash) | (word.len() as u128) << 64 | 0xff << 120);
        }
        let bytes = word.iter().rev().fold(0, |bytes, &byte| bytes << 8 | u128::from(byte));
        Key(bytes | (word.len() as u128) << 120)
    }

    /// What `get` takes to find the key's bucket. It stays right when the cache grows.
    #[inline(always)]
    pub fn hash(key: Key) -> u32 {
        let (low, high) = (key.0 as u64, (key.0 >> 64) as u64);
        let product =
            u128::from(low ^ 0x243f_6a88_85a3_08d3) * u128::from(high ^ 0x9e37_79b9_7f4a_7c15);
        let folded = product as u64 ^ (product >> 64) as u64;
        (folded ^ folded >> 32) as u32
    }

    #[inline(always)]
    fn index(&self, hash: u32) -> usize {
        hash as usize & (self.buckets.len() - 1)
    }

    #[inline(always)]
    pub fn prefetch(&self, hash: u32) {
        trainio_core::cpu::prefetch(self.buckets.as_ptr().wrapping_add(self.index(hash)));
    }

    #[inline(always)]
    pub fn get(&self, key: Key, hash: u32) -> Option<Value> {
        let Bucket(ways) = &self.buckets[self.index(hash)];
        let (found, value) = &ways[usize::from(ways[1].0 == key)];
        (*found == key).then_some(*value)
    }

    /// The tokens and losses of a spilled value, unless it is another word's with the same hash.
    #[inline]
    pub fn spilled(&self, value: Value, word: &[u8]) -> Option<(&[Token], Losses)> {
        let (&counts, rest) = self.spilled[value.0[1] as usize..].split_first()?;
        let [num_tokens, num_dropped, num_unknown, _] = counts.to_le_bytes();
        let (tokens, rest) = rest.split_at(2 * num_tokens as usize);
        let losses = Losses {
            num_dropped_chars: num_dropped.into(),
            num_unknown_tokens: num_unknown.into(),
        };
        let is_same = word.len() <= MAX_SHORT || bytemuck::cast_slice(rest).starts_with(word);
        is_same.then(|| (bytemuck::cast_slice(tokens), losses))
    }

    /// Keeps a word of at most [`MAX_WORD`] bytes, which has no more tokens or losses than bytes.
    pub fn insert(&mut self, key: Key, word: &[u8], spelling: &Spelling) {
        if self.spilled.len() > MAX_SPILLED {
            self.spilled.clear();
            let entries = self.buckets.iter_mut().flat_map(|bucket| &mut bucket.0);
            entries.filter(|it| it.1.num_tokens() > 4).for_each(|it| *it = Default::default());
        }
        self.num_inserted += 1;
        if self.num_inserted > self.buckets.len() / 2 && self.buckets.len() < MAX_BUCKETS {
            self.grow();
        }
        let value = self.pack(word, spelling);
        self.place(key, value);
    }

    fn pack(&mut self, word: &[u8], Spelling { tokens, losses, .. }: &Spelling) -> Value {
        if word.len() <= MAX_SHORT && tokens.len() <= 4 && *losses == Losses::default() {
            let mut lanes = [(tokens.len() as u32) << 28, 0, 0, 0];
            lanes.iter_mut().zip(tokens).for_each(|(lane, it)| *lane |= it.id | it.end << 24);
            return Value(lanes);
        }
        let value = Value([Value::SPILLED, self.spilled.len() as u32, 0, 0]);
        let counts = [tokens.len() as u64, losses.num_dropped_chars, losses.num_unknown_tokens, 0];
        self.spilled.push(u32::from_le_bytes(counts.map(|count| count as u8)));
        self.spilled.extend_from_slice(bytemuck::cast_slice(tokens));
        if word.len() > MAX_SHORT {
            let at = self.spilled.len();
            self.spilled.resize(at + word.len().div_ceil(4), 0);
            bytemuck::cast_slice_mut(&mut self.spilled[at..])[..word.len()].copy_from_slice(word);
        }
        value
    }

    /// Early words tend to be common ones, so a newcomer only seldom takes the first way.
    fn place(&mut self, key: Key, value: Value) {
        let index = self.index(Self::hash(key));
        let Bucket(ways) = &mut self.buckets[index];
        if ways[0].0 == Key::default() {
            ways[0] = (key, value);
        } else if self.num_inserted.is_multiple_of(8) {
            *ways = [(key, value), ways[0]];
        } else {
            ways[1] = (key, value);
        }
    }

    #[cold]
    fn grow(&mut self) {
        let larger = vec![Bucket::default(); self.buckets.len() * 4];
        for (key, value) in std::mem::replace(&mut self.buckets, larger).iter().flat_map(|it| it.0)
        {
            if key != Key::default() {
                self.place(key, value);
            }
        }
    }
}
