//! Extra renders of a chat's first messages, which show where its replies start. Their total size
//! is limited.

use std::cell::{Cell, RefCell};

use trainio_core::{Error, Result};
use trainio_jinja::Outcome;

use crate::blank::is_blank;
use crate::conversation::{Conversation, Role};
use crate::profile::Profile;
use crate::prompt::after_last_data;
use crate::render_cache::RenderCache;
use crate::renderer::{Rendered, Renderer};
use crate::reply::{Reply, uncertain};

/// The limits on messages and bytes, summed over all extra renders of one chat.
const MAX_MESSAGES: usize = 1 << 20;
const MAX_BYTES: usize = 512 << 20;

pub(crate) struct Rerenders<'r> {
    renderer: &'r Renderer,
    profile: &'r Profile,
    chat: &'r Conversation<'r>,
    /// None for a chat that is unlikely to be rendered more than once.
    cache: RefCell<Option<RenderCache<'r>>>,
    /// Replies with the same head after the same role have the same prompt, so one render serves
    /// all.
    prompts: RefCell<Vec<KnownPrompt>>,
    /// The messages and bytes rendered so far.
    spent: Cell<(usize, usize)>,
}

struct KnownPrompt {
    role_before: Option<Role>,
    head: String,
    /// The same part of the chat as `head`, as it is rendered for inference.
    prompt: Option<String>,
}

impl<'r> Rerenders<'r> {
    pub(crate) fn new(
        renderer: &'r Renderer,
        profile: &'r Profile,
        chat: &'r Conversation,
        expects_many: bool,
    ) -> Self {
        let cache = RefCell::new(expects_many.then(RenderCache::default));
        Self { renderer, profile, chat, cache, prompts: RefCell::default(), spent: Cell::default() }
    }

    /// The first `len` messages, in the form with the fewest omissions.
    pub(crate) fn first_messages(&self, len: usize) -> Outcome<Rendered> {
        let mut cache = self.cache.borrow_mut();
        self.renderer.render_best_with(cache.as_mut(), self.chat, len, self.profile.quirks)
    }

    /// Charges one more render of about this size, and fails if that exceeds the limits.
    pub(crate) fn charge(&self, num_messages: usize, num_bytes: usize) -> Result<()> {
        let spent = (self.spent.get().0 + num_messages, self.spent.get().1 + num_bytes);
        self.spent.set(spent);
        if spent.0 <= MAX_MESSAGES && spent.1 <= MAX_BYTES {
            return Ok(());
        }
        Err(Error::bad_row("the chat is too long to be rendered again for each of its replies")
            .with_hint("cut it into shorter chats, or pass `--turns together`"))
    }

    /// The byte of `rendered` at which the generation prompt for `reply` ends.
    pub(crate) fn start_of(&self, reply: &Reply, rendered: &Rendered) -> Result<usize> {
        let (profile, message) = (self.profile, reply.messages.start);
        let text = &rendered.text.as_str()[reply.head.start..reply.turn_end];
        let (head, role_before) = (&text[..reply.head.len()], self.chat.role_before(message));
        let at_tag = || {
            let has_tags = self.renderer.program.has_generation_tags;
            has_tags.then(|| reply.walk_back(&rendered.text, |run| run.origin.is_tagged))
        };
        if let Some(why) = &profile.fault {
            return at_tag().ok_or_else(|| uncertain(why));
        } else if role_before == Some(Role::User) && profile.plain_head.as_deref() == Some(head) {
            return Ok(reply.head.end);
        }
        // The start of the turn locates a reply that opens the chat, when the template has an empty
        // generation prompt.
        let by_turn = || {
            let (start, (opening, num_written)) =
                (reply.turn_start(&rendered.text), &profile.opening);
            if is_blank(&rendered.text.as_str()[start..reply.head.end]) {
                return Some(start);
            }
            (!is_blank(opening) && head.ends_with(opening)).then(|| reply.head.end - num_written)
        };

        let mut prompts = self.prompts.borrow_mut();
        let known = prompts.iter().position(|it| it.role_before == role_before && it.head == head);
        if known.is_none() {
            let prompt = self.prompt_for(reply, rendered)?;
            prompts.push(KnownPrompt { role_before, head: head.to_owned(), prompt });
        }
        let prompt = prompts[known.unwrap_or(prompts.len() - 1)].prompt.as_deref();
        let start = profile.prompt.start(text, head.len(), prompt).map(|at| reply.head.start + at);
        start.or_else(by_turn).or_else(at_tag).ok_or_else(|| {
            uncertain(
                "the template gives no generation prompt for this reply, and it has no header",
            )
        })
    }

    /// Renders the chat before `reply` for inference. A reply that opens the chat has no prompt.
    fn prompt_for(&self, reply: &Reply, rendered: &Rendered) -> Result<Option<String>> {
        let len = reply.messages.start;
        self.charge(len, reply.head.end)?;
        let mut cache = self.cache.borrow_mut();
        let render =
            || self.renderer.render_with(cache.as_mut(), self.chat, rendered.form, len, true);
        let prompted = (len > 0).then(render);
        let prompted = prompted.and_then(Result::ok);
        Ok(prompted.and_then(|text| after_last_data(&text, reply.follows).map(str::to_owned)))
    }
}
