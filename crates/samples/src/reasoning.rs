//! Tells columns of reasoning from thinking settings and from a judge's explanations.

use serde_json::Value;

use crate::columns::{Columns, has_word, is_one_of, snake_case};
use crate::flags::{as_bool, as_number, is_switch_word};

const USUAL_COLUMNS: &[&str] = &[
    "reasoning_content",
    "reasoning",
    "thinking",
    "think",
    "thought",
    "reasoning_trace",
    "chain_of_thought",
    "cot",
    "complex_cot",
    "rationale",
];
const WORDS: &[&str] = &["reasoning", "thinking", "thought", "thoughts", "cot"];
/// Words in the names of columns that a judge writes.
const VERDICT_WORDS: &[&str] =
    &["rating", "ratings", "verdict", "judge", "judgement", "judgment", "winner", "rejected"];
/// Words for a grade that a judge or a filter may have given.
const SCORE_WORDS: &[&str] = &["score", "scores", "grade", "label", "reward", "preference"];

/// What a column is, judging by its name, its value and the columns beside it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    /// The reasoning behind the reply.
    Certain,
    /// Reasoning, but the user must say whether it belongs to the reply.
    Possible,
    /// Anything else.
    Other,
}

pub(crate) fn kind(name: &str, value: &Value, columns: &Columns) -> Kind {
    let is_usual = is_one_of(name, USUAL_COLUMNS);
    if !is_usual && !has_word(name, WORDS) || is_thinking_setting(value) {
        return Kind::Other;
    }
    let is_beside = |words| columns.row.keys().any(|other| has_word(other, words));
    if !is_usual {
        let is_text = value.is_string() && as_number(value).is_none() || value.is_array();
        if is_text && !describes_reasoning(name) { Kind::Possible } else { Kind::Other }
    } else if is_one_of(name, &["rationale"]) {
        if is_beside(VERDICT_WORDS) || is_beside(SCORE_WORDS) { Kind::Other } else { Kind::Certain }
    } else if is_one_of(name, &["reasoning"]) && is_beside(VERDICT_WORDS) {
        Kind::Possible
    } else {
        Kind::Certain
    }
}

/// Whether a name such as `cot_type` or `judge_reasoning` is not the reply's reasoning itself.
fn describes_reasoning(name: &str) -> bool {
    const FIRST: &[&str] = &["is", "has", "use", "enable", "num", "requires"];
    const LAST: &[&str] = &[
        "type",
        "kind",
        "category",
        "mode",
        "style",
        "effort",
        "level",
        "budget",
        "length",
        "id",
        "model",
        "source",
        "language",
        "lang",
        "format",
        "tag",
        "skill",
        "signature",
        "difficulty",
    ];
    let name = snake_case(name);
    let last = name.rsplit('_').next().unwrap_or_default();
    name.split('_').next().is_some_and(|first| FIRST.contains(&first))
        || LAST.contains(&last.strip_suffix('s').unwrap_or(last))
        || has_word(&name, VERDICT_WORDS)
        || has_word(&name, SCORE_WORDS)
}

/// Whether a value only says how much to think, as `"on"` and `{"effort": "high"}` do.
pub(crate) fn is_thinking_setting(value: &Value) -> bool {
    const WORDS: &[&str] = &[
        "enabled",
        "disabled",
        "auto",
        "adaptive",
        "default",
        "none",
        "minimal",
        "low",
        "medium",
        "high",
        "xhigh",
        "max",
        "concise",
        "detailed",
        "summarized",
        "omitted",
    ];
    match value {
        Value::Object(fields) => fields.values().all(is_thinking_setting),
        Value::Array(items) => items.iter().all(|item| item.is_boolean() || item.is_number()),
        Value::String(text) if text.starts_with('{') => {
            serde_json::from_str(text).is_ok_and(|settings| is_thinking_setting(&settings))
        }
        Value::String(text) => {
            as_bool(value).is_some()
                || is_switch_word(value)
                || WORDS.iter().any(|word| word.eq_ignore_ascii_case(text.trim()))
        }
        _ => true,
    }
}
