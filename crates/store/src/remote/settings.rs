//! Resolves options, environment variables and profiles into the settings of a client.
//!
//! Without credentials, object_store asks the cloud's metadata service, and keeps retrying. So it
//! is given only these settings, which always hold credentials unless the user asked for an
//! instance role.

use std::borrow::Cow;
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use reqwest::Url;
use trainio_core::{Error, Result};

use super::address::Address;
use super::credentials::{has_credentials, is_credential, refusal};
use super::options::overlay;
use super::scheme::Scheme;
use super::values::{
    CREDENTIALS_ID, IS_COMPLETE, LOAN, PART_SIZE, QUERY, RETRIES, TIMEOUT, Values,
};
use super::variables::from_variables;
use super::{aws, azure, google, vault};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULT_RETRIES: u32 = 8;

const ENDPOINTS: [&str; 3] = [aws::ENDPOINT, google::ENDPOINT, azure::ENDPOINT];
/// The smallest and the largest part of a multipart upload that S3 accepts.
const PART_BYTES: RangeInclusive<u64> = 5 << 20..=5 << 30;

/// All that a client depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Settings {
    pub scheme: Scheme,
    pub host: String,
    pub values: Values,
    /// How long the other side may be silent.
    pub timeout: Duration,
    pub retries: u32,
    pub part_bytes: Option<u64>,
    /// For S3, where keys that expire come from.
    pub chain: Option<aws::CredentialChain>,
}

impl Address {
    /// The options with their secrets filled in. A path that was read from a file has only the id
    /// of its secrets. This fails until the process is given the same secrets, and never uses
    /// others in their place.
    pub(super) fn usable_options(&self) -> Result<Cow<'_, Values>> {
        if !self.options.contains_key(CREDENTIALS_ID) {
            return Ok(Cow::Borrowed(&self.options));
        }
        let mut options = self.options.clone();
        let mut bare = Self::new(self.scheme, self.host.clone(), options.clone());
        bare.options.retain(|name, _| name != CREDENTIALS_ID && name != IS_COMPLETE);
        if let Ok(Settings { mut values, .. }) = Settings::resolve(&bare, self.variables()) {
            // The missing secrets may be in the environment or a profile. What is found there is
            // registered in the vault both in full and as credentials alone, since the id may stand
            // for either.
            vault::conceal(&values);
            values.retain(|name, _| is_credential(name));
            vault::conceal(&values);
        }
        vault::reveal(&mut options);
        if !options.contains_key(CREDENTIALS_ID) {
            return Ok(Cow::Owned(options));
        }
        let url = self.shown(Path::new(""));
        Err(refusal(format!(
            "this process lacks the credentials that the path to `{url}` was made with"
        ))
        .with_hint(
            "strings and saved files hold no credentials; give the same ones in variables or in \
             any `storage.Path`, or others with `storage.Path(path, options)`",
        ))
    }

    /// Resolves the settings. Profiles are read each time, so that a long job picks up renewed
    /// keys.
    pub(super) fn settings(&self) -> Result<Settings> {
        Settings::resolve(self, self.variables())
    }

    /// Text that distinguishes this bucket from one of the same name on another server.
    pub(crate) fn identity(&self) -> String {
        let server = self.settings().map(|settings| settings.server()).unwrap_or_default();
        let options = self.usable_options().unwrap_or(Cow::Borrowed(&self.options));
        let query = options.get(QUERY).map_or("", String::as_str);
        format!("{} {server} {} {query}", self.scheme.name(), self.host)
    }
}

impl Settings {
    pub(super) fn resolve(address: &Address, variables: &Values) -> Result<Self> {
        let scheme = address.scheme;
        let mut options = address.usable_options()?.into_owned();
        // One client serves a web server whatever the URL's query or password.
        options.retain(|name, _| !scheme.is_web() || [TIMEOUT, RETRIES].contains(&name.as_str()));
        // A worker's variables must not change the server. They only serve to renew lent keys.
        let is_complete = options.contains_key(IS_COMPLETE);
        let visible =
            if is_complete && !options.contains_key(LOAN) { &Values::new() } else { variables };
        let mut values = from_variables(scheme, variables)?;
        values.retain(|name, _| !is_complete || [TIMEOUT, RETRIES].contains(&name.as_str()));
        overlay(&mut values, options.clone());

        let seconds = |text: &str| Duration::try_from_secs_f64(text.parse().ok()?).ok();
        let seconds =
            |text: &str| seconds(text).filter(|it| (1..1 << 40).contains(&it.as_micros()));
        let timeout = number(&values, TIMEOUT, seconds, "a number of seconds above 0")?;
        let retries = number(&values, RETRIES, |text| text.parse().ok(), "a whole number from 0")?;
        let (timeout, retries) =
            (timeout.unwrap_or(DEFAULT_TIMEOUT), retries.unwrap_or(DEFAULT_RETRIES));
        let bytes = |text: &str| text.parse().ok().filter(|it| PART_BYTES.contains(it));
        let part_bytes =
            number(&values, PART_SIZE, bytes, "a number of bytes, from 5 MiB to 5 GiB")?;

        let mut chain = None;
        match scheme {
            Scheme::S3 => {
                chain = match aws::Loan::in_values(&values)? {
                    Some(loan) => {
                        let lender = Address::new(scheme, String::new(), loan.options.clone());
                        let own = Self::resolve(&lender, visible).ok().and_then(|it| it.chain);
                        Some(loan.into_chain(own, timeout))
                    }
                    None => aws::resolve(&mut values, &options, visible, timeout)?,
                }
            }
            Scheme::Google => google::resolve(&mut values, &options, visible)?,
            Scheme::Azure => azure::resolve(&mut values)?,
            Scheme::Http | Scheme::Https => {}
        }
        if !scheme.is_web() && chain.is_none() && !has_credentials(&values) {
            return Err(no_credentials(address));
        }
        check(&values)?;
        Ok(Self { scheme, host: address.host.clone(), values, timeout, retries, part_bytes, chain })
    }

    /// The custom endpoint, if one replaces the cloud's default.
    pub(super) fn endpoint(&self) -> Option<&str> {
        ENDPOINTS.iter().find_map(|name| self.values.get(*name)).map(String::as_str)
    }

    /// The scope in which bucket names are unique: the endpoint and, on Azure, the account.
    pub(super) fn server(&self) -> String {
        let account = self.values.get(azure::ACCOUNT).map_or("", String::as_str);
        format!("{}{account}", self.endpoint().unwrap_or_default())
    }

    /// `text` from another program, with any of these settings' secrets masked.
    pub(super) fn scrubbed(&self, text: &str) -> String {
        let secrets =
            self.values.iter().filter(|(name, it)| vault::is_secret(name, it) && it.len() > 5);
        secrets.fold(text.to_owned(), |text, (_, secret)| text.replace(secret, "***"))
    }
}

fn no_credentials(address: &Address) -> Error {
    let usual = match address.scheme {
        Scheme::S3 => "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
        Scheme::Google => "set GOOGLE_APPLICATION_CREDENTIALS",
        _ => "set AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
    };
    let public = match address.scheme {
        Scheme::S3 => "AWS",
        Scheme::Google => "GOOGLE",
        _ => "AZURE",
    };
    let message = format!("there are no credentials for `{}`", address.shown(Path::new("")));
    refusal(message).with_hint(format!(
        "{usual}, or give options with the path; to use this machine's instance role set \
         TRAINIO_INSTANCE_ROLE=1, and for a public bucket {public}_SKIP_SIGNATURE=true"
    ))
}

/// Rejects values that cannot go in a header or a URL, on which object_store would panic.
fn check(values: &Values) -> Result<()> {
    let is_url = |text: &str| {
        let is_plain = |url: Url| url.username().is_empty() && url.query().is_none();
        ["http://", "https://"].iter().any(|it| text.starts_with(it))
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._~:/[]".contains(&byte))
            && Url::parse(text).is_ok_and(is_plain)
    };
    let is_word =
        |text: &str| text.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it));
    for (name, value) in values {
        let fault = match name.as_str() {
            "google_service_account_key" => continue,
            _ if value.contains(char::is_control) => "has a line break or a control character",
            name if ENDPOINTS.contains(&name) && !is_url(value) => {
                "is not a plain URL that starts with http or https"
            }
            aws::REGION | azure::ACCOUNT if !is_word(value) => "is not a name",
            _ => continue,
        };
        return Err(Error::usage(format!("the storage setting `{name}` {fault}")));
    }
    Ok(())
}

fn number<T>(
    values: &Values,
    name: &str,
    parse: impl Fn(&str) -> Option<T>,
    expected: &str,
) -> Result<Option<T>> {
    let wrong = || Error::usage(format!("the storage setting `{name}` must be {expected}"));
    values.get(name).map(|text| parse(text).ok_or_else(wrong)).transpose()
}
