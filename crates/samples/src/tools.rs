//! Converts tool definitions of every layout to OpenAI's form.

use std::borrow::Cow;

use serde_json::{Map, Value, json};
use trainio_core::Result;

use crate::columns::{as_list, field, first_field};

const SCHEMA_KEYS: &[&str] =
    &["input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema"];
const DECLARATION_KEYS: &[&str] = &["functionDeclarations", "function_declarations"];

/// Tool definitions given for a whole job: a list, one tool, or either as JSON text.
pub fn parse_tools(tools: &Value) -> Result<Vec<Value>> {
    tool_list("tools", tools).map(Cow::into_owned)
}

pub(crate) fn tool_list<'a>(name: &str, tools: &'a Value) -> Result<Cow<'a, [Value]>> {
    match tools {
        Value::Object(_) => Ok(Cow::Borrowed(std::slice::from_ref(tools))),
        Value::String(text) if text.trim_start().starts_with('{') => {
            Ok(as_list(name, &format!("[{text}]").into())?.into_owned().into())
        }
        _ => as_list(name, tools),
    }
}

/// Puts each tool in the form `{"type": "function", "function": {...}}`.
///
/// transformers hands a bare `{"name": ..., "parameters": ...}` to the template as it is, so such
/// a tool is wrapped only with `wraps_bare`, for layouts that transformers does not read.
pub(crate) fn normalise(tools: Cow<[Value]>, wraps_bare: bool) -> Result<Cow<[Value]>> {
    if tools.iter().all(|tool| is_canonical(tool, wraps_bare)) {
        return Ok(tools);
    }
    let mut converted = Vec::with_capacity(tools.len());
    for tool in tools.iter() {
        if is_canonical(tool, wraps_bare) {
            converted.push(tool.clone());
        } else if tool.is_string() {
            converted.extend_from_slice(&normalise(tool_list("tools", tool)?, wraps_bare)?);
        } else if let Some((key, functions)) = first_field(tool, DECLARATION_KEYS) {
            converted.extend(as_list(key, functions)?.iter().map(wrap));
        } else {
            converted
                .push(wrap(first_field(tool, &["function", "toolSpec"]).map_or(tool, |it| it.1)));
        }
    }
    Ok(converted.into())
}

fn is_canonical(tool: &Value, wraps_bare: bool) -> bool {
    if let Some(function) = field(tool, "function") {
        return parsed_schema(&function["parameters"]).is_none();
    }
    let has_any = |keys| first_field(tool, keys).is_some();
    let is_flat =
        has_any(&["name"]) && field(tool, "type").map_or(wraps_bare, |it| it == "function");
    !(tool.is_string()
        || is_flat
        || has_any(SCHEMA_KEYS)
        || has_any(DECLARATION_KEYS)
        || has_any(&["toolSpec"]))
}

fn wrap(function: &Value) -> Value {
    let mut fields = Map::new();
    for (key, value) in function.as_object().into_iter().flatten() {
        if key == "type" || key == "cache_control" || value.is_null() {
            continue;
        }
        if key == "parameters" || SCHEMA_KEYS.contains(&key.as_str()) {
            // Bedrock puts the schema under `json`.
            let schema = field(value, "json").filter(|_| key == "inputSchema").unwrap_or(value);
            fields.insert("parameters".into(), parsed_schema(schema).unwrap_or(schema.clone()));
        } else {
            fields.insert(key.clone(), value.clone());
        }
    }
    json!({"type": "function", "function": fields})
}

/// Tables often hold a schema as JSON text, since it has no fixed columns.
fn parsed_schema(schema: &Value) -> Option<Value> {
    trainio_chat::parse_json(schema.as_str()?).ok().filter(Value::is_object)
}
