//! The hot loops: words to ids, through the cache.
//!
//! Words go through in batches, and each loop does one thing to all of them. That hides memory
//! latency, and leaves few branches. Most words are found in their home bucket in the cache, and
//! their tokens are copied at once. The others are queued, so that the model can encode many
//! together.

use std::ops::Range;

use fearless_simd::Level;

use super::Output;
use super::cache::{Cache, Key, MAX_SHORT, MAX_WORD, Spilled, TokenPair, Value, View};
use super::models::{BatchTokens, CharPairs, Word, WordModel};
use super::split::{Cuts, MAX_WORDS, Split};

/// Pieces of words are looked up once there are this many.
const MAX_BATCH: usize = 2 * MAX_WORDS;
/// The queue is flushed once it has this many words, or once [`MAX_FOUND`] tokens of cache hits are
/// buffered.
const MAX_WAITING: usize = 192;
const MAX_FOUND: usize = 8192;
/// Room for the tokens of one more batch, and for copies that read past the end.
const FOUND_ROOM: usize = MAX_FOUND + 4 * MAX_BATCH + 8;

#[derive(Clone, Copy, Default)]
struct Lookup {
    key: Key,
    start: usize,
    len: u32,
    hash: u32,
}

impl Lookup {
    #[inline(always)]
    fn range(&self) -> Range<usize> {
        self.start..self.start + self.len as usize
    }
}

/// A queued word: one that is not in its home bucket, or whose tokens are in the spill area.
struct Waiting {
    lookup: Lookup,
    /// How many of the buffered tokens of cache hits come before this word.
    position: usize,
    source: WordSource,
}

#[derive(Clone, Copy)]
enum WordSource {
    Unknown,
    Cache(Value),
    /// The word's index among those that the model encodes.
    Model(usize),
}

/// One thread's working space. It is empty between texts.
pub(super) struct Workspace {
    cache: View,
    batch: Box<[Lookup; MAX_BATCH]>,
    batch_len: usize,
    found_ids: Box<[u32; FOUND_ROOM]>,
    found_ends: Box<[u32; FOUND_ROOM]>,
    num_found: usize,
    /// For each word of a batch that must be queued, its index in the batch and its
    /// [`Waiting::position`].
    gaps: Box<[[u32; 2]; MAX_BATCH]>,
    waiting: Vec<Waiting>,
    /// The words for the model to encode, and their keys.
    new_words: Vec<Word>,
    new_keys: Vec<Key>,
    /// For each hash, the index of the latest such word in `new_words`. A new word often occurs
    /// again within a few lines.
    recent: Box<[u16; 1024]>,
    batch_tokens: BatchTokens,
}

impl Workspace {
    pub(super) fn new(cache: &Cache) -> Self {
        Self {
            cache: cache.view(),
            batch: Box::new([Lookup::default(); _]),
            batch_len: 0,
            found_ids: bytemuck::zeroed_box(),
            found_ends: bytemuck::zeroed_box(),
            num_found: 0,
            gaps: bytemuck::zeroed_box(),
            waiting: Vec::new(),
            new_words: Vec::new(),
            new_keys: Vec::new(),
            recent: bytemuck::zeroed_box(),
            batch_tokens: BatchTokens::default(),
        }
    }
}

/// Takes the words of one text in order. Their tokens get ends that count from its start.
pub(super) struct Words<'a, 'b> {
    pub space: &'a mut Workspace,
    pub cache: &'a Cache,
    pub word_model: &'a dyn WordModel,
    /// Where long words may be cut. If this is set, each word must be valid UTF-8.
    pub char_pairs: Option<&'a CharPairs>,
    pub text: &'a [u8],
    pub out: &'a mut Output<'b>,
}

impl Words<'_, '_> {
    /// Takes all the words of `text`, which is the same as `self.text`.
    pub(super) fn push_all(&mut self, split: &dyn Split, text: &str) {
        let (level, mut cuts, mut start): (_, Cuts, _) = (Level::new(), [0; _], 0);
        while start < text.len() {
            let count = split.split(level, text, start, &mut cuts);
            let mut ends = &cuts[..count];
            while let [end, rest @ ..] = &ends[self.push_short(&mut start, ends)..] {
                self.push(start..*end);
                (start, ends) = (*end, rest);
            }
            self.look_up();
        }
    }

    /// Takes words for as long as they are short and there is room, and returns how many.
    #[inline(always)]
    fn push_short(&mut self, start: &mut usize, ends: &[usize]) -> usize {
        let Workspace { cache, batch, batch_len, .. } = &mut *self.space;
        let (buckets, text, mut count) = (cache.buckets(), self.text, 0);
        for (&end, lookup) in ends.iter().zip(&mut batch[*batch_len..]) {
            let len = end - *start;
            let Some(&bytes) = text[*start..].first_chunk().filter(|_| len <= MAX_SHORT) else {
                break;
            };
            let key = Key::short(bytes, len);
            *lookup = Lookup { key, start: *start, len: len as u32, hash: key.hash() };
            buckets.prefetch(lookup.hash);
            *start = end;
            count += 1;
        }
        *batch_len += count;
        count
    }

    /// Takes a word, which is not empty.
    #[inline]
    pub(super) fn push(&mut self, word: Range<usize>) {
        let (text, mut start) = (self.text, word.start);
        // Scripts that are written without spaces have three bytes to a character.
        let is_run = word.len() > MAX_SHORT && text[word.end - 3] & 0xf0 == 0xe0;
        let Some(char_pairs) = self.char_pairs.filter(|_| is_run) else {
            return self.add(word, false);
        };
        char_pairs.for_each_cut(text, word.clone(), |ends| {
            for &end in ends {
                let is_piece = end - start < word.len() && char_pairs.pieces_can_differ;
                self.add(start..end, is_piece);
                start = end;
            }
        });
    }

    #[inline(always)]
    fn add(&mut self, word: Range<usize>, is_piece: bool) {
        if self.space.batch_len == MAX_BATCH {
            self.look_up();
        }
        let Workspace { cache, batch, batch_len, .. } = &mut *self.space;
        let key = Key::of(self.text, word.clone()).as_piece(is_piece);
        let lookup = Lookup { key, start: word.start, len: word.len() as u32, hash: key.hash() };
        cache.buckets().prefetch(lookup.hash);
        batch[*batch_len] = lookup;
        *batch_len += 1;
    }

    /// Appends the tokens of all words that are still in the batch or the queue.
    pub(super) fn finish(mut self) {
        self.look_up();
        self.flush();
    }

    /// Looks the batch up in the cache, buffers the tokens of the hits, and queues the other words.
    fn look_up(&mut self) {
        let num_gaps = match self.out.ends {
            Some(_) => self.space.copy_hits::<true>(),
            None => self.space.copy_hits::<false>(),
        };
        let Workspace { cache, batch, gaps, waiting, .. } = &mut *self.space;
        waiting.extend(gaps[..num_gaps].iter().map(|&[index, position]| {
            let lookup = batch[index as usize];
            let (is_found, value) = cache.buckets().probe_home(lookup.key, lookup.hash);
            let source = if is_found {
                cache.prefetch_spilled(value);
                WordSource::Cache(value)
            } else {
                cache.buckets().prefetch(lookup.hash.wrapping_add(1));
                WordSource::Unknown
            };
            Waiting { lookup, position: position as usize, source }
        }));
        self.space.batch_len = 0;
        if self.space.waiting.len() >= MAX_WAITING || self.space.num_found >= MAX_FOUND {
            self.flush();
        }
    }

    /// Encodes the queued words, and appends all tokens in order.
    fn flush(&mut self) {
        let Self { space, text, out, .. } = self;
        space.find_sources(text);
        if !space.new_words.is_empty() {
            self.word_model.encode_all(text, &space.new_words, &mut space.batch_tokens);
        }
        match out.ends {
            Some(_) => space.append_tokens::<true>(out),
            None => space.append_tokens::<false>(out),
        }
        space.waiting.clear();
        space.num_found = 0;
        let new_words = space.new_words.drain(..).zip(space.new_keys.drain(..));
        for (number, (word, key)) in new_words.enumerate() {
            if word.range.len() <= MAX_WORD {
                let (tokens, losses) = space.batch_tokens.get(number);
                space.cache.insert(key, &text[word.range], tokens, losses);
            }
        }
        space.cache.refresh(self.cache);
    }
}

impl Workspace {
    /// Copies the tokens of the words that are stored inline in their home bucket, and returns the
    /// number of other words.
    #[inline(never)]
    fn copy_hits<const WITH_ENDS: bool>(&mut self) -> usize {
        let buckets = self.cache.buckets();
        let (mut count, mut num_gaps) = (self.num_found, 0);
        let (ids, ends, gaps) = (&mut *self.found_ids, &mut *self.found_ends, &mut *self.gaps);
        for (lookup, index) in self.batch[..self.batch_len].iter().zip(0..) {
            let (is_found, value) = buckets.probe_home(lookup.key, lookup.hash);
            // Storing all of this for every word is faster than branching on what is needed.
            assert!(count <= FOUND_ROOM - 4);
            ids[count..count + 4].copy_from_slice(value.pairs().map(TokenPair::ids).as_flattened());
            if WITH_ENDS {
                let four = value.pairs().map(|pair| pair.ends(lookup.start as u32));
                ends[count..count + 4].copy_from_slice(four.as_flattened());
            }
            gaps[num_gaps % MAX_BATCH] = [index, count as u32];
            let is_hit = is_found & (value.num_tokens() <= 4);
            count += std::hint::select_unpredictable(is_hit, value.num_tokens(), 0);
            num_gaps += usize::from(!is_hit);
        }
        self.num_found = count;
        num_gaps
    }

    /// Does a full cache lookup for each queued word, and lists the misses for the model to encode.
    fn find_sources(&mut self, text: &[u8]) {
        let Self { cache, waiting, new_words, new_keys, recent, .. } = self;
        for Waiting { lookup, source, .. } in waiting {
            let word = &text[lookup.range()];
            let value = match *source {
                WordSource::Cache(value) => Some(value),
                _ => cache.get(lookup.key, lookup.hash),
            };
            if let Some(value) = value.filter(|&value| cache.belongs_to(value, word)) {
                *source = WordSource::Cache(value);
                continue;
            }
            let latest = &mut recent[lookup.hash as usize % recent.len()];
            let is_repeated = new_keys.get(usize::from(*latest)) == Some(&lookup.key)
                && text[new_words[usize::from(*latest)].range.clone()] == *word;
            if !is_repeated {
                *latest = new_words.len() as u16;
                new_words.push(Word { range: lookup.range(), is_piece: lookup.key.is_piece() });
                new_keys.push(lookup.key);
            }
            *source = WordSource::Model(usize::from(*latest));
        }
    }

    fn append_tokens<const WITH_ENDS: bool>(&self, out: &mut Output) {
        let mut done = 0;
        for &Waiting { lookup, position, source } in &self.waiting {
            self.append_found::<WITH_ENDS>(done..position, out);
            done = position;
            let start = lookup.start as u32;
            match source {
                WordSource::Cache(value) if value.num_tokens() <= 4 => {
                    append_pairs::<WITH_ENDS, 2>(value.pairs(), value.num_tokens(), start, out);
                }
                WordSource::Cache(value) => {
                    const STEP: usize = Spilled::SLACK;
                    let spilled = self.cache.spilled(value, lookup.len as usize);
                    for first in (0..spilled.num_tokens).step_by(2 * STEP) {
                        let pairs = std::array::from_fn(|index| spilled.pair(first / 2 + index));
                        let count = (spilled.num_tokens - first).min(2 * STEP);
                        append_pairs::<WITH_ENDS, STEP>(pairs, count, start, out);
                    }
                    out.losses += spilled.losses;
                }
                WordSource::Model(number) => {
                    let (tokens, losses) = self.batch_tokens.get(number);
                    out.extend(tokens, lookup.start, losses);
                }
                WordSource::Unknown => unreachable!("every word has been given a source"),
            }
        }
        self.append_found::<WITH_ENDS>(done..self.num_found, out);
    }

    #[inline(always)]
    fn append_found<const WITH_ENDS: bool>(&self, range: Range<usize>, out: &mut Output) {
        let append = |to: &mut Vec<u32>, from: &[u32; FOUND_ROOM]| match range.len() {
            count @ ..=8 => append_first(to, &from[range.start..range.start + 8], count),
            _ => to.extend_from_slice(&from[range.clone()]),
        };
        append(out.ids, &self.found_ids);
        if WITH_ENDS && let Some(ends) = &mut out.ends {
            append(ends, &self.found_ends);
        }
    }
}

#[inline(always)]
fn append_pairs<const WITH_ENDS: bool, const N: usize>(
    pairs: [TokenPair; N],
    count: usize,
    start: u32,
    out: &mut Output,
) {
    append_first(out.ids, pairs.map(TokenPair::ids).as_flattened(), count);
    if WITH_ENDS && let Some(ends) = &mut out.ends {
        append_first(ends, pairs.map(|pair| pair.ends(start)).as_flattened(), count);
    }
}

/// Appends the first `count` of `values`. It copies all of them and truncates, because a copy of
/// constant length needs no call to `memcpy`.
#[inline(always)]
fn append_first(to: &mut Vec<u32>, values: &[u32], count: usize) {
    let len = to.len() + count;
    to.extend_from_slice(values);
    to.truncate(len);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fast::models::Token;

    #[test]
    fn words_with_the_same_hash_are_told_apart() {
        let text = b"a word of many bytesa word of many bitesa word of many bates";
        let (mut space, key) = (Workspace::new(&Cache::default()), Key::of(text, 0..20));
        space.cache.insert(key, &text[..20], &[Token { id: 7, end: 20 }], Default::default());
        space.waiting.extend([0, 20, 40, 40].map(|start| Waiting {
            lookup: Lookup { key, start, len: 20, hash: key.hash() },
            position: 0,
            source: WordSource::Unknown,
        }));
        space.find_sources(text);
        let sources: Vec<_> = space.waiting.iter().map(|word| word.source).collect();
        use WordSource::{Cache as Cached, Model};
        assert!(matches!(sources[..], [Cached(_), Model(0), Model(1), Model(1)]));
    }
}
