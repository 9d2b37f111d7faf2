//! The global batch size as a function of the samples consumed.
//!
//! Nothing else decides it, so a resumed run cannot start its ramp-up over.

use serde::{Deserialize, Serialize};
use trainio_core::display::excerpt;
use trainio_core::{Error, Result};

/// No real batch is larger, and the limit keeps all arithmetic on positions far from overflow.
pub(crate) const MAX_BATCH_SIZE: u64 = 1 << 24;
/// A ramp's increments are limited, because checks and plans visit every size.
const MAX_INCREMENTS: u64 = 1 << 16;

/// How many samples each optimiser step takes.
#[derive(Clone, Debug, PartialEq)]
pub struct Schedule(Shape);

#[derive(Clone, Debug, PartialEq)]
enum Shape {
    Ramp {
        start: u64,
        increment: u64,
        span: u64,
        last: u64,
    },
    /// Thresholds in samples, rising from 0, each with the size that applies from there on.
    Steps(Vec<(u64, u64)>),
}

/// A run of steps with one batch size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Phase {
    /// The samples consumed before its first step.
    pub first_sample: u64,
    /// The samples in each step.
    pub global_batch_size: u64,
    /// How many steps it lasts. `u64::MAX` stands for a last phase without an end.
    pub num_steps: u64,
}

impl Phase {
    /// The samples consumed after its last step.
    pub fn end(&self) -> u64 {
        self.first_sample.saturating_add(self.num_steps.saturating_mul(self.global_batch_size))
    }
}

impl Schedule {
    /// The same size at every step.
    pub fn constant(global_batch_size: u64) -> Result<Self> {
        check_size("global_batch_size", global_batch_size)?;
        Ok(Self(Shape::Steps(vec![(0, global_batch_size)])))
    }

    /// Megatron's ramp-up: from `start` to `last` by `increment`, over `span` samples.
    pub fn ramp(last: u64, [start, increment, span]: [u64; 3]) -> Result<Self> {
        check_size("global_batch_size", last)?;
        let wrong = |cause: String| {
            Error::usage(format!("`rampup_batch_size` [{start}, {increment}, {span}] {cause}"))
                .with_hint("give [first batch size, increment, samples to ramp over]")
        };
        if start == 0 || increment == 0 {
            return Err(wrong("needs a positive first size and increment".into()));
        }
        if start > last || !(last - start).is_multiple_of(increment) {
            return Err(wrong(format!("never lands on `global_batch_size` {last}")));
        }
        if start == last || span == 0 {
            return Self::constant(last);
        }
        if (last - start) / increment > MAX_INCREMENTS {
            return Err(wrong(format!("takes over {MAX_INCREMENTS} increments to reach {last}")));
        }
        Ok(Self(Shape::Ramp { start, increment, span: span.min(u64::MAX / 2), last }))
    }

    /// Megatron's step schedule, such as `0:768 250B:1536`. Thresholds are in tokens.
    pub fn steps(text: &str, seq_length: u64) -> Result<Self> {
        let wrong = |cause: String| {
            Error::usage(format!("`step_batch_size_schedule` {cause}"))
                .with_hint("give TOKENS:BATCH_SIZE pairs, such as `0:768 250B:1536`")
        };
        let mut steps = Vec::new();
        for entry in text.replace(',', " ").split_whitespace() {
            let pair = entry.split_once(':');
            let (tokens, size) = pair
                .and_then(|(tokens, size)| parse_count(tokens).zip(parse_count(size)))
                .ok_or_else(|| wrong(format!("has the entry `{}`", excerpt(entry))))?;
            check_size("step_batch_size_schedule", size)?;
            steps.push((tokens / seq_length.max(1), size));
        }
        steps.sort_unstable();
        if steps.first().is_none_or(|&(threshold, _)| threshold != 0) {
            return Err(wrong("has no entry for 0 tokens".into()));
        }
        if let Some(pair) = steps.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            return Err(wrong(format!("has two entries that start at sample {}", pair[0].0)));
        }
        Ok(Self(Shape::Steps(steps)))
    }

    /// The size of the step that starts after `consumed` samples.
    pub fn size_at(&self, consumed: u64) -> u64 {
        match self.0 {
            Shape::Ramp { span, last, .. } if consumed > span => last,
            Shape::Ramp { start, increment, span, last } => {
                // Megatron divides twice in floating point, and its rounding decides some steps.
                let samples_per_increment = span as f64 / ((last - start) / increment) as f64;
                let num_increments = (consumed as f64 / samples_per_increment) as u64;
                (start + num_increments * increment).min(last)
            }
            Shape::Steps(ref steps) => {
                steps[steps.partition_point(|&(threshold, _)| threshold <= consumed) - 1].1
            }
        }
    }

    /// The size that the schedule ends on.
    pub fn last_size(&self) -> u64 {
        self.size_at(u64::MAX)
    }

    /// The phases from a step that starts after `consumed` samples. The last has no end.
    pub fn phases(&self, consumed: u64) -> impl Iterator<Item = Phase> + '_ {
        let phase_at = |first_sample: u64| {
            let global_batch_size = self.size_at(first_sample);
            let num_steps = self
                .next_change(first_sample)
                .map_or(u64::MAX, |change| (change - first_sample).div_ceil(global_batch_size));
            Phase { first_sample, global_batch_size, num_steps }
        };
        std::iter::successors(Some(phase_at(consumed)), move |phase| {
            (phase.end() != u64::MAX).then(|| phase_at(phase.end()))
        })
    }

    /// The phases between two positions, with only the steps that end by `end`.
    pub fn phases_within(&self, consumed: u64, end: u64) -> impl Iterator<Item = Phase> + '_ {
        let mut is_cut = false;
        self.phases(consumed).map_while(move |phase| {
            let room = end.saturating_sub(phase.first_sample) / phase.global_batch_size;
            let fitted = Phase { num_steps: phase.num_steps.min(room), ..phase };
            let was_cut = std::mem::replace(&mut is_cut, fitted != phase);
            (!was_cut && room > 0).then_some(fitted)
        })
    }

    /// The samples consumed `num_steps` steps after `consumed`.
    pub fn after_steps(&self, consumed: u64, mut num_steps: u64) -> u64 {
        for phase in self.phases(consumed) {
            if num_steps <= phase.num_steps {
                return Phase { num_steps, ..phase }.end();
            }
            num_steps -= phase.num_steps;
        }
        u64::MAX
    }

    /// The steps from the start of the run that end by `end`.
    pub fn num_steps_within(&self, end: u64) -> u64 {
        self.phases_within(0, end).map(|phase| phase.num_steps).sum()
    }

    /// The last step boundary at or before `end`, stepping from `consumed`.
    pub fn round_down(&self, consumed: u64, end: u64) -> u64 {
        self.phases_within(consumed, end).last().map_or(consumed, |phase| phase.end())
    }

    /// The first step boundary at or after `end`, stepping from `consumed`.
    pub fn round_up(&self, consumed: u64, end: u64) -> u64 {
        let below = self.round_down(consumed, end);
        if below >= end { below } else { below.saturating_add(self.size_at(below)) }
    }

    fn next_change(&self, consumed: u64) -> Option<u64> {
        match self.0 {
            Shape::Steps(ref steps) => {
                steps.get(steps.partition_point(|step| step.0 <= consumed)).map(|step| step.0)
            }
            Shape::Ramp { span, last, .. } => {
                let size = self.size_at(consumed);
                if size == last {
                    return None;
                }
                let (mut same, mut larger) = (consumed, span + 1);
                while larger - same > 1 {
                    let middle = same.midpoint(larger);
                    if self.size_at(middle) == size { same = middle } else { larger = middle }
                }
                Some(larger)
            }
        }
    }
}

pub(crate) fn check_size(option: &str, size: u64) -> Result<()> {
    if (1..=MAX_BATCH_SIZE).contains(&size) {
        return Ok(());
    }
    Err(Error::usage(format!("`{option}` gives {size}, but must be from 1 to {MAX_BATCH_SIZE}")))
}

/// A number with an optional K, M, B or T.
fn parse_count(text: &str) -> Option<u64> {
    let text = text.to_ascii_uppercase();
    let (digits, scale) = [('K', 1e3), ('M', 1e6), ('B', 1e9), ('T', 1e12)]
        .into_iter()
        .find_map(|(suffix, scale)| Some((text.strip_suffix(suffix)?, scale)))
        .unwrap_or((&text, 1.0));
    let count = digits.parse::<f64>().ok()? * scale;
    (0.0..1e18).contains(&count).then_some(count as u64)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The position after each step, one step at a time.
    fn walk(schedule: &Schedule, from: u64) -> impl Iterator<Item = u64> {
        std::iter::successors(Some(from), |&at| Some(at + schedule.size_at(at)))
    }

    fn schedules() -> impl Strategy<Value = Schedule> {
        let ramp = (1..9u64, 1..9u64, 0..9u64, 0..500u64).prop_map(|(start, by, count, span)| {
            Schedule::ramp(start + by * count, [start, by, span]).unwrap()
        });
        let steps = (1..40u64, prop::collection::btree_map(1..300u64, 1..40u64, 0..5));
        let steps = steps.prop_map(|(first, later)| {
            Schedule(Shape::Steps([(0, first)].into_iter().chain(later).collect()))
        });
        prop_oneof![ramp, steps]
    }

    proptest! {
        #[test]
        fn jumps_equal_single_steps(schedule in schedules(), from in 0..300u64, end in 0..900u64) {
            for (num_steps, at) in walk(&schedule, from).take(60).enumerate() {
                prop_assert_eq!(schedule.after_steps(from, num_steps as u64), at);
            }
            let num_steps = walk(&schedule, 0).skip(1).take_while(|&at| at <= end).count();
            prop_assert_eq!(schedule.num_steps_within(end), num_steps as u64);
            let below = walk(&schedule, from).take_while(|&at| at <= end).last().unwrap_or(from);
            prop_assert_eq!(schedule.round_down(from, end), below);
            let above = walk(&schedule, from).find(|&at| at >= end).unwrap();
            prop_assert_eq!(schedule.round_up(from, end), above);
        }
    }

    #[test]
    fn a_ramp_with_nothing_to_climb_is_constant() {
        assert_eq!(Schedule::ramp(8, [8, 4, 96]), Schedule::constant(8));
        assert_eq!(Schedule::ramp(8, [4, 4, 0]), Schedule::constant(8));
    }

    #[test]
    fn far_positions_saturate() {
        let schedule = Schedule::ramp(16, [4, 4, u64::MAX]).unwrap();
        assert_eq!(schedule.after_steps(0, u64::MAX), u64::MAX);
        assert_eq!(schedule.last_size(), 16);
    }

    #[test]
    fn wrong_step_schedules_are_named() {
        let message = |text| Schedule::steps(text, 100).unwrap_err().message().to_owned();
        assert!(message("").ends_with("has no entry for 0 tokens"));
        assert!(message("1K:8").ends_with("has no entry for 0 tokens"));
        assert!(message("0:8 99:16").ends_with("two entries that start at sample 0"));
        assert!(message("0:8 nan:4").ends_with("has the entry `nan:4`"));
        assert!(message("0:0").contains("gives 0"));
    }
}
