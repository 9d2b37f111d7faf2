//! Finds the rows that hold a question of a test set.
//!
//! Questions and rows are reduced to their `letters`. Each question becomes a `pattern`, less any
//! instruction that many questions share. An `index` of short pieces names the few patterns that a
//! row may hold, and an edit distance decides. Digits must match exactly, because a sum with other
//! numbers is another question.

mod index;
mod letters;
mod pattern;

use std::cell::OnceCell;
use std::collections::HashMap;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};
use trainio_core::display::excerpt;
use trainio_core::{Error, Progress, Result};
use trainio_rows::{GivenRows, Input, ReadOptions};
use trainio_samples::{choices_of, questions_of};
use trainio_store::{Fingerprint, Hasher, Location};

use self::index::Index;
use self::pattern::{MIN_SHARING, Pattern, Question, patterns_of};
use crate::FilterOptions;

/// A text of more bytes than this is not compared with the short questions.
const MAX_SHORT_TEXT_BYTES: usize = 128;

/// The numbers of the patterns that match only a whole text, by their letters.
type ShortPatterns = HashMap<Vec<u8>, Vec<usize>>;

/// A row of a test set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct TestItem {
    pub file: String,
    pub line: u64,
    /// The start of its question.
    pub question: String,
}

/// The questions of some test sets.
#[derive(Serialize, Deserialize)]
pub(crate) struct TestQuestions {
    pub files: Vec<Location>,
    items: Vec<TestItem>,
    patterns: Vec<Pattern>,
    #[serde(skip)]
    index: OnceLock<(Index, ShortPatterns)>,
}

impl TestQuestions {
    /// Reads the test sets that `options` name, if they name any.
    pub(crate) fn read(
        options: &FilterOptions,
        given: &GivenRows,
        output: &Location,
        progress: &dyn Progress,
    ) -> Result<Option<Self>> {
        if options.decontaminate.is_empty() {
            return match options.question_key {
                Some(_) => Err(Error::usage("`--question-key` needs `--decontaminate`")),
                None => Ok(None),
            };
        }
        let reading =
            ReadOptions { is_test_data: true, given: given.clone(), ..ReadOptions::default() };
        let (files, items, patterns) = Default::default();
        let mut all = Self { files, items, patterns, index: OnceLock::new() };
        for name in &options.decontaminate {
            let input = Input::open_for(std::slice::from_ref(name), &reading, output, progress);
            input
                .and_then(|input| all.add(&input, options.question_key.as_deref(), progress))
                .map_err(|error| error.at("in the test set"))?;
        }
        // The index is built here, while the tokenizer loads.
        all.searcher();
        Ok(Some(all))
    }

    fn add(&mut self, input: &Input, key: Option<&str>, progress: &dyn Progress) -> Result<()> {
        let mut by_file = vec![Vec::new(); input.files().len()];
        for batch in input.batches() {
            let batch = batch?;
            let (file, mut lines) = (input.files()[batch.file()].name(), batch.line_counter());
            for raw in batch.rows() {
                let read = raw.parse().and_then(|row| Ok((questions_of(&row, key)?, row)));
                let (texts, row) = read.map_err(|error| error.at(raw.place()))?;
                let (item, line) = (self.items.len(), lines.line_of(&raw));
                self.items.push(TestItem {
                    file: file.clone(),
                    line,
                    question: excerpt(&texts[0]),
                });
                for (turn, text) in texts.into_iter().enumerate() {
                    let (choices, is_first_turn) = (choices_of(&row), turn == 0);
                    by_file[batch.file()].push(Question { item, text, choices, is_first_turn });
                }
            }
            progress.advance(0)?;
        }
        for (questions, file) in by_file.into_iter().zip(input.files()) {
            let questions = without_boilerplate(questions, key.is_some());
            self.patterns.extend(patterns_of(questions.map_err(|error| error.at(&file.location))?));
        }
        self.files.extend(input.locations());
        Ok(())
    }

    /// A hash of all that decides which rows match.
    pub(crate) fn fingerprint(&self) -> Fingerprint {
        let mut hasher = Hasher::new();
        for Pattern { letters, max_edits, operators, .. } in &self.patterns {
            hasher.update(
                format!("{letters} {max_edits} {}\n", serde_json::json!(operators)).as_bytes(),
            );
        }
        hasher.finish()
    }

    /// One thread's state.
    pub(crate) fn searcher(&self) -> Searcher<'_> {
        let (index, short) = self.index.get_or_init(|| {
            let mut short = HashMap::<_, Vec<_>>::new();
            for (at, pattern) in self.patterns.iter().enumerate().filter(|(_, it)| it.is_short()) {
                short.entry(pattern.letters.clone().into_bytes()).or_default().push(at);
            }
            (Index::new(&self.patterns), short)
        });
        let (text, letters, hits) = Default::default();
        Searcher { questions: self, index, short, short_match: None, text, letters, hits }
    }
}

/// Takes out a text that most items of a file start with, since that is an instruction or a system
/// prompt. An item's next text is then its question. `is_named` says that the user chose the column.
fn without_boilerplate(mut questions: Vec<Question>, is_named: bool) -> Result<Vec<Question>> {
    let (mut counts, mut num_items) = (HashMap::<_, usize>::new(), 0);
    for first in questions.iter().filter(|it| it.is_first_turn) {
        *counts.entry((&first.text, &first.choices)).or_default() += 1;
        num_items += 1;
    }
    let most = counts.into_iter().find(|&(_, count)| 2 * count > num_items && count > 1);
    let Some((shared, count)) = most.map(|((text, _), count)| (text.clone(), count)) else {
        return Ok(questions);
    };
    for item in questions.chunk_by_mut(|a, b| a.item == b.item).filter(|it| it[0].text == shared) {
        match item {
            [first, next, ..] => (first.text, next.is_first_turn) = (String::new(), true),
            // A few equal items may be one question that is asked several times.
            _ if is_named || count < MIN_SHARING => {}
            _ => {
                return Err(Error::bad_input(format!(
                    "most of its rows have the same question, `{}`",
                    excerpt(&shared)
                ))
                .with_hint("name the column with the questions, as in `--question-key title`"));
            }
        }
    }
    Ok(questions)
}

/// Collects the texts of one row, and searches them.
pub(crate) struct Searcher<'a> {
    questions: &'a TestQuestions,
    index: &'a Index,
    short: &'a ShortPatterns,
    short_match: Option<usize>,
    text: String,
    letters: Vec<u8>,
    hits: Vec<(u32, u32)>,
}

impl<'a> Searcher<'a> {
    /// Forgets the texts so far.
    pub(crate) fn start_row(&mut self) {
        self.text.clear();
        self.letters.clear();
        self.short_match = None;
    }

    pub(crate) fn add(&mut self, text: &str) {
        let start = self.letters.len();
        self.text.extend([text, "\n"]);
        letters::fold(text, &mut self.letters);
        let own = &self.letters[start..];
        if text.len() <= MAX_SHORT_TEXT_BYTES
            && let Some(numbers) = self.short.get(own)
        {
            let (_, gaps) = letters::fold_with_gaps(text);
            let mut patterns = numbers.iter().map(|&at| &self.questions.patterns[at]);
            let found = patterns.find(|pattern| pattern.has_same_numbers(own, None, &gaps));
            self.short_match = self.short_match.or(found.map(|pattern| pattern.item));
        }
    }

    /// The test item whose question the row holds. Of several, it is the closest.
    pub(crate) fn find(&mut self) -> Option<&'a TestItem> {
        let Self { questions, text, letters, .. } = self;
        let (mut best, gaps) = (self.short_match.map(|item| (0, item)), OnceCell::new());
        self.index.candidates(letters, &questions.patterns, &mut self.hits, |pattern, window| {
            let gaps = || &gaps.get_or_init(|| letters::fold_with_gaps(text).1)[..];
            let found = pattern.num_edits(letters, window, gaps).map(|it| (it, pattern.item));
            best = best.into_iter().chain(found).min();
            found.is_some()
        });
        best.map(|(_, item)| &questions.items[item])
    }
}
