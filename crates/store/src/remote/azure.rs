//! Azure's connection strings, and which server an account is on.

use reqwest::Url;
use trainio_core::{Error, Result};

use super::values::{Values, is_on};

pub(super) const ACCOUNT: &str = "azure_storage_account_name";
pub(super) const ENDPOINT: &str = "azure_storage_endpoint";
pub(super) const SUFFIX: &str = "azure_endpoint_suffix";
pub(super) const PROTOCOL: &str = "azure_endpoint_protocol";
const KEY: &str = "azure_storage_account_key";
const SAS: &str = "azure_storage_sas_key";
const TOKEN: &str = "azure_storage_token";
const CLIENT_ID: &str = "azure_storage_client_id";
const EMULATOR: &str = "azure_storage_use_emulator";

const PUBLIC_SUFFIX: &str = "core.windows.net";
/// Every Azurite has this account and key. Microsoft publishes both.
const EMULATOR_ACCOUNT: &str = "devstoreaccount1";
const EMULATOR_KEY: &str =
    "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw==";

/// The options that a connection string stands for. No part of it is quoted in an error.
pub(super) fn parse_connection_string(text: &str) -> Result<Values> {
    let wrong = |number: usize| {
        Error::usage(format!("part {} of the Azure connection string is not known", number + 1))
            .with_hint(
                "its parts are NAME=VALUE, with the names AccountName, AccountKey, \
                 SharedAccessSignature, BlobEndpoint, EndpointSuffix, DefaultEndpointsProtocol \
                 and UseDevelopmentStorage",
            )
    };
    let mut values = Values::new();
    for (number, part) in text.split(';').enumerate().filter(|(_, it)| !it.trim().is_empty()) {
        let (name, value) = part.split_once('=').ok_or_else(|| wrong(number))?;
        let name = match &*name.trim().to_ascii_lowercase() {
            "accountname" => ACCOUNT,
            "accountkey" => KEY,
            "sharedaccesssignature" => SAS,
            "blobendpoint" | "developmentstorageproxyuri" => ENDPOINT,
            "endpointsuffix" => SUFFIX,
            "defaultendpointsprotocol" => PROTOCOL,
            "usedevelopmentstorage" => EMULATOR,
            // These are other services of the account, and read replicas, which are used only on
            // request.
            "queueendpoint" | "tableendpoint" | "fileendpoint" | "dfsendpoint" => continue,
            other if other.ends_with("secondaryendpoint") => continue,
            _ => return Err(wrong(number)),
        };
        values.insert(name.to_owned(), value.trim().to_owned());
    }
    if is_on(&values, EMULATOR) {
        values.entry(ACCOUNT.into()).or_insert(EMULATOR_ACCOUNT.into());
    }
    Ok(values)
}

/// Removes the settings in `lower` that would send the account in `upper` to another server, or
/// authenticate it as another identity.
pub(super) fn remove_conflicts(lower: &mut Values, upper: &Values) {
    // A SAS connection string names its account only in the endpoint.
    let in_host = lower.get(ENDPOINT).filter(|it| it.contains(".blob."));
    let old = lower.get(ACCOUNT).cloned().or_else(|| account_in(in_host?));
    let replaced = old.as_ref().filter(|old| upper.get(ACCOUNT).is_some_and(|it| it != *old));
    let is_of_replaced = replaced
        .zip(lower.get(ENDPOINT))
        .is_some_and(|(old, endpoint)| account_in(endpoint).as_ref() == Some(old));
    let is_replaced = replaced.is_some();
    if is_of_replaced || upper.contains_key(SUFFIX) || is_on(upper, EMULATOR) {
        lower.remove(ENDPOINT);
    }
    if is_replaced {
        lower.remove(PROTOCOL);
    }
    if is_replaced || upper.contains_key(CLIENT_ID) {
        lower.retain(|name, _| ![KEY, SAS].contains(&name.as_str()));
    }
    if upper.contains_key(CLIENT_ID) {
        lower.remove(TOKEN);
    }
}

/// Fills in the endpoint from the account, or the account from the endpoint.
pub(super) fn resolve(values: &mut Values) -> Result<()> {
    // object_store's own support for the emulator would ignore the endpoint.
    if is_on(values, EMULATOR) && values.contains_key(ENDPOINT) {
        values.remove(EMULATOR);
        let account = values.entry(ACCOUNT.into()).or_insert(EMULATOR_ACCOUNT.into()).clone();
        values.entry(ENDPOINT.into()).and_modify(|endpoint| {
            if Url::parse(endpoint).is_ok_and(|url| url.path() == "/") {
                *endpoint = format!("{}/{account}", endpoint.trim_end_matches('/'));
            }
        });
        if ![SAS, TOKEN].iter().any(|name| values.contains_key(*name)) {
            values.entry(KEY.into()).or_insert(EMULATOR_KEY.into());
        }
    }
    let suffix = values.remove(SUFFIX).unwrap_or_else(|| PUBLIC_SUFFIX.into());
    let protocol = values.remove(PROTOCOL).map_or("https".into(), |it| it.to_ascii_lowercase());
    match (values.get(ACCOUNT), values.get(ENDPOINT)) {
        (Some(account), None) if suffix != PUBLIC_SUFFIX || protocol != "https" => {
            values.insert(ENDPOINT.into(), format!("{protocol}://{account}.blob.{suffix}"));
        }
        (None, Some(endpoint)) => {
            let account = account_in(endpoint);
            values.extend(account.map(|account| (ACCOUNT.to_owned(), account)));
        }
        _ => {}
    }
    if values.contains_key(KEY) && !values.contains_key(ACCOUNT) && !is_on(values, EMULATOR) {
        return Err(Error::usage("an Azure account key is given without the account's name")
            .with_hint("set AZURE_STORAGE_ACCOUNT_NAME or the option `account_name`"));
    }
    Ok(())
}

/// `acme` in `https://acme.blob.core.windows.net` and in `http://127.0.0.1:10000/acme`.
fn account_in(endpoint: &str) -> Option<String> {
    let url = Url::parse(endpoint).ok()?;
    let in_path = url.path_segments()?.next().filter(|part| !part.is_empty());
    in_path.or_else(|| url.host_str()?.split('.').next()).map(str::to_owned)
}
