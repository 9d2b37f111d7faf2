//! Plain HTTP. object_store's client would need WebDAV and a length on every answer.

use std::ops::Range;
use std::path::Path;

use futures::{StreamExt, TryStreamExt};
use reqwest::header::{CONTENT_RANGE, ETAG, LAST_MODIFIED, RANGE};
use reqwest::{Client, Url};
use trainio_core::{Error, ErrorKind, Result, VERSION};

use super::Address;
use super::failure::{Attempt, Failure};
use super::link::Answer;
use super::options::{HEADER, PASSWORD, QUERY, USER};

pub(super) fn client() -> Result<Client> {
    // A referer would tell the next server the signed query.
    let client = Client::builder().user_agent(format!("trainio/{VERSION}")).referer(false).build();
    client.map_err(|cause| Error::new(ErrorKind::Io, format!("cannot set up HTTP: {cause}")))
}

pub(super) async fn get(
    client: &Client,
    (address, path): (&Address, &Path),
    range: Option<Range<u64>>,
) -> Attempt<Answer> {
    let option = |name| address.options.get(name).map(String::as_str);
    let mut url =
        Url::parse(&address.shown(path)).map_err(|it| Failure::Refused(it.to_string()))?;
    url.set_query(option(QUERY));
    // Both fail only for a URL without a host.
    let _ =
        (url.set_username(option(USER).unwrap_or_default()), url.set_password(option(PASSWORD)));
    let mut request = client.get(url);
    for (name, value) in &address.options {
        if let Some(name) = name.strip_prefix(HEADER) {
            request = request.header(name, value);
        }
    }
    if let Some(Range { start, end }) = range {
        request = request.header(RANGE, format!("bytes={start}-{}", end - 1));
    }
    let response = request.send().await?;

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
