//! Data for other tasks, which must not be trained as if it were good text.
//!
//! Preference pairs and labelled replies fail the whole job: the rows that would be left after
//! skipping some are no better. A row with media or with no reply is only a bad row, since the
//! other rows of its file are sound.

use serde_json::Value;
use trainio_core::display::{excerpt, names};
use trainio_core::{Error, Result};

use crate::Shape;
use crate::columns::{Columns, snake_case};
use crate::flags::{as_bool, as_number};
use crate::media::holds_media;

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
pub(crate) fn is_side(name: &str, value: &Value) -> bool {
    const SIDES: &[&str] = &["chosen", "rejected", "reject", "preferred", "dispreferred"];
    const REPLIES: &[&str] =
        &["response", "completion", "answer", "output", "reply", "message", "conversation"];
    const GRADES: &[&str] =
        &["good", "bad", "positive", "negative", "pos", "neg", "better", "worse"];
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
    let is_graded = words().count() == 2
        && [GRADES, REPLIES]
            .iter()
            .all(|it| name.split('_').chain(words()).any(|word| it.contains(&word)));
    is_named_side || is_one_of_two || is_graded || name == "completions"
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
        // Files that were filtered by such a column still have it.
        "correct" | "good" | "safe" => as_bool(value) == Some(false),
        "incorrect" | "bad" | "unsafe" => as_bool(value) == Some(true),
        _ => false,
    }
}

fn ignoring(columns: &[&str]) -> String {
    let columns: Vec<_> = columns.iter().map(|name| excerpt(name)).collect();
    format!("`--ignore-columns {}`", columns.join(" "))
}

pub(crate) fn preference_pairs(columns: &[&str]) -> Error {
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
