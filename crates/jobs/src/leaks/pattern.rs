//! What is looked for in a row for each question, and how close a match must be.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::letters::{Gap, fold_with_gaps, weight};

/// A question of fewer letters would turn up by chance, so it matches only a whole text.
const MIN_LETTERS: usize = 16;
/// A later turn of a chat is often as general as "Please go on", so it needs more letters.
const MIN_FOLLOW_UP_LETTERS: usize = 48;
/// A text that so many items have is boilerplate.
pub(super) const MIN_SHARING: usize = 5;
/// A start or an end that many questions share is an instruction if it has this many bytes.
const MIN_INSTRUCTION_BYTES: usize = 24;
/// A question of this many letters must match exactly, and each eight more allow one edit.
const EXACT_LETTERS: usize = 32;
const MAX_EDITS: usize = 32;
/// Of a longer question only the end is looked for.
const MAX_BYTES: usize = 4096;

/// A question as its test set has it.
#[derive(Clone)]
pub(super) struct Question {
    pub item: usize,
    pub text: String,
    pub choices: String,
    pub is_first_turn: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Pattern {
    /// The number of the test item.
    pub item: usize,
    pub letters: String,
    /// How many bytes of the letters may be added, left out or replaced.
    pub max_edits: usize,
    /// The operators between its numbers, each with the count of the digits before it.
    pub operators: Vec<(usize, u8)>,
}

/// The patterns for the questions of one file.
pub(super) fn patterns_of(questions: Vec<Question>) -> Vec<Pattern> {
    let (first, mut later): (Vec<_>, Vec<_>) =
        questions.into_iter().partition(|it| it.is_first_turn);
    let mut counts = HashMap::<_, usize>::new();
    later.iter().for_each(|it| *counts.entry(it.text.clone()).or_default() += 1);
    later.retain(|it| counts[&it.text] < MIN_SHARING);
    // A later text may be a part of its own item's first, and that makes it no instruction.
    [first, later].into_iter().flat_map(patterns_of_alike).collect()
}

fn patterns_of_alike(questions: Vec<Question>) -> Vec<Pattern> {
    let folded = distinct_letters(&questions);
    // Two percent of a file's questions must share an instruction. Fewer may share a passage.
    let num_sharing = (folded.len() / 50).clamp(MIN_SHARING, 100).min(folded.len()).max(2);
    let letters = || folded.iter().map(|(_, letters, _)| letters);
    let starts = shared_starts(letters().cloned().collect(), num_sharing);
    let reversed = letters().map(|it| it.iter().rev().copied().collect());
    let ends = shared_starts(reversed.collect(), num_sharing);

    let mut patterns = Vec::new();
    for (((question, letters, gaps), start), end) in folded.iter().zip(starts).zip(ends) {
        let text = |range: Range<usize>| String::from_utf8_lossy(&letters[range]);
        let pattern = |range: Range<usize>, num_edits: usize| {
            let whole = text(range.clone());
            let kept = &whole[whole.ceil_char_boundary(whole.len().saturating_sub(MAX_BYTES))..];
            let range = range.end.saturating_sub(kept.len())..range.end;
            Pattern {
                item: question.item,
                letters: kept.to_owned(),
                max_edits: num_edits * kept.len() / weight(kept).max(1),
                operators: operators(letters, gaps, range),
            }
        };
        // What other questions share allows no edits, or those would match each other.
        let end = (letters.len() - end).max(start);
        let num_edits =
            (weight(&text(start..end)).saturating_sub(EXACT_LETTERS) / 8).min(MAX_EDITS);
        // Only whole sentences are taken off. The rest of a sentence may be a common phrase.
        let start = gaps[..=start].iter().rposition(|&gap| gap == Gap::Sentence).unwrap_or(0);
        let end =
            (end..letters.len()).find(|&at| gaps[at] == Gap::Sentence).unwrap_or(letters.len());
        let length = weight(&text(start..end));
        if !question.is_first_turn && length < MIN_FOLLOW_UP_LETTERS {
            continue;
        }
        if length < MIN_LETTERS && end - start < letters.len() {
            patterns.push(pattern(0..letters.len(), 0));
            if length < MIN_LETTERS / 2 {
                continue;
            }
        }
        patterns.push(pattern(start..end, num_edits));
    }
    patterns
}

/// The operators that stand between two digits in a `range` of `letters`.
fn operators(letters: &[u8], gaps: &[Gap], range: Range<usize>) -> Vec<(usize, u8)> {
    let digits = range.filter(|&at| letters[at].is_ascii_digit()).enumerate().skip(1);
    let operator = |(num_before, at): (usize, usize)| match gaps[at] {
        Gap::Operator(operator) => Some((num_before, operator)),
        _ => None,
    };
    digits.filter_map(operator).collect()
}

/// Each distinct question with its letters and what lies between them.
fn distinct_letters(questions: &[Question]) -> Vec<(&Question, Vec<u8>, Vec<Gap>)> {
    // A question such as "Which of these is true?" is known only together with its choices.
    let mut choices = HashMap::<_, HashSet<_>>::new();
    for question in questions {
        choices.entry(&question.text).or_default().insert(&question.choices);
    }
    let mut seen = HashSet::new();
    let folded = questions.iter().map(|question| {
        let is_general = choices[&question.text].len() > 1 && question.text.len() < 100;
        let more = if is_general { &question.choices } else { "" };
        let (letters, gaps) = fold_with_gaps(&format!("{}\n{more}", question.text));
        (question, letters, gaps)
    });
    let is_new = |(_, letters, gaps): &(_, Vec<u8>, Vec<Gap>)| {
        !letters.is_empty()
            && seen.insert((letters.clone(), operators(letters, gaps, 0..letters.len())))
    };
    folded.filter(is_new).collect()
}

/// For each text, the length of the instruction that it starts with, or 0. An instruction is a start
/// that `num_sharing` of the texts have.
fn shared_starts(texts: Vec<Vec<u8>>, num_sharing: usize) -> Vec<usize> {
    let mut order = Vec::from_iter(0..texts.len());
    order.sort_unstable_by_key(|&at| &texts[at]);
    let mut lengths = vec![0; texts.len()];
    for group in order.windows(num_sharing) {
        let (first, last) = (&texts[group[0]], &texts[group[num_sharing - 1]]);
        let length = first.iter().zip(last).take_while(|(a, b)| a == b).count();
        if length >= MIN_INSTRUCTION_BYTES {
            group.iter().for_each(|&at| lengths[at] = lengths[at].max(length));
        }
    }
    lengths
}

impl Pattern {
    /// Whether it matches only a whole text.
    pub(super) fn is_short(&self) -> bool {
        self.letters.len() < 4 * MIN_LETTERS && weight(&self.letters) < MIN_LETTERS
    }

    /// The fewest edits with which it occurs in a `window` of `letters`, if they are few enough.
    /// `gaps` gives what lies between the letters.
    pub(super) fn num_edits<'a>(
        &self,
        letters: &[u8],
        window: Range<usize>,
        gaps: impl Fn() -> &'a [Gap],
    ) -> Option<usize> {
        let (own, text) = (self.letters.as_bytes(), &letters[window.clone()]);
        let is_match = |end: usize| {
            let end = window.start + end;
            // "The capital of Niger" is not in "the capital of Nigeria".
            (self.max_edits > 0 || gaps()[end] != Gap::None)
                && self.has_same_numbers(&letters[..end], letters.get(end), gaps())
        };
        let is_exact = memchr::memmem::find_iter(text, own).any(|at| is_match(at + own.len()));
        is_exact
            .then_some(0)
            .or_else(|| (self.max_edits > 0).then(|| self.distance(text, is_match))?)
    }

    /// Whether a match at the end of `letters`, before the letter `next`, has the question's numbers.
    /// "5 + 7" is neither in "15 + 7" nor in "5 - 7", but it is in text that has lost its punctuation.
    pub(super) fn has_same_numbers(&self, letters: &[u8], next: Option<&u8>, gaps: &[Gap]) -> bool {
        let num_digits = self.letters.bytes().filter(u8::is_ascii_digit).count();
        let digits = (0..letters.len()).rev().filter(|&at| letters[at].is_ascii_digit());
        let Some(first) = digits.take(num_digits).last() else { return true };
        let goes_on = |before: Option<&u8>, after: Option<&u8>, at: usize| {
            [before, after].iter().all(|it| it.is_some_and(u8::is_ascii_digit))
                && gaps[at] == Gap::None
        };
        let found = operators(letters, gaps, first..letters.len());
        !goes_on(letters[..first].last(), letters.get(first), first)
            && !goes_on(letters.last(), next, letters.len())
            && (found.is_empty() || self.operators.is_empty() || found == self.operators)
    }

    /// The edit distance to the closest stretch of `text` whose end `is_match` accepts. No digit may
    /// be edited.
    fn distance(&self, text: &[u8], is_match: impl Fn(usize) -> bool) -> Option<usize> {
        let (own, too_many) = (self.letters.as_bytes(), self.max_edits + 1);
        let cost = |byte: u8| if byte.is_ascii_digit() { too_many } else { 1 };
        // The fewest edits for each start of the pattern, to end where the text has been read to.
        let mut column = vec![0];
        own.iter()
            .for_each(|&byte| column.push((column[column.len() - 1] + cost(byte)).min(too_many)));
        let (mut num_alive, mut best) = (own.len(), too_many);
        for (end, &byte) in (1..).zip(text) {
            let (mut diagonal, num_were_alive) = (0, std::mem::take(&mut num_alive));
            for (at, &wanted) in (1..).zip(own) {
                let replaced =
                    diagonal + if wanted == byte { 0 } else { cost(wanted).max(cost(byte)) };
                let edits =
                    replaced.min(column[at] + cost(byte)).min(column[at - 1] + cost(wanted));
                diagonal = std::mem::replace(&mut column[at], edits.min(too_many));
                if edits < too_many {
                    num_alive = at;
                } else if at > num_were_alive {
                    break;
                }
            }
            if column[own.len()] < best && is_match(end) {
                best = column[own.len()];
            }
        }
        (best < too_many).then_some(best)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The whole table, with nothing cut off.
    fn plain_distance(pattern: &[u8], text: &[u8]) -> usize {
        let cost = |byte: u8| if byte.is_ascii_digit() { 1000 } else { 1 };
        let mut row = vec![0; text.len() + 1];
        for &wanted in pattern {
            let mut next = vec![row[0] + cost(wanted)];
            for (at, &byte) in text.iter().enumerate() {
                let replace = if wanted == byte { 0 } else { cost(wanted).max(cost(byte)) };
                next.push(
                    (row[at] + replace).min(row[at + 1] + cost(wanted)).min(next[at] + cost(byte)),
                );
            }
            row = next;
        }
        row[1..].iter().copied().min().unwrap()
    }

    proptest! {
        #[test]
        fn the_distance_is_that_of_the_whole_table(
            letters in "[ABAB1]{1,14}", text in "[ABAB12]{1,30}", max_edits in 1..6usize,
        ) {
            let expected = Some(plain_distance(letters.as_bytes(), text.as_bytes()));
            let found = Pattern { item: 0, letters, max_edits, operators: Vec::new() }.distance(text.as_bytes(), |_| true);
            prop_assert_eq!(found, expected.filter(|&it| it <= max_edits));
        }
    }
}
