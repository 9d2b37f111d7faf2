//! Reads a chat row of any shape into a [`Conversation`].

use std::borrow::Cow;

use serde_json::Value;
use trainio_core::display::{excerpt, shell_quoted};
use trainio_core::{Error, Result, Task};

use crate::column_names::ColumnNames;
use crate::column_names::{columns_option, ignore_option};
use crate::columns::{Columns, wrong_type};
use crate::messages::{self, Rules, expand_pairs, is_reply, is_system, message, role_name};
use crate::shape::{ALPACA_OUTPUT_COLUMNS, COMPLETION_COLUMNS, QUESTION_COLUMNS};
use crate::{Conversation, Shape, completion, context, copies, other_tasks, row_flags, shape};

pub(crate) struct ChatRow<'a, 'r> {
    pub columns: &'r Columns<'a>,
    pub names: &'r ColumnNames,
    pub rules: Rules<'r>,
    pub task: Task,
}

/// The messages before a reply that is in another column, or that is yet to be generated.
pub(crate) struct Prompt {
    pub messages: Vec<Value>,
    pub shape: Shape,
}

impl<'a, 'r> ChatRow<'a, 'r> {
    pub(crate) fn read(&self, shape: Shape) -> Result<Conversation<'a>> {
        let mut chat = self.complete(self.entries(shape)?, shape)?;
        // A label judges what follows the last prompt. Earlier replies are only its context.
        if self.task == Task::Feedback && shape.has_message_list() && self.names.assistant.is_none()
        {
            let last_reply = chat.messages.iter().rposition(is_reply).unwrap_or(0);
            chat.switch_off_replies(completion::prompt_end(&chat.messages[..last_reply]));
        }
        Ok(chat)
    }

    /// The chat of `entries`, with the history, system prompt, tools and flags of the row.
    pub(crate) fn complete(
        &self,
        mut entries: Cow<'a, [Value]>,
        shape: Shape,
    ) -> Result<Conversation<'a>> {
        let Self { columns, names, rules, task } = *self;
        let (history_name, mut history) =
            context::history(columns, rules, &entries, shape)?.unwrap_or_default();
        if task != Task::Sft {
            history.iter_mut().filter(|it| is_reply(it)).for_each(|it| rules.switch_off(it));
        }
        let num_entries = history.len() + entries.len();
        let mut flag_lists = row_flags::flag_lists(columns)?;
        for list in flag_lists.extract_if(.., |list| list.trains.len() == num_entries) {
            list.apply_to_messages(in_order(entries.to_mut(), &mut history), rules)?;
        }
        let mut messages = messages::normalise(entries, rules)?;
        if !history.is_empty() {
            history = messages::normalise(history.into(), rules)
                .map_err(|error| error.at(format_args!("`{history_name}`")))?
                .into_owned();
        }
        for list in flag_lists {
            list.apply_to_replies(in_order(messages.to_mut(), &mut history), num_entries)?;
        }
        let mut chat =
            Conversation { messages, tools: None, template_kwargs: None, bare_prompt: None };
        if !history.is_empty() || columns.unused().next().is_some() {
            context::add(&mut chat, history, columns, names, (shape, task))?;
        }
        if task == Task::Prompts {
            return Ok(chat);
        }

        // RL data ends the chat with a prompt, and can keep the last reply in a separate column.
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
                .unwrap_or(columns.best_of(usual).or_else(null).unwrap_or(usual[0]).to_owned())
        };
        let reply = |usual| or_first(&names.assistant, usual);
        let entries = match shape {
            Shape::Alpaca => {
                self.append_completion(self.read_instruction()?, &reply(ALPACA_OUTPUT_COLUMNS))?
            }
            Shape::QuestionAnswer => {
                let reply = reply(shape::answer_columns(columns));
                let has_prompt = QUESTION_COLUMNS.iter().any(|it| columns.find(it).is_some());
                if names.user.is_none() && names.assistant.is_some() && !has_prompt {
                    return self.read_reply_with_prompt(&reply).map(Cow::Owned);
                }
                let fullest = || shape::fullest_question(columns, &reply).map(str::to_owned);
                let prompt = or_first(&names.user.clone().or_else(fullest), QUESTION_COLUMNS);
                self.append_completion(self.read_messages(&prompt, "user")?, &reply)?
            }
            Shape::PromptCompletion => self.append_completion(
                self.read_messages("prompt", "user")?,
                &reply(COMPLETION_COLUMNS),
            )?,
            Shape::Responses => {
                let mut items = self.read_messages("input", "user")?;
                if names.assistant.is_some() || columns.has("output") {
                    items.extend(self.read_messages(&reply(&["output"]), "assistant")?);
                }
                items
            }
            _ => {
                let name = shape::chat_column(columns, names).unwrap_or("messages");
                let entries = expand_pairs(columns.list(name)?);
                let Some(reply) = &names.assistant else { return Ok(entries) };
                self.append_completion(entries.into_owned(), reply)?
            }
        };
        Ok(entries.into())
    }

    /// The column that holds the prompt of a row with no reply of its own, and the row's shape.
    /// Without `takes_chat`, a column such as `messages` counts only if the user has named it.
    pub(crate) fn prompt_column(&self, takes_chat: bool) -> Option<(&'r str, Shape)> {
        let Self { columns, names, .. } = *self;
        let as_chat = |name| (name, Shape::Messages);
        let as_question = |name| (name, Shape::QuestionAnswer);
        let lists = |name| columns.find(name).is_some_and(shape::holds_messages).then_some(name);
        let chat = columns.first_filled(shape::CHAT_COLUMNS).filter(|_| takes_chat);
        let instruction = columns.first_filled(&["instruction"]).map(|name| (name, Shape::Alpaca));
        let question =
            || shape::fullest_question(columns, "").or(columns.first_filled(QUESTION_COLUMNS));
        (names.user.as_deref().map(as_question))
            .or(names.messages.as_deref().or(lists("prompt")).or(chat).map(as_chat))
            .or(instruction)
            .or_else(|| question().or(columns.first_filled(&["input"])).map(as_question))
            .or_else(|| lists("context").map(as_chat))
            .or_else(|| columns.best_of(QUESTION_COLUMNS).map(as_question))
    }

    /// Refuses a `prompt` that was passed over for another column, unless `chat` has its text.
    pub(crate) fn check_prompt_is_in(&self, chat: &Conversation) -> Result<()> {
        let unused = self.columns.find("prompt").filter(|it| !self.columns.is_used(it));
        if unused.is_none_or(|it| copies::is_in_chat(it, chat, |_| true, copies::mentions)) {
            return Ok(());
        }
        Err(Error::bad_input(
            "the prompt is read from another column, and `prompt` holds other text",
        )
        .with_hint(format!("rename that column, or pass {}", ignore_option(&["prompt"]))))
    }

    /// Reads the prompt that [`Self::prompt_column`] has found.
    pub(crate) fn read_prompt(&self, name: &str, shape: Shape) -> Result<Prompt> {
        let messages = match shape {
            Shape::Alpaca => self.read_instruction()?,
            Shape::Messages => expand_pairs(self.columns.list(name)?).into_owned(),
            _ => self.read_messages(name, "user")?,
        };
        let shape = if shape == Shape::Messages { Shape::of_messages(&messages) } else { shape };
        Ok(Prompt { messages, shape })
    }

    /// Alpaca's `instruction` and `input`, as one user message.
    fn read_instruction(&self) -> Result<Vec<Value>> {
        let Self { columns, names, .. } = *self;
        let instruction = Some(columns.text("instruction")?).filter(|it| !it.is_empty());
        let context = context::text(columns, names.context.as_deref().unwrap_or("context"));
        let parts = [instruction, columns.optional_text("input")?, context?];
        Ok(vec![message("user", &parts.into_iter().flatten().collect::<Vec<_>>().join("\n"))])
    }

    /// Reads a column that holds text for `role`, one message, or a list of messages.
    pub(crate) fn read_messages(&self, name: &str, role: &str) -> Result<Vec<Value>> {
        match self.columns.require(name)? {
            value if shape::holds_messages(value) => {
                Ok(expand_pairs(self.columns.list(name)?).into_owned())
            }
            one @ Value::Object(_) if !role_name(one).is_empty() => Ok(vec![one.clone()]),
            text if self.task == Task::Preference
                && let Some(one) = shape::message_in_text(text) =>
            {
                Ok(vec![one])
            }
            other @ (Value::Array(_) | Value::Object(_)) => {
                Err(wrong_type(name, "text or a list of messages", other))
            }
            _ => Ok(vec![message(role, &self.columns.text(name)?)]),
        }
    }

    /// Appends the column `name` to a prompt.
    fn append_completion(&self, prompt: Vec<Value>, name: &str) -> Result<Vec<Value>> {
        completion::join(prompt, self.read_messages(name, "assistant")?, self.rules)
    }

    /// Reads a reply column that includes its prompt, as in preference data with no prompt column.
    fn read_reply_with_prompt(&self, name: &str) -> Result<Vec<Value>> {
        let mut prompt = self.read_messages(name, "assistant")?;
        let replies = prompt.split_off(completion::prompt_end(&prompt));
        if prompt.is_empty() {
            let (name, columns) = (excerpt(name), self.columns.names());
            return Err(Error::bad_row(format!(
                "`{name}` is not a list of messages with a prompt, and no other column is known to \
                 hold the prompt; the columns are {columns}"
            ))
            .with_hint(format!(
                "name the prompt, as in {}; if `{name}` is a whole transcript, train all of it as \
                 text with `--prompt-template {}`",
                columns_option(&format!("user=title,assistant={name}")),
                shell_quoted(&format!("{{{name}}}"))
            )));
        }
        completion::join(prompt, replies, self.rules)
    }
}

/// The messages in the order of the sample, in which the history follows the system messages.
fn in_order<'m>(
    messages: &'m mut [Value],
    history: &'m mut [Value],
) -> impl Iterator<Item = &'m mut Value> {
    let start = messages.iter().take_while(|it| is_system(it)).count();
    let (system, rest) = messages.split_at_mut(start);
    system.iter_mut().chain(history).chain(rest)
}
