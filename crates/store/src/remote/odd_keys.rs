//! Keys that are not valid paths: those with `//`, `.`, `..` or a control character.
//!
//! Other programs write such keys, and object_store fails a whole listing on one of them. So a
//! layer under it escapes them in each listing, and restores them in each request.
//!
//! Escapes use [`MARK`], written `M` here. An empty part becomes `M`, `..` becomes `..M`, and a
//! control character becomes `M` and two hex digits. A single dot becomes `M.`, so that the files
//! in `data/./` do not count as hidden.

use std::borrow::Cow;
use std::fmt;
use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use object_store::ClientOptions;
use object_store::aws::{AwsAuthorizer, AwsCredentialProvider};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};
use reqwest::Method;
use reqwest::header::AUTHORIZATION;

use super::failure::{Attempt, Failure};

/// A noncharacter, which Unicode reserves for a program's internal use.
const MARK: char = '\u{fdd0}';
const MARK_IN_URL: &str = "%EF%B7%90";

/// Makes the HTTP clients of one store.
#[derive(Clone, Default)]
pub(super) struct Connector {
    /// For S3, the keys and region that sign a restored request.
    pub signer: Arc<OnceLock<(AwsCredentialProvider, String)>>,
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connector").finish_non_exhaustive()
    }
}

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let client = ReqwestConnector::default().connect(options)?;
        Ok(HttpClient::new(Service { client, connector: self.clone() }))
    }
}

#[derive(Debug)]
struct Service {
    client: HttpClient,
    connector: Connector,
}

#[async_trait]
impl HttpService for Service {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        if request.uri().path().contains(MARK_IN_URL) {
            let restored = self.restore(&mut request).await;
            restored.map_err(|failure| HttpError::new(HttpErrorKind::Unknown, failure))?;
        }
        let mut query = request.uri().query().unwrap_or_default().split('&');
        let is_listing = query.any(|pair| pair == "list-type=2" || pair == "comp=list");
        let response = self.client.execute(request).await?;
        if !is_listing || !response.status().is_success() {
            return Ok(response);
        }
        let (head, body) = response.into_parts();
        let body = body.bytes().await?;
        let body = str::from_utf8(&body).map_or_else(|_| body.clone(), |it| escape_all(it).into());
        Ok(HttpResponse::from_parts(head, body.into()))
    }
}

impl Service {
    async fn restore(&self, request: &mut HttpRequest) -> Attempt<()> {
        let url =
            restore_with(&request.uri().to_string(), MARK_IN_URL, |code| format!("%{code:02X}"));
        // Every HTTP client resolves `.` and `..`, and would reach another object.
        let has_dots = url.split(['/', '?']).any(|part| part == "." || part == "..");
        if has_dots || ![Method::GET, Method::HEAD, Method::DELETE].contains(request.method()) {
            return Err(refused());
        }
        *request.uri_mut() = url.parse().map_err(|_| refused())?;
        let authorization = request.headers().get(AUTHORIZATION).map(|it| it.as_bytes());
        if authorization.is_none_or(|authorization| authorization.starts_with(b"Bearer")) {
            return Ok(());
        }
        // The signature covers the path, so the request must be signed again.
        let (provider, region) = self.connector.signer.get().ok_or_else(refused)?;
        let keys = provider.get_credential().await?;
        Ok(AwsAuthorizer::new(&keys, "s3", region).try_authorize(request, None)?)
    }
}

pub(super) fn is_escaped(key: &str) -> bool {
    key.contains(MARK)
}

/// The failure of a request whose key cannot be put in a URL.
pub(super) fn refused() -> Failure {
    Failure::Refused("its key has `//`, `.`, `..` or a control character; rename the object".into())
}

/// The key that an escaped one stands for.
pub(super) fn restore(key: &str) -> String {
    restore_with(key, MARK.encode_utf8(&mut [0; 4]), |code| char::from(code).into())
}

fn restore_with(text: &str, mark: &str, control: impl Fn(u8) -> String) -> String {
    let mut pieces = text.split(mark);
    let start = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(start, |text, piece| {
        match piece.get(..2).and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(code) => text + &control(code) + &piece[2..],
            None => text + piece,
        }
    })
}

/// A listing with each key escaped. S3 and Google call it `Key` or `Prefix`, and Azure `Name`.
fn escape_all(listing: &str) -> String {
    let mut escaped = String::with_capacity(listing.len());
    for piece in listing.split_inclusive('<') {
        let tag = ["Key>", "Prefix>", "Name>"].into_iter().find(|tag| piece.starts_with(tag));
        match tag.zip(piece.strip_suffix('<')) {
            Some((tag, piece)) => escaped.extend([tag, &escape(&piece[tag.len()..]), "<"]),
            None => escaped.push_str(piece),
        }
    }
    escaped
}

/// Escapes one key. It is XML text, in which a control character may also be a reference such as
/// `&#xD;`.
fn escape(key: &str) -> Cow<'_, str> {
    let is_plain = !key.contains(|it: char| it.is_ascii_control() || it == '&')
        && !key.trim_end_matches('/').split('/').any(|part| matches!(part, "" | "." | ".."))
        && !key.ends_with("//");
    if is_plain {
        return key.into();
    }
    let mut escaped = String::new();
    for part in key.split_inclusive('/') {
        let mut rest = part.strip_suffix('/').unwrap_or(part);
        let is_odd = matches!(rest, "" | "..");
        escaped.extend((rest == ".").then_some(MARK));
        while let Some(first) = rest.chars().next() {
            let (meant, length) = reference(rest).unwrap_or((first, first.len_utf8()));
            match meant.is_ascii_control() {
                true => escaped += &format!("{MARK}{:02X}", u32::from(meant)),
                false => escaped.push_str(&rest[..length]),
            }
            rest = &rest[length..];
        }
        escaped.extend(is_odd.then_some(MARK));
        escaped.extend(part.ends_with('/').then_some('/'));
    }
    escaped.into()
}

/// The character that `text` starts with as a numeric reference, and the reference's length.
fn reference(text: &str) -> Option<(char, usize)> {
    let (number, _) = text.strip_prefix("&#")?.split_once(';')?;
    let code = number.strip_prefix('x').map_or(number.parse(), |it| u32::from_str_radix(it, 16));
    Some((char::from_u32(code.ok()?)?, number.len() + "&#;".len()))
}
