//! Text that remembers where each byte came from.
//!
//! Origins travel beside the text, never in it. They cannot change what a template prints, and
//! nothing that a message contains can forge them.

use std::ops::Range;
use std::rc::Rc;

/// The kind of input that some text was copied from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Part {
    /// The template itself, or a variable given to it.
    #[default]
    Template,
    /// A message's role, name, ids and the like, which templates build headers from.
    Field,
    /// The keys of a content part, such as `text`. They reach the output only if a template prints
    /// the part's dict in place of its text.
    Wrapper,
    /// The text of a message.
    Content,
    /// A message's reasoning, from a field or from an inline `<think>` block.
    Reasoning,
    /// The name of the function in a tool call.
    CallName,
    /// The arguments of a tool call.
    CallArguments,
    /// An entry of `tools`.
    ToolDefinition,
    /// Tool results that are stored inside an assistant message, under `tool_responses`.
    Context,
    /// An entry of `documents`.
    Document,
}

/// The part of the chat that some text was copied from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ChatPlace {
    /// The index of the message, tool definition or document.
    pub index: u32,
    /// The index of the tool call or content part within the message.
    pub call: u16,
    /// The kind of input.
    pub part: Part,
    /// The flags [`Self::REPLY`] and [`Self::UNTRAINED`]. They are bits to keep values small.
    pub marks: u8,
}

impl ChatPlace {
    /// The flag for text from an assistant message.
    pub const REPLY: u8 = 1;
    /// The flag for text that lies in the message's `untrained_ranges`.
    pub const UNTRAINED: u8 = 2;

    /// Whether the text comes from an assistant message.
    pub fn is_reply(self) -> bool {
        self.marks & Self::REPLY != 0
    }

    /// Whether the text lies in its message's `untrained_ranges`.
    pub fn is_untrained(self) -> bool {
        self.marks & Self::UNTRAINED != 0
    }

    /// A copy that names another part of the same message.
    pub fn with_part(self, part: Part) -> Self {
        Self { part, ..self }
    }

    /// Whether the text is chat data, such as content, reasoning, a call, a tool definition or a
    /// document. The template's own text and fields such as `role` are not.
    pub fn is_data(self) -> bool {
        !matches!(self.part, Part::Template | Part::Field | Part::Wrapper)
    }
}

/// The message that the template's loop was processing when it printed some text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Turn {
    /// The index of the message.
    pub message: u32,
    /// The number of the outermost loop, for templates that loop over the messages several times.
    pub(crate) loop_number: u16,
    /// Whether it is an assistant message.
    pub is_reply: bool,
    /// The text was stored in a namespace in this turn, and not printed. It will belong to the turn
    /// that prints it.
    pub(crate) is_stored: bool,
}

/// Everything known about one byte.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    /// The part of the chat that the byte was copied from.
    pub source: ChatPlace,
    /// The turn that printed the byte. `None` outside a loop over the messages.
    pub turn: Option<Turn>,
    /// Whether the byte was printed inside a `{% generation %}` block.
    pub is_tagged: bool,
}

impl Origin {
    /// The index of the message whose turn printed the byte.
    pub fn message_in_turn(self) -> Option<usize> {
        self.turn.map(|turn| turn.message as usize)
    }

    /// Assigns the text to `turn`, unless an inner loop of the same outermost loop has already
    /// printed it in a turn.
    fn printed_in(self, turn: Option<Turn>) -> Self {
        match (self.turn, turn) {
            (Some(old), Some(new)) if old.loop_number == new.loop_number && !old.is_stored => self,
            _ => Self { turn: turn.or(self.turn), ..self },
        }
    }
}

/// Neighbouring bytes with one origin.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Run {
    start: u32,
    end: u32,
    /// The origin of each of these bytes.
    pub origin: Origin,
}

impl Run {
    /// The run's byte range in its [`Tracked`] text.
    pub fn range(&self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

/// A growing string, covered without gaps by non-empty runs. The template limits keep it far
/// below 4 GiB.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tracked {
    text: String,
    runs: Vec<Run>,
}

impl Tracked {
    pub(crate) fn with_capacity(num_bytes: usize, num_runs: usize) -> Self {
        Self { text: String::with_capacity(num_bytes), runs: Vec::with_capacity(num_runs) }
    }

    /// The text without its origins.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The runs, in the order of the text.
    pub fn runs(&self) -> &[Run] {
        &self.runs
    }

    /// The memory in use.
    pub(crate) fn size(&self) -> usize {
        self.text.len() + size_of_val(self.runs.as_slice())
    }

    /// Appends `text`, all of which has this origin.
    #[inline]
    pub fn push(&mut self, text: &str, origin: Origin) {
        self.write(origin, |all| all.push_str(text));
    }

    /// Gives `origin` to whatever `append` adds to the end of the text.
    #[inline(always)]
    pub(crate) fn write(&mut self, origin: Origin, append: impl FnOnce(&mut String)) {
        let start = self.text.len() as u32;
        append(&mut self.text);
        let end = self.text.len() as u32;
        match self.runs.last_mut() {
            Some(last) if last.origin == origin => last.end = end,
            _ if start < end => self.runs.push(Run { start, end, origin }),
            _ => {}
        }
    }

    #[inline(always)]
    pub(crate) fn push_str(&mut self, text: &str) {
        self.write(Origin::default(), |all| all.push_str(text));
    }

    /// Appends a long stretch of `other`, all runs at once.
    pub(crate) fn copy_from(&mut self, other: &Self, range: Range<usize>) {
        let first = other.runs.partition_point(|run| run.range().end <= range.start);
        let end = other.runs.partition_point(|run| run.range().start < range.end);
        let [first, rest @ ..] = &other.runs[first..end] else { return };
        let middle = first.range().end.min(range.end);
        self.push(&other.text[range.start..middle], first.origin);
        let (shift, num_runs) = ((self.text.len() as u32).wrapping_sub(first.end), self.runs.len());
        self.text.push_str(&other.text[middle..range.end]);
        self.runs.extend_from_slice(rest);
        if shift != 0 {
            for run in &mut self.runs[num_runs..] {
                (run.start, run.end) = (run.start.wrapping_add(shift), run.end.wrapping_add(shift));
            }
        }
        if let Some(last) = self.runs.last_mut() {
            last.end = self.text.len() as u32;
        }
    }

    pub(crate) fn append(&mut self, text: &Text) {
        self.append_range(text, 0..text.len());
    }

    pub(crate) fn append_range(&mut self, text: &Text, range: Range<usize>) {
        text.visit_range(range, |piece, origin| self.push(piece, origin));
    }

    pub(crate) fn print(&mut self, text: &Text, turn: Option<Turn>) {
        let Text::Shared(other) = text else {
            return text.visit(|piece, origin| self.push(piece, origin.printed_in(turn)));
        };
        // The text is copied at once, because `tojson` makes many short runs.
        let offset = self.text.len() as u32;
        self.text.push_str(&other.text);
        for run in &other.runs {
            let (end, origin) = (offset + run.end, run.origin.printed_in(turn));
            match self.runs.last_mut() {
                Some(last) if last.origin == origin => last.end = end,
                _ => self.runs.push(Run { start: offset + run.start, end, origin }),
            }
        }
    }

    pub(crate) fn tag(&mut self) {
        self.runs.iter_mut().for_each(|run| run.origin.is_tagged = true);
    }

    /// Notes the turn in which text is stored, for templates that print everything at the end.
    pub(crate) fn store_in(&mut self, turn: Turn) {
        for run in &mut self.runs {
            let kept = run.origin.turn.filter(|old| old.loop_number == turn.loop_number);
            run.origin.turn = Some(Turn { is_stored: true, ..kept.unwrap_or(turn) });
        }
    }
}

/// An immutable string with origins, cheap to clone.
#[derive(Clone, Debug)]
pub enum Text<'a> {
    /// A slice of the chat or of the template, with one source for all of its bytes.
    Borrowed(&'a str, ChatPlace),
    /// A string that was built, whose bytes may have different origins.
    Shared(Rc<Tracked>),
}

impl<'a> Text<'a> {
    /// A copy of `text`, all of which comes from `source`.
    pub fn owned(text: &str, source: ChatPlace) -> Self {
        let mut tracked = Tracked::default();
        tracked.push(text, Origin { source, ..Origin::default() });
        tracked.into()
    }

    /// The text without its origins.
    pub fn as_str(&self) -> &str {
        match self {
            Self::Borrowed(text, _) => text,
            Self::Shared(tracked) => &tracked.text,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.as_str().len()
    }

    /// Whether two texts have the same bytes and origins, and are held in the same way.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Borrowed(a, of_a), Self::Borrowed(b, of_b)) => of_a == of_b && a == b,
            (Self::Shared(a), Self::Shared(b)) => a == b,
            _ => false,
        }
    }

    /// The memory that a copy would take.
    pub(crate) fn size(&self) -> usize {
        match self {
            Self::Borrowed(text, _) => text.len(),
            Self::Shared(tracked) => tracked.size(),
        }
    }

    /// Calls `each` with the text and the origin of every run, in order.
    pub fn visit(&self, each: impl FnMut(&str, Origin)) {
        self.visit_range(0..self.len(), each);
    }

    fn visit_range(&self, range: Range<usize>, mut each: impl FnMut(&str, Origin)) {
        match self {
            &Self::Borrowed(text, source) => {
                each(&text[range], Origin { source, ..Origin::default() });
            }
            Self::Shared(tracked) => {
                let first = tracked.runs.partition_point(|run| run.range().end <= range.start);
                let runs = tracked.runs[first..].iter();
                for run in runs.take_while(|run| run.range().start < range.end) {
                    let Range { start, end } = run.range();
                    each(&tracked.text[start.max(range.start)..end.min(range.end)], run.origin);
                }
            }
        }
    }

    pub(crate) fn slice(&self, range: Range<usize>) -> Self {
        match self {
            &Self::Borrowed(text, source) => Self::Borrowed(&text[range], source),
            Self::Shared(_) if range.len() == self.len() => self.clone(),
            Self::Shared(_) => {
                let mut slice = Tracked::default();
                slice.append_range(self, range);
                slice.into()
            }
        }
    }

    /// `piece`, which must be a slice of [`Self::as_str`], with its origins.
    pub(crate) fn piece(&self, piece: &str) -> Self {
        let start = piece.as_ptr().addr() - self.as_str().as_ptr().addr();
        self.slice(start..start + piece.len())
    }

    /// Rewrites each run, keeping its origin.
    pub(crate) fn rewrite(&self, mut change: impl FnMut(&str) -> String) -> Self {
        let mut changed = Tracked::default();
        self.visit(|piece, origin| changed.push(&change(piece), origin));
        changed.into()
    }

    /// Concatenates two texts. It appends in place if nothing else refers to `self`.
    pub fn joined(mut self, other: &Self) -> Self {
        if let Self::Shared(shared) = &mut self
            && let Some(tracked) = Rc::get_mut(shared)
        {
            tracked.append(other);
            return self;
        }
        // More pieces usually follow.
        let mut tracked = Tracked::with_capacity(self.len() + other.len() + 48, 6);
        tracked.append(&self);
        tracked.append(other);
        tracked.into()
    }
}

impl From<Tracked> for Text<'_> {
    fn from(tracked: Tracked) -> Self {
        Self::Shared(Rc::new(tracked))
    }
}

impl<'a> From<&'a str> for Text<'a> {
    fn from(text: &'a str) -> Self {
        Self::Borrowed(text, ChatPlace::default())
    }
}
