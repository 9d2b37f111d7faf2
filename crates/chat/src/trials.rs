//! Small made-up chats, which show how a template behaves before it meets real ones.

use serde_json::{Map, Value as Json, json};
use trainio_core::Result;
use trainio_jinja::origin::Tracked;
use trainio_jinja::{Fault, Outcome};
use trainio_tokenizer::{Encoder, Tokenizer};

use crate::Chat;
use crate::conversation::Conversation;
use crate::renderer::{Quirks, Rendered, Renderer};
use crate::tokens::Tokens;

pub(crate) fn text_message(role: &str, content: &str) -> Json {
    json!({"role": role, "content": content})
}

pub(crate) fn reply_with_reasoning(content: &str) -> Json {
    json!({"role": "assistant", "content": content, "reasoning_content": "Well"})
}

pub(crate) fn call(content: &str, arguments: Json) -> Json {
    let function = json!({"name": "forecast", "arguments": arguments});
    let calls = [json!({"id": "call00001", "type": "function", "function": function})];
    json!({"role": "assistant", "content": content, "tool_calls": calls})
}

pub(crate) fn result() -> Json {
    json!({"role": "tool", "content": "Sunny", "tool_call_id": "call00001", "name": "forecast"})
}

fn tool() -> Json {
    let city = json!({"city": {"type": "string", "description": "Where."}});
    let parameters = json!({"type": "object", "properties": city, "required": ["city"]});
    let function = json!({"name": "forecast", "description": "Sky.", "parameters": parameters});
    json!({"type": "function", "function": function})
}

/// What a template requires every chat to have.
#[derive(Clone, Copy, Default)]
pub(crate) struct Requirements {
    pub system: bool,
    pub tools: bool,
    pub reasoning: bool,
    pub documents: bool,
}

impl Requirements {
    /// Every combination, the smallest first.
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        (0..16).map(|n| Self {
            system: n & 1 != 0,
            tools: n & 2 != 0,
            reasoning: n & 4 != 0,
            documents: n & 8 != 0,
        })
    }
}

/// Renders trial chats with the variables of the real ones.
#[derive(Clone, Copy)]
pub(crate) struct Trials<'t> {
    pub renderer: &'t Renderer,
    pub variables: Option<&'t Map<String, Json>>,
    pub tokenizer: &'t Tokenizer,
    pub requires: Requirements,
    pub quirks: Quirks,
}

impl Trials<'_> {
    /// Renders `turns`, with whatever the template needs added, and passes the result to `look`.
    pub(crate) fn run<T>(
        &self,
        turns: &[Json],
        look: impl FnOnce(&Conversation, &Rendered) -> T,
    ) -> Outcome<T> {
        let needs_system = self.requires.system && turns[0]["role"] != "system";
        let mut messages = Vec::from_iter(needs_system.then(|| text_message("system", "Be kind")));
        messages.extend_from_slice(turns);
        for reply in messages.iter_mut().filter(|it| it["role"] == "assistant") {
            if self.requires.reasoning {
                reply["reasoning_content"] = "Well".into();
            }
        }
        let has_calls = turns.iter().any(|turn| turn["tool_calls"].get(0).is_some());
        let tools = (self.requires.tools || has_calls).then(|| [tool()]);
        let tools = tools.as_ref().map(|tools| tools.as_slice());
        let mut variables = self.variables.cloned().unwrap_or_default();
        if self.requires.documents {
            variables.insert("documents".into(), json!([{"title": "Sky", "text": "Blue"}]));
        }
        let chat = Chat { messages: &messages, tools, template_kwargs: Some(&variables) };
        let chat = Conversation::check(&chat).map_err(|error| Fault::failed(error.message()))?;
        Ok(look(&chat, &self.renderer.render_best(&chat, messages.len(), self.quirks)?))
    }

    /// Renders a user's message and `reply`.
    pub(crate) fn exchange<T>(&self, reply: Json, look: impl FnOnce(&Rendered) -> T) -> Option<T> {
        self.run(&[text_message("user", "Hello"), reply], |_, rendered| look(rendered)).ok()
    }

    pub(crate) fn tokenize<T>(
        &self,
        encoder: &mut Encoder,
        text: &Tracked,
        look: impl FnOnce(&Tokens) -> T,
    ) -> Result<T> {
        let (mut ids, mut ends) = (Vec::new(), Vec::new());
        encoder.encode_with_ends(text.as_str(), &mut ids, &mut ends)?;
        Ok(look(&Tokens { text, ids: &ids, ends: &ends, tokenizer: self.tokenizer }))
    }
}
