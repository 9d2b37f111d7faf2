//! What AWS's variables and profiles say about the server and the identity.
//!
//! aws-config parses the files and talks to SSO, STS and the container and instance services. The
//! choice among them is made here, in the AWS CLI's order, because aws-config's own chain ends at
//! the metadata service, and moves on to the next identity when one is incomplete.

mod endpoint;
mod fetch;
mod profiles;
mod renewal;

use std::time::Duration;

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result};

pub(super) use endpoint::bucket_endpoint;
use profiles::Profiles;
pub(super) use renewal::RenewingKeys;

use super::credentials::{is_credential, names_identity, refusal};
use super::values::{
    CONTAINER_TOKEN, EXTERNAL_ID, FROM_PROFILE, INSTANCE_ROLE, IS_COMPLETE, LOAN, PROFILE, Values,
    is_on,
};
use crate::Fingerprint;

pub(super) const ENDPOINT: &str = "aws_endpoint";
pub(super) const REGION: &str = "aws_region";
pub(super) const DEFAULT_REGION: &str = "us-east-1";

const KEY_ID: &str = "aws_access_key_id";
const SECRET_KEY: &str = "aws_secret_access_key";
const SESSION_TOKEN: &str = "aws_session_token";
const ROLE_ARN: &str = "aws_role_arn";
const SESSION_NAME: &str = "aws_role_session_name";
const TOKEN_FILE: &str = "aws_web_identity_token_file";
const METADATA_ENDPOINT: &str = "aws_metadata_endpoint";
const CONTAINER: [&str; 4] = [
    "aws_container_credentials_relative_uri",
    "aws_container_credentials_full_uri",
    "aws_container_authorization_token_file",
    CONTAINER_TOKEN,
];

/// The credentials that sign a request.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Keys {
    id: String,
    secret: String,
    token: Option<String>,
    /// In seconds since 1970.
    expiry: Option<u64>,
}

/// Where the keys come from, before any role is assumed.
#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
enum KeySource {
    Keys(Keys),
    /// The command of `credential_process`.
    Process(String),
    /// A config file whose default profile has only the SSO settings.
    Sso(String),
    /// The variables that name a web identity, or a container's or an instance's service.
    Service(Values),
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
struct Role {
    arn: String,
    session_name: Option<String>,
    external_id: Option<String>,
    seconds: Option<u64>,
}

/// A source of keys, and the roles that are then assumed in turn.
#[derive(Clone, PartialEq, Eq, Hash, Serialize)]
struct Identity {
    source: KeySource,
    roles: Vec<Role>,
}

/// How to get keys that expire, and to renew them.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct CredentialChain {
    /// `None` in a worker that cannot renew the keys that it was lent.
    identity: Option<Identity>,
    pub lent: Option<Keys>,
    /// All that aws-config sees of the environment.
    variables: Values,
    proxy: Option<String>,
    timeout: Duration,
}

/// Keys that a driver fetched for its workers.
#[derive(Serialize, Deserialize)]
pub(super) struct Loan {
    keys: Keys,
    /// The driver's options. A worker uses them to renew the keys, if they resolve to the same
    /// identity there.
    pub options: Values,
    identity: String,
}

/// Completes `values`, which are the variables overridden by `options`. Static keys are put in
/// `values`. For keys that expire, this returns the chain that fetches them.
pub(super) fn resolve(
    values: &mut Values,
    options: &Values,
    variables: &Values,
    timeout: Duration,
) -> Result<Option<CredentialChain>> {
    let in_variables = ["AWS_PROFILE", "AWS_DEFAULT_PROFILE"].map(|name| variables.get(name));
    let name = values.remove(PROFILE).or(in_variables.into_iter().flatten().next().cloned());
    let is_identified =
        has_keys(values) || names_identity(options) || is_on(values, "aws_skip_signature");
    let needs_no_profile =
        is_identified && values.contains_key(ENDPOINT) && !options.contains_key(PROFILE);
    let profiles = match values.contains_key(IS_COMPLETE) {
        true => Profiles::default(),
        false => match Profiles::read(name.as_deref(), variables) {
            Err(_) if needs_no_profile => Profiles::default(),
            other => other?,
        },
    };
    let services = endpoint::add_servers(values, options, variables, &profiles)?;
    if is_on(values, "aws_skip_signature") {
        return Ok(None);
    }

    // AWS's tools read the variable for a role only together with a web identity.
    if !values.contains_key(TOKEN_FILE) && !options.contains_key(ROLE_ARN) {
        values.remove(ROLE_ARN);
    }
    let role = values.get(ROLE_ARN).filter(|_| !values.contains_key(TOKEN_FILE)).map(|arn| Role {
        arn: arn.clone(),
        session_name: values.get(SESSION_NAME).cloned(),
        external_id: values.get(EXTERNAL_ID).cloned(),
        seconds: None,
    });
    let skips_profile = has_keys(values)
        || names_identity(options) && !options.contains_key(PROFILE)
        || is_on(options, INSTANCE_ROLE)
        || is_on(values, INSTANCE_ROLE) && name.is_none()
        || values.contains_key(TOKEN_FILE) && !profiles.assumes_role();
    let of_profile = if skips_profile { None } else { profiles.identity(values, variables)? };
    if of_profile.is_some() {
        values.retain(|name, _| !is_credential(name) || role.is_some() && name == ROLE_ARN);
        values.insert(PROFILE.into(), profiles.name.clone());
    }
    let identity = match of_profile {
        Some(identity) => Some(identity),
        None => source_in(values, role.is_some())?.map(|source| Identity { source, roles: vec![] }),
    };
    let Some(mut identity) = identity else { return Ok(None) };
    identity.roles.extend(role);
    if let (KeySource::Keys(keys), []) = (&identity.source, &identity.roles[..]) {
        values.retain(|name, _| !is_credential(name));
        values.extend([(KEY_ID.into(), keys.id.clone()), (SECRET_KEY.into(), keys.secret.clone())]);
        values.extend(keys.token.clone().map(|token| (SESSION_TOKEN.to_owned(), token)));
        return Ok(None);
    }
    let proxy = values.get("proxy_url").cloned();
    Ok(Some(CredentialChain {
        identity: Some(identity),
        lent: None,
        variables: services,
        proxy,
        timeout,
    }))
}

fn has_keys(values: &Values) -> bool {
    values.contains_key(KEY_ID) || values.contains_key(SECRET_KEY)
}

/// The source of keys that options and variables name. Instance credentials are left to
/// object_store, unless they only serve to assume a role.
fn source_in(values: &Values, has_role: bool) -> Result<Option<KeySource>> {
    if let Some(keys) = keys_in(|name| values.get(name).map(String::as_str))? {
        return Ok(Some(KeySource::Keys(keys)));
    }
    if values.contains_key(TOKEN_FILE) {
        if !values.contains_key(ROLE_ARN) {
            return Err(Error::usage("a web identity token file is given without a role")
                .with_hint("set AWS_ROLE_ARN or the option `role_arn`"));
        }
        return Ok(Some(service(values, &[TOKEN_FILE, ROLE_ARN, SESSION_NAME])));
    }
    let is_instance = has_role && is_on(values, INSTANCE_ROLE);
    Ok(container_in(values).or_else(|| is_instance.then(|| instance_in(values))))
}

fn keys_in<'a>(get: impl Fn(&str) -> Option<&'a str>) -> Result<Option<Keys>> {
    let get = |name| get(name).filter(|value| !value.is_empty()).map(str::to_owned);
    let token = get(SESSION_TOKEN).or_else(|| get("aws_security_token"));
    match (get(KEY_ID), get(SECRET_KEY)) {
        (Some(id), Some(secret)) => Ok(Some(Keys { id, secret, token, expiry: None })),
        (None, None) => Ok(None),
        (id, _) => {
            let (given, lacking) =
                if id.is_some() { (KEY_ID, SECRET_KEY) } else { (SECRET_KEY, KEY_ID) };
            Err(refusal(format!("the credentials have `{given}` but no `{lacking}`")))
        }
    }
}

fn container_in(values: &Values) -> Option<KeySource> {
    CONTAINER[..2]
        .iter()
        .any(|name| values.contains_key(*name))
        .then(|| service(values, &CONTAINER))
}

fn instance_in(values: &Values) -> KeySource {
    let mut variables = Values::from([("AWS_EC2_METADATA_DISABLED".into(), "false".into())]);
    let endpoint = values.get(METADATA_ENDPOINT).cloned();
    variables.extend(endpoint.map(|url| ("AWS_EC2_METADATA_SERVICE_ENDPOINT".to_owned(), url)));
    KeySource::Service(variables)
}

/// The options of these names, as the variables that aws-config reads.
fn service(values: &Values, names: &[&str]) -> KeySource {
    let named =
        names.iter().filter_map(|name| Some((name.to_uppercase(), values.get(*name)?.clone())));
    KeySource::Service(named.collect())
}

impl Identity {
    fn fingerprint(&self) -> String {
        Fingerprint::of(serde_json::json!(self).to_string().as_bytes()).to_string()
    }
}

impl Loan {
    /// The loan that `values` hold, if any.
    pub(super) fn in_values(values: &Values) -> Result<Option<Self>> {
        let Some(loan) = values.get(LOAN) else { return Ok(None) };
        if values.contains_key(ROLE_ARN) {
            return Err(Error::usage("`role_arn` is set on a path whose keys were lent to it")
                .with_hint("set the role first, and then call `portable()`"));
        }
        let mut loan: Self = serde_json::from_str(loan)
            .map_err(|_| Error::usage("the keys that were sent to this process are damaged"))?;
        loan.options.remove(LOAN);
        Ok(Some(loan))
    }

    /// A chain that starts with the lent keys. `own` is what the loan's options resolve to in this
    /// process. It renews the keys only if it has the same identity as the lender's chain.
    pub(super) fn into_chain(
        self,
        own: Option<CredentialChain>,
        timeout: Duration,
    ) -> CredentialChain {
        let Self { keys, identity, .. } = self;
        let own =
            own.filter(|it| it.identity.as_ref().is_some_and(|it| it.fingerprint() == identity));
        CredentialChain { lent: Some(keys), timeout, ..own.unwrap_or_default() }
    }
}

impl CredentialChain {
    /// Replaces the credentials in `values` by a [`Loan`] of `keys`, which came from this chain.
    pub(super) fn lend(&self, keys: Keys, values: &mut Values) {
        let mut options = values.clone();
        options.retain(|name, _| name != IS_COMPLETE && name != FROM_PROFILE);
        let identity = self.identity.as_ref().map(Identity::fingerprint).unwrap_or_default();
        values.retain(|name, _| !is_credential(name));
        values.insert(LOAN.into(), serde_json::json!(Loan { keys, options, identity }).to_string());
    }
}
