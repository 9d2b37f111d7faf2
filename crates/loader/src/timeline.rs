//! How much of each source has been read at points along a run.

use std::collections::BTreeSet;

use trainio_core::{Progress, Result};
use trainio_datasets::{Dataset, SourceSummary};

use crate::{RunFile, RunPlan, SamplerKind, Splits};

const NUM_STRETCHES: u64 = 50;
/// The most stages, and the most batch sizes, that get a milestone of their own.
const MAX_CHANGES: usize = 100;

/// The training split at evenly spaced steps, and at those where a stage or a batch size starts.
#[derive(Clone, Debug, PartialEq)]
pub struct Timeline {
    /// The milestones, from step 0 to the end of the plan.
    pub milestones: Vec<Milestone>,
    /// Whether the loader shuffles the blend again, so that only its totals are known.
    pub is_shuffled: bool,
}

/// What has been read before one step. Sources are in the order of the plan's training split.
#[derive(Clone, Debug, PartialEq)]
pub struct Milestone {
    /// The step number, from 0.
    pub step: u64,
    /// Whether a later blend takes over in this step.
    pub starts_stage: bool,
    /// The samples read from each source.
    pub num_samples: Vec<u64>,
    /// The epochs read from each source.
    pub num_epochs: Vec<f64>,
}

/// [`plan`](crate::plan), and how far each source has been read at steps along the way.
pub fn plan_with_timeline(run: &RunFile, progress: &dyn Progress) -> Result<(RunPlan, Timeline)> {
    let splits = run.open(progress)?;
    let plan = RunPlan::of(run, &splits, progress)?;
    let blend = match &splits {
        Splits::Pretraining([Some(train), ..]) => Some(train as &dyn Dataset),
        Splits::Packed(all) => {
            all[0].as_ref().filter(|train| train.is_blend()).map(|train| train as _)
        }
        Splits::Pretraining(_) => None,
    };
    let timeline = Timeline::new(run, &plan, blend, progress)?;
    Ok((plan, timeline))
}

impl Timeline {
    fn new(
        run: &RunFile,
        plan: &RunPlan,
        blend: Option<&dyn Dataset>,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let is_shuffled = blend.is_some() && run.loader.sampler == SamplerKind::Cyclic;
        let stages = if is_shuffled { &[] } else { run.data.stages() };
        let stage_steps: Vec<_> = stages.iter().filter_map(|it| step_of(plan, it.start)).collect();

        let evenly =
            |part| u128::from(plan.num_steps) * u128::from(part) / u128::from(NUM_STRETCHES);
        let mut steps: BTreeSet<_> = (0..=NUM_STRETCHES).map(|part| evenly(part) as u64).collect();
        steps.extend(stage_steps.iter().step_by(stage_steps.len().div_ceil(MAX_CHANGES).max(1)));
        steps.extend(plan.schedule.iter().take(MAX_CHANGES).map(|planned| planned.first_step));

        let milestone = |step| {
            progress.advance(0)?;
            let consumed = samples_before(plan, step);
            let sources = match blend.filter(|_| !is_shuffled) {
                Some(blend) => blend.summary(0..consumed, plan.num_samples, progress)?,
                None => in_proportion(plan, consumed),
            };
            let (num_samples, num_epochs) =
                sources.iter().map(|source| (source.num_samples, source.num_epochs)).unzip();
            Ok(Milestone {
                step,
                starts_stage: stage_steps.contains(&step),
                num_samples,
                num_epochs,
            })
        };
        let milestones = steps.into_iter().map(milestone).collect::<Result<_>>()?;
        Ok(Self { milestones, is_shuffled })
    }
}

/// The step that reads `sample`, if one does.
fn step_of(plan: &RunPlan, sample: u64) -> Option<u64> {
    let planned = plan.schedule.iter().find(|planned| sample < planned.phase.end())?;
    let num_before = sample - planned.phase.first_sample;
    Some(planned.first_step + num_before / planned.phase.global_batch_size)
}

fn samples_before(plan: &RunPlan, step: u64) -> u64 {
    plan.schedule.iter().rfind(|planned| planned.first_step <= step).map_or(0, |planned| {
        planned.phase.first_sample + (step - planned.first_step) * planned.phase.global_batch_size
    })
}

/// The totals of the training split, scaled down to the first `consumed` samples.
fn in_proportion(plan: &RunPlan, consumed: u64) -> Vec<SourceSummary> {
    let fraction = consumed as f64 / plan.num_samples.max(1) as f64;
    let scale = |source: &SourceSummary| SourceSummary {
        num_samples: (source.num_samples as f64 * fraction).round() as u64,
        num_epochs: source.num_epochs * fraction,
        ..source.clone()
    };
    plan.splits[0].sources.iter().map(scale).collect()
}
