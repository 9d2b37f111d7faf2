//! Takes secrets out of text that holds URLs, and passes them to workers.

use std::borrow::Cow;

use trainio_core::display::{OPTIONS_MARK, redacted};
use trainio_core::{Error, Result};

use super::address::{decode, encode};
use super::values::{CREDENTIALS_ID, Values};
use super::vault;
use crate::Location;

/// A message for [`import_secrets`] in a worker. It holds the secrets that the spelled names in
/// `text` need, or all secrets of this process if there is no text. `None` if there are none. Never
/// store or show it.
pub fn export_secrets(text: Option<&str>) -> Option<Vec<u8>> {
    let secrets = vault::export(text.map(ids_in).as_deref());
    (!secrets.is_empty()).then(|| serde_json::json!(secrets).to_string().into_bytes())
}

/// Makes the spelled names of the process that [exported](export_secrets) `message` work here.
pub fn import_secrets(message: &[u8]) -> Result<()> {
    serde_json::from_slice(message)
        .map(vault::import)
        .map_err(|_| Error::bad_input("the credentials that were sent to this process are damaged"))
}

/// The ids of the secrets of each spelled URL in `text`.
fn ids_in(text: &str) -> Vec<String> {
    let options = text.split(OPTIONS_MARK).skip(1).filter_map(|it| decode(it.split_once("://")?.0));
    options.filter_map(|mut options| options.remove(CREDENTIALS_ID)).collect()
}

/// `text` with the secrets themselves in each spelled URL.
pub(crate) fn with_secrets_inline(text: &str) -> String {
    change_options(text, |mut options| {
        vault::reveal(&mut options);
        options
    })
}

/// `text` with an id in place of the secrets of each URL in it, whether spelled or as it was typed.
pub fn without_secrets(text: &str) -> String {
    let is_end = |c: char| c.is_whitespace() || "`\"\\".contains(c);
    let respelled = |piece: &str| {
        let word = piece.strip_suffix(is_end).unwrap_or(piece);
        let lower_case = word.to_ascii_lowercase();
        let start = ["http://", "https://"].iter().filter_map(|it| lower_case.find(it)).min()?;
        let (url, shown) = (&word[start..], redacted(&word[start..]));
        (shown != url).then(|| {
            let spelled =
                Location::parse(url).map_or_else(|_| shown.into_owned(), |it| it.spelled());
            [&word[..start], &spelled, &piece[word.len()..]].concat()
        })
    };
    let pieces = text.split_inclusive(is_end);
    let text: String =
        pieces.map(|it| respelled(it).map_or(Cow::Borrowed(it), Cow::Owned)).collect();
    change_options(&text, |options| vault::conceal(&options))
}

fn change_options(text: &str, change: impl Fn(Values) -> Values) -> String {
    let changed = |piece: &str| {
        let (options, rest) = piece.split_once("://")?;
        Some(format!("{}://{rest}", encode(&change(decode(options)?))))
    };
    let mut pieces = text.split(OPTIONS_MARK);
    let start = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(start, |text, it| text + OPTIONS_MARK + changed(it).as_deref().unwrap_or(it))
}
