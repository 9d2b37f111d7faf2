//! Why a request failed, whether to try again, and how to say so.
//!
//! The libraries' own messages quote URLs and whole error pages, which may hold secrets. Only a
//! status, an error code and the innermost cause get through.

use std::fmt;

use object_store::client::{HttpError, HttpErrorKind};
use reqwest::StatusCode;
use trainio_core::display::excerpt;
use trainio_core::{Error, ErrorKind};

use super::settings::Settings;
use crate::Location;
use crate::http::{causes, innermost};

/// The outcome of a request.
pub(crate) type Attempt<T> = Result<T, Failure>;

#[derive(Clone, Debug)]
pub(crate) enum Failure {
    /// The server said no, with a status and perhaps a code of its own.
    Answered(u16, Option<String>),
    Unreachable(String),
    /// The connection broke.
    Broken(String),
    Stalled,
    /// The object is no longer the one that was opened.
    Changed,
    /// Getting credentials failed, so the store was not asked and nothing is known of the object.
    NoCredentials(Box<Self>),
    /// Anything that another try would not mend.
    Refused(String),
}

impl Failure {
    pub fn is_passing(&self) -> bool {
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
            Self::NoCredentials(cause) => cause.is_passing(),
        }
    }

    pub fn is_unreachable(&self) -> bool {
        match self {
            Self::NoCredentials(cause) => cause.is_unreachable(),
            other => matches!(other, Self::Unreachable(_)),
        }
    }

    /// Whether the key is not there, in a bucket that is.
    pub fn is_missing(&self) -> bool {
        matches!(self, Self::Answered(404 | 410, _)) && !self.is_missing_bucket()
    }

    fn is_missing_bucket(&self) -> bool {
        matches!(self, Self::Answered(_, Some(it)) if it == "NoSuchBucket" || it == "ContainerNotFound")
    }

    /// Whether the condition of a write did not hold.
    pub fn is_conflict(&self) -> bool {
        matches!(self, Self::Answered(304 | 409 | 412, _))
    }

    pub(super) fn explain(&self, action: &str, location: &Location, settings: &Settings) -> Error {
        let server = settings.endpoint().map_or("the server".into(), |it| format!("`{it}`"));
        let cause = match self {
            _ if self.is_missing_bucket() => format!("there is no bucket `{}`", settings.host),
            Self::Answered(404, _) if !settings.scheme.is_web() => "it does not exist".into(),
            _ => self.cause(&server, settings),
        };
        let is_absent = matches!(self, Self::Answered(404 | 410, _));
        let kind = if is_absent { ErrorKind::NotFound } else { ErrorKind::Io };
        let message = format!("cannot {action} `{location}`: {}", settings.scrubbed(&cause));
        match self.hint(settings) {
            Some(hint) => Error::new(kind, message).with_hint(hint),
            None => Error::new(kind, message),
        }
    }

    fn cause(&self, server: &str, settings: &Settings) -> String {
        match self {
            Self::Answered(status, code) => {
                let reason =
                    StatusCode::from_u16(*status).ok().and_then(|it| it.canonical_reason());
                let code =
                    code.as_ref().map(|it| format!(" ({})", excerpt(it))).unwrap_or_default();
                format!("{server} answered {status} {}{code}", reason.unwrap_or("Error"))
            }
            Self::Unreachable(cause) => format!("{server} cannot be reached: {cause}"),
            Self::Broken(cause) => format!("the connection to {server} broke: {cause}"),
            Self::Stalled => format!("{server} was silent for {:?}", settings.timeout),
            Self::Changed => "it was replaced after it was opened".into(),
            Self::NoCredentials(cause) => {
                format!("getting credentials failed: {}", cause.cause("their source", settings))
            }
            Self::Refused(cause) => cause.clone(),
        }
    }

    fn hint(&self, settings: &Settings) -> Option<&'static str> {
        let code = if let Self::Answered(_, Some(code)) = self { code.as_str() } else { "" };
        Some(match (self, code) {
            (Self::Changed, _) => "run again when nothing writes to it",
            _ if self.is_passing() => {
                "check the address and the network; TRAINIO_STORAGE_RETRIES and \
                 TRAINIO_STORAGE_TIMEOUT set how long trainio keeps trying"
            }
            _ if settings.scheme.is_web() => return None,
            (Self::NoCredentials(_), _) if settings.plan.is_some() => {
                "check the profile or the variables that name the credentials; an SSO session is \
                 renewed with `aws sso login`"
            }
            _ if self.is_missing_bucket() => "check its name and the endpoint, or create it",
            (_, "InvalidAccessKeyId") => "the access key id is wrong, or is for another endpoint",
            (_, "SignatureDoesNotMatch") => "the secret key is wrong",
            (_, "ExpiredToken") => "the credentials have expired; renew them",
            (_, "RequestTimeTooSkewed") => "set this machine's clock",
            (Self::Answered(301, _), _) | (_, "AuthorizationHeaderMalformed") => {
                "the bucket is in another region; set AWS_REGION or the option `region`"
            }
            (Self::Answered(401 | 403, _), _) => {
                "check the credentials; reading takes the rights to get and list, and writing also \
                 to put and delete"
            }
            (Self::Answered(501, _), _) => {
                "for a store without conditional writes set AWS_CONDITIONAL_PUT=disabled, and let \
                 only one job write each output"
            }
            _ => return None,
        })
    }
}

/// Only so that a failure can pass through the libraries as an error. Users see [`Failure::explain`].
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
        // The type that holds the status is private, so its text has to do.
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
