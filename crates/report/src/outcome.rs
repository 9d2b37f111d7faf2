//! A command's output, as text and as JSON.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use serde::Serialize;
use trainio_core::display::names;
use trainio_core::{Error, Result};

/// The most lines of a list in a text report. The JSON report has all of them.
const MAX_LINES: usize = 40;

/// A finished command's report.
pub struct Outcome {
    /// The report as JSON.
    pub json: serde_json::Value,
    /// The report as text. Print it with [`trainio_core::display::printable`]: it has user data.
    pub text: String,
    /// False for a check that ran and found faults.
    pub is_success: bool,
}

impl Outcome {
    /// A successful outcome.
    pub fn new(report: &impl Serialize, text: impl Into<String>) -> Result<Self> {
        let json = serde_json::to_value(report)
            .map_err(|cause| Error::bad_input(format!("cannot write the report: {cause}")))?;
        Ok(Self { json, text: text.into(), is_success: true })
    }
}

/// A text report: a headline, then aligned `label  value` lines.
pub struct Summary(String);

impl Summary {
    /// A report with only its first line.
    pub fn new(headline: impl Display) -> Self {
        Self(format!("{headline}\n"))
    }

    /// Adds one line. Newlines in `value` are escaped.
    pub fn field(&mut self, label: &str, value: impl Display) -> &mut Self {
        let _ = writeln!(self.0, "  {label:<13} {}", value.to_string().replace('\n', "\\n"));
        self
    }

    /// Adds the first few of `lines` under one label, and counts the rest.
    pub fn list(&mut self, label: &str, lines: &[String]) -> &mut Self {
        for line in lines.iter().take(MAX_LINES) {
            self.field(label, line);
        }
        if lines.len() > MAX_LINES {
            self.field(label, format!("{} more; `--json` has them all", lines.len() - MAX_LINES));
        }
        self
    }

    /// Names what a check has not read, with one line for each reason.
    pub fn not_read(&mut self, entries: &[(String, String)]) -> &mut Self {
        self.list("not read", &by_reason(entries))
    }

    /// Adds a blank line, then `text`.
    pub fn paragraph(&mut self, text: impl Display) -> &mut Self {
        let _ = writeln!(self.0, "\n{text}");
        self
    }
}

/// Groups `(name, reason)` pairs into one phrase for each reason.
pub(crate) fn by_reason(entries: &[(String, String)]) -> Vec<String> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    entries.iter().for_each(|(name, reason)| groups.entry(reason).or_default().push(name));
    groups.into_iter().map(|(reason, group)| format!("{} ({reason})", names(group))).collect()
}

impl From<Summary> for String {
    fn from(summary: Summary) -> Self {
        summary.0
    }
}
