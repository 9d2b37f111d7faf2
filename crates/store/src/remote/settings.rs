//! From options, variables and profiles to what a client is built with.
//!
//! With no credentials, object_store asks the cloud's metadata address, and keeps asking. So it
//! is given no settings but these, which hold credentials unless an instance role was asked for.

use std::env;
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use reqwest::Url;
use trainio_core::{Error, ErrorKind, Result};

use super::address::{Address, Scheme};
use super::options::{
    CREDENTIALS_ID, FROM_PROFILE, INSTANCE_ROLE, IS_COMPLETE, PART_SIZE, PROFILE, RETRIES, TIMEOUT,
    Values, translate,
};
use super::{aws, azure, google, vault};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULT_RETRIES: u32 = 8;

/// Each line is one way to prove who we are, and has all that it needs.
const PROOFS: &[&[&str]] = &[
    &["aws_access_key_id", "aws_secret_access_key"],
    &["aws_web_identity_token_file", "aws_role_arn"],
    &["aws_container_credentials_relative_uri"],
    &["aws_container_credentials_full_uri"],
    &[aws::LOAN],
    &["google_service_account"],
    &["google_service_account_key"],
    &["google_application_credentials"],
    &["google_bearer_token"],
    &["azure_storage_account_key"],
    &["azure_storage_sas_key"],
    &["azure_storage_token"],
    &["azure_storage_client_secret", "azure_storage_client_id", "azure_storage_tenant_id"],
    &["azure_federated_token_file", "azure_storage_client_id", "azure_storage_tenant_id"],
];
/// These belong to one of those ways, but it does not need them.
const EXTRAS: [&str; 6] = [
    PROFILE,
    CREDENTIALS_ID,
    "aws_session_token",
    "aws_container_authorization_token_file",
    aws::CONTAINER_TOKEN,
    "azure_credential_type",
];
/// Each of these is a way by itself, if it is true.
const SWITCHES: [&str; 6] = [
    INSTANCE_ROLE,
    "aws_skip_signature",
    "google_skip_signature",
    "azure_skip_signature",
    "azure_use_azure_cli",
    "azure_storage_use_emulator",
];
const ENDPOINTS: [&str; 3] = [aws::ENDPOINT, google::ENDPOINT, azure::ENDPOINT];
/// The least and the most that S3 takes as a part of an upload.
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
    pub plan: Option<aws::Plan>,
}

/// The variables that bear on storage.
pub(super) fn variables() -> Values {
    let is_ours = |name: &str| {
        let prefixes = ["AWS_", "GOOGLE_", "CLOUDSDK_", "AZURE_", "TRAINIO_"];
        ["HOME", "STORAGE_EMULATOR_HOST"].contains(&name)
            || prefixes.iter().any(|it| name.starts_with(it))
    };
    let all = env::vars_os();
    let all = all.filter_map(|(name, it)| name.into_string().ok().zip(it.into_string().ok()));
    all.filter(|(name, value)| is_ours(name) && !value.is_empty()).collect()
}

/// Puts `upper` over `lower`. Credentials come from one of them, never a part from each.
pub(super) fn lay_over(lower: &mut Values, upper: Values) {
    if upper.contains_key(PROFILE) {
        let of_profile = lower.remove(FROM_PROFILE).unwrap_or_default();
        lower.retain(|name, _| name != IS_COMPLETE && !of_profile.split(' ').any(|it| it == name));
    }
    if names_identity(&upper) || upper.contains_key(CREDENTIALS_ID) {
        // On Azure, a client id chooses among the identities of the machine.
        let keeps_client = is_on(&upper, INSTANCE_ROLE);
        lower.retain(|name, _| {
            !is_credential(name) || keeps_client && name == "azure_storage_client_id"
        });
    }
    azure::make_room(lower, &upper);
    lower.extend(upper);
}

pub(super) fn is_credential(name: &str) -> bool {
    EXTRAS.contains(&name)
        || SWITCHES.contains(&name)
        || PROOFS.iter().any(|proof| proof.contains(&name))
}

pub(super) fn names_identity(values: &Values) -> bool {
    let has = |name: &str| values.contains_key(name);
    has(PROFILE)
        || has("aws_secret_access_key")
        || PROOFS.iter().any(|proof| has(proof[0]))
        || SWITCHES.iter().any(|name| is_on(values, name))
}

pub(super) fn has_proof(values: &Values) -> bool {
    PROOFS.iter().any(|proof| proof.iter().all(|name| values.contains_key(*name)))
        || SWITCHES.iter().any(|name| is_on(values, name))
}

pub(super) fn is_on(values: &Values, name: &str) -> bool {
    values.get(name).is_some_and(|value| is_true(value))
}

pub(super) fn is_true(value: &str) -> bool {
    ["1", "true", "yes", "on"].contains(&&*value.to_ascii_lowercase())
}

/// An error for credentials that are missing or cannot be used.
pub(super) fn refusal(message: String) -> Error {
    Error::new(ErrorKind::Io, message)
}

impl Settings {
    pub fn resolve(address: &Address, variables: &Values) -> Result<Self> {
        let scheme = address.scheme;
        let mut options = address.usable_options()?.into_owned();
        // One client serves a web server whatever the URL's query or password.
        options.retain(|name, _| !scheme.is_web() || [TIMEOUT, RETRIES].contains(&name.as_str()));
        // A worker's variables must not change the server. They only serve to renew lent keys.
        let is_complete = options.contains_key(IS_COMPLETE);
        let visible = if is_complete && !options.contains_key(aws::LOAN) {
            &Values::new()
        } else {
            variables
        };
        let mut values = from_variables(scheme, variables)?;
        values.retain(|name, _| !is_complete || [TIMEOUT, RETRIES].contains(&name.as_str()));
        lay_over(&mut values, options.clone());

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

        let mut plan = None;
        match scheme {
            Scheme::S3 => plan = aws::resolve(&mut values, &options, visible, timeout)?,
            Scheme::Google => google::resolve(&mut values, &options, visible)?,
            Scheme::Azure => azure::resolve(&mut values)?,
            Scheme::Http | Scheme::Https => {}
        }
        if !scheme.is_web() && plan.is_none() && !has_proof(&values) {
            return Err(no_credentials(address));
        }
        check(&values)?;
        Ok(Self { scheme, host: address.host.clone(), values, timeout, retries, part_bytes, plan })
    }

    /// The server that is asked in place of the cloud's own.
    pub fn endpoint(&self) -> Option<&str> {
        ENDPOINTS.iter().find_map(|name| self.values.get(*name)).map(String::as_str)
    }

    /// Where bucket names are unique.
    pub fn server(&self) -> String {
        let account = self.values.get(azure::ACCOUNT).map_or("", String::as_str);
        format!("{}{account}", self.endpoint().unwrap_or_default())
    }

    /// `text` from another program, less any secret of ours that it quotes.
    pub fn scrubbed(&self, text: &str) -> String {
        let secrets =
            self.values.iter().filter(|(name, it)| vault::is_secret(name, it) && it.len() > 5);
        secrets.fold(text.to_owned(), |text, (_, secret)| text.replace(secret, "***"))
    }
}

pub(super) fn from_variables(scheme: Scheme, variables: &Values) -> Result<Values> {
    let prefix = match scheme {
        Scheme::S3 => "AWS_",
        Scheme::Google => "GOOGLE_",
        _ => "AZURE_",
    };
    let (mut values, mut connection) = (Values::new(), Values::new());
    // By name, `AWS_REGION` comes after `AWS_DEFAULT_REGION`, and `AWS_ENDPOINT_URL_S3` last.
    for (name, value) in variables {
        let name = match name.as_str() {
            "TRAINIO_STORAGE_TIMEOUT" => TIMEOUT.to_owned(),
            "TRAINIO_STORAGE_RETRIES" => RETRIES.to_owned(),
            "TRAINIO_STORAGE_PART_SIZE" => PART_SIZE.to_owned(),
            "TRAINIO_INSTANCE_ROLE" => INSTANCE_ROLE.to_owned(),
            "AWS_TIMEOUT" | "GOOGLE_TIMEOUT" | "AZURE_TIMEOUT" => continue,
            _ if name.starts_with(prefix) => name.to_ascii_lowercase(),
            _ => continue,
        };
        let layer = if name.ends_with("connection_string") { &mut connection } else { &mut values };
        layer.extend(translate(scheme, &name, &value.as_str().into())?.unwrap_or_default());
    }
    // As in the Azure CLI, a connection string comes before the other variables.
    lay_over(&mut values, connection);
    Ok(values)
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

/// object_store panics on a value that cannot go in a header or a URL.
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
