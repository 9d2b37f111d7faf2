//! Which options are credentials, and which combinations of them are enough to authenticate.

use trainio_core::{Error, ErrorKind};

use super::values::{CONTAINER_TOKEN, CREDENTIALS_ID, INSTANCE_ROLE, LOAN, PROFILE, Values, is_on};

/// Each entry is one way to authenticate, with all the options that it requires.
const AUTH_METHODS: &[&[&str]] = &[
    &["aws_access_key_id", "aws_secret_access_key"],
    &["aws_web_identity_token_file", "aws_role_arn"],
    &["aws_container_credentials_relative_uri"],
    &["aws_container_credentials_full_uri"],
    &[LOAN],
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
/// Options that are part of the credentials, but that no entry of [`AUTH_METHODS`] requires.
const OPTIONAL_CREDENTIALS: [&str; 6] = [
    PROFILE,
    CREDENTIALS_ID,
    "aws_session_token",
    "aws_container_authorization_token_file",
    CONTAINER_TOKEN,
    "azure_credential_type",
];
/// Boolean options. Each one that is true is enough to say how to authenticate.
const AUTH_SWITCHES: [&str; 6] = [
    INSTANCE_ROLE,
    "aws_skip_signature",
    "google_skip_signature",
    "azure_skip_signature",
    "azure_use_azure_cli",
    "azure_storage_use_emulator",
];

pub(super) fn is_credential(name: &str) -> bool {
    OPTIONAL_CREDENTIALS.contains(&name)
        || AUTH_SWITCHES.contains(&name)
        || AUTH_METHODS.iter().any(|method| method.contains(&name))
}

pub(super) fn names_identity(values: &Values) -> bool {
    let has = |name: &str| values.contains_key(name);
    has(PROFILE)
        || has("aws_secret_access_key")
        || AUTH_METHODS.iter().any(|method| has(method[0]))
        || AUTH_SWITCHES.iter().any(|name| is_on(values, name))
}

pub(super) fn has_credentials(values: &Values) -> bool {
    AUTH_METHODS.iter().any(|method| method.iter().all(|name| values.contains_key(*name)))
        || AUTH_SWITCHES.iter().any(|name| is_on(values, name))
}

/// An error for credentials that are missing or cannot be used.
pub(super) fn refusal(message: String) -> Error {
    Error::new(ErrorKind::Io, message)
}
