//! GPT windows in the stable order.
//!
//! A source is one endless stream, epoch after epoch, cut every `seq_length` tokens, so no token
//! falls between two epochs. The windows that lie within an epoch are served in a keyed order of
//! that epoch; the one that reaches into the next comes last.
//!
//! Finding a window needs prefix sums of the lengths in the epoch's document order, and a table of
//! those would have to be rebuilt for every epoch. Instead the documents are assigned at random,
//! once, to groups of up to 512, and every epoch shuffles each group. A group's total never
//! changes, so one table serves all epochs: the index holds each length in group order (`u32`),
//! then the first token of each group (`u64`).

use std::ops::Range;

use bytes::Bytes;
use serde_json::json;
use trainio_core::parallel::for_each_ordered;
use trainio_core::{Error, Result};
use trainio_shuffle::keyed::{Key, Permutation};

use super::Purpose;
use crate::cache::{Cache, Index, Tables, last_at_most, u32_at, u64_at};
use crate::corpus::Corpus;
use crate::order::{Epoch, Extent, Located, Samples, WindowShape};

const MAX_GROUP_DOCUMENTS: usize = 512;
const GROUPS_PER_TASK: usize = 64;

/// Assigns each document a random slot. Consecutive slots form a group.
struct Groups {
    documents: Range<u64>,
    dealing: Permutation,
    num_groups: u64,
}

impl Groups {
    fn new(extent: &Extent, key: Key) -> Self {
        Self {
            documents: extent.documents.clone(),
            dealing: Permutation::new(extent.num_documents(), Purpose::Groups.under(key)),
            num_groups: extent.num_documents().div_ceil(MAX_GROUP_DOCUMENTS as u64),
        }
    }

    /// Groups differ in size by one at most, so that none is too small to shuffle.
    fn slots(&self, group: u64) -> Range<u64> {
        let num_slots = u128::from(self.documents.end - self.documents.start);
        let edge = |group| (u128::from(group) * num_slots / u128::from(self.num_groups)) as u64;
        edge(group)..edge(group + 1)
    }

    fn document(&self, slot: u64) -> u64 {
        self.documents.start + self.dealing.get(slot)
    }

    fn lengths(&self, corpus: &Corpus, group: u64) -> Result<Vec<u32>> {
        let documents: Vec<u64> = self.slots(group).map(|slot| self.document(slot)).collect();
        let narrow = |(length, document)| {
            u32::try_from(length).map_err(|_| {
                Error::unsupported(format!("document {document} has 2^32 tokens or more"))
            })
        };
        corpus.document_lengths(&documents).into_iter().zip(documents).map(narrow).collect()
    }
}

pub(crate) struct Windows {
    shape: WindowShape,
    key: Key,
    groups: Groups,
    lengths: Bytes,
    group_starts: Bytes,
    epoch: Epoch,
}

impl Windows {
    pub(crate) fn new(
        corpus: &Corpus,
        extent: &Extent,
        shape: WindowShape,
        key: Key,
        cache: Cache,
        num_workers: usize,
    ) -> Result<Self> {
        let groups = Groups::new(extent, key);
        let inputs = json!([super::VERSION, corpus.fingerprint(), extent, key.bits()]);
        let Index { tables: mut lengths, facts: left_out } =
            cache.index("groups", inputs, |tables| {
                corpus.check(&extent.sequences, cache.progress)?;
                let empty = corpus.count_empty(&extent.documents, cache.progress)?;
                write_index(corpus, &groups, tables, cache, num_workers).map(|()| empty)
            })?;
        let group_starts = lengths.split_off(4 * extent.num_documents() as usize);

        let num_tokens = extent.num_tokens();
        let num_full = shape.num_full(num_tokens);
        let has_partial = shape.keeps_partial && shape.num_left(num_tokens, num_full) > 0;
        let epoch = Epoch { num_samples: num_full + u64::from(has_partial), num_tokens, left_out };
        Ok(Self { shape, key, groups, lengths, group_starts, epoch })
    }

    /// Where a sample is in the endless stream.
    fn window(&self, sample: u64) -> Range<u64> {
        let WindowShape { seq_length, overlap, keeps_partial } = self.shape;
        let epoch = self.epoch_number(sample);
        let (epoch_start, epoch_end) =
            (epoch * self.epoch.num_tokens, (epoch + 1) * self.epoch.num_tokens);
        // With a padded last window, each epoch is cut from its own start.
        let (first_sample, first_token) = match keeps_partial {
            true => (epoch * self.epoch.num_samples, epoch_start),
            false => (epoch_start.div_ceil(seq_length), epoch_start.next_multiple_of(seq_length)),
        };
        let num_within = self.shape.num_full(epoch_end - first_token);
        let mut place = sample - first_sample;
        if place < num_within {
            let key = Purpose::SampleOrder.under(self.key).with(epoch);
            place = Permutation::new(num_within, key).get(place);
        }
        let start = first_token + place * seq_length;
        let end = start + seq_length + overlap;
        start..if keeps_partial { end.min(epoch_end) } else { end }
    }

    fn epoch_number(&self, sample: u64) -> u64 {
        match self.shape.keeps_partial {
            true => sample / self.epoch.num_samples,
            false => sample * self.shape.seq_length / self.epoch.num_tokens,
        }
    }

    /// Moves the leading part of `wanted` that lies in one group to `runs`.
    fn take_from_group(
        &self,
        corpus: &Corpus,
        wanted: &mut Range<u64>,
        runs: &mut Vec<Range<u64>>,
    ) -> Result<()> {
        let (epoch, offset) =
            (wanted.start / self.epoch.num_tokens, wanted.start % self.epoch.num_tokens);
        let group = last_at_most(&self.group_starts, offset);
        let slots = self.groups.slots(group);
        let mut num_skipped = offset - u64_at(&self.group_starts, group);

        let mut random = Purpose::DocumentOrder.under(self.key).with(epoch).with(group).random();
        let mut undrawn: [u16; MAX_GROUP_DOCUMENTS] = std::array::from_fn(|member| member as u16);
        for last in (0..slots.end - slots.start).rev() {
            let drawn = random.below(last + 1) as usize;
            let slot = slots.start + u64::from(undrawn[drawn]);
            undrawn[drawn] = undrawn[last as usize];
            let length = u64::from(u32_at(&self.lengths, slot));
            if length <= num_skipped {
                num_skipped -= length;
                continue;
            }
            let document = self.groups.document(slot);
            let tokens = corpus.document_tokens(document)?;
            if tokens.end - tokens.start != length {
                return Err(corpus.damaged_since_indexing(document));
            }
            let start = tokens.start + num_skipped;
            let num_taken = (length - num_skipped).min(wanted.end - wanted.start);
            runs.push(start..start + num_taken);
            (wanted.start, num_skipped) = (wanted.start + num_taken, 0);
            if wanted.is_empty() {
                break;
            }
        }
        Ok(())
    }
}

fn write_index(
    corpus: &Corpus,
    groups: &Groups,
    tables: &mut Tables,
    cache: Cache,
    num_workers: usize,
) -> Result<()> {
    let tasks = (0..groups.num_groups).step_by(GROUPS_PER_TASK);
    let num_workers = num_workers.min(tasks.size_hint().0);
    let measure = |_: &mut (), first| -> Result<Vec<_>> {
        let task = (first..groups.num_groups).take(GROUPS_PER_TASK);
        task.map(|group| groups.lengths(corpus, group)).collect()
    };
    let (mut group_starts, mut num_tokens) = (Vec::new(), 0);
    let write = |task: Vec<Vec<u32>>| {
        for lengths in task {
            group_starts.push(num_tokens);
            num_tokens += lengths.iter().map(|&length| u64::from(length)).sum::<u64>();
            tables.append(&lengths, u32::to_le_bytes)?;
        }
        cache.progress.advance(0)
    };
    for_each_ordered(num_workers, tasks.map(Ok), || (), measure, write)?;
    tables.append(&group_starts, u64::to_le_bytes)
}

impl Samples for Windows {
    fn epoch(&self) -> &Epoch {
        &self.epoch
    }

    fn locate(&self, corpus: &Corpus, sample: u64, located: &mut Located) -> Result<()> {
        let mut wanted = self.window(sample);
        while !wanted.is_empty() {
            self.take_from_group(corpus, &mut wanted, &mut located.runs)?;
        }
        Ok(())
    }

    fn epoch_of(&self, sample: u64) -> Option<u64> {
        Some(self.epoch_number(sample))
    }

    fn num_tail_tokens(&self, num_samples: u64) -> u64 {
        match num_samples == self.epoch.num_samples {
            true => self.shape.num_left(self.epoch.num_tokens, num_samples),
            false => 0,
        }
    }
}
