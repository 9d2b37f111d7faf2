use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::{Config, TestRunner};
use tokenizers::pre_tokenizers::digits::Digits;
use tokenizers::pre_tokenizers::split::{Split as Expression, SplitPattern};
use tokenizers::{
    OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, SplitDelimiterBehavior,
};

use super::*;

const ASCII: &[&str] = &[
    "a", "bc", "X", "s", "S", "e", "E", "l", "r", "'", "'s", "'re", "'LL", "1", "234", " ", "  ",
    "\t", "\n", "\r", "\x0b", "\x1c", "/", ".", "(",
];
/// One or more of each class, width and script that some pattern tells apart.
const WIDE: &[&str] = &[
    "ſ",
    "É",
    "ж",
    "ǅ",
    "ḁ",
    "Ḁ",
    "ʰ",
    "א",
    "中",
    "\u{9fff}",
    "한",
    "の",
    "々",
    "〇",
    "⺀",
    "𠀀",
    "\u{16ff0}",
    "\u{301}",
    "\u{93e}",
    "\u{3099}",
    "\u{309b}",
    "・",
    "\u{3040}",
    "。",
    "«",
    "€",
    "😀",
    "\u{a0}",
    "\u{3000}",
    "\u{85}",
    "\u{200d}",
    "٣",
    "²",
];

fn texts() -> impl Strategy<Value = String> {
    let alphabet = (subsequence(ASCII, 1..8), subsequence(WIDE, 0..5));
    let fragments = |(ascii, wide)| prop::collection::vec(select([ascii, wide].concat()), 1..90);
    alphabet.prop_flat_map(fragments).prop_map(|it| it.concat())
}

/// Every kind of vector that this processor has.
fn levels() -> Vec<Level> {
    let best = Level::new();
    #[cfg(target_arch = "x86_64")]
    let between = [best.as_sse4_2().map(Level::Sse4_2), best.as_avx2().map(Level::Avx2)];
    #[cfg(not(target_arch = "x86_64"))]
    let between = [];
    [Some(Level::baseline()), Some(best)].into_iter().chain(between).flatten().collect()
}

fn cuts_like(ours: impl Rule, expressions: &[&str], has_lone_digits: bool) {
    let stage = |expression: &&str| {
        let pattern = SplitPattern::Regex((*expression).into());
        Expression::new(pattern, SplitDelimiterBehavior::Isolated, false).unwrap()
    };
    let theirs: Vec<_> = expressions.iter().map(stage).collect();
    let outcome = TestRunner::new(Config::with_cases(8000)).run(&texts(), |text| {
        let mut words = PreTokenizedString::from(text.as_str());
        if has_lone_digits {
            Digits::new(true).pre_tokenize(&mut words).unwrap();
        }
        theirs.iter().for_each(|stage| stage.pre_tokenize(&mut words).unwrap());
        let words = words.get_splits(OffsetReferential::Original, OffsetType::Byte);
        let expected: Vec<_> = words.iter().map(|word| word.1.1).collect();
        for level in levels() {
            let (mut found, mut cuts) = (Vec::new(), [0; MAX_WORDS]);
            while let Some(start) = Some(*found.last().unwrap_or(&0)).filter(|&at| at < text.len())
            {
                let count = ours.split(level, &text, start, &mut cuts);
                found.extend_from_slice(&cuts[..count]);
            }
            prop_assert_eq!(&found, &expected, "{:?}", expressions);
        }
        // A block does most of the work, so the other form is tried on every word too.
        let starts = std::iter::once(&0).chain(&expected).take(expected.len());
        let found: Vec<_> = starts.map(|&start| ours.word_end(&text, start)).collect();
        prop_assert_eq!(found, expected, "{:?}", expressions);
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn gpt2_cuts_like_its_expression() {
    for has_lone_digits in [false, true] {
        cuts_like(Gpt2::new(has_lone_digits), &[patterns::GPT2], has_lone_digits);
    }
}

#[test]
fn modern_patterns_cut_like_their_expressions() {
    use patterns::*;
    for expression in [LLAMA3, QWEN, QWEN35, MEGATRON_V1, O200K, TEKKEN, KIMI] {
        cuts_like(Modern::of(expression).unwrap(), &[expression], false);
    }
}

#[test]
fn deepseek_cuts_like_its_three_expressions() {
    cuts_like(DeepSeek::new(), &patterns::DEEPSEEK, false);
}
