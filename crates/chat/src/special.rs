//! Special tokens that are written in the text of a message.
//!
//! A tokenizer turns `<|im_end|>` into the stop token wherever it occurs, so a reply that quotes it
//! would teach the model to stop in the middle of a sentence.

use std::ops::Range;

use trainio_core::Error;
use trainio_core::display::excerpt;
use trainio_jinja::origin::{ChatPlace, Part};

use crate::conversation::message_label;
use crate::input::INLINE;
use crate::prompt::mentions_thinking;
use crate::tokens::Tokens;

/// A special token that is written in the chat's own text.
pub(crate) struct TokenInText {
    pub bytes: Range<usize>,
    pub source: ChatPlace,
    /// Whether the template uses this token to open or close turns.
    pub is_turn_token: bool,
}

/// The special tokens and `turn_tokens` that come from the chat, and not from the template.
pub(crate) fn tokens_in_text(tokens: &Tokens, turn_tokens: &[u32]) -> Vec<TokenInText> {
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
            (source.part, source.call) == (Part::Reasoning, INLINE) && mentions_thinking(text);
        // The unknown token also stands for characters that the vocabulary lacks.
        let unknown = tokens.tokenizer.special_tokens().unk.as_ref();
        let is_unknown_text = unknown.is_some_and(|unk| unk.id == *id && unk.text != text);
        let is_special = tokens.tokenizer.is_special(*id) && !is_think_tag;
        ((is_turn_token || is_special) && !is_unknown_text).then_some(TokenInText {
            bytes,
            source,
            is_turn_token,
        })
    };
    added.filter_map(in_text).collect()
}

/// A fast check for an added token in chat data. It saves most chats from a search for the origin
/// of each added token that the template printed.
fn may_hold_any(tokens: &Tokens) -> bool {
    const BLOCK: usize = 16;
    let Tokens { tokenizer, ids, .. } = *tokens;
    let mut runs = tokens.text.runs();
    let mut is_chat_data = |token| {
        let bytes = tokens.bytes(token);
        runs = &runs[runs.iter().take_while(|run| run.range().end <= bytes.start).count()..];
        let mut shared = runs.iter().take_while(|run| run.range().start < bytes.end);
        shared.any(|run| run.origin.source.is_data())
    };
    let mut blocks = (0..).step_by(BLOCK).zip(ids.chunks(BLOCK));
    blocks.any(|(first, block)| {
        tokenizer.has_added(block)
            && (first..)
                .zip(block)
                .any(|(token, &id)| tokenizer.is_added(id) && is_chat_data(token))
    })
}

impl TokenInText {
    pub(crate) fn error(&self, text: &str) -> Error {
        let token = excerpt(&text[self.bytes.clone()]);
        let index = self.source.index as usize;
        Error::bad_row(format!(
            "its text holds `{token}`, a token with which the chat template opens or ends a turn"
        ))
        .at(match self.source.part {
            Part::ToolDefinition => format!("tool {}", index + 1),
            Part::Document => format!("document {}", index + 1),
            _ => message_label(index),
        })
        .with_hint(
            "pass `--special-tokens-in-text text` to encode it as ordinary text, or \
             `--special-tokens-in-text keep` if the token itself is meant",
        )
    }
}
