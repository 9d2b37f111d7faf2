//! Tables, with a bar in each row where the rows are parts of a whole.

use serde::Serialize;
use trainio_core::display::grouped;

use super::chart::percent_of;
use super::numbers::share;

const MAX_ROWS: usize = 100;

#[derive(Serialize)]
pub(crate) struct Table {
    columns: Vec<&'static str>,
    /// The number of text columns. They come before the numeric ones.
    num_text_columns: usize,
    has_bars: bool,
    rows: Vec<Row>,
    num_omitted: u64,
}

#[derive(Serialize)]
struct Row {
    cells: Vec<String>,
    bar: f64,
}

impl Table {
    pub(crate) fn new<const N: usize>(
        columns: [&'static str; N],
        num_text_columns: usize,
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> Self {
        let rows = rows.into_iter().map(|cells| Row { cells: cells.into(), bar: 0.0 });
        Self::of_rows(columns.into(), num_text_columns, rows)
    }

    /// Each part's name, count and share of all parts.
    pub(crate) fn of_parts(
        name: &'static str,
        unit: &'static str,
        parts: &[(impl ToString, u64)],
    ) -> Self {
        let whole = parts.iter().fold(0, |sum, (_, count)| count.saturating_add(sum));
        let rows = parts.iter().map(|(name, count)| Row {
            cells: vec![name.to_string(), grouped(*count), share(*count, whole)],
            bar: percent_of(*count as f64, whole as f64),
        });
        Self { has_bars: true, ..Self::of_rows(vec![name, unit, "Share"], 1, rows) }
    }

    fn of_rows(
        columns: Vec<&'static str>,
        num_text_columns: usize,
        mut all: impl Iterator<Item = Row>,
    ) -> Self {
        let rows = all.by_ref().take(MAX_ROWS).collect();
        Self { columns, num_text_columns, has_bars: false, rows, num_omitted: all.count() as u64 }
    }
}
