//! What a command has to say, for people and for programs.

use std::fmt::{Display, Write};

use serde::Serialize;
use trainio_core::{Error, Result};

/// A finished command's report. Control codes in the text are escaped when it is printed.
pub struct Outcome {
    pub json: serde_json::Value,
    pub text: String,
    /// False for a check that ran and found faults.
    pub is_success: bool,
}

impl Outcome {
    pub fn new(report: &impl Serialize, text: impl Into<String>) -> Result<Self> {
        let json = serde_json::to_value(report)
            .map_err(|cause| Error::bad_input(format!("cannot write the report: {cause}")))?;
        Ok(Self { json, text: text.into(), is_success: true })
    }
}

/// A text report: a headline, then aligned `label  value` lines.
pub struct Summary(String);

impl Summary {
    pub fn new(headline: impl Display) -> Self {
        Self(format!("{headline}\n"))
    }

    pub fn field(&mut self, label: &str, value: impl Display) -> &mut Self {
        let _ = writeln!(self.0, "  {label:<13} {value}");
        self
    }

    /// Adds a blank line, then `text`.
    pub fn paragraph(&mut self, text: impl Display) -> &mut Self {
        let _ = writeln!(self.0, "\n{text}");
        self
    }
}

impl From<Summary> for String {
    fn from(summary: Summary) -> Self {
        summary.0
    }
}
