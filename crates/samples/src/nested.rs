//! Moves what some layouts keep inside one column into columns of its own.

use serde_json::Value;
use trainio_core::display::{counted, excerpt};
use trainio_core::{Error, Result};
use trainio_rows::{RawRow, Row};

use crate::columns::{ParsedRow, as_list, field, is_among, is_empty, wrong_type};
use crate::flags::as_number;
use crate::shape::holds_messages;

/// Parses a row. OpenAI's `input` object gives the columns `messages` and `tools`.
pub(crate) fn parse_request(raw: &RawRow, ignored: &[String]) -> Result<ParsedRow> {
    let mut parsed = ParsedRow::new(raw)?;
    let request = match parsed.row.get("input").filter(|_| !is_among("input", ignored)) {
        Some(Value::String(text)) if text.starts_with('{') => trainio_chat::parse_json(text).ok(),
        Some(Value::Object(request)) => Some(request.clone()),
        _ => None,
    };
    let Some(request) = request.filter(|it: &Row| it.get("messages").is_some_and(holds_messages))
    else {
        return Ok(parsed);
    };
    parsed.row.shift_remove("input");
    for (key, value) in request {
        add(&mut parsed.row, key, value, "input")?;
    }
    Ok(parsed)
}

/// Like [`parse_request`]. NeMo-RL's ranked `completions` also become `chosen` and `rejected`.
pub(crate) fn parse_pair(raw: &RawRow, ignored: &[String]) -> Result<ParsedRow> {
    const NAME: &str = "completions";
    let mut parsed = parse_request(raw, ignored)?;
    let row = &mut parsed.row;
    let listed = row.get(NAME).filter(|it| !is_empty(it) && !is_among(NAME, ignored));
    let Some(list) = listed.and_then(|it| as_list(NAME, it).ok()) else { return Ok(parsed) };
    if !list.iter().any(|it| field(it, "rank").is_some()) {
        return Ok(parsed);
    }
    let [first, second] = &list[..] else {
        let found = counted(list.len() as u64, "completion");
        return Err(Error::bad_row(format!("it ranks {found}, and a pair has two"))
            .with_hint("write one row for each pair that is to be trained on"));
    };
    let rank = |it: &Value| {
        let rank = as_number(&it["rank"]).filter(|rank| rank.is_finite());
        rank.ok_or_else(|| wrong_type("rank", "a number", &it["rank"]))
    };
    let sides = match rank(first)? - rank(second)? {
        0.0 => return Err(Error::bad_row("its two completions have the same rank")),
        ..0.0 => [first, second],
        _ => [second, first],
    };
    let sides = sides.map(|it| it["completion"].clone());
    row.shift_remove(NAME);
    for (name, side) in ["chosen", "rejected"].into_iter().zip(sides) {
        add(row, name.into(), side, NAME)?;
    }
    Ok(parsed)
}

fn add(row: &mut Row, name: String, value: Value, from: &str) -> Result<()> {
    if row.get(&name).is_some_and(|own| !is_empty(own) && *own != value) {
        let name = excerpt(&name);
        return Err(Error::bad_row(format!(
            "the column `{name}` differs from what `{from}` holds"
        ))
        .with_hint("keep only one of the two"));
    }
    row.insert(name, value);
    Ok(())
}
