//! Plain HTTP. object_store's client would need WebDAV and a length on every answer.

use std::ops::Range;
use std::path::Path;

use futures::{StreamExt, TryStreamExt};
use reqwest::header::{CONTENT_RANGE, ETAG, LAST_MODIFIED, RANGE};
use reqwest::{Client, Response, Url};
use trainio_core::{Error, ErrorKind, Result};

use super::Address;
use super::answer::Answer;
use super::failure::{Attempt, Failure};
use super::values::{HEADER, PASSWORD, QUERY, USER};
use crate::http::{self, MAX_REDIRECTS};

pub(super) fn client() -> Result<Client> {
    http::client().map_err(|it| Error::new(ErrorKind::Io, format!("cannot set up HTTP: {it}")))
}

/// Follows redirects. The user's password and headers go only to the server that the user named.
async fn send(
    client: &Client,
    (address, path): (&Address, &Path),
    range: Option<&Range<u64>>,
) -> Attempt<Response> {
    let options = address.usable_options().map_err(|it| Failure::Refused(it.message().into()))?;
    let option = |name| options.get(name).map(String::as_str);
    let mut url =
        Url::parse(&address.shown(path)).map_err(|it| Failure::Refused(it.to_string()))?;
    url.set_query(option(QUERY));
    let named = url.origin();
    for _ in 0..=MAX_REDIRECTS {
        let mut target = url.clone();
        let is_named = url.origin() == named;
        if is_named {
            // These two calls fail only for a URL without a host.
            let _ = target.set_username(option(USER).unwrap_or_default());
            let _ = target.set_password(option(PASSWORD));
        }
        let mut request = client.get(target);
        for (name, value) in options.iter().filter(|_| is_named) {
            if let Some(name) = name.strip_prefix(HEADER) {
                request = request.header(name, value);
            }
        }
        if let Some(Range { start, end }) = range {
            request = request.header(RANGE, format!("bytes={start}-{}", end - 1));
        }
        let response = request.send().await?;
        let Some(next) = http::redirection(&url, &response) else { return Ok(response) };
        url = next;
    }
    Err(Failure::Refused("too many redirects".into()))
}

pub(super) async fn get(
    client: &Client,
    place: (&Address, &Path),
    range: Option<Range<u64>>,
) -> Attempt<Answer> {
    let response = send(client, place, range.as_ref()).await?;
    let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
    let (num_bytes, range) = match (response.status().as_u16(), range) {
        (200 | 203, _) => (response.content_length(), None),
        (206, Some(Range { start, end })) => {
            let wrong =
                || Failure::Refused("the server sent another range than was asked for".into());
            let (sent, num_bytes) =
                header(CONTENT_RANGE).and_then(content_range).ok_or_else(wrong)?;
            if sent != (start..end.min(num_bytes)) {
                return Err(wrong());
            }
            (Some(num_bytes), Some(sent))
        }
        (status, _) => return Err(Failure::Answered(status, None)),
    };
    let version = header(ETAG).or_else(|| header(LAST_MODIFIED)).map(str::to_owned);
    let body = response.bytes_stream().map_err(Failure::from).boxed();
    Ok(Answer { num_bytes, version, range, body })
}

fn content_range(header: &str) -> Option<(Range<u64>, u64)> {
    let (range, num_bytes) = header.trim().strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    let range = first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?;
    Some((range, num_bytes.parse().ok()?)).filter(|(range, _)| !range.is_empty())
}
