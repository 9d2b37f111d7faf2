//! Methods of strings, dicts, lists and loops.

use crate::arguments::{Arguments, as_count, flag, int_or, required};
use crate::origin::Text;
use crate::strings::{self, Side};
use crate::value::{Dict, Kind};
use crate::{Budget, Fault, Outcome, Value, interpolate};

const STRING_METHODS: &str = "capitalize casefold center count encode endswith expandtabs find \
    format format_map index isalnum isalpha isascii isdecimal isdigit isidentifier islower \
    isnumeric isprintable isspace istitle isupper join ljust lower lstrip maketrans partition \
    removeprefix removesuffix replace rfind rindex rjust rpartition rsplit rstrip split splitlines \
    startswith strip swapcase title translate upper zfill";

/// Whether Python's sandbox offers such a method, whether or not it is implemented here.
pub(crate) fn exists(of: &Value, name: &str) -> bool {
    match of {
        Value::Dict(_) => reads_dict(name),
        Value::Str(_) | Value::Markup(_) => STRING_METHODS.split(' ').any(|known| known == name),
        Value::Sequence(all) => match all.kind {
            Kind::List => matches!(name, "count" | "index" | "copy"),
            Kind::Tuple | Kind::Range => matches!(name, "count" | "index"),
            Kind::View | Kind::Generator => false,
        },
        Value::Loop(_) => matches!(name, "cycle" | "changed"),
        _ => false,
    }
}

/// Whether a dict has such a method, whether or not the sandbox offers it.
pub(crate) fn is_of_dict(name: &str) -> bool {
    reads_dict(name) || changes_dict(name)
}

fn reads_dict(name: &str) -> bool {
    matches!(name, "items" | "keys" | "values" | "get" | "copy" | "fromkeys")
}

pub(crate) fn changes_dict(name: &str) -> bool {
    matches!(name, "clear" | "pop" | "popitem" | "setdefault" | "update")
}

pub(crate) fn call<'a>(
    of: &Value<'a>,
    name: &str,
    arguments: Arguments<'a>,
    budget: &Budget,
) -> Outcome<Value<'a>> {
    if matches!(name, "items" | "keys" | "values" | "copy") {
        arguments.none()?;
    }
    match (of, name) {
        (Value::Str(text), _) => {
            budget.read(text.size())?;
            string_method(text, name, arguments, budget)
        }
        (Value::Dict(dict), "get") => {
            let [key, default] = arguments.bind(["", ""])?;
            let key = required(key)?;
            key.need_hashable()?;
            budget.read(dict.entries.len().saturating_mul(key.size().max(2)))?;
            Ok(dict.get(&key).cloned().or(default).unwrap_or(Value::None))
        }
        (Value::Dict(dict), "items") => Value::sequence(Kind::View, items(dict, budget)?),
        (Value::Dict(dict), "keys" | "values") => {
            budget.build_list(dict.entries.len())?;
            let picked = dict.entries.iter().map(|(k, v)| if name == "keys" { k } else { v });
            Value::sequence(Kind::View, picked.cloned().collect())
        }
        (Value::Dict(_) | Value::Sequence(_), "copy") if exists(of, name) => Ok(of.clone()),
        (Value::Sequence(all), "count" | "index") if exists(of, name) => {
            budget.read(of.size())?;
            let wanted = arguments.single("")?;
            let mut found = (0..all.items.len()).filter(|&i| all.items[i].equals(&wanted));
            let answer = if name == "count" { Some(found.count()) } else { found.next() };
            answer.map(Value::int).ok_or_else(|| Fault::failed("the list has no such item"))
        }
        (Value::Loop(state), "cycle") if !arguments.positional.is_empty() => {
            Ok(arguments.positional[state.index.get() % arguments.positional.len()].clone())
        }
        _ => Err(missing(of, name)),
    }
}

fn missing(of: &Value, name: &str) -> Fault {
    if exists(of, name) || matches!(of, Value::Function(_)) {
        return Fault::unsupported(format_args!("the method `{name}` of {}", of.description()));
    }
    Fault::failed(format!("a template cannot call `{name}` on {}", of.description()))
}

pub(crate) fn items<'a>(dict: &Dict<'a>, budget: &Budget) -> Outcome<Vec<Value<'a>>> {
    budget.build_list(dict.entries.len().saturating_mul(4))?;
    let pair = |(key, value): &(Value<'a>, Value<'a>)| {
        Value::sequence(Kind::Tuple, vec![key.clone(), value.clone()])
    };
    dict.entries.iter().map(pair).collect()
}

fn string_method<'a>(
    text: &Text<'a>,
    name: &str,
    arguments: Arguments<'a>,
    budget: &Budget,
) -> Outcome<Value<'a>> {
    let string = text.as_str();
    let side = if name.starts_with('r') { Side::Right } else { Side::Left };
    let all =
        |holds: fn(char) -> bool| Value::Bool(!string.is_empty() && string.chars().all(holds));
    if name.starts_with("is") || matches!(name, "lower" | "upper" | "capitalize" | "title") {
        arguments.none()?;
    }
    Ok(match name {
        "strip" | "lstrip" | "rstrip" => {
            let [chars] = arguments.bind([""])?;
            strings::strip(text, chars, if name == "strip" { Side::Both } else { side }, budget)?
        }
        "split" | "rsplit" => {
            let [separator, max_splits] = arguments.bind(["sep", "maxsplit"])?;
            strings::split(text, separator, int_or(max_splits, -1)?, side, budget)?
        }
        "splitlines" => {
            let [keep_ends] = arguments.bind(["keepends"])?;
            Value::list(strings::lines(text, flag(keep_ends), budget)?)?
        }
        "partition" | "rpartition" => {
            let separator = arguments.single("")?.need_text()?;
            budget.read(separator.size())?;
            partition(text, &separator, side)?
        }
        "startswith" | "endswith" | "find" | "rfind" | "index" | "rindex" | "count" => {
            search(string, name, arguments, budget)?
        }
        "removeprefix" | "removesuffix" => {
            let affix = arguments.single("")?.need_text()?;
            let rest = match name {
                "removeprefix" => string.strip_prefix(affix.as_str()),
                _ => string.strip_suffix(affix.as_str()),
            };
            text.piece(rest.unwrap_or(string)).into()
        }
        "replace" => {
            let [old, new, count] = arguments.bind(["", "", ""])?;
            let (old, new) = (required(old)?.need_text()?, required(new)?.need_text()?);
            strings::replace(text, [&old, &new], int_or(count, -1)?, budget)?
        }
        "join" => {
            let pieces = arguments.single("")?.iterate(budget)?;
            pieces.items.iter().try_for_each(|piece| piece.need_text().map(drop))?;
            strings::join(text, &pieces.items, budget)?
        }
        "ljust" | "rjust" | "center" => {
            let [width, fill] = arguments.bind(["", ""])?;
            let (width, fill) = (required(width)?.need_int()?, fill.unwrap_or(" ".into()));
            let side = match name {
                "ljust" => Side::Right,
                "rjust" => Side::Left,
                _ => Side::Both,
            };
            strings::pad(text, as_count(width), fill.need_text()?.as_str(), side, budget)?.into()
        }
        "format" => interpolate::braces(text, &arguments, budget)?,
        "lower" => text.rewrite(str::to_lowercase).into(),
        "upper" => text.rewrite(str::to_uppercase).into(),
        "capitalize" => strings::capitalize_words(text, |_| false)?,
        "title" => strings::capitalize_words(text, |c| !strings::is_cased(c))?,
        "isspace" => all(strings::is_space),
        "isalpha" if string.is_ascii() => all(char::is_alphabetic),
        "isalnum" if string.is_ascii() => all(char::is_alphanumeric),
        "isdigit" | "isdecimal" | "isnumeric" if string.is_ascii() => all(|c| c.is_ascii_digit()),
        "isascii" => Value::Bool(string.is_ascii()),
        "islower" => Value::Bool(strings::has_only_case(string, char::is_lowercase)),
        "isupper" => Value::Bool(strings::has_only_case(string, char::is_uppercase)),
        _ => return Err(missing(&text.clone().into(), name)),
    })
}

fn partition<'a>(text: &Text<'a>, separator: &Text, side: Side) -> Outcome<Value<'a>> {
    let (string, len) = (text.as_str(), separator.len());
    let (start, end) = match side {
        _ if len == 0 => return Err(Fault::failed("cannot split at an empty separator")),
        Side::Left => {
            string.find(separator.as_str()).map_or((text.len(), text.len()), |at| (at, at + len))
        }
        _ => string.rfind(separator.as_str()).map_or((0, 0), |at| (at, at + len)),
    };
    let pieces = [0..start, start..end, end..text.len()];
    Value::sequence(Kind::Tuple, pieces.map(|range| text.slice(range).into()).into())
}

/// The methods that look for a substring between optional `start` and `end`.
fn search<'a>(
    text: &str,
    name: &str,
    arguments: Arguments<'a>,
    budget: &Budget,
) -> Outcome<Value<'a>> {
    let [wanted, start, end] = arguments.bind(["", "", ""])?;
    let wanted = required(wanted)?;
    budget.read(wanted.size())?;
    let (mut window, mut skipped) = (Some(text), 0);
    if start.is_some() || end.is_some() {
        let len = text.chars().count() as i128;
        let resolve_index = |n: i128| as_count(if n < 0 { n + len } else { n });
        let (start, end) =
            (resolve_index(int_or(start, 0)?), resolve_index(int_or(end, len)?.min(len)));
        let offset = |n| strings::offset_of_char(text, n);
        (window, skipped) = ((start <= end).then(|| &text[offset(start)..offset(end)]), start);
    }
    if name.ends_with("with") {
        let choices = match &wanted {
            Value::Sequence(all) if all.kind == Kind::Tuple => all.items.as_slice(),
            one => std::slice::from_ref(one),
        };
        for choice in choices {
            let affix = choice.as_str().ok_or_else(|| choice.is_not("a string"))?;
            let has = |w: &str| {
                if name == "endswith" { w.ends_with(affix) } else { w.starts_with(affix) }
            };
            if window.is_some_and(has) {
                return Ok(Value::Bool(true));
            }
        }
        return Ok(Value::Bool(false));
    }
    let wanted = wanted.as_str().ok_or_else(|| wanted.is_not("a string"))?;
    if name == "count" {
        return Ok(Value::int(window.map_or(0, |window| window.matches(wanted).count())));
    }
    let found = window.and_then(|window| {
        let at = if name.starts_with('r') { window.rfind(wanted) } else { window.find(wanted) };
        Some(skipped + window[..at?].chars().count())
    });
    match found {
        Some(at) => Ok(Value::int(at)),
        None if name.ends_with("find") => Ok(Value::int(-1)),
        None => Err(Fault::failed("the string has no such substring")),
    }
}
