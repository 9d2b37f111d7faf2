//! What decides a dataset's stream of samples, and resuming a stream that another process began.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use trainio_core::display::{counted, excerpt};
use trainio_core::{Error, Result};

use crate::blend::Blend;
use crate::recipe::Recipe;
use crate::stable::{Schedule, Stage};
use crate::{Dataset, Order, megatron, stable};

/// Named JSON values that decide a stream. They hold no path, so moved data still resumes.
pub type Identity = serde_json::Map<String, Value>;

const STAGES: &str = "stages";

/// A blend as the identity holds it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct SavedStage {
    start: u64,
    /// The ids of its sources.
    sources: Vec<String>,
    /// Whole numbers in the stable order. In Megatron's they are shares, or null if it has none.
    weights: Value,
}

impl Dataset {
    /// Everything that decides which sample has which number, and what it holds.
    pub fn identity(&self) -> Identity {
        let Recipe { order, seed, split, share, num_samples, .. } = *self.recipe;
        let version = if order == Order::Stable { stable::VERSION } else { megatron::VERSION };
        let mut identity = Identity::new();
        let mut add =
            |fields: Value| identity.extend(fields.as_object().cloned().unwrap_or_default());
        add(json!({"order": order, "order_version": version, "seed": seed}));
        add(json!(self.recipe.objective));
        add(json!({"part": split, "split": share}));
        if !self.recipe.vocabulary.replacements.is_empty() {
            add(json!({"vocabulary": self.recipe.vocabulary.fingerprint()}));
        }
        if order == Order::Megatron {
            add(json!({"num_samples": num_samples}));
        }
        add(json!({STAGES: self.saved_stages()}));
        identity
    }

    /// This dataset as the continuation of one that had `saved` as its identity and has served
    /// `num_consumed` samples. Whatever would change those samples is refused.
    ///
    /// Stages that had begun stay in the schedule, whether or not this dataset lists them. From
    /// `num_consumed` on, the stages are this dataset's.
    pub fn resumed(&self, saved: &Identity, num_consumed: u64) -> Result<Self> {
        let own = self.identity();
        for field in own.keys().chain(saved.keys()).filter(|field| *field != STAGES) {
            let [before, now] = [saved, &own].map(|side| side.get(field).unwrap_or(&Value::Null));
            if before != now {
                return Err(changed(&format!("`{field}`"), before, now).with_hint(hint_for(field)));
            }
        }
        let stages = saved.get(STAGES).and_then(|stages| Vec::deserialize(stages).ok());
        let mut stages: Vec<SavedStage> = stages.ok_or_else(damaged)?;
        let has_begun = |stage: &SavedStage| stage.start < num_consumed.max(1);
        stages.retain(has_begun);
        let rises = stages.is_sorted_by(|earlier, later| earlier.start < later.start);
        if !rises || stages.first().is_none_or(|first| first.start != 0) {
            return Err(damaged());
        }
        for stage in self.saved_stages() {
            match stages.iter().find(|saved| saved.start == stage.start) {
                Some(saved) => self.check_same(saved, &stage, num_consumed)?,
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
        if self.order() == Order::Megatron {
            return Ok(self.clone());
        }
        let numbers = self.sources.iter().zip(0..).map(|(source, at)| (&*source.id, at)).collect();
        let stages = stages.iter().map(|stage| restore(stage, &numbers)).collect::<Result<_>>()?;
        let blend = Blend::Stable(Arc::new(Schedule::new(stages, self.sources.len())));
        Ok(Self { blend, ..self.clone() })
    }

    fn saved_stages(&self) -> Vec<SavedStage> {
        let id = |number: usize| self.sources[number].id.clone();
        let Blend::Stable(schedule) = &self.blend else {
            let weights =
                json!(self.recipe.stages[0].1.weights.as_deref().map(megatron::normalize));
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

    fn check_same(&self, saved: &SavedStage, own: &SavedStage, num_consumed: u64) -> Result<()> {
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
            // Of a long list, show the stretch where the two part.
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
        Err(error.with_hint(match self.order() {
            Order::Megatron => RESTORE.to_owned(),
            Order::Stable => format!(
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

const RESTORE: &str = "restore the saved value, or start the data afresh without the saved state";

fn hint_for(field: &str) -> &'static str {
    match field {
        "num_samples" => "restore it: in Megatron's order every sample depends on the run's length",
        "order_version" => "resume with the version of trainio that saved the state",
        "vocabulary" => "give the tokenizer that the run began with",
        "part" => "give each split the state that was saved from it",
        _ => RESTORE,
    }
}

fn changed(field: &str, before: &Value, now: &Value) -> Error {
    let show = |value: &Value| match value {
        Value::Null => "unset".to_owned(),
        Value::String(text) => excerpt(text),
        _ => excerpt(&value.to_string()),
    };
    let (before, now) = (show(before), show(now));
    Error::bad_input(format!("cannot resume: {field} was {before} when saved, and is {now} now"))
}

fn damaged() -> Error {
    Error::bad_input("cannot resume: the saved `stages` are damaged")
}
