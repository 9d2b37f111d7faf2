//! Text that remembers where each byte came from.
//!
//! Origins travel beside the text, never in it. They cannot change what a template prints, and
//! nothing that a message contains can forge them.

use std::ops::Range;
use std::rc::Rc;

/// The kind of input that some text was copied from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Part {
    /// The template itself, or a variable given to it.
    #[default]
    Template,
    /// A message's role, name, ids and the like, which templates build headers from.
    Field,
    /// The keys of a content part. They appear only if a template prints parts raw.
    Wrapper,
    Content,
    Reasoning,
    CallName,
    CallArguments,
    ToolDefinition,
    /// Tool results that are stored inside a reply.
    Context,
    Document,
}

/// The place in the chat that some text was copied from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Source {
    /// The number of the message, tool definition or document.
    pub index: u32,
    /// The number of the tool call or content part within the message.
    pub call: u16,
    pub part: Part,
    /// [`Self::REPLY`] and [`Self::UNTRAINED`]. As bits, they keep a template's values small.
    pub marks: u8,
}

impl Source {
    /// The assistant wrote it.
    pub const REPLY: u8 = 1;
    /// The message's `untrained_ranges` hold it.
    pub const UNTRAINED: u8 = 2;

    pub fn is_reply(self) -> bool {
        self.marks & Self::REPLY != 0
    }

    pub fn is_untrained(self) -> bool {
        self.marks & Self::UNTRAINED != 0
    }

    pub fn with_part(self, part: Part) -> Self {
        Self { part, ..self }
    }

    /// Whether this is what someone said, rather than the frame around it.
    pub fn is_data(self) -> bool {
        !matches!(self.part, Part::Template | Part::Field | Part::Wrapper)
    }
}

/// The message that a template's loop was at when it printed some text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Turn {
    pub message: u32,
    /// Which of the template's outermost loops it was.
    pub pass: u16,
    pub is_reply: bool,
    /// The text was only stored in a namespace, so the turn that prints it takes it over.
    pub is_stored: bool,
}

/// Everything known about one byte.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Origin {
    pub source: Source,
    pub turn: Option<Turn>,
    /// Printed inside a `{% generation %}` block.
    pub is_tagged: bool,
}

impl Origin {
    pub fn message_in_turn(self) -> Option<usize> {
        self.turn.map(|turn| turn.message as usize)
    }

    /// Gives the text to the current turn, unless a loop nested in this one has printed it.
    fn printed_in(self, turn: Option<Turn>) -> Self {
        match (self.turn, turn) {
            (Some(old), Some(new)) if old.pass == new.pass && !old.is_stored => self,
            _ => Self { turn: turn.or(self.turn), ..self },
        }
    }
}

/// Neighbouring bytes with one origin.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    start: u32,
    end: u32,
    pub origin: Origin,
}

impl Run {
    pub fn range(&self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

/// A growing string, covered without gaps by non-empty runs. The template limits keep it far
/// below 4 GiB.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tracked {
    text: String,
    runs: Vec<Run>,
}

impl Tracked {
    pub fn with_capacity(num_bytes: usize, num_runs: usize) -> Self {
        Self { text: String::with_capacity(num_bytes), runs: Vec::with_capacity(num_runs) }
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn runs(&self) -> &[Run] {
        &self.runs
    }

    /// The memory in use.
    pub fn size(&self) -> usize {
        self.text.len() + size_of_val(self.runs.as_slice())
    }

    pub fn push(&mut self, text: &str, origin: Origin) {
        let start = self.text.len() as u32;
        self.text.push_str(text);
        let end = self.text.len() as u32;
        match self.runs.last_mut() {
            Some(last) if last.origin == origin => last.end = end,
            _ if start < end => self.runs.push(Run { start, end, origin }),
            _ => {}
        }
    }

    pub fn push_str(&mut self, text: &str) {
        self.push(text, Origin::default());
    }

    pub fn append(&mut self, text: &Text) {
        self.append_range(text, 0..text.len());
    }

    pub fn append_range(&mut self, text: &Text, range: Range<usize>) {
        text.visit_range(range, |piece, origin| self.push(piece, origin));
    }

    pub fn print(&mut self, text: &Text, turn: Option<Turn>) {
        text.visit(|piece, origin| self.push(piece, origin.printed_in(turn)));
    }

    pub fn tag(&mut self) {
        self.runs.iter_mut().for_each(|run| run.origin.is_tagged = true);
    }

    /// Notes the turn in which text is stored, for templates that print everything at the end.
    pub fn store_in(&mut self, turn: Turn) {
        for run in &mut self.runs {
            let kept = run.origin.turn.filter(|old| old.pass == turn.pass);
            run.origin.turn = Some(Turn { is_stored: true, ..kept.unwrap_or(turn) });
        }
    }
}

/// An immutable string with origins, cheap to clone.
#[derive(Clone, Debug)]
pub(crate) enum Text<'a> {
    Borrowed(&'a str, Source),
    Shared(Rc<Tracked>),
}

impl<'a> Text<'a> {
    pub fn owned(text: &str, source: Source) -> Self {
        let mut tracked = Tracked::default();
        tracked.push(text, Origin { source, ..Origin::default() });
        tracked.into()
    }

    pub fn as_str(&self) -> &str {
        match self {
            Self::Borrowed(text, _) => text,
            Self::Shared(tracked) => &tracked.text,
        }
    }

    pub fn len(&self) -> usize {
        self.as_str().len()
    }

    /// The memory that a copy would take.
    pub fn size(&self) -> usize {
        match self {
            Self::Borrowed(text, _) => text.len(),
            Self::Shared(tracked) => tracked.size(),
        }
    }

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

    pub fn slice(&self, range: Range<usize>) -> Self {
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
    pub fn piece(&self, piece: &str) -> Self {
        let start = piece.as_ptr().addr() - self.as_str().as_ptr().addr();
        self.slice(start..start + piece.len())
    }

    /// Rewrites each run, keeping its origin.
    pub fn rewrite(&self, mut change: impl FnMut(&str) -> String) -> Self {
        let mut changed = Tracked::default();
        self.visit(|piece, origin| changed.push(&change(piece), origin));
        changed.into()
    }

    /// Adds to the end, in place if nothing else holds this text.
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
        Self::Borrowed(text, Source::default())
    }
}
