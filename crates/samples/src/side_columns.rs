//! Finds the columns that hold the two sides of a preference pair.

use trainio_core::display::{excerpt, names};
use trainio_core::{Error, Result};

use crate::column_names::{ColumnNames, columns_option, ignore_option};
use crate::columns::{Columns, as_list, has_word, is_blank};
use crate::messages::{expand_pairs, is_reply};
use crate::other_tasks::is_preference_side;
use crate::shape::{COMPLETION_COLUMNS, chat_column};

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
/// A column with one of these words in its name holds the worse reply in every row.
const WORSE_WORDS: &[&str] =
    &["rejected", "reject", "bad", "worse", "negative", "neg", "dispreferred", "loser", "non"];
/// A column with one of these words in its name may say which of two replies is the better one.
const VERDICT_WORDS: &[&str] = &[
    "winner",
    "preference",
    "preferred",
    "better",
    "safer",
    "chosen",
    "choice",
    "label",
    "labels",
    "score",
    "scores",
    "rating",
    "ratings",
    "rank",
    "vote",
    "votes",
];

/// Where the chosen side is.
pub(crate) enum Chosen<'n> {
    Column(&'n str),
    /// As in ms-swift, the row is one for SFT, and the chat in this column ends in the chosen side.
    EndOfChat(&'n str),
}

/// The column of the rejected side, which every layout of pairs has.
pub(crate) fn rejected_column<'n>(columns: &Columns, names: &'n ColumnNames) -> Option<&'n str> {
    names.rejected.as_deref().or_else(|| columns.best_of(REJECTED_COLUMNS))
}

/// The chosen side, and the column of the rejected one.
pub(crate) fn find<'n>(columns: &Columns, names: &'n ColumnNames) -> Result<(Chosen<'n>, &'n str)> {
    let rejected =
        rejected_column(columns, names).or_else(|| first_present(columns, REJECTED_COLUMNS));
    let rejected = rejected.ok_or_else(|| no_sides(columns))?;
    let chosen = find_chosen(columns, names, rejected).ok_or_else(|| no_sides(columns))?;
    if let Chosen::Column(chosen) = chosen {
        check_order(columns, [chosen, rejected])?;
        check_not_tags(columns, [chosen, rejected])?;
    }
    Ok((chosen, rejected))
}

fn find_chosen<'n>(
    columns: &Columns,
    names: &'n ColumnNames,
    rejected: &str,
) -> Option<Chosen<'n>> {
    let usual = columns.best_of(CHOSEN_COLUMNS).or_else(|| first_present(columns, CHOSEN_COLUMNS));
    let is_written = |name: &&str| columns.find(name).is_some_and(|it| !is_blank(it));
    if let Some(name) = names.chosen.as_deref().or(usual.filter(is_written)) {
        return Some(Chosen::Column(name));
    }
    // In a table that mixes layouts, a row of ms-swift's has an empty cell under `chosen`.
    if usual.is_none() || rejected.starts_with("rejected_") {
        let ends_in_reply = |name: &&str| {
            let messages = columns.find(name).and_then(|it| as_list(name, it).ok());
            messages.is_some_and(|it| expand_pairs(it).last().is_some_and(is_reply))
        };
        let chat = chat_column(columns, names);
        let reply = columns.best_of(COMPLETION_COLUMNS).map(Chosen::Column);
        let unfinished = chat.filter(|_| usual.is_none()).map(Chosen::EndOfChat);
        if let found @ Some(_) =
            chat.filter(ends_in_reply).map(Chosen::EndOfChat).or(reply).or(unfinished)
        {
            return found;
        }
    }
    usual.map(Chosen::Column)
}

/// The first of `names` that the row has, even if it is null. Reading it then gives the error.
fn first_present(columns: &Columns, names: &[&'static str]) -> Option<&'static str> {
    names.iter().copied().find(|name| columns.find(name).is_some())
}

/// Refuses sides such as `response_a` and `response_b` beside a column that says which is better.
fn check_order(columns: &Columns, sides: [&str; 2]) -> Result<()> {
    if has_word(sides[1], WORSE_WORDS) {
        return Ok(());
    }
    let others = columns.unused().map(|(name, _)| name).filter(|name| !sides.contains(name));
    let verdicts = Vec::from_iter(others.filter(|name| has_word(name, VERDICT_WORDS)));
    if verdicts.is_empty() {
        return Ok(());
    }
    let (found, rejected) = (names(&verdicts), excerpt(sides[1]));
    Err(Error::bad_input(format!("{found} may say that `{rejected}` is the better reply"))
        .with_hint(format!(
            "put the better reply of each row in the chosen column, then pass {}",
            ignore_option(&verdicts)
        )))
}

/// Refuses a `chosen` such as `"B"` or `"response_b"`, which only points to another column.
fn check_not_tags(columns: &Columns, sides: [&str; 2]) -> Result<()> {
    const MAX_TAG_BYTES: usize = 24;
    let chosen =
        columns.find(sides[0]).map(|it| it.as_str().map_or(it.is_number().then_some(""), Some));
    let Some(tag) = chosen.flatten().filter(|it| it.len() <= MAX_TAG_BYTES) else { return Ok(()) };
    let is_other = |name: &str| sides.iter().all(|side| !side.eq_ignore_ascii_case(name));
    let replies =
        columns.unused().filter(|(name, it)| is_other(name) && is_preference_side(name, it));
    let (replies, values): (Vec<_>, Vec<_>) = replies.unzip();
    if replies.len() < 2
        || values.iter().any(|it| it.as_str().is_some_and(|it| it.trim() == tag.trim()))
    {
        return Ok(());
    }
    let (chosen, found) = (excerpt(sides[0]), names(&replies));
    Err(Error::bad_input(format!("`{chosen}` seems only to name one of the replies in {found}"))
        .with_hint(format!(
            "put the replies themselves in the two columns; if they are, pass {}",
            ignore_option(&replies)
        )))
}

fn no_sides(columns: &Columns) -> Error {
    let message =
        format!("it has no chosen and rejected side; its columns are {}", columns.names());
    Error::bad_row(message).with_hint(format!(
        "name them, as in {}; for replies that have a label, use `--task feedback`",
        columns_option("chosen=better,rejected=worse")
    ))
}
