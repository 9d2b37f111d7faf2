//! The map that holds storage options, and the names of the options that trainio reads itself.

use std::collections::BTreeMap;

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
/// The id of secrets that are kept in the [vault](super::vault).
pub(super) const CREDENTIALS_ID: &str = "credentials_id";
/// Set on options that were resolved for a worker, whose own environment must not change them.
pub(super) const IS_COMPLETE: &str = "is_complete";
/// The names of the settings that an AWS profile gave, which do not apply to another profile.
pub(super) const FROM_PROFILE: &str = "from_profile";
/// The prefix of an option that is an HTTP header.
pub(super) const HEADER: &str = "header:";

pub(super) const ADDRESSING_STYLE: &str = "aws_addressing_style";
pub(super) const USE_FIPS: &str = "aws_use_fips_endpoint";
pub(super) const USE_DUALSTACK: &str = "aws_use_dualstack_endpoint";
pub(super) const USE_ACCELERATE: &str = "aws_use_accelerate_endpoint";
pub(super) const EXTERNAL_ID: &str = "aws_external_id";
pub(super) const CONTAINER_TOKEN: &str = "aws_container_authorization_token";
/// Holds the AWS keys that a driver fetched for its workers, as an `aws::Loan` in JSON.
pub(super) const LOAN: &str = "aws_lent_keys";

pub(super) fn is_on(values: &Values, name: &str) -> bool {
    values.get(name).is_some_and(|value| is_true(value))
}

pub(super) fn is_true(value: &str) -> bool {
    ["1", "true", "yes", "on"].contains(&&*value.to_ascii_lowercase())
}
