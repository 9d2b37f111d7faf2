//! Saves the stages of a blend in a state, and resumes from them.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use trainio_core::display::{counted, excerpt};
use trainio_core::{Error, Result};

use super::{Blend, BlendOrder};
use crate::Dataset;
use crate::identity::{Identity, RESTORE, changed, check_same};
use crate::stable::{Schedule, Stage};

/// The key of the stages in an identity.
pub(super) const KEY: &str = "stages";

/// A stage as it is stored in the identity.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct SavedStage {
    start: u64,
    /// The ids of its sources.
    sources: Vec<String>,
    /// Integers in the stable order. In Megatron's order they are fractions, or null if unweighted.
    weights: Value,
}

impl<D: Dataset> Blend<D> {
    /// Returns this blend resumed from one that had the identity `saved` and has served
    /// `num_consumed` samples. Any change that would alter those samples is refused.
    ///
    /// Stages that had begun stay in the schedule, whether or not this blend lists them. From
    /// `num_consumed` on, the stages are this blend's.
    pub fn continuing(&self, saved: &Identity, num_consumed: u64) -> Result<Self> {
        let mut settings = saved.clone();
        settings.shift_remove(KEY);
        check_same(&settings, &self.sources[0].dataset.identity())?;
        let stages = saved.get(KEY).and_then(|stages| Vec::deserialize(stages).ok());
        let mut stages: Vec<SavedStage> = stages.ok_or_else(damaged)?;
        let has_begun = |stage: &SavedStage| stage.start < num_consumed.max(1);
        stages.retain(has_begun);
        let rises = stages.is_sorted_by(|earlier, later| earlier.start < later.start);
        if !rises || stages.first().is_none_or(|first| first.start != 0) {
            return Err(damaged());
        }
        for stage in self.saved_stages() {
            match stages.iter().find(|saved| saved.start == stage.start) {
                Some(saved) => self.check_stage(saved, &stage, num_consumed)?,
                None if !has_begun(&stage) => stages.push(stage),
                None => {
                    return Err(Error::bad_input(format!(
                        "cannot resume: `stages` has a new blend from sample {}, but the run is at \
                         sample {num_consumed}",
                        stage.start
                    ))
                    .with_hint(format!("start it at {num_consumed} or later")));
                }
            }
        }
        if !matches!(self.order, BlendOrder::Stable(_)) {
            return Ok(self.clone());
        }
        let numbers = self.sources.iter().zip(0..).map(|(source, at)| (&*source.id, at)).collect();
        let stages = stages.iter().map(|stage| restore(stage, &numbers)).collect::<Result<_>>()?;
        let order = BlendOrder::Stable(Arc::new(Schedule::new(stages, self.sources.len())));
        Ok(Self { order, ..self.clone() })
    }

    pub(super) fn saved_stages(&self) -> Vec<SavedStage> {
        let id = |number: usize| self.sources[number].id.clone();
        let BlendOrder::Stable(schedule) = &self.order else {
            let weights = match &self.order {
                BlendOrder::Megatron(_, weights) => json!(weights),
                _ => Value::Null,
            };
            let sources = (0..self.sources.len()).map(id).collect();
            return vec![SavedStage { start: 0, sources, weights }];
        };
        let save = |stage: &Stage| SavedStage {
            start: stage.start,
            sources: stage.sources.iter().copied().map(id).collect(),
            weights: json!(stage.weights),
        };
        schedule.stages().iter().map(save).collect()
    }

    fn check_stage(&self, saved: &SavedStage, own: &SavedStage, num_consumed: u64) -> Result<()> {
        let blend = format!("the blend from sample {}", own.start);
        let differing = saved.sources.iter().zip(&own.sources).find(|(before, now)| before != now);
        let error = if saved.sources.len() != own.sources.len() {
            let [before, now] = [saved, own].map(|s| counted(s.sources.len() as u64, "source"));
            changed(&format!("`paths`, {blend},"), &before.into(), &now.into())
        } else if let Some((before, now)) = differing {
            let source = self.sources.iter().find(|source| source.id == *now);
            let path = source.map_or("", |source| &source.path);
            let field = format!("the content of the corpus `{path}` in `paths`, {blend},");
            changed(&field, &json!(before), &json!(now))
        } else if saved.weights != own.weights {
            // For a long list, show the weights from the first difference on.
            let lists = [saved, own].map(|stage| stage.weights.as_array());
            let [before, now] = match lists {
                [Some(before), Some(now)] if before.len() > 8 => {
                    let num_same = before.iter().zip(now).take_while(|(a, b)| a == b).count();
                    [before, now].map(|weights| json!(weights[num_same..]))
                }
                _ => [saved.weights.clone(), own.weights.clone()],
            };
            changed(&format!("the ratio of the weights in `paths`, {blend},"), &before, &now)
        } else {
            return Ok(());
        };
        Err(error.with_hint(match self.order {
            BlendOrder::Single | BlendOrder::Megatron(..) => RESTORE.to_owned(),
            BlendOrder::Stable(_) => format!(
                "restore it; to go on with another blend, add that to `stages` with a `start` of \
                 {num_consumed} or later"
            ),
        }))
    }
}

fn restore(saved: &SavedStage, numbers: &HashMap<&str, usize>) -> Result<Stage> {
    let number = |id: &String| {
        numbers.get(id.as_str()).copied().ok_or_else(|| {
            let (start, id) = (saved.start, excerpt(id));
            Error::bad_input(format!(
                "cannot resume: the saved blend from sample {start} has a corpus ({id}) that is in \
                 neither `paths` nor `stages`"
            ))
            .with_hint("list that stage in `stages` again")
        })
    };
    let sources: Vec<usize> = saved.sources.iter().map(number).collect::<Result<_>>()?;
    let weights = Vec::<u64>::deserialize(&saved.weights).map_err(|_| damaged())?;
    let total: u128 = weights.iter().map(|&weight| u128::from(weight)).sum();
    if weights.len() != sources.len() || !(1..1 << 63).contains(&total) {
        return Err(damaged());
    }
    Ok(Stage { start: saved.start, sources, weights })
}

fn damaged() -> Error {
    Error::bad_input("cannot resume: the saved `stages` are damaged")
}
