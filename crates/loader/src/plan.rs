//! What a run will read, worked out without reading it.

use serde::Serialize;
use trainio_core::display::{counted, grouped, redacted};
use trainio_core::{Progress, Result};
use trainio_corpus::packed::PackedDataset;
use trainio_datasets::{Dataset, SourceSummary, build_datasets};

use crate::run_file::{SPLITS, training_split};
use crate::{Course, Data, Options, Phase, RunFile, Sampler, Source};

/// The steps of a run, or of its first epoch if it has no end, and what they read.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Plan {
    /// The optimiser steps.
    pub num_steps: u64,
    /// The samples in those steps.
    pub num_samples: u64,
    /// The training samples that no step takes, because they do not fill one.
    pub num_left_over: u64,
    /// Whether the loader goes on after these steps, epoch after epoch.
    pub has_more_epochs: bool,
    /// The batch sizes.
    pub schedule: Vec<PlannedPhase>,
    /// What each split takes from each source.
    pub splits: Vec<SplitPlan>,
    /// What the user should hear before training.
    pub notes: Vec<String>,
}

/// A run of steps with one batch size.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct PlannedPhase {
    /// The steps before it.
    pub first_step: u64,
    /// Its samples and batch size.
    #[serde(flatten)]
    pub phase: Phase,
    /// The micro batches on each rank in each step.
    pub num_micro_batches: u64,
}

/// What one split reads.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SplitPlan {
    /// `train`, `validation` or `test`.
    pub name: &'static str,
    /// The samples, tokens and epochs of each source, and what is left out.
    pub sources: Vec<SourceSummary>,
}

/// Opens the datasets of a run, which builds and caches their indexes, and says what it reads.
pub fn plan(run: &RunFile, progress: &dyn Progress) -> Result<Plan> {
    Ok(plan_with_blend(run, progress)?.0)
}

/// [`plan`], and how far each source has been read at steps along the way.
pub fn plan_with_course(run: &RunFile, progress: &dyn Progress) -> Result<(Plan, Course)> {
    let (plan, blend) = plan_with_blend(run, progress)?;
    let course = Course::new(run, &plan, blend.as_ref(), progress)?;
    Ok((plan, course))
}

/// The plan, and the training split unless that is packs.
fn plan_with_blend(run: &RunFile, progress: &dyn Progress) -> Result<(Plan, Option<Dataset>)> {
    match &run.data {
        Data::Pretraining(options) => {
            let datasets = build_datasets(options, progress)?;
            let mut plan =
                Plan::new(&datasets, &run.loader, |_, dataset, count| dataset.summary(0..count))?;
            for note in datasets.iter().flatten().flat_map(|dataset| dataset.notes()) {
                if !plan.notes.contains(&note) {
                    plan.notes.push(note);
                }
            }
            for stage in options.stages.iter().filter(|stage| stage.start >= plan.num_samples) {
                let start = grouped(stage.start);
                plan.notes
                    .push(format!("the run ends before the stage that starts at sample {start}"));
            }
            let [train, ..] = datasets;
            Ok((plan, train))
        }
        Data::Packed(options) => {
            let plan = Plan::new(&options.open()?, &run.loader, |split, packs, count| {
                let path = redacted(&options.paths[split].join(", ")).into_owned();
                Ok(vec![summarize_packs(path, packs, count, progress)?])
            })?;
            Ok((plan, None))
        }
    }
}

impl Plan {
    fn new<S: Source>(
        datasets: &[Option<S>; 3],
        options: &Options,
        summarize: impl Fn(usize, &S, u64) -> Result<Vec<SourceSummary>>,
    ) -> Result<Self> {
        let train = training_split(datasets[0].as_ref())?;
        let sampler = Sampler::new(train, options)?;
        sampler.check_position(0)?;
        let num_samples = sampler.end_of_pass(0);
        let (mut num_steps, mut schedule) = (0, Vec::new());
        for phase in sampler.schedule().phases_within(0, num_samples) {
            let num_micro_batches = sampler.num_micro_batches(phase.first_sample);
            schedule.push(PlannedPhase { first_step: num_steps, phase, num_micro_batches });
            num_steps += phase.num_steps;
        }
        let mut notes = Vec::new();
        let [reached, last] =
            [sampler.schedule().size_at(num_samples), sampler.schedule().last_size()];
        if reached != last && sampler.end().is_some() {
            notes.push(format!("the run ends before the global batch size reaches {last}"));
        }
        let mut splits = Vec::new();
        for (split, (name, dataset)) in SPLITS.into_iter().zip(datasets).enumerate() {
            let Some(dataset) = dataset else { continue };
            let count = if split == 0 { num_samples } else { dataset.num_samples() };
            splits.push(SplitPlan { name, sources: summarize(split, dataset, count)? });
        }
        let num_left_over = train.num_samples() - num_samples.min(sampler.epoch_size());
        if num_left_over > 0 {
            let samples = counted(num_left_over, "training sample");
            notes.push(format!("{samples} will not be read: too few to fill another batch"));
        }
        let has_more_epochs = sampler.end().is_none();
        Ok(Self { num_steps, num_samples, num_left_over, has_more_epochs, schedule, splits, notes })
    }
}

/// A fine-tuning sample counts as a document, and a pack as a sample.
fn summarize_packs(
    path: String,
    dataset: &PackedDataset,
    num_samples: u64,
    progress: &dyn Progress,
) -> Result<SourceSummary> {
    let (file, mut num_documents, mut num_stored_tokens) = (dataset.file(), 0, 0);
    progress.begin("counting tokens", Some(file.num_packs()), trainio_core::Unit::Items);
    for number in 0..file.num_packs() {
        let pack = file.pack(number)?;
        num_documents += pack.num_samples() as u64;
        num_stored_tokens += pack.ids().len() as u64;
        progress.advance(1)?;
    }
    let num_epochs = num_samples as f64 / file.num_packs().max(1) as f64;
    Ok(SourceSummary {
        path,
        num_samples,
        num_tokens: (num_epochs * num_stored_tokens as f64).round() as u64,
        num_epochs,
        num_samples_per_epoch: file.num_packs(),
        num_documents,
        num_stored_tokens,
        left_out: Vec::new(),
    })
}
