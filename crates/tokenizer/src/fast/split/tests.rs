use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::{Config, TestRunner};
use tokenizers::pre_tokenizers::digits::Digits;
use tokenizers::pre_tokenizers::split::{Split as Expression, SplitPattern};
use tokenizers::{
    OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, SplitDelimiterBehavior,
};

use super::*;
use crate::patterns;

const FRAGMENTS: &[&str] = &[
    "a", "bc", "X", "s", "S", "e", "E", "l", "r", "'", "'s", "'re", "'LL", "1", "234", " ", "  ",
    "\t", "\n", "\r", "\x0b", "\x1c", "/", ".", "(", "ſ", "É", "中", "\u{301}", "\u{a0}", "٣",
];

fn texts() -> impl Strategy<Value = String> {
    let alphabet = subsequence(FRAGMENTS, 2..9);
    alphabet.prop_flat_map(|it| prop::collection::vec(select(it), 1..90)).prop_map(|it| it.concat())
}

fn cuts_like(ours: impl Split, expression: &str, has_lone_digits: bool) {
    let pattern = SplitPattern::Regex(expression.into());
    let theirs = Expression::new(pattern, SplitDelimiterBehavior::Isolated, false).unwrap();
    let outcome = TestRunner::new(Config::with_cases(4000)).run(&texts(), |text| {
        let mut words = PreTokenizedString::from(text.as_str());
        if has_lone_digits {
            Digits::new(true).pre_tokenize(&mut words).unwrap();
        }
        theirs.pre_tokenize(&mut words).unwrap();
        let words = words.get_splits(OffsetReferential::Original, OffsetType::Byte);
        let (mut found, mut cuts) = (Vec::new(), [0; MAX_WORDS]);
        while let Some(start) = Some(*found.last().unwrap_or(&0)).filter(|&at| at < text.len()) {
            let count = ours.split(&text, start, &mut cuts);
            found.extend_from_slice(&cuts[..count]);
        }
        prop_assert_eq!(found, words.iter().map(|word| word.1.1).collect::<Vec<_>>());
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn gpt2_cuts_like_its_expression() {
    for has_lone_digits in [false, true] {
        cuts_like(Gpt2::new(has_lone_digits), patterns::GPT2, has_lone_digits);
    }
}

#[test]
fn modern_patterns_cut_like_their_expressions() {
    use patterns::*;
    for expression in [LLAMA3, QWEN, MEGATRON_V1, O200K, TEKKEN] {
        cuts_like(Modern::of(expression).unwrap(), expression, false);
    }
}
