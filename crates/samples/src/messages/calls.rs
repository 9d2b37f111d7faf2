//! Tool calls and their results.

use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};
use trainio_chat::parse_json;
use trainio_core::display::excerpt;
use trainio_core::{Error, Result};

use super::Rules;
use super::draft::Draft;
use crate::columns::{field, first_field};

const ARGUMENT_KEYS: &[&str] = &["arguments", "args", "parameters", "input"];
/// The keys that hold a call's id, in calls and in results. `id` comes last, because Responses
/// items also use it for their own id.
pub(super) const ID_KEYS: &[&str] =
    &["call_id", "tool_call_id", "tool_use_id", "toolUseId", "toolCallId", "id"];
pub(super) const NAME_KEYS: &[&str] = &["name", "toolName"];

pub(super) fn is_canonical(call: &Value, rules: Rules) -> bool {
    let Some(function) = field(call, "function") else { return false };
    let mut keys = call.as_object().into_iter().flatten();
    field(function, "name").is_some_and(Value::is_string)
        && field(function, "arguments").is_some_and(is_json_object)
        && keys.all(|(key, value)| {
            matches!(key.as_str(), "id" | "type" | "function") || rules.passes_through(key, value)
        })
}

fn is_json_object(arguments: &Value) -> bool {
    arguments.as_str().map_or(arguments.is_object(), |text| {
        text.trim_start().starts_with('{') && serde_json::from_str::<IgnoredAny>(text).is_ok()
    })
}

/// Converts a call of any layout to OpenAI's form. It gets `new_id` if it has no id.
pub(super) fn read_call(call: &Value, new_id: Option<String>) -> Result<Value> {
    let function = field(call, "function").filter(|it| it.is_object()).unwrap_or(call);
    let Some((_, name @ Value::String(_))) = first_field(function, NAME_KEYS) else {
        return Err(Error::bad_row(format!(
            "a tool call must be an object that names a function, found `{}`",
            excerpt(&call.to_string())
        )));
    };
    let arguments = match first_field(function, ARGUMENT_KEYS) {
        Some((_, arguments)) => read_arguments(arguments)?,
        None => {
            // Arguments under an unknown key must not be mistaken for a call with no arguments.
            let mut fields = function.as_object().into_iter().flatten();
            let is_arguments = |key: &str| key.contains("arg") || key.contains("param");
            if let Some((key, _)) = fields
                .find(|(key, value)| !value.is_null() && (value.is_object() || is_arguments(key)))
            {
                let key = excerpt(key);
                return Err(Error::bad_row(format!("a tool call has `{key}` and no `arguments`")));
            }
            json!({})
        }
    };
    let mut typed = Map::new();
    let id = first_field(call, ID_KEYS).map(|(_, id)| id.clone()).or(new_id.map(Value::from));
    typed.extend(id.map(|id| ("id".to_owned(), id)));
    typed.insert("type".into(), "function".into());
    typed.insert("function".into(), json!({"name": name, "arguments": arguments}));
    Ok(typed.into())
}

/// Reads an object, or the JSON text of one. Text that was encoded several times is decoded.
fn read_arguments(arguments: &Value) -> Result<Value> {
    let not_an_object = |cause: String| {
        Error::bad_row(format!(
            "a tool call needs its arguments as a JSON object, found `{}`{cause}",
            excerpt(&arguments.as_str().map_or_else(|| arguments.to_string(), str::to_owned))
        ))
    };
    if is_json_object(arguments) {
        return Ok(arguments.clone());
    }
    let mut value = arguments.clone();
    loop {
        value = match value {
            Value::Object(_) => return Ok(value),
            Value::Null => json!({}),
            Value::String(text) if text.trim().is_empty() => json!({}),
            Value::String(text) => {
                parse_json(&text).map_err(|cause| not_an_object(format!(": {cause}")))?
            }
            _ => return Err(not_an_object(String::new())),
        }
    }
}

/// Generates an id for a call that has none. Some templates require nine letters or digits.
pub(super) fn new_id(draft: &Draft) -> String {
    format!("call{:03}{:02}", draft.index % 1000, draft.calls.len() % 100)
}

/// Reads one call or a list of calls, either of which may be JSON text.
pub(super) fn call_list(calls: &Value) -> Result<Vec<Value>> {
    match calls {
        Value::Array(calls) => Ok(calls.clone()),
        Value::String(text) => match parse_json(text) {
            Ok(Value::Array(calls)) => Ok(calls),
            Ok(call) => Ok(vec![call]),
            Err(cause) => Err(Error::bad_row(format!("the function call is not JSON: {cause}"))),
        },
        call => Ok(vec![call.clone()]),
    }
}

/// Gives each result the name and id of its call, where it is certain which call that is.
pub(super) fn link_results(drafts: &mut [Draft]) {
    for group in drafts.chunk_by_mut(|_, later| later.role == "tool") {
        let Some((reply, results)) = group.split_first_mut() else { continue };
        let calls = || reply.calls.iter().map(|call| &call.value);
        let has_one_each = results.len() == reply.calls.len();
        for (position, result) in results.iter_mut().enumerate().filter(|(_, it)| it.needs_link) {
            let (id, name) = (result.fields.get("tool_call_id"), result.fields.get("name"));
            let fits = |call: &&Value| {
                id.is_none_or(|id| call["id"] == *id)
                    && name.is_none_or(|name| call["function"]["name"] == *name)
            };
            let only = calls().find(fits).filter(|_| calls().filter(fits).count() == 1);
            let in_order = calls().nth(position).filter(|call| has_one_each && fits(call));
            let Some(call) = only.or(in_order) else { continue };
            result.fields.insert("name".into(), call["function"]["name"].clone());
            result.fields.extend(field(call, "id").map(|id| ("tool_call_id".into(), id.clone())));
        }
    }
}
