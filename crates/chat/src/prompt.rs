//! Where a reply starts: at the end of the generation prompt.
//!
//! Usually the rendered chat holds the whole prompt. Where it differs, as when the prompt opens a
//! think block and the reply has none, the reply starts where the two part.

use crate::jinja::is_space;
use crate::omissions::is_blank;
use crate::origin::{Source, Tracked};

/// How far a generation prompt and the text at a reply agree, in bytes of each.
#[derive(Clone, Copy)]
pub(crate) struct Agreement {
    pub text: usize,
    pub prompt: usize,
}

/// The end of a chat that was rendered with the generation prompt, from the last thing said on.
/// Earlier turns may be printed differently there, so they are not compared.
pub(crate) fn after_last_said(prompted: &Tracked, said: Option<Source>) -> Option<&str> {
    let last = |source| prompted.runs().iter().rfind(|run| run.origin.source == source);
    let start = said.map_or(Some(0), |source| Some(last(source)?.range().end))?;
    Some(&prompted.as_str()[start..])
}

/// Compares `text` with `prompt`, whatever white space stands between their words.
pub(crate) fn agreement(text: &str, prompt: &str) -> Agreement {
    if text.starts_with(prompt) {
        return Agreement { text: prompt.len(), prompt: prompt.len() };
    }
    let mut whole = Agreement { text: 0, prompt: 0 };
    for ((in_text, a), (in_prompt, b)) in units(text).zip(units(prompt)) {
        if a != b {
            break;
        }
        whole = Agreement { text: in_text + a.len(), prompt: in_prompt + b.len() };
    }
    let spaces = text[whole.text..].chars().zip(prompt[whole.prompt..].chars());
    let shared = spaces.take_while(|&(a, b)| a == b && is_space(a));
    let num_bytes: usize = shared.map(|(c, _)| c.len_utf8()).sum();
    Agreement { text: whole.text + num_bytes, prompt: whole.prompt + num_bytes }
}

/// The markers, words and other characters of `text`, with their offsets. Comparing these keeps
/// `<think>` and `<tool_call>` from agreeing on `<t`.
fn units(text: &str) -> impl Iterator<Item = (usize, &str)> {
    const LONGEST_MARKER: usize = 48;
    let mut end = 0;
    std::iter::from_fn(move || {
        let rest = text[end..].trim_start_matches(is_space);
        let first = rest.chars().next()?;
        let marker = |close: char| {
            let inside = rest.char_indices().skip(1).take(LONGEST_MARKER);
            let mut inside = inside.take_while(|&(_, c)| c != first && !is_space(c));
            inside.find(|&(_, c)| c == close).map(|(at, _)| at + 1)
        };
        let len = match first {
            '<' => marker('>'),
            '[' => marker(']'),
            _ if first.is_ascii_alphanumeric() => {
                rest.find(|c: char| !c.is_ascii_alphanumeric()).or(Some(rest.len()))
            }
            _ => None,
        };
        let start = text.len() - rest.len();
        end = start + len.unwrap_or(first.len_utf8());
        Some((start, &text[start..end]))
    })
}

pub(crate) fn speaks_of_thinking(text: &str) -> bool {
    ["think", "THINK", "thought", "reasoning"].iter().any(|word| text.contains(word))
}

/// Whether the first marker or line of `text` opens or closes reasoning.
pub(crate) fn starts_with_thinking(text: &str) -> bool {
    let inside = text.trim_start().trim_start_matches(['<', '[']);
    inside.split(['<', '[', '\n']).next().is_some_and(speaks_of_thinking)
}

/// What a template adds to a chat when it is asked for a reply.
#[derive(Clone, Default)]
pub(crate) struct GenerationPrompt {
    /// All of it, such as `<|im_start|>assistant\n<think>\n`. Empty if the template adds nothing.
    pub text: String,
    /// The part that every plain reply has, such as `<|im_start|>assistant`.
    pub header: String,
}

impl GenerationPrompt {
    /// Where the model takes over in `text`, whose first `head_len` bytes stand before the reply.
    /// `prompt` is the same stretch of the chat, as it is rendered for inference.
    pub fn start(&self, text: &str, head_len: usize, prompt: Option<&str>) -> Option<usize> {
        let after_header = || {
            let at = text[..head_len].rfind(&self.header).filter(|_| !self.header.is_empty())?;
            Some(at + agreement(&text[at..], self.text.trim_start()).text)
        };
        let Some(prompt) = prompt else { return after_header() };
        let agreed = agreement(text, prompt);
        if is_blank(&prompt[agreed.prompt..]) {
            return Some(agreed.text);
        }
        // The two may part before the header, as when only one of them closes the turn before.
        Some(after_header().unwrap_or(0).max(agreed.text))
    }
}

#[cfg(test)]
mod tests {
    fn rest<'t>(text: &'t str, prompt: &str) -> &'t str {
        &text[super::agreement(text, prompt).text..]
    }

    #[test]
    fn a_reply_starts_where_text_and_prompt_part() {
        assert_eq!(rest("<|bot|>\n\nHi", "<|bot|>\n"), "\nHi");
        assert_eq!(rest("\n<|bot|>\nHi", "<|bot|>\n<think>"), "Hi");
        assert_eq!(rest("BOT:\n<|act|>", "BOT: "), "\n<|act|>");
        assert_eq!(rest("<|bot|><tool_call>", "<|bot|><think>"), "<tool_call>");
        assert_eq!(rest("Bot: Another", "Bot: Answer:"), "Another");
    }
}
