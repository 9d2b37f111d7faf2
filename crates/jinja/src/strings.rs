//! Python's string operations, keeping origins.

use std::rc::Rc;

use crate::arguments::{as_count, given};
use crate::origin::{Text, Tracked};
use crate::print::to_text;
use crate::{Budget, Fault, Outcome, Value};

/// Python's `str.isspace`: Unicode's white space, and the ASCII separators `\x1c` to `\x1f`.
pub fn is_space(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\x1c'..='\x1f')
}

pub(crate) fn offset_of_char(text: &str, n: usize) -> usize {
    text.char_indices().nth(n).map_or(text.len(), |(at, _)| at)
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Left,
    Right,
    Both,
}

pub(crate) fn strip<'a>(
    text: &Text<'a>,
    chars: Option<Value>,
    side: Side,
    budget: &Budget,
) -> Outcome<Value<'a>> {
    let chars = given(chars).map(|chars| chars.need_text()).transpose()?;
    let num_chars = chars.as_ref().map_or(0, Text::len);
    budget.read(text.size().saturating_mul(1 + num_chars / 16))?;
    let is_stripped = |c| chars.as_ref().map_or(is_space(c), |chars| chars.as_str().contains(c));
    let mut kept = text.as_str();
    if side != Side::Right {
        kept = kept.trim_start_matches(is_stripped);
    }
    if side != Side::Left {
        kept = kept.trim_end_matches(is_stripped);
    }
    Ok(text.piece(kept).into())
}

/// `split` from the left side, or `rsplit` from the right.
pub(crate) fn split<'a>(
    text: &Text<'a>,
    separator: Option<Value>,
    max_splits: i128,
    side: Side,
    budget: &Budget,
) -> Outcome<Value<'a>> {
    let separator = given(separator).map(|separator| separator.need_text()).transpose()?;
    let mut splits_left = if max_splits < 0 { usize::MAX } else { as_count(max_splits) };
    let (mut pieces, mut rest) = (Vec::new(), text.as_str());
    loop {
        budget.read(separator.as_ref().map_or(0, Text::size))?;
        let cut = match (separator.as_ref().map(Text::as_str), side) {
            (Some(""), _) => return Err(Fault::failed("cannot split at an empty separator")),
            (Some(at), Side::Left) => rest.split_once(at),
            (Some(at), _) => rest.rsplit_once(at).map(|(rest, piece)| (piece, rest)),
            (None, Side::Left) => {
                rest = rest.trim_start_matches(is_space);
                rest.split_once(is_space)
            }
            (None, _) => {
                rest = rest.trim_end_matches(is_space);
                rest.rsplit_once(is_space).map(|(rest, piece)| (piece, rest))
            }
        };
        let Some((piece, remainder)) = cut.filter(|_| splits_left > 0) else { break };
        push_piece(&mut pieces, text, piece, budget)?;
        (rest, splits_left) = (remainder, splits_left - 1);
    }
    if separator.is_some() || !rest.is_empty() {
        push_piece(&mut pieces, text, rest, budget)?;
    }
    if side == Side::Right {
        pieces.reverse();
    }
    Value::list(pieces)
}

fn push_piece<'a>(
    pieces: &mut Vec<Value<'a>>,
    text: &Text<'a>,
    piece: &str,
    budget: &Budget,
) -> Outcome<()> {
    budget.steps(8)?;
    pieces.push(text.piece(piece).into());
    budget.fits(size_of_val(pieces.as_slice()))
}

pub(crate) fn lines<'a>(
    text: &Text<'a>,
    keep_ends: bool,
    budget: &Budget,
) -> Outcome<Vec<Value<'a>>> {
    let ends_line =
        |c| matches!(c, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let (mut lines, mut rest) = (Vec::new(), text.as_str());
    while !rest.is_empty() {
        let (line, after) = rest.split_at(rest.find(ends_line).unwrap_or(rest.len()));
        let end = line.len() + if after.starts_with("\r\n") { 2 } else { offset_of_char(after, 1) };
        push_piece(&mut lines, text, if keep_ends { &rest[..end] } else { line }, budget)?;
        rest = &rest[end..];
    }
    Ok(lines)
}

pub(crate) fn join<'a>(separator: &Text, items: &[Value], budget: &Budget) -> Outcome<Value<'a>> {
    let mut joined = Tracked::default();
    for (i, item) in items.iter().enumerate() {
        let item = to_text(item.clone(), budget)?;
        budget.read(16 + separator.size() + item.size())?;
        if i > 0 {
            joined.append(separator);
        }
        joined.append(&item);
        budget.fits(joined.size())?;
    }
    Ok(joined.into())
}

/// Replaces at most `count` matches, or all if it is negative. The new text takes the origin of
/// what it replaces, so escaping a message leaves it that message's text.
pub(crate) fn replace<'a>(
    text: &Text<'a>,
    [old, new]: [&Text; 2],
    count: i128,
    budget: &Budget,
) -> Outcome<Value<'a>> {
    budget.read(text.size() + old.size())?;
    let count = if count < 0 { usize::MAX } else { as_count(count) };
    let mut matches = text.as_str().match_indices(old.as_str()).take(count).peekable();
    if matches.peek().is_none() {
        return Ok(text.clone().into());
    }
    let (mut replaced, mut copied) = (Tracked::default(), 0);
    for (at, found) in matches {
        budget.read(64 + new.size())?;
        replaced.append_range(text, copied..at);
        let mut inherited = None;
        text.piece(found).visit(|_, origin| inherited = inherited.or(Some(origin)));
        new.visit(|piece, own| {
            replaced.push(piece, inherited.filter(|_| !own.source.is_data()).unwrap_or(own));
        });
        budget.fits(replaced.size())?;
        copied = at + found.len();
    }
    replaced.append_range(text, copied..text.len());
    Ok(replaced.into())
}

/// Capitalizes each word and lowercases the rest. `starts_word` gets the previous character, and
/// tells whether a word starts after it.
pub(crate) fn capitalize_words<'a>(
    text: &Text<'a>,
    starts_word: impl Fn(char) -> bool,
) -> Outcome<Value<'a>> {
    // These have a title case of their own, or a lower case that depends on their position in a
    // word.
    let is_special = |c: char| matches!(c, 'Σ' | 'Ǆ'..='ǌ' | 'Ǳ'..='ǳ' | 'ა'..='ჿ' | 'ᾀ'..='ῼ');
    let mut previous = None;
    for c in text.as_str().chars() {
        let is_first = previous.replace(c).is_none_or(&starts_word);
        if is_special(c) || is_first && c.to_uppercase().len() > 1 {
            return Err(Fault::unsupported(format_args!("capitalizing a word with `{c}`")));
        }
    }
    previous = None;
    Ok(Value::Str(text.rewrite(|piece| {
        let mut changed = String::with_capacity(piece.len());
        for c in piece.chars() {
            match previous.replace(c).is_none_or(&starts_word) {
                true => changed.extend(c.to_uppercase()),
                false => changed.extend(c.to_lowercase()),
            }
        }
        changed
    })))
}

pub(crate) fn is_cased(c: char) -> bool {
    c.is_lowercase() || c.is_uppercase()
}

/// `islower` with `char::is_lowercase`, and `isupper` likewise.
pub(crate) fn has_only_case(text: &str, case: fn(char) -> bool) -> bool {
    text.chars().any(case) && text.chars().filter(|&c| is_cased(c)).all(case)
}

/// Pads to `width` characters on `side`.
pub(crate) fn pad<'a>(
    text: &Text<'a>,
    width: usize,
    fill: &str,
    side: Side,
    budget: &Budget,
) -> Outcome<Text<'a>> {
    budget.build(width.saturating_mul(fill.len()).saturating_add(text.size()))?;
    if fill.chars().count() != 1 {
        return Err(Fault::failed("padding must be one character"));
    }
    let room = width.saturating_sub(text.as_str().chars().count());
    let before = match side {
        Side::Left => room,
        Side::Right => 0,
        Side::Both => room / 2 + (room & width & 1),
    };
    let mut padded = Tracked::default();
    padded.push_str(&fill.repeat(before));
    padded.append(text);
    padded.push_str(&fill.repeat(room - before));
    Ok(padded.into())
}

pub(crate) fn markup<'a>(text: &Text) -> Value<'a> {
    let mut copy = Tracked::default();
    copy.append(text);
    Value::Markup(Rc::new(copy))
}

pub(crate) fn escape_html<'a>(value: Value<'a>, budget: &Budget) -> Outcome<Text<'a>> {
    const ENTITIES: [(&str, &str); 5] =
        [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("'", "&#39;"), ("\"", "&#34;")];
    let entities = if matches!(value, Value::Markup(_)) { [].as_slice() } else { &ENTITIES };
    entities.iter().try_fold(to_text(value, budget)?, |text, &(sign, entity)| {
        replace(&text, [&sign.into(), &entity.into()], -1, budget)?.need_text()
    })
}
