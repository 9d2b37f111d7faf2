//! Works out what a run will read, without reading it.

use std::sync::Arc;

use serde::Serialize;
use trainio_core::display::{counted, grouped};
use trainio_core::{Progress, Result};
use trainio_datasets::{Dataset, SourceSummary};

use crate::run_file::{SPLITS, training_split};
use crate::{LoaderOptions, Phase, RunFile, Sampler, Splits};

/// The steps of a run, or of its first epoch if it has no end, and what they read.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct RunPlan {
    /// The optimiser steps.
    pub num_steps: u64,
    /// The samples in those steps.
    pub num_samples: u64,
    /// The training samples that no step takes, because they do not fill one.
    pub num_left_over: u64,
    /// Whether the loader continues with more epochs after these steps.
    pub has_more_epochs: bool,
    /// The batch sizes.
    pub schedule: Vec<PlannedPhase>,
    /// What each split takes from each source.
    pub splits: Vec<SplitPlan>,
    /// Warnings to show before training.
    pub notes: Vec<String>,
}

/// A run of steps with one batch size.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct PlannedPhase {
    /// The number of its first step, from 0.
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
pub fn plan(run: &RunFile, progress: &dyn Progress) -> Result<RunPlan> {
    RunPlan::of(run, &run.open(progress)?, progress)
}

impl RunPlan {
    pub(crate) fn of(run: &RunFile, splits: &Splits, progress: &dyn Progress) -> Result<Self> {
        let mut plan = Self::new(&splits.datasets(), &run.loader, progress)?;
        if let Splits::Pretraining(datasets) = splits {
            for note in datasets.iter().flatten().flat_map(|dataset| dataset.notes()) {
                if !plan.notes.contains(&note) {
                    plan.notes.push(note);
                }
            }
        }
        let what = if plan.has_more_epochs { "first epoch" } else { "run" };
        for stage in run.data.stages().iter().filter(|stage| stage.start >= plan.num_samples) {
            let start = grouped(stage.start);
            plan.notes
                .push(format!("the {what} ends before the stage that starts at sample {start}"));
        }
        Ok(plan)
    }

    fn new(
        datasets: &[Option<Arc<dyn Dataset>>; 3],
        options: &LoaderOptions,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let train = training_split(datasets[0].as_deref())?;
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
            splits.push(SplitPlan { name, sources: dataset.summary(0..count, count, progress)? });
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
