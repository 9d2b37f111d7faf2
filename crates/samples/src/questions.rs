//! The questions in a row of a test set.

use serde_json::Value;
use trainio_core::{Error, Result};
use trainio_rows::{Row, missing_key, require_key};

use crate::columns::{as_list, first_field, is_blank, is_one_of};

/// The usual names of the column with the question, the most telling first.
const QUESTION_COLUMNS: &[&str] = &[
    "question",
    "problem",
    "problem_statement",
    "question_content",
    "question_stem",
    "prompt",
    "instruction",
    "query",
    "messages",
    "conversations",
    "conversation",
    "turns",
    "input",
    "inputs",
    "ctx",
    "goal",
    "sentence",
    "text",
];

/// The text in the column `key`, or else in the first usual column. A chat gives each user message.
pub fn questions_of(row: &Row, key: Option<&str>) -> Result<Vec<String>> {
    let filled = |wanted: &str| {
        row.iter().find(|(name, value)| is_one_of(name, &[wanted]) && !is_blank(value))
    };
    let (name, value) = match key {
        Some(key) => (key, require_key(row, key)?),
        None => QUESTION_COLUMNS
            .iter()
            .find_map(|name| Some((*name, filled(name)?.1)))
            .ok_or_else(|| {
                missing_key("question", row.keys())
                    .with_hint("name the column with the questions, as in `--question-key title`")
            })?,
    };
    let is_list = value.is_array() || value.as_str().is_some_and(|text| text.starts_with("[{\""));
    let mut questions: Vec<String> = match is_list.then(|| as_list(name, value).ok()).flatten() {
        Some(turns) => turns.iter().filter(|turn| is_from_user(turn)).map(text_in).collect(),
        None => vec![text_in(value)],
    };
    // The task may be in one column and its subject in another, and a leak may have only the subject.
    if let ([question], Some((_, input))) = (&mut questions[..], filled("input"))
        && key.is_none()
        && ["instruction", "prompt"].contains(&name)
    {
        let input = text_in(input);
        if name == "instruction" {
            *question += &format!("\n{input}");
        }
        questions.push(input);
    }
    questions.retain(|question| !question.trim().is_empty());
    match questions.is_empty() {
        true => Err(Error::bad_row(format!("`{name}` holds no question"))
            .with_hint("correct the test set, or name another column with `--question-key`")),
        false => Ok(questions),
    }
}

/// The answers to choose from, if the row has any.
pub fn choices_of(row: &Row) -> String {
    let found = row.iter().find(|(name, _)| is_one_of(name, &["choices", "options", "endings"]));
    found.map(|(_, choices)| text_in(choices)).unwrap_or_default()
}

fn is_from_user(turn: &Value) -> bool {
    first_field(turn, &["role", "from"])
        .and_then(|(_, role)| role.as_str())
        .is_none_or(|role| is_one_of(role, &["user", "human"]))
}

/// The text of a string, a message, a content part or a list of those.
fn text_in(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) => number.to_string(),
        Value::Array(items) => Vec::from_iter(items.iter().map(text_in)).join("\n"),
        other => first_field(other, &["content", "value", "text", "stem"])
            .map(|(_, inner)| text_in(inner))
            .unwrap_or_default(),
    }
}
