//! Where a reply starts: at the end of the generation prompt.
//!
//! Usually the rendered chat contains the whole generation prompt. Otherwise the reply starts at
//! the first difference, for example when the prompt opens a think block and the reply has none.

use trainio_jinja::is_space;
use trainio_jinja::origin::{ChatPlace, Tracked};

use crate::blank::is_blank;

/// The length of the common prefix of a rendered text and a generation prompt, in bytes of each.
/// The two lengths differ if their white space does.
#[derive(Clone, Copy)]
pub(crate) struct CommonPrefix {
    pub text: usize,
    pub prompt: usize,
}

/// The text of `prompted`, a chat rendered with the generation prompt, after the last chat data
/// from `source`. Earlier turns may be printed differently at inference, so they are not compared.
pub(crate) fn after_last_data(prompted: &Tracked, source: Option<ChatPlace>) -> Option<&str> {
    let last = |source| prompted.runs().iter().rfind(|run| run.origin.source == source);
    let start = source.map_or(Some(0), |source| Some(last(source)?.range().end))?;
    Some(&prompted.as_str()[start..])
}

/// Finds the common prefix of `text` and `prompt`, ignoring white space between their words.
pub(crate) fn common_prefix(text: &str, prompt: &str) -> CommonPrefix {
    if text.starts_with(prompt) {
        return CommonPrefix { text: prompt.len(), prompt: prompt.len() };
    }
    let mut whole = CommonPrefix { text: 0, prompt: 0 };
    for ((in_text, a), (in_prompt, b)) in units(text).zip(units(prompt)) {
        if a != b {
            break;
        }
        whole = CommonPrefix { text: in_text + a.len(), prompt: in_prompt + b.len() };
    }
    let spaces = text[whole.text..].chars().zip(prompt[whole.prompt..].chars());
    let shared = spaces.take_while(|&(a, b)| a == b && is_space(a));
    let num_bytes: usize = shared.map(|(c, _)| c.len_utf8()).sum();
    CommonPrefix { text: whole.text + num_bytes, prompt: whole.prompt + num_bytes }
}

/// The markers, words and other characters of `text`, with their offsets. Comparing these keeps
/// `<think>` and `<tool_call>` from having the common prefix `<t`.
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

pub(crate) fn mentions_thinking(text: &str) -> bool {
    ["think", "THINK", "thought", "reasoning"].iter().any(|word| text.contains(word))
}

/// Whether the first marker or line of `text` opens or closes reasoning.
pub(crate) fn starts_with_thinking(text: &str) -> bool {
    let inside = text.trim_start().trim_start_matches(['<', '[']);
    inside.split(['<', '[', '\n']).next().is_some_and(mentions_thinking)
}

/// What a template adds to a chat when it is asked for a reply.
#[derive(Clone, Default)]
pub(crate) struct GenerationPrompt {
    /// The whole prompt, such as `<|im_start|>assistant\n<think>\n`. Empty if the template adds
    /// nothing.
    pub text: String,
    /// The part that every plain reply has, such as `<|im_start|>assistant`.
    pub header: String,
}

impl GenerationPrompt {
    /// The offset in `text` at which generation starts. The first `head_len` bytes of `text` come
    /// before the reply's content. `prompt` is the same part of the chat, as rendered for
    /// inference.
    pub(crate) fn start(&self, text: &str, head_len: usize, prompt: Option<&str>) -> Option<usize> {
        let after_header = || {
            let at = text[..head_len].rfind(&self.header).filter(|_| !self.header.is_empty())?;
            Some(at + common_prefix(&text[at..], self.text.trim_start()).text)
        };
        let Some(prompt) = prompt else { return after_header() };
        let common = common_prefix(text, prompt);
        if is_blank(&prompt[common.prompt..]) {
            return Some(common.text);
        }
        // The two may differ before the header, as when only one of them closes the previous turn.
        Some(after_header().unwrap_or(0).max(common.text))
    }
}

#[cfg(test)]
mod tests {
    fn rest<'t>(text: &'t str, prompt: &str) -> &'t str {
        &text[super::common_prefix(text, prompt).text..]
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
