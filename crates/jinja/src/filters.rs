//! Jinja's filters, with transformers' own `tojson`.

use crate::arguments::{Arguments, as_count, flag, given, int_or, required};
use crate::machine::Machine;
use crate::origin::{Text, Tracked};
use crate::print::to_text;
use crate::sequences::{
    items_or_attributes, map, min_or_max, select, sorted, unique, with_sort_keys,
};
use crate::strings::{self, Side, is_space};
use crate::value::Kind;
use crate::{Budget, Fault, JsonStyle, Outcome, Value};
use crate::{interpolate, methods, operators, to_json};

pub(crate) type Filter =
    for<'a, 'b> fn(&Machine<'a, 'b>, Value<'a>, Arguments<'a>) -> Outcome<Value<'a>>;

/// A filter that takes no arguments.
macro_rules! plain {
    (|$machine:pat_param, $value:ident| $result:expr) => {
        |$machine, $value, arguments| arguments.none().and_then(|()| $result)
    };
}

pub(crate) fn named(name: &str) -> Option<Filter> {
    Some(match name {
        "default" | "d" => |_, value, arguments| {
            let [default, if_false] = arguments.bind(["default_value", "boolean"])?;
            let is_missing =
                matches!(value, Value::Undefined) || flag(if_false) && !value.is_true();
            Ok(if is_missing { default.unwrap_or("".into()) } else { value })
        },
        "length" | "count" => plain!(|m, value| length(m, &value)),
        "string" => plain!(|m, value| edited(m, value, |text| Ok(text.into()))),
        "safe" => plain!(|m, value| Ok(strings::markup(&text(m, value)?))),
        "escape" | "e" => plain!(|m, x| Ok(strings::markup(&strings::escape_html(x, m.budget)?))),
        "trim" => |m, value, arguments| {
            let [chars] = arguments.bind(["chars"])?;
            edited(m, value, |text| strings::strip(&text, chars, Side::Both, m.budget))
        },
        "lower" => plain!(|m, x| edited(m, x, |text| Ok(text.rewrite(str::to_lowercase).into()))),
        "upper" => plain!(|m, x| edited(m, x, |text| Ok(text.rewrite(str::to_uppercase).into()))),
        "capitalize" => plain!(|m, x| edited(m, x, |x| strings::capitalize_words(&x, |_| false))),
        "title" => plain!(|m, x| strings::capitalize_words(&text(m, x)?, starts_title_word)),
        "center" => |m, value, arguments| {
            let [width] = arguments.bind(["width"])?;
            let width = as_count(width.map_or(Ok(80), |width| width.need_int())?);
            edited(m, value, |x| strings::pad(&x, width, " ", Side::Both, m.budget).map(Value::Str))
        },
        "tojson" => tojson,
        "replace" => |m, value, arguments| {
            let [old, new, count] = arguments.bind(["old", "new", "count"])?;
            let (old, new) = (text(m, required(old)?)?, text(m, required(new)?)?);
            strings::replace(&text(m, value)?, [&old, &new], int_or(count, -1)?, m.budget)
        },
        "format" => |m, value, Arguments { positional, named }| {
            let operand = match named.is_empty() {
                true => Value::sequence(Kind::Tuple, positional)?,
                false if !positional.is_empty() => {
                    return Err(Fault::failed(
                        "a format takes values by position or by name, not both",
                    ));
                }
                false => {
                    Value::dict(named.into_iter().map(|(k, v)| (k.into(), v)).collect(), None)?
                }
            };
            interpolate::percent(&value, &operand, m.budget)
        },
        "indent" => indent,
        "join" => |m, value, arguments| {
            let [separator, attribute] = arguments.bind(["d", "attribute"])?;
            let separator = text(m, separator.unwrap_or_default())?;
            strings::join(&separator, &items_or_attributes(m, &value, attribute)?, m.budget)
        },
        "list" => plain!(|m, value| Value::list(items_or_attributes(m, &value, None)?)),
        "first" => {
            plain!(|m, x| Ok(x.iterate(m.budget)?.items.first().cloned().unwrap_or_default()))
        }
        "last" => plain!(|m, value| last(m, &value)),
        "reverse" => plain!(|m, value| reverse(m, &value)),
        "items" => plain!(|m, value| items(m, &value)),
        "map" => map,
        "select" => |m, value, arguments| select(m, value, arguments, false, true),
        "reject" => |m, value, arguments| select(m, value, arguments, false, false),
        "selectattr" => |m, value, arguments| select(m, value, arguments, true, true),
        "rejectattr" => |m, value, arguments| select(m, value, arguments, true, false),
        "sort" => |m, value, arguments| {
            let [reverse, exact, by] =
                arguments.bind(["reverse", "case_sensitive", "attribute"])?;
            if by.as_ref().and_then(Value::as_str).is_some_and(|by| by.contains(',')) {
                return Err(Fault::unsupported("sorting by several attributes"));
            }
            Value::list(sorted(with_sort_keys(m, &value, by, flag(exact))?, flag(reverse))?)
        },
        "dictsort" => |m, value, arguments| {
            let [exact, by, reverse] = arguments.bind(["case_sensitive", "by", "reverse"])?;
            let Value::Dict(dict) = &value else { return Err(value.is_not("a dict")) };
            let pairs = Value::list(methods::items(dict, m.budget)?)?;
            let by = match by.as_ref().map(Value::as_str) {
                None | Some(Some("key")) => Value::int(0),
                Some(Some("value")) => Value::int(1),
                _ => return Err(Fault::failed("a dict is sorted by `key` or by `value`")),
            };
            Value::list(sorted(with_sort_keys(m, &pairs, Some(by), flag(exact))?, flag(reverse))?)
        },
        "min" => |m, value, arguments| min_or_max(m, &value, arguments, false),
        "max" => |m, value, arguments| min_or_max(m, &value, arguments, true),
        "unique" => unique,
        "sum" => |m, value, arguments| {
            let [attribute, start] = arguments.bind(["attribute", "start"])?;
            let mut terms = items_or_attributes(m, &value, attribute)?.into_iter();
            terms
                .try_fold(start.unwrap_or(Value::int(0)), |sum, x| operators::add(sum, x, m.budget))
        },
        "abs" => plain!(|_, value| abs(&value)),
        "float" => |m, value, arguments| {
            let [default] = arguments.bind(["default"])?;
            Ok(number(m, &value)?.map(Value::Float).or(default).unwrap_or(Value::Float(0.0)))
        },
        "int" => |m, value, arguments| {
            let [default] = arguments.bind(["default"])?;
            let rough = number(m, &value)?.filter(|x| !x.is_nan());
            if rough.is_some_and(|x| x.abs() >= 1e38) {
                return Err(Fault::limit("128 bits in one integer"));
            }
            let exact = value.as_int().or_else(|| value.as_str()?.trim().parse().ok());
            let whole = exact.or(rough.map(|x| x as i128));
            Ok(whole.map(Value::int).or(default).unwrap_or(Value::int(0)))
        },
        "round" => |_, value, arguments| round(value, arguments),
        _ => return None,
    })
}

fn text<'a>(machine: &Machine, value: Value<'a>) -> Outcome<Text<'a>> {
    machine.budget.read(value.size())?;
    to_text(value, machine.budget)
}

/// Applies `edit` to the value's text. The result is marked `safe` if the value was.
fn edited<'a>(
    machine: &Machine,
    value: Value<'a>,
    edit: impl FnOnce(Text<'a>) -> Outcome<Value<'a>>,
) -> Outcome<Value<'a>> {
    Ok(value.keep_markup(edit(text(machine, value.clone())?)?))
}

fn starts_title_word(previous: char) -> bool {
    is_space(previous) || "-({[<".contains(previous)
}

pub(crate) fn length<'a>(machine: &Machine, value: &Value) -> Outcome<Value<'a>> {
    machine.budget.read(value.as_str().map_or(0, str::len))?;
    value.len().map(Value::int).ok_or_else(|| value.is_not("something with a length"))
}

fn last<'a>(machine: &Machine, value: &Value<'a>) -> Outcome<Value<'a>> {
    if matches!(value, Value::Sequence(all) if all.kind == Kind::Generator) {
        return Err(value.is_not("a list"));
    }
    Ok(value.keep_markup(value.iterate(machine.budget)?.items.last().cloned().unwrap_or_default()))
}

fn reverse<'a>(machine: &Machine<'a, '_>, value: &Value<'a>) -> Outcome<Value<'a>> {
    let mut items = items_or_attributes(machine, value, None)?;
    items.reverse();
    match value {
        Value::Sequence(all) if all.kind == Kind::Generator => Value::list(items),
        _ if value.as_str().is_none() => Value::sequence(Kind::Generator, items),
        _ => Ok(value.keep_markup(strings::join(&"".into(), &items, machine.budget)?)),
    }
}

fn items<'a>(machine: &Machine, value: &Value<'a>) -> Outcome<Value<'a>> {
    match value {
        Value::Dict(dict) => {
            Value::sequence(Kind::Generator, methods::items(dict, machine.budget)?)
        }
        Value::Undefined => Value::sequence(Kind::Generator, Vec::new()),
        _ => Err(value.is_not("a dict")),
    }
}

fn abs<'a>(value: &Value) -> Outcome<Value<'a>> {
    match value {
        Value::Float(number) => Ok(Value::Float(number.abs())),
        _ => Ok(Value::int(value.need_int()?.saturating_abs())),
    }
}

fn number(machine: &Machine, value: &Value) -> Outcome<Option<f64>> {
    machine.budget.read(value.size())?;
    // Python also reads `1_000` and the digits of other scripts.
    let is_odd =
        |c: char| c == '_' || !c.is_ascii() && c.is_numeric() || ('\x1c'..' ').contains(&c);
    let is_numeral = |c: char| c.is_numeric() || is_space(c) || "_.+-eE".contains(c);
    match value.as_str() {
        Some(text) if text.contains(is_odd) && text.chars().all(is_numeral) => {
            Err(Fault::unsupported("reading a number that is not in plain digits"))
        }
        Some(text) => Ok(text.trim().parse().ok()),
        None if matches!(value, Value::Undefined) => Err(value.is_not("a number")),
        None => Ok(value.as_float()),
    }
}

fn round<'a>(value: Value<'a>, arguments: Arguments<'a>) -> Outcome<Value<'a>> {
    let [places, method] = arguments.bind(["precision", "method"])?;
    let places = u8::try_from(places.map_or(Ok(0), |places| places.need_int())?);
    let places = places.map_err(|_| Fault::unsupported("rounding to that precision"))?;
    let number = value.as_float().ok_or_else(|| value.is_not("a number"))?;
    let scale = 10_f64.powi(places.into());
    Ok(Value::Float(match method.as_ref().and_then(Value::as_str) {
        Some("ceil") => (number * scale).ceil() / scale + 0.0,
        Some("floor") => (number * scale).floor() / scale + 0.0,
        _ if method.as_ref().is_some_and(|method| method.as_str() != Some("common")) => {
            return Err(Fault::failed("the way to round must be `common`, `ceil` or `floor`"));
        }
        _ if let Some(whole) = value.as_int() => return Ok(Value::int(whole)),
        _ => format!("{number:.*}", usize::from(places)).parse().unwrap_or(number),
    }))
}

/// The text of one indent: that many spaces if `width` is a number, or else the string itself.
fn indentation(width: &Value, budget: &Budget) -> Outcome<String> {
    match width.as_str() {
        Some(text) => budget.read(text.len()).map(|()| text.into()),
        None => {
            let width = as_count(width.need_int()?);
            budget.build(width).map(|()| " ".repeat(width))
        }
    }
}

fn tojson<'a>(
    m: &Machine<'a, '_>,
    value: Value<'a>,
    arguments: Arguments<'a>,
) -> Outcome<Value<'a>> {
    let [ensure_ascii, indent, separators, sort_keys] =
        arguments.bind(["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let (ensure_ascii, sort_keys) = (flag(ensure_ascii), flag(sort_keys));
    let mut style = JsonStyle { ensure_ascii, sort_keys, ..JsonStyle::default() };
    if let Some(indent) = given(indent) {
        style.indent = Some(indentation(&indent, m.budget)?);
        style.item_separator = ",".into();
    }
    if let Some(separators) = given(separators) {
        m.budget.read(separators.size())?;
        let pair = separators.iterate(m.budget)?;
        let [item, key] = pair.items.as_slice() else { return Err(separators.is_not("a pair")) };
        style.item_separator = item.need_text()?.as_str().to_owned().into();
        style.key_separator = key.need_text()?.as_str().to_owned().into();
    }
    to_json(&value, &style, m.budget).map(Value::Str)
}

fn indent<'a>(
    m: &Machine<'a, '_>,
    value: Value<'a>,
    arguments: Arguments<'a>,
) -> Outcome<Value<'a>> {
    let [width, first, blank] = arguments.bind(["width", "first", "blank"])?;
    let margin = indentation(&width.unwrap_or(Value::int(4)), m.budget)?;
    let (first, blank) = (flag(first), flag(blank));
    m.budget.read(value.size())?;
    let lines = strings::lines(&value.need_text()?.joined(&"\n".into()), false, m.budget)?;
    let mut indented = Tracked::default();
    for (i, line) in lines.iter().enumerate() {
        indented.push_str(if i == 0 { "" } else { "\n" });
        if if i == 0 { first } else { blank || line.is_true() } {
            m.budget.read(margin.len())?;
            indented.push_str(&margin);
        }
        indented.append(&line.need_text()?);
        m.budget.fits(indented.size())?;
    }
    Ok(value.keep_markup(indented.into()))
}
