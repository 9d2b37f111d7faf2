//! Which tokens of a rendered chat are targets.

use std::cell::RefCell;
use std::ops::Range;

use trainio_core::Result;

use crate::TrainOn;
use crate::conversation::Role;
use crate::omissions::{Printed, is_blank};
use crate::origin::{Origin, Part, Run};
use crate::profile::Profile;
use crate::segment::{Header, Replies, Segment, is_foreign, is_own, uncertain};
use crate::stops::Tokens;

/// Each new kind of head costs a render of the chat before it. This bounds their messages in all.
const MAX_MESSAGES_RENDERED_AGAIN: usize = 1 << 18;
/// So many kinds are allowed however long the chat is.
const USUAL_KINDS_OF_HEAD: usize = 16;

/// The role before a reply, and the template's text at its start.
type Head<'m> = (Option<Role>, &'m str);

pub(crate) struct Masker<'m> {
    pub replies: Replies<'m>,
    pub segments: &'m [Segment],
    pub tokens: Tokens<'m>,
    pub profile: &'m Profile,
    pub train_on: TrainOn,
    pub last_reply: Option<usize>,
    /// How far into each kind of head the reply starts.
    pub known_starts: RefCell<Vec<(Head<'m>, usize)>>,
}

impl Masker<'_> {
    pub fn is_selected(&self, message: usize) -> bool {
        self.replies.chat.messages[message].has_weight
            && (self.train_on != TrainOn::Last || self.last_reply == Some(message))
    }

    fn runs(&self) -> &[Run] {
        self.tokens.text.runs()
    }

    fn set(&self, trained: &mut [bool], span: Range<usize>, value: bool) {
        trained[self.tokens.overlapping(span)].fill(value);
    }

    /// Everything but the messages of weight 0.
    pub fn all(&self, trained: &mut [bool]) {
        trained.fill(true);
        for run in self.runs() {
            let source = run.origin.source;
            let is_message =
                source.is_data() && !matches!(source.part, Part::ToolDefinition | Part::Context);
            let message =
                is_message.then_some(source.index as usize).or(run.origin.message_in_turn());
            if message.is_some_and(|message| !self.is_selected(message)) {
                self.set(trained, run.range(), false);
            }
        }
    }

    /// Each selected reply, from the end of its header through its stop token.
    pub fn tracked(&self, trained: &mut [bool]) -> Result<()> {
        self.check_turns()?;
        for segment in self.segments.iter().filter(|segment| self.is_selected(segment.message)) {
            let Some(header) = &self.profile.header else {
                return Err(uncertain(segment.message, "the template cannot print a plain chat"));
            };
            if segment.is_interrupted {
                return Err(uncertain(
                    segment.message,
                    "another message is printed inside this reply",
                ));
            }
            let start = self.start_of(segment, header)?;
            let end = self.profile.stops.end_of(&self.tokens, segment, start).byte;
            self.set(trained, start..end, true);
        }
        self.untrain_foreign_text(trained);
        Ok(())
    }

    /// Replies with the same head start alike, which spares long chats a render for each.
    fn start_of(&self, segment: &Segment, header: &Header) -> Result<usize> {
        let text = &self.tokens.text.as_str()[segment.head.clone()];
        if !segment.is_first || text.is_empty() {
            return Ok(segment.head.start);
        }
        if text == header.text {
            return Ok(segment.head.end);
        }
        let previous = segment.message.checked_sub(1).map(|i| self.replies.chat.messages[i].role);
        let mut known = self.known_starts.borrow_mut();
        if let Some((_, offset)) = known.iter().find(|(head, _)| *head == (previous, text)) {
            return Ok(segment.head.start + offset);
        }
        if known.len()
            > USUAL_KINDS_OF_HEAD.max(MAX_MESSAGES_RENDERED_AGAIN / (segment.message + 1))
        {
            return Err(uncertain(segment.message, "too many replies have headers of their own"));
        }
        let start = self.replies.start_of(segment, header)?;
        known.push(((previous, text), start - segment.head.start));
        Ok(start)
    }

    /// Makes sure that each reply's text is printed in a turn that is trained if and only if the
    /// reply is. More copies elsewhere, such as a call's name above its result, are not trained.
    fn check_turns(&self) -> Result<()> {
        let own =
            || self.runs().iter().map(|run| run.origin).filter(|origin| is_own(origin.source));
        let in_reply = |origin: &Origin| origin.turn.is_some_and(|turn| turn.is_reply);
        let mut in_replies = None;
        for origin in own() {
            let (source, message) = (origin.source, origin.source.index as usize);
            match origin.message_in_turn().filter(|_| in_reply(&origin)) {
                Some(turn) if self.is_selected(turn) == self.is_selected(message) => {}
                Some(_) => {
                    let why = "the template joins this reply with one that is trained differently";
                    return Err(uncertain(message, why));
                }
                None => {
                    let collect =
                        || Printed::of(own().filter(in_reply).map(|origin| (origin.source, "")));
                    let in_replies = in_replies.get_or_insert_with(collect);
                    let is_copy = in_replies.has(source.part, message, source.call.into());
                    if !is_copy && self.is_selected(message) {
                        let why = "the template prints this reply outside its turn in a loop over the messages";
                        return Err(uncertain(message, why));
                    }
                }
            }
        }
        Ok(())
    }

    /// A token that holds some of a prompt's text is no target, even if it reaches into a reply.
    fn untrain_foreign_text(&self, trained: &mut [bool]) -> bool {
        let mut changed = false;
        for run in self.runs().iter().filter(|run| is_foreign(run.origin.source)) {
            let text = &self.tokens.text.as_str()[run.range()];
            let (start, end) = (
                run.range().end - text.trim_start().len(),
                run.range().start + text.trim_end().len(),
            );
            let tokens = &mut trained[self.tokens.overlapping(start..end)];
            changed |= tokens.contains(&true);
            tokens.fill(false);
        }
        changed
    }

    /// What the generation tags enclose in the selected replies. True if that had to be corrected.
    pub fn tagged(&self, trained: &mut [bool]) -> Result<bool> {
        let messages = &self.replies.chat.messages;
        let selects_all = self.train_on != TrainOn::Last && messages.iter().all(|m| m.has_weight);
        let reply_of = |run: &Run| {
            let said = is_own(run.origin.source).then_some(run.origin.source.index);
            run.origin.turn.filter(|turn| turn.is_reply).map(|turn| turn.message).or(said)
        };
        let (mut corrected, mut reply) = (false, None);
        for block in self.runs().chunk_by(|a, b| a.origin.is_tagged == b.origin.is_tagged) {
            if !block[0].origin.is_tagged {
                continue;
            }
            // A block without a reply in it is the stop token of the reply before.
            reply = block.iter().find_map(reply_of).or(reply);
            for turn in
                block.chunk_by(|a, b| a.origin.message_in_turn() == b.origin.message_in_turn())
            {
                let is_prompt = turn[0].origin.turn.is_some_and(|turn| !turn.is_reply)
                    && turn.iter().any(|run| is_foreign(run.origin.source))
                    && !turn.iter().any(|run| {
                        run.origin.source.part == Part::Content && is_own(run.origin.source)
                    });
                corrected |= is_prompt;
                for run in turn.iter().filter(|_| !is_prompt) {
                    reply = reply_of(run).or(reply);
                    let is_selected = match reply {
                        _ if selects_all => true,
                        Some(reply) => self.is_selected(reply as usize),
                        None => return Err(uncertain(0, "a generation block holds no reply")),
                    };
                    if is_selected {
                        self.set(trained, run.range(), true);
                    }
                }
            }
        }
        for segment in self.segments.iter().filter(|segment| self.is_selected(segment.message)) {
            corrected |= self.untrain_header(segment, trained)?;
            corrected |= self.train_stop(segment, trained);
        }
        Ok(self.untrain_foreign_text(trained) | corrected)
    }

    /// The selected replies that have text, none of which is trained.
    pub fn count_untrained_replies(&self, trained: &[bool]) -> u64 {
        let is_missed = |segment: &&Segment| {
            let own = segment.own_end.map(|end| self.tokens.overlapping(segment.head.end..end));
            own.is_some_and(|tokens| !trained[tokens].contains(&true))
        };
        let selected =
            self.segments.iter().filter(|it| it.is_first && self.is_selected(it.message));
        selected.filter(is_missed).count() as u64
    }

    /// Takes the header out again if the tags start at or before it.
    fn untrain_header(&self, segment: &Segment, trained: &mut [bool]) -> Result<bool> {
        let Some(header) = self.profile.header.as_ref().filter(|header| header.follows_prompt)
        else {
            return Ok(false);
        };
        let head = &self.tokens.text.as_str()[segment.head.clone()];
        let Some(at) = head.find(header.text.trim_start()).filter(|_| !is_blank(&header.text))
        else {
            return Ok(false);
        };
        let at = segment.head.start + at;
        let runs = &self.runs()[segment.runs.clone()];
        if !segment.is_first
            || !runs.iter().any(|run| run.range().contains(&at) && run.origin.is_tagged)
        {
            return Ok(false);
        }
        let start = self.start_of(segment, header)?;
        let (header, reply) = (segment.head.start..start, start..segment.bytes.end);
        let first = self.tokens.overlapping(header).start;
        trained[first..self.tokens.overlapping(reply).start.max(first)].fill(false);
        Ok(true)
    }

    /// Trains up to the stop token if the tags hold the end of the reply's text but not that token.
    fn train_stop(&self, segment: &Segment, trained: &mut [bool]) -> bool {
        let Some(own_end) = segment.own_end else { return false };
        let end = self.profile.stops.end_of(&self.tokens, segment, own_end);
        let is_trained =
            |byte: usize| trained[self.tokens.overlapping(byte - 1..byte)].contains(&true);
        let is_missing = end.has_stop && is_trained(own_end) && !is_trained(end.byte);
        if is_missing {
            self.set(trained, own_end..end.byte, true);
        }
        is_missing
    }

    /// Whether the chat ends with a trained reply that no stop token closes.
    pub fn lacks_final_stop(&self) -> bool {
        let last = self.replies.chat.messages.len() - 1;
        if self.last_reply != Some(last) || !self.is_selected(last) {
            return false;
        }
        match self.segments.last() {
            Some(segment) => {
                !self.profile.stops.end_of(&self.tokens, segment, segment.head.start).has_stop
            }
            None => {
                let last = (0..self.tokens.ids.len()).rfind(|&i| !self.tokens.is_blank(i));
                !last.is_some_and(|i| self.tokens.tokenizer.is_added(self.tokens.ids[i]))
            }
        }
    }
}
