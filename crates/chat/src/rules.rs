//! The steps that every render of a chat goes through: the check for omissions, and tokenizing.

use trainio_core::Result;
use trainio_tokenizer::{Encoder, Tokenizer};

use crate::conversation::Conversation;
use crate::profile::Profile;
use crate::renderer::{Rendered, Renderer, render_error};
use crate::special;
use crate::tokens::Tokens;
use crate::{ChatCounts, ChatOptions, SpecialTokensInText, Turns};

/// Where samples are appended.
pub(crate) struct Output<'o> {
    pub encoder: &'o mut Encoder,
    pub ids: &'o mut Vec<u32>,
    pub trained: &'o mut Vec<bool>,
    pub sample_ends: &'o mut Vec<usize>,
}

/// A template, and the rules by which it is applied.
#[derive(Clone, Copy)]
pub(crate) struct Rules<'r> {
    pub renderer: &'r Renderer,
    pub profile: &'r Profile,
    pub tokenizer: &'r Tokenizer,
    pub options: &'r ChatOptions,
    pub turns: Turns,
}

impl Rules<'_> {
    /// Appends the ids of `chat` and of the generation prompt after it. Nothing is trained.
    pub(crate) fn encode_prompt(
        &self,
        chat: &Conversation,
        out: &mut Output,
    ) -> Result<ChatCounts> {
        let (Rules { renderer, profile, .. }, len) = (*self, chat.messages.len());
        let mut rendered = renderer.render_best(chat, len, profile.quirks).map_err(render_error)?;
        rendered.text = renderer.render(chat, rendered.form, len, true).map_err(render_error)?;
        let mut counts = rendered.omitted.counts;
        self.check_omissions(chat, &rendered, &mut counts)?;
        counts.num_special_tokens_in_text += self.tokenize(&rendered, out)?.1.len() as u64;
        Ok(counts)
    }

    pub(crate) fn check_omissions(
        &self,
        chat: &Conversation,
        rendered: &Rendered,
        counts: &mut ChatCounts,
    ) -> Result<()> {
        let Rules { renderer, profile, options, .. } = *self;
        if rendered.omitted.counts.num_omissions() > 0 {
            if !options.accept_omissions {
                return Err(renderer.omission_error(chat, rendered, profile.quirks));
            }
            counts.merge_omissions(rendered.omitted.counts);
        }
        Ok(())
    }

    /// Appends the ids. Returns where each ends, and the special tokens that were kept in text.
    pub(crate) fn tokenize(
        &self,
        rendered: &Rendered,
        out: &mut Output,
    ) -> Result<(Vec<u32>, Vec<special::TokenInText>)> {
        let Rules { profile, tokenizer, options, .. } = *self;
        let (text, first_id) = (&rendered.text, out.ids.len());
        let mut ends = Vec::with_capacity(text.as_str().len() / 2);
        out.encoder.encode_with_ends(text.as_str(), out.ids, &mut ends)?;
        let tokens = Tokens { text, ids: &out.ids[first_id..], ends: &ends, tokenizer };
        let mut written = special::tokens_in_text(&tokens, &profile.turn_tokens);
        match options.special_tokens_in_text {
            SpecialTokensInText::Error => {
                if let Some(found) = written.iter().find(|it| it.is_turn_token) {
                    return Err(found.error(text.as_str()));
                }
            }
            SpecialTokensInText::Text if !written.is_empty() => {
                let plain: Vec<_> = written.drain(..).map(|it| it.bytes).collect();
                out.ids.truncate(first_id);
                ends.clear();
                out.encoder.encode_with_plain_ranges(text.as_str(), &plain, out.ids, &mut ends)?;
            }
            SpecialTokensInText::Keep | SpecialTokensInText::Text => {}
        }
        Ok((ends, written))
    }
}
