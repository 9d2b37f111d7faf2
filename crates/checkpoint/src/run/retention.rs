//! The retention policy, which decides which steps are kept.

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result};

use super::Step;

/// Whether lower or higher values of a metric are better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// Lower is better.
    #[default]
    Min,
    /// Higher is better.
    Max,
}

/// Why retention did not delete a step that no rule keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Spared {
    /// It is not in the job's [`History`](super::History).
    OtherHistory,
    /// It lacks the metric, so it may yet turn out to be the best.
    NoMetric,
    /// One of its files has changed since it was saved, or its folder is a symlink.
    Changed,
}

/// A step is kept if any rule keeps it. With no rules, all steps are kept. The newest is always
/// kept.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    /// Keeps this many of the newest steps.
    pub keep_last: Option<usize>,
    /// Keeps the steps whose number is a multiple of this.
    pub keep_every: Option<u64>,
    /// Keeps this many of the best steps by `metric`.
    pub keep_best: Option<usize>,
    /// The name of that metric.
    pub metric: Option<String>,
    /// Whether lower or higher values of the metric are better.
    pub mode: Mode,
}

impl Retention {
    /// Fails if the rules make no sense.
    pub fn check(&self) -> Result<()> {
        if self.keep_last == Some(0) || self.keep_every == Some(0) || self.keep_best == Some(0) {
            return Err(Error::usage(
                "`keep_last`, `keep_every` and `keep_best` must be at least 1",
            ));
        } else if self.keep_best.is_some() != self.metric.is_some() {
            return Err(Error::usage("`keep_best` and `metric` need each other"));
        }
        Ok(())
    }

    /// The steps that have the metric, best first. In a tie, the later step ranks higher.
    pub fn ranking(&self, steps: &[Step]) -> Vec<u64> {
        let sign = if self.mode == Mode::Min { 1.0 } else { -1.0 };
        let score =
            |step: &Step| Some((sign * (*step.metrics.get(self.metric.as_ref()?)?)?, step.number));
        let mut scored: Vec<_> = steps.iter().filter_map(score).collect();
        scored.sort_by(|a, b| a.0.total_cmp(&b.0).then(b.1.cmp(&a.1)));
        scored.into_iter().map(|(_, number)| number).collect()
    }

    pub(super) fn keeps_all(&self) -> bool {
        (self.keep_last, self.keep_every, self.keep_best) == (None, None, None)
    }

    /// A step whose metric is NaN does not lack it. That step counts as the worst.
    pub(super) fn lacks_metric(&self, step: &Step) -> bool {
        self.metric.as_ref().is_some_and(|metric| !step.metrics.contains_key(metric))
    }

    /// The steps that no rule keeps. `steps` must be complete steps, in ascending order.
    pub(super) fn expired<'a>(&self, steps: &'a [Step]) -> Vec<&'a Step> {
        let mut best = self.ranking(steps);
        best.truncate(self.keep_best.unwrap_or(0));
        let older = steps[..steps.len().saturating_sub(self.keep_last.unwrap_or(1))].iter();
        let is_periodic =
            |number: &u64| self.keep_every.is_some_and(|it| number.is_multiple_of(it));
        older.filter(|it| !is_periodic(&it.number) && !best.contains(&it.number)).collect()
    }
}
