//! Splits text for a pipeline that has no hand-written rule. Each stage splits the pieces that the
//! previous stage produced.

use std::ops::Range;

use fearless_simd::Level;
use tokenizers::pre_tokenizers::punctuation::Punctuation;
use tokenizers::pre_tokenizers::split::SplitPattern;
use tokenizers::utils::SysRegex;
use tokenizers::{
    OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, PreTokenizerWrapper,
    SplitDelimiterBehavior as Behavior,
};

use super::automaton::Automaton;
use super::classes::{Class, Classes};
use super::split::{self, Cuts, Gpt2, Split};

const MATCHED: Class = 1;
const UNMATCHED: Class = 2;

/// What finds the matches of a stage.
enum Matcher {
    /// A well-known expression, whose matches cover any text.
    Rule(Box<dyn Split>),
    /// Each character of the class [`MATCHED`] is a match.
    Characters(Classes),
    /// Any other regular expression. The reference's regex engine takes over if there is no
    /// automaton for it, or where the automaton gives up.
    Expression(Option<Automaton>, SysRegex),
}

struct Stage {
    matcher: Matcher,
    behavior: Behavior,
    /// Whether the matches and the text between them swap roles.
    is_inverted: bool,
}

pub(super) struct Stages(Vec<Stage>);

impl Stages {
    /// The cuts of a pipeline whose only `ByteLevel` is its last stage. `None` if a stage is one
    /// that only the reference has.
    pub(super) fn new(pipeline: &[&PreTokenizerWrapper]) -> Option<Self> {
        use PreTokenizerWrapper as P;
        let [before @ .., P::ByteLevel(bytes)] = pipeline else { return None };
        let mut stages: Vec<_> = before.iter().map(|it| Stage::new(it)).collect::<Option<_>>()?;
        if bytes.use_regex {
            let matcher = Matcher::Rule(Box::new(Gpt2::new(false)));
            stages.push(Stage { matcher, behavior: Behavior::Isolated, is_inverted: false });
        }
        Some(Self(stages))
    }

    /// Visits the words in order. None is empty, and there may be text between them.
    pub(super) fn for_each_word(&self, text: &str, visit: &mut dyn FnMut(Range<usize>)) {
        cut(&self.0, text, 0..text.len(), visit);
    }
}

fn cut(stages: &[Stage], text: &str, part: Range<usize>, visit: &mut dyn FnMut(Range<usize>)) {
    let Some((stage, later)) = stages.split_first() else { return visit(part) };
    let offset = part.start;
    stage.cut(&text[part], |Range { start, end }| match later {
        _ if start == end => {}
        [] => visit(offset + start..offset + end),
        _ => cut(later, text, offset + start..offset + end, visit),
    });
}

impl Stage {
    fn new(stage: &PreTokenizerWrapper) -> Option<Self> {
        use PreTokenizerWrapper as P;
        let characters = |is_match: fn(char) -> bool, behavior| {
            let classes = Classes::new(move |c| if is_match(c) { MATCHED } else { UNMATCHED });
            Self { matcher: Matcher::Characters(classes), behavior, is_inverted: false }
        };
        Some(match stage {
            P::Split(split) => {
                let source = match &split.pattern {
                    SplitPattern::Regex(source) => source.clone(),
                    SplitPattern::String(text) => regex_syntax::escape(text),
                };
                let matcher = match split::of_expression(&source) {
                    Some(rule) => Matcher::Rule(rule),
                    None => Matcher::Expression(Automaton::new(&source), split.clone().regex),
                };
                Self { matcher, behavior: split.behavior, is_inverted: split.invert }
            }
            P::Digits(it) if it.individual_digits => {
                characters(char::is_numeric, Behavior::Isolated)
            }
            P::Digits(_) => characters(char::is_numeric, Behavior::Contiguous),
            P::Punctuation(it) => characters(is_punctuation, it.behavior),
            P::WhitespaceSplit(_) => characters(char::is_whitespace, Behavior::Removed),
            _ => return None,
        })
    }

    /// Visits the parts of `text` that the stage keeps. Some may be empty.
    #[inline(always)]
    fn cut(&self, text: &str, mut visit: impl FnMut(Range<usize>)) {
        // The latest part is held back, because the next stretch of text may be merged into it.
        let (mut latest, mut was_match) = (0..0, None);
        let mut take = |stretch: Range<usize>, is_found: bool| {
            let is_match = is_found != self.is_inverted;
            let joins = match self.behavior {
                Behavior::Removed if is_match => return,
                Behavior::Removed | Behavior::Isolated => false,
                Behavior::Contiguous => was_match == Some(is_match),
                Behavior::MergedWithPrevious => is_match && was_match == Some(false),
                Behavior::MergedWithNext => !is_match && was_match == Some(true),
            };
            if joins {
                latest.end = stretch.end;
            } else {
                visit(std::mem::replace(&mut latest, stretch));
            }
            was_match = Some(is_match);
        };
        let mut done = 0;
        self.matcher.for_each_match(text, |found| {
            if done < found.start {
                take(done..found.start, false);
            }
            done = found.end;
            take(found, true);
        });
        if done < text.len() {
            take(done..text.len(), false);
        }
        visit(latest);
    }
}

impl Matcher {
    #[inline(always)]
    fn for_each_match(&self, text: &str, mut visit: impl FnMut(Range<usize>)) {
        match self {
            Self::Rule(rule) => {
                let (mut cuts, mut start): (Cuts, _) = ([0; _], 0);
                while start < text.len() {
                    let count = rule.split(Level::new(), text, start, &mut cuts);
                    for &end in &cuts[..count] {
                        visit(std::mem::replace(&mut start, end)..end);
                    }
                }
            }
            Self::Characters(classes) => {
                let mut start = classes.skip(text, 0, UNMATCHED);
                while let (MATCHED, end) = classes.at(text, start) {
                    visit(start..end);
                    start = classes.skip(text, end, UNMATCHED);
                }
            }
            Self::Expression(automaton, expression) => {
                let done = automaton.as_ref().map_or(0, |it| it.for_each_match(text, &mut visit));
                if done < text.len() {
                    let rest = expression.find_iter(text).filter(|&(start, _)| start >= done);
                    rest.for_each(|(start, end)| visit(start..end));
                }
            }
        }
    }
}

/// The reference's test for punctuation is private, so this runs its pre-tokenizer on `c`.
fn is_punctuation(c: char) -> bool {
    let mut words = PreTokenizedString::from(c.to_string());
    let _ = Punctuation::new(Behavior::Removed).pre_tokenize(&mut words);
    words.get_splits(OffsetReferential::Normalized, OffsetType::Byte).is_empty()
}
