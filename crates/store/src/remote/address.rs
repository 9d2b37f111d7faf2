//! The part of a URL that is not its path.
//!
//! Options are spelled in front, as in `s3+options=BASE64://bucket/key`, so that they pass through
//! everything that takes a name, a prefix or a glob as text. Secrets are not among them: they stay
//! in the [vault], and the text holds their id. A URL's password and query become options too, so
//! the same rule covers them.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use reqwest::Url;
use trainio_core::display::{OPTIONS_MARK, redacted};
use trainio_core::{Error, Result};

use super::options::{CREDENTIALS_ID, IS_COMPLETE, PASSWORD, QUERY, USER, Values};
use super::settings::{self, Settings};
use super::{StorageOptions, aws, vault};
use crate::Location;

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
        vault::reveal(&mut options);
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

    /// The text from which [`Address::parse`] makes the same address and path, in any process
    /// that has its secrets.
    pub fn spelled(&self, path: &Path) -> String {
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

    /// This address with `options` under its own.
    pub fn with_options(&self, options: &StorageOptions) -> Self {
        let (mut values, mut own) = (options.of(self.scheme), self.options.clone());
        if own.contains_key(CREDENTIALS_ID) {
            // These may be the very secrets that a saved path lacks. Others can replace its keys.
            vault::conceal(&values);
            vault::reveal(&mut own);
            if settings::names_identity(&values) {
                own.remove(CREDENTIALS_ID);
            }
        }
        settings::lay_over(&mut values, own);
        Self::new(self.scheme, self.host.clone(), values)
    }

    /// This address with all that the environment and the profile add to it.
    pub fn portable(&self) -> Result<Self> {
        let settings = self.settings()?;
        let mut values = settings.values.clone();
        if self.scheme.is_web() {
            values.extend(self.usable_options()?.into_owned());
        } else {
            let bucket = Location::from(PathBuf::from(self.shown(Path::new(""))));
            aws::lend(&settings, &mut values, &bucket)?;
            values.insert(IS_COMPLETE.to_owned(), "true".to_owned());
        }
        Ok(Self::new(self.scheme, self.host.clone(), values))
    }

    /// The options with their secrets. A path from a file lacks those until this process is given
    /// the same ones, and no others are used in their place.
    pub(super) fn usable_options(&self) -> Result<Cow<'_, Values>> {
        if !self.options.contains_key(CREDENTIALS_ID) {
            return Ok(Cow::Borrowed(&self.options));
        }
        let mut options = self.options.clone();
        let mut bare = Self::new(self.scheme, self.host.clone(), options.clone());
        bare.options.retain(|name, _| name != CREDENTIALS_ID && name != IS_COMPLETE);
        if let Ok(Settings { mut values, .. }) = Settings::resolve(&bare, self.variables()) {
            // The secrets may be in the environment or a profile, with or without further ones.
            vault::conceal(&values);
            values.retain(|name, _| settings::is_credential(name));
            vault::conceal(&values);
        }
        vault::reveal(&mut options);
        if !options.contains_key(CREDENTIALS_ID) {
            return Ok(Cow::Owned(options));
        }
        let url = self.shown(Path::new(""));
        Err(settings::refusal(format!(
            "this process lacks the credentials that the path to `{url}` was made with"
        ))
        .with_hint(
            "strings and saved files hold no credentials; give the same ones in variables or in \
             any `storage.Path`, or others with `storage.Path(path, options)`",
        ))
    }

    fn variables(&self) -> &Values {
        self.variables.get_or_init(settings::variables)
    }

    /// Profiles are read each time, so that a long job gets renewed keys.
    pub(super) fn settings(&self) -> Result<Settings> {
        Settings::resolve(self, self.variables())
    }

    /// What tells this bucket from one of the same name on another server.
    pub fn identity(&self) -> String {
        let server = self.settings().map(|settings| settings.server()).unwrap_or_default();
        let options = self.usable_options().unwrap_or(Cow::Borrowed(&self.options));
        let query = options.get(QUERY).map_or("", String::as_str);
        format!("{} {server} {} {query}", self.scheme.name(), self.host)
    }

    fn fields(&self) -> (Scheme, &str, &Values) {
        (self.scheme, &self.host, &self.options)
    }
}

/// The ids of the secrets of each spelled URL in `text`.
pub(crate) fn ids_in(text: &str) -> Vec<String> {
    let options = text.split(OPTIONS_MARK).skip(1).filter_map(|it| decode(it.split_once("://")?.0));
    options.filter_map(|mut options| options.remove(CREDENTIALS_ID)).collect()
}

/// `text` with the secrets themselves in each spelled URL.
pub(crate) fn with_secrets_inline(text: &str) -> String {
    change_options(text, |mut options| {
        vault::reveal(&mut options);
        options
    })
}

/// `text` with an id in place of the secrets of each URL in it, whether spelled or as it was typed.
pub fn without_secrets(text: &str) -> String {
    let is_end = |c: char| c.is_whitespace() || "`\"\\".contains(c);
    let respelled = |piece: &str| {
        let word = piece.strip_suffix(is_end).unwrap_or(piece);
        let lower_case = word.to_ascii_lowercase();
        let start = ["http://", "https://"].iter().filter_map(|it| lower_case.find(it)).min()?;
        let (url, shown) = (&word[start..], redacted(&word[start..]));
        (shown != url).then(|| {
            let spelled =
                Location::parse(url).map_or_else(|_| shown.into_owned(), |it| it.spelled());
            [&word[..start], &spelled, &piece[word.len()..]].concat()
        })
    };
    let pieces = text.split_inclusive(is_end);
    let text: String =
        pieces.map(|it| respelled(it).map_or(Cow::Borrowed(it), Cow::Owned)).collect();
    change_options(&text, |options| vault::conceal(&options))
}

fn change_options(text: &str, change: impl Fn(Values) -> Values) -> String {
    let changed = |piece: &str| {
        let (options, rest) = piece.split_once("://")?;
        Some(format!("{}://{rest}", encode(&change(decode(options)?))))
    };
    let mut pieces = text.split(OPTIONS_MARK);
    let start = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(start, |text, it| text + OPTIONS_MARK + changed(it).as_deref().unwrap_or(it))
}

fn encode(options: &Values) -> String {
    BASE64.encode(serde_json::json!(options).to_string())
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
