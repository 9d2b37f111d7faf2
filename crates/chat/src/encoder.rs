//! Chats to token ids and masks.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use serde_json::{Map, Value as Json};
use trainio_core::display::excerpt;
use trainio_core::{Error, Result};
use trainio_tokenizer::{Encoder, Tokenizer};

use crate::conversation::Conversation;
use crate::input::Form;
use crate::options::reserved_variable;
use crate::profile::Profile;
use crate::renderer::{Renderer, render_error};
use crate::rules::{Output, Rules};
use crate::samples::Sampler;
use crate::sources;
use crate::tokens::Tokens;
use crate::unmatched::UnmatchedSpecials;
use crate::{Chat, ChatCounts, ChatInfo, ChatOptions, MaskMethod, Turns};

/// How many different sets of per-chat variables keep their profile.
const MAX_CACHED_PROFILES: usize = 256;

/// A chat template bound to a tokenizer. Any number of threads can share it.
pub struct ChatEncoder {
    tokenizer: Tokenizer,
    options: ChatOptions,
    /// The default template first, if there is one.
    templates: Vec<Template>,
    unmatched: Option<UnmatchedSpecials>,
}

struct Template {
    name: String,
    renderer: Renderer,
    profile: Profile,
    /// Variables can change a header, so each set of per-chat variables gets its own profile.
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
        let compile = |(name, source): (String, String)| {
            let renderer = Renderer::new(&source, &variables, options.today()?)?;
            let profile = Profile::learn(&renderer, None, tokenizer)?;
            Ok(Template { name, renderer, profile, profiles_by_variables: Mutex::default() })
        };
        let templates = sources::choose(tokenizer, template)?
            .into_iter()
            .map(compile)
            .collect::<Result<_>>()?;
        Ok(Self {
            tokenizer: tokenizer.clone(),
            options: options.clone(),
            templates,
            unmatched: UnmatchedSpecials::of(tokenizer),
        })
    }

    /// The text of the whole chat.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        self.with_template(chat, |renderer, profile, chat| {
            let rendered = renderer.render_best(chat, chat.messages.len(), profile.quirks);
            Ok(rendered.map_err(render_error)?.text.as_str().into())
        })
    }

    /// Appends the chat's samples, starting with the one that ends latest in the chat. `ids` gets
    /// their tokens, `trained` gets whether each token is a target, and `sample_ends` gets the
    /// length of `ids` after each sample. On an error it appends nothing.
    pub fn encode(
        &self,
        chat: &Chat,
        encoder: &mut Encoder,
        ids: &mut Vec<u32>,
        trained: &mut Vec<bool>,
        sample_ends: &mut Vec<usize>,
    ) -> Result<ChatCounts> {
        let out = Output { encoder, ids, trained, sample_ends };
        self.encode_with(chat, self.options.turns, out, |rules, chat, out| {
            Sampler::run(rules, chat, out)
        })
    }

    /// Appends the whole chat as one sample, whatever [`ChatOptions::turns`] says.
    pub fn encode_together(
        &self,
        chat: &Chat,
        encoder: &mut Encoder,
        ids: &mut Vec<u32>,
        trained: &mut Vec<bool>,
    ) -> Result<ChatCounts> {
        let out = Output { encoder, ids, trained, sample_ends: &mut Vec::new() };
        self.encode_with(chat, Turns::Together, out, |rules, chat, out| {
            Sampler::run(rules, chat, out)
        })
    }

    /// Appends the ids of the chat and of the generation prompt, which a model would go on from.
    pub fn encode_prompt(
        &self,
        chat: &Chat,
        encoder: &mut Encoder,
        ids: &mut Vec<u32>,
    ) -> Result<ChatCounts> {
        let out = Output { encoder, ids, trained: &mut Vec::new(), sample_ends: &mut Vec::new() };
        self.encode_with(chat, Turns::Together, out, |rules, chat, out| {
            rules.encode_prompt(chat, out)
        })
    }

    fn encode_with(
        &self,
        chat: &Chat,
        turns: Turns,
        mut out: Output,
        encode: impl FnOnce(Rules, &Conversation, &mut Output) -> Result<ChatCounts>,
    ) -> Result<ChatCounts> {
        let lengths = (out.ids.len(), out.trained.len(), out.sample_ends.len());
        let Self { tokenizer, options, .. } = self;
        let counts = self.with_template(chat, |renderer, profile, chat| {
            if let Some(unmatched) = &self.unmatched {
                let rendered = renderer.render_best(chat, chat.messages.len(), profile.quirks);
                unmatched.check(&rendered.map_err(render_error)?.text, tokenizer)?;
            }
            encode(Rules { renderer, profile, tokenizer, options, turns }, chat, &mut out)
        });
        if counts.is_err() {
            out.ids.truncate(lengths.0);
            out.trained.truncate(lengths.1);
            out.sample_ends.truncate(lengths.2);
        }
        counts
    }

    /// Whether `key` occurs as a word in a template, which may therefore read it from a message.
    pub fn mentions(&self, key: &str) -> bool {
        self.templates.iter().any(|template| template.renderer.words.contains(key))
    }

    /// Appends the ids and mask of transformers' `apply_chat_template`, with no change to the
    /// messages and no check for omissions. Returns whether the template has `{% generation %}`
    /// tags. Without them, every token is trained.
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

    /// The token that stops a plain final reply under the default template, if it has one.
    pub fn stop_token(&self) -> Option<u32> {
        self.templates[0].profile.stops.to_append(false)
    }

    /// Facts about the default template.
    pub fn describe(&self) -> ChatInfo {
        let Template { renderer, profile, .. } = &self.templates[0];
        let mut warnings = Vec::new();
        let has_tags = renderer.program.has_generation_tags;
        let has_no_stop = profile.stops.are_known && profile.stops.all().next().is_none();
        if has_no_stop && !self.options.append_stop_token {
            warnings.push(
                "the chat template ends a reply with no special token of this tokenizer; \
                 `--append-stop-token` adds the tokenizer's EOS after the final reply"
                    .into(),
            );
        }
        warnings.extend(profile.fault.clone());
        let is_read = |name: &str| self.templates.iter().any(|t| t.renderer.program.mentions(name));
        let unread = self.options.template_kwargs.keys().filter(|name| !is_read(name));
        warnings.extend(
            unread.map(|name| format!("the chat template never reads `{}`", excerpt(name))),
        );
        ChatInfo {
            mask_method: match has_tags {
                true => MaskMethod::GenerationTags,
                false => MaskMethod::Tracked,
            },
            stop_tokens: profile.stops.all().filter_map(|id| self.tokenizer.token(id)).collect(),
            keeps_reasoning_with: profile.reasoning_switch(renderer, &self.tokenizer),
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
        fitting
            .next_back()
            .ok_or_else(|| sources::no_default(self.templates.iter().map(|it| &it.name)))
    }

    fn with_template<T>(
        &self,
        chat: &Chat,
        work: impl FnOnce(&Renderer, &Profile, &Conversation) -> Result<T>,
    ) -> Result<T> {
        let template = self.template_for(chat)?;
        let own_profile = template.profile_for(chat, &self.tokenizer)?;
        let profile = own_profile.as_deref().unwrap_or(&template.profile);
        work(&template.renderer, profile, &Conversation::check(chat)?)
    }
}

impl Template {
    /// The profile for a chat's own variables, if the template reads any of them.
    fn profile_for(&self, chat: &Chat, tokenizer: &Tokenizer) -> Result<Option<Arc<Profile>>> {
        let variables = chat.template_kwargs.into_iter().flatten();
        // Documents are chat data like the messages, and differ in each chat, so they get no
        // profile.
        let is_read = |name: &str| name != "documents" && self.renderer.program.mentions(name);
        let read = variables.filter(|(name, _)| is_read(name));
        let read: Map<_, _> = read.map(|(name, value)| (name.clone(), value.clone())).collect();
        if read.is_empty() {
            return Ok(None);
        }
        let key = Json::from(read.clone()).to_string();
        let cache = || self.profiles_by_variables.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(profile) = cache().get(&key) {
            return Ok(Some(profile.clone()));
        }
        let profile = Profile::learn(&self.renderer, Some(&read), tokenizer);
        let profile = Arc::new(profile.map_err(|e| e.with_kind(trainio_core::ErrorKind::BadRow))?);
        let mut cache = cache();
        if cache.len() == MAX_CACHED_PROFILES {
            cache.clear();
        }
        cache.insert(key, profile.clone());
        Ok(Some(profile))
    }
}
