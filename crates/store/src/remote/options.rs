//! Options as users give them, under the names of object_store or of fsspec.

use std::collections::BTreeMap;
use std::fmt;

use object_store::aws::AmazonS3ConfigKey;
use object_store::azure::AzureConfigKey;
use object_store::gcp::GoogleConfigKey;
use serde_json::{Map, Value, json};
use trainio_core::display::excerpt;
use trainio_core::{Error, Result};

use super::credentials::{is_credential, names_identity};
use super::scheme::Scheme;
use super::values::{
    ADDRESSING_STYLE, CONTAINER_TOKEN, CREDENTIALS_ID, EXTERNAL_ID, FROM_PROFILE, HEADER,
    INSTANCE_ROLE, IS_COMPLETE, LOAN, PART_SIZE, PROFILE, RETRIES, TIMEOUT, USE_ACCELERATE,
    USE_DUALSTACK, USE_FIPS, Values, is_on,
};
use super::{azure, vault};

/// Settings of AWS's own tools that object_store does not have.
const AWS_OPTIONS: [&str; 7] =
    [ADDRESSING_STYLE, USE_ACCELERATE, USE_DUALSTACK, USE_FIPS, EXTERNAL_ID, CONTAINER_TOKEN, LOAN];

/// Credentials and settings for object stores. They are never shown.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct StorageOptions(BTreeMap<Scheme, Values>);

impl StorageOptions {
    /// Reads a JSON object of options. An option under a scheme's name, as in `{"s3": {...}}`,
    /// applies to that scheme alone. Any other applies to each scheme that has an option of that
    /// name.
    pub fn from_json(options: &Value) -> Result<Self> {
        let mut all = Self::default();
        match options {
            Value::Null => {}
            Value::Object(options) => all.add(&Scheme::ALL, options)?,
            _ => return Err(Error::usage("storage options must be a mapping")),
        }
        Ok(all)
    }

    /// These options as JSON that may be saved, with an id in place of their secrets.
    pub fn to_json_without_secrets(&self) -> Value {
        let concealed = |(scheme, values): (&Scheme, _)| {
            (scheme.name().to_owned(), json!(vault::conceal(values)))
        };
        self.0.iter().map(concealed).collect::<Map<_, _>>().into()
    }

    pub(super) fn of(&self, scheme: Scheme) -> Values {
        let mut values = self.0.get(&scheme).cloned().unwrap_or_default();
        vault::reveal(&mut values);
        values
    }

    fn add(&mut self, schemes: &[Scheme], options: &Map<String, Value>) -> Result<()> {
        let (mut sections, mut own) = (Vec::new(), Self::default());
        for (name, value) in options.iter().filter(|(_, value)| !value.is_null()) {
            match (value, section(name)) {
                (Value::Object(inner), Some(scheme)) => sections.push((vec![scheme], inner)),
                (Value::Object(inner), None)
                    if name == "client_kwargs" || name == "config_kwargs" =>
                {
                    own.add(schemes, inner)?;
                }
                _ => own.add_one(schemes, name, value)?,
            }
        }
        for (scheme, values) in own.0 {
            self.0.entry(scheme).or_default().extend(values);
        }
        sections.into_iter().try_for_each(|(schemes, inner)| self.add(&schemes, inner))
    }

    fn add_one(&mut self, schemes: &[Scheme], name: &str, value: &Value) -> Result<()> {
        let (mut is_known, lower_case) = (false, name.to_ascii_lowercase());
        for &scheme in schemes {
            let Some(values) = translate(scheme, &lower_case, value)? else { continue };
            let all = self.0.entry(scheme).or_default();
            let accounts = all.get(azure::ACCOUNT).zip(values.get(azure::ACCOUNT));
            if accounts.is_some_and(|(old, new)| old != new) {
                return Err(Error::usage("the storage options name two Azure accounts")
                    .with_hint("give `account_name` or `connection_string`, not both"));
            }
            all.extend(values);
            is_known = true;
        }
        if is_known {
            return Ok(());
        }
        Err(Error::usage(format!("there is no storage option `{}`", excerpt(name))).with_hint(
            "the usual ones are `access_key_id`, `secret_access_key`, `session_token`, `profile`, \
             `endpoint`, `region`, `anonymous`, `instance_role`, `timeout` and `retries`",
        ))
    }
}

impl fmt::Debug for StorageOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StorageOptions").finish_non_exhaustive()
    }
}

/// Overrides the options in `lower` with those in `upper`. The credentials come from one of the
/// two, and are never mixed.
pub(super) fn overlay(lower: &mut Values, upper: Values) {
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
    azure::remove_conflicts(lower, &upper);
    lower.extend(upper);
}

fn section(name: &str) -> Option<Scheme> {
    match name {
        "s3a" => Some(Scheme::S3),
        "gcs" => Some(Scheme::Google),
        "abfs" | "abfss" | "azure" => Some(Scheme::Azure),
        _ => Scheme::ALL.into_iter().find(|scheme| scheme.name() == name),
    }
}

/// What one option sets for `scheme`, or `None` if that has no such option.
pub(super) fn translate(scheme: Scheme, name: &str, value: &Value) -> Result<Option<Values>> {
    match (scheme, name, value.as_str()) {
        (Scheme::Azure, "connection_string" | "azure_storage_connection_string", Some(text)) => {
            azure::parse_connection_string(text).map(Some)
        }
        _ => Ok(rename(scheme, name, value)),
    }
}

fn rename(scheme: Scheme, name: &str, value: &Value) -> Option<Values> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let renamed = |name| rename(scheme, name, value);
    let one = |name: &str| Some(Values::from([(name.to_owned(), text(value))]));
    match (scheme, name) {
        (_, TIMEOUT | RETRIES | CREDENTIALS_ID) => one(name),
        (Scheme::Http | Scheme::Https, "headers") => {
            let headers = value.as_object()?.iter();
            Some(headers.map(|(name, value)| (format!("{HEADER}{name}"), text(value))).collect())
        }
        (Scheme::Http | Scheme::Https, _) => one(name).filter(|_| name.starts_with(HEADER)),
        (_, INSTANCE_ROLE | PART_SIZE | IS_COMPLETE) => one(name),
        (_, "anon" | "anonymous") => renamed("skip_signature"),

        (Scheme::S3, PROFILE | "profile_name") => one(PROFILE),
        (Scheme::S3, "key") => renamed("access_key_id"),
        (Scheme::S3, "secret") => renamed("secret_access_key"),
        (Scheme::S3, "region_name" | "default_region" | "aws_default_region") => renamed("region"),
        (Scheme::S3, "aws_endpoint_url_s3") => renamed("endpoint"),
        (Scheme::S3, "requester_pays") => renamed("request_payer"),
        (Scheme::S3, "aws_security_token") => renamed("session_token"),
        (Scheme::S3, FROM_PROFILE) => one(name),
        (Scheme::S3, _) => {
            let prefixed = format!("aws_{}", name.strip_prefix("aws_").unwrap_or(name));
            match AWS_OPTIONS.contains(&prefixed.as_str()) {
                true => one(&prefixed),
                false => one(name.parse::<AmazonS3ConfigKey>().ok()?.as_ref()),
            }
        }

        (Scheme::Google, "endpoint" | "endpoint_url") => renamed("base_url"),
        // gcsfs needs it only to list buckets.
        (Scheme::Google, "project") => Some(Values::new()),
        (Scheme::Google, "token") => match value.as_str() {
            Some("google_default") => Some(Values::new()),
            Some("anon") => rename(scheme, "anonymous", &true.into()),
            Some("cloud") => rename(scheme, INSTANCE_ROLE, &true.into()),
            Some(_) => renamed("application_credentials"),
            None => renamed("service_account_key"),
        },
        (Scheme::Google, _) => one(name.parse::<GoogleConfigKey>().ok()?.as_ref()),

        (Scheme::Azure, "endpoint_url" | "azure_storage_service_endpoint") => renamed("endpoint"),
        (Scheme::Azure, "endpoint_suffix" | azure::SUFFIX) => one(azure::SUFFIX),
        (Scheme::Azure, azure::PROTOCOL) => one(name),
        (Scheme::Azure, "azure_storage_account") => renamed("account_name"),
        (Scheme::Azure, "azure_storage_key") => renamed("account_key"),
        (Scheme::Azure, _) => one(name.parse::<AzureConfigKey>().ok()?.as_ref()),
    }
}
