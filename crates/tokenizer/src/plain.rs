//! Ranges of a text in which added tokens are ordinary text.

use std::ops::Range;

use trainio_core::{Error, Result};

use crate::definition::{Definition, Model, byte_token};

/// Whether `range` shares a byte with one of the sorted `ranges`.
pub(crate) fn overlaps(ranges: &[Range<usize>], range: Range<usize>) -> bool {
    let mut later = ranges[ranges.partition_point(|it| it.end <= range.start)..].iter();
    later.find(|it| !it.is_empty()).is_some_and(|it| it.start.max(range.start) < range.end)
}

/// Replaces each added token that lies in a plain range with smaller tokens.
///
/// Some models, such as T5's, have their special tokens in their own vocabulary, and so produce
/// them from ordinary text. Returns the new tokens as pairs of id and end.
pub(crate) fn without_added_tokens(
    definition: &Definition,
    text: &str,
    plain: &[Range<usize>],
    tokens: impl Iterator<Item = (u32, u32)>,
) -> Result<Vec<(u32, u32)>> {
    let (mut result, mut start) = (Vec::new(), 0);
    for (id, end) in tokens {
        let covered = text.get(start as usize..end as usize).unwrap_or_default().trim_end();
        let is_plain = |content: &&String| {
            // The token may also cover white space and dropped text that is not its own.
            let last = start as usize + covered.len();
            let own = last - content.len().min(covered.trim_start().len())..last;
            let stands_for_other_text =
                Some(id) == definition.unknown_id() && !covered.ends_with(content.as_str());
            overlaps(plain, own) && !stands_for_other_text
        };
        match definition.added.get(&id).map(|added| &added.token.content).filter(is_plain) {
            Some(content) => {
                let pieces = encode_as_text(definition, content)?.into_iter();
                result.extend(pieces.map(|(id, left)| (id, end.saturating_sub(left).max(start))));
            }
            None => result.push((id, end)),
        }
        start = end;
    }
    Ok(result)
}

/// Encodes the text of `token` greedily, with the longest tokens that are not added tokens. Returns
/// each id with the number of characters that follow it.
fn encode_as_text(definition: &Definition, token: &str) -> Result<Vec<(u32, u32)>> {
    let (prefix, has_bytes) = match &definition.model {
        Model::Bpe(model) => (model.prefix.as_str(), model.byte_fallback),
        Model::Unigram(model) => ("", model.byte_fallback),
        Model::WordPiece { prefix, .. } => (prefix.as_str(), false),
        Model::WordLevel { .. } => ("", false),
    };
    let (vocabulary, mut pieces, mut rest) = (&definition.vocabulary, Vec::new(), token);
    while let Some(first) = rest.chars().next() {
        let prefix = if pieces.is_empty() { "" } else { prefix };
        let ordinary = |len: usize| {
            let id = vocabulary.id(&format!("{prefix}{}", rest.get(..len)?))?;
            (!definition.added.contains_key(&id)).then(|| (vec![id], len))
        };
        let in_bytes = || -> Option<Vec<u32>> {
            let bytes = rest.bytes().take(first.len_utf8());
            bytes.map(|byte| vocabulary.id(&byte_token(byte)).filter(|_| has_bytes)).collect()
        };
        let fallback = || in_bytes().or_else(|| Some(vec![definition.unknown_id()?]));
        let longest = (1..=rest.len()).rev().find_map(ordinary);
        let (ids, len) =
            longest.or_else(|| Some((fallback()?, first.len_utf8()))).ok_or_else(|| {
                Error::bad_row(format!("the tokenizer cannot encode `{token}` as ordinary text"))
            })?;
        rest = &rest[len..];
        pieces.extend(ids.into_iter().map(|id| (id, rest.chars().count() as u32)));
    }
    Ok(pieces)
}
