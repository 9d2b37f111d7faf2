//! Jinja's filters, with transformers' own `tojson`.

use super::arguments::{Arguments, as_count, flag, given, int_or, required};
use super::machine::Machine;
use super::print::{sort_by, to_text};
use super::strings::{self, Side, is_space};
use super::value::Kind;
use super::{Budget, Fault, JsonStyle, Outcome, Value};
use super::{interpolate, methods, operators, predicates, to_json};
use crate::origin::{Text, Tracked};

pub(super) type Filter =
    for<'a, 'b> fn(&Machine<'a, 'b>, Value<'a>, Arguments<'a>) -> Outcome<Value<'a>>;

pub(super) fn named(name: &str) -> Option<Filter> {
    Some(match name {
        "default" | "d" => |_, value, arguments| {
            let [default, if_false] = arguments.bind(["default_value", "boolean"])?;
            let is_missing =
                matches!(value, Value::Undefined) || flag(if_false) && !value.is_true();
            Ok(if is_missing { default.unwrap_or("".into()) } else { value })
        },
        "length" | "count" => |m, value, _| {
            m.budget.read(value.as_str().map_or(0, str::len))?;
            value.len().map(Value::int).ok_or_else(|| value.is_not("something with a length"))
        },
        "tojson" => tojson,
        "string" => |m, value, _| match value {
            Value::Markup(_) => Ok(value),
            _ => Ok(text(m, value)?.into()),
        },
        "safe" => |m, value, _| Ok(strings::markup(&text(m, value)?)),
        "escape" | "e" => |m, x, _| Ok(strings::markup(&strings::escape_html(x, m.budget)?)),
        "trim" => |m, value, arguments| {
            let [chars] = arguments.bind(["chars"])?;
            strings::strip(&text(m, value)?, chars, Side::Both, m.budget)
        },
        "lower" => |m, value, _| Ok(text(m, value)?.rewrite(str::to_lowercase).into()),
        "upper" => |m, value, _| Ok(text(m, value)?.rewrite(str::to_uppercase).into()),
        "capitalize" => |m, x, _| Ok(strings::capitalize_words(&text(m, x)?, |_| false).into()),
        "title" => |m, value, _| {
            let starts_word = |c| is_space(c) || "-({[<".contains(c);
            Ok(strings::capitalize_words(&text(m, value)?, starts_word).into())
        },
        "center" => |m, value, arguments| {
            let [width] = arguments.bind(["width"])?;
            let width = as_count(int_or(width, 80)?);
            strings::pad(&text(m, value)?, width, " ", Side::Both, m.budget).map(Value::Str)
        },
        "replace" => |m, value, arguments| {
            let [old, new, count] = arguments.bind(["old", "new", "count"])?;
            let (old, new) = (text(m, required(old)?)?, text(m, required(new)?)?);
            strings::replace(&text(m, value)?, [&old, &new], int_or(count, -1)?, m.budget)
        },
        "format" => |m, value, Arguments { positional, named }| {
            let operand = match named.is_empty() {
                true => Value::sequence(Kind::Tuple, positional)?,
                false => {
                    Value::dict(named.into_iter().map(|(k, v)| (k.into(), v)).collect(), None)?
                }
            };
            interpolate::percent(&text(m, value)?, &operand, m.budget)
        },
        "indent" => indent,
        "join" => |m, value, arguments| {
            let [separator, attribute] = arguments.bind(["d", "attribute"])?;
            let separator = text(m, separator.unwrap_or_default())?;
            strings::join(&separator, &picked(m, &value, attribute)?, m.budget)
        },
        "list" => |m, value, _| Value::list(picked(m, &value, None)?),
        "first" => |m, x, _| Ok(x.iterate(m.budget)?.items.first().cloned().unwrap_or_default()),
        "last" => |m, x, _| Ok(x.iterate(m.budget)?.items.last().cloned().unwrap_or_default()),
        "reverse" => |m, value, _| {
            let mut items = picked(m, &value, None)?;
            items.reverse();
            match &value {
                Value::Str(_) => strings::join(&"".into(), &items, m.budget),
                Value::Sequence(all) if all.kind == Kind::Generator => Value::list(items),
                _ => Value::sequence(Kind::Generator, items),
            }
        },
        "items" => |m, value, _| match &value {
            Value::Dict(dict) => Value::sequence(Kind::Generator, methods::items(dict, m.budget)?),
            Value::Undefined => Value::sequence(Kind::Generator, Vec::new()),
            _ => Err(value.is_not("a dict")),
        },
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
            Value::list(sorted(keyed(m, &value, by, flag(exact))?, flag(reverse))?)
        },
        "dictsort" => |m, value, arguments| {
            let [exact, by, reverse] = arguments.bind(["case_sensitive", "by", "reverse"])?;
            let Value::Dict(dict) = &value else { return Err(value.is_not("a dict")) };
            let pairs = Value::list(methods::items(dict, m.budget)?)?;
            let by = Value::int(u8::from(by.as_ref().and_then(Value::as_str) == Some("value")));
            Value::list(sorted(keyed(m, &pairs, Some(by), flag(exact))?, flag(reverse))?)
        },
        "min" => |m, value, arguments| extreme(m, &value, arguments, false),
        "max" => |m, value, arguments| extreme(m, &value, arguments, true),
        "unique" => unique,
        "sum" => |m, value, arguments| {
            let [attribute, start] = arguments.bind(["attribute", "start"])?;
            let mut terms = picked(m, &value, attribute)?.into_iter();
            terms
                .try_fold(start.unwrap_or(Value::int(0)), |sum, x| operators::add(sum, x, m.budget))
        },
        "abs" => |_, value, _| match operators::order(&value, &Value::int(0))?.is_lt() {
            true => operators::negate(&value),
            false => Ok(value),
        },
        "float" => |m, value, arguments| {
            let [default] = arguments.bind(["default"])?;
            Ok(number(m, &value)?.map(Value::Float).or(default).unwrap_or(Value::Float(0.0)))
        },
        "int" => |m, value, arguments| {
            let [default] = arguments.bind(["default"])?;
            let cut = number(m, &value)?.filter(|x| x.abs() < 1e38).map(|x| x as i128);
            let exact = value.as_int().or_else(|| value.as_str()?.trim().parse().ok());
            Ok(exact.or(cut).map(Value::int).or(default).unwrap_or(Value::int(0)))
        },
        "round" => |_, value, arguments| round(value, arguments),
        _ => return None,
    })
}

fn text<'a>(machine: &Machine, value: Value<'a>) -> Outcome<Text<'a>> {
    machine.budget.read(value.size())?;
    to_text(value, machine.budget)
}

fn number(machine: &Machine, value: &Value) -> Outcome<Option<f64>> {
    machine.budget.read(value.size())?;
    match value {
        Value::Undefined => Err(value.is_not("a number")),
        _ => Ok(value.as_float().or_else(|| value.as_str()?.trim().parse().ok())),
    }
}

fn round<'a>(value: Value<'a>, arguments: Arguments<'a>) -> Outcome<Value<'a>> {
    let [places, method] = arguments.bind(["precision", "method"])?;
    let places = u8::try_from(int_or(places, 0)?);
    let places = places.map_err(|_| Fault::unsupported("rounding to that precision"))?;
    let number = value.as_float().ok_or_else(|| value.is_not("a number"))?;
    let scale = 10_f64.powi(places.into());
    Ok(Value::Float(match method.as_ref().and_then(Value::as_str) {
        Some("ceil") => (number * scale).ceil() / scale,
        Some("floor") => (number * scale).floor() / scale,
        _ if value.as_int().is_some() => return Ok(value),
        _ => format!("{number:.*}", usize::from(places)).parse().unwrap_or(number),
    }))
}

/// A width as spaces, or a string as itself.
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
        style.item_separator = item.need_text()?.as_str().into();
        style.key_separator = key.need_text()?.as_str().into();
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
    Ok(indented.into())
}

/// The items of `value`, or one attribute of each.
fn picked<'a>(
    machine: &Machine<'a, '_>,
    value: &Value<'a>,
    attribute: Option<Value<'a>>,
) -> Outcome<Vec<Value<'a>>> {
    let (all, attribute) = (value.iterate(machine.budget)?, given(attribute));
    machine.budget.build_list(all.items.len())?;
    all.items.iter().map(|item| machine.follow(item, attribute.as_ref())).collect()
}

fn map<'a>(m: &Machine<'a, '_>, value: Value<'a>, mut rest: Arguments<'a>) -> Outcome<Value<'a>> {
    let value = if value.is_true() { value } else { Value::Undefined };
    let mapped = match rest.take_first() {
        Some(name) => {
            let name = name.need_text()?;
            // `map` of `map` would recurse as deeply as its arguments are many.
            let filter =
                named(name.as_str()).filter(|_| name.as_str() != "map").ok_or_else(|| {
                    Fault::unsupported(format_args!("mapping the filter `{}`", name.as_str()))
                })?;
            let apply = |item| {
                m.budget.build_list(1 + rest.positional.len() + rest.named.len())?;
                filter(m, item, rest.clone())
            };
            picked(m, &value, None)?.into_iter().map(apply).collect::<Outcome<_>>()?
        }
        None => {
            let [attribute, default] = rest.bind(["attribute", "default"])?;
            let default = given(default).unwrap_or_default();
            let or_default = |x| if matches!(x, Value::Undefined) { default.clone() } else { x };
            picked(m, &value, Some(required(attribute)?))?.into_iter().map(or_default).collect()
        }
    };
    Value::sequence(Kind::Generator, mapped)
}

fn select<'a>(
    machine: &Machine<'a, '_>,
    value: Value<'a>,
    mut rest: Arguments<'a>,
    by_attribute: bool,
    wanted: bool,
) -> Outcome<Value<'a>> {
    let value = if value.is_true() { value } else { Value::Undefined };
    let attribute = by_attribute.then(|| required(rest.take_first())).transpose()?;
    let test = match rest.take_first().map(|name| name.need_text()).transpose()? {
        Some(name) => predicates::named(name.as_str())
            .ok_or_else(|| Fault::unsupported(format_args!("the test `{}`", name.as_str())))?,
        None => |value: &Value, _: Arguments, _: &Budget| Ok(value.is_true()),
    };
    let mut kept = Vec::new();
    for item in &value.iterate(machine.budget)?.items {
        machine.budget.build_list(1 + rest.positional.len() + rest.named.len())?;
        if test(&machine.follow(item, attribute.as_ref())?, rest.clone(), machine.budget)? == wanted
        {
            kept.push(item.clone());
        }
    }
    Value::sequence(Kind::Generator, kept)
}

type Keyed<'a> = Vec<(Value<'a>, Value<'a>)>;

/// Each item after the key that it is compared by.
fn keyed<'a>(
    machine: &Machine<'a, '_>,
    value: &Value<'a>,
    attribute: Option<Value<'a>>,
    case_sensitive: bool,
) -> Outcome<Keyed<'a>> {
    let mut keys = picked(machine, value, attribute)?;
    let num_comparisons = keys.len().max(2).ilog2() as usize;
    for key in &mut keys {
        machine.budget.read(key.size().saturating_add(16).saturating_mul(num_comparisons))?;
        if let Some(text) = key.as_text().filter(|_| !case_sensitive) {
            *key = text.rewrite(str::to_lowercase).into();
        }
    }
    Ok(keys.into_iter().zip(picked(machine, value, None)?).collect())
}

fn sorted(mut items: Keyed<'_>, reverse: bool) -> Outcome<Vec<Value<'_>>> {
    // Reversing on both sides keeps equal items in their order, as Python does.
    if reverse {
        items.reverse();
    }
    sort_by(&mut items, |(key, _)| key)?;
    if reverse {
        items.reverse();
    }
    Ok(items.into_iter().map(|(_, item)| item).collect())
}

fn extreme<'a>(
    machine: &Machine<'a, '_>,
    value: &Value<'a>,
    arguments: Arguments<'a>,
    largest: bool,
) -> Outcome<Value<'a>> {
    let [exact, attribute] = arguments.bind(["case_sensitive", "attribute"])?;
    let in_order = sorted(keyed(machine, value, attribute, flag(exact))?, largest)?;
    Ok(in_order.into_iter().next().unwrap_or_default())
}

fn unique<'a>(
    m: &Machine<'a, '_>,
    value: Value<'a>,
    arguments: Arguments<'a>,
) -> Outcome<Value<'a>> {
    let [exact, attribute] = arguments.bind(["case_sensitive", "attribute"])?;
    let mut kept: Keyed = Vec::new();
    for (key, item) in keyed(m, &value, attribute, flag(exact))? {
        m.budget.read(kept.len().saturating_mul(key.size().max(4)))?;
        if !kept.iter().any(|(seen, _)| seen.equals(&key)) {
            kept.push((key, item));
        }
    }
    Value::sequence(Kind::Generator, kept.into_iter().map(|(_, item)| item).collect())
}
