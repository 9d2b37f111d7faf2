//! Columns that a reply depends on. A chat takes them in, and other rows are refused for them.

use std::borrow::Cow;

use serde_json::{Map, Value, json};
use trainio_core::display::excerpt;
use trainio_core::{Error, Result};

use crate::chat_row::ChatRow;
use crate::column_names::ColumnNames;
use crate::columns::{Columns, field, first_field, is_empty, wrong_type};
use crate::flags::as_bool;
use crate::messages::{self, REASONING_KEYS, expand_pairs, is_reply, message, role_name, text_of};
use crate::{Conversation, Shape, tools};

const SYSTEM_COLUMNS: &[&str] =
    &["system", "system_prompt", "system_message", "system_instruction"];
const CONTEXT_COLUMNS: &[&str] = &["context", "contexts", "passage"];
const HISTORY_COLUMNS: &[&str] = &["history", "chat_history", "conversation_history"];
const TOOL_COLUMNS: &[&str] = &["tools", "functions"];
const VARIABLE_COLUMNS: &[&str] = &["documents", "enable_thinking", "reasoning_effort"];
const KWARGS_COLUMNS: &[&str] = &["chat_template_kwargs", "template_kwargs"];
const REASONING_COLUMNS: &[&str] = &[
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

/// Adds to a chat what its row holds beside the messages. A column that the messages already
/// contain, or that contradicts them, is left unused for [`check_unused`] to judge.
pub(crate) fn add<'a>(
    chat: &mut Conversation<'a>,
    row: &ChatRow<'a, '_>,
    shape: Shape,
) -> Result<()> {
    let ChatRow { columns, names, rules } = *row;
    let unused = |named: &Option<String>, usual: &[&str]| {
        columns.unused().find(|(name, _)| match named {
            Some(named) => named.eq_ignore_ascii_case(name),
            None => is_one_of(name, usual),
        })
    };
    // Beside ready messages, these columns are often what the messages were made from.
    let is_prebuilt = matches!(shape, Shape::Messages | Shape::Sharegpt | Shape::Responses);

    if let Some((name, value)) = unused(&names.reasoning, REASONING_COLUMNS)
        && (names.reasoning.is_some() || is_reasoning(value))
        && !is_within(value, &|text| has_text(chat, text, is_reply))
        && let Some(reply) = only_reply_without_reasoning(&chat.messages)
    {
        chat.messages.to_mut()[reply]["reasoning_content"] = text(columns, name)?.into();
    }
    if let Some((name, value)) = unused(&names.context, CONTEXT_COLUMNS)
        && !is_within(value, &|text| has_text(chat, text, |it| !is_reply(it)))
        && let Some(first) = chat.messages.iter().position(|it| role_name(it) == "user")
        && field(&chat.messages[first], "untrained_ranges").is_none()
    {
        let context = text(columns, name)?.unwrap_or_default();
        let prompt = format!("{context}\n\n{}", text_of(&chat.messages[first]));
        chat.messages.to_mut()[first]["content"] = prompt.into();
    }
    if let Some((name, value)) = unused(&None, HISTORY_COLUMNS)
        && !(is_prebuilt && is_within(value, &|text| has_text(chat, text, |_| true)))
    {
        let history = messages::normalise(expand_pairs(columns.list(name)?), rules)
            .map_err(|error| error.at(format_args!("`{name}`")))?;
        let start = chat.messages.iter().take_while(|it| is_system(it)).count();
        chat.messages.to_mut().splice(start..start, history.iter().cloned());
    }
    let instructions = || unused(&None, &["instructions"]).filter(|_| shape == Shape::Responses);
    if let Some((name, _)) = unused(&names.system, SYSTEM_COLUMNS).or_else(instructions) {
        let has_own = is_system(&chat.messages[0]);
        // Responses puts its `instructions` before any system message of the input.
        let is_replaced = has_own && text_of(&chat.messages[0]).trim().is_empty();
        if !has_own || is_replaced || name == "instructions" {
            let system = system_text(columns, name)?.map(|text| message("system", &text));
            chat.messages.to_mut().splice(..usize::from(is_replaced), system);
        }
    }
    chat.tools = read_tools(columns, shape)?;
    chat.template_kwargs = read_variables(columns)?;
    Ok(())
}

/// Matches `system_prompt` also as `systemPrompt` and `System Prompt`.
fn is_one_of(name: &str, names: &[&str]) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        name.bytes().filter(|byte| !b"_- ".contains(byte)).map(|byte| byte.to_ascii_lowercase())
    }
    names.iter().any(|other| letters(other).eq(letters(name)))
}

fn is_system(message: &Value) -> bool {
    matches!(role_name(message), "system" | "developer")
}

/// Some data sets use a column of this name for a switch, such as `"reasoning": "on"`.
fn is_reasoning(value: &Value) -> bool {
    let is_switch = |text: &str| {
        ["on", "off", "yes", "no", "none", "low", "medium", "high"].contains(&&*text.to_lowercase())
    };
    as_bool(value).is_none() && !value.is_number() && !value.as_str().is_some_and(is_switch)
}

/// The one reply that a column of reasoning can belong to, unless it has reasoning of its own.
fn only_reply_without_reasoning(messages: &[Value]) -> Option<usize> {
    let mut replies = (0..messages.len())
        .filter(|&index| is_reply(&messages[index]) && messages[index]["weight"] != 0);
    let index = replies.next_back().filter(|_| replies.next().is_none())?;
    let has_key = |key: &&str| field(&messages[index], key).is_some_and(|it| !is_empty(it));
    let has_own =
        REASONING_KEYS.iter().any(has_key) || text_of(&messages[index]).contains("</think>");
    (!has_own).then_some(index)
}

/// A column of text, or of a list of texts or text parts, which are joined by empty lines.
pub(crate) fn text<'a>(columns: &Columns<'a>, name: &str) -> Result<Option<Cow<'a, str>>> {
    let Some(value @ (Value::Array(_) | Value::Object(_))) = columns.get(name) else {
        return columns.optional_text(name);
    };
    let text = joined_texts(value).ok_or_else(|| {
        wrong_type(name, "text or a list of texts", value)
            .with_hint(format!("to train without it, pass `--ignore-columns {}`", excerpt(name)))
    })?;
    Ok(Some(text).filter(|text| !text.is_empty()).map(Cow::Owned))
}

/// A system prompt, whose parts a CSV file holds as JSON text.
fn system_text<'a>(columns: &Columns<'a>, name: &str) -> Result<Option<Cow<'a, str>>> {
    Ok(text(columns, name)?.map(|text| {
        let json = Some(&text).filter(|text| text.starts_with(['[', '{']));
        let parts = json.and_then(|json| serde_json::from_str(json).ok());
        let parts = parts.filter(|it: &Value| it[0].is_object() || it["parts"].is_array());
        parts.as_ref().and_then(joined_texts).map_or(text, Cow::Owned)
    }))
}

fn joined_texts(value: &Value) -> Option<String> {
    let list = field(value, "parts").unwrap_or(value);
    let items = list.as_array().map_or(std::slice::from_ref(list), Vec::as_slice);
    let texts =
        items.iter().filter(|it| !is_empty(it) && field(it, "cachePoint").is_none()).map(|item| {
            // A passage may have a title too, which must not be lost.
            let text =
                first_field(item, &["text", "content"]).filter(|_| field(item, "title").is_none());
            text.map_or(item, |it| it.1).as_str()
        });
    Some(texts.collect::<Option<Vec<_>>>()?.join("\n\n"))
}

fn read_tools<'a>(columns: &Columns<'a>, shape: Shape) -> Result<Option<Cow<'a, [Value]>>> {
    let Some(name) = columns.first_filled(TOOL_COLUMNS) else { return bedrock_tools(columns) };
    let value = columns.require(name)?;
    let wraps_bare = name != "tools" || shape == Shape::Sharegpt;
    let tools = tools::normalise(tools::tool_list(name, value)?, wraps_bare)?;
    Ok(Some(tools).filter(|tools| !tools.is_empty()))
}

/// Vertex has a `toolConfig` too, but it holds no tools.
fn bedrock_tools<'a>(columns: &Columns<'a>) -> Result<Option<Cow<'a, [Value]>>> {
    const NAME: &str = "toolConfig";
    let Some(config) = columns.find(NAME).filter(|it| !is_empty(it)) else { return Ok(None) };
    let config = tools::tool_list(NAME, config)?;
    let Some(tools) = config.first().and_then(|it| field(it, "tools")) else { return Ok(None) };
    columns.get(NAME);
    let tools = tools::normalise(tools::tool_list(NAME, tools)?, true)?.into_owned();
    Ok((!tools.is_empty()).then_some(tools.into()))
}

fn read_variables<'a>(columns: &Columns<'a>) -> Result<Option<Cow<'a, Map<String, Value>>>> {
    let mut variables = None;
    if let Some(name) = columns.first_filled(KWARGS_COLUMNS) {
        let value = columns.require(name)?;
        let not_an_object = || wrong_type(name, "an object", value);
        variables = Some(match value {
            Value::Object(kwargs) => Cow::Borrowed(kwargs),
            Value::String(text) => trainio_chat::parse_json(text)
                .map(Cow::Owned)
                .map_err(|cause| not_an_object().with_hint(cause.to_string()))?,
            _ => return Err(not_an_object()),
        });
    }
    for &name in VARIABLE_COLUMNS.iter().filter(|name| columns.first_filled(&[name]).is_some()) {
        let value = columns.require(name)?;
        let value = match name {
            "documents" => json!(columns.list(name)?),
            "enable_thinking" => {
                as_bool(value).ok_or_else(|| wrong_type(name, "true or false", value))?.into()
            }
            _ => value.clone(),
        };
        let earlier = variables.get_or_insert_default().to_mut().insert(name.into(), value.clone());
        if earlier.is_some_and(|earlier| !earlier.is_null() && earlier != value) {
            return Err(Error::bad_row(format!(
                "`{name}` differs from the one in `chat_template_kwargs`"
            )));
        }
    }
    Ok(variables)
}

/// Whether a message that `is_wanted` holds `text`, as its content or its reasoning.
pub(crate) fn has_text(chat: &Conversation, text: &str, is_wanted: fn(&Value) -> bool) -> bool {
    chat.messages.iter().filter(|it| is_wanted(it)).any(|message| {
        let mut reasoning = REASONING_KEYS.iter().filter_map(|key| field(message, key)?.as_str());
        text_of(message).contains(text) || reasoning.any(|it| it.contains(text))
    })
}

/// Whether `holds` is true of every text in `value`.
fn is_within(value: &Value, holds: &dyn Fn(&str) -> bool) -> bool {
    match value {
        Value::String(text) => holds(text.trim()),
        Value::Array(items) => items.iter().all(|item| is_within(item, holds)),
        Value::Object(fields) => fields.iter().all(|(key, value)| {
            matches!(key.as_str(), "role" | "from" | "type") || is_within(value, holds)
        }),
        Value::Number(number) => holds(&number.to_string()),
        Value::Bool(_) | Value::Null => true,
    }
}

/// Refuses an unused column that the reply may depend on. `holds` says whether the sample has a
/// text already, in which case the column is only a copy.
pub(crate) fn check_unused(
    columns: &Columns,
    named: &ColumnNames,
    is_chat: bool,
    holds: &dyn Fn(&str) -> bool,
) -> Result<()> {
    for (name, value) in columns.unused() {
        let is = |names: &[&str]| is_one_of(name, names);
        let what = match () {
            _ if is(SYSTEM_COLUMNS) || is(&["instructions"]) => "a system prompt",
            _ if is(CONTEXT_COLUMNS) || is(&["documents"]) || is_chat && is(&["input"]) => {
                "context"
            }
            _ if is_chat && is(&["choices", "options"]) => "answers to choose from",
            _ if is(HISTORY_COLUMNS) => "earlier turns",
            _ if is(&["tool_calls", "function_call"]) => "tool calls",
            _ if is(TOOL_COLUMNS) => "tool definitions",
            _ if is(REASONING_COLUMNS) && is_reasoning(value) => "reasoning",
            _ if named.optional().any(|it| it.eq_ignore_ascii_case(name)) => "text",
            _ => continue,
        };
        if is_within(value, holds) {
            continue;
        }
        let name = excerpt(name);
        let remedy = match is_chat {
            true => "move it into the messages",
            false => {
                "make the row a chat, as in `--columns user=prompt,assistant=completion`, or place \
                 the column with --prompt-template"
            }
        };
        let cause = if is_chat { "that the messages do not have" } else { "that the text lacks" };
        return Err(Error::bad_input(format!("`{name}` holds {what} {cause}"))
            .with_hint(format!("{remedy}; to train without it, pass `--ignore-columns {name}`")));
    }
    Ok(())
}
