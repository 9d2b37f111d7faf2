//! Refuses rows with unused columns that the reply may depend on, or that belong to another task.

use serde_json::Value;
use trainio_core::display::excerpt;
use trainio_core::{Error, Result, Task};

use crate::Shape;
use crate::column_names::ColumnNames;
use crate::column_names::{columns_option, ignore_option};
use crate::columns::{Columns, field, has_word, is_one_of};
use crate::context::{CONTEXT_COLUMNS, HISTORY_COLUMNS, SYSTEM_COLUMNS, TOOL_COLUMNS};
use crate::copies::{self, TextMatcher};
use crate::flags::{as_bool, as_number};
use crate::media::holds_media;
use crate::other_tasks::{self, is_preference_side, is_quality_label};
use crate::reasoning::{self, Kind};
use crate::shape::{self, QUESTION_COLUMNS};

/// Beside a question, these columns may be its context, or only a title or a URL.
const POSSIBLE_CONTEXT_COLUMNS: &[&str] = &[
    "background",
    "table",
    "paragraph",
    "paragraphs",
    "document",
    "article",
    "articles",
    "knowledge",
    "evidence",
    "schema",
    "db_schema",
];

/// A column with one of these words in its name, such as `retrieved_contexts`, may be context too.
const CONTEXT_WORDS: &[&str] = &["context", "contexts", "ctxs", "docs", "passages"];
/// These words mark a column that only describes the context, as `context_id` does.
const DESCRIBING_WORDS: &[&str] =
    &["id", "ids", "type", "source", "url", "title", "length", "lang"];

/// Refuses a row whose unused columns show that it is for another task. `shape` is `None` for a row
/// of no known shape, which may be a document with its text missing.
pub(crate) fn check_task(task: Task, columns: &Columns, shape: Option<Shape>) -> Result<()> {
    if columns.unused().next().is_none() {
        return Ok(());
    }
    let find = |is_wanted: &dyn Fn(&str, &Value) -> bool| -> Vec<&str> {
        let found = columns.unused().filter(|(name, it)| is_wanted(name, it));
        found.map(|(name, _)| name).collect()
    };
    let is_document = task == Task::Sft && matches!(shape, Some(Shape::Text) | None);

    // A user who names one side of a pair in `--columns` or a template has chosen what to train.
    let is_side_chosen = columns
        .row
        .iter()
        .any(|(name, value)| columns.is_used(value) && is_preference_side(name, value));
    let has_one_reply = matches!(task, Task::Sft | Task::Feedback);
    let sides = find(&is_preference_side);
    if has_one_reply && !sides.is_empty() && !is_side_chosen {
        return Err(other_tasks::preference_pairs(&sides));
    }
    let labels = find(&|name, value| match shape {
        Some(Shape::Text) | None => false,
        Some(Shape::Tokenized) => value.is_boolean() && is_quality_label(name, value),
        _ => is_quality_label(name, value),
    });
    if task == Task::Sft && !labels.is_empty() {
        return Err(other_tasks::labelled_replies(&labels));
    }
    // Beside an article, a column such as `image_url` is only metadata.
    let found =
        find(&|name, value| holds_media(name, value) && !(is_document && name.contains('_')));
    if found.is_empty() { Ok(()) } else { Err(other_tasks::media(&found)) }
}

pub(crate) struct Unused<'a, 'r> {
    pub columns: &'r Columns<'a>,
    pub names: &'r ColumnNames,
    pub shape: Shape,
    pub is_chat: bool,
    pub task: Task,
}

impl Unused<'_, '_> {
    /// Refuses an unused column that the reply may depend on, unless the sample `holds` its text.
    pub(crate) fn check(&self, holds: &dyn Fn(&Value, TextMatcher) -> bool) -> Result<()> {
        for (name, value) in self.columns.unused() {
            let Some((what, part)) = self.meaning(name, value) else { continue };
            let test = if what == "reasoning" { copies::repeats } else { copies::mentions };
            if holds(value, test) {
                continue;
            }
            let (ignore, name) = (ignore_option(&[name]), excerpt(name));
            let remedy = match (self.is_chat, part) {
                (true, Some(part)) => {
                    format!("to use it, pass {}", columns_option(&format!("{part}={name}")))
                }
                (true, None) => "move it into the messages".to_owned(),
                (false, _) if !matches!(self.task, Task::Sft | Task::Feedback) => {
                    "make the row a chat, as in `--columns user=prompt`".to_owned()
                }
                (false, _) => "make the row a chat, as in `--columns \
                               user=prompt,assistant=completion`, or place the column with \
                               `--prompt-template`"
                    .to_owned(),
            };
            let lack = if self.is_chat { "the messages do not have" } else { "the text lacks" };
            return Err(Error::bad_input(format!("`{name}` holds {what} that {lack}"))
                .with_hint(format!("{remedy}; to train without it, pass {ignore}")));
        }
        Ok(())
    }

    /// What a column holds, and the part of `--columns` that would take it. None if it is harmless.
    fn meaning(&self, name: &str, value: &Value) -> Option<(&'static str, Option<&'static str>)> {
        let Self { columns, names, shape, is_chat, task } = *self;
        let is = |names: &[&str]| is_one_of(name, names);
        let is_document = shape == Shape::Text;
        let is_pair = !is_document && !shape.has_message_list();
        let context = Some("context").filter(|_| names.context.is_none());
        let may_be_context = || {
            is(POSSIBLE_CONTEXT_COLUMNS)
                || has_word(name, CONTEXT_WORDS) && !has_word(name, DESCRIBING_WORDS)
        };
        Some(match () {
            _ if names.optional().any(|it| it.eq_ignore_ascii_case(name)) => ("text", None),
            _ if is(SYSTEM_COLUMNS) || is(&["instructions"]) && !is_document => {
                ("a system prompt", None)
            }
            _ if is(CONTEXT_COLUMNS) || is(&["documents"]) => ("context", None),
            _ if is_chat && is(&["input"]) => ("context", context),
            _ if is_pair
                && may_be_context()
                && as_number(value).is_none()
                && as_bool(value).is_none() =>
            {
                ("context", context)
            }
            _ if is_pair && (is(QUESTION_COLUMNS) || is(&["instruction"])) => {
                let is_whole_row =
                    value.as_str().is_some_and(|it| shape::is_whole_row(it, columns));
                return (!is_whole_row).then_some(("a prompt", context));
            }
            _ if is_chat && is(&["choices", "options"]) => ("answers to choose from", None),
            _ if is(HISTORY_COLUMNS) => ("earlier turns", None),
            _ if is(&["function_call"]) && is_tool_choice(value) => return None,
            _ if is(TOOL_COLUMNS) => ("tool definitions", None),
            // The rest is about the reply, and a prompt keeps such columns for its reward.
            _ if task == Task::Prompts => return None,
            _ if is(&["tool_calls", "function_call"]) => ("tool calls", None),
            // A user who names the reasoning column has ruled out the other candidates.
            _ if names.reasoning.is_some() => return None,
            _ => match reasoning::kind(name, value, columns) {
                Kind::Certain => ("reasoning", None),
                Kind::Possible if !is_document => {
                    ("reasoning", Some("reasoning").filter(|_| task != Task::Preference))
                }
                _ => return None,
            },
        })
    }
}

/// In the log of a request, `function_call` says which function the model may call.
fn is_tool_choice(value: &Value) -> bool {
    let is_only_name = |fields: &serde_json::Map<String, Value>| {
        field(value, "name").is_some() && fields.values().filter(|it| !it.is_null()).count() == 1
    };
    value == "auto" || value == "none" || value.as_object().is_some_and(is_only_name)
}
