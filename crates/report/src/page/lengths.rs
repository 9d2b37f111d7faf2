//! A distribution of lengths, as a histogram and its percentiles.

use trainio_core::display::{counted, grouped};
use trainio_token_files::{Histogram, Lengths};

use super::chart::{Axis, Chart, round_step};
use super::numbers::share;
use super::{Block, Section};

const MAX_BINS: f64 = 50.0;

impl Section {
    /// Adds a histogram and the percentiles of the number of tokens per `noun`.
    pub(crate) fn lengths(&mut self, histogram: &Histogram, noun: &str) -> &mut Self {
        let Some(lengths) = histogram.lengths() else {
            return self.text(format!("There is no {noun}."));
        };
        let Lengths { min, p10, median, p90, p99, max, mean } = lengths;
        let labels = ["Least", "10%", "Median", "90%", "99%", "Most"];
        let strip = labels.into_iter().zip([min, p10, median, p90, p99, max].map(grouped));
        let strip = strip.chain([("Mean", format!("{mean:.1}"))]).collect();
        self.chart(Bins::new(histogram, &lengths).chart(noun, max)).add(Block::Strip(strip))
    }
}

/// Histogram bins that start at 0 and have the same round width.
struct Bins {
    width: u64,
    counts: Vec<u64>,
    /// Whether the last bin collects long outliers, which would squeeze all else into one bin.
    has_tail: bool,
}

impl Bins {
    fn new(histogram: &Histogram, lengths: &Lengths) -> Self {
        let reach = if lengths.max / 2 > lengths.p99 { lengths.p99 } else { lengths.max };
        let width = round_step((reach + 1) as f64 / MAX_BINS).max(1.0) as u64;
        let has_tail = lengths.max / width > reach / width;
        let last = reach / width + u64::from(has_tail);
        let mut counts = vec![0; last as usize + 1];
        for (length, count) in histogram.counts() {
            counts[(length / width).min(last) as usize] += count;
        }
        Self { width, counts, has_tail }
    }

    fn chart(&self, noun: &str, longest: u64) -> Chart {
        let (total, end) = (self.counts.iter().sum(), self.width * self.counts.len() as u64);
        let range = |first, last| match first == last {
            true => grouped(first),
            false => format!("{} to {}", grouped(first), grouped(last)),
        };
        let mut title = format!("Tokens in a {noun}");
        if self.has_tail {
            title += &format!(" (the last bar holds {})", range(end - self.width, longest));
        }
        let greatest = self.counts.iter().copied().max().unwrap_or(0);
        let (x, y) =
            (Axis::up_to(&title, end), Axis::counts(&format!("Number of {noun}s"), greatest));
        let mut chart = Chart::new(format!("Histogram of the tokens in a {noun}"), x, y);
        for (number, &count) in (0..).zip(&self.counts) {
            let [first, next] = [number, number + 1].map(|edge| edge * self.width);
            let is_tail = self.has_tail && next == end;
            let range = range(first, if is_tail { longest } else { next - 1 });
            let tip = format!("{range} tokens: {} ({})", counted(count, noun), share(count, total));
            chart.bar(is_tail.into(), [first as f64, next as f64], count, tip);
        }
        chart
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bins(lengths: impl IntoIterator<Item = u64>) -> Bins {
        let mut histogram = Histogram::default();
        lengths.into_iter().for_each(|length| histogram.add(length));
        Bins::new(&histogram, &histogram.lengths().unwrap())
    }

    #[test]
    fn bins_are_few_and_lose_nothing() {
        for longest in [0, 1, 49, 50, 999, 1000, 65_536, 1 << 40] {
            let found = bins((0..=200).map(|part| longest * part / 200));
            assert!(found.counts.len() <= 50 && !found.has_tail, "{longest}");
            assert_eq!(found.counts.iter().sum::<u64>(), 201);
        }
    }

    #[test]
    fn a_few_long_ones_share_the_last_bin() {
        let found = bins((0..1000).chain([5_000, 1 << 30]));
        assert_eq!((found.width, found.has_tail), (20, true));
        assert_eq!(found.counts[49..], [20, 2]);
    }
}
