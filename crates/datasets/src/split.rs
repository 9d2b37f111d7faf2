//! Which part of a source is for training, validation and test.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use trainio_core::display::excerpt;
use trainio_core::{Error, Result, choice};

pub(crate) const DEFAULT_SPLIT: &str = "900,50,50";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Split {
    Train,
    Validation,
    Test,
}

choice!(Split);

impl Split {
    pub(crate) const ALL: [Self; 3] = [Self::Train, Self::Validation, Self::Test];
}

/// A part of a source, as the fractions of its length where it starts and ends.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Share(f64, f64);

impl Share {
    pub(crate) const WHOLE: Self = Self(0.0, 1.0);

    /// Parses a text like `900,50,50`. A share of zero is `None`.
    pub(crate) fn parse_three(text: &str) -> Result<[Option<Self>; 3]> {
        let is_plain = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
        let numbers: Option<Vec<f64>> = (text.split([',', '/', ' ']))
            .filter(|part| !part.is_empty())
            .map(|part| part.parse().ok().filter(|_| is_plain(part)))
            .collect();
        let numbers = numbers.filter(|numbers| numbers.len() <= 3).unwrap_or_default();
        let total: f64 = numbers.iter().sum();
        if !total.is_normal() {
            return Err(Error::usage(format!("`split` is `{}`", excerpt(text)))
                .with_hint("give up to three plain numbers, not all zero, as in `900,50,50`"));
        }
        let mut edge = 0.0;
        Ok(std::array::from_fn(|split| {
            let start = edge;
            edge += numbers.get(split).unwrap_or(&0.0) / total;
            (edge > start).then_some(Self(start, edge))
        }))
    }

    /// The range that this share covers among `count` items, rounded as Python rounds.
    pub(crate) fn of(self, count: u64) -> Range<u64> {
        let edge = |fraction: f64| ((fraction * count as f64).round_ties_even() as u64).min(count);
        edge(self.0)..edge(self.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_meet_and_ties_go_to_even() {
        let ranges =
            |text, count| Share::parse_three(text).unwrap().map(|s| s.map(|s| s.of(count)));
        assert_eq!(ranges("2, 1, 1", 10), [Some(0..5), Some(5..8), Some(8..10)]);
        assert_eq!(ranges("1,3", 10), [Some(0..2), Some(2..10), None]);
        assert_eq!(ranges("0/0/.5", 10), [None, None, Some(0..10)]);
    }

    #[test]
    fn what_megatron_would_misread_is_refused() {
        for text in ["1e3,1", "-1,2", "", "0,0", "1,1,1,1", "1.2.3", "nan"] {
            assert!(Share::parse_three(text).is_err(), "{text}");
        }
    }
}
