//! Detects special tokens that a template prints, but that the tokenizer would encode as ordinary
//! text.
//!
//! A SentencePiece or Tekken file has ids for tokens such as `<s>`, but never matches them in text.

use aho_corasick::AhoCorasick;
use trainio_core::{Error, Result};
use trainio_jinja::origin::Tracked;
use trainio_tokenizer::Tokenizer;

pub(crate) struct UnmatchedSpecials(AhoCorasick);

impl UnmatchedSpecials {
    /// `None` for most tokenizers, which match all of their special tokens.
    pub(crate) fn of(tokenizer: &Tokenizer) -> Option<Self> {
        let tokens: Vec<_> = tokenizer.unfound_special_tokens().collect();
        (!tokens.is_empty()).then(|| AhoCorasick::new(tokens).ok().map(Self))?
    }

    /// Fails if the template itself has printed one of them in `text`.
    pub(crate) fn check(&self, text: &Tracked, tokenizer: &Tokenizer) -> Result<()> {
        let (all, runs) = (text.as_str(), text.runs());
        let frames = runs.split(|run| run.origin.source.is_data()).filter_map(|frame| {
            Some(&all[frame.first()?.range().start..frame.last()?.range().end])
        });
        let mut found = frames.filter_map(|frame| Some(&frame[self.0.find(frame)?.range()]));
        let Some(token) = found.next() else { return Ok(()) };
        Err(Error::unsupported(format!(
            "the chat template prints `{token}`, which the tokenizer `{}` reads as ordinary text",
            tokenizer.name()
        ))
        .with_hint("use the model's `tokenizer.json`"))
    }
}
