//! Numbers, short enough for an axis or a narrow column.

use trainio_core::display::{grouped, percent_with};

/// Formats a share such as `12.3%`. It is never rounded to `0%` or `100%`.
pub(crate) fn share(part: u64, whole: u64) -> String {
    percent_with(if part == 0 || part == whole { 0 } else { 1 }, part, whole)
}

/// `9,999`, `12.3K` or `1.5B`.
pub(crate) fn compact(number: u64) -> String {
    if number < 10_000 { grouped(number) } else { scaled(number, ["", "K", "M", "B", "T"]) }
}

/// `12 B` or `1.5 GB`.
pub(crate) fn bytes(number: u64) -> String {
    scaled(number, [" B", " kB", " MB", " GB", " TB"])
}

fn scaled(number: u64, units: [&str; 5]) -> String {
    let (mut value, mut unit) = (number as f64, 0);
    while value >= 999.5 && unit + 1 < units.len() {
        (value, unit) = (value / 1000.0, unit + 1);
    }
    value_text(value) + units[unit]
}

/// Three significant digits, or two and an exponent.
pub(crate) fn value_text(value: f64) -> String {
    if value == 0.0 {
        return "0".into();
    } else if !(0.001..100_000.0).contains(&value.abs()) {
        return format!("{value:.1e}");
    }
    let decimals = (2.0 - value.abs().log10().floor()).max(0.0) as usize;
    let text = format!("{value:.decimals$}");
    if decimals == 0 { text } else { text.trim_end_matches('0').trim_end_matches('.').into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_is_never_rounded_to_all_or_nothing() {
        let shares = [0, 1, 123_456, 999_999, 1_000_000].map(|part| share(part, 1_000_000));
        assert_eq!(shares, ["0%", "<0.1%", "12.3%", ">99.9%", "100%"]);
    }

    #[test]
    fn numbers_keep_three_digits() {
        assert_eq!(
            [9_999, 12_345, 999_999, 1_500_000_000].map(compact),
            ["9,999", "12.3K", "1M", "1.5B"]
        );
        assert_eq!([0, 100, 999_600].map(bytes), ["0 B", "100 B", "1 MB"]);
        assert_eq!(
            [-0.012_34, 100.0, 2.5e-7, 3e38].map(value_text),
            ["-0.0123", "100", "2.5e-7", "3.0e38"]
        );
    }
}
