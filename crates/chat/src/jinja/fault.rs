//! Why a template could not be compiled or rendered.

use std::fmt;

pub(crate) type Outcome<T> = Result<T, Fault>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FaultKind {
    /// The template called `raise_exception`, or Jinja2 would have raised.
    Failed,
    /// Jinja2 could go on, but this evaluator cannot promise the same text.
    Unsupported,
    /// The template asked for more than its [`Budget`](super::Budget).
    Limit,
}

#[derive(Clone, Debug)]
pub(crate) struct Fault(Box<(FaultKind, String, Option<u16>)>);

impl Fault {
    #[cold]
    pub fn failed(message: impl Into<String>) -> Self {
        Self(Box::new((FaultKind::Failed, message.into(), None)))
    }

    #[cold]
    pub fn unsupported(what: impl fmt::Display) -> Self {
        Self(Box::new((FaultKind::Unsupported, format!("{what} is not supported"), None)))
    }

    #[cold]
    pub fn limit(what: impl fmt::Display) -> Self {
        Self(Box::new((FaultKind::Limit, format!("it exceeds the limit of {what}"), None)))
    }

    /// Sets the line, unless a statement further in has done so.
    pub fn on_line(mut self, line: u16) -> Self {
        self.0.2.get_or_insert(line);
        self
    }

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
