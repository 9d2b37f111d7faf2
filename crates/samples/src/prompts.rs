//! The encoder for RL: a row becomes a prompt, which carries the row's other columns with it.

use serde_json::Value;
use trainio_chat::ChatEncoder;
use trainio_core::display::excerpt;
use trainio_core::{Error, PROMPT, PROMPT_IDS, Result, Sample, Task};
use trainio_rows::{RawRow, Row};
use trainio_tokenizer::Encoder;

use crate::chat_row::ChatRow;
use crate::column_names::ignore_option;
use crate::columns::{Columns, ParsedRow, field, is_among};
use crate::encoder::start_row;
use crate::messages::{is_reply, text_of};
use crate::plain_text::PlainText;
use crate::sft::Content;
use crate::shape::is_plain_text;
use crate::{Conversation, RowEncoder, SampleCounts, SftEncoder, Shape, Texts, nested};

pub(crate) struct PromptEncoder(pub SftEncoder);

impl RowEncoder for PromptEncoder {
    fn chat_encoder(&self) -> Result<&ChatEncoder> {
        self.0.chat_encoder()
    }

    fn encode(
        &self,
        row: &RawRow,
        encoder: &mut Encoder,
        samples: &mut Vec<Sample>,
        counts: &mut SampleCounts,
        texts: Option<Texts<'_>>,
    ) -> Result<()> {
        let (base, ignored) = (&self.0, &self.0.options.ignore_columns);
        let row = nested::parse_request(row, ignored)?;
        let (columns, sample) = (Columns::new(&row, ignored), start_row(samples));
        encoder.take_losses();
        let mut own = SampleCounts::default();
        let (content, shape) = self.read(&columns, &mut own)?;
        base.check(Task::Prompts, shape, &columns, &content)?;
        base.set_split_key(&columns, &content, sample)?;
        let prompt = match content {
            Content::Chat(chat) => self.encode_chat(chat, encoder, &mut sample.ids, &mut own)?,
            _ => self.encode_text(&columns.text(PROMPT)?, encoder, &mut sample.ids)?,
        };
        sample.trained.resize(sample.ids.len(), false);
        sample.ends.push(sample.ids.len());
        sample.set_row(carried_row(prompt, &row, ignored)?);
        base.visit_texts(&columns, samples, texts)?;
        columns.use_all();
        base.count_row(shape, &columns, encoder, &mut own);
        *counts += own;
        Ok(())
    }
}

impl PromptEncoder {
    fn read<'a>(
        &self,
        columns: &Columns<'a>,
        counts: &mut SampleCounts,
    ) -> Result<(Content<'a>, Shape)> {
        let (base, names) = (&self.0, &self.0.column_names);
        let row = ChatRow { columns, names, rules: base.rules(), task: Task::Prompts };
        let Some((name, shape)) = row.prompt_column(true) else {
            let message = format!("it has no prompt; its columns are {}", columns.names());
            return Err(Error::bad_row(message).with_hint(
                "name its column, as in `--columns user=title`, or a whole chat, as in `--columns \
                 messages=chosen`",
            ));
        };
        let is_text = name == PROMPT && is_plain_text(columns.find(name));
        if is_text && !base.has_chat_template() && !names.makes_chat() {
            let mut text = PlainText::default();
            text.push_value(&columns.text(name)?);
            text.start_label();
            return Ok((Content::Text(text), Shape::Text));
        }
        let prompt = row.read_prompt(name, shape)?;
        let (mut messages, shape) = (prompt.messages, prompt.shape);
        let end = messages.iter().rposition(|it| !is_reply(it)).map_or(0, |last| last + 1);
        if end < messages.len() && name == PROMPT {
            return Err(Error::bad_row(
                "its `prompt` ends in a reply, and the model would start another",
            )
            .with_hint("end the prompt with the message that the model is to answer"));
        }
        counts.prompts.num_removed_replies += u64::from(end < messages.len());
        messages.truncate(end);
        let chat = row.complete(messages.into(), shape)?;
        // The messages are written under this name, so what it holds must not be lost.
        row.check_prompt_is_in(&chat)?;
        Ok((Content::Chat(chat), shape))
    }

    /// Appends the ids, and returns the messages from which transformers makes the same ids.
    fn encode_chat(
        &self,
        mut chat: Conversation,
        encoder: &mut Encoder,
        ids: &mut Vec<u32>,
        counts: &mut SampleCounts,
    ) -> Result<Value> {
        for fields in chat.messages.to_mut().iter_mut().filter_map(Value::as_object_mut) {
            let is_flag = |key: &str| matches!(key, "weight" | "untrained_ranges");
            fields.retain(|key, value| !is_flag(key) && (key == "content" || !value.is_null()));
            // With their keys in one order, the messages of all rows can have one type.
            fields.sort_keys();
            if let Some(role) = fields.shift_remove("role") {
                fields.shift_insert(0, "role".into(), role);
            }
        }
        let mut encode = |chat: &Conversation| {
            ids.clear();
            self.0.with_chat(chat, counts, |chats, chat| chats.encode_prompt(chat, encoder, ids))
        };
        let mut found = encode(&chat)?;
        if found.num_reshaped > 0 {
            chat.messages.to_mut().iter_mut().for_each(simplify);
            found = encode(&chat)?;
        }
        if found.num_reshaped > 0 {
            return Err(Error::bad_row(
                "the chat template cannot print these messages or tools in the form that they have",
            )
            .with_hint("an RL trainer applies the template itself, so write them in its form"));
        }
        counts.chats += found;
        counts.num_chats += 1;
        counts.prompts.num_with_own_variables +=
            u64::from(chat.tools.is_some() || chat.template_kwargs.is_some());
        Ok(Value::Array(chat.messages.into_owned()))
    }

    /// Appends the ids that transformers gives for a text, with the tokens that it puts around it.
    fn encode_text(&self, text: &str, encoder: &mut Encoder, ids: &mut Vec<u32>) -> Result<Value> {
        if text.trim().is_empty() {
            return Err(Error::bad_row("`prompt` is empty"));
        }
        let (opening, closing) = self.0.tokenizer.wrapping();
        ids.extend(opening);
        encoder.encode(text, ids)?;
        ids.extend(closing);
        Ok(text.into())
    }
}

/// Gives a message the form that most templates read: one text, and arguments that are objects.
fn simplify(message: &mut Value) {
    let is_text = |part: &Value| part["text"].is_string();
    if field(message, "content")
        .is_none_or(|it| it.as_array().is_some_and(|it| it.iter().all(is_text)))
    {
        message["content"] = text_of(message).into_owned().into();
    }
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
        if let Some(Ok(object)) = arguments.as_str().map(trainio_chat::parse_json::<Row>) {
            *arguments = object.into();
        }
    }
}

/// The row to write, as JSON text: the prompt, and then every column that is not ignored.
fn carried_row(prompt: Value, parsed: &ParsedRow, ignored: &[String]) -> Result<String> {
    let mut row = Row::from_iter([(PROMPT.to_owned(), prompt)]);
    for (name, value) in &parsed.row {
        if name == PROMPT || is_among(name, ignored) || name == PROMPT_IDS && is_ids(value) {
            continue;
        } else if name == PROMPT_IDS {
            return Err(Error::bad_input(
                "`prompt_ids` holds no token ids, and would be replaced by them",
            )
            .with_hint(format!("rename that column, or pass {}", ignore_option(&[name]))));
        } else if parsed.inexact.contains(name) && has_huge_number(value) {
            return Err(Error::bad_row(format!(
                "`{}` has an integer beyond 64 bits, which would be rounded",
                excerpt(name)
            ))
            .with_hint("write it as text, in quotes"));
        }
        row.insert(name.clone(), value.clone());
    }
    Ok(Value::Object(row).to_string())
}

fn is_ids(value: &Value) -> bool {
    value.as_array().map_or(value.is_null(), |items| items.iter().all(Value::is_u64))
}

fn has_huge_number(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_huge_number),
        Value::Object(fields) => fields.values().any(has_huge_number),
        _ => value.is_f64() && value.as_f64().is_some_and(|it| it.abs() >= i64::MAX as f64),
    }
}
