//! Turns a failed request into an error message and a hint.

use reqwest::StatusCode;
use trainio_core::display::excerpt;
use trainio_core::{Error, ErrorKind};

use super::failure::Failure;
use super::settings::Settings;
use crate::Location;

impl Failure {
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
            _ if self.is_transient() => {
                "check the address and the network; TRAINIO_STORAGE_RETRIES and \
                 TRAINIO_STORAGE_TIMEOUT set how long trainio keeps trying"
            }
            _ if settings.scheme.is_web() => return None,
            (Self::NoCredentials(_), _) if settings.chain.is_some() => {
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
