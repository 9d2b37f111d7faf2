//! Every kind of chat row, as the messages and tools that a chat template takes.

use std::borrow::Cow;

use serde_json::{Map, Value, json};
use trainio_chat::Chat;
use trainio_core::display::excerpt;
use trainio_core::{Error, Result};

use crate::columns::{Columns, as_list, wrong_type};
use crate::shape::{ALPACA_OUTPUT_COLUMNS, CHAT_COLUMNS};

pub(crate) struct Conversation<'a> {
    messages: Cow<'a, [Value]>,
    tools: Option<Cow<'a, [Value]>>,
    template_kwargs: Option<Cow<'a, Map<String, Value>>>,
}

impl<'a> Conversation<'a> {
    pub fn from_messages(columns: &Columns<'a>) -> Result<Self> {
        Self::new(columns.list(chat_column(columns))?, columns)
    }

    pub fn from_sharegpt(columns: &Columns<'a>) -> Result<Self> {
        let messages = sharegpt_messages(&columns.list(chat_column(columns))?)?;
        let mut conversation = Self::new(messages.into(), columns)?;
        // ShareGPT lists bare functions, where templates expect each inside a typed tool.
        for tool in conversation.tools.iter_mut().flat_map(|tools| tools.to_mut()) {
            if tool.get("name").is_some() && tool.get("type").is_none() {
                *tool = json!({"type": "function", "function": tool.take()});
            }
        }
        Ok(conversation)
    }

    pub fn from_alpaca(columns: &Columns<'a>) -> Result<Self> {
        let mut messages = Vec::new();
        for exchange in columns.optional_list("history")?.iter().flat_map(|history| history.iter())
        {
            let Some([Value::String(ask), Value::String(reply)]) =
                exchange.as_array().map(Vec::as_slice)
            else {
                return Err(wrong_type("history", "a list of [prompt, reply] pairs", exchange));
            };
            messages.extend([message("user", ask), message("assistant", reply)]);
        }
        let instruction = Some(columns.text("instruction")?).filter(|text| !text.is_empty());
        let parts =
            [instruction, columns.optional_text("input")?, columns.optional_text("context")?];
        let ask = parts.into_iter().flatten().collect::<Vec<_>>().join("\n");
        let reply = columns.text(columns.first_of(ALPACA_OUTPUT_COLUMNS).unwrap_or("output"))?;
        messages.extend([message("user", &ask), message("assistant", &reply)]);
        Self::new(messages.into(), columns)
    }

    pub fn from_question_answer(columns: &Columns<'a>) -> Result<Self> {
        let ask = message("user", &columns.text("question")?);
        Self::new(vec![ask, message("assistant", &columns.text("answer")?)].into(), columns)
    }

    /// Messages in two parts. Replies inside the prompt are context, unless all is trained.
    pub fn from_prompt_completion(
        columns: &Columns<'a>,
        completion_column: &str,
        trains_all: bool,
    ) -> Result<Self> {
        let side = |name: &str, role: &str| match columns.require(name)? {
            Value::Array(messages) => Ok(messages.clone()),
            _ => Ok::<_, Error>(vec![message(role, &columns.text(name)?)]),
        };
        let mut messages = side("prompt", "user")?;
        let completion = side(completion_column, "assistant")?;
        let is_reply = |message: &Value| message["role"] == "assistant";
        if messages.last().is_some_and(is_reply) && completion.first().is_some_and(is_reply) {
            return Err(Error::bad_row("the prompt ends in a reply that the completion continues")
                .with_hint("move the start of that reply into the completion"));
        }
        for message in messages.iter_mut().filter(|message| is_reply(message) && !trains_all) {
            message["weight"] = 0.into();
        }
        messages.extend(completion);
        Self::new(messages.into(), columns)
    }

    /// Adds what any chat row may hold beside its messages.
    fn new(mut messages: Cow<'a, [Value]>, columns: &Columns<'a>) -> Result<Self> {
        if messages.is_empty() {
            return Err(Error::bad_row("the chat has no messages"));
        }
        // Tables often hold calls as JSON text, since their arguments have no fixed columns.
        for index in 0..messages.len() {
            if let calls @ Value::String(text) = &messages[index]["tool_calls"] {
                let calls = match text.trim() {
                    "" | "null" => Value::Null,
                    _ => as_list("tool_calls", calls)?.into_owned().into(),
                };
                messages.to_mut()[index]["tool_calls"] = calls;
            }
        }
        // Beside a system message, a `system` column stays unread and is reported as unused.
        if messages[0]["role"] != "system"
            && let Some(system) = columns.optional_text("system")?
        {
            messages.to_mut().insert(0, message("system", &system));
        }
        let tools = columns.optional_list("tools")?.filter(|tools| !tools.is_empty());
        Ok(Self { messages, tools, template_kwargs: template_kwargs(columns)? })
    }

    /// The chat, with `default_tools` if the row brings none.
    pub fn as_chat<'b>(&'b self, default_tools: Option<&'b [Value]>) -> Chat<'b> {
        Chat {
            messages: &self.messages,
            tools: self.tools.as_deref().or(default_tools),
            template_kwargs: self.template_kwargs.as_deref(),
        }
    }
}

/// Tool definitions given for a whole job: a list, one tool, or either as JSON text.
pub fn parse_tools(tools: &Value) -> Result<Vec<Value>> {
    match tools {
        Value::Object(_) => Ok(vec![tools.clone()]),
        Value::String(text) if text.trim_start().starts_with('{') => {
            parse_tools(&format!("[{text}]").into())
        }
        _ => as_list("tools", tools).map(Cow::into_owned),
    }
}

pub(crate) fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

pub(crate) fn chat_column(columns: &Columns) -> &'static str {
    columns.first_of(CHAT_COLUMNS).unwrap_or(CHAT_COLUMNS[0])
}

fn template_kwargs<'a>(columns: &Columns<'a>) -> Result<Option<Cow<'a, Map<String, Value>>>> {
    let Some(name) = columns.first_of(&["chat_template_kwargs", "template_kwargs"]) else {
        return Ok(None);
    };
    let value = columns.require(name)?;
    let not_an_object = || wrong_type(name, "an object", value);
    match value {
        Value::Object(kwargs) => Ok(Some(Cow::Borrowed(kwargs))),
        Value::String(text) if text.is_empty() => Ok(None),
        Value::String(text) => trainio_chat::parse_json(text)
            .map(|kwargs| Some(Cow::Owned(kwargs)))
            .map_err(|cause| not_an_object().with_hint(cause.to_string())),
        _ => Err(not_an_object()),
    }
}

fn sharegpt_messages(turns: &[Value]) -> Result<Vec<Value>> {
    let mut messages: Vec<Value> = Vec::with_capacity(turns.len());
    for (index, turn) in turns.iter().enumerate() {
        let converted = sharegpt_message(turn, index, messages.last());
        messages.push(converted.map_err(|error| error.at(format_args!("turn {}", index + 1)))?);
    }
    Ok(messages)
}

fn sharegpt_message(turn: &Value, index: usize, previous: Option<&Value>) -> Result<Value> {
    let (speaker, text) = speaker_and_text(turn)?;
    let mut converted = match speaker.to_lowercase().as_str() {
        "system" => message("system", text),
        "human" | "user" => message("user", text),
        "gpt" | "assistant" | "chatgpt" | "model" | "bot" => message("assistant", text),
        "function_call" | "tool_call" => {
            json!({"role": "assistant", "content": "", "tool_calls": tool_calls(text, index)?})
        }
        "observation" | "tool" | "function" | "function_response" => {
            let mut result = message("tool", text);
            if let Some([call]) =
                previous.and_then(|it| it["tool_calls"].as_array()).map(Vec::as_slice)
            {
                result["name"] = call["function"]["name"].clone();
                result["tool_call_id"] = call["id"].clone();
            }
            result
        }
        _ => {
            return Err(Error::bad_row(format!("unknown speaker `{}`", excerpt(speaker)))
                .with_hint("use `system`, `human`, `gpt`, `function_call` or `observation`"));
        }
    };
    // Weights, reasoning and the like mean the same in both shapes.
    for (key, value) in turn.as_object().into_iter().flatten() {
        if key != "from" && key != "value" && key != "role" && key != "content" && !value.is_null()
        {
            converted[key] = value.clone();
        }
    }
    Ok(converted)
}

/// The `from` and `value` of a turn.
pub(crate) fn speaker_and_text(turn: &Value) -> Result<(&str, &str)> {
    let field = |name| turn[name].as_str().ok_or_else(|| wrong_type(name, "text", &turn[name]));
    Ok((field("from")?, field("value")?))
}

fn tool_calls(text: &str, turn_index: usize) -> Result<Vec<Value>> {
    let calls = match trainio_chat::parse_json(text) {
        Ok(Value::Array(calls)) => calls,
        Ok(call) => vec![call],
        Err(cause) => {
            return Err(Error::bad_row(format!("the function call is not JSON: {cause}")));
        }
    };
    let typed = |(index, call): (usize, Value)| {
        if !call["name"].is_string() {
            return Err(wrong_type("function_call", "an object with a `name`", &call));
        }
        // ShareGPT has no call ids, and some templates insist on nine letters or digits.
        let id = format!("call{:03}{:02}", turn_index % 1000, index % 100);
        Ok(json!({"id": id, "type": "function", "function": call}))
    };
    calls.into_iter().enumerate().map(typed).collect()
}
