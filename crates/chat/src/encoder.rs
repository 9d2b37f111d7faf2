//! Chats to token ids and masks.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use serde_json::Value as Json;
use trainio_core::display::{excerpt, names};
use trainio_core::{Error, Result};
use trainio_tokenizer::{Encoder, Tokenizer};

use crate::conversation::Conversation;
use crate::input::Form;
use crate::mask::Masker;
use crate::profile::Profile;
use crate::renderer::{Rendered, Renderer, render_error, reserved_variable};
use crate::segment::{Replies, segments};
use crate::stops::Tokens;
use crate::{Chat, ChatCounts, ChatInfo, ChatOptions, MaskMethod, TrainOn};

/// How many different sets of per-chat variables keep their profile.
const MAX_CACHED_PROFILES: usize = 256;

/// A chat template bound to a tokenizer. One serves any number of threads.
pub struct ChatEncoder {
    tokenizer: Tokenizer,
    options: ChatOptions,
    /// The default template first, if there is one.
    templates: Vec<Template>,
}

struct Template {
    name: String,
    renderer: Renderer,
    profile: Profile,
    /// Variables can change a header, so chats that bring their own are profiled apart.
    profiles_by_variables: Mutex<HashMap<String, Arc<Profile>>>,
}

impl ChatEncoder {
    /// Compiles `template`. Without one, the tokenizer's own are used as transformers uses them:
    /// `tool_use` for a chat with tools if there is such a template, and otherwise `default`.
    pub fn new(
        tokenizer: &Tokenizer,
        template: Option<&str>,
        options: &ChatOptions,
    ) -> Result<Self> {
        options.check()?;
        let mut variables = tokenizer.template_variables().clone();
        variables.extend(options.template_kwargs.clone());
        let compile = |(name, source): (&str, &str)| {
            let renderer = Renderer::new(source, &variables, options.today()?)?;
            let profile = Profile::learn(&renderer, None, tokenizer)?;
            Ok(Template {
                name: name.into(),
                renderer,
                profile,
                profiles_by_variables: Mutex::default(),
            })
        };
        let templates =
            sources(tokenizer, template)?.into_iter().map(compile).collect::<Result<_>>()?;
        Ok(Self { tokenizer: tokenizer.clone(), options: options.clone(), templates })
    }

    /// The text that [`Self::encode`] tokenizes.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        self.with_rendered(chat, |replies, _| Ok(replies.rendered.text.as_str().into()))
    }

    /// Appends the chat's ids, and for each whether it is a target. On an error it appends nothing.
    pub fn encode(
        &self,
        chat: &Chat,
        encoder: &mut Encoder,
        ids: &mut Vec<u32>,
        trained: &mut Vec<bool>,
        sample_ends: &mut Vec<usize>,
    ) -> Result<ChatCounts> {
        let lengths = (ids.len(), trained.len());
        let counts = self.with_rendered(chat, |replies, profile| {
            self.encode_rendered(replies, profile, encoder, ids, trained)
        });
        if counts.is_err() {
            ids.truncate(lengths.0);
            trained.truncate(lengths.1);
        } else {
            sample_ends.push(ids.len());
        }
        counts
    }

    /// Whether a template names `key`, and so may read it from a message.
    pub fn mentions(&self, key: &str) -> bool {
        self.templates.iter().any(|template| template.renderer.words.contains(key))
    }

    /// Appends the ids and mask of transformers' `apply_chat_template`, with no change to the
    /// messages and no check for omissions. False, with every token trained, if the template has
    /// no generation tag.
    pub fn encode_as_transformers(
        &self,
        chat: &Chat,
        encoder: &mut Encoder,
        ids: &mut Vec<u32>,
        trained: &mut Vec<bool>,
    ) -> Result<bool> {
        let (renderer, chat) = (&self.template_for(chat)?.renderer, Conversation::check(chat)?);
        let text = renderer.render(&chat, Form::default(), chat.messages.len(), false);
        let text = &text.map_err(render_error)?;
        let (first_id, first_flag, mut ends) = (ids.len(), trained.len(), Vec::new());
        encoder
            .encode_with_ends(text.as_str(), ids, &mut ends)
            .inspect_err(|_| ids.truncate(first_id))?;
        let tokens =
            Tokens { text, ids: &ids[first_id..], ends: &ends, tokenizer: &self.tokenizer };
        let has_tags = renderer.program.has_generation_tags;
        trained.resize(first_flag + ends.len(), !has_tags);
        for run in text.runs().iter().filter(|run| run.origin.is_tagged) {
            trained[first_flag..][tokens.overlapping(run.range())].fill(true);
        }
        Ok(has_tags)
    }

    /// Facts about the default template.
    pub fn describe(&self) -> ChatInfo {
        let Template { renderer, profile, .. } = &self.templates[0];
        let mut warnings = Vec::new();
        if profile.header.is_some() && !profile.ends_with_stop && !self.options.append_stop_token {
            warnings.push(
                "the chat template prints no stop token after the final reply; \
                 `--append-stop-token` adds one"
                    .into(),
            );
        }
        let is_read = |name: &str| self.templates.iter().any(|t| t.renderer.program.mentions(name));
        let unread = self.options.template_kwargs.keys().filter(|name| !is_read(name));
        warnings.extend(
            unread.map(|name| format!("the chat template never reads `{}`", excerpt(name))),
        );
        ChatInfo {
            mask_method: match renderer.program.has_generation_tags {
                true => MaskMethod::GenerationTags,
                false => MaskMethod::Tracked,
            },
            stop_tokens: profile.stops.all().filter_map(|id| self.tokenizer.token(id)).collect(),
            prints_date: is_read("strftime_now"),
            warnings,
        }
    }

    fn template_for(&self, chat: &Chat) -> Result<&Template> {
        if let Some(message) = chat.template_kwargs.and_then(reserved_variable) {
            return Err(Error::bad_row(message));
        }
        let mut fitting =
            self.templates.iter().filter(|t| t.name == "default" || chat.tools.is_some());
        fitting.next_back().ok_or_else(|| no_default_template(&self.tokenizer))
    }

    fn with_rendered<T>(
        &self,
        chat: &Chat,
        work: impl FnOnce(Replies, &Profile) -> Result<T>,
    ) -> Result<T> {
        let template = self.template_for(chat)?;
        let own_profile = template.profile_for(chat, &self.tokenizer)?;
        let profile = own_profile.as_deref().unwrap_or(&template.profile);
        let (renderer, chat) = (&template.renderer, &Conversation::check(chat)?);
        chat.check_meaning()?;
        let rendered = &renderer.render_best(chat, profile.habits).map_err(render_error)?;
        work(Replies { renderer, chat, rendered }, profile)
    }

    fn encode_rendered(
        &self,
        replies: Replies,
        profile: &Profile,
        encoder: &mut Encoder,
        ids: &mut Vec<u32>,
        trained: &mut Vec<bool>,
    ) -> Result<ChatCounts> {
        let (Rendered { text, counts, .. }, chat) = (replies.rendered, replies.chat);
        let mut counts = *counts;
        if counts.num_omissions() > 0 && !self.options.accept_omissions {
            return Err(counts.omission_error());
        }
        let (first_id, first_flag) = (ids.len(), trained.len());
        let mut ends = Vec::with_capacity(text.as_str().len() / 2);
        encoder.encode_with_ends(text.as_str(), ids, &mut ends)?;
        trained.resize(first_flag + ends.len(), false);
        let mask = &mut trained[first_flag..];
        let masker = Masker {
            replies,
            segments: &segments(text, chat.messages.len()),
            tokens: Tokens { text, ids: &ids[first_id..], ends: &ends, tokenizer: &self.tokenizer },
            profile,
            train_on: self.options.train_on,
            last_reply: chat.last_reply(),
            known_starts: Default::default(),
        };
        if self.options.train_on == TrainOn::All {
            masker.all(mask);
        } else if replies.renderer.program.has_generation_tags {
            counts.num_corrected_tags = masker.tagged(mask)?.into();
            counts.num_untagged_replies = masker.count_untrained_replies(mask);
        } else {
            masker.tracked(mask)?;
        }
        if !masker.lacks_final_stop() {
            return Ok(counts);
        }
        if self.options.append_stop_token {
            let after_call = chat.messages.last().is_some_and(|message| !message.calls.is_empty());
            ids.push(self.stop_to_append(profile, after_call)?);
            trained.push(true);
            counts.num_appended_stop_tokens = 1;
        } else {
            counts.num_without_stop_token = 1;
        }
        Ok(counts)
    }

    fn stop_to_append(&self, profile: &Profile, after_call: bool) -> Result<u32> {
        let eos = self.tokenizer.special_tokens().eos.as_ref().map(|eos| eos.id);
        profile.stops.to_append(after_call).or(eos).ok_or_else(|| {
            Error::unsupported(
                "neither the chat template nor the tokenizer has a stop token to append",
            )
            .with_hint("set `eos_token` in the tokenizer's `tokenizer_config.json`")
        })
    }
}

impl Template {
    /// The profile for a chat's own variables, if the template reads any of them.
    fn profile_for(&self, chat: &Chat, tokenizer: &Tokenizer) -> Result<Option<Arc<Profile>>> {
        let variables = chat.template_kwargs.into_iter().flatten();
        let read: Vec<_> =
            variables.filter(|(name, _)| self.renderer.program.mentions(name)).collect();
        if read.is_empty() {
            return Ok(None);
        }
        let key = Json::from_iter(read.into_iter().map(|(name, x)| (name.clone(), x.clone())))
            .to_string();
        let cache = || self.profiles_by_variables.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(profile) = cache().get(&key) {
            return Ok(Some(profile.clone()));
        }
        let profile = Profile::learn(&self.renderer, chat.template_kwargs, tokenizer);
        let profile = Arc::new(profile.map_err(|e| e.with_kind(trainio_core::ErrorKind::BadRow))?);
        let mut cache = cache();
        if cache.len() == MAX_CACHED_PROFILES {
            cache.clear();
        }
        cache.insert(key, profile.clone());
        Ok(Some(profile))
    }
}

/// The names and sources of the templates that chats can get. `given` may name one of the
/// tokenizer's.
fn sources<'t>(
    tokenizer: &'t Tokenizer,
    given: Option<&'t str>,
) -> Result<Vec<(&'t str, &'t str)>> {
    let named = |wanted: &str| {
        let found = tokenizer.chat_templates().iter().find(|(name, _)| name == wanted);
        found.map(|(name, source)| (name.as_str(), source.as_str()))
    };
    if let Some(given) = given {
        let source = named(given).map_or(given, |(_, source)| source);
        if !source.contains("{{") {
            return Err(Error::usage(format!("`{}` is not a chat template", excerpt(source)))
                .with_hint("a template is Jinja text that prints `messages` with `{{ ... }}`"));
        }
        return Ok(vec![("default", source)]);
    }
    let sources: Vec<_> = ["default", "tool_use"].into_iter().filter_map(named).collect();
    if sources.is_empty() { Err(no_default_template(tokenizer)) } else { Ok(sources) }
}

fn no_default_template(tokenizer: &Tokenizer) -> Error {
    let (name, templates) = (tokenizer.name(), tokenizer.chat_templates());
    let message = match templates {
        [] => format!("the tokenizer `{name}` has no chat template"),
        _ => {
            let known = names(templates.iter().map(|(name, _)| name));
            format!("the tokenizer `{name}` has no default chat template, only {known}")
        }
    };
    Error::usage(message).with_hint("give one with `--chat-template FILE`")
}
