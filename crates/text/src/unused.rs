//! Columns that were not used although the reply may depend on them.

use serde_json::Value;
use trainio_core::display::excerpt;
use trainio_core::{Error, Result};

use crate::Shape;
use crate::column_names::ColumnNames;
use crate::columns::{Columns, field, has_word, is_one_of};
use crate::context::{CONTEXT_COLUMNS, HISTORY_COLUMNS, SYSTEM_COLUMNS, TOOL_COLUMNS};
use crate::copies::{self, Test};
use crate::flags::{as_bool, as_number};
use crate::reasoning::{self, Kind};
use crate::shape::{self, QUESTION_COLUMNS};

/// Beside a question these are its context, but they may also be a title or an address.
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

/// So is a column with one of these words in its name, such as `retrieved_contexts`.
const CONTEXT_WORDS: &[&str] = &["context", "contexts", "ctxs", "docs", "passages"];
/// Unless it only describes the context, as `context_id` does.
const DESCRIBING_WORDS: &[&str] =
    &["id", "ids", "type", "source", "url", "title", "length", "lang"];

pub(crate) struct Unused<'a, 'r> {
    pub columns: &'r Columns<'a>,
    pub names: &'r ColumnNames,
    pub shape: Shape,
    pub is_chat: bool,
}

impl Unused<'_, '_> {
    /// Refuses the first such column, unless it is a copy of something that the sample `holds`.
    pub fn check(&self, holds: &dyn Fn(&Value, Test) -> bool) -> Result<()> {
        for (name, value) in self.columns.unused() {
            let Some((what, part)) = self.meaning(name, value) else { continue };
            let test = if what == "reasoning" { copies::repeats } else { copies::mentions };
            if holds(value, test) {
                continue;
            }
            let name = excerpt(name);
            let remedy = match (self.is_chat, part) {
                (true, Some(part)) => format!("to use it, pass `--columns {part}={name}`"),
                (true, None) => "move it into the messages".to_owned(),
                (false, _) => "make the row a chat, as in `--columns \
                               user=prompt,assistant=completion`, or place the column with \
                               --prompt-template"
                    .to_owned(),
            };
            let lack = if self.is_chat { "the messages do not have" } else { "the text lacks" };
            return Err(Error::bad_input(format!("`{name}` holds {what} that {lack}")).with_hint(
                format!("{remedy}; to train without it, pass `--ignore-columns {name}`"),
            ));
        }
        Ok(())
    }

    /// What a column holds, and the part of `--columns` that would take it. None if it is harmless.
    fn meaning(&self, name: &str, value: &Value) -> Option<(&'static str, Option<&'static str>)> {
        let Self { columns, names, shape, is_chat } = *self;
        let is = |names: &[&str]| is_one_of(name, names);
        let is_document = shape == Shape::Text;
        let is_pair = !is_document && !shape.has_ready_messages();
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
            _ if is(&["tool_calls", "function_call"]) => ("tool calls", None),
            _ if is(TOOL_COLUMNS) => ("tool definitions", None),
            // Whoever names the column of reasoning has chosen among them.
            _ if names.reasoning.is_some() => return None,
            _ => match reasoning::kind(name, value, columns) {
                Kind::Certain => ("reasoning", None),
                Kind::Possible if !is_document => ("reasoning", Some("reasoning")),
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
