//! Data for other tasks, which must not be trained as if it were good text.
//!
//! Preference pairs and labelled replies fail the whole job: the rows that would be left after
//! skipping some are no better. A row with media or with no reply is only a bad row, since the
//! other rows of its file are sound.

use serde_json::Value;
use trainio_core::display::{excerpt, names};
use trainio_core::{Error, Result};

use crate::Shape;
use crate::columns::{Columns, is_empty, snake_case};
use crate::flags::{as_bool, as_number};

/// Refuses a row whose unused columns show that it is for another task. `shape` is none for a row
/// of no known shape, which may be a document with its text missing.
pub(crate) fn check_columns(columns: &Columns, shape: Option<Shape>) -> Result<()> {
    if columns.unused().next().is_none() {
        return Ok(());
    }
    let find = |is_wanted: &dyn Fn(&str, &Value) -> bool| -> Vec<&str> {
        let found = columns.unused().filter(|(name, it)| is_wanted(name, it));
        found.map(|(name, _)| name).collect()
    };
    let is_document = matches!(shape, Some(Shape::Text) | None);

    // Whoever names one side in --columns or in a template has chosen what to train.
    let is_side_chosen =
        columns.row.iter().any(|(name, value)| columns.is_used(value) && is_side(name, value));
    let sides = find(&is_side);
    if !sides.is_empty() && !is_side_chosen {
        return Err(preference_pairs(&sides));
    }
    let labels = find(&|name, value| match shape {
        Some(Shape::Text) | None => false,
        Some(Shape::Tokenized) => value.is_boolean() && is_verdict(name, value),
        _ => is_verdict(name, value),
    });
    if !labels.is_empty() {
        return Err(labelled_replies(&labels));
    }
    // Beside an article, a column such as `image_url` is only metadata.
    let found =
        find(&|name, value| holds_media(name, value) && !(is_document && name.contains('_')));
    if found.is_empty() { Ok(()) } else { Err(media(&found)) }
}

/// Whether a column holds one side of a comparison, as `chosen`, `rejected_response` or
/// `response_b` does. `chosen_score` and `rejected_model` do not.
fn is_side(name: &str, value: &Value) -> bool {
    const SIDES: &[&str] = &["chosen", "rejected", "reject", "preferred", "dispreferred"];
    const REPLIES: &[&str] =
        &["response", "completion", "answer", "output", "reply", "message", "conversation"];
    const OTHERS: &[&str] = &["non", "text", "content", "input", "id", "token", "summary"];
    if value.is_number() || value.is_boolean() {
        return false;
    }
    let name = snake_case(name);
    let words = || name.split('_').map(|word| word.strip_suffix('s').unwrap_or(word));
    let is_named_side = words().any(|word| SIDES.contains(&word))
        && words().all(|word| [SIDES, REPLIES, OTHERS].iter().any(|it| it.contains(&word)))
        && !name.ends_with("_id");
    let is_one_of_two = REPLIES.iter().filter_map(|reply| name.strip_prefix(reply)).any(|rest| {
        matches!(rest.trim_start_matches('_'), "a" | "b" | "j" | "k" | "0" | "1" | "2")
    });
    is_named_side || is_one_of_two || name == "completions" || name == "negative_messages"
}

/// Whether a column or message key says that a reply is good or bad, as KTO's `label` does.
/// A label that names a topic does not.
pub(crate) fn is_verdict(name: &str, value: &Value) -> bool {
    const WORDS: &[&str] = &[
        "good",
        "bad",
        "yes",
        "no",
        "positive",
        "negative",
        "chosen",
        "rejected",
        "desirable",
        "undesirable",
        "correct",
        "incorrect",
    ];
    let is_judgement = |value: &Value| {
        as_bool(value).is_some()
            || as_number(value).is_some()
            || value.as_str().is_some_and(|it| WORDS.iter().any(|w| w.eq_ignore_ascii_case(it)))
    };
    let name = snake_case(name);
    match name.strip_prefix("is_").unwrap_or(&name) {
        "label" | "labels" | "kto_tag" | "kto_label" | "preference" => match value {
            Value::Array(items) => items.iter().any(is_judgement),
            value => is_judgement(value),
        },
        "desirable" | "undesirable" | "chosen" | "rejected" | "preferred" | "thumbs_up" => {
            as_bool(value).is_some()
        }
        // Files that were filtered by this column still have it.
        "correct" => as_bool(value) == Some(false),
        _ => false,
    }
}

/// Whether a column or message key holds images, audio or video, or their addresses.
pub(crate) fn holds_media(name: &str, value: &Value) -> bool {
    is_media_name(name) && !value.is_boolean() && as_number(value).is_none() && !is_empty(value)
}

fn is_media_name(name: &str) -> bool {
    let name = snake_case(name);
    let mut words = name.split('_').map(|word| word.strip_suffix('s').unwrap_or(word));
    matches!(&*name, "pixel_values" | "pixel_values_videos" | "input_features")
        || matches!(words.next(), Some("image" | "img" | "video" | "audio"))
            && words.all(|word| {
                matches!(word, "path" | "url" | "file" | "filepath" | "byte" | "base64" | "data")
                    || word.parse::<u8>().is_ok()
            })
}

fn ignoring(columns: &[&str]) -> String {
    let columns: Vec<_> = columns.iter().map(|name| excerpt(name)).collect();
    format!("`--ignore-columns {}`", columns.join(" "))
}

fn preference_pairs(columns: &[&str]) -> Error {
    Error::bad_input(format!("the rows are preference data: they have {}", names(columns)))
        .with_hint(format!(
            "to train on the better replies, name their column, as in `--columns \
             assistant=chosen`; if the other columns hold the text to train on, pass {}",
            ignoring(columns)
        ))
}

pub(crate) fn labelled_replies(columns: &[&str]) -> Error {
    Error::bad_input(format!(
        "the replies are labelled by {}, and the bad ones would be trained too",
        names(columns)
    ))
    .with_hint(format!("keep only the rows with good replies, then pass {}", ignoring(columns)))
}

pub(crate) fn media(columns: &[&str]) -> Error {
    Error::bad_row(format!("it has images, audio or video in {}", names(columns))).with_hint(format!(
        "only text can be packed; leave out such rows with `--on-bad-row skip`, or train without \
         the media with {}",
        ignoring(columns)
    ))
}

pub(crate) fn no_reply(columns: &Columns) -> Error {
    let message = format!("the row is a prompt with no reply; its columns are {}", columns.names());
    Error::bad_row(message).with_hint(
        "if a column holds the reply to train on, name it, as in `--columns assistant=answer`; \
         otherwise leave out such rows with `--on-bad-row skip`",
    )
}

/// Refuses a prompt with a placeholder such as `<image>`, unless that medium is `ignored`.
pub(crate) fn check_tags(prompt: &str, ignored: &[String]) -> Result<()> {
    // Judging a tag reads the whole prompt, so a page of HTML is judged by its first tags.
    const MAX_TAGS: usize = 16;
    let starts = memchr::memchr_iter(b'<', prompt.as_bytes());
    let tags = starts.filter_map(|start| Some((start, media_tag(&prompt[start..])?)));
    for (start, (tag, medium)) in tags.take(MAX_TAGS) {
        let is_ignored = ignored.iter().any(|name| {
            is_media_name(name) && name.to_lowercase().replace("img", "image").starts_with(medium)
        });
        if !is_ignored && is_placeholder(&prompt[..start], tag, &prompt[start + tag.len()..]) {
            let message = format!("the prompt has the tag `{tag}`, which stands for {medium} data");
            return Err(Error::bad_row(message).with_hint(format!(
                "only text can be packed; leave out such rows with `--on-bad-row skip`, or keep \
                 the tag as text with `--ignore-columns {medium}`"
            )));
        }
    }
    Ok(())
}

/// The tag that `text` starts with, such as `<video>`, `<image 1>` or `<|image_pad|>`.
fn media_tag(text: &str) -> Option<(&str, &'static str)> {
    const MAX_TAG_BYTES: usize = 24;
    let end = text.bytes().take(MAX_TAG_BYTES).position(|byte| byte == b'>')?;
    let name = text[1..end].trim_matches('|');
    let name = name.strip_prefix("start_of_").unwrap_or(name);
    let media = [("image", "image"), ("img", "image"), ("video", "video"), ("audio", "audio")];
    let (rest, medium) =
        media.iter().find_map(|(it, medium)| Some((name.strip_prefix(it)?, *medium)))?;
    let rest = rest.trim_start_matches(['_', '-', ' ']);
    (matches!(rest, "" | "pad" | "placeholder") || rest.parse::<u8>().is_ok())
        .then_some((&text[..=end], medium))
}

/// Tells a placeholder from HTML, from code, and from a sentence about the tag.
fn is_placeholder(before: &str, tag: &str, after: &str) -> bool {
    // A prompt that was cut from a longer text may start inside backticks.
    let is_in_code =
        before.bytes().filter(|&byte| byte == b'`').count() % 2 == 1 || is_closing_backtick(after);
    let is_mentioned = [" tag", " element"].iter().any(|word| after.starts_with(word));
    !is_in_code
        && !is_mentioned
        && match after.split_once(&tag.replacen('<', "</", 1)) {
            // Qwen-VL writes `<img>boat.jpg</img>`.
            Some((inside, _)) => inside.contains('.') && !inside.contains(['<', '\n', ' ']),
            None => tag != "<img>" && !is_word_of_sentence(before, tag, after),
        }
}

fn is_closing_backtick(text: &str) -> bool {
    text.starts_with('`')
        && !text.starts_with("```")
        && !text.trim_start_matches('`').starts_with(char::is_alphanumeric)
}

/// Whether a plain tag has a space and more of its sentence on each side, as in `docker run <image>
/// fails`.
fn is_word_of_sentence(before: &str, tag: &str, after: &str) -> bool {
    let (left, right) = (before.trim_end_matches(' '), after.trim_start_matches(' '));
    let ends_sentence = |it: char| it.is_whitespace() || ".:?!。：？！".contains(it);
    tag[1..tag.len() - 1].bytes().all(|byte| byte.is_ascii_lowercase())
        && before.ends_with(' ')
        && after.starts_with(' ')
        && left.ends_with(|it| !ends_sentence(it))
        && right.starts_with(|it: char| !it.is_whitespace())
        && !(right.starts_with('<') && media_tag(right).is_some())
}
