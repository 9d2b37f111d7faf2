//! Cancellable requests to the Hub, and the errors for its refusals.

use std::cell::Cell;
use std::pin::pin;
use std::time::{Duration, Instant};

use bytes::Bytes;
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use reqwest::header::{ACCEPT_ENCODING, RANGE};
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};
use tokio::runtime::{self, Runtime};
use trainio_core::{Error, ErrorKind, Progress, Result, interrupt};

use super::{Repository, settings};
use crate::http::{self, MAX_REDIRECTS, header};

const POLL: Duration = Duration::from_millis(50);
/// How many times in a row a rate limit is waited out, and the longest wait. The Hub counts
/// requests in windows of five minutes.
const MAX_WAITS: u32 = 5;
const MAX_WAIT: Duration = Duration::from_secs(900);

/// A client for one repository. Network failures, which are worth a retry, have the kind
/// [`ErrorKind::Io`].
pub(super) struct Client<'a> {
    pub repository: &'a Repository,
    pub progress: &'a dyn Progress,
    endpoint: Url,
    token: Option<String>,
    http: reqwest::Client,
    num_waits: Cell<u32>,
    was_denied: Cell<bool>,
    /// The runtime runs on the calling thread and ends with the client, so a later fork inherits no
    /// threads.
    runtime: Option<Runtime>,
}

impl<'a> Client<'a> {
    pub(super) fn new(repository: &'a Repository, progress: &'a dyn Progress) -> Result<Self> {
        let endpoint = Url::parse(&format!("{}/", settings::endpoint()))
            .map_err(|cause| Error::usage(format!("HF_ENDPOINT is not a URL: {cause}")))?;
        let runtime = runtime::Builder::new_current_thread().enable_all().build();
        let runtime = Some(runtime.map_err(|cause| Error::io("fetch", repository, cause))?);
        let http = http::client().map_err(|cause| {
            Error::io("fetch", repository, std::io::Error::other(describe(cause)))
        })?;
        let (token, num_waits, was_denied) = (settings::token()?, Cell::new(0), Cell::new(false));
        Ok(Self { repository, progress, endpoint, token, http, num_waits, was_denied, runtime })
    }

    /// Whether the Hub refused access to the model, which may be private to another account.
    pub(super) fn was_denied(&self) -> bool {
        self.was_denied.get()
    }

    /// Fetches a small response whole. One retry is enough, because the caller can fall back on the
    /// cache.
    pub(super) fn get(&self, path: &str) -> Result<Vec<u8>> {
        let timeout = settings::metadata_timeout();
        self.retry(2, || {
            let mut response = self.send(Method::GET, path, 0, timeout)?;
            let mut body = Vec::new();
            while let Some(chunk) = self.chunk(&mut response, timeout)? {
                body.extend_from_slice(&chunk);
            }
            Ok(body)
        })
    }

    pub(super) fn retry<T>(
        &self,
        num_tries: u32,
        mut attempt: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        for number in 1..num_tries {
            match attempt() {
                Err(error) if error.kind() == ErrorKind::Io => self.pause(POLL * (1 << number))?,
                other => return other,
            }
        }
        attempt()
    }

    pub(super) fn pause(&self, time: Duration) -> Result<()> {
        let started = Instant::now();
        while started.elapsed() < time {
            self.check_cancelled()?;
            std::thread::sleep(POLL.min(time));
        }
        Ok(())
    }

    /// Requests `path` from byte `start` on, and follows redirects. A `HEAD` stops at the redirect
    /// whose headers describe a large file, because the storage server behind it has a different
    /// ETag for the file.
    pub(super) fn send(
        &self,
        method: Method,
        path: &str,
        start: u64,
        timeout: Duration,
    ) -> Result<Response> {
        let mut url = self.endpoint.join(path).map_err(|it| self.unreachable(&it.to_string()))?;
        for _ in 0..MAX_REDIRECTS {
            let is_hub = url.origin() == self.endpoint.origin();
            let mut request = self.http.request(method.clone(), url.clone());
            request = request.header(ACCEPT_ENCODING, "identity");
            if let Some(token) = self.token.as_ref().filter(|_| is_hub) {
                request = request.bearer_auth(token);
            }
            if start > 0 {
                request = request.header(RANGE, format!("bytes={start}-"));
            }
            let response = self.send_within_limit(request, timeout)?;
            let is_described =
                method == Method::HEAD && header(&response, "x-linked-size").is_some();
            match http::redirection(&url, &response) {
                _ if response.status().is_success() => return Ok(response),
                Some(_) if is_described => return Ok(response),
                Some(next) => url = next,
                _ if is_hub => return Err(self.refusal(&response, path)),
                _ => {
                    return Err(
                        self.unreachable(&format!("its storage answers {}", response.status()))
                    );
                }
            }
        }
        Err(self.unreachable("it redirects without end"))
    }

    /// Sends the request again after each wait that the server asks for.
    fn send_within_limit(&self, request: RequestBuilder, timeout: Duration) -> Result<Response> {
        loop {
            let copy = request.try_clone().ok_or_else(|| {
                Error::usage("the Hub's token holds a character that cannot be sent")
                    .with_hint("check HF_TOKEN, or run `hf auth login` again")
            })?;
            let response = self.wait(async { copy.send().await }, timeout)?;
            let num_waits = self.num_waits.get();
            let wait = match response.status() {
                StatusCode::TOO_MANY_REQUESTS => {
                    requested_wait(&response).or(Some(Duration::from_secs(1 << num_waits)))
                }
                StatusCode::SERVICE_UNAVAILABLE => requested_wait(&response),
                _ => None,
            };
            match wait {
                Some(wait) if num_waits < MAX_WAITS && wait <= MAX_WAIT => {
                    self.num_waits.set(num_waits + 1);
                    self.pause(wait)?;
                }
                Some(wait) => {
                    let (status, seconds) = (response.status(), wait.as_secs());
                    return Err(self
                        .unreachable(&format!("it answers {status}, and asks to wait {seconds} s"))
                        .with_hint("try again later; with HF_TOKEN set, the Hub allows more"));
                }
                None => {
                    self.num_waits.set(if response.status().is_success() { 0 } else { num_waits });
                    return Ok(response);
                }
            }
        }
    }

    pub(super) fn chunk(
        &self,
        response: &mut Response,
        timeout: Duration,
    ) -> Result<Option<Bytes>> {
        self.wait(response.chunk(), timeout)
    }

    fn wait<T>(
        &self,
        work: impl Future<Output = reqwest::Result<T>>,
        timeout: Duration,
    ) -> Result<T> {
        let Some(runtime) = &self.runtime else { return Err(self.unreachable("it was closed")) };
        runtime.block_on(async {
            let (mut work, started) = (pin!(work), Instant::now());
            loop {
                if let Ok(done) = tokio::time::timeout(POLL, &mut work).await {
                    return done.map_err(|cause| self.unreachable(&describe(cause)));
                } else if started.elapsed() > timeout {
                    return Err(self.unreachable(&format!("no answer in {} s", timeout.as_secs())));
                }
                self.check_cancelled()?;
            }
        })
    }

    /// Checks for Ctrl-C directly too, because tokenizers are fetched without a `progress` that
    /// would report it.
    fn check_cancelled(&self) -> Result<()> {
        interrupt::check()?;
        self.progress.advance(0)
    }

    fn refusal(&self, response: &Response, path: &str) -> Error {
        let (Repository { id, revision, .. }, noun) = (self.repository, self.repository.noun());
        let not_found = |message| Error::new(ErrorKind::NotFound, message);
        let has_token = self.token.is_some();
        let code = header(response, "x-error-code");
        let is_denial = matches!(response.status().as_u16(), 401 | 403);
        self.was_denied.set(is_denial || matches!(code, Some("RepoNotFound" | "GatedRepo")));
        match (code, response.status()) {
            (Some("GatedRepo"), _) => not_found(format!("the Hub {noun} `{id}` is gated"))
                .with_hint(match has_token {
                    true => "accept its terms on its page, with the account that your token is of",
                    false => {
                        "accept its terms on its page, then set HF_TOKEN or run `hf auth login`"
                    }
                }),
            (Some("RevisionNotFound"), _) => {
                not_found(format!("the Hub {noun} `{id}` has no revision `{revision}`"))
            }
            (Some("EntryNotFound"), _) => {
                let name = path.rsplit('/').next().unwrap_or(path);
                not_found(format!("the Hub {noun} `{id}` has no file `{name}`"))
            }
            (None, StatusCode::UNAUTHORIZED) if has_token => {
                not_found(format!("the Hub does not accept your token for `{id}`"))
                    .with_hint("check HF_TOKEN, or run `hf auth login` again")
            }
            // Without a token, the Hub gives the same answer for a missing model and a private one.
            (Some("RepoNotFound"), _) | (_, StatusCode::UNAUTHORIZED | StatusCode::NOT_FOUND) => {
                not_found(format!("the Hub has no {noun} `{id}`"))
                    .with_hint(format!("check the name; for a private {noun}, set HF_TOKEN"))
            }
            (_, StatusCode::FORBIDDEN) => not_found(format!(
                "the Hub refuses access to `{id}`: it is gated, private or missing"
            ))
            .with_hint(format!("check the name, accept the {noun}'s terms, and set HF_TOKEN")),
            (_, status) => self.unreachable(&format!("it answers {status}")),
        }
    }

    pub(super) fn unreachable(&self, cause: &str) -> Error {
        Error::new(
            ErrorKind::Io,
            format!("cannot fetch `{}` from the Hub: {cause}", self.repository.id),
        )
        .with_hint("check the network, or give a local folder")
    }
}

impl Drop for Client<'_> {
    fn drop(&mut self) {
        // Dropping the runtime would block on a DNS lookup that hangs.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// `Retry-After` in seconds or as a date, or else the `t` of the Hub's `RateLimit: "api";r=0;t=55`.
fn requested_wait(response: &Response) -> Option<Duration> {
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let until = |text: &str| {
        let time = DateTimeParser::new().parse_timestamp(text).ok()?;
        Some(time.duration_since(Timestamp::now()).try_into().unwrap_or_default())
    };
    let retry_after =
        header(response, "retry-after").and_then(|it| seconds(it).or_else(|| until(it)));
    retry_after.or_else(|| {
        header(response, "ratelimit")?
            .split(';')
            .find_map(|it| seconds(it.trim().strip_prefix("t=")?))
    })
}

fn describe(error: reqwest::Error) -> String {
    http::innermost(&error.without_url())
}
