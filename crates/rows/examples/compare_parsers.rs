//! Times our parser of JSON rows beside serde_json and jiter, and prints their MB/s as JSON:
//! `cargo run --release -p trainio-rows --example compare_parsers -- FILE.jsonl [KEY]`.
//!
//! `tree` builds and drops each row's value, as `pack` does. With a key, `text` finds the string
//! under it and checks the rest of the row, as `tokenize` does. Each figure is the best of five
//! passes on one thread, over lines that are in memory and already cut apart.
//!
//! Every parser starts from bytes and checks their UTF-8. Only ours looks for duplicate keys. All
//! must read every row alike, so the file may hold no `NaN` and no integer beyond an `i64`.

use std::error::Error;
use std::hint::black_box;
use std::time::Instant;
use std::{env, fmt, fs, mem, slice};

use jiter::{Jiter, JiterError, NumberAny, NumberInt, Peek};
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::{Map, Value, json};
use simdutf8::basic::from_utf8;
use trainio_core::text::without_bom;
use trainio_rows::{Format, Input, RawRow, ReadOptions, RowBatch, TextBuffer};

/// That of the command and the bindings. Much of the time for a tree goes to allocation.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const NUM_PASSES: usize = 5;

type Result<T, E = Box<dyn Error>> = std::result::Result<T, E>;

/// One row, as our parser takes it and as the others do.
struct Line<'a> {
    raw: RawRow<'a>,
    bytes: &'a [u8],
}

trait Parser {
    fn name(&self) -> &'static str;

    fn tree(&mut self, line: &Line) -> Result<Value>;

    /// Calls `each` with the string under `key`.
    fn text(&mut self, line: &Line, key: &str, each: &mut dyn FnMut(&str)) -> Result<()>;
}

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let (file, key) = match &arguments[..] {
        [file] => (file, None),
        [file, key] => (file, Some(key)),
        _ => return Err("give a file of JSON lines, and perhaps the key of a string".into()),
    };
    let options = ReadOptions { input_format: Some(Format::Jsonl), ..ReadOptions::default() };
    let input = Input::open(slice::from_ref(file), &options)?;
    let batches = input.batches().collect::<Result<Vec<_>, _>>()?;
    let content = fs::read(file)?;
    let rows: Vec<_> = batches.iter().flat_map(RowBatch::rows).collect();
    let lines = without_bom(&content).split(|&byte| byte == b'\n');
    let lines: Vec<_> = lines.filter(|line| !line.trim_ascii().is_empty()).collect();
    if rows.is_empty() || rows.len() != lines.len() {
        return Err("the file must be uncompressed, with one row on each line".into());
    }
    let lines: Vec<_> =
        rows.into_iter().zip(lines).map(|(raw, bytes)| Line { raw, bytes }).collect();

    let parsers: &mut [&mut dyn Parser] =
        &mut [&mut Ours::default(), &mut SerdeJson, &mut WithJiter::default()];
    let megabytes = content.len() as f64 / 1e6;
    let mut report = json!({"megabytes": megabytes, "num_rows": lines.len()});
    assert_agree(parsers, &lines, |parser, line| parser.tree(line))?;
    report["tree"] = speeds(parsers, &lines, megabytes, |parser, line| {
        parser.tree(line).map(|tree| drop(black_box(tree)))
    })?;
    if let Some(key) = key {
        assert_agree(parsers, &lines, |parser, line| {
            let mut texts = Vec::new();
            parser.text(line, key, &mut |text| texts.push(text.to_owned())).map(|()| texts)
        })?;
        report["text"] = speeds(parsers, &lines, megabytes, |parser, line| {
            parser.text(line, key, &mut |text| _ = black_box(text))
        })?;
    }
    println!("{report}");
    Ok(())
}

fn assert_agree<T: PartialEq + fmt::Debug>(
    parsers: &mut [&mut dyn Parser],
    lines: &[Line],
    work: impl Fn(&mut dyn Parser, &Line) -> Result<T>,
) -> Result<()> {
    for line in lines {
        let mut first = None;
        for parser in &mut *parsers {
            let name = parser.name();
            let found = work(*parser, line);
            let found = found.map_err(|cause| format!("{name}, {}: {cause}", line.raw.place()))?;
            match &first {
                Some(first) => assert_eq!(&found, first, "{name}, {}", line.raw.place()),
                None => first = Some(found),
            }
        }
    }
    Ok(())
}

/// The best MB/s of each parser. They take turns, so that a busy moment hurts all alike.
fn speeds(
    parsers: &mut [&mut dyn Parser],
    lines: &[Line],
    megabytes: f64,
    work: impl Fn(&mut dyn Parser, &Line) -> Result<()>,
) -> Result<Value> {
    let mut best = vec![0.0_f64; parsers.len()];
    for _ in 0..NUM_PASSES {
        for (parser, best) in parsers.iter_mut().zip(&mut best) {
            let started = Instant::now();
            lines.iter().try_for_each(|line| work(*parser, line))?;
            *best = best.max(megabytes / started.elapsed().as_secs_f64());
        }
    }
    Ok(parsers.iter().zip(best).map(|(parser, best)| (parser.name(), best.round())).collect())
}

#[derive(Default)]
struct Ours(TextBuffer);

impl Parser for Ours {
    fn name(&self) -> &'static str {
        "trainio"
    }

    fn tree(&mut self, line: &Line) -> Result<Value> {
        Ok(line.raw.parse()?.into())
    }

    fn text(&mut self, line: &Line, key: &str, each: &mut dyn FnMut(&str)) -> Result<()> {
        Ok(line.raw.visit_texts(key, &mut self.0, |text| {
            each(text);
            Ok(())
        })?)
    }
}

/// It gets a `str` that SIMD has checked, which spares it a slower check of each string. Its buffer
/// for unescaping cannot be kept from row to row.
struct SerdeJson;

impl Parser for SerdeJson {
    fn name(&self) -> &'static str {
        "serde_json"
    }

    fn tree(&mut self, line: &Line) -> Result<Value> {
        Ok(serde_json::from_str(from_utf8(line.bytes)?)?)
    }

    fn text(&mut self, line: &Line, key: &str, each: &mut dyn FnMut(&str)) -> Result<()> {
        let mut row = serde_json::Deserializer::from_str(from_utf8(line.bytes)?);
        row.deserialize_map(FindText { key, each })?;
        Ok(row.end()?)
    }
}

struct FindText<'a> {
    key: &'a str,
    each: &'a mut dyn FnMut(&str),
}

impl<'de> Visitor<'de> for FindText<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut row: A) -> Result<(), A::Error> {
        while let Some(is_wanted) = row.next_key_seed(WithStr(|key: &str| key == self.key))? {
            match is_wanted {
                true => row.next_value_seed(WithStr(&mut *self.each))?,
                false => _ = row.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }
}

/// Lends a string to a function, with no copy.
struct WithStr<F>(F);

impl<'de, T, F: FnOnce(&str) -> T> DeserializeSeed<'de> for WithStr<F> {
    type Value = T;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<T, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl<T, F: FnOnce(&str) -> T> Visitor<'_> for WithStr<F> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        Ok(self.0(text))
    }
}

/// It keeps its buffer for unescaping from row to row, and builds no tree of jiter's own.
#[derive(Default)]
struct WithJiter {
    tape: Vec<u8>,
}

impl WithJiter {
    fn row<T>(&mut self, line: &Line, read: impl FnOnce(&mut Jiter) -> Result<T>) -> Result<T> {
        let mut jiter = Jiter::with_tape(line.bytes, mem::take(&mut self.tape));
        let found = read(&mut jiter)?;
        jiter.finish()?;
        self.tape = jiter.into_tape();
        Ok(found)
    }
}

impl Parser for WithJiter {
    fn name(&self) -> &'static str {
        "jiter"
    }

    fn tree(&mut self, line: &Line) -> Result<Value> {
        self.row(line, |jiter| {
            let peek = jiter.peek()?;
            Ok(jiter_value(jiter, peek)?)
        })
    }

    fn text(&mut self, line: &Line, key: &str, each: &mut dyn FnMut(&str)) -> Result<()> {
        self.row(line, |jiter| {
            let mut next = jiter.next_object()?.map(|found| found == key);
            while let Some(is_wanted) = next {
                if is_wanted {
                    each(jiter.next_str()?);
                } else {
                    // jiter checks the UTF-8 only of the strings that it decodes.
                    let start = jiter.current_index();
                    jiter.next_skip()?;
                    from_utf8(jiter.slice_to_current(start))?;
                }
                next = jiter.next_key()?.map(|found| found == key);
            }
            Ok(())
        })
    }
}

fn jiter_value(jiter: &mut Jiter, peek: Peek) -> Result<Value, JiterError> {
    Ok(match peek {
        Peek::Null => jiter.known_null().map(|()| Value::Null)?,
        Peek::True | Peek::False => jiter.known_bool(peek)?.into(),
        Peek::String => jiter.known_str()?.into(),
        Peek::Array => {
            let (mut items, mut next) = (Vec::new(), jiter.known_array()?);
            while let Some(peek) = next {
                items.push(jiter_value(jiter, peek)?);
                next = jiter.array_step()?;
            }
            Value::Array(items)
        }
        Peek::Object => {
            // The same room as our parser starts with.
            let mut object = Map::with_capacity(4);
            let mut next = jiter.known_object()?.map(str::to_owned);
            while let Some(key) = next {
                let peek = jiter.peek()?;
                object.insert(key, jiter_value(jiter, peek)?);
                next = jiter.next_key()?.map(str::to_owned);
            }
            Value::Object(object)
        }
        _ => match jiter.known_number(peek)? {
            NumberAny::Int(NumberInt::Int(number)) => number.into(),
            NumberAny::Float(number) => number.into(),
        },
    })
}
