//! Fetches AWS keys once, from a service through aws-config or from a command.

use std::collections::HashMap;
use std::net::IpAddr;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aws_config::retry::RetryConfig;
use aws_config::sts::AssumeRoleProvider;
use aws_config::{BehaviorVersion, SdkConfig};
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_runtime::env_config::file::{EnvConfigFileKind, EnvConfigFiles};
use aws_smithy_runtime_api::client::http::{
    HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::DateTime;
use aws_smithy_types::body::SdkBody;
use aws_smithy_types::date_time::Format;
use reqwest::redirect::Policy;
use reqwest::{Client, Proxy, Url};
use serde::Deserialize;
use trainio_core::display::excerpt;

use super::{CredentialChain, Identity, KeySource, Keys};
use crate::http::causes;
use crate::remote::failure::{Attempt, Failure, error_code};
use crate::remote::task::lock;

pub(super) async fn fetch(chain: CredentialChain) -> Attempt<Keys> {
    let Some(Identity { source, roles }) = &chain.identity else {
        return Err(refused("the keys that were sent to this process have expired"));
    };
    let http =
        Http { proxy: chain.proxy.clone(), timeout: chain.timeout, last_failure: Arc::default() };
    let config = configure(&chain, source, http.clone()).await;
    let mut keys = match source {
        KeySource::Keys(keys) => keys.clone(),
        KeySource::Process(command) => {
            let command = command.clone();
            let ran = tokio::task::spawn_blocking(move || run(&command)).await;
            ran.map_err(|cause| refused(cause.to_string()))??
        }
        KeySource::Sso(_) | KeySource::Service(_) => {
            let provider = config.credentials_provider();
            http.ask(&provider.ok_or_else(|| refused("aws-config has no provider"))?).await?
        }
    };
    for role in roles {
        let mut builder = AssumeRoleProvider::builder(&role.arn).configure(&config);
        if let Some(name) = &role.session_name {
            builder = builder.session_name(name);
        }
        if let Some(id) = &role.external_id {
            builder = builder.external_id(id);
        }
        if let Some(seconds) = role.seconds {
            builder = builder.session_length(Duration::from_secs(seconds));
        }
        let Keys { id, secret, token, .. } = keys.checked()?;
        let base = Credentials::new(id, secret, token, None, "trainio");
        keys = http.ask(&builder.build_from_provider(base).await).await?;
    }
    keys.checked()
}

/// Configures aws-config with only `source`, so that it cannot fall back on another.
async fn configure(chain: &CredentialChain, source: &KeySource, http: Http) -> SdkConfig {
    let mut variables: HashMap<_, _> = chain.variables.clone().into_iter().collect();
    if let KeySource::Service(own) = source {
        variables.extend(own.clone());
    }
    let profile = if let KeySource::Sso(text) = source { text.as_str() } else { "" };
    let connector = SharedHttpConnector::new(http);
    aws_config::defaults(BehaviorVersion::latest())
        .env(variables.into())
        .profile_files(
            EnvConfigFiles::builder().with_contents(EnvConfigFileKind::Config, profile).build(),
        )
        .retry_config(RetryConfig::disabled())
        .http_client(http_client_fn(move |_, _| connector.clone()))
        .load()
        .await
}

fn refused(cause: impl Into<String>) -> Failure {
    Failure::Refused(cause.into())
}

fn seconds_at(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

impl Keys {
    /// Rejects keys that cannot go in an HTTP header, on which object_store would panic.
    pub(super) fn checked(mut self) -> Attempt<Self> {
        self.token.take_if(|token| token.is_empty());
        let is_wrong = |part: &String| part.is_empty() || part.contains(char::is_control);
        match is_wrong(&self.id) || is_wrong(&self.secret) || self.token.iter().any(is_wrong) {
            true => Err(refused("a key is empty or has a control character")),
            false => Ok(self),
        }
    }
}

/// Runs a `credential_process`. aws-config would do it through tokio, which takes over SIGCHLD in
/// the host program and shares one pipe for it among all forked workers.
fn run(command: &str) -> Attempt<Keys> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Printed {
        version: u32,
        access_key_id: String,
        secret_access_key: String,
        session_token: Option<String>,
        expiration: Option<String>,
    }

    let output = Command::new("/bin/sh").args(["-c", command]).stdin(Stdio::null()).output();
    let output =
        output.map_err(|it| refused(format!("`credential_process` did not start: {it}")))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        let said = excerpt(said.trim().lines().last().unwrap_or_default());
        return Err(refused(format!("`credential_process` failed with {}: {said}", output.status)));
    }
    // Errors never quote the command's output, which holds secrets.
    let printed =
        serde_json::from_slice(&output.stdout).ok().filter(|it: &Printed| it.version == 1);
    let printed = printed.ok_or_else(|| {
        refused("`credential_process` did not print JSON with Version 1, AccessKeyId and SecretAccessKey")
    })?;
    let expiry =
        printed.expiration.map(|text| DateTime::from_str(&text, Format::DateTimeWithOffset));
    let expiry = expiry.transpose().map_err(|_| {
        refused("the Expiration that `credential_process` printed is not an RFC 3339 time")
    })?;
    Ok(Keys {
        id: printed.access_key_id,
        secret: printed.secret_access_key,
        token: printed.session_token,
        expiry: expiry.map(|time| time.secs().max(0).unsigned_abs()),
    })
}

/// Sends aws-config's requests with reqwest.
#[derive(Clone)]
struct Http {
    proxy: Option<String>,
    timeout: Duration,
    /// The failure of the latest request. It is reported in place of aws-config's errors, which do
    /// not say whether a retry could help, and quote whole responses.
    last_failure: Arc<Mutex<Option<Failure>>>,
}

impl std::fmt::Debug for Http {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Http").finish_non_exhaustive()
    }
}

impl Http {
    async fn ask(&self, provider: &impl ProvideCredentials) -> Attempt<Keys> {
        let got = provider.provide_credentials().await.map_err(|error| {
            let mut causes: Vec<_> = causes(&error).map(ToString::to_string).collect();
            let last = causes.split_off(causes.len().saturating_sub(2));
            lock(&self.last_failure).take().unwrap_or_else(|| refused(last.join(": ")))
        })?;
        Ok(Keys {
            id: got.access_key_id().to_owned(),
            secret: got.secret_access_key().to_owned(),
            token: got.session_token().map(str::to_owned),
            expiry: got.expiry().map(seconds_at),
        })
    }

    async fn send(&self, request: HttpRequest) -> Attempt<HttpResponse> {
        let request = request.try_into_http1x().map_err(|it| refused(it.to_string()))?;
        let request = request.map(|body| body.bytes().unwrap_or_default().to_vec());
        let request = reqwest::Request::try_from(request)?;
        let client = Client::builder().redirect(Policy::none()).timeout(self.timeout);
        let client = match &self.proxy {
            _ if is_on_this_machine(request.url()) => client.no_proxy(),
            Some(proxy) => client.proxy(Proxy::all(proxy)?),
            None => client,
        };
        let answer = client.build()?.execute(request).await?;
        let (status, headers) = (answer.status(), answer.headers().clone());
        let body = answer.bytes().await?;
        *lock(&self.last_failure) = (!status.is_success()).then(|| {
            let in_header = headers.get("x-amzn-errortype").and_then(|it| it.to_str().ok());
            let in_header = in_header.and_then(|it| it.split(':').next()).map(str::to_owned);
            Failure::Answered(
                status.as_u16(),
                error_code(&String::from_utf8_lossy(&body)).or(in_header),
            )
        });
        let mut response = HttpResponse::new(status.into(), SdkBody::from(body));
        *response.headers_mut() = headers.try_into().unwrap_or_default();
        Ok(response)
    }
}

impl HttpConnector for Http {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let http = self.clone();
        HttpConnectorFuture::new(async move {
            http.send(request).await.map_err(|failure| {
                *lock(&http.last_failure) = Some(failure.clone());
                ConnectorError::other(failure.into(), None)
            })
        })
    }
}

/// Whether `url` is local, and so must bypass any proxy. A proxy would answer with its own
/// machine's keys, and would see the container's token.
fn is_on_this_machine(url: &Url) -> bool {
    match url.host_str().unwrap_or_default().trim_matches(['[', ']']).parse() {
        Ok(IpAddr::V4(address)) => address.is_loopback() || address.is_link_local(),
        Ok(IpAddr::V6(address)) => address.is_loopback() || address.is_unique_local(),
        Err(_) => url.host_str() == Some("localhost"),
    }
}
