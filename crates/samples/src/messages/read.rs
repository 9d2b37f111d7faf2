//! Reads one entry of a message list into drafts.

use serde_json::Value;
use trainio_core::display::{excerpt, names};
use trainio_core::{Error, Result};

use super::calls::{self, ID_KEYS, NAME_KEYS};
use super::draft::{Draft, Piece};
use super::parts::{self, Part};
use super::roles::{self, Entry};
use super::{REASONING_KEYS, Rules, is_canonical};
use crate::column_names::ignore_option;
use crate::columns::{as_list, field, first_field, is_empty, is_one_of, wrong_type};
use crate::flags::{self, Flag};
use crate::media::holds_media;
use crate::other_tasks::{self, is_quality_label};
use crate::{copies, reasoning};

const CONTENT_KEYS: &[&str] = &["content", "value", "parts"];
const SINGLE_CALL_KEYS: &[&str] = &["function_call", "tool_call"];
const DETAIL_KEYS: &[&str] =
    &["train_detail", "train_details", "training_detail", "training_details"];
/// OpenRouter's and LiteLLM's lists of reasoning parts.
const REASONING_LIST_KEYS: &[&str] = &["reasoning_details", "thinking_blocks"];
/// Keys that are reasoning if they hold text. In a Vertex part, `thought` is true or false.
const THOUGHT_KEYS: &[&str] = &["thought", "think"];

/// Whether a key is turned into another, because templates do not read it.
pub(super) fn is_converted(key: &str) -> bool {
    [SINGLE_CALL_KEYS, DETAIL_KEYS, REASONING_LIST_KEYS, THOUGHT_KEYS, &["refusal"]]
        .iter()
        .any(|keys| keys.contains(&key))
}

/// Appends the messages that `message` holds, or adds it to the reply that it continues.
pub(super) fn read_message<'a>(
    message: &'a Value,
    index: usize,
    rules: Rules,
    drafts: &mut Vec<Draft<'a>>,
) -> Result<()> {
    let entry = roles::entry(message)?;
    let role = match entry {
        Entry::Message(role) | Entry::Item(role) => role,
        Entry::CallMessage => "assistant",
    };
    let is_trained = read_flags(message, role, rules)?;
    let first = drafts.len();
    let mut reader = Reader { rules, draft: Draft::new(role, index, is_trained), drafts };
    match entry {
        Entry::Item(_) => reader.read_part(message)?,
        _ => reader.read_fields(message, entry)?,
    }
    let mut draft = reader.draft;
    if drafts.len() > first && !draft.has_pieces() {
        // The message held nothing but tool results.
        return Ok(());
    }
    let is_item = matches!(entry, Entry::Item(_));
    let has_content = is_item || first_field(message, CONTENT_KEYS).is_some();
    if draft.texts.is_empty() && (has_content || !draft.has_pieces()) {
        draft.texts.push(Piece { value: String::new(), is_trained });
    }
    draft.awaits_reply = is_item && role == "assistant" && draft.calls.is_empty();
    draft.unchanged = is_canonical(message, rules).then_some(message);
    let is_lone_call = !matches!(entry, Entry::Message(_)) && !draft.calls.is_empty();
    match drafts.last_mut().filter(|last| last.role == "assistant" && role == "assistant") {
        Some(last) if is_lone_call || last.awaits_reply => {
            last.texts.retain(|text| !text.value.is_empty());
            draft.texts.retain(|text| !text.value.is_empty() || last.texts.is_empty());
            last.join(draft);
        }
        _ => drafts.push(draft),
    }
    Ok(())
}

/// Whether the flags of a message, part or call leave it trained. Keys that would change what is
/// trained in a way that cannot be honoured are refused.
fn read_flags(object: &Value, role: &str, rules: Rules) -> Result<bool> {
    let mut is_trained = true;
    for (key, value) in object.as_object().into_iter().flatten() {
        let is_usual =
            matches!(key.as_str(), "role" | "content" | "from" | "value" | "type" | "text");
        if is_usual || is_empty(value) || rules.ignores(key) || DETAIL_KEYS.contains(&key.as_str())
        {
            continue;
        }
        if let Some(flag) = Flag::named(key) {
            let trains = flag.trains(key, value)?;
            if trains && flag.can_train_prompts && role != "assistant" && !rules.trains_all {
                return Err(flags::trains_a_prompt(key, role));
            }
            is_trained &= trains;
        } else if flags::looks_like_flag(key, value) {
            return Err(flags::unknown_flag(key));
        } else if is_quality_label(key, value) {
            return Err(other_tasks::labelled_replies(&[key]));
        } else if other_tasks::is_preference_side(key, value) {
            return Err(other_tasks::preference_pairs(&[key]));
        } else if holds_media(key, value) {
            return Err(other_tasks::media(&[key]));
        } else if let Some((what, place)) = misplaced(key, value)
            // LangChain also keeps a copy under the standard key, and then nothing is lost.
            && field(object, place).is_none_or(is_empty)
        {
            let (ignore, key) = (ignore_option(&[key]), excerpt(key));
            return Err(Error::bad_input(format!("`{key}` holds {what}, which would be lost"))
                .with_hint(format!(
                    "put it in the reply's `{place}`, or pass {ignore} to train without it"
                )));
        }
    }
    Ok(is_trained)
}

/// For a key whose content no template would read, returns what it holds and the key where it
/// belongs. LangChain's `additional_kwargs` and Harmony's `channel` are examples.
pub(super) fn misplaced(key: &str, value: &Value) -> Option<(&'static str, &'static str)> {
    const CALLS: (&str, &str) = ("a tool call", "tool_calls");
    const REASONING: (&str, &str) = ("reasoning", "reasoning_content");
    let has =
        |keys: &[&str]| keys.iter().any(|it| field(value, it).is_some_and(|it| !is_empty(it)));
    match key {
        _ if is_empty(value) => None,
        // These are the names of Bedrock's and Vertex's content parts.
        "reasoningContent" | "functionCall" if value.is_object() => None,
        "tool_calls" | "function_call" | "reasoning_content" => None,
        "channel" => (value == "analysis").then_some(REASONING),
        "recipient" => value.as_str().filter(|it| it.starts_with("functions.")).map(|_| CALLS),
        "additional_kwargs" if has(&["reasoning_content"]) => Some(REASONING),
        "additional_kwargs" => has(&["tool_calls", "function_call"]).then_some(CALLS),
        _ if is_one_of(key, &["tool_calls", "function_call"]) => Some(CALLS),
        _ => is_one_of(key, &["reasoning_content"]).then_some(REASONING),
    }
}

struct Reader<'a, 'r> {
    rules: Rules<'r>,
    draft: Draft<'a>,
    /// The finished drafts, to which a tool result in the middle of a message is added.
    drafts: &'r mut Vec<Draft<'a>>,
}

impl<'a> Reader<'a, '_> {
    fn read_fields(&mut self, message: &'a Value, entry: Entry) -> Result<()> {
        let rules = self.rules;
        let get = |key: &str| field(message, key).filter(|_| !rules.ignores(key));
        let filled = |key: &&'static str| Some((*key, get(key).filter(|it| !is_empty(it))?));
        let role_key = first_field(message, &["role", "from", "type"]).map_or("", |it| it.0);
        let content = first_field(message, CONTENT_KEYS);

        let reasoning = REASONING_KEYS.iter().chain(REASONING_LIST_KEYS).find_map(filled);
        if let Some((key, reasoning)) = reasoning {
            self.read_reasoning(key, reasoning)?;
        }
        match (content, entry) {
            (Some((_, calls)), Entry::CallMessage) if !is_empty(calls) => {
                self.read_call_text(calls)?
            }
            (Some((key, content)), _) => self.read_content(key, content)?,
            (None, _) => {}
        }
        let thought = THOUGHT_KEYS.iter().find_map(filled).filter(|it| self.read_thought(it.1));
        if let Some((key, refusal)) = filled(&"refusal") {
            self.read_content(key, refusal)?;
        }
        if let Some((key, calls)) = filled(&"tool_calls") {
            let mut from_parts = std::mem::take(&mut self.draft.calls);
            as_list(key, calls)?.iter().try_for_each(|call| self.add_call(call, true, false))?;
            // LangChain's logs have each call both as a content part and in this list.
            let listed = &mut self.draft.calls;
            from_parts.retain(|part| listed.iter().all(|it| it.value["id"] != part.value["id"]));
            listed.splice(..0, from_parts);
        }
        if let Some((_, call)) = SINGLE_CALL_KEYS.iter().find_map(filled)
            && self.draft.calls.is_empty()
        {
            calls::call_list(call)?.iter().try_for_each(|call| self.add_call(call, true, true))?;
        }
        if let Some((key, ranges)) = DETAIL_KEYS.iter().find_map(|key| Some((*key, get(key)?))) {
            self.apply_detail(key, ranges, message)?;
        }

        let has_reasoning_key = REASONING_KEYS.iter().any(|key| field(message, key).is_some());
        if content.is_none() && !self.draft.has_pieces() && !has_reasoning_key {
            let keys = || message.as_object().into_iter().flat_map(|fields| fields.keys());
            return Err(Error::bad_row(match keys().find(|key| CONTENT_KEYS.contains(&&***key)) {
                Some(key) => format!("its `{key}` is null"),
                None => format!("it has no `content`; its keys are {}", names(keys())),
            }));
        }
        for (key, value) in message.as_object().into_iter().flatten() {
            let is_read = key == role_key
                || key == "tool_calls"
                || key == "type" && value == "message"
                || content.is_some_and(|(name, _)| name == key)
                || REASONING_KEYS.contains(&key.as_str()) && !value.is_string()
                || is_converted(key) && !THOUGHT_KEYS.contains(&key.as_str())
                || thought.is_some_and(|(name, _)| name == key)
                || Flag::named(key).is_some();
            if !is_read && !value.is_null() && !rules.ignores(key) {
                self.draft.fields.insert(key.clone(), value.clone());
            }
        }
        self.draft.needs_link = self.draft.role == "tool" && message["role"] != "tool";
        Ok(())
    }

    fn read_content(&mut self, key: &str, content: &'a Value) -> Result<()> {
        let is_trained = self.draft.is_trained;
        let is_data = roles::is_tool(self.draft.role)
            && key != "parts"
            && parts::is_canonical(content, true, self.rules);
        match content {
            Value::String(text) => self.draft.texts.push(Piece { value: text.clone(), is_trained }),
            _ if is_data => {
                self.draft.fields.insert("content".into(), content.clone());
            }
            Value::Array(parts) => parts.iter().try_for_each(|part| self.read_part(part))?,
            _ => return Err(wrong_type(key, "text or a list of parts", content)),
        }
        Ok(())
    }

    fn read_part(&mut self, part: &'a Value) -> Result<()> {
        let read = parts::read_part(part, self.rules)?;
        if matches!(read, Part::Nothing) {
            return Ok(());
        }
        let is_trained = self.draft.is_trained & read_flags(part, self.draft.role, self.rules)?;
        if let Some((key, _)) =
            first_field(part, DETAIL_KEYS).filter(|it| !self.rules.ignores(it.0))
        {
            return Err(flags::unknown_flag(key));
        }
        match read {
            Part::Text(value) => self.draft.texts.push(Piece { value, is_trained }),
            Part::Reasoning(text) => self.draft.add_reasoning(text, is_trained),
            Part::Encrypted(name) if is_trained => return Err(encrypted(name)),
            Part::Calls(calls) => calls::call_list(calls)?
                .iter()
                .try_for_each(|it| self.add_call(it, is_trained, true))?,
            Part::Result(result) => self.add_result(result, is_trained)?,
            Part::Encrypted(_) | Part::Nothing => {}
        }
        Ok(())
    }

    /// Reads the reasoning under a key of the message, as text or as a list of parts.
    fn read_reasoning(&mut self, key: &'static str, reasoning: &'a Value) -> Result<()> {
        if REASONING_KEYS.contains(&key) {
            self.draft.reasoning_key = key;
        }
        let parts = reasoning.as_array().map_or(std::slice::from_ref(reasoning), Vec::as_slice);
        if !parts.iter().all(|part| part.is_string() || part.is_object()) {
            return Err(wrong_type(key, "text or a list of parts", reasoning));
        }
        parts.iter().try_for_each(|part| self.read_part(part))?;
        // Under a reasoning key, text parts are pieces of the reasoning, not of the content.
        let texts = std::mem::take(&mut self.draft.texts);
        for run in texts.chunk_by(|a, b| a.is_trained == b.is_trained) {
            let text = run.iter().map(|it| it.value.as_str()).collect();
            self.draft.add_reasoning(text, run[0].is_trained);
        }
        Ok(())
    }

    /// Adds `thought` as reasoning, and returns whether it did. Agent logs repeat it in content.
    fn read_thought(&mut self, thought: &Value) -> bool {
        let draft = &mut self.draft;
        let is_new = |text: &&str| !draft.texts.iter().any(|it| copies::repeats(&it.value, text));
        let is_reasoning = draft.role == "assistant" && !reasoning::is_thinking_setting(thought);
        let Some(text) = thought.as_str().filter(|_| is_reasoning).filter(is_new) else {
            return false;
        };
        draft.add_reasoning(text.to_owned(), draft.is_trained);
        true
    }

    /// Reads a `function_call` turn. LLaMA-Factory allows a think block before the JSON.
    fn read_call_text(&mut self, content: &Value) -> Result<()> {
        let thinking = content
            .as_str()
            .and_then(|text| text.trim_start().strip_prefix("<think>")?.split_once("</think>"));
        let calls = match thinking {
            Some((thinking, calls)) => {
                self.draft.add_reasoning(thinking.trim().to_owned(), self.draft.is_trained);
                calls::call_list(&calls.into())?
            }
            None => calls::call_list(content)?,
        };
        calls.iter().try_for_each(|call| self.add_call(call, true, true))
    }

    fn add_call(&mut self, call: &Value, is_trained: bool, needs_id: bool) -> Result<()> {
        if let Value::String(_) = call {
            let calls = calls::call_list(call)?;
            return calls.iter().try_for_each(|call| self.add_call(call, is_trained, needs_id));
        }
        let Self { rules, draft, .. } = self;
        let value = match !needs_id && calls::is_canonical(call, *rules) {
            true => call.clone(),
            false => calls::read_call(call, needs_id.then(|| calls::new_id(draft)))?,
        };
        let is_trained = is_trained & draft.is_trained & read_flags(call, draft.role, *rules)?;
        draft.calls.push(Piece { value, is_trained });
        Ok(())
    }

    /// A result is a message of its own, so it ends the text that came before it.
    fn add_result(&mut self, result: &Value, is_trained: bool) -> Result<()> {
        let Draft { role, index, .. } = self.draft;
        if self.draft.has_pieces() {
            let rest = Draft::new(role, index, self.draft.is_trained);
            self.drafts.push(std::mem::replace(&mut self.draft, rest));
        }
        let mut draft = Draft::new("tool", index, is_trained);
        let mut texts = parts::result_texts(result, self.rules)?;
        texts.resize(texts.len().max(1), String::new());
        draft.texts.extend(texts.into_iter().map(|value| Piece { value, is_trained }));
        for (name, keys) in
            [("name", NAME_KEYS), ("tool_call_id", ID_KEYS), ("is_error", &["is_error"])]
        {
            let found = first_field(result, keys)
                .filter(|(key, it)| **it != false && !self.rules.ignores(key));
            draft.fields.extend(found.map(|(_, value)| (name.to_owned(), value.clone())));
        }
        draft.needs_link = true;
        self.drafts.push(draft);
        Ok(())
    }

    /// Cuts the text where Axolotl's character ranges switch training on or off.
    fn apply_detail(&mut self, key: &str, ranges: &Value, message: &Value) -> Result<()> {
        let Self { rules, draft, .. } = self;
        if ranges == "" {
            return Ok(());
        }
        let ranges = as_list(key, ranges)?;
        // With no ranges, Axolotl trains a message only if a flag says so.
        let mut keys = message.as_object().into_iter().flatten();
        if ranges.is_empty() && keys.any(|(key, it)| !it.is_null() && Flag::named(key).is_some()) {
            return Ok(());
        }
        let text: String = draft.texts.iter().map(|it| it.value.as_str()).collect();
        let trained = flags::trained_characters(key, &ranges, &text)?;
        if trained.contains(&true) && draft.role != "assistant" && !rules.trains_all {
            return Err(flags::trains_a_prompt(key, draft.role));
        }
        let mut trained = trained.into_iter();
        for text in std::mem::take(&mut draft.texts) {
            for (character, is_in_range) in text.value.chars().zip(&mut trained) {
                let is_trained = text.is_trained && is_in_range;
                match draft.texts.last_mut().filter(|last| last.is_trained == is_trained) {
                    Some(last) => last.value.push(character),
                    None => draft.texts.push(Piece { value: character.into(), is_trained }),
                }
            }
        }
        // The ranges cover neither reasoning nor calls.
        draft.reasoning.iter_mut().for_each(|it| it.is_trained = false);
        draft.calls.iter_mut().for_each(|it| it.is_trained = false);
        draft.is_trained &= draft.texts.iter().any(|text| text.is_trained);
        Ok(())
    }
}

fn encrypted(name: &str) -> Error {
    let name = excerpt(name);
    Error::bad_row(format!("its reasoning is encrypted (`{name}`), so it cannot be trained"))
        .with_hint(format!(
            "leave out such rows with `--on-bad-row skip`, or pass `--ignore-columns {name}` to \
             train the reply without its reasoning"
        ))
}
