//! Storage options from environment variables.

use std::env;

use trainio_core::Result;

use super::options::{overlay, translate};
use super::scheme::Scheme;
use super::values::{INSTANCE_ROLE, PART_SIZE, RETRIES, TIMEOUT, Values};

/// The environment variables that affect storage.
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

pub(super) fn from_variables(scheme: Scheme, variables: &Values) -> Result<Values> {
    let prefix = match scheme {
        Scheme::S3 => "AWS_",
        Scheme::Google => "GOOGLE_",
        _ => "AZURE_",
    };
    let (mut values, mut connection) = (Values::new(), Values::new());
    // Variables are visited in sorted order, and later ones win. So `AWS_REGION` overrides
    // `AWS_DEFAULT_REGION`, and `AWS_ENDPOINT_URL_S3` overrides the other endpoints.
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
    // As in the Azure CLI, a connection string takes precedence over the other variables.
    overlay(&mut values, connection);
    Ok(values)
}
