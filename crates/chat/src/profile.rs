//! What a few trial chats show about a template: its header, its stop tokens and its habits.

use serde_json::{Map, Value as Json, json};
use trainio_core::Result;
use trainio_tokenizer::{Encoder, Tokenizer};

use crate::Chat;
use crate::conversation::Conversation;
use crate::input::{ArgumentsForm, INLINE};
use crate::jinja::{FaultKind, Outcome};
use crate::omissions::{Printed, is_blank};
use crate::origin::Part;
use crate::renderer::{Habits, Rendered, Renderer, render_error};
use crate::segment::{Header, Replies, Segment, segments, shared_prefix};
use crate::stops::{Stops, Tokens};

#[derive(Clone, Default)]
pub(crate) struct Profile {
    pub habits: Habits,
    /// None if no plain trial chat showed one.
    pub header: Option<Header>,
    pub stops: Stops,
    /// Whether a stop token follows a chat's final reply.
    pub ends_with_stop: bool,
}

const ARGUMENTS: &str = r#"{"city": "Oslo"}"#;

fn say(role: &str, content: &str) -> Json {
    json!({"role": role, "content": content})
}

fn call(content: &str, arguments: Json) -> Json {
    let function = json!({"name": "forecast", "arguments": arguments});
    let calls = [json!({"id": "call00001", "type": "function", "function": function})];
    json!({"role": "assistant", "content": content, "tool_calls": calls})
}

/// Runs trial chats with the variables of the real ones.
struct Trials<'t> {
    renderer: &'t Renderer,
    variables: Option<&'t Map<String, Json>>,
    tokenizer: &'t Tokenizer,
    encoder: Encoder,
    /// A system message, for templates that insist on one.
    opening: Vec<Json>,
    tools: [Json; 1],
    needs_tools: bool,
    profile: Profile,
}

impl Profile {
    pub fn learn(
        renderer: &Renderer,
        variables: Option<&Map<String, Json>>,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        let city = json!({"city": {"type": "string", "description": "Where."}});
        let parameters = json!({"type": "object", "properties": city, "required": ["city"]});
        let function = json!({"name": "forecast", "description": "Sky.", "parameters": parameters});
        let mut trials = Trials {
            renderer,
            variables,
            tokenizer,
            encoder: tokenizer.encoder(),
            opening: Vec::new(),
            tools: [json!({"type": "function", "function": function})],
            needs_tools: false,
            profile: Self::default(),
        };
        let chat = ["user", "assistant", "user", "assistant"].map(|role| say(role, "Hello"));
        let ways = [(false, false), (true, false), (false, true), (true, true)];
        for (len, (system, tools)) in [4, 2].into_iter().flat_map(|len| ways.map(|way| (len, way)))
        {
            trials.opening = if system { vec![say("system", "Hello")] } else { Vec::new() };
            trials.needs_tools = tools;
            match trials.run(&chat[..len], Trials::learn_from_text) {
                Ok(learned) => {
                    learned?;
                    trials.learn_calls()?;
                    trials.learn_reasoning();
                    break;
                }
                // No chat can be rendered by a template that runs away on so small a one.
                Err(fault) if fault.kind() == FaultKind::Limit => {
                    return Err(render_error(fault).with_kind(trainio_core::ErrorKind::Unsupported));
                }
                Err(_) => {}
            }
        }
        Ok(trials.profile)
    }
}

impl Trials<'_> {
    fn run<T>(&mut self, turns: &[Json], look: impl FnOnce(&mut Self, Replies) -> T) -> Outcome<T> {
        let (messages, tools) = ([&self.opening, turns].concat(), self.tools.clone());
        let has_calls = turns.iter().any(|turn| turn["tool_calls"].get(0).is_some());
        let tools = (self.needs_tools || has_calls).then_some(tools.as_slice());
        let chat = Chat { messages: &messages, tools, template_kwargs: self.variables };
        let chat =
            Conversation::check(&chat).map_err(|e| crate::jinja::Fault::failed(e.message()))?;
        let renderer = self.renderer;
        let rendered = renderer.render_best(&chat, self.profile.habits)?;
        Ok(look(self, Replies { renderer, chat: &chat, rendered: &rendered }))
    }

    /// The rendered text of a user's message and this reply.
    fn text_of(&mut self, reply: Json) -> Option<String> {
        let text = |_: &mut Self, replies: Replies| {
            let Rendered { text, counts, .. } = replies.rendered;
            (counts.num_omitted_tool_calls == 0).then(|| text.as_str().into())
        };
        self.run(&[say("user", "Hello"), reply], text).ok().flatten()
    }

    /// Shows `learn` each reply that has text of its own, and whether it ends the chat.
    fn each_reply(
        &mut self,
        replies: Replies,
        mut learn: impl FnMut(&mut Profile, &Tokens, &Segment, bool),
    ) -> Result<()> {
        let (text, len) = (&replies.rendered.text, replies.chat.messages.len());
        let (mut ids, mut ends) = (Vec::new(), Vec::new());
        self.encoder.encode_with_ends(text.as_str(), &mut ids, &mut ends)?;
        let tokens = Tokens { text, ids: &ids, ends: &ends, tokenizer: self.tokenizer };
        for segment in segments(text, len).iter().filter(|s| s.is_first && s.own_end.is_some()) {
            learn(&mut self.profile, &tokens, segment, segment.message + 1 == len);
        }
        Ok(())
    }

    fn learn_from_text(&mut self, replies: Replies) -> Result<()> {
        self.each_reply(replies, |profile, tokens, segment, is_final| {
            let found = header_of(replies, segment);
            profile.header = Some(match profile.header.take() {
                Some(known) => Header {
                    text: shared_prefix(&known.text, &found.text).into(),
                    follows_prompt: known.follows_prompt && found.follows_prompt,
                    prompt: found.prompt,
                },
                None => found,
            });
            profile.stops.learn_from_text(tokens, segment, is_final);
            profile.ends_with_stop =
                profile.stops.end_of(tokens, segment, segment.head.end).has_stop;
        })
    }

    fn learn_calls(&mut self) -> Result<()> {
        let mut no_calls = say("assistant", "Hello");
        let plain = self.text_of(no_calls.clone());
        no_calls["tool_calls"] = json!([]);
        self.profile.habits.misreads_empty_calls = self.text_of(no_calls) != plain;

        let object = call("", json!({"city": "Oslo"}));
        let (from_object, from_text) =
            (self.text_of(object.clone()), self.text_of(call("", ARGUMENTS.into())));
        self.profile.habits.arguments = match (from_object, from_text) {
            (None, None) => return Ok(()),
            (None, Some(_)) => ArgumentsForm::Text,
            (Some(object), Some(text)) if object == text => ArgumentsForm::AsWritten,
            // It prints whatever it gets, so an object would come out in Python's notation.
            (Some(object), Some(text))
                if object.contains("{'city'") && text.contains(ARGUMENTS) =>
            {
                ArgumentsForm::Text
            }
            (Some(_), _) => ArgumentsForm::Object,
        };
        let mut result = say("tool", "Hello");
        (result["tool_call_id"], result["name"]) = ("call00001".into(), "forecast".into());
        let chat = [say("user", "Hello"), object, result];
        for len in [2, 3] {
            let learned = self.run(&chat[..len], |trials, replies| {
                trials.each_reply(replies, |profile, tokens, segment, is_final| {
                    profile.stops.learn_from_call(tokens, segment, is_final);
                })
            });
            learned.unwrap_or(Ok(()))?;
        }
        Ok(())
    }

    fn learn_reasoning(&mut self) {
        let mut prints = |reply: Json, part, call| {
            let printed = |_: &mut Self, replies: Replies| {
                Printed::in_text(&replies.rendered.text).has(
                    part,
                    replies.chat.messages.len() - 1,
                    call,
                )
            };
            self.run(&[say("user", "Hello"), reply], printed).unwrap_or(false)
        };
        let mut reasoned = say("assistant", "Hello");
        reasoned["reasoning_content"] = "Well".into();
        let inline = say("assistant", "<think>\nWell\n</think>\n\nHello");
        self.profile.habits.reasoning = crate::omissions::ShownReasoning {
            field: prints(reasoned, Part::Reasoning, 0),
            inline: prints(inline, Part::Reasoning, INLINE.into()),
            beside_call: prints(call("Well", json!({"city": "Oslo"})), Part::Content, 0),
        };
    }
}

/// The header of a plain reply. Without a generation prompt that fits the text, all that stands
/// before the reply is header, up to any think block.
fn header_of(replies: Replies, segment: &Segment) -> Header {
    let (text, head) = (replies.rendered.text.as_str(), segment.head.clone());
    let before = |prompt| {
        let text =
            replies.renderer.render(replies.chat, replies.rendered.form, segment.message, prompt);
        text.ok().map(|text| text.as_str().to_owned())
    };
    let is_thinking = |text: &str| text.contains("think") || text.contains("thought");
    let prompted = replies.prompted(segment).filter(|prompted| {
        let rest = &text[prompted.end..head.end];
        let differs_in_thinking =
            is_thinking(&prompted.unshared) || is_thinking(&text[head.clone()]);
        before(true) != before(false)
            && (is_blank(&prompted.unshared) || is_blank(rest) || differs_in_thinking)
    });
    let mut header = &text[head.start..prompted.as_ref().map_or(head.end, |p| p.end)];
    for marker in ["<think", "</think"] {
        header = header.split(marker).next().unwrap_or(header);
    }
    // The model writes the space before its first word, and whole markers.
    header = match header.rsplit_once('<') {
        Some((before, open)) if prompted.is_some() && !open.contains('>') => before,
        _ if prompted.is_some() => header,
        _ => header.trim_end_matches(' '),
    };
    let prompt = prompted.as_ref().map(|p| [&text[head.start..p.end], &p.unshared].concat());
    Header {
        text: header.into(),
        follows_prompt: prompt.is_some(),
        prompt: prompt.unwrap_or_default(),
    }
}
