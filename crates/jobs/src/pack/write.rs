//! From the spilled samples to packs: plan them from the sizes alone, write them, and publish.

use std::iter::repeat_n;
use std::thread;

use serde_json::json;
use trainio_core::{Progress, Result, Sample, Unit};
use trainio_packing::{PackPlan, plan_packs_of_copies};
use trainio_shuffle::StableRandom;
use trainio_store::{FileClaim, Fingerprint, OpenFile, Staged, hidden_sibling, publish_together};
use trainio_token_files::packed::{
    FileShape, NemoMetadata, OriginTable, Pack, PackedRecord, PackedWriter, SHARD_MAGIC,
};

use super::counts::{Counts, Tally};
use super::outputs::Outputs;
use super::plan::JobPlan;
use super::select::{Selection, Side, select};
use super::spill::read_sample;
use super::{FileTotals, Totals};
use crate::account::stage_rejects;
use crate::run::most_private;

/// The files that a run holds. `S` is its spill, first claimed and then being written.
pub(crate) struct Held<S> {
    /// The training and any validation file. A shard has neither, and publishes its spill instead.
    pub(super) packed: Vec<Staged>,
    pub(super) rejects: Option<Staged>,
    pub(super) spill: S,
}

impl Held<FileClaim> {
    /// Waits until no other job writes the packed files of `outputs`.
    pub(super) fn claim(outputs: &Outputs, progress: &dyn Progress) -> Result<Self> {
        let with_mode = |staged: Result<Staged>| {
            let mut file = staged?;
            file.take_mode_of(&outputs.train).map(|()| file)
        };
        let packed =
            outputs.packed().map(|it| with_mode(Staged::create_with_progress(it, progress)));
        let packed = packed.collect::<Result<_>>()?;
        let rejects = outputs
            .rejects
            .as_ref()
            .map(|it| with_mode(stage_rejects(it, progress)))
            .transpose()?;
        // Where the output is a link, the disk that it leads to has the room.
        let train =
            if outputs.train.is_local() { &outputs.train.destination()? } else { &outputs.train };
        Ok(Self {
            packed,
            rejects,
            spill: Staged::claim(&hidden_sibling(train, "spill"), progress)?,
        })
    }

    pub(super) fn begin(self, resumes: bool, overwrite: bool) -> Result<Held<Staged>> {
        let Self { mut packed, mut rejects, spill } = self;
        let mut spill = if resumes { spill.resume()? } else { spill.restart()? };
        if let Some(train) = packed.first() {
            let model = most_private(packed.iter().map(Staged::target));
            model.into_iter().try_for_each(|model| spill.take_mode_of(model))?;
            spill.make_temporary(train.target());
        }
        if !resumes {
            spill.append(SHARD_MAGIC)?;
        }
        if overwrite {
            packed.iter_mut().chain(&mut rejects).chain([&mut spill]).for_each(Staged::overwrite);
        }
        Ok(Held { packed, rejects, spill })
    }
}

/// Writes and publishes the packed files of a whole job.
pub(super) fn write_packs(
    plan: &JobPlan,
    outputs: &Outputs,
    Held { packed, mut rejects, spill: mut staged_spill }: Held<Staged>,
    tally: Tally,
    num_workers: usize,
    progress: &dyn Progress,
) -> Result<Totals> {
    progress.begin("planning packs", None, Unit::Items);
    let spill = staged_spill.read_back()?;
    let Selection { sides, sources, findings } =
        select(plan, &spill, &tally.kept, rejects.as_mut(), progress)?;
    let packer = Packer { plan, spill: &spill, num_workers, progress };
    let written = packed.into_iter().zip(sides).map(|(staged, side)| packer.write(staged, side));
    let (writers, mut files): (Vec<_>, Vec<_>) = written.collect::<Result<_>>()?;
    let totals = Totals {
        train: files.remove(0),
        valid: files.pop(),
        counts: Counts { findings, ..tally.counts },
        sources,
        rejects_checksum: rejects.as_ref().map(Staged::mark),
    };

    let record = |is_valid| PackedRecord {
        pad_multiple: plan.settings.pad_multiple(),
        pad_id: plan.tokenizer.pad_id,
        tokenizer_name: plan.tokenizer.findable_name.clone(),
        tokenizer_fingerprint: plan.tokenizer.fingerprint,
        vocab_size: plan.tokenizer.vocab_size,
        job: plan.job(is_valid).unwrap_or(Fingerprint(0)),
        options: plan.options.clone().into(),
        inputs: json!(plan.inputs),
        report: json!(totals.without_paths()),
        is_validation: totals.valid.is_some().then_some(is_valid),
        ..PackedRecord::default()
    };
    // The training file appears last.
    let finish = |(side, (writer, origins)): (usize, (PackedWriter, _))| {
        writer.finish(record(side == 1), Some(origins))
    };
    let sets = writers.into_iter().enumerate().rev().map(finish);
    let sets =
        rejects.map(|file| Ok(vec![file])).into_iter().chain(sets).collect::<Result<Vec<_>>>()?;
    let publish = || publish_together(sets, outputs.stage_metadata(plan, &totals)?);
    if staged_spill.is_saved() {
        // If publishing fails, a rerun goes on from the spill.
        publish()?;
        staged_spill.discard();
    } else {
        thread::scope(|scope| {
            // Freeing a spill takes a while, and publishing mostly waits for the disk.
            let _ = thread::Builder::new().spawn_scoped(scope, move || drop((staged_spill, spill)));
            publish()
        })?;
    }
    Ok(totals)
}

struct Packer<'a> {
    plan: &'a JobPlan,
    spill: &'a OpenFile,
    num_workers: usize,
    progress: &'a dyn Progress,
}

impl Packer<'_> {
    /// Writes the packs of one side of the split. The file still lacks its record.
    fn write(
        &self,
        mut staged: Staged,
        mut side: Side,
    ) -> Result<((PackedWriter, OriginTable), FileTotals)> {
        let Self { plan: JobPlan { settings, names, .. }, progress, .. } = *self;
        let (layout, mut pack_size) = (settings.layout(), settings.packing.pack_size);
        progress.begin("planning packs", None, Unit::Items);
        let (costs, copies) = (std::mem::take(&mut side.costs), std::mem::take(&mut side.copies));
        let (mut usual_length, seed) = (pack_size, settings.packing.seed);
        let packs = if settings.is_unpacked() {
            let rows = one_in_each(&copies, settings.draws().then_some(seed));
            pack_size = costs.iter().copied().max().unwrap_or(0);
            usual_length = (side.num_tokens / rows.num_packs().max(1) as u64) as u32;
            rows
        } else {
            plan_packs_of_copies(
                (&costs, &copies),
                pack_size,
                settings.algorithm(),
                seed,
                progress,
            )?
        };
        drop((costs, copies));

        let num_packs = packs.num_packs() as u64;
        progress.begin("writing packs", Some(num_packs), Unit::Items);
        let shape = FileShape { layout, pack_size, usual_length, num_packs: packs.num_packs() };
        let gather = |number| self.gather(&side, packs.pack(number));
        staged.sync_early();
        let writer = PackedWriter::write(staged, shape, self.num_workers, progress, gather)?;

        let written = writer.counts();
        let num_padding_tokens = written.num_tokens.saturating_sub(side.num_tokens);
        let num_filled = written.total_cost(layout.style()).saturating_sub(num_padding_tokens);
        let totals = FileTotals {
            num_samples: written.num_samples,
            num_packs,
            lower_bound: packs.lower_bound,
            num_tokens: side.num_tokens,
            num_trained_tokens: written.num_trained_tokens,
            num_padding_tokens,
            num_desirable: written.num_desirable,
            fill: match settings.is_unpacked() {
                true => 1.0,
                false => num_filled as f64 / (num_packs as f64 * f64::from(pack_size)),
            },
            json_columns: writer.json_columns().to_vec(),
            nemo_metadata: NemoMetadata::new(written, pack_size),
        };
        let num_sequences = layout.task().num_sequences();
        let mut origins = OriginTable::new(names.clone(), packs.indices.len() * num_sequences);
        let of_sample = |&number: &u32| repeat_n(side.origins[number as usize], num_sequences);
        packs.packs().for_each(|pack| origins.push(pack.iter().flat_map(of_sample)));
        Ok(((writer, origins), totals))
    }

    /// The pack of these samples, with each sequence padded to the pad multiple.
    fn gather(&self, side: &Side, numbers: &[u32]) -> Result<Pack> {
        let (settings, mut pack) = (&self.plan.settings, Sample::default());
        let num_tokens = numbers.iter().map(|&it| side.num_words[it as usize] as usize).sum();
        pack.ids.reserve(num_tokens);
        pack.trained.reserve(num_tokens);
        let (mut words, mut sample) = (Vec::new(), Sample::default());
        for &number in numbers {
            let place = (side.starts[number as usize], side.num_words[number as usize]);
            read_sample(self.spill, place, &mut words, &mut sample)?;
            for tokens in sample.sequences() {
                let end = pack.ids.len() + settings.padded_length(tokens.len() as u32) as usize;
                pack.ids.extend_from_slice(&sample.ids[tokens.clone()]);
                pack.trained.extend_from_slice(&sample.trained[tokens]);
                // Padding is neither trained nor attended to by the sample, so any id serves.
                pack.ids.resize(end, self.plan.tokenizer.pad_id.unwrap_or(0));
                pack.trained.resize(end, false);
                pack.ends.push(end);
            }
            pack.append_columns(&mut sample);
        }
        pack.try_into()
    }
}

/// The plan with a row for each copy of each sample. They are in order, unless there is a `seed`.
fn one_in_each(copies: &[u16], seed: Option<u64>) -> PackPlan {
    let repeated = (0..).zip(copies).flat_map(|(at, &count)| repeat_n(at, count.into()));
    let mut indices: Vec<u32> = repeated.collect();
    seed.into_iter().for_each(|seed| StableRandom::new(seed).shuffle(&mut indices));
    let num_rows = indices.len() as u32;
    PackPlan { indices, offsets: (0..=num_rows).collect(), lower_bound: num_rows.into() }
}
