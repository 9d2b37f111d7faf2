//! Adds the columns that a reply depends on to a chat: context, history, system prompt and tools.

use std::borrow::Cow;

use serde_json::{Map, Value, json};
use trainio_core::{Error, Result, Task};

use crate::column_names::ColumnNames;
use crate::column_names::ignore_option;
use crate::columns::{
    Columns, field, first_field, is_empty, is_one_of, is_printed_list, printed_by_python,
    wrong_type,
};
use crate::copies::{self, is_in_chat};
use crate::flags::as_bool;
use crate::messages::{
    self, REASONING_KEYS, Rules, expand_pairs, is_reply, is_system, message, role_name, text_of,
};
use crate::reasoning::{self, Kind};
use crate::{Conversation, Shape, tools};

pub(crate) const SYSTEM_COLUMNS: &[&str] =
    &["system", "system_prompt", "sys_prompt", "system_message", "system_instruction"];
pub(crate) const CONTEXT_COLUMNS: &[&str] = &["context", "contexts", "passage"];
pub(crate) const HISTORY_COLUMNS: &[&str] = &["history", "chat_history", "conversation_history"];
pub(crate) const TOOL_COLUMNS: &[&str] = &["tools", "functions", "available_tools"];
const VARIABLE_COLUMNS: &[&str] = &["documents", "enable_thinking", "reasoning_effort"];
const KWARGS_COLUMNS: &[&str] = &["chat_template_kwargs", "template_kwargs"];

/// The name and entries of the history column, unless `entries` already contain those turns.
pub(crate) fn history<'a>(
    columns: &Columns<'a>,
    rules: Rules,
    entries: &[Value],
    shape: Shape,
) -> Result<Option<(&'a str, Vec<Value>)>> {
    let found = columns.unused().find(|(name, _)| is_one_of(name, HISTORY_COLUMNS));
    let Some((name, value)) = found else { return Ok(None) };
    let has_message_list = shape.has_message_list();
    // A history that is a single string has no turns to add, so it must repeat the messages.
    if has_message_list && value.as_str().is_some_and(|it| !it.trim_start().starts_with('[')) {
        return Ok(None);
    }
    let history = expand_pairs(columns.list(name)?).into_owned();
    if has_message_list {
        let turns = |entries: &[Value]| -> Result<Vec<_>> {
            let messages = messages::normalise(entries.into(), rules)?;
            let turn = |it| (role_name(it).to_owned(), text_of(it).trim().to_owned());
            Ok(messages.iter().map(turn).collect())
        };
        let earlier = turns(&history).map_err(|error| error.at(format_args!("`{name}`")))?;
        if turns(entries)?.windows(earlier.len().max(1)).any(|it| it == earlier) {
            return Ok(None);
        }
    }
    Ok(Some((name, history)))
}

/// Adds `history` and the row's other columns to a chat. A column that the messages already
/// contain, or that contradicts them, is left for [`crate::unused`] to check.
pub(crate) fn add<'a>(
    chat: &mut Conversation<'a>,
    history: Vec<Value>,
    columns: &Columns<'a>,
    names: &ColumnNames,
    (shape, task): (Shape, Task),
) -> Result<()> {
    // A column that the user names is added even if it looks like a copy.
    let find = |named: &Option<String>, is_usual: &dyn Fn(&str, &Value) -> bool| {
        let found = columns.unused().find(|(name, value)| match named {
            Some(named) => named.eq_ignore_ascii_case(name),
            None => is_usual(name, value),
        });
        found.map(|(name, _)| name)
    };
    let is_prompt = |message: &Value| !is_reply(message);

    // One column of reasoning cannot belong to both sides of a pair.
    if matches!(task, Task::Sft | Task::Feedback)
        && let Some(name) = find(&names.reasoning, &|name, value| {
            reasoning::kind(name, value, columns) == Kind::Certain
                && !is_in_chat(value, chat, is_reply, copies::repeats)
        })
        && let Some(reply) = only_reply_without_reasoning(&chat.messages)
    {
        chat.messages.to_mut()[reply]["reasoning_content"] = text(columns, name)?.into();
    }
    // A message list was often built from the context, so any mention of it counts as a copy.
    let test = if shape.has_message_list() { copies::mentions } else { copies::repeats };
    if let Some(name) = find(&names.context, &|name, value| {
        is_one_of(name, CONTEXT_COLUMNS) && !is_in_chat(value, chat, is_prompt, test)
    }) && let Some(first) = chat.messages.iter().position(|it| role_name(it) == "user")
        && field(&chat.messages[first], "untrained_ranges").is_none()
    {
        let context = text(columns, name)?.unwrap_or_default();
        let bare = text_of(&chat.messages[first]).into_owned();
        let prompt = format!("{context}\n\n{bare}");
        chat.bare_prompt = history.is_empty().then_some(bare);
        chat.messages.to_mut()[first]["content"] = prompt.into();
    }
    if !history.is_empty() {
        let start = chat.messages.iter().take_while(|it| is_system(it)).count();
        chat.messages.to_mut().splice(start..start, history);
    }
    if let Some(name) = find(&names.system, &|name, value| {
        (is_one_of(name, SYSTEM_COLUMNS) || shape == Shape::Responses && name == "instructions")
            && !is_in_chat(value, chat, is_prompt, copies::repeats)
    }) {
        let has_own = is_system(&chat.messages[0]);
        let is_replaced = has_own && text_of(&chat.messages[0]).trim().is_empty();
        // The Responses API puts `instructions` before any system message of the input.
        if !has_own || is_replaced || name == "instructions" {
            let system = system_text(columns, name)?.map(|text| message("system", &text));
            chat.messages.to_mut().splice(..usize::from(is_replaced), system);
        }
    }
    chat.tools = read_tools(columns, shape)?;
    chat.template_kwargs = read_variables(columns)?;
    Ok(())
}

/// The index of the only trained reply, unless that reply already has reasoning.
fn only_reply_without_reasoning(messages: &[Value]) -> Option<usize> {
    let mut replies = (0..messages.len())
        .filter(|&index| is_reply(&messages[index]) && messages[index]["weight"] != 0);
    let index = replies.next_back().filter(|_| replies.next().is_none())?;
    let has_key = |key: &&str| field(&messages[index], key).is_some_and(|it| !is_empty(it));
    let has_own =
        REASONING_KEYS.iter().any(has_key) || text_of(&messages[index]).contains("</think>");
    (!has_own).then_some(index)
}

/// Reads a column of text. A list of texts or text parts is joined with empty lines.
pub(crate) fn text<'a>(columns: &Columns<'a>, name: &str) -> Result<Option<Cow<'a, str>>> {
    let Some(value @ (Value::Array(_) | Value::Object(_))) = columns.get(name) else {
        let Some(text) = columns.optional_text(name)? else { return Ok(None) };
        if is_printed_list(&text) {
            return Err(printed_by_python(name));
        }
        // A CSV file holds a list as JSON text.
        let texts = serde_json::from_str::<Vec<String>>(&text).ok().filter(|it| !it.is_empty());
        return Ok(Some(texts.map_or(text, |texts| texts.join("\n\n").into())));
    };
    let text = joined_texts(value).ok_or_else(|| {
        wrong_type(name, "text or a list of texts", value)
            .with_hint(format!("to train without it, pass {}", ignore_option(&[name])))
    })?;
    Ok(Some(text).filter(|text| !text.is_empty()).map(Cow::Owned))
}

/// Reads a system prompt. A CSV file may store its content parts as JSON text.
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
    let Some(name) = columns.first_filled(TOOL_COLUMNS) else {
        return bedrock_tools(columns)?.map_or_else(|| metadata_tools(columns), |it| Ok(Some(it)));
    };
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

/// Nemotron's datasets keep tool definitions under `tools` in `metadata`, which is JSON text.
fn metadata_tools<'a>(columns: &Columns<'a>) -> Result<Option<Cow<'a, [Value]>>> {
    const NAME: &str = "metadata";
    let metadata = match columns.find(NAME) {
        Some(Value::String(text)) if text.contains("\"tools\"") => {
            Cow::Owned(trainio_chat::parse_json(text).unwrap_or_default())
        }
        Some(metadata) => Cow::Borrowed(metadata),
        None => return Ok(None),
    };
    // Other metadata may list tools by name only.
    let is_definition =
        |tool| first_field(tool, &["function", "parameters", "input_schema"]).is_some();
    let tools = field(&metadata, "tools").and_then(|it| tools::tool_list(NAME, it).ok());
    let Some(tools) = tools.as_deref().filter(|it| it.iter().any(is_definition)) else {
        return Ok(None);
    };
    columns.get(NAME);
    Ok(Some(tools::normalise(tools.into(), true)?.into_owned().into()))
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
