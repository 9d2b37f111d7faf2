//! The plain forms of `"%s" % x` and `"{}".format(x)`. Any other form is refused.

use trainio_core::display::excerpt;

use crate::arguments::{Arguments, required};
use crate::origin::{ChatPlace, Text, Tracked};
use crate::print::{to_repr, to_text};
use crate::value::Kind;
use crate::{Budget, Fault, Outcome, Value};

/// Copies `format` and fills in its fields, each of which starts at one of `signs`. `field` gets
/// the text from the sign on, and returns the replacement and the text after the field.
fn fill<'a, 'f>(
    format: &'f Text<'a>,
    signs: &[char],
    budget: &Budget,
    mut field: impl FnMut(&'f str) -> Outcome<Option<(Text<'a>, &'f str)>>,
) -> Outcome<Value<'a>> {
    budget.read(format.size())?;
    let (mut filled, mut rest) = (Tracked::default(), format.as_str());
    while let Some(at) = rest.find(signs) {
        let (before, from_sign) = rest.split_at(at);
        filled.append(&format.piece(before));
        let is_doubled = from_sign[1..].starts_with(&from_sign[..1]);
        let (text, after) = match is_doubled {
            true => (format.piece(&from_sign[..1]), &from_sign[2..]),
            false => field(from_sign)?.ok_or_else(|| {
                Fault::unsupported(format_args!("the format `{}`", excerpt(from_sign)))
            })?,
        };
        budget.read(64 + text.size())?;
        filled.append(&text);
        budget.fits(filled.size())?;
        rest = after;
    }
    filled.append(&format.piece(rest));
    Ok(filled.into())
}

fn convert<'a>(value: Value<'a>, conversion: &str, budget: &Budget) -> Outcome<Option<Text<'a>>> {
    let decimals = match conversion {
        "" | "s" => return to_text(value, budget).map(Some),
        "r" => return to_repr(&value, budget).map(Some),
        "d" if matches!(value, Value::Int(_)) => return to_text(value, budget).map(Some),
        "f" => Some(6),
        _ => conversion.strip_prefix('.').and_then(|c| c.strip_suffix('f')?.parse::<u8>().ok()),
    };
    let number = value.as_float().filter(|number| number.is_finite());
    let text = decimals.zip(number).map(|(places, x)| format!("{x:.*}", usize::from(places)));
    Ok(text.map(|text| Text::owned(&text, ChatPlace::default())))
}

pub(crate) fn percent<'a>(
    format: &Value<'a>,
    operand: &Value<'a>,
    budget: &Budget,
) -> Outcome<Value<'a>> {
    let format = &match format {
        Value::Markup(_) => return Err(Fault::unsupported("a format that is marked `safe`")),
        _ => to_text(format.clone(), budget)?,
    };
    let mut values = match operand {
        Value::Sequence(all) if all.kind == Kind::Tuple => all.items.iter(),
        one => std::slice::from_ref(one).iter(),
    };
    let filled = fill(format, &['%'], budget, |field| {
        let (value, rest) = match (field[1..].strip_prefix('('), operand) {
            (Some(keyed), Value::Dict(dict)) if let Some((key, rest)) = keyed.split_once(')') => {
                budget.steps(dict.entries.len())?;
                (dict.field(key), rest)
            }
            _ => (values.next(), &field[1..]),
        };
        let Some(last) = rest.find(|c: char| c.is_ascii_alphabetic()) else { return Ok(None) };
        let text = convert(required(value.cloned())?, &rest[..=last], budget)?;
        Ok(text.map(|text| (text, &rest[last + 1..])))
    })?;
    // Python treats any operand that can be indexed as a mapping, and lets a mapping go unused.
    let is_mapping = match operand {
        Value::Sequence(all) => matches!(all.kind, Kind::List | Kind::Range),
        _ => matches!(operand, Value::Dict(_) | Value::Undefined),
    };
    if values.next().is_some() && !is_mapping {
        return Err(Fault::failed("a format has more values than fields"));
    }
    Ok(filled)
}

pub(crate) fn braces<'a>(
    format: &Text<'a>,
    arguments: &Arguments<'a>,
    budget: &Budget,
) -> Outcome<Value<'a>> {
    let mut in_order = arguments.positional.iter();
    fill(format, &['{', '}'], budget, |field| {
        let Some((inside, rest)) = field.strip_prefix('{').and_then(|f| f.split_once('}')) else {
            return Err(Fault::failed("a format has an unmatched brace"));
        };
        let (name, conversion) = inside.split_once([':', '!']).unwrap_or((inside, ""));
        budget.steps(arguments.named.len())?;
        let value = match name.parse::<usize>() {
            _ if name.is_empty() => in_order.next(),
            _ if name.contains(['.', '[']) => return Ok(None),
            Ok(position) => arguments.positional.get(position),
            Err(_) => arguments.named.iter().find(|(n, _)| n.as_str() == name).map(|(_, x)| x),
        };
        Ok(convert(required(value.cloned())?, conversion, budget)?.map(|text| (text, rest)))
    })
}
