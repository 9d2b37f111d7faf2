//! Maps the role names of each layout to the standard ones.

use serde_json::Value;
use trainio_core::display::{excerpt, names};
use trainio_core::{Error, Result};

use crate::columns::{field, first_field, snake_case, wrong_type};

/// What an entry in a list of messages is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Entry<'a> {
    /// A message with this role.
    Message(&'a str),
    /// A message whose content is a tool call, as in ShareGPT and ms-swift.
    CallMessage,
    /// An item of OpenAI's Responses API that is not a message, and is read as a content part.
    Item(&'static str),
}

pub(super) fn entry(message: &Value) -> Result<Entry<'_>> {
    let Some(fields) = message.as_object() else {
        let found = excerpt(&message.to_string());
        return Err(Error::bad_row(format!("it must be an object, found `{found}`")));
    };
    let Some((key, role)) = first_field(message, &["role", "from", "type"]) else {
        // Vertex leaves out the role of a user's turn.
        if field(message, "parts").is_some() {
            return Ok(Entry::Message("user"));
        }
        return Err(Error::bad_row(format!(
            "it has no `role`; its keys are {}",
            names(fields.keys())
        )));
    };
    let role = role.as_str().ok_or_else(|| wrong_type(key, "text", role))?;
    match (key, role, known_role(role)) {
        ("type", "reasoning" | "function_call", _) => Ok(Entry::Item("assistant")),
        ("type", "function_call_output", _) => Ok(Entry::Item("tool")),
        ("from", _, Some(Entry::Message(role))) if is_tool(role) => Ok(Entry::Message("tool")),
        (_, _, Some(entry)) => Ok(entry),
        ("role", ..) => Ok(Entry::Message(role)),
        ("from", ..) => Err(Error::bad_row(format!("unknown speaker `{}`", excerpt(role)))
            .with_hint("use `system`, `human`, `gpt`, `function_call` or `observation`")),
        _ => Err(Error::bad_row(format!(
            "it has no `role`, and items of type `{}` cannot be read",
            excerpt(role)
        ))),
    }
}

fn known_role(role: &str) -> Option<Entry<'static>> {
    Some(Entry::Message(match &*snake_case(role.trim()) {
        "system" => "system",
        "developer" => "developer",
        "user" | "human" | "prompter" => "user",
        "assistant" | "gpt" | "chatgpt" | "chat_gpt" | "model" | "bot" | "chatbot" | "ai" => {
            "assistant"
        }
        "tool" | "function" | "tool_response" | "function_response" | "tool_result"
        | "function_result" | "tool_output" => "tool",
        "ipython" => "ipython",
        "observation" => "observation",
        "environment" => "environment",
        "tool_call" | "tool_calls" | "function_call" => return Some(Entry::CallMessage),
        _ => return None,
    }))
}

/// Whether this role needs no renaming. An unknown role goes to the template as it is.
pub(super) fn is_canonical(role: &str) -> bool {
    matches!(role, "user" | "assistant")
        || known_role(role).is_none_or(|it| it == Entry::Message(role))
}

pub(super) fn is_tool(role: &str) -> bool {
    matches!(role, "tool" | "ipython" | "observation" | "environment")
}

/// The role that a message of any layout will have. Empty if it has none.
pub(crate) fn role_name(message: &Value) -> &str {
    if let Some(role @ ("user" | "assistant")) = field(message, "role").and_then(Value::as_str) {
        return role;
    }
    match entry(message) {
        Ok(Entry::Message(role) | Entry::Item(role)) => role,
        Ok(Entry::CallMessage) => "assistant",
        Err(_) => "",
    }
}

pub(crate) fn is_system(message: &Value) -> bool {
    matches!(role_name(message), "system" | "developer")
}

pub(crate) fn is_reply(message: &Value) -> bool {
    role_name(message) == "assistant"
}
