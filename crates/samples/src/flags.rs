//! Training flags: keys that switch the loss on or off, and keys that only look like such flags.

use serde_json::Value;
use trainio_core::display::excerpt;
use trainio_core::{Error, Result};

use crate::column_names::ignore_option;
use crate::columns::{has_word, snake_case, wrong_type};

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

/// A training flag whose meaning is known.
#[derive(Clone, Copy)]
pub(crate) struct Flag {
    /// The value that switches training on: true for `train`, false for `masked`.
    trains_if: bool,
    /// Whether switching it on in a user, system or tool message asks to train that message.
    /// OpenAI's `weight`, ms-swift's `loss` and slime's `step_loss_mask` apply to replies only.
    pub can_train_prompts: bool,
}

impl Flag {
    pub(crate) fn named(key: &str) -> Option<Self> {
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
    pub(crate) fn trains(self, key: &str, value: &Value) -> Result<bool> {
        let is_set = as_bool(value).ok_or_else(|| {
            wrong_type(key, "0 or 1", value).with_hint(format!(
                "a token is either trained or not; to train without this weight, pass {}",
                ignore_option(&[key])
            ))
        })?;
        Ok(is_set == self.trains_if)
    }
}

/// Reads a boolean, 0 or 1, which may be written as text, as in a CSV file.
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

/// Whether a value is a word for on or off, other than those of [`as_bool`].
pub(crate) fn is_switch_word(value: &Value) -> bool {
    let is = |text: &str| ["yes", "no", "on", "off"].iter().any(|it| it.eq_ignore_ascii_case(text));
    value.as_str().is_some_and(is)
}

/// Whether a key that is not a known [`Flag`] may be one, judging by its name and its value.
pub(crate) fn looks_like_flag(key: &str, value: &Value) -> bool {
    const COUNTS: &[&str] = &[
        "num", "n", "count", "total", "tokens", "len", "length", "size", "steps", "epochs", "id",
        "idx", "index", "kg", "lbs",
    ];
    const CHOICES: &[&str] =
        &["all", "none", "last", "first", "round", "turn", "user", "human", "assistant", "gpt"];
    let key = snake_case(key);
    if matches!(&*key, "metadata" | "meta") {
        return switches_off(value);
    }
    if matches!(&*key, "no_grad" | "requires_grad" | "is_target") {
        return as_bool(value).is_some();
    }
    let words = || key.split('_');
    let is_only_about_training =
        || words().all(|it| is_training_word(it) || is_skip_word(it) || is_neutral_word(it));
    // `skip` and `skip_turn` are about training, but `skip_prompt_formatting` is not.
    let is_about_training = words().any(is_training_word)
        || words().any(is_skip_word) && (is_only_about_training() || words().any(is_turn_word));
    // Names such as `used_in_training`, `in_gsm8k_train` and `special_tokens_mask` only
    // describe the data.
    let names_a_split = key.starts_with("in_") && key.ends_with("_train");
    if !is_about_training || names_a_split || has_word(&key, &["used", "seen", "special"]) {
        return false;
    }
    let is_setting = |text: &str| {
        is_only_about_training() || snake_case(text).split('_').all(|it| CHOICES.contains(&it))
    };
    match value {
        Value::Array(items) => items.iter().any(|item| item.as_str().is_none_or(is_setting)),
        Value::Object(fields) => !fields.is_empty(),
        _ if as_number(value).is_some() => !has_word(&key, COUNTS),
        _ if as_bool(value).is_some() || is_switch_word(value) => true,
        // NeMo's chats have `"mask": "User"`, which is harmless because prompts are masked anyway.
        Value::String(text) if key == "mask" && is_prompt_speakers(text) => false,
        Value::String(text) => text.starts_with('[') || is_setting(text),
        _ => false,
    }
}

/// Whether an object has a flag that switches training off. Its `loss` is a metric, not a flag.
fn switches_off(object: &Value) -> bool {
    object.as_object().into_iter().flatten().filter(|(key, _)| *key != "loss").any(
        |(key, value)| {
            let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            Flag::named(key)
                .is_some_and(|it| values.iter().any(|x| as_bool(x) == Some(!it.trains_if)))
        },
    )
}

fn is_prompt_speakers(text: &str) -> bool {
    snake_case(text).split('_').all(|it| matches!(it, "" | "user" | "human" | "system"))
}

fn is_form_of(word: &str, stems: &[&str]) -> bool {
    let word = word.strip_prefix("un").unwrap_or(word);
    let mut endings = stems.iter().filter_map(|stem| word.strip_prefix(stem));
    endings.any(|ending| matches!(ending, "" | "s" | "d" | "e" | "ed" | "ing" | "able"))
}

fn is_training_word(word: &str) -> bool {
    is_form_of(word, &["loss", "train", "mask", "weight", "supervis", "learnable"])
}

fn is_skip_word(word: &str) -> bool {
    is_form_of(word, &["ignore", "skip", "exclude"])
}

fn is_turn_word(word: &str) -> bool {
    is_form_of(word, &["turn", "message", "reply", "role", "sft"])
}

/// Whether a word can be part of any flag's name, like `roles` and `to` in `roles_to_train`.
fn is_neutral_word(word: &str) -> bool {
    const WORDS: &[&str] =
        &["to", "on", "in", "for", "from", "this", "only", "row", "policy", "strategy"];
    WORDS.contains(&word) || PREFIXES.contains(&word) || is_turn_word(word)
}

pub(crate) fn unknown_flag(key: &str) -> Error {
    let (ignore, key) = (ignore_option(&[key]), excerpt(key));
    Error::bad_input(format!("`{key}` looks like a training flag, but its meaning is not known"))
        .with_hint(format!(
            "give each reply that must not be trained a `weight` of 0, and pass {ignore}"
        ))
}

pub(crate) fn trains_a_prompt(key: &str, role: &str) -> Error {
    let (ignore, key, role) = (ignore_option(&[key]), excerpt(key), excerpt(role));
    Error::bad_input(format!("`{key}` asks to train a `{role}` message, but only replies are"))
        .with_hint(format!(
            "pass `--train-on all` to train every message that is not switched off, or \
             {ignore} to train every reply"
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
