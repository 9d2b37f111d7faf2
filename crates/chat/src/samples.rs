//! One chat to its samples.
//!
//! A reply must be trained as the template prints it when it ends the chat, because that is what
//! the model has to write. Many templates print it differently when more messages follow: they hide
//! its reasoning, or close it with another token. So the replies are taken from the last to the
//! first. Each joins the current sample if the chat through that reply is a prefix of it, and
//! otherwise starts a sample of its own.

use std::collections::BTreeSet;
use std::ops::Range;

use trainio_core::{Error, Result};
use trainio_jinja::origin::Part;

use crate::blank::is_blank;
use crate::conversation::{Conversation, Role, message_label};
use crate::mask::Mask;
use crate::omissions::Omissions;
use crate::prompt::mentions_thinking;
use crate::renderer::{Rendered, render_error};
use crate::reply::{Replies, Reply, uncertain};
use crate::rerenders::Rerenders;
use crate::rules::{Output, Rules};
use crate::special;
use crate::tokens::Tokens;
use crate::{ChatCounts, TrainOn, Turns};

pub(crate) struct Sampler<'s> {
    rules: Rules<'s>,
    chat: &'s Conversation<'s>,
    counts: ChatCounts,
    /// Whether the chat is plain, and the template is known to leave earlier turns of plain chats
    /// unchanged when more follow.
    is_plain: bool,
    /// The replies that are yet to be trained, in order.
    pending: Vec<usize>,
    /// The replies in which the template left nothing to train on.
    emptied: BTreeSet<usize>,
    /// What the template left out of the whole chat.
    omitted: &'s Omissions,
    rerenders: Rerenders<'s>,
}

/// A rendered chat whose mask is being built.
struct Draft<'d> {
    rendered: &'d Rendered,
    replies: &'d Replies,
    mask: Mask<'d>,
    has_reply: bool,
    lacks_final_stop: bool,
    /// The kinds of reply that were checked, and are printed here just as when they end the chat.
    prefixes: Vec<ReplyKind<'d>>,
}

/// Everything that templates are known to consider when they print a reply. Replies that agree in
/// all of it are printed alike, so only one of them needs checking.
#[derive(PartialEq)]
struct ReplyKind<'k> {
    /// The last user message before the reply. Some templates print the tools or the system message
    /// with the last user message.
    prompt: Option<usize>,
    neighbours: [Option<Role>; 2],
    has_text_calls_reasoning: [bool; 3],
    head: &'k str,
    tail: &'k str,
}

impl<'s> Sampler<'s> {
    /// Appends the samples of `chat`, the one that ends latest first.
    pub(crate) fn run(
        rules: Rules<'s>,
        chat: &'s Conversation,
        out: &mut Output,
    ) -> Result<ChatCounts> {
        let is_long = chat.messages.len() > 3;
        let is_plain = rules.profile.extends_plain_chats && is_long && chat.is_plain();
        let rerenders = Rerenders::new(rules.renderer, rules.profile, chat, is_long && !is_plain);
        let whole = rerenders.first_messages(chat.messages.len()).map_err(render_error)?;
        let is_selected = |&i: &usize| {
            let message = &chat.messages[i];
            message.role == Role::Assistant
                && message.has_weight
                && (rules.options.train_on != TrainOn::Last || chat.last_reply() == Some(i))
        };
        let mut sampler = Sampler {
            rules,
            chat,
            counts: whole.omitted.counts,
            is_plain,
            pending: (0..chat.messages.len()).filter(is_selected).collect(),
            emptied: BTreeSet::new(),
            omitted: &whole.omitted,
            rerenders,
        };
        rules.check_omissions(chat, &whole, &mut sampler.counts)?;
        let num_samples = out.sample_ends.len();
        let mut next = sampler.add_sample(&whole, out)?;
        while let Some(rendered) = next {
            next = sampler.add_sample(&rendered, out)?;
        }
        sampler.counts.num_separated_chats = u64::from(out.sample_ends.len() > num_samples + 1);
        sampler.counts.num_emptied_replies = sampler.emptied.len() as u64;
        Ok(sampler.counts)
    }

    /// Appends `rendered` with the pending replies that belong in it. Returns the next render.
    fn add_sample(&mut self, rendered: &Rendered, out: &mut Output) -> Result<Option<Rendered>> {
        let Rules { profile, tokenizer, options, .. } = self.rules;
        let (first_id, first_flag) = (out.ids.len(), out.trained.len());
        let (ends, written) = self.rules.tokenize(rendered, out)?;
        out.trained.resize(first_flag + ends.len(), false);
        let text = &rendered.text;
        let tokens = Tokens { text, ids: &out.ids[first_id..], ends: &ends, tokenizer };
        let mut draft = Draft {
            rendered,
            replies: &Replies::locate(text, &self.chat.messages[..rendered.len]),
            mask: Mask { tokens, trained: &mut out.trained[first_flag..] },
            has_reply: false,
            lacks_final_stop: false,
            prefixes: Vec::new(),
        };
        let next = self.train_replies(&mut draft)?;
        let first_new = next.as_ref().map_or(0, |next| next.len);
        if options.train_on == TrainOn::All {
            let earlier = first_new.checked_sub(1).and_then(|last| draft.replies.of(last));
            let end = |reply: &Reply| profile.stops.end_of(&tokens, reply, reply.head.start).byte;
            let is_trained =
                |i: usize| self.chat.messages[i].has_weight && !self.emptied.contains(&i);
            draft.mask.train_all(earlier.map_or(0, end), is_trained);
        } else if self.chat.has_untrained_ranges() {
            draft.mask.untrain_ranges();
        }
        let Draft { has_reply, lacks_final_stop, .. } = draft;
        if !has_reply && next.is_some() && options.train_on != TrainOn::All {
            out.ids.truncate(first_id);
            out.trained.truncate(first_flag);
            return Ok(next);
        }
        let is_new = |it: &&special::TokenInText| match it.source.part {
            Part::ToolDefinition | Part::Document => first_new == 0,
            _ => it.source.index as usize >= first_new,
        };
        self.counts.num_special_tokens_in_text += written.iter().filter(is_new).count() as u64;
        if lacks_final_stop {
            self.append_stop(rendered.len - 1, out)?;
        }
        out.sample_ends.push(out.ids.len());
        Ok(next)
    }

    /// Trains pending replies until one needs another render, and returns that render.
    fn train_replies(&mut self, draft: &mut Draft) -> Result<Option<Rendered>> {
        while let Some(&message) = self.pending.last() {
            let reply = draft.replies.of(message);
            let last = reply.map_or(message, Reply::last_message);
            if self.is_untagged(reply, draft.rendered) {
                self.counts.num_untagged_replies += 1;
            } else if let Some(alone) = self.render_separately(last, draft)? {
                let replies = Replies::locate(&alone.text, &self.chat.messages[..alone.len]);
                if !self.is_emptied(last, replies.of(last), &alone) {
                    return Ok(Some(alone));
                }
                self.emptied.insert(message);
            } else if self.is_emptied(message, reply, draft.rendered) {
                self.emptied.insert(message);
            } else {
                self.train(message, draft).map_err(|error| error.at(message_label(message)))?;
            }
            let first = reply.map_or(message, |reply| reply.messages.start);
            while self.pending.pop_if(|pending| *pending >= first).is_some() {}
        }
        Ok(None)
    }

    /// Renders the chat up to and including the reply `last`, if that reply needs its own sample
    /// because it cannot be trained in `draft`.
    fn render_separately(&mut self, last: usize, draft: &mut Draft) -> Result<Option<Rendered>> {
        let Rules { profile, turns, .. } = self.rules;
        let rendered = draft.rendered;
        if last + 1 == rendered.len || turns == Turns::Together {
            return Ok(None);
        }
        let may_join = turns == Turns::Auto || !draft.has_reply;
        let reply = draft.replies.of(last).filter(|it| may_join && it.later_pieces.is_empty());
        let text = rendered.text.as_str();
        let kind =
            reply.filter(|_| rendered.is_whole_through(last)).map(|reply| self.kind(reply, text));
        let looks_final = |kind: &ReplyKind| {
            let last = draft.replies.of(rendered.len - 1);
            last.is_some_and(|last| (kind.head, kind.tail) == last.head_and_tail(text))
        };
        if let Some(kind) = &kind
            && (self.is_plain && looks_final(kind) || draft.prefixes.contains(kind))
        {
            return Ok(None);
        }
        self.rerenders.charge(last + 1, reply.map_or(text.len(), |reply| reply.turn_end))?;
        let alone = match self.rerenders.first_messages(last + 1) {
            Ok(alone) => alone,
            // Some templates refuse a chat that ends at this reply, as when a call has no result.
            Err(_) if kind.is_some() => return Ok(None),
            Err(fault) => return Err(render_error(fault).at(message_label(last))),
        };
        self.rules.check_omissions(self.chat, &alone, &mut self.counts)?;
        let is_prefix = reply.is_some_and(|reply| {
            // What a template prints after the stop token, such as a closing EOS, does not count.
            let end = profile.stops.end_of(&draft.mask.tokens, reply, reply.head.start);
            let through_stop = text.get(..end.byte).filter(|_| end.has_stop);
            text.starts_with(alone.text.as_str().trim_end())
                || through_stop.is_some_and(|it| alone.text.as_str().starts_with(it.trim_end()))
        });
        draft.prefixes.extend(kind.filter(|_| is_prefix));
        Ok((!is_prefix).then_some(alone))
    }

    fn kind<'k>(&self, reply: &Reply, text: &'k str) -> ReplyKind<'k> {
        let message = &self.chat.messages[reply.last_message()];
        let next = self.chat.messages.get(reply.messages.end).map(|next| next.role);
        let (head, tail) = reply.head_and_tail(text);
        ReplyKind {
            prompt: self.chat.messages[..reply.messages.start]
                .iter()
                .rposition(|it| it.role == Role::User),
            neighbours: [self.chat.role_before(reply.messages.start), next],
            has_text_calls_reasoning: [
                message.has_text(),
                !message.calls.is_empty(),
                message.has_reasoning(),
            ],
            head,
            tail,
        }
    }

    /// Whether the template's generation tags enclose nothing of a reply that it prints.
    fn is_untagged(&self, reply: Option<&Reply>, rendered: &Rendered) -> bool {
        self.rules.renderer.program.has_generation_tags
            && self.rules.options.train_on != TrainOn::All
            && reply.is_some_and(|reply| {
                let mut tags = reply.data_runs(&rendered.text).map(|run| run.origin.is_tagged);
                tags.next() == Some(false) && !tags.any(|is_tagged| is_tagged)
            })
    }

    /// Whether the template left out all that the reply says or does. Training what remains would
    /// teach the model to stop at once.
    fn is_emptied(&self, message: usize, reply: Option<&Reply>, rendered: &Rendered) -> bool {
        if rendered.is_whole_through(message) {
            // Some templates print no turn at all for an empty reply.
            let header = &self.rules.profile.prompt.header;
            return reply.is_none_or(|reply| {
                reply.body.is_empty()
                    && reply.turn_start(&rendered.text) == reply.head.end
                    && !rendered.text.as_str()[reply.head.clone()].contains(header)
            });
        }
        let message = &self.chat.messages[message];
        let own = reply.into_iter().flat_map(|reply| reply.data_runs(&rendered.text));
        let mut parts = own.map(|run| run.origin.source.part);
        match message.has_text() || !message.calls.is_empty() {
            true => parts.all(|part| part == Part::Reasoning),
            false => message.has_reasoning() && parts.next().is_none(),
        }
    }

    fn train(&mut self, message: usize, draft: &mut Draft) -> Result<()> {
        let Rules { renderer, profile, options, .. } = self.rules;
        let (tokens, is_final) = (draft.mask.tokens, message + 1 == draft.rendered.len);
        draft.has_reply = true;
        // Text of this reply that the whole chat omits is not lost if the reply's own sample has
        // it.
        let is_regained = |of: fn(&Omissions) -> &Vec<usize>| {
            let has = |omitted| of(omitted).binary_search(&message).is_ok();
            u64::from(has(self.omitted) && !has(&draft.rendered.omitted))
        };
        self.counts.num_hidden_earlier_reasoning -= is_regained(|omitted| &omitted.hidden);
        self.counts.num_shortened_texts -= is_regained(|omitted| &omitted.shortened);
        if options.train_on == TrainOn::All {
            let end = |reply: &Reply| profile.stops.end_of(&tokens, reply, reply.head.start);
            draft.lacks_final_stop |=
                is_final && draft.replies.of(message).is_some_and(|reply| !end(reply).has_stop);
            return Ok(());
        }
        let reply = draft.replies.require(message)?;
        if !reply.messages.clone().all(|it| self.pending.binary_search(&it).is_ok()) {
            return Err(uncertain("the template joins this reply with one that is not trained"));
        }
        if is_final && !reply.later_pieces.is_empty() {
            return Err(uncertain("another message is printed inside this reply"));
        }
        let start = self.rerenders.start_of(reply, draft.rendered)?;
        let mut end = profile.stops.end_of(&tokens, reply, start);
        if is_final && !end.has_stop {
            draft.lacks_final_stop = true;
            // The model must write the white space that leads to an appended stop token.
            if self.appends_stop() && tokens.text.as_str().get(end.byte..).is_some_and(is_blank) {
                end.byte = tokens.text.as_str().len();
            }
        }
        draft.mask.train_reply(reply, start..end.byte);
        for piece in &reply.later_pieces {
            draft.mask.set(piece.start..profile.stops.through_next_stop(&tokens, piece.end), true);
        }
        if renderer.program.has_generation_tags {
            let is_narrower = draft.mask.follow_tags(reply, start..end.byte, &profile.prompt.text);
            self.counts.num_untagged_replies += u64::from(is_narrower);
            let is_corrected = draft.mask.differs_from_tags(reply, start..end.byte);
            self.counts.num_corrected_tags |= u64::from(is_corrected);
        }
        let is_empty_block = self.trains_empty_think_block(reply, draft, start..end.byte);
        self.counts.num_empty_think_blocks += u64::from(is_empty_block);
        Ok(())
    }

    fn trains_empty_think_block(&self, reply: &Reply, draft: &Draft, span: Range<usize>) -> bool {
        let text = &draft.rendered.text;
        let answer = reply.data_runs(text).find(|run| run.origin.source.part != Part::Reasoning);
        let opening = text.as_str().get(span.start..answer.map_or(span.end, |it| it.range().start));
        opening.is_some_and(|opening| !opening.is_empty() && mentions_thinking(opening))
            && !self.chat.messages[reply.messages.start].has_reasoning()
    }

    fn appends_stop(&self) -> bool {
        self.rules.options.append_stop_token || self.rules.profile.stops.to_append(false).is_some()
    }

    /// Closes a sample whose template printed no stop token after its final reply.
    fn append_stop(&mut self, reply: usize, out: &mut Output) -> Result<()> {
        let Rules { profile, tokenizer, .. } = self.rules;
        let known = profile.stops.to_append(!self.chat.messages[reply].calls.is_empty());
        if !self.appends_stop() {
            self.counts.num_without_stop_token = 1;
            return Ok(());
        }
        let eos = tokenizer.special_tokens().eos.as_ref().map(|eos| eos.id);
        out.ids.push(known.or(eos).ok_or_else(|| {
            Error::unsupported(
                "neither the chat template nor the tokenizer has a stop token to append",
            )
            .with_hint("set `eos_token` in the tokenizer's `tokenizer_config.json`")
        })?);
        out.trained.push(true);
        self.counts.num_appended_stop_tokens = 1;
        Ok(())
    }
}
