//! Fills each pack with random samples, and finishes it with the one or two that fit best.
//!
//! Lengths are drawn in proportion to their counts. That makes each pack a representative mix, and
//! keeps the remaining lengths as varied as the whole dataset, so late packs can be filled as
//! exactly as early ones.

use std::cmp::Reverse;

use trainio_core::{Progress, Result};
use trainio_shuffle::StableRandom;

use super::layout::Layout;
use super::stock::Stock;

/// Each pattern is used `1 + samples_left / SAMPLES_PER_REPEAT` times, so the work grows only with
/// the logarithm of the number of samples.
const SAMPLES_PER_REPEAT: u32 = 16_384;
/// How many times to draw again if a class has too few samples for all repeats of the pattern.
const MAX_REDRAWS: usize = 4;
/// To finish a pack, at least `MIN_PAIRS` pairs of samples are tried, and up to `MAX_PAIRS` while
/// none fits exactly.
const MIN_PAIRS: usize = 3;
const MAX_PAIRS: usize = 48;

pub(super) fn exact_fill(
    stock: Stock,
    pack_size: u32,
    random: &mut StableRandom,
    progress: &dyn Progress,
) -> Result<Layout> {
    let mut filler = Filler { stock, random, pattern: Vec::new(), room: 0, repeats: 0 };
    let mut layout = Layout::default();
    while filler.stock.num_samples() > 0 {
        progress.advance(0)?;
        filler.fill(pack_size);
        let repeats = filler.stock.repeat(&filler.pattern, filler.repeats);
        layout.push(filler.pattern.drain(..), repeats);
    }
    Ok(layout)
}

struct Filler<'a> {
    stock: Stock<'a>,
    random: &'a mut StableRandom,
    pattern: Vec<u32>,
    room: u32,
    /// How often the pattern should be used.
    repeats: u32,
}

impl Filler<'_> {
    fn fill(&mut self, pack_size: u32) {
        self.room = pack_size;
        self.repeats = 1 + self.stock.num_samples() / SAMPLES_PER_REPEAT;
        // Long samples are the hardest to place, so they go first, while many partners remain.
        if let Some(longest) = self.stock.longest_within(pack_size)
            && self.stock.size(longest) > pack_size / 8
        {
            self.repeats = self.repeats.min(self.stock.count(longest));
            self.add(longest);
        }
        while let Some(longest) = self.stock.longest_within(self.room) {
            let typical = self.stock.mean_size().min(self.stock.size(longest));
            let num_before = self.pattern.len();
            while u64::from(self.room) * 2 > u64::from(typical) * 5
                && let Some(class) = self.draw(self.room - typical)
            {
                self.add(class);
            }
            if self.pattern.len() == num_before {
                self.close(longest);
            }
        }
    }

    fn add(&mut self, class: u32) {
        self.stock.take(class, 1);
        self.pattern.push(class);
        self.room -= self.stock.size(class);
    }

    fn draw(&mut self, room: u32) -> Option<u32> {
        let mut class = self.stock.draw_within(room, self.random)?;
        for _ in 0..MAX_REDRAWS {
            if self.stock.count(class) >= self.repeats {
                break;
            }
            class = self.stock.draw_within(room, self.random)?;
        }
        Some(class)
    }

    /// Adds `longest`, the longest sample that fits, or a better pair.
    fn close(&mut self, longest: u32) {
        let (stock, room) = (&self.stock, self.room);
        // Prefer less wasted space. On a tie prefer common lengths, as rare ones may be needed
        // later.
        let mut best = (room - stock.size(longest), Reverse(stock.count(longest)), longest, None);
        let limit = room - stock.shortest().map_or(0, |class| stock.size(class));
        for attempt in 0..MAX_PAIRS {
            if best.0 == 0 && attempt >= MIN_PAIRS {
                break;
            }
            let Some(first) = stock.draw_within(limit, self.random) else { break };
            let rest = room - stock.size(first);
            if let Some(second) = stock.partner(first, rest) {
                let plenty = Reverse(stock.count(first).min(stock.count(second)));
                best = best.min((rest - stock.size(second), plenty, first, Some(second)));
            }
        }
        let (_, _, first, second) = best;
        self.add(first);
        second.into_iter().for_each(|class| self.add(class));
    }
}
