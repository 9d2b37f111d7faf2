//! Exchanges that hold a prompt and its reply in one entry, as in ms-swift, XTuner and `history`.

use std::borrow::Cow;

use serde_json::{Map, Value, json};

use crate::columns::{first_field, is_empty};

const PROMPT_KEYS: &[&str] = &["human", "user", "input", "prompt", "query", "question"];
const REPLY_KEYS: &[&str] = &["assistant", "gpt", "bot", "output", "response", "answer"];

/// Replaces each `{"human": ..., "assistant": ...}` and each `[prompt, reply]` with two messages.
pub(crate) fn expand_pairs(entries: Cow<[Value]>) -> Cow<[Value]> {
    if !entries.iter().any(is_pair) {
        return entries;
    }
    let mut messages = Vec::with_capacity(2 * entries.len());
    for entry in entries.iter() {
        match entry {
            Value::Array(pair) if is_pair(entry) => messages.extend([
                json!({"role": "user", "content": pair[0]}),
                json!({"role": "assistant", "content": pair[1]}),
            ]),
            Value::Object(fields) if is_pair(entry) => expand(fields.clone(), &mut messages),
            _ => messages.push(entry.clone()),
        }
    }
    messages.into()
}

fn is_pair(entry: &Value) -> bool {
    match entry {
        Value::Array(pair) => pair.len() == 2 && pair.iter().all(Value::is_string),
        _ => {
            first_field(entry, &["role", "from", "type"]).is_none()
                && first_field(entry, PROMPT_KEYS).is_some()
        }
    }
}

fn expand(mut fields: Map<String, Value>, messages: &mut Vec<Value>) {
    fields.retain(|_, value| !value.is_null());
    let mut take = |keys: &[&str]| keys.iter().find_map(|key| fields.shift_remove(*key));
    let system = take(&["system"]).filter(|system| !is_empty(system));
    for (role, content) in
        [("system", system), ("user", take(PROMPT_KEYS)), ("assistant", take(REPLY_KEYS))]
    {
        messages.extend(content.map(|content| json!({"role": role, "content": content})));
    }
    // Flags and reasoning belong to the reply.
    if let Some(Value::Object(last)) = messages.last_mut() {
        last.extend(fields);
    }
}
