//! Why a request failed, and whether to try again.
//!
//! The libraries' own messages quote URLs and whole error pages, which may hold secrets. Only a
//! status, an error code and the innermost cause get through.

use std::fmt;

use object_store::client::{HttpError, HttpErrorKind};

use crate::http::{causes, innermost};

/// The outcome of a request.
pub(crate) type Attempt<T> = Result<T, Failure>;

#[derive(Clone, Debug)]
pub(crate) enum Failure {
    /// The server answered with an error status, and perhaps an error code such as `NoSuchKey`.
    Answered(u16, Option<String>),
    Unreachable(String),
    /// The connection broke.
    Broken(String),
    Stalled,
    /// The object is no longer the one that was opened.
    Changed,
    /// Getting credentials failed, so the store was not asked and nothing is known of the object.
    NoCredentials(Box<Self>),
    /// Any other failure that a retry would not fix.
    Refused(String),
}

impl Failure {
    pub(crate) fn is_transient(&self) -> bool {
        match self {
            Self::Answered(501 | 505, _) | Self::Changed | Self::Refused(_) => false,
            Self::Answered(status, code) => {
                matches!(status, 408 | 429 | 500..)
                    || matches!(
                        code.as_deref(),
                        Some("RequestTimeout" | "IncompleteBody" | "Throttling")
                    )
            }
            Self::Unreachable(_) | Self::Broken(_) | Self::Stalled => true,
            Self::NoCredentials(cause) => cause.is_transient(),
        }
    }

    pub(crate) fn is_unreachable(&self) -> bool {
        match self {
            Self::NoCredentials(cause) => cause.is_unreachable(),
            other => matches!(other, Self::Unreachable(_)),
        }
    }

    /// Whether the object is missing but its bucket is not.
    pub(crate) fn is_missing(&self) -> bool {
        matches!(self, Self::Answered(404 | 410, _)) && !self.is_missing_bucket()
    }

    pub(super) fn is_missing_bucket(&self) -> bool {
        matches!(self, Self::Answered(_, Some(it)) if it == "NoSuchBucket" || it == "ContainerNotFound")
    }

    /// Whether a conditional write was rejected.
    pub(crate) fn is_conflict(&self) -> bool {
        matches!(self, Self::Answered(304 | 409 | 412, _))
    }
}

/// This exists only so that a failure can pass through the libraries as an error. Users see
/// [`Failure::explain`].
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a request failed")
    }
}

impl std::error::Error for Failure {}

impl From<Failure> for object_store::Error {
    fn from(failure: Failure) -> Self {
        Self::Generic { store: "trainio", source: failure.into() }
    }
}

/// The code in an error page of S3, STS or Azure.
pub(super) fn error_code(page: &str) -> Option<String> {
    Some(page.split_once("<Code>")?.1.split_once('<')?.0.to_owned())
}

impl From<object_store::Error> for Failure {
    fn from(error: object_store::Error) -> Self {
        use object_store::Error::{AlreadyExists, NotFound, Precondition};
        if let Some(ours) = causes(&error).find_map(|it| it.downcast_ref::<Self>()) {
            return ours.clone();
        }
        if let Some(http) = causes(&error).find_map(|it| it.downcast_ref::<HttpError>()) {
            return match http.kind() {
                HttpErrorKind::Connect => Self::Unreachable(innermost(http)),
                HttpErrorKind::Timeout => Self::Stalled,
                _ => Self::Broken(innermost(http)),
            };
        }
        // object_store's type that holds the status is private, so the status is parsed from the
        // message.
        let text = error.to_string();
        let after = |mark: &str| Some(text.split_once(mark)?.1);
        let status = after("non-2xx status code: ").and_then(|it| it.get(..3)?.parse().ok());
        let code = error_code(&text);
        match (&error, status) {
            (AlreadyExists { .. } | Precondition { .. }, _) => Self::Answered(412, code),
            (_, Some(status)) => Self::Answered(status, code),
            (NotFound { .. }, _) => Self::Answered(404, code),
            _ if text.contains("redirect without LOCATION") => Self::Answered(301, code),
            // S3 can report a failure in the body of a 200.
            _ if text.contains("returned error response") => Self::Answered(500, code),
            _ => Self::Refused(innermost(&error)),
        }
    }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        let error = error.without_url();
        let cause = innermost(&error);
        match () {
            () if error.is_builder() => Self::Refused(cause),
            () if error.is_connect() => Self::Unreachable(cause),
            () => Self::Broken(cause),
        }
    }
}
