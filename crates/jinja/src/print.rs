//! Values as text: Python's `str`, `repr` and `json.dumps`.

use std::borrow::Cow;
use std::fmt::Write;

use crate::operators::order;
use crate::origin::{Text, Tracked};
use crate::value::Kind;
use crate::{Budget, Fault, Outcome, Value};

/// Python's `str`, except that an undefined value is empty.
#[inline]
pub(crate) fn to_text<'a>(value: Value<'a>, budget: &Budget) -> Outcome<Text<'a>> {
    match value {
        Value::Str(text) => Ok(text),
        Value::Markup(text) => Ok(Text::Shared(text)),
        Value::Undefined => Ok("".into()),
        _ => to_repr(&value, budget),
    }
}

pub(crate) fn to_repr<'a>(value: &Value, budget: &Budget) -> Outcome<Text<'a>> {
    budget.build(value.size())?;
    let mut text = Tracked::default();
    write_repr(value, &mut text)?;
    budget.build(text.size())?;
    Ok(text.into())
}

fn write_repr(value: &Value, out: &mut Tracked) -> Outcome<()> {
    match value {
        Value::Undefined => out.push_str("Undefined"),
        Value::None => out.push_str("None"),
        Value::Bool(flag) => out.push_str(if *flag { "True" } else { "False" }),
        Value::Int(number) => out.push_str(&number.get().to_string()),
        Value::Float(number) => out.push_str(&float_repr(*number)),
        Value::Str(text) => {
            let has = |c| text.as_str().contains(c);
            let quote = if has('\'') && !has('"') { "\"" } else { "'" };
            out.push_str(quote);
            text.visit(|piece, origin| out.push(&escape_as_python(piece, quote), origin));
            out.push_str(quote);
        }
        Value::Sequence(all) if matches!(all.kind, Kind::List | Kind::Tuple) => {
            let (open, close) = match (all.kind, all.items.len()) {
                (Kind::List, _) => ("[", "]"),
                (_, 1) => ("(", ",)"),
                _ => ("(", ")"),
            };
            out.push_str(open);
            for (i, item) in all.items.iter().enumerate() {
                out.push_str(if i == 0 { "" } else { ", " });
                write_repr(item, out)?;
            }
            out.push_str(close);
        }
        Value::Dict(dict) => {
            out.push_str("{");
            for (i, (key, item)) in dict.entries.iter().enumerate() {
                out.push_str(if i == 0 { "" } else { ", " });
                write_repr(key, out)?;
                out.push_str(": ");
                write_repr(item, out)?;
            }
            out.push_str("}");
        }
        _ => return Err(Fault::unsupported(format_args!("printing {}", value.description()))),
    }
    Ok(())
}

fn escape_as_python(text: &str, quote: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        let _ = match (c, u32::from(c)) {
            ('\n', _) => escaped.write_str("\\n"),
            ('\r', _) => escaped.write_str("\\r"),
            ('\t', _) => escaped.write_str("\\t"),
            _ if c == '\\' || quote.starts_with(c) => write!(escaped, "\\{c}"),
            _ if is_printable(c) => escaped.write_char(c),
            (_, code @ ..0x100) => write!(escaped, "\\x{code:02x}"),
            (_, code @ ..0x10000) => write!(escaped, "\\u{code:04x}"),
            (_, code) => write!(escaped, "\\U{code:08x}"),
        };
    }
    escaped
}

/// Rust's debug escapes use Python's definition of printable. They also escape a combining mark,
/// but only at the start of a string, hence the letter in front.
fn is_printable(c: char) -> bool {
    match c {
        ' '..='~' => true,
        _ => String::from_iter(['a', c]).escape_debug().count() == 2,
    }
}

pub(crate) fn float_repr(number: f64) -> String {
    if number.is_nan() {
        return "nan".into();
    }
    // Rust's debug form has the same digits, and turns to an exponent at the same sizes.
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, power)| (digits, power.parse::<i32>())) {
        Some((digits, Ok(power))) => format!("{digits}e{power:+03}"),
        _ => text,
    }
}

/// The arguments of `json.dumps`. The default is that of transformers' `tojson` filter.
pub struct JsonStyle {
    pub(crate) ensure_ascii: bool,
    pub(crate) sort_keys: bool,
    pub(crate) indent: Option<String>,
    pub(crate) item_separator: Cow<'static, str>,
    pub(crate) key_separator: Cow<'static, str>,
}

impl Default for JsonStyle {
    fn default() -> Self {
        let (item_separator, key_separator) = (", ".into(), ": ".into());
        Self { ensure_ascii: false, sort_keys: false, indent: None, item_separator, key_separator }
    }
}

/// Formats `value` as Python's `json.dumps` does. Its strings keep their origins.
pub fn to_json<'a>(value: &Value, style: &JsonStyle, budget: &Budget) -> Outcome<Text<'a>> {
    budget.build(value.size())?;
    // Each string in a container takes two runs.
    let out = Tracked::with_capacity(value.size() + 2, (3 + value.size() / 20).min(256));
    let mut writer = JsonWriter { out, style, budget };
    writer.value(value, 0)?;
    budget.build(writer.out.size())?;
    Ok(writer.out.into())
}

struct JsonWriter<'w> {
    out: Tracked,
    style: &'w JsonStyle,
    budget: &'w Budget,
}

impl JsonWriter<'_> {
    fn value(&mut self, value: &Value, depth: usize) -> Outcome<()> {
        match value {
            Value::Str(text) => self.string(text),
            Value::Sequence(all) if matches!(all.kind, Kind::List | Kind::Tuple) => {
                self.container(["[", "]"], all.items.iter().map(|item| (None, item)), depth)
            }
            Value::Dict(dict) => {
                let entries = dict.entries.iter().map(|(key, value)| (Some(key), value));
                if !self.style.sort_keys {
                    return self.container(["{", "}"], entries, depth);
                }
                let mut entries: Vec<_> = entries.collect();
                sort_by(&mut entries, |(key, _)| key.unwrap_or(&Value::None))?;
                self.container(["{", "}"], entries.into_iter(), depth)
            }
            _ if let Some(text) = value.as_text() => self.string(&text),
            _ => json_scalar(value).map(|text| self.out.push_str(&text)),
        }
    }

    fn container<'v, 'a: 'v>(
        &mut self,
        [open, close]: [&str; 2],
        entries: impl ExactSizeIterator<Item = (Option<&'v Value<'a>>, &'v Value<'a>)>,
        depth: usize,
    ) -> Outcome<()> {
        let is_empty = entries.len() == 0;
        self.out.push_str(open);
        for (i, (key, value)) in entries.enumerate() {
            if i > 0 {
                self.out.push_str(&self.style.item_separator);
            }
            self.new_line(depth + 1)?;
            if let Some(key) = key {
                self.key(key)?;
                self.out.push_str(&self.style.key_separator);
            }
            self.value(value, depth + 1)?;
        }
        if !is_empty {
            self.new_line(depth)?;
        }
        self.out.push_str(close);
        Ok(())
    }

    fn key(&mut self, key: &Value) -> Outcome<()> {
        match key {
            Value::Str(text) => self.string(text),
            _ if let Some(text) = key.as_text() => self.string(&text),
            _ => self.string(&json_scalar(key)?.as_str().into()),
        }
    }

    #[inline]
    fn new_line(&mut self, depth: usize) -> Outcome<()> {
        let width = self.style.indent.as_ref().map_or(0, String::len);
        self.budget.fits(self.out.size() + width * depth)?;
        if let Some(indent) = &self.style.indent {
            self.out.push_str("\n");
            (0..depth).for_each(|_| self.out.push_str(indent));
        }
        Ok(())
    }

    fn string(&mut self, text: &Text) -> Outcome<()> {
        let (out, ensure_ascii) = (&mut self.out, self.style.ensure_ascii);
        out.push_str("\"");
        text.visit(|piece, origin| out.write(origin, |to| escape_as_json(piece, ensure_ascii, to)));
        out.push_str("\"");
        self.budget.fits(out.size())
    }
}

fn escape_as_json(mut text: &str, ensure_ascii: bool, out: &mut String) {
    loop {
        let (plain, rest) = text.split_at(count_plain_bytes(text.as_bytes(), ensure_ascii));
        out.push_str(plain);
        let mut rest = rest.chars();
        match rest.next() {
            None => return,
            Some('"') => out.push_str("\\\""),
            Some('\\') => out.push_str("\\\\"),
            Some('\n') => out.push_str("\\n"),
            Some('\r') => out.push_str("\\r"),
            Some('\t') => out.push_str("\\t"),
            Some('\x08') => out.push_str("\\b"),
            Some('\x0c') => out.push_str("\\f"),
            Some(c) => {
                for unit in c.encode_utf16(&mut [0; 2]) {
                    let _ = write!(out, "\\u{unit:04x}");
                }
            }
        }
        text = rest.as_str();
    }
}

/// How many bytes at the start of `text` need no escape in JSON.
#[inline]
fn count_plain_bytes(text: &[u8], ensure_ascii: bool) -> usize {
    // Tests eight bytes at a time. Subtracting `limit` from a smaller byte sets its top bit. The
    // borrow may also flag later bytes wrongly, but the first flagged byte is always right.
    let each = |byte: u8| u64::from_ne_bytes([byte; 8]);
    let below = |word: u64, limit| word.wrapping_sub(each(limit)) & !word;
    let first_special = |bytes: [u8; 8]| {
        let word = u64::from_le_bytes(bytes);
        let equal = |byte| below(word ^ each(byte), 1);
        let beyond_ascii = if ensure_ascii { word | equal(0x7f) } else { 0 };
        let marks = (below(word, b' ') | equal(b'"') | equal(b'\\') | beyond_ascii) & each(0x80);
        (marks != 0).then(|| marks.trailing_zeros() as usize / 8)
    };
    let (words, rest) = text.as_chunks();
    for (number, word) in words.iter().enumerate() {
        if let Some(at) = first_special(*word) {
            return 8 * number + at;
        }
    }
    let is_plain =
        |&&byte: &&u8| !matches!(byte, ..b' ' | b'"' | b'\\') && (byte <= b'~' || !ensure_ascii);
    match text.last_chunk() {
        Some(last) => first_special(*last).map_or(text.len(), |at| text.len() - 8 + at),
        None => rest.iter().take_while(is_plain).count(),
    }
}

fn json_scalar(value: &Value) -> Outcome<String> {
    Ok(match *value {
        Value::None => "null".into(),
        Value::Bool(flag) => flag.to_string(),
        Value::Int(number) => number.get().to_string(),
        Value::Float(number) => float_repr(number).replace("inf", "Infinity").replace("nan", "NaN"),
        _ => return Err(value.is_not("something that JSON can hold")),
    })
}

/// A stable sort that fails where Python cannot compare two keys.
pub(crate) fn sort_by<'a, T>(items: &mut [T], key: impl Fn(&T) -> &Value<'a>) -> Outcome<()> {
    // The standard sort may panic on an order that is not total, so this one is made total.
    items.sort_by(|a, b| total_order(key(a), key(b)));
    items.windows(2).try_for_each(|pair| {
        let (a, b) = (key(&pair[0]), key(&pair[1]));
        order(a, b).map(drop)
    })
}

fn total_order(a: &Value, b: &Value) -> std::cmp::Ordering {
    if let (Value::Sequence(a), Value::Sequence(b)) = (a, b) {
        let mut orders = a.items.iter().zip(&b.items).map(|(a, b)| total_order(a, b));
        return orders.find(|order| order.is_ne()).unwrap_or(a.items.len().cmp(&b.items.len()));
    }
    let class = |x: &Value| (matches!(x, Value::Sequence(_)), x.as_float().is_some());
    let number = |x: &Value| x.as_float().unwrap_or(0.0) + 0.0;
    let by_number = number(a).total_cmp(&number(b));
    class(a).cmp(&class(b)).then(by_number).then(a.as_str().cmp(&b.as_str()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_byte_that_needs_an_escape_is_found_at_every_place() {
        for (byte, len) in (0..=255).flat_map(|byte| (1..26).map(move |len| (byte, len))) {
            for (at, ensure_ascii) in (0..len).flat_map(|at| [(at, false), (at, true)]) {
                let mut text = vec![b'a'; len];
                text[at] = byte;
                let is_escaped =
                    matches!(byte, ..0x20 | b'"' | b'\\') || ensure_ascii && byte > 0x7e;
                let expected = if is_escaped { at } else { len };
                assert_eq!(super::count_plain_bytes(&text, ensure_ascii), expected);
            }
        }
    }
}
