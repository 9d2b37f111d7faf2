//! The filters that pick, map and sort items.

use crate::arguments::{Arguments, flag, given, required};
use crate::filters::named;
use crate::machine::Machine;
use crate::print::sort_by;
use crate::value::Kind;
use crate::{Budget, Fault, Outcome, Value, predicates};

/// The items of `value`, or one attribute of each.
pub(crate) fn items_or_attributes<'a>(
    machine: &Machine<'a, '_>,
    value: &Value<'a>,
    attribute: Option<Value<'a>>,
) -> Outcome<Vec<Value<'a>>> {
    let (all, attribute) = (value.iterate(machine.budget)?, given(attribute));
    machine.budget.build_list(all.items.len())?;
    all.items.iter().map(|item| machine.look_up_path(item, attribute.as_ref())).collect()
}

pub(crate) fn map<'a>(
    m: &Machine<'a, '_>,
    value: Value<'a>,
    mut rest: Arguments<'a>,
) -> Outcome<Value<'a>> {
    let value = if value.is_true() { value } else { Value::Undefined };
    let mapped = match rest.take_first() {
        Some(name) => {
            let name = name.need_text()?;
            // `map("map", "map", ...)` would recurse once for each argument, so it is refused.
            let filter =
                named(name.as_str()).filter(|_| name.as_str() != "map").ok_or_else(|| {
                    Fault::unsupported(format_args!("mapping the filter `{}`", name.as_str()))
                })?;
            let apply = |item| {
                m.budget.build_list(1 + rest.positional.len() + rest.named.len())?;
                filter(m, item, rest.clone())
            };
            items_or_attributes(m, &value, None)?.into_iter().map(apply).collect::<Outcome<_>>()?
        }
        None => {
            let [attribute, default] = rest.bind(["attribute", "default"])?;
            let default = given(default).unwrap_or_default();
            let or_default = |x| if matches!(x, Value::Undefined) { default.clone() } else { x };
            items_or_attributes(m, &value, Some(required(attribute)?))?
                .into_iter()
                .map(or_default)
                .collect()
        }
    };
    Value::sequence(Kind::Generator, mapped)
}

pub(crate) fn select<'a>(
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
        if test(&machine.look_up_path(item, attribute.as_ref())?, rest.clone(), machine.budget)?
            == wanted
        {
            kept.push(item.clone());
        }
    }
    Value::sequence(Kind::Generator, kept)
}

type Keyed<'a> = Vec<(Value<'a>, Value<'a>)>;

/// Pairs of a sort key and its item.
pub(crate) fn with_sort_keys<'a>(
    machine: &Machine<'a, '_>,
    value: &Value<'a>,
    attribute: Option<Value<'a>>,
    case_sensitive: bool,
) -> Outcome<Keyed<'a>> {
    let items = items_or_attributes(machine, value, None)?;
    let mut keys = items_or_attributes(machine, &Value::list(items.clone())?, attribute)?;
    let num_comparisons = keys.len().max(2).ilog2() as usize;
    for key in &mut keys {
        machine.budget.read(key.size().saturating_add(16).saturating_mul(num_comparisons))?;
        if let Some(text) = key.as_text().filter(|_| !case_sensitive) {
            *key = text.rewrite(str::to_lowercase).into();
        }
    }
    Ok(keys.into_iter().zip(items).collect())
}

pub(crate) fn sorted(mut items: Keyed<'_>, reverse: bool) -> Outcome<Vec<Value<'_>>> {
    // Reversing before and after the sort keeps equal items in their order, as Python does.
    if reverse {
        items.reverse();
    }
    sort_by(&mut items, |(key, _)| key)?;
    if reverse {
        items.reverse();
    }
    Ok(items.into_iter().map(|(_, item)| item).collect())
}

pub(crate) fn min_or_max<'a>(
    machine: &Machine<'a, '_>,
    value: &Value<'a>,
    arguments: Arguments<'a>,
    largest: bool,
) -> Outcome<Value<'a>> {
    let [exact, attribute] = arguments.bind(["case_sensitive", "attribute"])?;
    let in_order = sorted(with_sort_keys(machine, value, attribute, flag(exact))?, largest)?;
    Ok(in_order.into_iter().next().unwrap_or_default())
}

pub(crate) fn unique<'a>(
    m: &Machine<'a, '_>,
    value: Value<'a>,
    arguments: Arguments<'a>,
) -> Outcome<Value<'a>> {
    let [exact, attribute] = arguments.bind(["case_sensitive", "attribute"])?;
    let mut kept: Keyed = Vec::new();
    for (key, item) in with_sort_keys(m, &value, attribute, flag(exact))? {
        key.need_hashable()?;
        m.budget.read(kept.len().saturating_mul(key.size().max(4)))?;
        if !kept.iter().any(|(seen, _)| seen.equals(&key)) {
            kept.push((key, item));
        }
    }
    Value::sequence(Kind::Generator, kept.into_iter().map(|(_, item)| item).collect())
}
