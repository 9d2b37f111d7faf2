//! What is known about a template once it is loaded. `profiling.rs` finds these facts.

use crate::prompt::GenerationPrompt;
use crate::renderer::Quirks;
use crate::stops::Stops;
use crate::trials::Requirements;

#[derive(Clone, Default)]
pub(crate) struct Profile {
    pub quirks: Quirks,
    pub requires: Requirements,
    pub prompt: GenerationPrompt,
    /// The text between a user message and a plain reply, if it is exactly the same at inference.
    pub plain_head: Option<String>,
    /// The text that a plain reply's turn prints before the content, and how many bytes at the end
    /// of that text come after the generation prompt, so that the model must generate them.
    pub opening: (String, usize),
    pub stops: Stops,
    /// The tokens that open and close turns.
    pub turn_tokens: Vec<u32>,
    /// Whether adding turns to a plain chat leaves the earlier text unchanged. If so, such a chat
    /// needs only one render.
    pub extends_plain_chats: bool,
    /// Why the start of a reply cannot be found with this template.
    pub fault: Option<String>,
}
