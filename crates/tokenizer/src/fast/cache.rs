//! A cache from words to their tokens, shared by all threads. A hit reads one cache line and takes
//! no lock.
//!
//! An entry is written once and never changed, so readers need no protection from writers. A table
//! that is full is replaced: by a larger one with the same entries, or at the limit by an empty
//! one.

use std::hash::BuildHasher;
use std::hint::select_unpredictable;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

use bytemuck::Zeroable;
use foldhash::fast::FixedState;

use super::models::Token;
use super::pages::Pages;
use crate::Losses;

/// Words up to this length are their own key.
pub(super) const MAX_SHORT: usize = 15;
/// Longer words are not kept: they hardly ever repeat.
pub(super) const MAX_WORD: usize = 255;
const FIRST_BUCKETS: usize = 1 << 10;
/// 32 MiB.
const MAX_BUCKETS: usize = 1 << 19;
/// How many buckets are probed for a key, starting at its home bucket.
const MAX_DISTANCE: usize = 8;
/// The spill area has 16 MiB. It holds the words and tokens that do not fit in an entry.
const SPILL_CELLS: usize = 1 << 21;
/// The most spill cells that a thread reserves at a time, so that the counter is seldom contended.
const MAX_RESERVED_CELLS: usize = 1 << 10;

/// A short word or the hash of a long one. The last byte has the tags, and a short word's length.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Key {
    low: u64,
    high: u64,
}

impl Key {
    const PIECE: u64 = 0x10 << 56;
    const LONG: u64 = 0x20 << 56;
    /// The value of `high` while an entry is being written.
    const BUSY: u64 = 0x40 << 56;

    /// The key of the first `len` of `bytes`, which is at most [`MAX_SHORT`].
    #[inline(always)]
    pub(super) fn short(bytes: [u8; 16], len: usize) -> Self {
        static MASKS: [u128; MAX_SHORT + 1] = {
            let (mut masks, mut len) = ([0; MAX_SHORT + 1], 0);
            while len <= MAX_SHORT {
                masks[len] = (1 << (8 * len)) - 1;
                len += 1;
            }
            masks
        };
        let word = u128::from_le_bytes(bytes) & MASKS[len];
        Self { low: word as u64, high: (word >> 64) as u64 | (len as u64) << 56 }
    }

    #[inline(always)]
    pub(super) fn of(text: &[u8], word: Range<usize>) -> Self {
        let len = word.len();
        if len > MAX_SHORT {
            let low = if len > MAX_WORD { 0 } else { FixedState::default().hash_one(&text[word]) };
            return Self { low, high: len as u64 | Self::LONG };
        }
        let bytes = text[word.start..].first_chunk().copied().unwrap_or_else(|| {
            let mut padded = [0; 16];
            padded[..len].copy_from_slice(&text[word]);
            padded
        });
        Self::short(bytes, len)
    }

    /// The key of the same bytes as a piece of a longer word, which may get different tokens.
    #[inline(always)]
    pub(super) fn as_piece(self, is_piece: bool) -> Self {
        Self { high: self.high | if is_piece { Self::PIECE } else { 0 }, ..self }
    }

    pub(super) fn is_piece(self) -> bool {
        self.high & Self::PIECE != 0
    }

    /// The hash that selects the key's home bucket, in a table of any size.
    #[inline(always)]
    pub(super) fn hash(self) -> u32 {
        let product = u128::from(self.low ^ 0x243f_6a88_85a3_08d3)
            * u128::from(self.high ^ 0x9e37_79b9_7f4a_7c15);
        ((product as u64 ^ (product >> 64) as u64) >> 24) as u32
    }
}

/// Two tokens of 32 bits each. The low 24 bits are the id, and the high 8 bits are the byte offset
/// at which the token ends in its word.
#[derive(Clone, Copy, Default)]
pub(super) struct TokenPair(u64);

impl TokenPair {
    fn of(tokens: &[Token]) -> Self {
        let lane = |index| tokens.get(index).map_or(0, |it: &Token| it.id | it.end << 24);
        Self(u64::from(lane(0)) | u64::from(lane(1)) << 32)
    }

    #[inline(always)]
    pub(super) fn ids(self) -> [u32; 2] {
        let ids = self.0 & 0x00ff_ffff_00ff_ffff;
        [ids as u32, (ids >> 32) as u32]
    }

    #[inline(always)]
    pub(super) fn ends(self, start: u32) -> [u32; 2] {
        [self.0 >> 24, self.0 >> 56].map(|end| start.wrapping_add(u32::from(end as u8)))
    }
}

/// The tokens of a cached word.
///
/// Up to four tokens of a short word are stored inline. Their ends are below 16, which leaves the
/// top four bits free for the number of tokens. Anything else goes to the spill area: then those
/// four bits are all ones, and the other bits locate the tokens.
#[derive(Clone, Copy, Default)]
pub(super) struct Value([u64; 2]);

impl Value {
    const COUNT: u64 = 15 << 60;

    /// More than four if the tokens are spilled.
    #[inline(always)]
    pub(super) fn num_tokens(self) -> usize {
        (self.0[0] >> 60) as usize
    }

    #[inline(always)]
    pub(super) fn pairs(self) -> [TokenPair; 2] {
        [TokenPair(self.0[0] & !Self::COUNT), TokenPair(self.0[1])]
    }

    /// The first cell of a spilled value. The cells hold a long word's bytes, and then its tokens.
    #[inline(always)]
    fn first_cell(self) -> usize {
        self.0[1] as usize % SPILL_CELLS
    }
}

/// The tokens of a word whose value is spilled.
pub(super) struct Spilled<'a> {
    /// The cells from the first token on. There are at least [`Self::SLACK`] more than the tokens
    /// need.
    cells: &'a [AtomicU64],
    pub num_tokens: usize,
    pub losses: Losses,
}

impl Spilled<'_> {
    pub(super) const SLACK: usize = 4;

    #[inline(always)]
    pub(super) fn pair(&self, index: usize) -> TokenPair {
        TokenPair(self.cells[index].load(Relaxed))
    }
}

#[derive(Zeroable)]
struct Entry {
    low: AtomicU64,
    /// Written last. A reader that finds its own `high` here also sees the other fields.
    high: AtomicU64,
    value: [AtomicU64; 2],
}

impl Entry {
    #[inline(always)]
    fn read(&self) -> (Key, Value) {
        let high = self.high.load(Acquire);
        let value = Value([self.value[0].load(Relaxed), self.value[1].load(Relaxed)]);
        (Key { low: self.low.load(Relaxed), high }, value)
    }

    fn write(&self, key: Key, value: Value) {
        self.low.store(key.low, Relaxed);
        self.value[0].store(value.0[0], Relaxed);
        self.value[1].store(value.0[1], Relaxed);
        self.high.store(key.high, Release);
    }
}

#[derive(Zeroable)]
#[repr(align(64))]
struct Bucket([Entry; 2]);

/// A counter on a cache line of its own, so that counting does not disturb readers.
#[derive(Default)]
#[repr(align(64))]
struct Counter(AtomicUsize);

struct Spill {
    cells: Pages<AtomicU64>,
    num_taken: Counter,
}

struct Table {
    buckets: Pages<Bucket>,
    spill: Arc<Spill>,
    num_entries: Counter,
}

impl Table {
    fn new(num_buckets: usize) -> Self {
        let cells = Pages::new(SPILL_CELLS + Spilled::SLACK);
        let spill = Arc::new(Spill { cells, num_taken: Counter::default() });
        Self { buckets: Pages::new(num_buckets), spill, num_entries: Counter::default() }
    }

    fn has_full_spill(&self) -> bool {
        self.spill.num_taken.0.load(Relaxed) > SPILL_CELLS
    }

    fn is_full(&self) -> bool {
        // A small table is replaced early, because the words in it are the most common ones, and
        // should have their own bucket.
        let len = self.buckets.len();
        let limit = if len < MAX_BUCKETS / 2 { len / 2 } else { len + len / 4 };
        self.num_entries.0.load(Relaxed) > limit || self.has_full_spill()
    }

    fn successor(&self) -> Self {
        let len = self.buckets.len();
        if len == MAX_BUCKETS || self.has_full_spill() {
            return Self::new(len);
        }
        let larger = Self {
            buckets: Pages::new(MAX_BUCKETS.min(len * 4)),
            spill: self.spill.clone(),
            num_entries: Counter(self.num_entries.0.load(Relaxed).into()),
        };
        for (key, value) in self.buckets.iter().flat_map(|it| &it.0).map(Entry::read) {
            if ![0, Key::BUSY].contains(&key.high) {
                let mut probe_sequence = larger.probe_sequence(key.hash());
                probe_sequence
                    .find(|it| it.high.load(Relaxed) == 0)
                    .inspect(|it| it.write(key, value));
            }
        }
        larger
    }

    /// The entries that can hold a key, in probe order.
    #[inline(always)]
    fn probe_sequence(&self, hash: u32) -> impl Iterator<Item = &Entry> {
        let (buckets, first) = (&*self.buckets, 2 * hash as usize);
        (first..first + 2 * MAX_DISTANCE)
            .map(|at| &buckets[(at / 2) & (buckets.len() - 1)].0[at % 2])
    }
}

/// The table that is in use.
///
/// No thread waits for the lock, because an old table still gives correct answers. The holder may
/// be copying a table, or may not exist any more after a fork.
pub(super) struct Cache(Mutex<Arc<Table>>);

impl Default for Cache {
    fn default() -> Self {
        Self(Mutex::new(Arc::new(Table::new(FIRST_BUCKETS))))
    }
}

impl Cache {
    pub(super) fn view(&self) -> View {
        let table = self.0.try_lock().map(|table| table.clone()).unwrap_or_else(|_| {
            // This private table is marked as full, so each refresh tries again for the shared one.
            let num_entries = Counter(FIRST_BUCKETS.into());
            Arc::new(Table { num_entries, ..Table::new(FIRST_BUCKETS) })
        });
        View { table, reserved: 0..0, last_reserved: 0, num_inserted: 0 }
    }
}

/// One thread's handle to a table.
pub(super) struct View {
    table: Arc<Table>,
    /// The spill cells that this thread has reserved and not yet written.
    reserved: Range<usize>,
    /// How many cells it reserved last time. A view may serve only one short text, so this starts
    /// small.
    last_reserved: usize,
    /// Entries that the table has not counted yet.
    num_inserted: usize,
}

/// What the hot loops need of a table, small enough to stay in registers.
#[derive(Clone, Copy)]
pub(super) struct Buckets<'a>(&'a [Bucket]);

impl Buckets<'_> {
    #[inline(always)]
    fn index(self, hash: u32) -> usize {
        hash as usize & (self.0.len() - 1)
    }

    #[inline(always)]
    pub(super) fn prefetch(self, hash: u32) {
        trainio_cpu::prefetch(self.0.as_ptr().wrapping_add(self.index(hash)));
    }

    /// Probes only the key's home bucket, without a branch. Returns whether the key was found, and
    /// a value that is valid only if it was.
    #[inline(always)]
    pub(super) fn probe_home(self, key: Key, hash: u32) -> (bool, Value) {
        let Bucket([first, second]) = &self.0[self.index(hash)];
        let is_first = first.low.load(Relaxed) == key.low;
        let (found, value) = select_unpredictable(is_first, first, second).read();
        ((found.low ^ key.low | found.high ^ key.high) == 0, value)
    }
}

impl View {
    #[inline(always)]
    pub(super) fn buckets(&self) -> Buckets<'_> {
        assert!(!self.table.buckets.is_empty());
        Buckets(&self.table.buckets)
    }

    #[inline(always)]
    pub(super) fn get(&self, key: Key, hash: u32) -> Option<Value> {
        let entries = self.table.probe_sequence(hash).map(Entry::read);
        entries.take_while(|it| it.0.high != 0).find(|it| it.0 == key).map(|it| it.1)
    }

    #[inline(always)]
    pub(super) fn prefetch_spilled(&self, value: Value) {
        trainio_cpu::prefetch(&self.table.spill.cells[value.first_cell()]);
    }

    /// Whether a value is this word's, and not that of another with the same hash.
    #[inline(always)]
    pub(super) fn belongs_to(&self, value: Value, word: &[u8]) -> bool {
        let cells = &self.table.spill.cells[value.first_cell()..];
        cells_of(word).zip(cells).fold(0, |bits, (ours, it)| bits | ours ^ it.load(Relaxed)) == 0
    }

    /// The tokens of a spilled value, whose word has `len` bytes.
    #[inline(always)]
    pub(super) fn spilled(&self, value: Value, len: usize) -> Spilled<'_> {
        let [num_tokens, num_dropped, num_unknown, ..] = value.0[0].to_le_bytes();
        let losses = Losses {
            num_dropped_chars: num_dropped.into(),
            num_unknown_tokens: num_unknown.into(),
        };
        let cells = &self.table.spill.cells[value.first_cell() + num_cells(len)..];
        Spilled { cells, num_tokens: num_tokens.into(), losses }
    }

    /// Caches a word. It must have at most [`MAX_WORD`] bytes, and no more tokens or losses than
    /// bytes.
    pub(super) fn insert(&mut self, key: Key, word: &[u8], tokens: &[Token], losses: Losses) {
        let value = if word.len() <= MAX_SHORT && tokens.len() <= 4 && losses == Losses::default() {
            let later = tokens.get(2..).unwrap_or_default();
            Value([TokenPair::of(tokens).0 | (tokens.len() as u64) << 60, TokenPair::of(later).0])
        } else {
            let pairs = tokens.chunks(2).map(|pair| TokenPair::of(pair).0);
            let Some(first) = self.reserve(num_cells(word.len()) + pairs.len()) else { return };
            let contents = cells_of(word).chain(pairs).zip(&self.table.spill.cells[first..]);
            contents.for_each(|(content, cell)| cell.store(content, Relaxed));
            let counts = losses.num_dropped_chars << 8 | losses.num_unknown_tokens << 16;
            Value([Value::COUNT | counts | tokens.len() as u64, first as u64])
        };
        self.num_inserted += 1;
        for entry in self.table.probe_sequence(key.hash()) {
            let found = entry.read().0;
            let claim = || entry.high.compare_exchange(0, Key::BUSY, Relaxed, Relaxed).is_ok();
            if found == key {
                return;
            } else if found.high == 0 && claim() {
                return entry.write(key, value);
            }
        }
    }

    /// The first of `count` cells to write, unless the table has none left.
    fn reserve(&mut self, count: usize) -> Option<usize> {
        if self.reserved.len() < count {
            self.last_reserved = (2 * self.last_reserved).clamp(count, MAX_RESERVED_CELLS);
            let first = self.table.spill.num_taken.0.fetch_add(self.last_reserved, Relaxed);
            self.reserved = Some(first..first + self.last_reserved)
                .filter(|reserved| reserved.end <= SPILL_CELLS)?;
        }
        self.reserved.start += count;
        Some(self.reserved.start - count)
    }

    /// Moves on to the next table if this one is full. Values that were read earlier are then
    /// invalid.
    pub(super) fn refresh(&mut self, cache: &Cache) {
        if self.num_inserted > 0 {
            self.table.num_entries.0.fetch_add(std::mem::take(&mut self.num_inserted), Relaxed);
        }
        if !self.table.is_full() {
            return;
        }
        let Ok(mut current) = cache.0.try_lock() else { return };
        if Arc::ptr_eq(&current, &self.table) {
            *current = Arc::new(current.successor());
        }
        (self.table, self.reserved) = (current.clone(), 0..0);
    }
}

/// How many cells hold the bytes of a word. A short one needs none, as its key has them.
#[inline(always)]
fn num_cells(len: usize) -> usize {
    if len > MAX_SHORT { len.div_ceil(8) } else { 0 }
}

/// The content of those cells. The last may overlap the one before it.
#[inline(always)]
fn cells_of(word: &[u8]) -> impl Iterator<Item = u64> {
    (0..num_cells(word.len())).map(move |index| {
        let bytes = word[(8 * index).min(word.len() - 8)..].first_chunk();
        u64::from_le_bytes(bytes.copied().unwrap_or_default())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tokens from which the word's number can be recovered.
    fn tokens_of(number: u32) -> Vec<Token> {
        (1..=1 + number % 7).map(|end| Token { id: number + end, end }).collect()
    }

    fn cached_ids(view: &View, key: Key, word: &[u8]) -> Option<Vec<u32>> {
        let value = view.get(key, key.hash()).filter(|&value| view.belongs_to(value, word))?;
        if value.num_tokens() <= 4 {
            return Some(value.pairs().map(TokenPair::ids).concat()[..value.num_tokens()].into());
        }
        let spilled = view.spilled(value, word.len());
        Some((0..spilled.num_tokens).map(|at| spilled.pair(at / 2).ids()[at % 2]).collect())
    }

    /// Four threads ask for the same words. Returns the share that they found.
    fn share_found(cache: &Cache, num_words: u32, width: usize) -> f64 {
        let work = || {
            let (mut view, mut num_found) = (cache.view(), 0);
            for number in 0..num_words {
                let (word, tokens) = (format!("{number:width$}").into_bytes(), tokens_of(number));
                let key = Key::of(&word, 0..word.len());
                if let Some(ids) = cached_ids(&view, key, &word) {
                    assert!(ids.into_iter().eq(tokens.iter().map(|token| token.id)));
                    num_found += 1;
                } else {
                    view.insert(key, &word, &tokens, Losses::default());
                    view.refresh(cache);
                }
            }
            num_found
        };
        let num_found: u32 = std::thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(work)).into_iter().map(|it| it.join().unwrap()).sum()
        });
        f64::from(num_found) / f64::from(4 * num_words)
    }

    #[test]
    fn a_cache_that_has_been_full_still_learns() {
        // Short words fill the buckets first, and long ones the spill.
        for (num_words, width) in [(700_000, 8), (90_000, 200)] {
            let cache = Cache::default();
            share_found(&cache, num_words, width);
            // The table may start again in any round. Shortly before that, about one word in twenty
            // finds no free entry near its bucket.
            let shares = [(); 4].map(|()| share_found(&cache, 2000, width + 1));
            assert!(shares.iter().any(|&share| share > 0.9), "{shares:?}");
        }
    }

    #[test]
    fn views_that_serve_one_word_each_do_not_fill_the_spill() {
        let (cache, word) = (Cache::default(), |number| format!("{number:20}").into_bytes());
        for number in 0..5000 {
            let mut view = cache.view();
            view.insert(
                Key::of(&word(number), 0..20),
                &word(number),
                &tokens_of(0),
                Losses::default(),
            );
            view.refresh(&cache);
        }
        assert_eq!(cached_ids(&cache.view(), Key::of(&word(0), 0..20), &word(0)), Some(vec![1]));
    }

    #[test]
    fn nobody_waits_for_the_lock() {
        let cache = Cache::default();
        let held = cache.0.lock().unwrap();
        let mut view = cache.view();
        view.refresh(&cache);
        drop(held);
        view.refresh(&cache);
        assert!(Arc::ptr_eq(&view.table, &cache.0.lock().unwrap()));
    }
}
