//! Why a template could not be compiled or rendered.

use std::fmt;

/// The result of compiling or evaluating a template.
pub type Outcome<T> = Result<T, Fault>;

/// Whether the template failed, needs something that is not implemented, or hit a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// The template called `raise_exception`, or Jinja2 would have raised.
    Failed,
    /// Jinja2 could go on, but this evaluator cannot promise the same text.
    Unsupported,
    /// The template asked for more than its [`Budget`](super::Budget).
    Limit,
}

/// An error in compiling or rendering a template. It prints its message and, if known, its line.
#[derive(Clone, Debug)]
pub struct Fault(Box<(FaultKind, String, Option<u16>)>);

impl Fault {
    /// An error of the kind [`FaultKind::Failed`].
    #[cold]
    pub fn failed(message: impl Into<String>) -> Self {
        Self(Box::new((FaultKind::Failed, message.into(), None)))
    }

    #[cold]
    pub(crate) fn unsupported(what: impl fmt::Display) -> Self {
        Self(Box::new((FaultKind::Unsupported, format!("{what} is not supported"), None)))
    }

    #[cold]
    pub(crate) fn limit(what: impl fmt::Display) -> Self {
        Self(Box::new((FaultKind::Limit, format!("it exceeds the limit of {what}"), None)))
    }

    /// Sets the line number, unless a nested statement has already set it.
    pub(crate) fn on_line(mut self, line: u16) -> Self {
        self.0.2.get_or_insert(line);
        self
    }

    /// The kind of error, which tells a caller whether other input might succeed.
    pub fn kind(&self) -> FaultKind {
        self.0.0
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.0 {
            (_, message, Some(line)) => write!(f, "{message} (template line {line})"),
            (_, message, None) => f.write_str(message),
        }
    }
}
