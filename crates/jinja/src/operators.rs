//! Python's operators.

use std::cmp::Ordering;

use minijinja::machinery::ast::{BinOpKind, CompareOpKind};

use crate::arguments::as_count;
use crate::origin::{Text, Tracked};
use crate::print::to_text;
use crate::value::Kind;
use crate::{Budget, Fault, Outcome, Value, interpolate, strings};

pub(crate) fn binary<'a>(
    operator: BinOpKind,
    left: Value<'a>,
    right: Value<'a>,
    budget: &Budget,
) -> Outcome<Value<'a>> {
    let comparison = match operator {
        BinOpKind::ScAnd | BinOpKind::ScOr => return Ok(right),
        BinOpKind::Add => return add(left, right, budget),
        BinOpKind::Concat => {
            return join(to_text(left, budget)?, &to_text(right, budget)?, budget).map(Value::Str);
        }
        BinOpKind::Eq => CompareOpKind::Eq,
        BinOpKind::Ne => CompareOpKind::Ne,
        BinOpKind::Lt => CompareOpKind::Lt,
        BinOpKind::Lte => CompareOpKind::Lte,
        BinOpKind::Gt => CompareOpKind::Gt,
        BinOpKind::Gte => CompareOpKind::Gte,
        BinOpKind::In => CompareOpKind::In,
        _ => return multiplicative(operator, &left, &right, budget),
    };
    compare(comparison, &left, &right, budget).map(Value::Bool)
}

fn join<'a>(left: Text<'a>, right: &Text<'a>, budget: &Budget) -> Outcome<Text<'a>> {
    budget.build(left.size() + right.size())?;
    Ok(left.joined(right))
}

pub(crate) fn add<'a>(left: Value<'a>, right: Value<'a>, budget: &Budget) -> Outcome<Value<'a>> {
    match (left, right) {
        (Value::Str(left), Value::Str(right)) => join(left, &right, budget).map(Value::Str),
        (left, right) if left.as_str().is_some() && right.as_str().is_some() => {
            let left = strings::escape_html(left, budget)?;
            Ok(strings::markup(&join(left, &strings::escape_html(right, budget)?, budget)?))
        }
        (Value::Sequence(left), Value::Sequence(right))
            if left.kind == right.kind && matches!(left.kind, Kind::List | Kind::Tuple) =>
        {
            // Only the length is charged, because the items themselves are shared and not copied.
            budget.build_list(left.items.len() + right.items.len())?;
            Value::sequence(left.kind, [left.items.as_slice(), &right.items].concat())
        }
        (left, right) => arithmetic(BinOpKind::Add, &left, &right),
    }
}

fn multiplicative<'a>(
    operator: BinOpKind,
    left: &Value<'a>,
    right: &Value<'a>,
    budget: &Budget,
) -> Outcome<Value<'a>> {
    let is_repeatable = |value: &Value| matches!(value, Value::Str(_) | Value::Sequence(_));
    match operator {
        BinOpKind::Rem if left.as_str().is_some() => interpolate::percent(left, right, budget),
        BinOpKind::Mul if is_repeatable(left) => repeat(left, right.need_int()?, budget),
        BinOpKind::Mul if is_repeatable(right) => repeat(right, left.need_int()?, budget),
        _ => arithmetic(operator, left, right),
    }
}

fn repeat<'a>(value: &Value<'a>, times: i128, budget: &Budget) -> Outcome<Value<'a>> {
    let times = if value.is_true() { as_count(times) } else { 0 };
    match value {
        Value::Sequence(all) if matches!(all.kind, Kind::List | Kind::Tuple) => {
            let len = all.items.len().saturating_mul(times);
            budget.build_list(len)?;
            Value::sequence(all.kind, all.items.iter().cycle().take(len).cloned().collect())
        }
        _ => {
            let text = value.need_text()?;
            budget.build(text.size().saturating_mul(times))?;
            budget.steps(times)?;
            let mut repeated = Tracked::default();
            (0..times).for_each(|_| repeated.append(&text));
            Ok(value.keep_markup(repeated.into()))
        }
    }
}

fn arithmetic<'a>(operator: BinOpKind, left: &Value, right: &Value) -> Outcome<Value<'a>> {
    let (Some(x), Some(y)) = (left.as_float(), right.as_float()) else {
        let (left, right) = (left.description(), right.description());
        return Err(Fault::failed(format!("cannot combine {left} with {right}")));
    };
    if y == 0.0 && matches!(operator, BinOpKind::Div | BinOpKind::FloorDiv | BinOpKind::Rem) {
        return Err(Fault::failed("division by zero"));
    }
    if let (Some(a), Some(b)) = (left.as_int(), right.as_int())
        && !matches!((operator, b), (BinOpKind::Div, _) | (BinOpKind::Pow, ..0))
    {
        // Python rounds quotients down, so a remainder has the sign of the divisor.
        let rest =
            || a.checked_rem(b).map(|r| if r != 0 && (r < 0) != (b < 0) { r + b } else { r });
        let whole = match operator {
            BinOpKind::Add => a.checked_add(b),
            BinOpKind::Sub => a.checked_sub(b),
            BinOpKind::Mul => a.checked_mul(b),
            BinOpKind::Rem => rest(),
            BinOpKind::FloorDiv => rest().and_then(|rest| a.checked_sub(rest)?.checked_div(b)),
            _ => u32::try_from(b).ok().and_then(|b| a.checked_pow(b)),
        };
        return whole.map(Value::int).ok_or_else(|| Fault::limit("128 bits in one integer"));
    }
    if matches!(operator, BinOpKind::Pow) && !x.powf(y).is_finite() {
        return Err(Fault::unsupported("a power that is not a real number"));
    }
    let rest = if x % y != 0.0 && (x < 0.0) != (y < 0.0) { x % y + y } else { (x % y).copysign(y) };
    Ok(Value::Float(match operator {
        BinOpKind::Add => x + y,
        BinOpKind::Sub => x - y,
        BinOpKind::Mul => x * y,
        BinOpKind::Div => x / y,
        BinOpKind::Rem => rest,
        BinOpKind::FloorDiv => ((x - rest) / y).round().copysign(x / y),
        _ => x.powf(y),
    }))
}

pub(crate) fn negate<'a>(value: &Value) -> Outcome<Value<'a>> {
    arithmetic(BinOpKind::Mul, value, &Value::int(-1))
}

pub(crate) fn order<'a>(left: &Value<'a>, right: &Value<'a>) -> Outcome<Ordering> {
    left.order(right).ok_or_else(|| {
        Fault::failed(format!("cannot compare {} with {}", left.description(), right.description()))
    })
}

pub(crate) fn compare<'a>(
    operator: CompareOpKind,
    left: &Value<'a>,
    right: &Value<'a>,
    budget: &Budget,
) -> Outcome<bool> {
    budget.read(left.size().min(right.size()))?;
    let is_view = |value: &Value| matches!(value, Value::Sequence(all) if all.kind == Kind::View);
    if is_view(left) && is_view(right) {
        return Err(Fault::unsupported("comparing two views of dicts"));
    }
    Ok(match operator {
        CompareOpKind::Eq => left.equals(right),
        CompareOpKind::Ne => !left.equals(right),
        CompareOpKind::Lt => order(left, right)?.is_lt(),
        CompareOpKind::Lte => order(left, right)?.is_le(),
        CompareOpKind::Gt => order(left, right)?.is_gt(),
        CompareOpKind::Gte => order(left, right)?.is_ge(),
        CompareOpKind::In => contains(right, left, budget)?,
        CompareOpKind::NotIn => !contains(right, left, budget)?,
    })
}

fn contains<'a>(whole: &Value<'a>, part: &Value<'a>, budget: &Budget) -> Outcome<bool> {
    if let Some(text) = whole.as_str() {
        budget.read(text.len())?;
        return Ok(text.contains(part.as_str().ok_or_else(|| part.is_not("a string"))?));
    }
    let pay = |len: usize| budget.read(len.saturating_mul(part.size().max(4)).min(whole.size()));
    match whole {
        Value::Dict(dict) => {
            part.need_hashable()?;
            pay(dict.entries.len()).map(|()| dict.get(part).is_some())
        }
        _ => {
            let all = whole.iterate(budget)?;
            pay(all.items.len()).map(|()| all.items.iter().any(|item| item.equals(part)))
        }
    }
}

/// `of[start:stop:step]`.
pub(crate) fn slice<'a>(
    of: &Value<'a>,
    bounds: [&Value<'a>; 3],
    budget: &Budget,
) -> Outcome<Value<'a>> {
    let bound = |value: &Value| match value {
        Value::None => Ok(None),
        _ => value.need_int().map(|n| Some(n.clamp(i64::MIN.into(), i64::MAX.into()))),
    };
    let (start, stop, step) = (bound(bounds[0])?, bound(bounds[1])?, bound(bounds[2])?);
    let step = step.unwrap_or(1);
    if step == 0 {
        return Err(Fault::failed("a slice cannot have a step of zero"));
    }
    budget.read(of.as_str().map_or(0, str::len))?;
    let len = of.len().unwrap_or(0) as i128;
    let (low, high) = if step > 0 { (0, len) } else { (-1, len - 1) };
    let resolve_index = |n: i128| (if n < 0 { n + len } else { n }).clamp(low, high);
    let start = start.map_or(if step > 0 { low } else { high }, resolve_index);
    let stop = stop.map_or(if step > 0 { high } else { low }, resolve_index);
    let count = as_count((stop - start + step - step.signum()) / step);
    let picked = |items: &[Value<'a>]| -> Outcome<Vec<_>> {
        budget.build_list(count)?;
        Ok((0..count).map(|i| items[(start + i as i128 * step) as usize].clone()).collect())
    };
    match of {
        Value::Sequence(all) if !matches!(all.kind, Kind::View | Kind::Generator) => {
            Value::sequence(all.kind, picked(&all.items)?)
        }
        _ => {
            let text = of.as_text().ok_or_else(|| of.is_not("a list or string to slice"))?;
            budget.read(text.size())?;
            if step != 1 {
                let chars = picked(&of.iterate(budget)?.items)?;
                return Ok(of.keep_markup(strings::join(&"".into(), &chars, budget)?));
            }
            let offset = |n| strings::offset_of_char(text.as_str(), n);
            Ok(of.keep_markup(
                text.slice(offset(start as usize)..offset(start as usize + count)).into(),
            ))
        }
    }
}
