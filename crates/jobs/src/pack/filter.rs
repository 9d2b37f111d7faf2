//! One thread's work: encode a batch of rows, and keep the samples that can be trained on.

use trainio_core::display::{counted, grouped};
use trainio_core::{Column, Result, Sample, Task};
use trainio_rows::{BatchPosition, OnBadRow, RawRow, RowBatch};
use trainio_samples::{CUT_TARGETS, CUT_TOKENS, RowEncoder, SPLIT_KEY, SampleOptions, Texts};
use trainio_store::Fingerprint;
use trainio_tokenizer::Encoder;

use super::Overflow;
use super::counts::Tally;
use super::pairs;
use super::settings::Settings;
use super::spill::SpillBlock;
use crate::account::ledger::Entry;
use crate::account::{Reject, RejectKind};
use crate::leaks::Searcher;

/// The most input that room is reserved for before it is encoded.
const MAX_RESERVED_BYTES: usize = 4 << 20;

/// The samples that a batch of rows gave, and the account of its rows.
pub(crate) struct Filtered {
    pub(super) block: SpillBlock,
    pub(super) position: BatchPosition,
    pub(super) tally: Tally,
}

pub(super) struct Filter<'a> {
    settings: &'a Settings,
    eos_id: Option<u32>,
    block: SpillBlock,
    tally: Tally,
    /// The present row, and the first reason why some of it is lost.
    entry: Entry,
    reject: Option<Reject>,
}

impl<'a> Filter<'a> {
    pub(super) fn new(settings: &'a Settings, eos_id: Option<u32>, batch: &RowBatch) -> Self {
        // Room for a token in every three bytes spares most batches a copy as they grow.
        let num_bytes = (batch.num_input_bytes() as usize).min(MAX_RESERVED_BYTES);
        Self {
            settings,
            eos_id,
            block: SpillBlock::with_capacity(num_bytes / 3),
            tally: Tally::default(),
            entry: Entry::default(),
            reject: None,
        }
    }

    pub(super) fn run<'b>(
        mut self,
        (task, on_bad_row): (&dyn RowEncoder, OnBadRow),
        encoder: &mut Encoder,
        mut searcher: Option<Searcher<'_>>,
        batch: &'b RowBatch,
        rows: impl Iterator<Item = RawRow<'b>>,
    ) -> Result<Filtered> {
        let (mut samples, mut lines) = (Vec::new(), batch.line_counter());
        let mut longest: Option<(usize, RawRow)> = None;
        for row in rows {
            self.entry = Entry { line: lines.line_of(&row), ..Entry::default() };
            let counts = &mut self.tally.counts;
            searcher.iter_mut().for_each(Searcher::start_row);
            let mut add_text = searcher.as_mut().map(|it| |text: &str| it.add(text));
            let texts = add_text.as_mut().map(|each| each as Texts);
            if let Err(error) = task.encode(&row, encoder, &mut samples, &mut counts.samples, texts)
            {
                self.block.rows.push(self.entry, Some(Reject::bad_row(&error)));
                counts.skipped.handle(on_bad_row, &row, error)?;
                continue;
            }
            counts.num_rows += 1;
            if let Some(item) = searcher.as_mut().and_then(Searcher::find) {
                counts.findings.num_contaminated += 1;
                self.block.rows.push(self.entry, Some(Reject::contaminated(item)));
                continue;
            }
            // For KTO the sides are cut one by one, so they are compared here as they will be.
            let Settings { packing, samples: SampleOptions { task, .. }, .. } = self.settings;
            let is_cut = *task == Task::Feedback && packing.overflow == Overflow::Truncate;
            let compared =
                if is_cut { self.settings.longest_sample() as usize } else { usize::MAX };
            if pairs::has_equal_sides(&samples, compared) {
                counts.samples.pairs.num_equal_pairs += 1;
                counts.num_dropped += samples.len() as u64;
                self.block.rows.push(self.entry, Some(equal_sides()));
                continue;
            }
            let hash = hash_of(&samples);
            counts.num_extra_samples += samples.len().saturating_sub(1) as u64;
            for sample in &mut samples {
                if longest.is_none_or(|(length, _)| sample.ids.len() > length) {
                    longest = Some((sample.ids.len(), row));
                }
                self.add(sample);
            }
            self.entry.hash = (self.entry.num_samples > 0).then_some(hash);
            self.block.rows.push(self.entry, self.reject.take());
        }
        let Self { settings, block, mut tally, .. } = self;
        if settings.packing.overflow == Overflow::Error && tally.counts.num_too_long > 0 {
            tally.longest_place = longest.map(|(_, row)| row.place().to_string());
        }
        Ok(Filtered { block, position: lines.finish(), tally })
    }

    /// Applies the overflow policy to one sample, and keeps what can be trained on.
    fn add(&mut self, sample: &mut Sample) {
        let (packing, limit) = (&self.settings.packing, self.settings.longest_sample() as usize);
        let is_valid = match (packing.valid_fraction, sample.take(SPLIT_KEY)) {
            (Some(fraction), Some(Column::Bytes(key))) => position_in_unit_range(&key) < fraction,
            _ => false,
        };
        self.entry.is_valid = is_valid;
        let [num_cut_tokens, num_cut_targets] =
            [CUT_TOKENS, CUT_TARGETS].map(|name| match sample.take(name) {
                Some(Column::Count(count)) => count,
                _ => 0,
            });
        if self.settings.task() == Task::Preference {
            return self.add_pair(sample);
        }
        let needs_targets = self.settings.task() != Task::Prompts;
        let (length, num_targets) = (sample.ids.len(), count_targets(&sample.trained));
        let (counts, kept) = (&mut self.tally.counts, &mut self.tally.kept[usize::from(is_valid)]);
        counts.num_truncated += u64::from(num_cut_tokens > 0);
        counts.longest_sample = counts.longest_sample.max(length as u64 + num_cut_tokens);
        counts.num_lost_tokens += num_cut_tokens;
        counts.num_lost_trained_tokens += num_cut_targets;

        let mut lose = |kind, reason: &dyn Fn() -> String| {
            self.reject.get_or_insert_with(|| Reject::new(kind, reason()));
        };
        if num_cut_tokens > 0 {
            let cut = || format!("too long: truncated by {}", counted(num_cut_tokens, "token"));
            lose(RejectKind::TooLong, &cut);
        }

        let mut end = length;
        if length > limit {
            counts.num_too_long += 1;
            let (count, done);
            (count, end, done) = match packing.overflow {
                Overflow::Error => return,
                Overflow::Truncate => (&mut counts.num_truncated, limit, "truncated"),
                Overflow::Drop => (&mut counts.num_dropped, 0, "dropped"),
                Overflow::Split => (&mut counts.num_split, length, "split"),
            };
            *count += 1;
            lose(RejectKind::TooLong, &|| {
                let (tokens, limit) = (counted(length as u64, "token"), grouped(limit as u64));
                format!("too long: a sample of {tokens} was {done}, since the limit is {limit}")
            });
        } else if length == 0 {
            lose(RejectKind::Untrained, &untrained);
            counts.num_untrained += 1;
            counts.num_dropped += 1;
        }

        let before = *kept;
        for tokens in (0..end).step_by(limit).map(|start| start..end.min(start + limit)) {
            let (ids, trained) = (&sample.ids[tokens.clone()], &sample.trained[tokens.clone()]);
            let num_targets =
                if ids.len() == length { num_targets } else { count_targets(trained) };
            if num_targets == 0 && needs_targets {
                counts.num_untrained += 1;
                if packing.compat.is_none() {
                    lose(RejectKind::Untrained, &untrained);
                    counts.num_dropped += 1;
                    continue;
                }
            }
            counts.trains_eos = counts.trains_eos || trains(self.eos_id, ids, trained);
            kept.add(ids.len() as u64, num_targets);
            self.entry.num_samples += 1;
            self.block.push(sample, tokens, num_targets, |length| self.settings.cost(length));
        }
        counts.num_lost_tokens += length as u64 - (kept.num_tokens - before.num_tokens);
        counts.num_lost_trained_tokens +=
            num_targets - (kept.num_trained_tokens - before.num_trained_tokens);
    }

    /// Like [`Self::add`], but both sides of the pair are kept or neither is.
    fn add_pair(&mut self, pair: &mut Sample) {
        let (settings, counts) = (self.settings, &mut self.tally.counts);
        let (length, all_targets) = (pair.ids.len() as u64, pairs::count_targets(pair));
        counts.longest_sample = counts.longest_sample.max(length);
        let limit = pairs::side_limit(pair, settings.longest_sample(), settings.packing.pack_size);
        counts.num_too_long += u64::from(limit.is_some());
        let too_long = |done: String| {
            let reason = format!("too long: a pair of {} was {done}", counted(length, "token"));
            Reject::new(RejectKind::TooLong, reason)
        };
        let is_kept;
        (is_kept, self.reject) = match (limit, settings.packing.overflow) {
            _ if all_targets.contains(&0) && limit.is_none() => {
                counts.num_untrained += 1;
                (false, Some(Reject::new(RejectKind::Untrained, untrained())))
            }
            (None, _) => (true, None),
            (Some(_), Overflow::Error) => return,
            (Some(_), Overflow::Drop | Overflow::Split) => {
                (false, Some(too_long("dropped".into())))
            }
            (Some(limit), Overflow::Truncate) => {
                pairs::truncate(pair, limit);
                let is_of_use = !pairs::count_targets(pair).contains(&0)
                    && !pairs::has_equal_sides(std::slice::from_ref(pair), limit);
                counts.num_truncated += u64::from(is_of_use);
                let most = counted(limit as u64, "token");
                let done = match is_of_use {
                    true => format!("truncated to at most {most} on each side"),
                    false => format!("dropped, since its first {most} hold no replies that differ"),
                };
                (is_of_use, Some(too_long(done)))
            }
        };
        let targets = pairs::count_targets(pair);
        let [num_tokens, num_targets] =
            if is_kept { [pair.ids.len() as u64, targets.iter().sum()] } else { [0, 0] };
        counts.num_dropped += u64::from(!is_kept);
        counts.num_lost_tokens += length - num_tokens;
        counts.num_lost_trained_tokens += all_targets.iter().sum::<u64>() - num_targets;
        if is_kept {
            counts.trains_eos = counts.trains_eos || trains(self.eos_id, &pair.ids, &pair.trained);
            let kept = &mut self.tally.kept[usize::from(self.entry.is_valid)];
            kept.add(num_tokens, num_targets);
            self.entry.num_samples += 1;
            self.block.push(pair, 0..pair.ids.len(), num_targets, |length| length);
        }
    }
}

fn untrained() -> String {
    "untrained: a sample has no token to train on".to_owned()
}

fn equal_sides() -> Reject {
    let reason = "equal sides: the chosen and the rejected side have the same tokens";
    Reject::new(RejectKind::EqualSides, reason.to_owned())
}

/// Whether `id` is among the targets.
fn trains(id: Option<u32>, ids: &[u32], trained: &[bool]) -> bool {
    let targets = ids[1..].iter().zip(&trained[1..]);
    id.is_some_and(|wanted| targets.fold(false, |any, (&id, &is)| any | (is & (id == wanted))))
}

/// The hash of the tokens, masks and labels of a row's samples, before any is cut.
fn hash_of(samples: &[Sample]) -> Fingerprint {
    let parts = samples.iter().flat_map(|it| {
        let label = it.desirable().map(bytemuck::cast_slice);
        [bytemuck::cast_slice(&it.ids), bytemuck::cast_slice(&it.trained)].into_iter().chain(label)
    });
    parts.fold(Fingerprint(0), Fingerprint::followed_by)
}

/// Nothing comes before a sample's first token, so it is never a target.
pub(super) fn count_targets(trained: &[bool]) -> u64 {
    trained.iter().skip(1).map(|&is_trained| u64::from(is_trained)).sum()
}

/// A number in `[0, 1)` that depends on the key alone, so that rows with one key stay together.
fn position_in_unit_range(key: &[u8]) -> f64 {
    (Fingerprint::of(key).0 >> (128 - f64::MANTISSA_DIGITS)) as f64
        / (1u64 << f64::MANTISSA_DIGITS) as f64
}
