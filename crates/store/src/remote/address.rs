//! The part of a URL that is not its path.
//!
//! Options are spelled in front, as in `s3+options=BASE64://bucket/key`, so that they pass through
//! everything that takes a name, a prefix or a glob as text. A password and a query become options
//! too, so one rule keeps all secrets out of sight.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use reqwest::Url;
use trainio_core::display::OPTIONS_MARK;
use trainio_core::{Error, Result};

use super::StorageOptions;
use super::options::{PASSWORD, QUERY, USER, Values};
use super::settings::{self, Settings};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Scheme {
    S3,
    Google,
    Azure,
    Http,
    Https,
}

impl Scheme {
    pub const ALL: [Self; 5] = [Self::S3, Self::Google, Self::Azure, Self::Http, Self::Https];

    pub fn name(self) -> &'static str {
        ["s3", "gs", "az", "http", "https"][self as usize]
    }

    pub fn is_web(self) -> bool {
        matches!(self, Self::Http | Self::Https)
    }
}

/// A bucket or a web server, and how to reach it.
pub(crate) struct Address {
    pub scheme: Scheme,
    pub host: String,
    pub options: Values,
    /// Read once, because the host program may change the environment under a background thread.
    variables: OnceLock<Values>,
}

impl Address {
    pub(super) fn new(scheme: Scheme, host: String, options: Values) -> Self {
        Self { scheme, host, options, variables: OnceLock::new() }
    }

    /// The address and the path, or `None` if `name` is no URL.
    pub fn parse(name: &str) -> Result<Option<(Self, PathBuf)>> {
        let Some((front, rest)) = name.split_once("://") else { return Ok(None) };
        let (scheme, options) = front.split_once(OPTIONS_MARK).unwrap_or((front, ""));
        if !scheme.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return Ok(None);
        }
        let known = Scheme::ALL.into_iter().find(|it| it.name().eq_ignore_ascii_case(scheme));
        let scheme = known.ok_or_else(|| {
            Error::unsupported(format!(
                "`{scheme}://` is a URL of a kind that trainio does not read"
            ))
            .with_hint("give a local path, or an s3, gs, az, http or https URL")
        })?;
        let mut options = decode(options).ok_or_else(|| {
            Error::usage(format!("the options of a `{}://` URL are cut off", scheme.name()))
        })?;
        let (host, path) = match scheme.is_web() {
            true => split_web_url(scheme, rest, &mut options)?,
            false => split_key(scheme, rest)?,
        };
        Ok(Some((Self::new(scheme, host, options), path.into())))
    }

    /// The URL of `path`, with nothing secret in it.
    pub fn shown(&self, path: &Path) -> String {
        format!("{}{}", self.scheme.name(), self.after_scheme(path))
    }

    /// The text from which [`Address::parse`] makes the same address and path.
    pub fn spelled(&self, path: &Path) -> String {
        if self.options.is_empty() {
            return self.shown(path);
        }
        let options = BASE64.encode(serde_json::json!(self.options).to_string());
        format!("{}{OPTIONS_MARK}{options}{}", self.scheme.name(), self.after_scheme(path))
    }

    fn after_scheme(&self, path: &Path) -> String {
        let slash = if path.as_os_str().is_empty() { "" } else { "/" };
        format!("://{}{slash}{}", self.host, path.display())
    }

    /// This address with `options` under its own.
    pub fn with_options(&self, options: &StorageOptions) -> Self {
        let mut values = options.of(self.scheme);
        settings::lay_over(&mut values, self.options.clone());
        Self::new(self.scheme, self.host.clone(), values)
    }

    /// This address with all that the environment and the profile add to it.
    pub fn portable(&self) -> Result<Self> {
        let mut values = self.settings()?.values;
        values.extend(self.options.clone().into_iter().filter(|_| self.scheme.is_web()));
        Ok(Self::new(self.scheme, self.host.clone(), values))
    }

    /// Profiles are read each time, so that a long job gets renewed keys.
    pub(super) fn settings(&self) -> Result<Settings> {
        Settings::resolve(self, self.variables.get_or_init(settings::variables))
    }

    /// What tells this bucket from one of the same name on another server.
    pub fn identity(&self) -> String {
        let server = self.settings().map(|settings| settings.server()).unwrap_or_default();
        let query = self.options.get(QUERY).map_or("", String::as_str);
        format!("{} {server} {} {query}", self.scheme.name(), self.host)
    }

    fn fields(&self) -> (Scheme, &str, &Values) {
        (self.scheme, &self.host, &self.options)
    }
}

fn decode(options: &str) -> Option<Values> {
    match options {
        "" => Some(Values::new()),
        _ => serde_json::from_slice(&BASE64.decode(options).ok()?).ok(),
    }
}

/// A key is taken as it is written: `#`, `?` and `%` are ordinary characters.
fn split_key(scheme: Scheme, rest: &str) -> Result<(String, String)> {
    let (scheme, (bucket, key)) = (scheme.name(), rest.split_once('/').unwrap_or((rest, "")));
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
    if bucket.trim_matches('.').is_empty() || !bucket.bytes().all(is_allowed) {
        // Not quoted, since people put their keys there.
        return Err(Error::usage(format!("a URL has no bucket name after `{scheme}://`"))
            .with_hint("write it as SCHEME://BUCKET/KEY, and give credentials apart from it"));
    }
    if key.starts_with('/') || object_store::path::Path::parse(key).is_err() {
        return Err(Error::usage(format!(
            "`{scheme}://{rest}` has `//`, `.`, `..` or a control character in its key"
        )));
    }
    Ok((bucket.to_owned(), key.to_owned()))
}

fn split_web_url(scheme: Scheme, rest: &str, options: &mut Values) -> Result<(String, String)> {
    let scheme = scheme.name();
    let url = Url::parse(&format!("{scheme}://{rest}"))
        .map_err(|cause| Error::usage(format!("an {scheme} URL is not valid: {cause}")))?;
    let user = Some(url.username()).filter(|user| !user.is_empty());
    for (key, value) in [(USER, user), (PASSWORD, url.password()), (QUERY, url.query())] {
        options.extend(value.map(|value| (key.to_owned(), value.to_owned())));
    }
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    let path = url.path().strip_prefix('/').unwrap_or(url.path());
    Ok((format!("{}{port}", url.host_str().unwrap_or_default()), path.to_owned()))
}

impl PartialEq for Address {
    fn eq(&self, other: &Self) -> bool {
        self.fields() == other.fields()
    }
}

impl Eq for Address {}

impl PartialOrd for Address {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Address {
    fn cmp(&self, other: &Self) -> Ordering {
        self.fields().cmp(&other.fields())
    }
}

impl Hash for Address {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.fields().hash(state);
    }
}
