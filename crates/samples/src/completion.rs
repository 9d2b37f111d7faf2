//! Joins a prompt and its completion into one list of messages.

use serde_json::Value;
use trainio_core::{Error, Result};

use crate::columns::first_field;
use crate::messages::{Rules, is_reply, is_system, role_name};

/// Replies inside the prompt are only context, unless everything is trained.
pub(crate) fn join(
    mut prompt: Vec<Value>,
    mut completion: Vec<Value>,
    rules: Rules,
) -> Result<Vec<Value>> {
    // Preference data often repeats the prompt at the start of `chosen` and `rejected`.
    if let Some(end) = repeated_prompt_end(&prompt, &completion) {
        prompt.truncate(prompt_end(&prompt));
        prompt = fuller_prompt(prompt, completion.drain(..end).collect())?;
    } else if prompt.last().is_some_and(is_reply) && completion.first().is_some_and(is_reply) {
        return Err(Error::bad_row("the prompt ends in a reply that the completion continues")
            .with_hint("move the start of that reply into the completion"));
    }
    if !rules.trains_all {
        prompt.iter_mut().filter(|it| is_reply(it)).for_each(|it| rules.switch_off(it));
    }
    prompt.append(&mut completion);
    Ok(prompt)
}

/// Whether `completion` has its own copy of the prompt, which [`join`] leaves out.
pub(crate) fn repeats_prompt(prompt: &[Value], completion: &[Value]) -> bool {
    repeated_prompt_end(prompt, completion).is_some()
}

/// The number of messages up to and including the last user message.
pub(crate) fn prompt_end(messages: &[Value]) -> usize {
    messages.iter().rposition(|it| role_name(it) == "user").map_or(0, |last| last + 1)
}

/// Where the completion's own copy of the prompt ends. Either may lack the other's first turns.
fn repeated_prompt_end(prompt: &[Value], completion: &[Value]) -> Option<usize> {
    if completion.first().is_some_and(is_reply) {
        return None;
    }
    let asked = without_system(&prompt[..prompt_end(prompt)]);
    let overlap = |end: usize| {
        let mut pairs = asked.iter().rev().zip(without_system(&completion[..end]).iter().rev());
        let length = pairs.len();
        (length > 0 && pairs.all(|(a, b)| is_same(a, b))).then_some((length, end))
    };
    // If several overlaps are equally long, the earliest one wins.
    let overlaps = (1..=completion.len()).rev().filter_map(overlap);
    overlaps.max_by_key(|(length, _)| *length).map(|(_, end)| end)
}

/// The longer of two copies of a prompt, with the system message that either has.
fn fuller_prompt(given: Vec<Value>, repeated: Vec<Value>) -> Result<Vec<Value>> {
    let split = |mut system: Vec<Value>| {
        let turns = system.split_off(system.len() - without_system(&system).len());
        (system, turns)
    };
    let ((given_system, given), (system, repeated)) = (split(given), split(repeated));
    if given_system.iter().zip(&system).any(|(a, b)| !is_same(a, b)) {
        return Err(Error::bad_row("the prompt and the completion have different system messages")
            .with_hint("name one column as the whole chat, as in `--columns messages=chosen`"));
    }
    let longer = |a: Vec<Value>, b: Vec<Value>| if a.len() > b.len() { a } else { b };
    Ok([longer(given_system, system), longer(given, repeated)].concat())
}

fn without_system(messages: &[Value]) -> &[Value] {
    &messages[messages.iter().take_while(|it| is_system(it)).count()..]
}

pub(crate) fn is_same(a: &Value, b: &Value) -> bool {
    let content = |message| first_field(message, &["content", "value", "parts"]).map(|it| it.1);
    role_name(a) == role_name(b)
        && match (content(a), content(b)) {
            (Some(Value::String(a)), Some(Value::String(b))) => a.trim() == b.trim(),
            (a, b) => a == b,
        }
}
