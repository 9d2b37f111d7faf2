//! Values as text: Python's `str`, `repr` and `json.dumps`.

use std::fmt::Write;

use super::operators::order;
use super::value::Kind;
use super::{Budget, Fault, Outcome, Value};
use crate::origin::{Source, Text, Tracked};

/// Python's `str`, except that an undefined value is empty.
#[inline]
pub(super) fn to_text<'a>(value: Value<'a>, budget: &Budget) -> Outcome<Text<'a>> {
    match value {
        Value::Str(text) => Ok(text),
        Value::Markup(text) => Ok(Text::Shared(text)),
        Value::Undefined => Ok("".into()),
        _ => to_repr(&value, budget),
    }
}

pub(super) fn to_repr<'a>(value: &Value, budget: &Budget) -> Outcome<Text<'a>> {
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

pub(super) fn float_repr(number: f64) -> String {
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

/// The arguments of `json.dumps`.
pub(crate) struct JsonStyle {
    pub ensure_ascii: bool,
    pub sort_keys: bool,
    pub indent: Option<String>,
    pub item_separator: String,
    pub key_separator: String,
}

impl Default for JsonStyle {
    fn default() -> Self {
        let (item_separator, key_separator) = (", ".into(), ": ".into());
        Self { ensure_ascii: false, sort_keys: false, indent: None, item_separator, key_separator }
    }
}

pub(crate) fn to_json<'a>(value: &Value, style: &JsonStyle, budget: &Budget) -> Outcome<Text<'a>> {
    budget.build(value.size())?;
    let mut writer = JsonWriter { out: Tracked::with_capacity(value.size(), 8), style, budget };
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
            Value::Sequence(all) if matches!(all.kind, Kind::List | Kind::Tuple) => {
                let items = all.items.iter().map(|item| (None, item));
                self.container(["[", "]"], items.collect(), depth)
            }
            Value::Dict(dict) => {
                let mut entries: Vec<_> = dict.entries.iter().map(|(k, v)| (Some(k), v)).collect();
                if self.style.sort_keys {
                    sort_by(&mut entries, |(key, _)| key.unwrap_or(&Value::None))?;
                }
                self.container(["{", "}"], entries, depth)
            }
            _ if let Some(text) = value.as_text() => self.string(&text),
            _ => json_scalar(value).map(|text| self.out.push_str(&text)),
        }
    }

    fn container(
        &mut self,
        [open, close]: [&str; 2],
        entries: Vec<(Option<&Value>, &Value)>,
        depth: usize,
    ) -> Outcome<()> {
        self.out.push_str(open);
        for (i, &(key, value)) in entries.iter().enumerate() {
            self.out.push_str(if i == 0 { "" } else { &self.style.item_separator });
            self.new_line(depth + 1)?;
            if let Some(key) = key {
                let as_scalar = || json_scalar(key).map(|key| Text::owned(&key, Source::default()));
                self.string(&key.as_text().map_or_else(as_scalar, Ok)?)?;
                self.out.push_str(&self.style.key_separator);
            }
            self.value(value, depth + 1)?;
        }
        if !entries.is_empty() {
            self.new_line(depth)?;
        }
        self.out.push_str(close);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) -> Outcome<()> {
        let width = self.style.indent.as_ref().map_or(0, String::len);
        self.budget.fits(self.out.size() + width * depth)?;
        if let Some(indent) = &self.style.indent {
            self.out.push_str("\n");
            self.out.push_str(&indent.repeat(depth));
        }
        Ok(())
    }

    fn string(&mut self, text: &Text) -> Outcome<()> {
        let (out, ensure_ascii) = (&mut self.out, self.style.ensure_ascii);
        let needs_escape = |c| matches!(c, ..' ' | '"' | '\\') || ensure_ascii && c > '~';
        out.push_str("\"");
        text.visit(|mut rest, origin| {
            while let Some((at, c)) = rest.char_indices().find(|&(_, c)| needs_escape(c)) {
                out.push(&rest[..at], origin);
                match c {
                    '"' => out.push("\\\"", origin),
                    '\\' => out.push("\\\\", origin),
                    '\n' => out.push("\\n", origin),
                    '\r' => out.push("\\r", origin),
                    '\t' => out.push("\\t", origin),
                    '\x08' => out.push("\\b", origin),
                    '\x0c' => out.push("\\f", origin),
                    _ => {
                        for unit in c.encode_utf16(&mut [0; 2]) {
                            out.push(&format!("\\u{unit:04x}"), origin);
                        }
                    }
                }
                rest = &rest[at + c.len_utf8()..];
            }
            out.push(rest, origin);
        });
        out.push_str("\"");
        self.budget.fits(out.size())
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
pub(super) fn sort_by<'a, T>(items: &mut [T], key: impl Fn(&T) -> &Value<'a>) -> Outcome<()> {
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
