//! An index of the parts of a chat that appear in the rendered text. White space does not count.

use trainio_jinja::is_space;
use trainio_jinja::origin::{ChatPlace, Part, Tracked};

use crate::blank::is_blank;

pub(crate) struct Printed<'t> {
    /// The printed pieces, sorted by key. Content and reasoning have all of their pieces here.
    /// Other parts may have only their first.
    pieces: Vec<(Key, &'t str)>,
    /// A bit for each [`Part`] that has a piece.
    parts: u16,
}

/// The pieces of one message.
#[derive(Clone, Copy)]
pub(crate) struct PrintedMessage<'p, 't> {
    pieces: &'p [(Key, &'t str)],
    index: usize,
}

/// Identifies a part of the chat. Tools and documents sort before messages, which is the order in
/// which most templates print them.
type Key = u64;

const OF_MESSAGE: Key = 1 << 56;
const INDEX_SHIFT: u32 = 24;

fn key(part: Part, index: usize, call: usize) -> Key {
    let class = if matches!(part, Part::ToolDefinition | Part::Document) { 0 } else { OF_MESSAGE };
    class | Key::from(index as u32) << INDEX_SHIFT | (part as Key) << 16 | Key::from(call as u16)
}

fn key_of(source: ChatPlace) -> Key {
    key(source.part, source.index as usize, source.call.into())
}

fn with_key<'t>(pieces: &[(Key, &'t str)], wanted: Key) -> impl Iterator<Item = &'t str> + Clone {
    let from_first = &pieces[pieces.partition_point(|&(key, _)| key < wanted)..];
    from_first.iter().take_while(move |&&(key, _)| key == wanted).map(|&(_, text)| text)
}

impl<'t> Printed<'t> {
    pub(crate) fn in_text(text: &'t Tracked) -> Self {
        let mut printed = Self { pieces: Vec::with_capacity(text.runs().len() / 4), parts: 0 };
        // A tool or a call is printed as many pieces in a row. One is enough to show it was
        // printed.
        let mut shown = ChatPlace::default();
        for run in text.runs() {
            let source = run.origin.source;
            if matches!(source.part, Part::Template | Part::Field) || source == shown {
                continue;
            }
            let piece = &text.as_str()[run.range()];
            if !is_blank(piece) {
                printed.add(source, piece);
                if !matches!(source.part, Part::Content | Part::Reasoning) {
                    shown = source;
                }
            }
        }
        printed.sorted()
    }

    /// An index of `sources` without their text, which can only tell whether a part is present.
    pub(crate) fn of(sources: impl Iterator<Item = ChatPlace>) -> Self {
        let mut printed = Self { pieces: Vec::new(), parts: 0 };
        sources.for_each(|source| printed.add(source, ""));
        printed.sorted()
    }

    fn add(&mut self, source: ChatPlace, piece: &'t str) {
        self.pieces.push((key_of(source), piece));
        self.parts |= 1 << source.part as u8;
    }

    fn sorted(mut self) -> Self {
        // Usually only the pieces within a message are out of order.
        let is_of_one = |a: &(Key, _), b: &(Key, _)| a.0 >> INDEX_SHIFT == b.0 >> INDEX_SHIFT;
        for pieces in self.pieces.chunk_by_mut(is_of_one) {
            pieces.sort_unstable_by_key(|&(key, _)| key);
        }
        self.pieces.sort_unstable_by_key(|&(key, _)| key);
        self
    }

    pub(crate) fn has(&self, part: Part, index: usize, call: usize) -> bool {
        with_key(&self.pieces, key(part, index, call)).next().is_some()
    }

    pub(crate) fn has_any(&self, part: Part) -> bool {
        self.parts & 1 << part as u8 != 0
    }

    /// The pieces of each message in turn. The iterator never ends.
    pub(crate) fn by_message(&self) -> impl Iterator<Item = PrintedMessage<'_, 't>> {
        let mut rest = &self.pieces[self.pieces.partition_point(|&(key, _)| key < OF_MESSAGE)..];
        (0..).map(move |index| {
            let next = key(Part::Template, index + 1, 0);
            let pieces;
            (pieces, rest) = rest.split_at(rest.iter().take_while(|it| it.0 < next).count());
            PrintedMessage { pieces, index }
        })
    }
}

impl<'t> PrintedMessage<'_, 't> {
    /// The pieces of one call or content part.
    pub(crate) fn pieces(self, part: Part, call: usize) -> impl Iterator<Item = &'t str> + Clone {
        with_key(self.pieces, key(part, self.index, call))
    }

    pub(crate) fn has(self, part: Part, call: usize) -> bool {
        self.pieces(part, call).next().is_some()
    }

    /// Whether fewer characters of a content part were printed than `text` has, not counting white
    /// space.
    pub(crate) fn is_shortened(self, text: &str, part: usize) -> bool {
        let pieces = self.pieces(Part::Content, part);
        let num_visible = |text: &str| text.chars().filter(|&c| !is_space(c)).count();
        let is_whole = |piece: &str| piece.trim_matches(is_space) == text.trim_matches(is_space);
        pieces.clone().map(str::len).sum::<usize>() != text.len()
            && !pieces.clone().next().is_some_and(is_whole)
            && pieces.map(num_visible).sum::<usize>() < num_visible(text)
    }
}
