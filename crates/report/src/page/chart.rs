//! Charts, with coordinates in percent of the plot so that they fit any width without a script.
//!
//! A series has a colour, and also a pattern or a dash of its own.

use serde::Serialize;

use super::numbers::{compact, value_text};

/// The number of series styles in the style sheet.
pub(crate) const MAX_SERIES: usize = 6;

#[derive(Serialize)]
pub(crate) struct Chart {
    /// A description for screen readers.
    summary: String,
    x: Axis,
    y: Axis,
    boxes: Vec<Rectangle>,
    lines: Vec<Line>,
    /// Vertical rules.
    rules: Vec<Tick>,
    legend: Vec<String>,
}

/// An axis that runs from 0 to `end`.
#[derive(Serialize)]
pub(crate) struct Axis {
    title: String,
    end: f64,
    ticks: Vec<Tick>,
}

#[derive(Serialize)]
struct Tick {
    at: f64,
    text: String,
}

#[derive(Serialize)]
struct Rectangle {
    left: f64,
    top: f64,
    width: f64,
    height: f64,
    series: usize,
    tip: String,
}

#[derive(Serialize)]
struct Line {
    points: Vec<[f64; 2]>,
    series: usize,
    tip: String,
}

/// `part` as a percentage of `whole`, rounded to two decimals.
pub(crate) fn percent_of(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { (1e4 * part / whole).round() / 100.0 } else { 0.0 }
}

/// The smallest step of 1, 2 or 5 times a power of ten that is not below `at_least`.
pub(crate) fn round_step(at_least: f64) -> f64 {
    let power = 10f64.powf(at_least.log10().floor());
    let steps = [1.0, 2.0, 5.0].map(|factor| factor * power);
    steps.into_iter().find(|&step| step >= at_least).unwrap_or(10.0 * power)
}

impl Axis {
    /// An integer axis that ends exactly at `end`.
    pub(crate) fn up_to(title: &str, end: u64) -> Self {
        let end = end.max(1) as f64;
        Self::new(title, end, round_step(end / 7.0).max(1.0), |value| compact(value as u64))
    }

    /// An integer axis that ends at the first tick at or above `greatest`.
    pub(crate) fn counts(title: &str, greatest: u64) -> Self {
        let greatest = greatest.max(1) as f64;
        let step = round_step(greatest / 5.0).max(1.0);
        Self::new(title, (greatest / step).ceil() * step, step, |value| compact(value as u64))
    }

    /// Like [`Axis::counts`], for real numbers.
    pub(crate) fn amounts(title: &str, greatest: f64) -> Self {
        let greatest = if greatest > 0.0 { greatest } else { 1.0 };
        let step = round_step(greatest / 5.0);
        Self::new(title, (greatest / step).ceil() * step, step, value_text)
    }

    /// An axis from 0 to 1, labelled in percent.
    pub(crate) fn shares(title: &str) -> Self {
        Self::new(title, 1.0, 0.25, |value| format!("{}%", 100.0 * value))
    }

    fn new(title: &str, end: f64, step: f64, text: impl Fn(f64) -> String) -> Self {
        let values = (0..=(end / step + 1e-9) as u32).map(|number| f64::from(number) * step);
        let ticks = values.map(|value| Tick { at: percent_of(value, end), text: text(value) });
        Self { title: title.into(), end, ticks: ticks.collect() }
    }

    fn to_percent(&self, value: f64) -> f64 {
        percent_of(value, self.end)
    }
}

impl Chart {
    pub(crate) fn new(summary: impl Into<String>, x: Axis, y: Axis) -> Self {
        let (boxes, lines, rules, legend) = Default::default();
        Self { summary: summary.into(), x, y, boxes, lines, rules, legend }
    }

    pub(crate) fn rectangle(&mut self, series: usize, x: [f64; 2], y: [f64; 2], tip: String) {
        let (width, height) = (self.x.to_percent(x[1] - x[0]), self.y.to_percent(y[1] - y[0]));
        let (left, top) = (self.x.to_percent(x[0]), self.y.to_percent(self.y.end - y[1]));
        self.boxes.push(Rectangle { left, top, width, height, series, tip });
    }

    /// Adds a histogram bar. A count above 0 is always drawn tall enough to see.
    pub(crate) fn bar(&mut self, series: usize, x: [f64; 2], count: u64, tip: String) {
        if count > 0 {
            self.rectangle(series, x, [0.0, (count as f64).max(self.y.end / 50.0)], tip);
        }
    }

    pub(crate) fn line(
        &mut self,
        series: usize,
        points: impl Iterator<Item = [f64; 2]>,
        tip: String,
    ) {
        let points = points
            .map(|[x, y]| [self.x.to_percent(x), self.y.to_percent(self.y.end - y)])
            .collect();
        self.lines.push(Line { points, series, tip });
    }

    pub(crate) fn rule(&mut self, x: f64, text: String) {
        self.rules.push(Tick { at: self.x.to_percent(x), text });
    }

    /// Names the series, in their order.
    pub(crate) fn with_legend(self, legend: Vec<String>) -> Self {
        Self { legend, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn axes_have_round_ticks() {
        let texts = |axis: Axis| axis.ticks.into_iter().map(|tick| tick.text).collect::<Vec<_>>();
        assert_eq!(texts(Axis::counts("", 0)), ["0", "1"]);
        assert_eq!(texts(Axis::counts("", 51_000)), ["0", "20K", "40K", "60K"]);
        assert_eq!(texts(Axis::amounts("", 0.29)), ["0", "0.1", "0.2", "0.3"]);
        assert_eq!(texts(Axis::up_to("", 170)), ["0", "50", "100", "150"]);
    }
}
