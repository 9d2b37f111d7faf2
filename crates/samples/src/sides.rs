//! Reads a preference row of any layout into its two sides: the chosen one, then the rejected one.

use std::borrow::Cow;

use serde_json::Value;
use trainio_core::display::{excerpt, names};
use trainio_core::{Error, Result, Task};

use crate::chat_row::{ChatRow, Prompt};
use crate::column_names::{ColumnNames, columns_option, ignore_option};
use crate::columns::{Columns, field, first_field, is_empty};
use crate::completion::{is_same, join, prompt_end, repeats_prompt};
use crate::messages::{REASONING_KEYS, Rules, is_reply, is_system, role_name, text_of};
use crate::plain_text::PlainText;
use crate::shape::is_plain_side;
use crate::side_columns::{self, Chosen};
use crate::{Conversation, SampleCounts, Shape, copies};

/// Each side with its prompt. Only what follows the prompt is scored.
pub(crate) enum Sides<'a> {
    Chats([Conversation<'a>; 2]),
    Texts([PlainText; 2]),
}

pub(crate) struct PairRow<'a, 'r> {
    pub columns: &'r Columns<'a>,
    pub names: &'r ColumnNames,
    pub rules: Rules<'r>,
}

impl<'a> PairRow<'a, '_> {
    pub(crate) fn read(&self, counts: &mut SampleCounts) -> Result<(Sides<'a>, Shape)> {
        let (prompt, sides) = match side_columns::find(self.columns, self.names)? {
            (Chosen::EndOfChat(chat), rejected) => self.split_chat(chat, rejected)?,
            (Chosen::Column(chosen), rejected) if self.is_plain_text([chosen, rejected]) => {
                return self.read_texts([chosen, rejected], counts);
            }
            (Chosen::Column(chosen), rejected) => {
                let read = |name| self.chat_row(self.columns).read_messages(name, "assistant");
                let sides = [read(chosen)?, read(rejected)?];
                (self.read_prompt(&sides, counts)?, sides)
            }
        };
        self.join_chats(prompt, sides, counts)
    }

    fn chat_row<'r>(&'r self, columns: &'r Columns<'a>) -> ChatRow<'a, 'r> {
        ChatRow { columns, names: self.names, rules: self.rules, task: Task::Preference }
    }

    /// As in TRL, a `prompt` and two sides that are all strings get no chat template.
    fn is_plain_text(&self, sides: [&str; 2]) -> bool {
        let Self { columns, names, .. } = *self;
        let is_text = |name: &str| is_plain_side(columns.find(name));
        let prompt = self.chat_row(columns).prompt_column(true);
        !names.makes_chat()
            && sides.into_iter().all(is_text)
            && prompt.is_none_or(|(name, _)| name == "prompt" && is_text(name))
    }

    /// The prompt and the sides of a row whose chat ends in the chosen reply.
    fn split_chat(&self, name: &str, rejected: &str) -> Result<(Option<Prompt>, [Vec<Value>; 2])> {
        let row = self.chat_row(self.columns);
        let (mut messages, other) =
            (row.read_messages(name, "user")?, row.read_messages(rejected, "assistant")?);
        if is_whole_chat(&other) {
            return Ok((None, [messages, other]));
        }
        let chosen = messages.split_off(prompt_end(&messages));
        if chosen.is_empty() {
            return Err(Error::bad_row(format!(
                "`{}` does not end in the chosen reply",
                excerpt(name)
            ))
            .with_hint("name the column that holds it, as in `--columns chosen=response`"));
        }
        Ok((Some(Prompt { shape: Shape::of_messages(&messages), messages }), [chosen, other]))
    }

    /// The prompt that goes before the sides, unless they are whole chats that need none.
    fn read_prompt(
        &self,
        sides: &[Vec<Value>; 2],
        counts: &mut SampleCounts,
    ) -> Result<Option<Prompt>> {
        let (row, is_whole) =
            (self.chat_row(self.columns), sides.iter().all(|it| is_whole_chat(it)));
        // Beside whole chats, a column of messages is a copy of one of them.
        let Some((name, shape)) = row.prompt_column(!is_whole) else {
            return if is_whole { Ok(None) } else { Err(no_prompt(self.columns)) };
        };
        let mut prompt = row.read_prompt(name, shape)?;
        let messages = &mut prompt.messages;
        let (end, chosen) = (prompt_end(messages), &sides[0]);
        if messages.len() - end == chosen.len()
            && messages[end..].iter().zip(chosen).all(|(a, b)| is_same(a, b))
        {
            messages.truncate(end);
        }
        let ends_in_user = messages.last().is_some_and(|last| role_name(last) == "user");
        let is_within = |side: &Vec<Value>| {
            let text = text_of(&messages[0]);
            let mut prompts = side.iter().filter(|it| !is_reply(it));
            messages.len() == 1 && prompts.any(|it| copies::mentions(&text_of(it), &text))
        };
        let is_repeated = sides.each_ref().map(|side| repeats_prompt(messages, side));
        if is_whole && is_repeated != [true; 2] && sides.iter().all(is_within) {
            counts.pairs.num_repeated_prompts += 1;
            return Ok(None);
        }
        let is_other_chat = |(side, is_repeated): (&Vec<Value>, bool)| {
            !is_repeated && is_whole_chat(side) && (ends_in_user || is_system(&side[0]))
        };
        if sides.iter().zip(is_repeated).any(is_other_chat) {
            return Err(Error::bad_row(format!(
                "a side is a whole chat, but its prompt is not the one in `{}`",
                excerpt(name)
            ))
            .with_hint(format!("to use the sides as they are, pass {}", ignore_option(&[name]))));
        }
        counts.pairs.num_repeated_prompts += u64::from(is_repeated.contains(&true));
        Ok(Some(prompt))
    }

    fn join_chats(
        &self,
        prompt: Option<Prompt>,
        sides: [Vec<Value>; 2],
        counts: &mut SampleCounts,
    ) -> Result<(Sides<'a>, Shape)> {
        let is_whole = sides.iter().any(|side| is_whole_chat(side));
        let shape = prompt.as_ref().filter(|_| !is_whole).map(|prompt| prompt.shape);
        let shape = shape.unwrap_or(Shape::of_messages(&sides[0]));
        // Both sides take the row's system prompt, tools and history, so each needs them unused.
        let unused = self.columns.clone();
        let complete = |side: Vec<Value>, columns, name| {
            if !side.iter().any(is_reply) {
                return Err(Error::bad_row(format!("the {name} side has no reply")));
            }
            let entries = match &prompt {
                Some(prompt) => join(prompt.messages.clone(), side, self.rules),
                None => Ok(side),
            };
            let chat = entries.and_then(|it| self.chat_row(columns).complete(it.into(), shape));
            chat.map_err(|error| error.at(format_args!("the {name} side")))
        };
        let [chosen, rejected] = sides;
        let mut chats =
            [complete(chosen, self.columns, "chosen")?, complete(rejected, &unused, "rejected")?];
        self.chat_row(self.columns).check_prompt_is_in(&chats[0])?;
        if is_whole {
            score_from_fork(&mut chats, counts);
        }
        Ok((Sides::Chats(chats), shape))
    }

    fn read_texts(
        &self,
        names: [&str; 2],
        counts: &mut SampleCounts,
    ) -> Result<(Sides<'a>, Shape)> {
        let columns = self.columns;
        let sides = [columns.text(names[0])?, columns.text(names[1])?];
        let given = columns.optional_text("prompt")?;
        let shared = shared_start(&sides[0], &sides[1]);
        let is_repeated = given.as_deref().is_some_and(|prompt| {
            let is_transcript = shared.trim_start().starts_with("Human:");
            is_distinct(prompt) && sides.iter().all(|side| side.starts_with(prompt))
                || is_transcript && shared.contains(prompt.trim())
        });
        counts.pairs.num_repeated_prompts += u64::from(is_repeated);
        let (prompt, shape) = match given {
            Some(prompt)
                if !is_repeated
                    || sides[0].starts_with(&*prompt) && sides[1].starts_with(&*prompt) =>
            {
                (prompt, Shape::PromptCompletion)
            }
            _ => (Cow::Borrowed(shared), Shape::Text),
        };
        if shape == Shape::Text && !is_distinct(&prompt) {
            match columns.find("prompt") {
                Some(Value::Null) => return Err(Error::bad_row("`prompt` is null")),
                Some(_) => counts.num_empty_prompts += u64::from(!prompt.trim().is_empty()),
                None if columns.unused().any(|(_, it)| it.is_string()) => {
                    return Err(no_prompt(columns));
                }
                None => {}
            }
        }
        let num_skipped = if is_repeated || shape == Shape::Text { prompt.len() } else { 0 };
        let texts = sides.each_ref().map(|side| {
            let mut text = PlainText::default();
            text.push_value(&prompt);
            text.start_label();
            text.push_value(&side[num_skipped..]);
            text
        });
        Ok((Sides::Texts(texts), shape))
    }
}

/// Whether a side starts with a prompt of its own.
fn is_whole_chat(side: &[Value]) -> bool {
    side.first().is_some_and(|first| is_system(first) || role_name(first) == "user")
}

/// Switches off the replies that two whole chats share before they first differ.
fn score_from_fork(chats: &mut [Conversation; 2], counts: &mut SampleCounts) {
    let [a, b] = chats.each_ref().map(|chat| &*chat.messages);
    let fork = a.iter().zip(b).take_while(|(a, b)| says_the_same(a, b)).count();
    if fork == a.len().max(b.len()) {
        return;
    }
    let is_prompt = |side: &[Value]| side.get(fork).is_some_and(|next| !is_reply(next));
    counts.pairs.num_different_prompts += u64::from(is_prompt(a) || is_prompt(b));
    for chat in chats {
        chat.switch_off_replies(fork);
    }
}

/// Whether a text is more than one bare word, with which two replies may well start by chance.
fn is_distinct(start: &str) -> bool {
    start.len() >= 24
        || start.len() > 3 && start.trim().contains(|it: char| !it.is_ascii_alphanumeric())
}

/// Whether two messages differ at most in their form, or in keys such as `id`.
fn says_the_same(a: &Value, b: &Value) -> bool {
    let reasoning = |it| first_field(it, REASONING_KEYS).map(|it| it.1).filter(|it| !is_empty(it));
    let calls = |it: &'_ Value| {
        let calls = it["tool_calls"].as_array().into_iter().flatten();
        let functions = calls.map(|call| field(call, "function").unwrap_or(call));
        Vec::from_iter(functions.map(|it| [it["name"].clone(), it["arguments"].clone()]))
    };
    // A tool's result may be data, which has no text.
    let is_same_data = a["content"] == b["content"] || role_name(a) != "tool";
    (role_name(a), text_of(a), reasoning(a), calls(a))
        == (role_name(b), text_of(b), reasoning(b), calls(b))
        && is_same_data
}

/// The text before two sides differ. A space before the difference goes with the replies.
fn shared_start<'t>(chosen: &'t str, rejected: &str) -> &'t str {
    let pairs = chosen.chars().zip(rejected.chars()).take_while(|(a, b)| a == b);
    let shared = &chosen[..pairs.map(|(it, _)| it.len_utf8()).sum()];
    shared.strip_suffix(' ').unwrap_or(shared)
}

fn no_prompt(columns: &Columns) -> Error {
    let unused = Vec::from_iter(columns.unused().map(|(name, _)| name));
    let message = "the sides share no prompt, and no column is known to hold one";
    match unused[..] {
        [] => Error::bad_row(message).with_hint("add the column `prompt`"),
        _ => Error::bad_row(format!("{message}; the other columns are {}", names(&unused)))
            .with_hint(format!(
                "name it, as in {}; if the sides are whole texts, pass {}",
                columns_option(&format!("user={}", excerpt(unused[0]))),
                ignore_option(&unused)
            )),
    }
}
