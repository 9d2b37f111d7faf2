//! Builds a template's [`Profile`] by rendering small trial chats. They show its generation prompt,
//! its stop tokens, the form in which it reads a chat, and whether its replies can be trained
//! correctly.

use serde_json::{Map, Value as Json, json};
use trainio_core::display::excerpt;
use trainio_core::{ErrorKind, Result};
use trainio_jinja::FaultKind;
use trainio_jinja::origin::Part;
use trainio_tokenizer::{Encoder, Tokenizer};

use crate::blank::is_blank;
use crate::conversation::Conversation;
use crate::input::{ArgumentsForm, INLINE, ReasoningForm};
use crate::omissions::ShownReasoning;
use crate::printed::Printed;
use crate::profile::Profile;
use crate::prompt::{
    GenerationPrompt, after_last_data, common_prefix, mentions_thinking, starts_with_thinking,
};
use crate::renderer::{Quirks, Rendered, Renderer, render_error};
use crate::reply::{Replies, Reply};
use crate::rules::{Output, Rules};
use crate::samples::Sampler;
use crate::stops::Stops;
use crate::tokens::Tokens;
use crate::trials::{Requirements, Trials, call, reply_with_reasoning, result, text_message};
use crate::{ChatOptions, Turns};

const ARGUMENTS: &str = r#"{"city": "Oslo"}"#;
/// The ways in which templates read reasoning.
const REASONING_FORMS: [ReasoningForm; 6] = [
    ReasoningForm::Usual,
    ReasoningForm::Key("reasoning"),
    ReasoningForm::Key("thought"),
    ReasoningForm::Part("thinking"),
    ReasoningForm::Part("reasoning"),
    ReasoningForm::Part("think"),
];

impl Profile {
    pub(crate) fn learn(
        renderer: &Renderer,
        variables: Option<&Map<String, Json>>,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        let (mut profile, encoder) = (Self::default(), &mut tokenizer.encoder());
        let chat =
            ["user", "assistant", "user", "assistant"].map(|role| text_message(role, "Hello"));
        for (len, requires) in
            [4, 2].into_iter().flat_map(|len| Requirements::all().map(move |it| (len, it)))
        {
            let quirks = Quirks::default();
            let mut trials = Trials { renderer, variables, tokenizer, requires, quirks };
            let learn = |chat: &Conversation, rendered: &Rendered| {
                profile.learn_prompt(renderer, chat, rendered);
                profile.learn_tokens(&trials, encoder, chat, rendered, Stops::learn_from_text)
            };
            match trials.run(&chat[..len], learn) {
                Ok(learned) => {
                    learned?;
                    learn_call_quirks(&mut trials);
                    learn_reasoning_quirks(&mut trials);
                    (profile.requires, profile.quirks) = (requires, trials.quirks);
                    profile.learn_other_turns(&trials, encoder)?;
                    profile.extends_plain_chats = profile.extends(&trials, encoder);
                    break;
                }
                // A template that exceeds a limit on so small a chat cannot render any chat.
                Err(fault) if fault.kind() == FaultKind::Limit => {
                    return Err(render_error(fault).with_kind(ErrorKind::Unsupported));
                }
                Err(_) => {}
            }
        }
        let eos = tokenizer.special_tokens().eos.as_ref().map(|eos| eos.id);
        profile.turn_tokens.extend(profile.stops.all().chain(eos));
        profile.turn_tokens.sort_unstable();
        profile.turn_tokens.dedup();
        Ok(profile)
    }

    /// A variable setting that makes earlier replies keep their reasoning, as a JSON object.
    pub(crate) fn reasoning_switch(
        &self,
        renderer: &Renderer,
        tokenizer: &Tokenizer,
    ) -> Option<String> {
        let Self { requires, quirks, .. } = *self;
        let trials = Trials { renderer, variables: None, tokenizer, requires, quirks };
        let chat = [
            text_message("user", "Hello"),
            reply_with_reasoning("Hi"),
            text_message("user", "Bye"),
            reply_with_reasoning("Bye"),
        ];
        trials.run(&chat, |chat, it| renderer.reasoning_switch(chat, it, quirks)).ok().flatten()
    }

    /// Learns the generation prompt, and checks that the final reply of a plain chat continues it.
    fn learn_prompt(&mut self, renderer: &Renderer, chat: &Conversation, rendered: &Rendered) {
        let (last, replies) = (rendered.len - 1, Replies::locate(&rendered.text, &chat.messages));
        let Some(reply) = replies.of(last).filter(|reply| !reply.body.is_empty()) else { return };
        let before = |has_prompt| {
            let text = renderer.render(chat, rendered.form, last, has_prompt).ok()?;
            after_last_data(&text, reply.follows).map(str::to_owned)
        };
        let head = &rendered.text.as_str()[reply.head.clone()];
        let Some(prompted) = before(true) else {
            self.fault = Some("the template cannot print a chat that waits for its reply".into());
            return;
        };
        let added = before(false).map_or(0, |without| common_prefix(&without, &prompted).prompt);
        let prompt = &prompted[added..];
        let common = common_prefix(head, &prompted);
        let found = head.rfind(prompt.trim()).filter(|_| !is_blank(prompt));
        let header = match found {
            Some(_) => prompt,
            None => prompted.get(added..common.prompt).unwrap_or_default(),
        };
        // An earlier reply may lack the think tag that the prompt opens.
        let mut markers = header.match_indices(['<', '[']).map(|(at, _)| at);
        let tag = markers.find(|&at| starts_with_thinking(&header[at..]));
        let header = header[..tag.unwrap_or(header.len())].trim();
        self.prompt = GenerationPrompt { text: prompt.into(), header: header.into() };
        let opening = &rendered.text.as_str()[reply.turn_start(&rendered.text)..reply.head.end];
        self.opening = (opening.into(), opening.len().min(head.len() - common.text));
        self.plain_head = (prompted == head).then_some(prompted.clone());

        let (prompt_rest, head_rest) = (&prompted[common.prompt..], &head[common.text..]);
        let [prompt_thinks, head_thinks] = [prompt_rest, head_rest].map(starts_with_thinking);
        let continues_prompt = match header {
            _ if found.is_some() => true,
            "" => prompt_thinks && (head_thinks || is_blank(head_rest)),
            _ => prompt_thinks || head_thinks || is_blank(head_rest),
        };
        // Text that is printed only after the last message, such as an instruction, would be in the
        // prompt at inference but in no training sample.
        let has_all_before = is_blank(&prompted[common.prompt.min(added)..added]);
        let fits = is_blank(prompt_rest)
            || has_all_before && continues_prompt
            || is_blank(prompt) && is_blank(head_rest);
        if !fits {
            self.fault = Some(format!(
                "the template's generation prompt ends in `{}`, but before a reply it prints `{}`",
                excerpt(&prompted),
                excerpt(head)
            ));
        } else if let Some(extra) = only_at_inference(renderer, chat, rendered, reply) {
            self.fault = Some(format!(
                "the template prints `{}` before a reply at inference, but not once the \
                 reply is there",
                excerpt(&extra)
            ));
        } else if !reply.later_pieces.is_empty()
            || !replies.iter().all(|it| has_own_turn(it, rendered))
        {
            self.fault = Some("the template does not print each reply in a turn of its own".into());
        }
    }

    /// Learns stop tokens from each reply, and turn tokens from the text between the messages.
    fn learn_tokens(
        &mut self,
        trials: &Trials,
        encoder: &mut Encoder,
        chat: &Conversation,
        rendered: &Rendered,
        learn_stop: fn(&mut Stops, &Tokens, &Reply, bool),
    ) -> Result<()> {
        let replies = Replies::locate(&rendered.text, &chat.messages);
        trials.tokenize(encoder, &rendered.text, |tokens| {
            for reply in replies.iter().filter(|reply| !reply.body.is_empty()) {
                learn_stop(&mut self.stops, tokens, reply, reply.messages.end == rendered.len);
                if chat.messages[reply.messages.start].calls.is_empty() {
                    // A tag such as `<answer>`, which the model writes itself, is ordinary text.
                    let written = reply.head.end.saturating_sub(self.opening.1)..reply.turn_end;
                    let (written, all) =
                        (tokens.overlapping(written), reply.head.start..reply.next_data);
                    let marks_turn = |i: &usize| {
                        !written.contains(i) || tokens.tokenizer.is_special(tokens.ids[*i])
                    };
                    self.add_turn_tokens(tokens, tokens.overlapping(all).filter(marks_turn));
                }
            }
        })
    }

    fn add_turn_tokens(&mut self, tokens: &Tokens, among: impl Iterator<Item = usize>) {
        for token in among.filter(|&token| tokens.is_marker(token)) {
            let text = tokens.text.as_str().get(tokens.bytes(token)).unwrap_or_default();
            // The tags around reasoning, tool calls and quoted values may rightly occur in
            // messages, so they do not count as turn tokens.
            if !mentions_thinking(text) && !text.contains("tool_") && !text.contains('"') {
                self.turn_tokens.push(tokens.ids[token]);
            }
        }
    }

    /// Learns the tokens of tool calls, tool results and system messages.
    fn learn_other_turns(&mut self, trials: &Trials, encoder: &mut Encoder) -> Result<()> {
        let (ask, one) = (text_message("user", "Hello"), call("", json!({"city": "Oslo"})));
        let twice = |mut reply: Json| {
            reply["tool_calls"] = json!([reply["tool_calls"][0], reply["tool_calls"][0]]);
            vec![reply]
        };
        // Some templates print the calls of a message only if it has no content at all.
        let mut bare = call("", ARGUMENTS.into());
        bare["content"] = Json::Null;
        for turns in
            [twice(one.clone()), twice(bare), vec![one.clone()], vec![one.clone(), result()]]
        {
            let learned = trials.run(&[vec![ask.clone()], turns].concat(), |chat, rendered| {
                if rendered.omitted.counts.num_omitted_tool_calls > 0 {
                    return Ok(());
                }
                self.learn_tokens(trials, encoder, chat, rendered, Stops::learn_from_call)
            });
            learned.unwrap_or(Ok(()))?;
        }
        let with_system =
            [text_message("system", "Be kind"), ask.clone(), text_message("assistant", "Hello")];
        for (chat, text) in [(with_system, "Be kind"), ([ask, one, result()], "Sunny")] {
            let learned = trials.run(&chat, |_, rendered| {
                // The message's header is the last marker before its text.
                let start = rendered.text.as_str().rfind(text).unwrap_or(0);
                trials.tokenize(encoder, &rendered.text, |tokens| {
                    let mut before = tokens.overlapping(0..start).rev().take(4);
                    self.add_turn_tokens(tokens, before.find(|&i| tokens.is_marker(i)).into_iter());
                })
            });
            learned.unwrap_or(Ok(()))?;
        }
        Ok(())
    }

    /// Whether plain chats, with and without a system message, come out as one sample.
    fn extends(&self, trials: &Trials, encoder: &mut Encoder) -> bool {
        let texts = ["One", "Two", " Three\n", "\n Four \n", "Five", "Six", "Seven", "Eight"];
        let roles = ["user", "assistant"].into_iter().cycle();
        let turns = roles.zip(texts).map(|(role, text)| text_message(role, text));
        let chat: Vec<_> = [text_message("system", "Be kind")].into_iter().chain(turns).collect();
        let options = &ChatOptions { accept_omissions: true, ..ChatOptions::default() };
        let Trials { renderer, tokenizer, .. } = *trials;
        let rules = Rules { renderer, profile: self, tokenizer, options, turns: Turns::Auto };
        let mut is_one_sample = |turns: &[Json]| {
            trials.run(turns, |chat, _| {
                let (ids, trained) = (&mut Vec::new(), &mut Vec::new());
                let mut out = Output { encoder, ids, trained, sample_ends: &mut Vec::new() };
                Sampler::run(rules, chat, &mut out).is_ok() && out.sample_ends.len() == 1
            })
        };
        // A template that rejects system messages is never given a chat with one.
        is_one_sample(&chat[1..]).unwrap_or(false) && is_one_sample(&chat).unwrap_or(true)
    }
}

/// Compares the context of `reply` at inference with the rendered text before its head. If they
/// differ, returns the inference context from the first difference on.
fn only_at_inference(
    renderer: &Renderer,
    chat: &Conversation,
    rendered: &Rendered,
    reply: &Reply,
) -> Option<String> {
    let prompted = renderer.render(chat, rendered.form, reply.messages.start, true).ok()?;
    let end = prompted.as_str().len() - after_last_data(&prompted, reply.follows)?.len();
    let context = &prompted.as_str()[..end];
    let rest =
        &context[common_prefix(&rendered.text.as_str()[..reply.head.start], context).prompt..];
    // If the template omits parts of the chat, that is reported for each real chat instead.
    (!is_blank(rest) && rendered.is_whole_through(rendered.len - 1)).then(|| rest.to_owned())
}

/// Whether a reply is printed in its own turn, or at least apart from the other messages, as a
/// final reply is after the loop.
fn has_own_turn(reply: &Reply, rendered: &Rendered) -> bool {
    let has_turn = reply.data_runs(&rendered.text).all(|run| run.origin.turn.is_some());
    let has_any_turn = || rendered.text.runs().iter().any(|run| run.origin.turn.is_some());
    reply.later_pieces.is_empty() && (has_turn || has_any_turn())
}

/// Finds the form in which the template reads a call's arguments.
fn learn_call_quirks(trials: &mut Trials) {
    let text_of = |trials: &Trials, reply| {
        let text = |Rendered { text, omitted, .. }: &Rendered| {
            (omitted.counts.num_omitted_tool_calls == 0).then(|| text.as_str().to_owned())
        };
        trials.exchange(reply, text).flatten()
    };
    let mut no_calls = text_message("assistant", "Hello");
    let plain = text_of(trials, no_calls.clone());
    no_calls["tool_calls"] = json!([]);
    trials.quirks.misreads_empty_calls = text_of(trials, no_calls) != plain;

    let mut silent = call("", json!({"city": "Oslo"}));
    let from_object = text_of(trials, silent.clone());
    silent["content"] = Json::Null;
    let both = text_of(trials, silent).zip(from_object.as_deref());
    trials.quirks.needs_content_to_close = both
        .is_some_and(|(null, empty)| empty.strip_prefix(&null).is_some_and(|rest| !is_blank(rest)));

    trials.quirks.arguments = match (from_object, text_of(trials, call("", ARGUMENTS.into()))) {
        (None, None) => ArgumentsForm::AsWritten,
        (None, Some(_)) => ArgumentsForm::Text,
        (Some(object), Some(text)) if object == text => ArgumentsForm::AsWritten,
        // The template prints the arguments unchanged, so an object would come out as a Python
        // dict.
        (Some(object), Some(text)) if object.contains("{'city'") && text.contains(ARGUMENTS) => {
            ArgumentsForm::Text
        }
        (Some(_), _) => ArgumentsForm::Object,
    };
}

/// Finds which kinds of reasoning the template prints in a final reply, and where it reads them.
fn learn_reasoning_quirks(trials: &mut Trials) {
    let prints = |trials: &Trials, reply, part, call| {
        let is_printed = |rendered: &Rendered| {
            let printed = Printed::in_text(&rendered.text);
            printed.has(part, rendered.len - 1, call) && !printed.has_any(Part::Wrapper)
        };
        trials.exchange(reply, is_printed).unwrap_or(false)
    };
    let form = REASONING_FORMS.into_iter().find(|&reasoning| {
        let trials = Trials { quirks: Quirks { reasoning, ..trials.quirks }, ..*trials };
        prints(&trials, reply_with_reasoning("Hello"), Part::Reasoning, 0)
    });
    let inline = text_message("assistant", "<think>\nWell\n</think>\n\nHello");
    trials.quirks.reasoning = form.unwrap_or_default();
    trials.quirks.shown = ShownReasoning {
        field: form.is_some(),
        inline: prints(trials, inline, Part::Reasoning, INLINE.into()),
        text_with_call: prints(trials, call("Well", json!({"city": "Oslo"})), Part::Content, 0),
    };
}
