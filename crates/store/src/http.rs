//! What the clients of the Hub and of web servers share.

use std::error::Error;
use std::iter;

use reqwest::header::LOCATION;
use reqwest::redirect::Policy;
use reqwest::{Client, Response, Url};
use trainio_core::VERSION;

pub const MAX_REDIRECTS: usize = 10;

/// A client that follows no redirect: reqwest would take a header such as `X-Api-Key` along to
/// whichever server is named next.
pub fn client() -> reqwest::Result<Client> {
    Client::builder().user_agent(format!("trainio/{VERSION}")).redirect(Policy::none()).build()
}

/// Where the answer to a request for `url` says to ask instead, if it does.
pub fn redirection(url: &Url, response: &Response) -> Option<Url> {
    let is_moved = matches!(response.status().as_u16(), 301..=303 | 307 | 308);
    let next = response.headers().get(LOCATION).filter(|_| is_moved)?;
    url.join(&String::from_utf8_lossy(next.as_bytes())).ok()
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub fn causes<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    iter::successors(Some(error), |&error| error.source())
}

/// The deepest cause. The outer ones quote URLs, which may be signed.
pub fn innermost(error: &(dyn Error + 'static)) -> String {
    causes(error).last().unwrap_or(error).to_string()
}
