use proptest::prelude::*;
use proptest::sample::select;

use super::*;

fn expressions() -> impl Strategy<Value = String> {
    let sets = &["a", "b", "[ab]", "[^a]", r"\s", r"\p{L}", ".", r"\n", "[a-c&&[^b]]", "(?i:s)"];
    let possessive = (select(sets), select(&["?+", "*+", "++"])).prop_map(|(a, b)| [a, b].concat());
    let look =
        (select(&["=", "!"]), select(sets)).prop_map(|(sign, set)| format!("(?{sign}{set})"));
    let leaf = prop_oneof![
        8 => select(sets).prop_map(str::to_owned), 1 => possessive, 1 => look, 1 => Just("$".into())
    ];
    leaf.prop_recursive(4, 24, 3, |inner| {
        let signs = select(&["?", "*", "+", "??", "*?", "+?", "{2}", "{1,3}", "{2,}"]);
        prop_oneof![
            prop::collection::vec(inner.clone(), 2..4).prop_map(|all| all.concat()),
            prop::collection::vec(inner.clone(), 2..4).prop_map(|it| format!("({})", it.join("|"))),
            (inner, signs).prop_map(|(body, sign)| format!("(?:{body}){sign}")),
        ]
    })
}

fn matches_of(automaton: &Automaton, text: &str) -> (Vec<(usize, usize)>, usize) {
    let mut found = Vec::new();
    let done = automaton.for_each_match(text, &mut |it| found.push((it.start, it.end)));
    (found, done)
}

proptest! {
    #![proptest_config(ProptestConfig {
        max_global_rejects: 1 << 20,
        ..ProptestConfig::with_cases(3000)
    })]

    #[test]
    fn matches_are_onigurumas(
        source in expressions(),
        texts in prop::collection::vec("[abcSſ中 \n]{0,10}", 8),
    ) {
        let automaton = Automaton::new(&source);
        prop_assume!(automaton.is_some());
        let (ours, theirs) = (automaton.unwrap(), SysRegex::new(&source).unwrap());
        for text in texts {
            let expected = (theirs.find_iter(&text).collect(), text.len());
            prop_assert_eq!(matches_of(&ours, &text), expected, "{:?}", text);
        }
    }
}

#[test]
fn the_patterns_of_real_models_are_compiled() {
    use crate::patterns::*;
    let possessive = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+| ?[^\s\p{L}\p{N}]++|\s+$";
    for source in [GPT2, LLAMA3, O200K, KIMI, DEEPSEEK[1], DEEPSEEK[2], possessive] {
        assert!(Automaton::new(source).is_some(), "{source}");
    }
}

#[test]
fn what_an_automaton_would_get_wrong_is_refused() {
    let caseless = [r"(?i:ss)", r"(?i:fi)", r"(?i:s){2}", r"(?i:[^a])", r"(?i:ß)", r"(?i)a"];
    let others = [r"(?<=a)b", r"(a)\1", r"\ba", r"^a", r"a*", r"a{1,2}+", r"(?>a+)a", r"a(?!bc)"];
    for source in caseless.into_iter().chain(others).chain([r"$.*\n"]) {
        assert!(Automaton::new(source).is_none(), "{source}");
    }
}

#[test]
fn it_stops_before_failed_searches_take_quadratic_time() {
    let text = format!("a@b {}", "c".repeat(30_000));
    let (found, done) = matches_of(&Automaton::new(r"\S+@\S+").unwrap(), &text);
    assert_eq!((found, done < 100), (vec![(0, 3)], true));
}

#[test]
fn it_does_not_wait_for_a_lock_that_stays_held() {
    let automaton = Automaton::new(r"\p{L}+| ").unwrap();
    matches_of(&automaton, "a b");
    let held = automaton.learnt.lock().unwrap();
    assert_eq!(matches_of(&automaton, "a b é"), (vec![(0, 1), (1, 2), (2, 3)], 3));
    drop(held);
    assert_eq!(matches_of(&automaton, "é"), (vec![(0, 2)], 2));
}

#[test]
fn it_stops_between_matches_when_it_runs_out_of_states() {
    let source = "[ab]*a[ab]{11}";
    let words = (0..4096_u32).map(|n| format!("a{n:013b} ").replace('0', "a").replace('1', "b"));
    let text: String = words.collect();
    let (found, done) = matches_of(&Automaton::new(source).unwrap(), &text);
    assert!(0 < done && done < text.len());
    let theirs = SysRegex::new(source).unwrap();
    assert_eq!(found, theirs.find_iter(&text).filter(|it| it.0 < done).collect::<Vec<_>>());
}
