//! Special tokens that are written in the text of a message.
//!
//! A tokenizer turns `<|im_end|>` into the stop token wherever it stands, so a reply that quotes it
//! would teach the model to stop in the middle of a sentence.

use std::ops::Range;

use trainio_core::Error;
use trainio_core::display::excerpt;

use crate::conversation::place_of_message;
use crate::input::INLINE;
use crate::origin::{Part, Source};
use crate::prompt::speaks_of_thinking;
use crate::tokens::Tokens;

/// A special token in someone's text.
pub(crate) struct Written {
    pub bytes: Range<usize>,
    pub source: Source,
    /// The template opens or closes turns with it.
    pub is_turn_token: bool,
}

/// The special tokens and `turn_tokens` that come from the chat, and not from the template.
pub(crate) fn written(tokens: &Tokens, turn_tokens: &[u32]) -> Vec<Written> {
    if !may_hold_any(tokens) {
        return Vec::new();
    }
    let added = tokens.ids.iter().enumerate().filter(|&(_, &id)| tokens.tokenizer.is_added(id));
    let in_text = |(token, id): (usize, &u32)| {
        let source = tokens.runs_of(token).map(|run| run.origin.source).find(|it| it.is_data())?;
        let bytes = tokens.visible_bytes(token);
        let text = tokens.text.as_str().get(bytes.clone()).filter(|text| !text.is_empty())?;
        let is_turn_token = turn_tokens.contains(id);
        // The tags of a reply's think block are meant as tokens.
        let is_think_tag =
            (source.part, source.call) == (Part::Reasoning, INLINE) && speaks_of_thinking(text);
        // The unknown token also stands for characters that the vocabulary lacks.
        let unknown = tokens.tokenizer.special_tokens().unk.as_ref();
        let is_unknown_text = unknown.is_some_and(|unk| unk.id == *id && unk.text != text);
        let is_special = tokens.tokenizer.is_special(*id) && !is_think_tag;
        ((is_turn_token || is_special) && !is_unknown_text).then_some(Written {
            bytes,
            source,
            is_turn_token,
        })
    };
    added.filter_map(in_text).collect()
}

/// A quick test that spares most chats a look at the origin of each of the template's tokens.
fn may_hold_any(tokens: &Tokens) -> bool {
    let mut said = tokens.text.runs().iter().filter(|run| run.origin.source.is_data());
    said.any(|run| tokens.tokenizer.has_added(&tokens.ids[tokens.overlapping(run.range())]))
}

impl Written {
    pub fn error(&self, text: &str) -> Error {
        let token = excerpt(&text[self.bytes.clone()]);
        let index = self.source.index as usize;
        Error::bad_row(format!(
            "its text holds `{token}`, a token with which the chat template opens or ends a turn"
        ))
        .at(match self.source.part {
            Part::ToolDefinition => format!("tool {}", index + 1),
            Part::Document => format!("document {}", index + 1),
            _ => place_of_message(index),
        })
        .with_hint(
            "pass `--special-tokens-in-text text` to encode it as ordinary text, or \
             `--special-tokens-in-text keep` if the token itself is meant",
        )
    }
}
