//! Unigram scores in JSON. The reference reads them with an error in the last bit, and that bit
//! decides between two segmentations with the same tokens in another order, as happens with a row
//! of dashes.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

pub(super) struct Score {
    pub exact: f64,
    pub as_reference: f64,
}

impl<'de> Deserialize<'de> for Score {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = <&RawValue>::deserialize(deserializer)?.get();
        let exact = text.parse().ok().filter(|score: &f64| score.is_finite());
        let exact = exact.ok_or_else(|| D::Error::custom("a score is not a number"))?;
        Ok(Self { exact, as_reference: rounded_twice(text).map_or(exact, |it| it.copysign(exact)) })
    }
}

/// The digits that fit 64 bits, rounded to a float and then scaled by a power of ten.
fn rounded_twice(number: &str) -> Option<f64> {
    let (digits, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let mut significand: u64 = whole.trim_start_matches('-').parse().ok()?;
    let mut exponent: i32 = exponent.parse().ok()?;
    for digit in fraction.bytes().map(|byte| u64::from(byte - b'0')) {
        let Some(longer) = significand.checked_mul(10).and_then(|it| it.checked_add(digit)) else {
            break;
        };
        (significand, exponent) = (longer, exponent.checked_sub(1)?);
    }
    let scale = match 10_u128.checked_pow(exponent.unsigned_abs()) {
        Some(scale) => scale as f64,
        None => format!("1e{}", exponent.unsigned_abs()).parse().ok()?,
    };
    Some(if exponent < 0 { significand as f64 / scale } else { significand as f64 * scale })
}
