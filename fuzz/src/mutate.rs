//! Mutations that keep a file's syntax, so that more inputs get past the first check.

use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;

use serde_json::{Value, json};
use trainio_pickle::{Op, OpReader, Writer};

/// Random choices, which follow from libFuzzer's seed.
pub struct Dice(DefaultHasher);

impl Dice {
    /// A number below `count`, or 0.
    pub fn below(&mut self, count: usize) -> usize {
        self.0.write_u8(0);
        self.0.finish() as usize % count.max(1)
    }

    /// One of `items`, unless there is none.
    pub fn pick<T: Clone>(&mut self, items: &[T]) -> Option<T> {
        items.get(self.below(items.len())).cloned()
    }

    /// A small number, or one at an edge where arithmetic fails.
    pub fn number(&mut self) -> i64 {
        let power = 1_i64 << self.pick(&[8, 16, 24, 26, 31, 32, 40, 53, 61, 62]).unwrap_or(0);
        let small = self.below(10) as i64;
        [small, small, small, -1, power - 1, power, power + 1, i64::MAX][self.below(8)]
    }

    /// A value of any type.
    pub fn value(&mut self) -> Value {
        let float = self.pick(&[0.0, 0.15, 1.0, -1.0, 1e-300, 1e300]);
        match self.below(10) {
            0 => json!(self.below(2) == 0),
            1 => json!(float),
            2 => json!([self.number(), self.number(), self.number()]),
            3 => json!([self.number()]),
            4 => json!(format!("{},{},{}", self.number(), self.number(), self.number())),
            _ => json!(self.number()),
        }
    }
}

/// The body of a `fuzz_mutator!`: half of the time `change`, else libFuzzer's change of bytes.
pub fn with(
    change: impl FnOnce(&[u8], &mut Dice) -> Option<Vec<u8>>,
    (data, size, max_size, seed): (&mut [u8], usize, usize, u32),
) -> usize {
    let mut dice = Dice(DefaultHasher::new());
    dice.0.write_u32(seed);
    let changed = if dice.below(2) == 0 { change(&data[..size], &mut dice) } else { None };
    match changed.filter(|changed| changed.len() <= max_size.min(data.len())) {
        Some(changed) => {
            data[..changed.len()].copy_from_slice(&changed);
            changed.len()
        }
        None => libfuzzer_sys::fuzzer_mutate(data, size, max_size),
    }
}

/// Changes whole instructions of the first pickle in `bytes`.
pub fn pickle(bytes: &[u8], dice: &mut Dice) -> Option<Vec<u8>> {
    let start = bytes.iter().position(|&byte| byte == 0x80).unwrap_or(0);
    let mut reader = OpReader::new(&bytes[start..], (bytes.len() - start) as u64);
    let (mut ops, mut numbers, mut num_memos) = (Vec::<Range<usize>>::new(), Vec::new(), 0_u8);
    while let Ok(op) = reader.next_op() {
        let is_number = matches!(op, Op::Int(_));
        num_memos = num_memos.saturating_add(matches!(op, Op::Put(_)).into());
        let span = ops.last().map_or(start, |last| last.end)..start + reader.offset() as usize;
        numbers.extend(is_number.then(|| span.clone()));
        ops.push(span);
    }
    let (one, other) = (dice.pick(&ops)?, dice.pick(&ops)?);
    let at = dice.below(ops.len());
    let run = ops[at].start..ops[(at + dice.below(24)).min(ops.len() - 1)].end;
    let (replaced, new) = match dice.below(10) {
        0 => (one, bytes[other].to_vec()),
        1 => (run, Vec::new()),
        2 => (run.start..run.start, bytes[run].to_vec()),
        // Our writers keep no memo, so only this makes shared objects and cycles.
        3 => (one.end..one.end, b"\x94".to_vec()),
        4 => (one.end..one.end, vec![b'0', b'h', dice.below(num_memos.into()) as u8]),
        _ => (dice.pick(&numbers)?, Writer::default().int(dice.number()).as_bytes().to_vec()),
    };
    Some([&bytes[..replaced.start], &new, &bytes[replaced.end..]].concat())
}

/// Replaces one value of a JSON document: most often a setting, if it has any under `value`.
pub fn json(bytes: &[u8], dice: &mut Dice) -> Option<Vec<u8>> {
    fn list(value: &Value, pointer: String, pointers: &mut Vec<String>) {
        for (key, child) in value.as_object().into_iter().flatten() {
            list(child, format!("{pointer}/{key}"), pointers);
        }
        for (index, child) in value.as_array().into_iter().flatten().enumerate() {
            list(child, format!("{pointer}/{index}"), pointers);
        }
        pointers.push(pointer);
    }
    let (mut document, mut all) = (serde_json::from_slice::<Value>(bytes).ok()?, Vec::new());
    list(&document, String::new(), &mut all);
    let settings: Vec<_> = all.iter().filter(|it| it.ends_with("/value")).collect();
    let (pointer, new) = match dice.below(if settings.is_empty() { 2 } else { 6 }) {
        0 => (dice.pick(&all)?, document.pointer(&dice.pick(&all)?)?.clone()),
        1 => (dice.pick(&all)?, dice.value()),
        2 => (dice.pick(&settings)?.clone(), Value::Null),
        _ => (dice.pick(&settings)?.clone(), dice.value()),
    };
    *document.pointer_mut(&pointer)? = new;
    serde_json::to_vec(&document).ok()
}

/// Puts a number in place of four or eight bytes.
pub fn number(bytes: &[u8], dice: &mut Dice) -> Option<Vec<u8>> {
    let (mut bytes, width) = (bytes.to_vec(), 4 << dice.below(2));
    // The arrays of an `.idx` start two bytes past a multiple of four.
    let at = 2 + 4 * dice.below(bytes.len() / 4);
    bytes.get_mut(at..at + width)?.copy_from_slice(&dice.number().to_le_bytes()[..width]);
    Some(bytes)
}
