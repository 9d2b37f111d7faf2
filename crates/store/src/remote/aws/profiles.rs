//! The profiles in `~/.aws`, and the identity that one of them leads to.

use std::cell::RefCell;
use std::rc::Rc;
use std::{fs, io};

use aws_config::profile::{Profile, ProfileSet};
use aws_runtime::env_config::file::{EnvConfigFileKind, EnvConfigFiles};
use aws_runtime::env_config::property::PropertiesKey;
use aws_types::os_shim_internal::{Env, Fs};
use futures::FutureExt;
use trainio_core::display::excerpt;
use trainio_core::{Error, Result};

use super::{
    Identity, KEY_ID, KeySource, ROLE_ARN, Role, SESSION_NAME, TOKEN_FILE, container_in,
    instance_in, keys_in, service,
};
use crate::http::innermost;
use crate::remote::credentials::refusal;
use crate::remote::scheme::Scheme;
use crate::remote::values::{Values, is_on};
use crate::remote::variables::from_variables;

thread_local! {
    /// The files are read for each request, but parsed only when they have changed.
    static LAST: RefCell<Rc<Files>> = RefCell::default();
}

#[derive(Default)]
struct Files {
    /// The config file and the credentials file.
    texts: [String; 2],
    merged: ProfileSet,
    of_credentials_file: ProfileSet,
}

/// All profiles, and the name of the one in use.
#[derive(Default)]
pub(super) struct Profiles {
    files: Rc<Files>,
    pub name: String,
}

impl Profiles {
    /// Reads the config and credentials files. It fails if `name` is given and there is no such
    /// profile.
    pub(super) fn read(name: Option<&str>, variables: &Values) -> Result<Self> {
        let paths = [("AWS_CONFIG_FILE", "config"), ("AWS_SHARED_CREDENTIALS_FILE", "credentials")]
            .map(|(variable, file)| {
                let path = variables.get(variable).cloned().unwrap_or(format!("~/.aws/{file}"));
                match path.strip_prefix("~/") {
                    Some(rest) => variables.get("HOME").map(|home| format!("{home}/{rest}")),
                    None => Some(path),
                }
                .unwrap_or_default()
            });
        let texts = [read_file(&paths[0])?, read_file(&paths[1])?];
        let mut files = LAST.with_borrow(Rc::clone);
        if files.texts != texts {
            let config = (EnvConfigFileKind::Config, &*texts[0]);
            let credentials = (EnvConfigFileKind::Credentials, &*texts[1]);
            let of_credentials_file = parse(&[credentials], &paths[1])?;
            let merged = parse(&[config, credentials], &paths[0])?;
            files = Rc::new(Files { texts, merged, of_credentials_file });
            LAST.set(files.clone());
        }
        let profiles = Self { files, name: name.unwrap_or("default").to_owned() };
        if name.is_some() {
            profiles.named(&profiles.name)?;
        }
        profiles.check_services()?;
        Ok(profiles)
    }

    fn named(&self, name: &str) -> Result<&Profile> {
        self.files.merged.get_profile(name).ok_or_else(|| {
            fault(name, "does not exist").with_hint(
                "a profile is `[profile NAME]` in ~/.aws/config, or `[NAME]` in ~/.aws/credentials",
            )
        })
    }

    /// A setting of the profile in use.
    pub(super) fn get(&self, name: &str) -> Option<&str> {
        field(self.files.merged.get_profile(&self.name)?, name)
    }

    /// One of the indented settings under its `s3 =`.
    pub(super) fn of_s3(&self, name: &str) -> Option<&str> {
        let mut pairs = self.get("s3")?.lines().filter_map(|line| line.split_once('='));
        pairs.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
    }

    /// The endpoint of a service. The first of these is used: the one in the `[services]` section,
    /// the one under `s3 =` (which the CLI's endpoint plugin reads), and the profile's
    /// `endpoint_url`.
    pub(super) fn endpoint(&self, service: &str) -> Option<&str> {
        let own = self.get("services").and_then(|section| {
            let key = PropertiesKey::builder().section_key("services").section_name(section);
            let key = key.property_name(service).sub_property_name("endpoint_url").build().ok()?;
            self.files.merged.other_sections().get(&key)
        });
        let of_plugin = self.of_s3("endpoint_url").filter(|_| service == "s3");
        own.map(String::as_str).or(of_plugin).or(self.get("endpoint_url"))
    }

    fn check_services(&self) -> Result<()> {
        let Some(section) = self.get("services") else { return Ok(()) };
        let is_title = |line: &str| {
            let title = line.trim().strip_prefix('[').and_then(|it| it.split_once(']'));
            title.is_some_and(|(title, _)| title.split_whitespace().eq(["services", section]))
        };
        if self.files.texts[0].lines().any(is_title) {
            return Ok(());
        }
        Err(fault(
            &self.name,
            &format!("names `[services {}]`, which does not exist", excerpt(section)),
        ))
    }

    pub(super) fn assumes_role(&self) -> bool {
        self.get("role_arn").is_some() && self.get("web_identity_token_file").is_none()
    }

    /// `None` if the profile in use has no credentials.
    pub(super) fn identity(&self, values: &Values, variables: &Values) -> Result<Option<Identity>> {
        let Ok(mut profile) = self.named(&self.name) else { return Ok(None) };
        let (mut roles, mut seen) = (Vec::new(), Vec::new());
        let source = loop {
            let (name, get) = (profile.name(), |key| field(profile, key));
            // A source profile's static keys take precedence over its own role.
            let has_source_keys = !seen.is_empty() && get(KEY_ID).is_some();
            let arn = get("role_arn").filter(|_| get("web_identity_token_file").is_none());
            let Some(arn) = arn.filter(|_| !has_source_keys) else {
                match self.source_of(profile)? {
                    None if !seen.is_empty() => return Err(fault(name, "has no credentials")),
                    source => break source,
                }
            };
            if seen.contains(&name) {
                return Err(fault(name, "is its own `source_profile`, directly or through others"));
            }
            seen.push(name);
            roles.insert(0, role_of(profile, arn)?);
            match (get("source_profile"), get("credential_source")) {
                (Some(next), None) => profile = self.named(next)?,
                (None, Some(kind)) => break Some(named_source(name, kind, values, variables)?),
                _ => {
                    let cause =
                        "has a role, and needs one of `source_profile` and `credential_source`";
                    return Err(fault(name, cause));
                }
            }
        };
        Ok(source.map(|source| Identity { source, roles }))
    }

    fn source_of(&self, profile: &Profile) -> Result<Option<KeySource>> {
        let (name, get) = (profile.name(), |key| field(profile, key));
        let keys_of = |profile: &Profile| {
            let keys = keys_in(|key| field(profile, key));
            keys.map_err(|error| error.at(format!("the AWS profile `{name}`")))
        };
        if get("web_identity_token_file").is_some() {
            get("role_arn").ok_or_else(|| fault(name, "has a web identity but no `role_arn`"))?;
            let names = [TOKEN_FILE, ROLE_ARN, SESSION_NAME];
            let found = names.map(|it| Some((it.to_owned(), get(&it["aws_".len()..])?.to_owned())));
            return Ok(Some(service(&found.into_iter().flatten().collect(), &names)));
        }
        if get("sso_account_id").or(get("sso_role_name")).is_some() {
            return self.sso_of(profile).map(Some);
        }
        let in_credentials_file = self.files.of_credentials_file.get_profile(name);
        if in_credentials_file.is_none_or(|it| field(it, KEY_ID).is_none()) {
            if get("login_session").is_some() {
                return Err(unsupported(name, "login_session"));
            } else if let Some(command) = get("credential_process") {
                return Ok(Some(KeySource::Process(command.to_owned())));
            }
        }
        match keys_of(profile)? {
            None if get("sso_session").or(get("sso_start_url")).is_some() => {
                self.sso_of(profile).map(Some)
            }
            keys => Ok(keys.map(KeySource::Keys)),
        }
    }

    fn sso_of(&self, profile: &Profile) -> Result<KeySource> {
        let name = profile.name();
        let session_name = field(profile, "sso_session");
        let session = session_name.map(|title| {
            let cause = format!("names `[sso-session {}]`, which does not exist", excerpt(title));
            self.files.merged.sso_session(title).ok_or_else(|| fault(name, &cause))
        });
        let session = session.transpose()?;
        let line = |key: &str| match (field(profile, key), session.and_then(|it| it.get(key))) {
            (Some(own), Some(shared)) if own != shared => {
                Err(fault(name, &format!("and its `sso_session` differ in `{key}`")))
            }
            (Some(value), _) | (_, Some(value)) if !value.contains('\n') => {
                Ok(format!("{key} = {value}\n"))
            }
            _ => Err(fault(name, &format!("uses SSO, and needs `{key}`"))),
        };
        let mut text = format!("[default]\n{}{}", line("sso_account_id")?, line("sso_role_name")?);
        text.extend(session_name.map(|it| format!("sso_session = {it}\n[sso-session {it}]\n")));
        Ok(KeySource::Sso(text + &line("sso_region")? + &line("sso_start_url")?))
    }
}

fn field<'a>(profile: &'a Profile, name: &str) -> Option<&'a str> {
    profile.get(name).filter(|value| !value.is_empty())
}

fn role_of(profile: &Profile, arn: &str) -> Result<Role> {
    let get = |key| field(profile, key).map(str::to_owned);
    if get("mfa_serial").is_some() {
        return Err(unsupported(profile.name(), "mfa_serial"));
    }
    let seconds = get("duration_seconds").map(|text| text.parse()).transpose();
    Ok(Role {
        arn: arn.to_owned(),
        session_name: get("role_session_name"),
        external_id: get("external_id"),
        seconds: seconds
            .map_err(|_| fault(profile.name(), "has no number in `duration_seconds`"))?,
    })
}

/// What `credential_source = kind` stands for.
fn named_source(
    profile: &str,
    kind: &str,
    values: &Values,
    variables: &Values,
) -> Result<KeySource> {
    let set = from_variables(Scheme::S3, variables)?;
    let (source, lack) = match &*kind.to_ascii_lowercase() {
        "environment" => {
            let keys = keys_in(|name| set.get(name).map(String::as_str))?;
            (keys.map(KeySource::Keys), "AWS_ACCESS_KEY_ID is not set")
        }
        "ecscontainer" => (container_in(&set), "AWS_CONTAINER_CREDENTIALS_FULL_URI is not set"),
        "ec2instancemetadata" => {
            let is_allowed = !is_on(variables, "AWS_EC2_METADATA_DISABLED");
            (is_allowed.then(|| instance_in(values)), "AWS_EC2_METADATA_DISABLED is set")
        }
        _ => (None, "there is no such `credential_source`"),
    };
    let kind = excerpt(kind);
    source.ok_or_else(|| fault(profile, &format!("takes its keys from `{kind}`, but {lack}")))
}

fn fault(profile: &str, cause: &str) -> Error {
    refusal(format!("the AWS profile `{}` {cause}", excerpt(profile)))
}

fn unsupported(profile: &str, key: &str) -> Error {
    fault(profile, &format!("uses `{key}`, which takes the AWS CLI")).with_hint(
        "use a second profile with `credential_process = aws configure export-credentials \
         --profile NAME`",
    )
}

/// Empty if there is no such file. One that is there and cannot be read is an error.
fn read_file(path: &str) -> Result<String> {
    use io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};
    match fs::read(path) {
        Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
        Err(cause) if matches!(cause.kind(), NotFound | NotADirectory) => Ok(String::new()),
        // In a container, `HOME` is often another user's folder, which cannot be searched.
        Err(cause) if cause.kind() == PermissionDenied && fs::metadata(path).is_err() => {
            Ok(String::new())
        }
        Err(cause) => Err(Error::io("read", path, cause)),
    }
}

/// `path` is the file to blame for a mistake.
fn parse(files: &[(EnvConfigFileKind, &str)], path: &str) -> Result<ProfileSet> {
    let add = |all: aws_runtime::env_config::file::Builder, &(kind, text): &(_, &str)| {
        all.with_contents(kind, without_indents(text))
    };
    let files = files.iter().fold(EnvConfigFiles::builder(), add).build();
    let (no_files, no_variables) = (Fs::from_slice(&[]), Env::from_slice(&[]));
    // The future is ready at once, because the files have been read already.
    match aws_config::profile::load(&no_files, &no_variables, &files, None).now_or_never() {
        Some(Ok(profiles)) => Ok(profiles),
        failed => {
            let cause = failed.and_then(Result::err).map(|it| innermost(&it)).unwrap_or_default();
            let cause = cause.trim_start_matches("error parsing").split_whitespace();
            Err(refusal(format!("`{path}` has a mistake {}", cause.collect::<Vec<_>>().join(" "))))
        }
    }
}

/// Removes the indents that the AWS CLI allows on comments and settings, which aws-config would
/// read as continued values. A line continues a setting only if it is indented further than that
/// setting.
fn without_indents(text: &str) -> String {
    let (mut plain, mut depth) = (String::new(), None);
    for line in text.trim_start_matches(trainio_core::text::BOM).lines() {
        let content = line.trim_start();
        let indent = line.len() - content.len();
        if content.is_empty() || content.starts_with(['#', ';']) {
            // The line stays, empty, so that an error names the right line.
        } else if depth.is_some_and(|depth| indent > depth) {
            plain.push_str(line);
        } else {
            depth = (!content.starts_with('[')).then_some(indent);
            plain.push_str(content);
        }
        plain.push('\n');
    }
    plain
}
