//! The one error type: a kind for programs, a message and a hint for people.
//!
//! A message says what failed, where, and what was found against what was expected. It starts
//! in lower case and has no full stop. The hint says what to do.

use std::borrow::Cow;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

/// The result of anything in trainio that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something failed. Exit codes and Python exception classes follow from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// Options that are wrong whatever the data is.
    Usage,
    /// A file or Hub model that is not there.
    NotFound,
    /// An output that is there already.
    Exists,
    /// One row is unusable, and the rows after it can still be read.
    BadRow,
    /// Data that is damaged, or that does not suit the job.
    BadInput,
    /// Valid input for which trainio cannot guarantee a correct result.
    Unsupported,
    /// An index past the end of a dataset.
    OutOfRange,
    /// The disk or the network failed.
    Io,
    /// The caller asked to stop.
    Cancelled,
    /// A cluster that cannot be reached, or that cannot run the job.
    Cluster,
}

/// A failure, with its cause and, where there is one, its remedy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    message: String,
    hint: Option<String>,
}

impl Error {
    /// An error of any kind.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = without_secrets(message.into());
        Self(Box::new(Details { kind, message, hint: None }))
    }

    /// An error of kind [`ErrorKind::Usage`].
    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Usage, message)
    }

    /// An error of kind [`ErrorKind::BadRow`].
    pub fn bad_row(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::BadRow, message)
    }

    /// An error of kind [`ErrorKind::BadInput`].
    pub fn bad_input(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::BadInput, message)
    }

    /// An error of kind [`ErrorKind::Unsupported`].
    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    /// An error for an output that already exists. `reason` completes "`output` exists, and".
    pub fn exists(output: impl fmt::Display, reason: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Exists, format!("`{output}` exists, and {reason}"))
            .with_hint("replace it with `--overwrite`, or choose another output")
    }

    /// "cannot `action` `target`: cause", with the kind and hint that the cause implies.
    pub fn io(action: &str, target: impl fmt::Display, cause: io::Error) -> Self {
        let cause = match cause.downcast::<Self>() {
            Ok(ours) => return ours,
            Err(cause) => cause,
        };
        let message = format!("cannot {action} `{target}`: {cause}");
        match cause.kind() {
            io::ErrorKind::NotFound => Self::new(ErrorKind::NotFound, message),
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                Self::new(ErrorKind::Io, message).with_hint("free some space, then run again")
            }
            _ => Self::new(ErrorKind::Io, message),
        }
    }

    /// Sets what the user can do about it.
    #[must_use]
    pub fn with_hint(mut self, hint: impl Into<String>) -> Self {
        self.0.hint = Some(without_secrets(hint.into()));
        self
    }

    /// Changes the kind, for a caller that knows whether one row or the whole input is affected.
    #[must_use]
    pub fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    /// Prefixes the message with a location, as "`place`: ".
    #[must_use]
    pub fn at(mut self, place: impl fmt::Display) -> Self {
        self.0.message = without_secrets(format!("{place}: {}", self.0.message));
        self
    }

    /// Why it failed.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What failed, and where.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// What to do about it.
    pub fn hint(&self) -> Option<&str> {
        self.0.hint.as_deref()
    }
}

/// Messages quote paths as users gave them, and a URL may hold credentials.
fn without_secrets(text: String) -> String {
    match crate::display::redacted(&text) {
        Cow::Borrowed(_) => text,
        Cow::Owned(clean) => clean,
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Messages quote user data, whose control codes must not reach the terminal.
        f.write_str(&crate::display::printable(self.message()))?;
        match self.hint() {
            Some(hint) => write!(f, "\n\nhint: {}", crate::display::printable(hint)),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Error {}

/// Lets an error cross a `Read` or `Write` boundary; [`Error::io`] takes it out unchanged.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_survives_an_io_boundary() {
        let error = Error::bad_input("cut off").with_hint("download it again");
        assert_eq!(Error::io("read", "a", error.clone().into()), error);
    }

    #[test]
    fn display_gives_place_cause_and_hint_without_control_codes() {
        let error = Error::bad_row("role `\x1b[2J`").at("a.jsonl:3").with_hint("fix it");
        assert_eq!(error.to_string(), "a.jsonl:3: role `\\u{1b}[2J`\n\nhint: fix it");
    }
}
