//! The part of a URL that is not its path.
//!
//! Options are encoded in the scheme, as in `s3+options=BASE64://bucket/key`, so that they pass
//! through any code that takes a name, a prefix or a glob as text. This is the "spelled" form.
//! Secrets are not in it: they stay in the [vault], and the text holds their id. A URL's password
//! and query become options too, so the same rule covers them.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use reqwest::Url;
use trainio_core::display::OPTIONS_MARK;
use trainio_core::{Error, Result};

use super::credentials::names_identity;
use super::options::{StorageOptions, overlay};
use super::scheme::Scheme;
use super::values::{CREDENTIALS_ID, PASSWORD, QUERY, USER, Values};
use super::variables::variables;
use super::vault;

/// A bucket or a web server, and how to reach it.
pub(crate) struct Address {
    pub scheme: Scheme,
    pub host: String,
    pub options: Values,
    /// The environment variables. They are read once, because the host program may change them
    /// while a background thread runs.
    variables: OnceLock<Values>,
}

impl Address {
    pub(super) fn new(scheme: Scheme, host: String, options: Values) -> Self {
        Self { scheme, host, options, variables: OnceLock::new() }
    }

    /// The address and the path, or `None` if `name` is no URL.
    pub(crate) fn parse(name: &str) -> Result<Option<(Self, PathBuf)>> {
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
        vault::reveal(&mut options);
        let (host, path) = match scheme.is_web() {
            true => split_web_url(scheme, rest, &mut options)?,
            false => split_key(scheme, rest)?,
        };
        Ok(Some((Self::new(scheme, host, options), path.into())))
    }

    pub(crate) fn is_web(&self) -> bool {
        self.scheme.is_web()
    }

    /// The URL of `path`, with nothing secret in it.
    pub(crate) fn shown(&self, path: &Path) -> String {
        format!("{}{}", self.scheme.name(), self.after_scheme(path))
    }

    /// The text from which [`Address::parse`] makes the same address and path, in any process
    /// that has its secrets.
    pub(crate) fn spelled(&self, path: &Path) -> String {
        if self.options.is_empty() {
            return self.shown(path);
        }
        let options = encode(&vault::conceal(&self.options));
        format!("{}{OPTIONS_MARK}{options}{}", self.scheme.name(), self.after_scheme(path))
    }

    fn after_scheme(&self, path: &Path) -> String {
        let slash = if path.as_os_str().is_empty() { "" } else { "/" };
        format!("://{}{slash}{}", self.host, path.display())
    }

    /// This address with `options` added. Its own options take precedence.
    pub(crate) fn with_options(&self, options: &StorageOptions) -> Self {
        let (mut values, mut own) = (options.of(self.scheme), self.options.clone());
        if own.contains_key(CREDENTIALS_ID) {
            // The address has the id of secrets that this process lacks. Registering `options` in
            // the vault resolves the id if they are those secrets. If they are other credentials,
            // they replace the id.
            vault::conceal(&values);
            vault::reveal(&mut own);
            if names_identity(&values) {
                own.remove(CREDENTIALS_ID);
            }
        }
        overlay(&mut values, own);
        Self::new(self.scheme, self.host.clone(), values)
    }

    pub(super) fn variables(&self) -> &Values {
        self.variables.get_or_init(variables)
    }

    fn fields(&self) -> (Scheme, &str, &Values) {
        (self.scheme, &self.host, &self.options)
    }
}

pub(super) fn encode(options: &Values) -> String {
    BASE64.encode(serde_json::json!(options).to_string())
}

pub(super) fn decode(options: &str) -> Option<Values> {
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
        // The message does not quote the URL, because people put their credentials there.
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
