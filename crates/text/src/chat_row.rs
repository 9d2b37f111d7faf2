//! Every shape of row that is a chat, read into a [`Conversation`].

use std::borrow::Cow;

use serde_json::Value;
use trainio_core::{Error, Result};

use crate::column_names::ColumnNames;
use crate::columns::{Columns, first_field, wrong_type};
use crate::messages::{self, Rules, expand_pairs, is_reply, message, role_name};
use crate::shape::{ALPACA_OUTPUT_COLUMNS, COMPLETION_COLUMNS, QUESTION_COLUMNS};
use crate::{Conversation, Shape, context, other_tasks, row_flags, shape};

pub(crate) struct ChatRow<'a, 'r> {
    pub columns: &'r Columns<'a>,
    pub names: &'r ColumnNames,
    pub rules: Rules<'r>,
}

impl<'a> ChatRow<'a, '_> {
    pub fn read(&self, shape: Shape) -> Result<Conversation<'a>> {
        let Self { columns, names, rules } = *self;
        let mut entries = self.entries(shape)?;
        let num_entries = entries.len();
        let mut flag_lists = row_flags::flag_lists(columns)?;
        for list in flag_lists.extract_if(.., |list| list.trains.len() == num_entries) {
            list.apply_to_messages(entries.to_mut(), rules)?;
        }
        let mut messages = messages::normalise(entries, rules)?;
        for list in flag_lists {
            list.apply_to_replies(messages.to_mut(), num_entries)?;
        }
        let mut chat = Conversation { messages, tools: None, template_kwargs: None };
        if columns.unused().next().is_some() {
            context::add(&mut chat, self, shape)?;
        }

        // A chat that ends in a prompt can have its last reply in a column, as data for RL has.
        let ends_in_prompt = chat.messages.last().is_some_and(|last| role_name(last) == "user");
        let has_no_reply = !rules.trains_all && !chat.messages.iter().any(is_reply);
        if has_no_reply || ends_in_prompt && names.assistant.is_none() && shape::has_answer(columns)
        {
            return Err(other_tasks::no_reply(columns));
        }
        Ok(chat)
    }

    /// The messages as the row has them, in any layout.
    fn entries(&self, shape: Shape) -> Result<Cow<'a, [Value]>> {
        let Self { columns, names, .. } = *self;
        let or_first = |named: &Option<String>, usual: &[&'static str]| {
            // A null column is named in the error, unless a later one holds a value.
            let null = || usual.iter().copied().find(|name| columns.find(name).is_some());
            named
                .clone()
                .unwrap_or(columns.first_of(usual).or_else(null).unwrap_or(usual[0]).to_owned())
        };
        let reply = |usual| or_first(&names.assistant, usual);
        let entries = match shape {
            Shape::Alpaca => {
                let instruction = Some(columns.text("instruction")?).filter(|it| !it.is_empty());
                let context = names.context.as_deref().unwrap_or("context");
                let parts = [
                    instruction,
                    columns.optional_text("input")?,
                    context::text(columns, context)?,
                ];
                let prompt = parts.into_iter().flatten().collect::<Vec<_>>().join("\n");
                self.complete(vec![message("user", &prompt)], &reply(ALPACA_OUTPUT_COLUMNS))?
            }
            Shape::QuestionAnswer => {
                let prompt = self.side(&or_first(&names.user, QUESTION_COLUMNS), "user")?;
                self.complete(prompt, &reply(shape::answer_columns(columns)))?
            }
            Shape::PromptCompletion => {
                self.complete(self.side("prompt", "user")?, &reply(COMPLETION_COLUMNS))?
            }
            Shape::Responses => {
                let mut items = self.side("input", "user")?;
                if names.assistant.is_some() || columns.has("output") {
                    items.extend(self.side(&reply(&["output"]), "assistant")?);
                }
                items
            }
            _ => {
                let name = shape::chat_column(columns, names).unwrap_or("messages");
                let entries = expand_pairs(columns.list(name)?);
                let Some(reply) = &names.assistant else { return Ok(entries) };
                self.complete(entries.into_owned(), reply)?
            }
        };
        Ok(entries.into())
    }

    /// A column that holds text for `role`, one message, or a list of messages.
    fn side(&self, name: &str, role: &str) -> Result<Vec<Value>> {
        match self.columns.require(name)? {
            value if shape::holds_messages(value) => {
                Ok(expand_pairs(self.columns.list(name)?).into_owned())
            }
            one @ Value::Object(_) if !role_name(one).is_empty() => Ok(vec![one.clone()]),
            other @ (Value::Array(_) | Value::Object(_)) => {
                Err(wrong_type(name, "text or a list of messages", other))
            }
            _ => Ok(vec![message(role, &self.columns.text(name)?)]),
        }
    }

    /// Appends the column `name` to a prompt. Replies inside the prompt are only context, unless
    /// everything is trained.
    fn complete(&self, prompt: Vec<Value>, name: &str) -> Result<Vec<Value>> {
        let completion = self.side(name, "assistant")?;
        // Preference data often has the whole chat in each side, beside a copy of the prompt.
        let is_user = |message: &Value| role_name(message) == "user";
        let text =
            |message: &Value| first_field(message, &["content", "value"]).map(|it| it.1.clone());
        let shared = &prompt[..prompt.iter().rposition(is_user).map_or(0, |last| last + 1)];
        let is_repeated = match shared {
            [] => false,
            [only] => {
                completion.iter().find(|it| is_user(it)).is_some_and(|it| text(it) == text(only))
            }
            _ => completion.starts_with(shared),
        };
        if is_repeated && !completion.first().is_some_and(is_reply) {
            let (own_prompt, replies) = completion.split_at(shared.len());
            return Ok(self.joined(own_prompt.to_vec(), replies));
        }
        if prompt.last().is_some_and(is_reply) && completion.first().is_some_and(is_reply) {
            return Err(Error::bad_row("the prompt ends in a reply that the completion continues")
                .with_hint("move the start of that reply into the completion"));
        }
        Ok(self.joined(prompt, &completion))
    }

    fn joined(&self, mut prompt: Vec<Value>, completion: &[Value]) -> Vec<Value> {
        if !self.rules.trains_all {
            prompt.iter_mut().filter(|it| is_reply(it)).for_each(|it| self.rules.switch_off(it));
        }
        prompt.extend_from_slice(completion);
        prompt
    }
}
