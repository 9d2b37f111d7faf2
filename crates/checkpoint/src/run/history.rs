//! Which steps a job may call its own.
//!
//! An attempt is the stretch of one job between two restores. Each step records the attempt that
//! saved it, and how far it continues each earlier attempt. Two jobs that restore the same step
//! therefore share the steps up to that one, and none after it.

use std::collections::{BTreeMap, BTreeSet};

use trainio_store::Fingerprint;

use super::{Step, token};

/// The steps that one job has saved, the step that it restored, and the steps that led to that one.
#[derive(Clone, Debug)]
pub struct History {
    attempt: String,
    /// The last step of each attempt that this job continues, its own included.
    reach: BTreeMap<String, u64>,
    /// The step that was last saved or restored.
    last: Option<(u64, Fingerprint)>,
    /// Steps that were found changed, so that they are not hashed again at every save.
    pub(super) changed: BTreeSet<u64>,
}

impl Default for History {
    /// The history of a job that has saved and restored nothing.
    fn default() -> Self {
        let (reach, last, changed) = Default::default();
        Self { attempt: token(), reach, last, changed }
    }
}

impl History {
    /// The history of a job that has restored `step`.
    pub fn after(step: &Step) -> Self {
        let mut history = Self::default();
        history.advance_to(step);
        history
    }

    pub(super) fn advance_to(&mut self, step: &Step) {
        self.reach = step.continues.clone();
        self.reach.insert(step.attempt.clone(), step.number);
        self.last = Some((step.number, step.identity()));
        self.changed.remove(&step.number);
    }

    /// Records this history in a step that is about to be published.
    pub(super) fn sign(&self, step: &mut Step) {
        let earlier = self.reach.iter().filter(|(attempt, _)| **attempt != self.attempt);
        step.continues = earlier.map(|(it, last)| (it.clone(), step.number.min(*last))).collect();
        step.attempt = self.attempt.clone();
    }

    pub(super) fn contains(&self, step: &Step) -> bool {
        self.reach.get(&step.attempt).is_some_and(|last| step.number <= *last)
    }

    /// Whether `step` is the very save that this job last made or restored.
    pub(super) fn ends_at(&self, step: &Step) -> bool {
        self.last == Some((step.number, step.identity()))
    }
}
