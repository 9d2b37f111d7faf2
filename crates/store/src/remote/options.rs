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

/// Options of one scheme, by their one true name.
pub(crate) type Values = BTreeMap<String, String>;

pub(super) const TIMEOUT: &str = "timeout";
pub(super) const RETRIES: &str = "retries";
pub(super) const INSTANCE_ROLE: &str = "instance_role";
pub(super) const PROFILE: &str = "profile";
pub(super) const USER: &str = "url_user";
pub(super) const PASSWORD: &str = "url_password";
pub(super) const QUERY: &str = "url_query";
/// What the name of an HTTP header is put after.
pub(super) const HEADER: &str = "header:";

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
            (scheme.name().to_owned(), json!(address.portable().unwrap_or(address).options))
        };
        Scheme::ALL.into_iter().map(resolved).collect::<Map<_, _>>().into()
    }

    pub(super) fn of(&self, scheme: Scheme) -> Values {
        self.0.get(&scheme).cloned().unwrap_or_default()
    }

    fn add(&mut self, schemes: &[Scheme], options: &Map<String, Value>) -> Result<()> {
        let mut sections = Vec::new();
        for (name, value) in options.iter().filter(|(_, value)| !value.is_null()) {
            match (value, section(name)) {
                (Value::Object(inner), Some(scheme)) => sections.push((vec![scheme], inner)),
                (Value::Object(inner), None) if name == "client_kwargs" => {
                    self.add(schemes, inner)?;
                }
                _ => self.add_one(schemes, name, value)?,
            }
        }
        sections.into_iter().try_for_each(|(schemes, inner)| self.add(&schemes, inner))
    }

    fn add_one(&mut self, schemes: &[Scheme], name: &str, value: &Value) -> Result<()> {
        let mut is_known = false;
        for &scheme in schemes {
            if let Some(values) = translate(scheme, &name.to_ascii_lowercase(), value) {
                self.0.entry(scheme).or_default().extend(values);
                is_known = true;
            }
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
pub(super) fn translate(scheme: Scheme, name: &str, value: &Value) -> Option<Values> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let renamed = |name| translate(scheme, name, value);
    let one = |name: &str| Some(Values::from([(name.to_owned(), text(value))]));
    match (scheme, name) {
        (_, TIMEOUT | RETRIES) => one(name),
        (Scheme::Http | Scheme::Https, "headers") => {
            let headers = value.as_object()?.iter();
            Some(headers.map(|(name, value)| (format!("{HEADER}{name}"), text(value))).collect())
        }
        (Scheme::Http | Scheme::Https, _) => one(name).filter(|_| name.starts_with(HEADER)),
        (_, INSTANCE_ROLE) => one(name),
        (_, "anon" | "anonymous") => renamed("skip_signature"),

        (Scheme::S3, PROFILE | "profile_name") => one(PROFILE),
        (Scheme::S3, "key") => renamed("access_key_id"),
        (Scheme::S3, "secret") => renamed("secret_access_key"),
        (Scheme::S3, "region_name" | "default_region" | "aws_default_region") => renamed("region"),
        (Scheme::S3, "aws_endpoint_url_s3") => renamed("endpoint"),
        (Scheme::S3, "requester_pays") => renamed("request_payer"),
        (Scheme::S3, _) => one(name.parse::<AmazonS3ConfigKey>().ok()?.as_ref()),

        (Scheme::Google, "endpoint" | "endpoint_url") => renamed("base_url"),
        // gcsfs needs it only to list buckets.
        (Scheme::Google, "project") => Some(Values::new()),
        (Scheme::Google, "token") => match value.as_str() {
            Some("google_default") => Some(Values::new()),
            Some("anon") => translate(scheme, "anonymous", &true.into()),
            Some("cloud") => translate(scheme, INSTANCE_ROLE, &true.into()),
            Some(_) => renamed("application_credentials"),
            None => renamed("service_account_key"),
        },
        (Scheme::Google, _) => one(name.parse::<GoogleConfigKey>().ok()?.as_ref()),

        (Scheme::Azure, "endpoint_url") => renamed("endpoint"),
        (Scheme::Azure, "azure_storage_account") => renamed("account_name"),
        (Scheme::Azure, "azure_storage_key") => renamed("account_key"),
        (Scheme::Azure, "connection_string" | "azure_storage_connection_string") => {
            Some(value.as_str()?.split(';').filter_map(connection_field).flatten().collect())
        }
        (Scheme::Azure, _) => one(name.parse::<AzureConfigKey>().ok()?.as_ref()),
    }
}

fn connection_field(field: &str) -> Option<Values> {
    let (name, value) = field.split_once('=')?;
    let name = match name.trim() {
        "AccountName" => "account_name",
        "AccountKey" => "account_key",
        "BlobEndpoint" => "endpoint",
        "SharedAccessSignature" => "sas_token",
        _ => return None,
    };
    translate(Scheme::Azure, name, &value.into())
}
