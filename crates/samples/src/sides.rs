//! Reads a preference row of any layout into its two sides: the chosen one, then the rejected one.

use std::borrow::Cow;

use serde_json::Value;
use trainio_core::display::{excerpt, names};
use trainio_core::{Error, Result, Task};

use crate::chat_row::{ChatRow, Prompt};
use crate::column_names::{ColumnNames, columns_option, ignore_option};
use crate::columns::{Columns, as_list, is_blank};
use crate::completion::{is_same, join, prompt_end, repeats_prompt};
use crate::messages::{Rules, expand_pairs, is_reply, is_system, role_name, text_of};
use crate::plain_text::PlainText;
use crate::shape::{COMPLETION_COLUMNS, chat_column, is_plain_text};
use crate::{Conversation, SampleCounts, Shape, copies};

const CHOSEN_COLUMNS: &[&str] = &[
    "chosen",
    "preferred_output",
    "chosen_response",
    "chosen_messages",
    "chosen_completion",
    "chosen_conversation",
    "response_chosen",
    "preferred",
];
const REJECTED_COLUMNS: &[&str] = &[
    "rejected",
    "non_preferred_output",
    "rejected_response",
    "rejected_messages",
    "rejected_completion",
    "rejected_conversation",
    "response_rejected",
    "dispreferred",
    "reject",
];

/// Each side with its prompt. Only what follows the prompt is scored.
pub(crate) enum Sides<'a> {
    Chats([Conversation<'a>; 2]),
    Texts([PlainText; 2]),
}

/// The column of the rejected side, which every layout of pairs has.
pub(crate) fn rejected_column<'n>(columns: &Columns, names: &'n ColumnNames) -> Option<&'n str> {
    names.rejected.as_deref().or_else(|| columns.best_of(REJECTED_COLUMNS))
}

pub(crate) struct PairRow<'a, 'r> {
    pub columns: &'r Columns<'a>,
    pub names: &'r ColumnNames,
    pub rules: Rules<'r>,
}

impl<'a> PairRow<'a, '_> {
    pub(crate) fn read(&self, counts: &mut SampleCounts) -> Result<(Sides<'a>, Shape)> {
        let Self { columns, names, .. } = *self;
        let null =
            |usual: &[&'static str]| usual.iter().copied().find(|it| columns.find(it).is_some());
        let rejected = rejected_column(columns, names).or_else(|| null(REJECTED_COLUMNS));
        let rejected = rejected.ok_or_else(|| no_sides(columns))?;
        // In ms-swift's layouts, the row is one for SFT, and its reply is the chosen side.
        let is_reply_chosen = rejected.starts_with("rejected_") || names.rejected.is_some();
        let is_written = |name: &&str| columns.find(name).is_some_and(|it| !is_blank(it));
        let chosen = names.chosen.as_deref().or(columns.best_of(CHOSEN_COLUMNS).filter(is_written));
        let ends_in_reply = |name: &&str| {
            let messages = columns.find(name).and_then(|it| as_list(name, it).ok());
            messages.is_some_and(|it| expand_pairs(it).last().is_some_and(is_reply))
        };
        // An empty cell under `chosen` is an empty reply, unless the row has its reply elsewhere.
        let chat = chat_column(columns, names).filter(|name| {
            is_reply_chosen
                && chosen.is_none()
                && (columns.first_of(CHOSEN_COLUMNS).is_none() || ends_in_reply(name))
        });
        let (prompt, sides) = match chat {
            Some(chat) => self.split_chat(chat, rejected)?,
            None => {
                let reply = || columns.best_of(COMPLETION_COLUMNS).filter(|_| is_reply_chosen);
                let empty = || columns.first_of(CHOSEN_COLUMNS).or_else(|| null(CHOSEN_COLUMNS));
                let chosen = chosen.or_else(reply).or_else(empty);
                let sides = [chosen.ok_or_else(|| no_sides(columns))?, rejected];
                if self.is_plain_text(sides) {
                    return self.read_texts(sides, counts);
                }
                let read = |name| self.chat_row(columns).read_messages(name, "assistant");
                let sides = [read(sides[0])?, read(sides[1])?];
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
        let is_text = |name: &str| is_plain_text(columns.find(name));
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
        // One word may well start both replies by chance.
        let is_distinct =
            |start: &str| start.trim().contains(char::is_whitespace) || start.len() >= 24;
        let is_repeated = given.as_deref().is_some_and(|prompt| {
            is_distinct(prompt) && sides.iter().all(|side| side.starts_with(prompt))
        });
        counts.pairs.num_repeated_prompts += u64::from(is_repeated);
        let (prompt, shape) = match given {
            Some(prompt) => (prompt, Shape::PromptCompletion),
            None => (Cow::Borrowed(shared_start(&sides[0], &sides[1])), Shape::Text),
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
    if a == b {
        return;
    }
    let fork = a.iter().zip(b).take_while(|(a, b)| a == b).count();
    let is_prompt = |side: &[Value]| side.get(fork).is_some_and(|next| !is_reply(next));
    counts.pairs.num_different_prompts += u64::from(is_prompt(a) || is_prompt(b));
    for chat in chats {
        chat.switch_off_replies(fork);
    }
}

/// The text before two sides differ. A space before the difference goes with the replies.
fn shared_start<'t>(chosen: &'t str, rejected: &str) -> &'t str {
    let pairs = chosen.chars().zip(rejected.chars()).take_while(|(a, b)| a == b);
    let shared = &chosen[..pairs.map(|(it, _)| it.len_utf8()).sum()];
    shared.strip_suffix(' ').unwrap_or(shared)
}

fn no_sides(columns: &Columns) -> Error {
    let message =
        format!("it has no chosen and rejected side; its columns are {}", columns.names());
    Error::bad_row(message).with_hint(format!(
        "name them, as in {}; for replies that have a label, use `--task feedback`",
        columns_option("chosen=better,rejected=worse")
    ))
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
