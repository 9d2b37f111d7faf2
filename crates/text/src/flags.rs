//! The keys with which trainers switch training on and off, and keys that only look like them.

use serde_json::Value;
use trainio_core::display::excerpt;
use trainio_core::{Error, Result};

use crate::columns::{snake_case, wrong_type};

/// Words that can stand before a flag's name without changing it, as in `is_trainable`.
const PREFIXES: &[&str] = &[
    "is",
    "should",
    "do",
    "use",
    "has",
    "need",
    "compute",
    "calculate",
    "message",
    "turn",
    "step",
    "sample",
    "example",
];

/// A key whose meaning is known.
#[derive(Clone, Copy)]
pub(crate) struct Flag {
    /// The value that switches training on: true for `train`, false for `masked`.
    trains_if: bool,
    /// Whether switching it on in a user, system or tool message asks to train that message.
    /// OpenAI's `weight`, ms-swift's `loss` and slime's `step_loss_mask` apply to replies only.
    pub can_train_prompts: bool,
}

impl Flag {
    pub fn named(key: &str) -> Option<Self> {
        let key = snake_case(key);
        let name = key.split_once('_').filter(|(first, _)| PREFIXES.contains(first));
        let (trains_if, can_train_prompts) = match name.map_or(&*key, |(_, rest)| rest) {
            "weight" | "weights" | "loss_scale" | "loss_scales" => (true, false),
            "loss" | "loss_mask" => (true, key != "loss" && key != "step_loss_mask"),
            "train" | "training" | "trainable" | "trained" | "train_on" | "train_flag"
            | "train_flags" | "train_mask" | "train_weight" | "learn" | "supervise"
            | "supervised" | "loss_weight" | "loss_weights" | "loss_masks" => (true, true),
            "masked" => (false, true),
            "no_loss" | "ignore_loss" | "skip_loss" | "no_train" | "skip_training" => {
                (false, false)
            }
            _ => return None,
        };
        Some(Self { trains_if, can_train_prompts })
    }

    /// Whether `value`, found under `key`, switches training on.
    pub fn trains(self, key: &str, value: &Value) -> Result<bool> {
        let is_set = as_bool(value).ok_or_else(|| {
            wrong_type(key, "0 or 1", value).with_hint(format!(
                "a token is either trained or not; to train without this weight, pass \
                 `--ignore-columns {}`",
                excerpt(key)
            ))
        })?;
        Ok(is_set == self.trains_if)
    }
}

/// A boolean, 0 or 1, also as the text that a CSV file has for it.
pub(crate) fn as_bool(value: &Value) -> Option<bool> {
    match value {
        Value::Bool(flag) => Some(*flag),
        Value::String(text) if text.trim().eq_ignore_ascii_case("true") => Some(true),
        Value::String(text) if text.trim().eq_ignore_ascii_case("false") => Some(false),
        _ => as_number(value).filter(|&it| it == 0.0 || it == 1.0).map(|it| it == 1.0),
    }
}

pub(crate) fn as_number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}

/// Whether a key that is not a known [`Flag`] may be one, judging by its name and its value.
pub(crate) fn looks_like_flag(key: &str, value: &Value) -> bool {
    let is_about_training = |word: &str| {
        let word = word.strip_prefix("un").unwrap_or(word);
        ["loss", "train", "mask", "weight", "supervis", "learnable", "ignore", "skip", "exclude"]
            .iter()
            .filter_map(|stem| word.strip_prefix(stem))
            .any(|ending| matches!(ending, "" | "s" | "d" | "e" | "ed" | "ing" | "able"))
    };
    snake_case(key).split('_').any(is_about_training)
        && match value {
            Value::Array(items) => items.iter().any(|item| !item.is_string()),
            Value::Object(fields) => !fields.is_empty(),
            Value::String(text) if text.starts_with('[') => true,
            Value::String(text) if matches!(&*text.to_lowercase(), "yes" | "no") => true,
            _ => as_bool(value).is_some() || as_number(value).is_some(),
        }
}

pub(crate) fn unknown_flag(key: &str) -> Error {
    let key = excerpt(key);
    Error::bad_input(format!("`{key}` looks like a training flag, but its meaning is not known"))
        .with_hint(format!(
            "give each reply that must not be trained a `weight` of 0, and pass \
             `--ignore-columns {key}`"
        ))
}

pub(crate) fn trains_a_prompt(key: &str, role: &str) -> Error {
    let (key, role) = (excerpt(key), excerpt(role));
    Error::bad_input(format!("`{key}` asks to train a `{role}` message, but only replies are"))
        .with_hint(format!(
            "pass `--train-on all` to train every message that is not switched off, or \
             `--ignore-columns {key}` to train every reply"
        ))
}

/// For each character of `text`, whether Axolotl's `train_detail` trains it. A range includes both
/// its ends, and text that no range covers is not trained.
pub(crate) fn trained_characters(key: &str, ranges: &[Value], text: &str) -> Result<Vec<bool>> {
    let mut trained = vec![false; text.chars().count()];
    for range in ranges {
        let offset = |name: &str| range[name].as_u64().and_then(|it| usize::try_from(it).ok());
        let (Some(first), Some(last), Some(is_trained)) =
            (offset("begin_offset"), offset("end_offset"), as_bool(&range["train"]))
        else {
            return Err(wrong_type(
                key,
                "ranges with `begin_offset`, `end_offset`, `train`",
                range,
            ));
        };
        if first > last || first >= trained.len() {
            return Err(Error::bad_row(format!(
                "`{key}` has the range {first} to {last}, but the text has {} characters",
                trained.len()
            )));
        }
        let last = last.min(trained.len() - 1);
        trained[first..=last].iter_mut().for_each(|it| *it |= is_trained);
    }
    Ok(trained)
}
