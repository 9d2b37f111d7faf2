//! Charts as shapes in percent of the plot, so that they fit any width with no script.
//!
//! A series has a colour, and also a pattern or a dash of its own.

use serde::Serialize;

use super::numbers::{compact, value_text};

/// The number of looks that the style sheet has for a series.
pub const MAX_SERIES: usize = 6;

#[derive(Serialize)]
pub struct Chart {
    /// For those who cannot see it.
    summary: String,
    x: Axis,
    y: Axis,
    boxes: Vec<Rectangle>,
    lines: Vec<Line>,
    /// Vertical rules.
    rules: Vec<Tick>,
    legend: Vec<String>,
}

/// From 0 to an end.
#[derive(Serialize)]
pub struct Axis {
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

/// `part` of `whole` in percent, as exactly as a screen can show it.
pub fn percent_of(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { (1e4 * part / whole).round() / 100.0 } else { 0.0 }
}

/// The least of 1, 2 or 5 times a power of ten that is `at_least` as large.
pub fn round_step(at_least: f64) -> f64 {
    let power = 10f64.powf(at_least.log10().floor());
    let steps = [1.0, 2.0, 5.0].map(|factor| factor * power);
    steps.into_iter().find(|&step| step >= at_least).unwrap_or(10.0 * power)
}

impl Axis {
    /// Whole numbers up to exactly `end`.
    pub fn up_to(title: &str, end: u64) -> Self {
        let end = end.max(1) as f64;
        Self::new(title, end, round_step(end / 7.0).max(1.0), |value| compact(value as u64))
    }

    /// Whole numbers up to the first tick that `greatest` does not pass.
    pub fn counts(title: &str, greatest: u64) -> Self {
        let greatest = greatest.max(1) as f64;
        let step = round_step(greatest / 5.0).max(1.0);
        Self::new(title, (greatest / step).ceil() * step, step, |value| compact(value as u64))
    }

    /// The same for fractions.
    pub fn amounts(title: &str, greatest: f64) -> Self {
        let greatest = if greatest > 0.0 { greatest } else { 1.0 };
        let step = round_step(greatest / 5.0);
        Self::new(title, (greatest / step).ceil() * step, step, value_text)
    }

    /// From 0 to 1.
    pub fn shares(title: &str) -> Self {
        Self::new(title, 1.0, 0.25, |value| format!("{}%", 100.0 * value))
    }

    fn new(title: &str, end: f64, step: f64, text: impl Fn(f64) -> String) -> Self {
        let values = (0..=(end / step + 1e-9) as u32).map(|number| f64::from(number) * step);
        let ticks = values.map(|value| Tick { at: percent_of(value, end), text: text(value) });
        Self { title: title.into(), end, ticks: ticks.collect() }
    }

    fn place(&self, value: f64) -> f64 {
        percent_of(value, self.end)
    }
}

impl Chart {
    pub fn new(summary: impl Into<String>, x: Axis, y: Axis) -> Self {
        let (boxes, lines, rules, legend) = Default::default();
        Self { summary: summary.into(), x, y, boxes, lines, rules, legend }
    }

    pub fn rectangle(&mut self, series: usize, x: [f64; 2], y: [f64; 2], tip: String) {
        let (width, height) = (self.x.place(x[1] - x[0]), self.y.place(y[1] - y[0]));
        let (left, top) = (self.x.place(x[0]), self.y.place(self.y.end - y[1]));
        self.boxes.push(Rectangle { left, top, width, height, series, tip });
    }

    /// A bar of a histogram. Any count above 0 is high enough to see.
    pub fn bar(&mut self, series: usize, x: [f64; 2], count: u64, tip: String) {
        if count > 0 {
            self.rectangle(series, x, [0.0, (count as f64).max(self.y.end / 50.0)], tip);
        }
    }

    pub fn line(&mut self, series: usize, points: impl Iterator<Item = [f64; 2]>, tip: String) {
        let points = points.map(|[x, y]| [self.x.place(x), self.y.place(self.y.end - y)]).collect();
        self.lines.push(Line { points, series, tip });
    }

    pub fn rule(&mut self, x: f64, text: String) {
        self.rules.push(Tick { at: self.x.place(x), text });
    }

    /// Names the series, in their order.
    pub fn with_legend(self, legend: Vec<String>) -> Self {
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
