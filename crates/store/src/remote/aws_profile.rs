//! The profiles in `~/.aws`, which object_store does not read.

use std::fs;

use trainio_core::{Error, ErrorKind, Result};

use super::address::Scheme;
use super::options::{Values, translate};

const READ: [&str; 5] =
    ["aws_access_key_id", "aws_secret_access_key", "aws_session_token", "region", "endpoint_url"];
/// Ways to get keys that take AWS's own tools.
const NOT_READ: [&str; 4] = ["role_arn", "credential_process", "sso_session", "sso_start_url"];

/// The keys, region and endpoint of a profile. The default one need not exist.
pub(super) fn read(name: Option<&str>, variables: &Values, needs_keys: bool) -> Result<Values> {
    let text = |variable: &str, file: &str| {
        let in_home = || Some(format!("{}/.aws/{file}", variables.get("HOME")?));
        fs::read_to_string(variables.get(variable).cloned().or_else(in_home)?).ok()
    };
    let profile = name.unwrap_or("default");
    let config = text("AWS_CONFIG_FILE", "config").unwrap_or_default();
    let credentials = text("AWS_SHARED_CREDENTIALS_FILE", "credentials").unwrap_or_default();
    let fields: Vec<_> = section(&config, profile).chain(section(&credentials, profile)).collect();

    let refused =
        |cause: String| Error::new(ErrorKind::Io, format!("the AWS profile `{profile}` {cause}"));
    if name.is_some() && fields.is_empty() {
        return Err(refused("does not exist".into())
            .with_hint("profiles are in ~/.aws/credentials and ~/.aws/config"));
    }
    if let Some((key, _)) = fields.iter().find(|(key, _)| needs_keys && NOT_READ.contains(key)) {
        return Err(refused(format!("uses `{key}`, and trainio reads only keys")).with_hint(
            "put its keys in variables with `aws configure export-credentials --format env`",
        ));
    }
    let wanted = fields.into_iter().filter(|(key, _)| READ.contains(key));
    Ok(wanted.filter_map(|(key, it)| translate(Scheme::S3, key, &it.into())).flatten().collect())
}

fn section<'a>(text: &'a str, profile: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
    let mut is_inside = false;
    text.lines().map(str::trim).filter_map(move |line| {
        if let Some((title, _)) = line.strip_prefix('[').and_then(|it| it.split_once(']')) {
            is_inside = title.strip_prefix("profile ").unwrap_or(title).trim() == profile;
        }
        let (key, value) = line.split_once('=').filter(|_| is_inside)?;
        Some((key.trim(), value.trim()))
    })
}
