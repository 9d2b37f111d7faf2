//! The common type that chats of every layout are converted to.

use std::borrow::Cow;

use serde_json::{Map, Value};
use trainio_chat::{Chat, TrainOn};
use trainio_core::Result;

use crate::columns::field;
use crate::messages::{self, REASONING_KEYS, Rules, is_reply, role_name, text_of};
use crate::tools;

/// A chat in the form that a chat template takes. Parts already in that form are borrowed.
#[derive(Clone, Debug)]
pub struct Conversation<'a> {
    pub(crate) messages: Cow<'a, [Value]>,
    pub(crate) tools: Option<Cow<'a, [Value]>>,
    pub(crate) template_kwargs: Option<Cow<'a, Map<String, Value>>>,
    /// The original first prompt, if a context column was prepended to it.
    pub(crate) bare_prompt: Option<String>,
}

impl<'a> Conversation<'a> {
    /// Reads messages and tools of any layout, as `pack` reads them from a row. `train_on` decides
    /// whether a flag may ask to train a prompt.
    pub fn new(
        messages: &'a [Value],
        tools: Option<&'a [Value]>,
        template_kwargs: Option<&'a Map<String, Value>>,
        train_on: TrainOn,
    ) -> Result<Self> {
        let rules = Rules { ignored: &[], trains_all: train_on == TrainOn::All };
        let wraps_bare = messages::is_sharegpt(messages);
        Ok(Self {
            messages: messages::normalise(messages::expand_pairs(messages.into()), rules)?,
            tools: tools.map(|tools| tools::normalise(tools.into(), wraps_bare)).transpose()?,
            template_kwargs: template_kwargs.map(Cow::Borrowed),
            bare_prompt: None,
        })
    }

    /// The chat to give to a [`trainio_chat::ChatEncoder`].
    pub fn as_chat(&self) -> Chat<'_> {
        Chat {
            messages: &self.messages,
            tools: self.tools.as_deref(),
            template_kwargs: self.template_kwargs.as_deref(),
        }
    }

    /// Leaves the replies among the first `end` messages untrained.
    pub(crate) fn switch_off_replies(&mut self, end: usize) {
        for at in (0..end).filter(|&at| is_reply(&self.messages[at])).collect::<Vec<_>>() {
            self.messages.to_mut()[at]["weight"] = 0.into();
        }
    }

    /// The text of each user message.
    pub(crate) fn prompts(&self) -> impl Iterator<Item = Cow<'_, str>> {
        self.messages.iter().filter(|message| role_name(message) == "user").map(text_of)
    }

    /// The text that decides the chat's side of the validation split: its first prompt that is not
    /// empty, or else the whole chat.
    pub(crate) fn split_key(&self) -> String {
        let bare = self.bare_prompt.as_deref().map(Cow::Borrowed);
        match bare.into_iter().chain(self.prompts()).find(|prompt| !prompt.trim().is_empty()) {
            Some(prompt) => prompt.into_owned(),
            None => self.messages.iter().map(text_of).collect(),
        }
    }

    /// The non-standard message keys, which have an effect only if the chat template reads them.
    pub(crate) fn other_keys(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.messages.iter().flat_map(|message| {
            let fields = message.as_object().into_iter().flatten();
            let parts = field(message, "content")
                .and_then(Value::as_array)
                .filter(|_| role_name(message) != "tool");
            let of_parts = parts.into_iter().flatten().filter_map(Value::as_object).flatten();
            let fields = fields.chain(of_parts.filter(|(key, _)| *key != "type" && *key != "text"));
            fields.map(|(key, value)| (key.as_str(), value)).filter(
                move |&(key, value)| match key {
                    "role" | "content" | "tool_calls" | "tool_call_id" => false,
                    "weight" | "untrained_ranges" => false,
                    "name" if role_name(message) == "tool" => false,
                    key => !value.is_null() && !REASONING_KEYS.contains(&key),
                },
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(messages: &Value) -> Conversation<'_> {
        Conversation::new(messages.as_array().unwrap(), None, None, TrainOn::Assistant).unwrap()
    }

    #[test]
    fn canonical_messages_are_borrowed() {
        let call = json!({"function": {"name": "f", "arguments": "{\"a\":1}"}});
        let messages = json!([
            {"role": "user", "content": [{"type": "text", "text": "a"}], "name": "Ann", "id": 3},
            {"role": "assistant", "content": null, "tool_calls": [call], "weight": 0},
            {"role": "tool", "content": [{"type": "city", "text": 1}], "tool_calls": null},
            {"role": "critic", "content": "b"},
            {"role": "assistant", "content": "c", "thinking": "d"},
        ]);
        assert!(matches!(read(&messages).messages, Cow::Borrowed(_)));
    }

    #[test]
    fn flags_on_parts_and_characters_become_byte_ranges() {
        let part = |text, train| json!({"type": "text", "text": text, "train": train});
        let range =
            |first, last, train| json!({"begin_offset": first, "end_offset": last, "train": train});
        let expected =
            json!({"role": "assistant", "content": "é語ab.", "untrained_ranges": [[0, 5], [7, 8]]});
        let parts = [part("é", false), part("語", false), part("ab", true), part(".", false)];
        for message in [
            json!({"role": "assistant", "content": parts}),
            json!({"from": "gpt", "value": "é語ab.", "train_detail": [range(0, 0, false), range(2, 3, true)]}),
        ] {
            assert_eq!(read(&json!([message])).messages[0], expected);
        }
    }
}
