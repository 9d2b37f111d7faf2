//! What the clients of the Hub and of web servers share.

use std::error::Error;
use std::iter;

use reqwest::header::LOCATION;
use reqwest::redirect::Policy;
use reqwest::{Client, Response, Url};
use trainio_core::VERSION;

pub(crate) const MAX_REDIRECTS: usize = 10;

/// A client that does not follow redirects, because reqwest would send a header such as `X-Api-Key`
/// to whichever server a redirect names.
pub(crate) fn client() -> reqwest::Result<Client> {
    Client::builder().user_agent(format!("trainio/{VERSION}")).redirect(Policy::none()).build()
}

/// The URL that `response`, the answer to a request for `url`, redirects to, if any.
pub(crate) fn redirection(url: &Url, response: &Response) -> Option<Url> {
    let is_moved = matches!(response.status().as_u16(), 301..=303 | 307 | 308);
    let next = response.headers().get(LOCATION).filter(|_| is_moved)?;
    url.join(&String::from_utf8_lossy(next.as_bytes())).ok()
}

pub(crate) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub(crate) fn causes<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    iter::successors(Some(error), |&error| error.source())
}

/// The message of the root cause. The outer errors quote URLs, which may be signed.
pub(crate) fn innermost(error: &(dyn Error + 'static)) -> String {
    causes(error).last().unwrap_or(error).to_string()
}
