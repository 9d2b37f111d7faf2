//! GPT windows in Megatron's order.
//!
//! The index holds the shuffled sequences of all epochs (`u32`), the first token of every
//! sixteenth of them (`u64`), and the shuffled window numbers (`u32`).

use bytes::Bytes;
use serde_json::json;
use trainio_core::{Progress, Result};
use trainio_shuffle::NumpyRandom;

use super::{shuffle, table_for, too_many};
use crate::cache::{Cache, Tables, last_at_most, u32_at, u64_at};
use crate::corpus::Corpus;
use crate::order::{Epoch, Extent, Located, Samples, WindowShape};

const VISITS_PER_MARK: u64 = 16;

/// How many epochs and windows are needed for the requested number of samples.
struct Layout {
    num_epochs: u64,
    num_windows: u64,
    /// If little of the last epoch is needed, it is shuffled separately, after this many windows.
    num_windows_before_last_epoch: Option<u64>,
}

impl Layout {
    fn new(shape: WindowShape, epoch_tokens: u64, request: Option<u64>) -> Self {
        let num_wanted = request.map_or(1, |request| request * shape.seq_length + shape.overlap);
        let num_epochs = num_wanted.div_ceil(epoch_tokens).max(1);
        let num_tokens = num_epochs * epoch_tokens;
        let num_windows = match shape.keeps_partial {
            // Megatron computes this in single precision, which can lose the last window.
            true => ((num_tokens - shape.overlap) as f32 / shape.seq_length as f32).ceil() as u64,
            false => shape.num_full(num_tokens),
        };
        let before = shape.num_full(num_tokens - epoch_tokens);
        let threshold = (0.8 * shape.num_full(epoch_tokens) as f64) as u64;
        let is_apart = num_epochs > 1 && request.is_some_and(|asked| asked - before < threshold);
        Self { num_epochs, num_windows, num_windows_before_last_epoch: is_apart.then_some(before) }
    }
}

pub(crate) struct Windows {
    shape: WindowShape,
    first_sequence: u64,
    num_tokens: u64,
    visits: Bytes,
    marks: Bytes,
    order: Bytes,
    epoch: Epoch,
}

impl Windows {
    pub(crate) fn new(
        corpus: &Corpus,
        extent: &Extent,
        shape: WindowShape,
        seed: u32,
        request: Option<u64>,
        cache: Cache,
    ) -> Result<Self> {
        let epoch_tokens = extent.num_tokens();
        let layout = Layout::new(shape, epoch_tokens, request);
        let Layout { num_epochs, num_windows, num_windows_before_last_epoch: apart } = layout;
        let num_sequences = extent.sequences.end.saturating_sub(extent.sequences.start);
        for (count, noun) in [(num_sequences, "sequences"), (num_windows, "samples")] {
            u32::try_from(count).map_err(|_| too_many(count, noun))?;
        }
        let inputs = json!([corpus.fingerprint(), extent, seed, num_epochs, num_windows, apart]);
        let index = cache.index("megatron-windows", inputs, |tables| {
            corpus.check(&extent.sequences, cache.progress)?;
            let empty = corpus.count_empty(&extent.documents, cache.progress)?;
            write_index(corpus, extent, &layout, seed, tables, cache.progress).map(|()| empty)
        })?;
        let (mut order, num_visits) = (index.tables, num_epochs * num_sequences);
        let visits = order.split_to(4 * num_visits as usize);
        let marks = order.split_to(8 * num_visits.div_ceil(VISITS_PER_MARK) as usize);
        let num_samples = Layout::new(shape, epoch_tokens, None).num_windows;
        Ok(Self {
            shape,
            first_sequence: extent.sequences.start,
            num_tokens: num_epochs * epoch_tokens,
            visits,
            marks,
            order,
            epoch: Epoch { num_samples, num_tokens: epoch_tokens, left_out: index.facts },
        })
    }
}

fn write_index(
    corpus: &Corpus,
    extent: &Extent,
    layout: &Layout,
    seed: u32,
    tables: &mut Tables,
    progress: &dyn Progress,
) -> Result<()> {
    let mut random = NumpyRandom::new(seed);
    let mut shuffle_apart = |items: &mut [u32], edge: Option<u64>| {
        let (early, late) = items.split_at_mut(edge.map_or(0, |edge| edge as usize));
        [early, late].into_iter().try_for_each(|part| {
            shuffle(part, progress, |last, partners| draw_partners(&mut random, last, partners))
        })
    };
    let apart = layout.num_windows_before_last_epoch;

    let num_sequences = extent.sequences.end - extent.sequences.start;
    let num_visits = num_sequences.saturating_mul(layout.num_epochs);
    let mut table = table_for(num_visits.max(layout.num_windows), "sequences and samples")?;
    (0..layout.num_epochs).for_each(|_| table.extend(0..num_sequences as u32));
    shuffle_apart(&mut table, apart.map(|_| num_visits - num_sequences))?;
    tables.append(&table, u32::to_le_bytes)?;

    let mut num_tokens = 0;
    for block in table.chunks((VISITS_PER_MARK as usize) << 14) {
        let length = |visit: u32| corpus.sequence_length(extent.sequences.start + u64::from(visit));
        let mark = |visits: &[u32]| {
            let start = num_tokens;
            num_tokens += visits.iter().copied().map(length).map(u64::from).sum::<u64>();
            start
        };
        let marks: Vec<u64> = block.chunks(VISITS_PER_MARK as usize).map(mark).collect();
        tables.append(&marks, u64::to_le_bytes)?;
        progress.advance(0)?;
    }

    table.clear();
    table.extend(0..layout.num_windows as u32);
    shuffle_apart(&mut table, apart.map(|edge| edge.min(layout.num_windows)))?;
    tables.append(&table, u32::to_le_bytes)
}

/// Draws `random.upto(last)`, `random.upto(last - 1)` and so on. A rejected draw is overwritten,
/// because a branch would be mispredicted every fourth time.
fn draw_partners(random: &mut NumpyRandom, last: usize, partners: &mut [usize]) {
    let mut num_drawn = 0;
    while num_drawn < partners.len() {
        let max = (last - num_drawn) as u64;
        let partner = match max >> 32 {
            0 => u64::from(random.word()) & (u64::MAX >> max.leading_zeros()),
            _ => random.upto(max),
        };
        partners[num_drawn] = partner as usize;
        num_drawn += usize::from(partner <= max);
    }
}

impl Samples for Windows {
    fn epoch(&self) -> &Epoch {
        &self.epoch
    }

    fn locate(&self, corpus: &Corpus, sample: u64, located: &mut Located) -> Result<()> {
        let WindowShape { seq_length, overlap, .. } = self.shape;
        let start = u64::from(u32_at(&self.order, sample)) * seq_length;
        let start = start.min(self.num_tokens - overlap);
        let mut num_left = (seq_length + overlap).min(self.num_tokens - start);
        // A window begins in the sequence where the one before it ended, even if none of that is
        // left. Such empty runs show in `cu_seqlens`.
        let mark = if start == 0 { 0 } else { last_at_most(&self.marks, start + overlap - 1) };
        let mut num_skipped = start - u64_at(&self.marks, mark);
        let (mut visit, mut has_begun) = (mark * VISITS_PER_MARK, start == 0);
        while num_left > 0 {
            let sequence = self.first_sequence + u64::from(u32_at(&self.visits, visit));
            visit += 1;
            let tokens = corpus.sequence_tokens(sequence)?;
            let length = tokens.end - tokens.start;
            has_begun |= length >= num_skipped + overlap;
            if !has_begun {
                num_skipped -= length;
                continue;
            }
            let start = tokens.start + num_skipped;
            let num_taken = (length - num_skipped).min(num_left);
            located.runs.push(start..start + num_taken);
            (num_left, num_skipped) = (num_left - num_taken, 0);
        }
        Ok(())
    }

    fn num_samples(&self) -> u64 {
        self.order.len() as u64 / 4
    }

    fn num_tail_tokens(&self, num_samples: u64) -> u64 {
        match num_samples == self.num_samples() {
            true => self.shape.num_left(self.num_tokens, num_samples),
            false => 0,
        }
    }
}
