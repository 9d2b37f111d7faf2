//! From options, variables and profiles to what a client is built with.
//!
//! With no credentials, object_store asks the cloud's metadata address, and keeps asking. So it
//! is given no settings but these, which hold credentials unless an instance role was asked for.

use std::env;
use std::path::Path;
use std::time::Duration;

use reqwest::Url;
use trainio_core::{Error, ErrorKind, Result};

use super::address::{Address, Scheme};
use super::aws_profile;
use super::options::{INSTANCE_ROLE, PROFILE, RETRIES, TIMEOUT, Values, translate};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const DEFAULT_RETRIES: u32 = 8;

/// Each line is one way to prove who we are, and has all that it needs.
const PROOFS: &[&[&str]] = &[
    &["aws_access_key_id", "aws_secret_access_key"],
    &["aws_web_identity_token_file", "aws_role_arn"],
    &["aws_container_credentials_relative_uri"],
    &["aws_container_credentials_full_uri", "aws_container_authorization_token_file"],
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
/// Each of these is a way by itself, if it is true.
const SWITCHES: [&str; 6] = [
    INSTANCE_ROLE,
    "aws_skip_signature",
    "google_skip_signature",
    "azure_skip_signature",
    "azure_use_azure_cli",
    "azure_storage_use_emulator",
];
const ENDPOINTS: [&str; 3] = ["aws_endpoint", "google_base_url", "azure_storage_endpoint"];

/// All that a client depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Settings {
    pub scheme: Scheme,
    pub host: String,
    pub values: Values,
    /// How long the other side may be silent.
    pub timeout: Duration,
    pub retries: u32,
}

/// The variables that bear on storage.
pub(super) fn variables() -> Values {
    let is_ours = |name: &str| {
        name == "HOME"
            || ["AWS_", "GOOGLE_", "AZURE_", "TRAINIO_"].iter().any(|it| name.starts_with(it))
    };
    let all = env::vars_os();
    let all = all.filter_map(|(name, it)| name.into_string().ok().zip(it.into_string().ok()));
    all.filter(|(name, value)| is_ours(name) && !value.is_empty()).collect()
}

/// Puts `upper` over `lower`. Credentials come from one of them, never a part from each.
pub(super) fn lay_over(lower: &mut Values, upper: Values) {
    if names_identity(&upper) {
        lower.retain(|name, _| !is_credential(name));
    }
    lower.extend(upper);
}

fn is_credential(name: &str) -> bool {
    [PROFILE, "aws_session_token"].contains(&name)
        || SWITCHES.contains(&name)
        || PROOFS.iter().any(|proof| proof.contains(&name))
}

fn names_identity(values: &Values) -> bool {
    let has = |name: &str| values.contains_key(name);
    has(PROFILE)
        || has("aws_secret_access_key")
        || PROOFS.iter().any(|proof| has(proof[0]))
        || SWITCHES.iter().any(|name| is_on(values, name))
}

fn has_proof(values: &Values) -> bool {
    PROOFS.iter().any(|proof| proof.iter().all(|name| values.contains_key(*name)))
        || SWITCHES.iter().any(|name| is_on(values, name))
}

pub(super) fn is_on(values: &Values, name: &str) -> bool {
    let is_true = |it: &String| ["1", "true", "yes", "on"].contains(&&*it.to_ascii_lowercase());
    values.get(name).is_some_and(is_true)
}

impl Settings {
    pub fn resolve(address: &Address, variables: &Values) -> Result<Self> {
        let scheme = address.scheme;
        let mut values = from_variables(scheme, variables);
        let mut options = address.options.clone();
        // One client serves a web server whatever the URL's query or password.
        options.retain(|name, _| !scheme.is_web() || [TIMEOUT, RETRIES].contains(&name.as_str()));
        lay_over(&mut values, options);
        match scheme {
            Scheme::S3 => add_profile(&mut values, variables)?,
            Scheme::Google if !has_proof(&values) => values.extend(gcloud_login(variables)),
            _ => {}
        }
        if !scheme.is_web() && !has_proof(&values) {
            return Err(no_credentials(address));
        }
        check(&values)?;
        let seconds = |text: &str| Duration::try_from_secs_f64(text.parse().ok()?).ok();
        let seconds =
            |text: &str| seconds(text).filter(|it| (1..1 << 40).contains(&it.as_micros()));
        let timeout = number(&values, TIMEOUT, seconds, "a number of seconds above 0")?;
        let retries = number(&values, RETRIES, |text| text.parse().ok(), "a whole number from 0")?;
        let (timeout, retries) =
            (timeout.unwrap_or(DEFAULT_TIMEOUT), retries.unwrap_or(DEFAULT_RETRIES));
        Ok(Self { scheme, host: address.host.clone(), values, timeout, retries })
    }

    /// The server that is asked in place of the cloud's own.
    pub fn endpoint(&self) -> Option<&str> {
        ENDPOINTS.iter().find_map(|name| self.values.get(*name)).map(String::as_str)
    }

    /// Where bucket names are unique.
    pub fn server(&self) -> String {
        let account = self.values.get("azure_storage_account_name").map_or("", String::as_str);
        format!("{}{account}", self.endpoint().unwrap_or_default())
    }

    /// `text` from another program, less any secret of ours that it quotes.
    pub fn scrubbed(&self, text: &str) -> String {
        let is_secret = |name: &str| {
            ["key", "secret", "token", "credentials", "proxy", "service_account"]
                .iter()
                .any(|it| name.contains(it))
        };
        let secrets = self.values.iter().filter(|(name, value)| is_secret(name) && value.len() > 5);
        secrets.fold(text.to_owned(), |text, (_, secret)| text.replace(secret, "***"))
    }
}

fn from_variables(scheme: Scheme, variables: &Values) -> Values {
    let prefix = match scheme {
        Scheme::S3 => "AWS_",
        Scheme::Google => "GOOGLE_",
        _ => "AZURE_",
    };
    let mut values = Values::new();
    // By name, `AWS_REGION` comes after `AWS_DEFAULT_REGION`, and `AWS_ENDPOINT_URL_S3` last.
    for (name, value) in variables {
        let name = match name.as_str() {
            "TRAINIO_STORAGE_TIMEOUT" => TIMEOUT.to_owned(),
            "TRAINIO_STORAGE_RETRIES" => RETRIES.to_owned(),
            "TRAINIO_INSTANCE_ROLE" => INSTANCE_ROLE.to_owned(),
            "AWS_TIMEOUT" | "GOOGLE_TIMEOUT" | "AZURE_TIMEOUT" => continue,
            _ if name.starts_with(prefix) => name.to_ascii_lowercase(),
            _ => continue,
        };
        values.extend(translate(scheme, &name, &value.as_str().into()).unwrap_or_default());
    }
    values
}

/// As in AWS's own tools, keys in variables come before the profile that a variable names.
fn add_profile(values: &mut Values, variables: &Values) -> Result<()> {
    let name = values.remove(PROFILE).or_else(|| variables.get("AWS_PROFILE").cloned());
    let needs_keys = !names_identity(values);
    let may_use_role = is_on(values, INSTANCE_ROLE);
    let profile = match aws_profile::read(name.as_deref(), variables, needs_keys) {
        Err(error) if needs_keys => return Err(error),
        other => other.unwrap_or_default(),
    };
    for (name, value) in profile {
        if needs_keys && !may_use_role || !is_credential(&name) {
            values.entry(name).or_insert(value);
        }
    }
    Ok(())
}

fn gcloud_login(variables: &Values) -> Option<(String, String)> {
    let file =
        format!("{}/.config/gcloud/application_default_credentials.json", variables.get("HOME")?);
    Path::new(&file).is_file().then(|| ("google_application_credentials".to_owned(), file))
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
    Error::new(ErrorKind::Io, message).with_hint(format!(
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
            "aws_region" | "azure_storage_account_name" if !is_word(value) => "is not a name",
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
