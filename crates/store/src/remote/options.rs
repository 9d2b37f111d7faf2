//! Options as users give them, under the names of object_store or of fsspec.

use std::collections::BTreeMap;
use std::fmt;

use object_store::aws::AmazonS3ConfigKey;
use object_store::azure::AzureConfigKey;
use object_store::gcp::GoogleConfigKey;
use serde_json::{Map, Value, json};
use trainio_core::display::excerpt;
use trainio_core::{Error, Result};

use super::address::{Address, Scheme};
use super::{aws, azure, vault};

/// Options of one scheme, each under the name that object_store prefers.
pub(crate) type Values = BTreeMap<String, String>;

pub(super) const TIMEOUT: &str = "timeout";
pub(super) const RETRIES: &str = "retries";
pub(super) const PART_SIZE: &str = "part_size";
pub(super) const INSTANCE_ROLE: &str = "instance_role";
pub(super) const PROFILE: &str = "profile";
pub(super) const USER: &str = "url_user";
pub(super) const PASSWORD: &str = "url_password";
pub(super) const QUERY: &str = "url_query";
/// Stands for secrets that are kept in the [vault].
pub(super) const CREDENTIALS_ID: &str = "credentials_id";
/// Set on options that were resolved for a worker, whose own environment must not change them.
pub(super) const IS_COMPLETE: &str = "is_complete";
/// The names of the settings that an AWS profile gave, which do not apply to another profile.
pub(super) const FROM_PROFILE: &str = "from_profile";
/// The prefix of an option that is an HTTP header.
pub(super) const HEADER: &str = "header:";

/// Settings of AWS's own tools that object_store does not have.
const AWS_OPTIONS: [&str; 7] = [
    aws::ADDRESSING_STYLE,
    aws::USE_ACCELERATE,
    aws::USE_DUALSTACK,
    aws::USE_FIPS,
    aws::EXTERNAL_ID,
    aws::CONTAINER_TOKEN,
    aws::LOAN,
];

/// Credentials and settings for object stores. They are never shown.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct StorageOptions(BTreeMap<Scheme, Values>);

impl StorageOptions {
    /// Reads an object of options. One under a scheme's name, as in `{"s3": {...}}`, is for that
    /// scheme alone. Any other is for each scheme that has an option of that name.
    pub fn from_json(options: &Value) -> Result<Self> {
        let mut all = Self::default();
        match options {
            Value::Null => {}
            Value::Object(options) => all.add(&Scheme::ALL, options)?,
            _ => return Err(Error::usage("storage options must be a mapping")),
        }
        Ok(all)
    }

    /// These options with what this process finds in its environment and profiles, as JSON for a
    /// process that has neither. It holds the secrets.
    pub fn to_portable_json(&self) -> Value {
        let resolved = |scheme: Scheme| {
            let address = Address::new(scheme, String::new(), self.of(scheme));
            // Where no keys can be fetched now, a worker still gets the server and the profile.
            let values = address.portable().map(|it| it.options);
            let values = values.or_else(|_| address.settings().map(|it| it.values));
            (scheme.name().to_owned(), json!(values.unwrap_or(address.options)))
        };
        Scheme::ALL.into_iter().map(resolved).collect::<Map<_, _>>().into()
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
