//! Detects data for other tasks, such as preference tuning, which must not be used for SFT.
//!
//! Preference pairs and labelled replies fail the whole job, because skipping some rows would leave
//! others that are just as unsuitable. A row with media or with no reply is only a bad row, since
//! the other rows of its file are usable.

use serde_json::Value;
use trainio_core::Error;
use trainio_core::display::names;

use crate::column_names::ignore_option;
use crate::columns::{Columns, snake_case};
use crate::flags::{as_bool, as_number};

/// Whether a column holds one side of a comparison, as `chosen`, `rejected_response` or
/// `response_b` does. `chosen_score` and `rejected_model` do not.
pub(crate) fn is_preference_side(name: &str, value: &Value) -> bool {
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
pub(crate) fn is_quality_label(name: &str, value: &Value) -> bool {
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
        // A filtered file still has such a column, so only a value that marks a bad reply counts.
        "correct" | "good" | "safe" => as_bool(value) == Some(false),
        "incorrect" | "bad" | "unsafe" => as_bool(value) == Some(true),
        _ => false,
    }
}

pub(crate) fn preference_pairs(columns: &[&str]) -> Error {
    Error::bad_input(format!("the rows are preference data: they have {}", names(columns)))
        .with_hint(format!(
            "pack the pairs for DPO with `--task preference`; to train on the better replies \
             alone, name their column, as in `--columns assistant=chosen`; if the other columns hold the text to train on, pass {}",
            ignore_option(columns)
        ))
}

pub(crate) fn labelled_replies(columns: &[&str]) -> Error {
    Error::bad_input(format!(
        "the replies are labelled by {}, and the bad ones would be trained too",
        names(columns)
    ))
    .with_hint(format!(
        "pack them for KTO with `--task feedback`; or keep only the rows with good replies, then \
         pass {}",
        ignore_option(columns)
    ))
}

pub(crate) fn media(columns: &[&str]) -> Error {
    Error::bad_row(format!("it has images, audio or video in {}", names(columns))).with_hint(format!(
        "only text can be packed; leave out such rows with `--on-bad-row skip`, or train without \
         the media with {}",
        ignore_option(columns)
    ))
}

pub(crate) fn no_reply(columns: &Columns) -> Error {
    let message = format!("the row is a prompt with no reply; its columns are {}", columns.names());
    Error::bad_row(message).with_hint(
        "if a column holds the reply to train on, name it, as in `--columns assistant=answer`; \
         for RL, use `--task prompts`; otherwise leave out such rows with `--on-bad-row skip`",
    )
}
