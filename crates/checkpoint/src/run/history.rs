//! Tracks which steps belong to a job, so that it never deletes another job's steps.
//!
//! An attempt is the part of a job between two restores. Each step records the attempt that saved
//! it, and the last step that it inherits from each earlier attempt. For example, two jobs that
//! both restore step 100 share the steps up to 100, and none after it.

use std::collections::{BTreeMap, BTreeSet};

use trainio_store::Fingerprint;

use super::{Step, token};

/// The steps that one job has saved, the step that it restored, and the steps that led to that one.
#[derive(Clone, Debug)]
pub struct History {
    attempt: String,
    /// For each attempt in this history, including the current one, the last step that belongs to
    /// it.
    last_steps: BTreeMap<String, u64>,
    /// The step that was last saved or restored.
    last: Option<(u64, Fingerprint)>,
    /// Steps whose files were found modified. They are remembered to avoid hashing them at every
    /// save.
    pub(super) changed: BTreeSet<u64>,
}

impl Default for History {
    /// The history of a job that has saved and restored nothing.
    fn default() -> Self {
        let (last_steps, last, changed) = Default::default();
        Self { attempt: token(), last_steps, last, changed }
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
        self.last_steps = step.continues.clone();
        self.last_steps.insert(step.attempt.clone(), step.number);
        self.last = Some((step.number, step.identity()));
        self.changed.remove(&step.number);
    }

    /// Records this history in a step that is about to be published.
    pub(super) fn record_in(&self, step: &mut Step) {
        let earlier = self.last_steps.iter().filter(|(attempt, _)| **attempt != self.attempt);
        step.continues = earlier.map(|(it, last)| (it.clone(), step.number.min(*last))).collect();
        step.attempt = self.attempt.clone();
    }

    pub(super) fn contains(&self, step: &Step) -> bool {
        self.last_steps.get(&step.attempt).is_some_and(|last| step.number <= *last)
    }

    /// Whether `step` is the exact save that this job last made or restored, not just the same
    /// number.
    pub(super) fn ends_at(&self, step: &Step) -> bool {
        self.last == Some((step.number, step.identity()))
    }
}
