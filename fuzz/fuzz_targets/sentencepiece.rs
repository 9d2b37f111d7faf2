//! SentencePiece's `.model` with its table of characters, and text encoded and decoded with it.

#![no_main]

use std::collections::BTreeSet;

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use prost::Message;
use trainio_core::Result;
use trainio_fuzz::mutate::{self, Dice};
use trainio_fuzz::{attempt, put, start};
use trainio_tokenizer::Tokenizer;

const TEXTS: [&str; 4] = [
    "",
    " \u{3000} ",
    "  ａb ab  ﬁne e\u{301}é\u{200b} <s><tag> a▁b\t\r\n",
    "中文 Привет ﷺ हिन्दी 👩‍👩‍👧\0\u{7f}\u{10ffff} aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaab\u{3000}",
];
/// They shorten, lengthen and delete text and make spaces, and one is the start of another.
const RULES: [(&str, &str); 7] = [
    ("ａ", "a"),
    ("ﬁ", "fi"),
    ("e", "e"),
    ("e\u{301}", "é"),
    ("\u{200b}", ""),
    ("\u{3000}", " "),
    ("ﷺ", " a  b "),
];

// The table is a Darts double array. A unit is a value, or else a label with the offset from its
// own place to those of its children.
const NUM_UNITS: usize = 256;
const IS_VALUE: u32 = 1 << 31;
const HAS_VALUE: u32 = 1 << 8;
const OFFSET_SHIFT: u32 = 10;

// The types of a model, and the kinds of a piece.
const UNIGRAM: i32 = 1;
const BPE: i32 = 2;
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const BYTE: i32 = 6;

#[derive(Message)]
struct Model {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, required, tag = "2")]
    trainer: Trainer,
    #[prost(message, required, tag = "3")]
    normalizer: Normalizer,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, tag = "3")]
    kind: i32,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, tag = "3")]
    model_type: i32,
    #[prost(bool, tag = "35")]
    byte_fallback: bool,
}

#[derive(Message)]
struct Normalizer {
    #[prost(bytes, tag = "2")]
    table: Vec<u8>,
    #[prost(bool, required, tag = "3")]
    adds_prefix: bool,
    #[prost(bool, required, tag = "4")]
    trims_spaces: bool,
}

fuzz_target!(init: start("sentencepiece", seeds), |bytes: &[u8]| attempt(|_| read(bytes)));
fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate::with(change_model, (data, size, max_size, seed))
});

fn seeds() -> Result<Vec<Vec<u8>>> {
    [(UNIGRAM, false), (UNIGRAM, true), (BPE, false), (BPE, true)].into_iter().map(seed).collect()
}

fn seed((model_type, byte_fallback): (i32, bool)) -> Result<Vec<u8>> {
    let named = [("<unk>", UNKNOWN), ("<s>", CONTROL), ("</s>", CONTROL), ("<tag>", USER_DEFINED)];
    let normal = "ab ▁ab fi aa 中文 ▁ a b e é f i 中 文".split(' ').map(|text| (text, NORMAL));
    let bytes = (0..=u8::MAX).filter(|_| byte_fallback).map(|it| (format!("<0x{it:02X}>"), BYTE));
    let pieces = named.into_iter().chain(normal).map(|(text, kind)| (text.to_owned(), kind));
    let piece = |(id, (text, kind))| Piece { text, kind, score: -(id as f32) };
    let model = Model {
        pieces: pieces.chain(bytes).enumerate().map(piece).collect(),
        trainer: Trainer { model_type, byte_fallback },
        normalizer: Normalizer { table: table(), adds_prefix: true, trims_spaces: !byte_fallback },
    };
    let bytes = model.encode_to_vec();
    read(&bytes)?;
    let (tokenizer, mut ids) = (load(&bytes)?, Vec::new());
    tokenizer.encoder().encode("ａb\u{3000}ﬁ\u{200b}e\u{301}", &mut ids)?;
    assert_eq!(tokenizer.decode(&ids)?, "ab fié");
    Ok(bytes)
}

/// [`RULES`] as the size of the units, the units, and the replacements with a NUL after each.
fn table() -> Vec<u8> {
    let (mut units, mut replacements, mut rules) = ([0; NUM_UNITS], String::new(), Vec::new());
    for (old, new) in RULES {
        rules.push((old.as_bytes(), replacements.len() as u32));
        replacements.extend([new, "\0"]);
    }
    add_children(&mut units, 0, &rules);
    let words = [size_of_val(&units) as u32].into_iter().chain(units);
    words.flat_map(u32::to_le_bytes).chain(replacements.into_bytes()).collect()
}

/// Completes the node `at`. Each of `rules` has the bytes that are left to match, and its value.
fn add_children(units: &mut [u32; NUM_UNITS], at: usize, rules: &[(&[u8], u32)]) {
    let labels: BTreeSet<u8> = rules.iter().filter_map(|rule| rule.0.first().copied()).collect();
    let is_free = |place: usize| place != 0 && units[place] == 0;
    let fits = |base: usize| labels.iter().all(|&label| is_free(base ^ usize::from(label)));
    let base = (0..NUM_UNITS).find(|&base| is_free(base) && fits(base)).unwrap();
    let value = rules.iter().find(|rule| rule.0.is_empty()).map(|rule| rule.1);
    units[at] |= ((at ^ base) as u32) << OFFSET_SHIFT | value.map_or(0, |_| HAS_VALUE);
    // Taken even if there is no value, so that no other node gets this base.
    units[base] = IS_VALUE | value.unwrap_or(0);
    labels.iter().for_each(|&label| units[base ^ usize::from(label)] = label.into());
    for label in labels {
        let rests = rules.iter().filter_map(|(old, it)| Some((old.strip_prefix(&[label])?, *it)));
        add_children(units, base ^ usize::from(label), &Vec::from_iter(rests));
    }
}

/// Changes the table, a piece or a setting, and keeps the lengths of the messages right.
fn change_model(bytes: &[u8], dice: &mut Dice) -> Option<Vec<u8>> {
    let mut model = Model::decode(bytes).ok()?;
    // The pieces of bytes come last, and would take most of the changes.
    let at = dice.below(model.pieces.len().min(32));
    let table = &mut model.normalizer.table;
    match dice.below(12) {
        0 => model.normalizer.adds_prefix ^= true,
        1 => model.normalizer.trims_spaces ^= true,
        2 => model.pieces.get_mut(at)?.kind = dice.below(8) as i32,
        3 => model.pieces.get_mut(at)?.score = dice.pick(&[0.0, -1.0, f32::MIN, f32::MAX])?,
        4 => model.pieces.get_mut(at)?.text += &excerpt(dice),
        5 => model.pieces.insert(at, Piece { text: excerpt(dice), score: -1.0, kind: NORMAL }),
        6 => {
            let at = table.len().checked_sub(dice.below(24))?;
            table.splice(at..at, excerpt(dice).into_bytes());
        }
        _ => change_unit(table, dice)?,
    }
    Some(model.encode_to_vec())
}

fn excerpt(dice: &mut Dice) -> String {
    let text = TEXTS.concat();
    text.chars().skip(dice.below(text.chars().count())).take(1 + dice.below(3)).collect()
}

fn change_unit(table: &mut [u8], dice: &mut Dice) -> Option<()> {
    let (units, _) = table.get_mut(4..)?.as_chunks_mut::<4>();
    let used = Vec::from_iter((0..units.len()).filter(|&at| units[at] != [0; 4]));
    let at = if dice.below(4) == 0 { dice.below(units.len()) } else { dice.pick(&used)? };
    let (old, byte) = (u32::from_le_bytes(*units.get(at)?), dice.below(256) as u32);
    let new = match dice.below(5) {
        0 => old ^ 1 << dice.below(32),
        1 => old & !0xff | u32::from(dice.pick(TEXTS.concat().as_bytes())?),
        // An offset within the block is in bounds, and can make a cycle.
        2 => old & (HAS_VALUE | 0xff) | byte << OFFSET_SHIFT,
        3 => IS_VALUE | (byte % 32),
        _ => dice.number() as u32,
    };
    units[at] = new.to_le_bytes();
    Some(())
}

fn load(bytes: &[u8]) -> Result<Tokenizer> {
    Tokenizer::from_sentencepiece(&put("input.model", bytes))
}

fn read(bytes: &[u8]) -> Result<()> {
    let tokenizer = load(bytes)?;
    let mut encoder = tokenizer.encoder();
    for text in TEXTS {
        let (mut ids, mut ids_with_ends, mut ends) = (Vec::new(), Vec::new(), Vec::new());
        let plain = encoder.encode(text, &mut ids);
        let with_ends = encoder.encode_with_ends(text, &mut ids_with_ends, &mut ends);
        for outcome in [plain, with_ends] {
            // The encoder turns any panic into this error, even one of our own engine.
            outcome
                .inspect_err(|error| assert!(!error.message().contains("gave up"), "{error}"))?;
        }
        assert_eq!((&ids, ids.len()), (&ids_with_ends, ends.len()));
        assert!(ends.is_sorted() && ends.iter().all(|&end| end as usize <= text.len()));
        assert!(ids.iter().all(|&id| id < tokenizer.vocab_size()));
        tokenizer.decode(&ids)?;
    }
    tokenizer.decode(&Vec::from_iter(0..tokenizer.vocab_size())).map(drop)
}
