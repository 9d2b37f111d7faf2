//! Chooses the spilled samples that go into the packs: no duplicates if those are dropped, and
//! of each source what the mix asks for.

use trainio_core::display::grouped;
use trainio_core::{Error, Progress, Result, Task};
use trainio_store::{OpenFile, Staged};
use trainio_token_files::packed::{FileLine, SHARD_MAGIC};

use super::SourceTotals;
use super::counts::Kept;
use super::draw::{Supply, draw};
use super::mix::{Amount, place_of};
use super::plan::JobPlan;
use super::spill::{Spilled, read_table};
use crate::Findings;
use crate::account::ledger::for_each_block;
use crate::account::{Audit, Fate, RejectKind};

/// The samples on one side of the validation split.
#[derive(Default)]
pub(super) struct Side {
    /// The room that each takes in a pack.
    pub costs: Vec<u32>,
    /// How many times each is used.
    pub copies: Vec<u16>,
    pub starts: Vec<u64>,
    pub num_words: Vec<u32>,
    pub origins: Vec<FileLine>,
    /// The tokens of all copies.
    pub num_tokens: u64,
}

impl Side {
    fn with_capacity(kept: &Kept) -> Self {
        let count = kept.num_samples as usize;
        Self {
            costs: Vec::with_capacity(count),
            copies: Vec::with_capacity(count),
            starts: Vec::with_capacity(count),
            num_words: Vec::with_capacity(count),
            origins: Vec::with_capacity(count),
            num_tokens: 0,
        }
    }

    fn push(&mut self, sample: &Spilled, origin: FileLine, copies: u16) {
        self.costs.push(sample.cost);
        self.copies.push(copies);
        self.starts.push(sample.start);
        self.num_words.push(sample.num_words);
        self.origins.push(origin);
        self.num_tokens += u64::from(sample.num_tokens) * u64::from(copies);
    }
}

pub(super) struct Selection {
    /// The training and the validation samples.
    pub sides: [Side; 2],
    pub sources: Vec<SourceTotals>,
    pub findings: Findings,
}

/// Reads the ledger and the tables of `spill`, which holds the samples that were `kept` at first.
pub(super) fn select(
    plan: &JobPlan,
    spill: &OpenFile,
    kept: &[Kept; 2],
    rejects: Option<&mut Staged>,
    progress: &dyn Progress,
) -> Result<Selection> {
    let named = |name: &String| SourceTotals { name: name.clone(), ..SourceTotals::default() };
    let sources = plan.names.sources.iter().map(named).collect();
    let mut selector = Selector { plan, spill, progress, sources, is_kept: Vec::new() };
    let findings = selector.audit(rejects)?;
    let copies = plan.settings.draws().then(|| selector.draw()).transpose()?;

    let mut copies: Option<Vec<_>> =
        copies.map(|all| all.into_iter().map(Vec::into_iter).collect());
    let mut sides = kept.each_ref().map(Side::with_capacity);
    let mut sources = std::mem::take(&mut selector.sources);
    selector.for_each_kept_row(|source, origin, is_valid, samples| {
        let copies = match copies.as_mut().filter(|_| !is_valid) {
            Some(all) => all[source].next().unwrap_or(0),
            None => 1,
        };
        sources[source].add_row(samples, is_valid, copies);
        for sample in samples.iter().filter(|_| copies > 0) {
            sides[usize::from(is_valid)].push(sample, origin, copies);
        }
    })?;
    for source in &mut sources {
        source.epochs /= (source.num_drawn_rows + source.num_undrawn_rows).max(1) as f64;
    }
    let num_samples: u64 = sources.iter().map(|source| source.num_samples).sum();
    if num_samples == 0 || num_samples > u32::MAX.into() {
        let (found, most) = (grouped(num_samples), grouped(u32::MAX.into()));
        let message =
            format!("the training file would have {found} samples, and it needs 1 to {most}");
        return Err(Error::bad_input(message).with_hint("change the amounts or `--trained-tokens`"));
    } else if plan.settings.packing.valid_fraction.is_some() && sides[1].costs.is_empty() {
        return Err(Error::bad_input("every validation row is a duplicate of a training row")
            .with_hint("change `--valid-fraction` or `--valid-key`"));
    }
    Ok(Selection { sides, sources, findings })
}

struct Selector<'a> {
    plan: &'a JobPlan,
    spill: &'a OpenFile,
    progress: &'a dyn Progress,
    sources: Vec<SourceTotals>,
    /// For each row of the input, whether it is neither skipped nor dropped.
    is_kept: Vec<bool>,
}

impl Selector<'_> {
    fn audit(&mut self, rejects: Option<&mut Staged>) -> Result<Findings> {
        let JobPlan { names, settings, .. } = self.plan;
        let mut audit = Audit::new(names, settings.dedup, rejects);
        for_each_block(self.spill, SHARD_MAGIC.len() as u64, |block| {
            let source = &mut self.sources[names.source_of(block.file)?];
            for row in block.rows() {
                let fate = audit.judge(row)?;
                let is = |kind| u64::from(fate == Fate::LeftOut(kind));
                let is_kept = !matches!(fate, Fate::LeftOut(_));
                source.num_skipped_rows += is(RejectKind::BadRow);
                source.num_rows += 1 - is(RejectKind::BadRow);
                source.num_dropped += u64::from(!is_kept) - is(RejectKind::BadRow);
                source.num_duplicates +=
                    is(RejectKind::Duplicate) + u64::from(fate == Fate::KeptDuplicate);
                source.num_contaminated += is(RejectKind::Contaminated);
                self.is_kept.push(is_kept);
            }
            self.progress.advance(0)
        })?;
        Ok(audit.finish())
    }

    /// Gives `each` the source, origin, side and samples of each row that is kept.
    fn for_each_kept_row(
        &self,
        mut each: impl FnMut(usize, FileLine, bool, &[Spilled]),
    ) -> Result<()> {
        let mut is_kept = self.is_kept.iter();
        for_each_block(self.spill, SHARD_MAGIC.len() as u64, |block| {
            let (source, table) =
                (self.plan.names.source_of(block.file)?, read_table(self.spill, &block)?);
            let mut later = &table[..];
            for ((entry, origin, _), &is_kept) in block.rows().zip(&mut is_kept) {
                let samples = later.split_off(..entry.num_samples as usize).unwrap_or_default();
                if is_kept {
                    each(source, origin, entry.is_valid, samples);
                }
            }
            self.progress.advance(0)
        })
    }

    /// For each source, how many times each of its training rows is used.
    fn draw(&self) -> Result<Vec<Vec<u16>>> {
        let (settings, mut trained) = (&self.plan.settings, vec![Vec::new(); self.sources.len()]);
        self.for_each_kept_row(|source, _, is_valid, samples| {
            // No token of a prompt is trained, so a share of prompts is a share of their number.
            let num_trained = match settings.task() {
                Task::Prompts => 1,
                _ => samples.iter().map(|sample| u64::from(sample.num_trained)).sum(),
            };
            trained[source].extend((!is_valid).then_some::<u64>(num_trained));
        })?;
        let mut supplies = Vec::new();
        for (at, (source, trained)) in self.sources.iter().zip(&trained).enumerate() {
            let own = settings.mix.get(at);
            if own.is_some() && trained.iter().all(|&count| count == 0) {
                return Err(empty_source(source, trained.len() as u64));
            }
            let amount = own.map_or(Amount::Rest, |own| own.amount);
            supplies.push(Supply { name: &source.name, amount, trained });
        }
        draw(&supplies, settings.trained_tokens, settings.packing.seed)
    }
}

fn empty_source(source: &SourceTotals, num_untrained: u64) -> Error {
    let num_valid = source.num_rows - source.num_dropped - num_untrained;
    let [skipped, dropped, valid, duplicates, leaks] = [
        source.num_skipped_rows,
        source.num_dropped,
        num_valid,
        source.num_duplicates,
        source.num_contaminated,
    ]
    .map(grouped);
    Error::bad_input(format!(
        "it has no row to train on: {skipped} are skipped, {valid} are for validation and {dropped} \
         are dropped ({duplicates} as duplicates, {leaks} for test questions)"
    ))
    .at(place_of(&source.name))
    .with_hint("correct it, or take it out of the mix")
}

impl SourceTotals {
    /// Counts a row that is kept. `epochs` counts its copies, until it is divided by the rows.
    fn add_row(&mut self, samples: &[Spilled], is_valid: bool, copies: u16) {
        if is_valid {
            return self.num_valid_rows += 1;
        }
        self.num_drawn_rows += u64::from(copies > 0);
        self.num_undrawn_rows += u64::from(copies == 0);
        self.epochs += f64::from(copies);
        for sample in samples {
            self.num_samples += u64::from(copies);
            self.num_tokens += u64::from(sample.num_tokens) * u64::from(copies);
            self.num_trained_tokens += u64::from(sample.num_trained) * u64::from(copies);
        }
    }
}
