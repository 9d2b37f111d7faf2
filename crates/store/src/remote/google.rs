//! Reads the environment variables and the gcloud login that Google's own libraries use.

use std::path::Path;

use trainio_core::{Error, Result};

use super::credentials::has_credentials;
use super::values::{INSTANCE_ROLE, IS_COMPLETE, Values, is_on};

pub(super) const ENDPOINT: &str = "google_base_url";
const LOGIN_FILE: &str = "application_default_credentials.json";

pub(super) fn resolve(values: &mut Values, options: &Values, variables: &Values) -> Result<()> {
    if let Some(endpoint) = endpoint(variables) {
        values.entry(ENDPOINT.into()).or_insert(endpoint);
    }
    let login_in = |folder: String| {
        Some(format!("{folder}/{LOGIN_FILE}")).filter(|file| Path::new(file).is_file())
    };
    let usual = variables.get("HOME").map(|home| format!("{home}/.config/gcloud"));
    // object_store looks for this file by itself, and prefers it to the metadata service.
    if is_on(options, INSTANCE_ROLE)
        && !options.contains_key(IS_COMPLETE)
        && let Some(file) = usual.clone().and_then(login_in)
    {
        return Err(Error::usage(format!(
            "`instance_role` is set, but the login in `{file}` would be used in its place"
        ))
        .with_hint("leave the option out, or run `gcloud auth application-default revoke`"));
    }
    if !has_credentials(values) {
        let login = variables.get("CLOUDSDK_CONFIG").cloned().or(usual).and_then(login_in);
        values.extend(login.map(|file| ("google_application_credentials".to_owned(), file)));
    }
    Ok(())
}

fn endpoint(variables: &Values) -> Option<String> {
    let named = ["STORAGE_EMULATOR_HOST", "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE"];
    let Some(url) = named.iter().find_map(|name| variables.get(*name)) else {
        let domain = variables.get("GOOGLE_CLOUD_UNIVERSE_DOMAIN")?;
        return Some(format!("https://storage.{domain}"));
    };
    // `/storage/v1` is the path of the JSON API. object_store uses the XML API, at the server's
    // root.
    let url = url.trim_end_matches('/').trim_end_matches("/storage/v1");
    Some(if url.contains("://") { url.to_owned() } else { format!("http://{url}") })
}
