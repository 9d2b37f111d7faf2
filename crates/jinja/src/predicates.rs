//! Jinja's tests: what may follow `is`.

use minijinja::machinery::ast::{BinOpKind, CompareOpKind as Op};

use crate::arguments::Arguments;
use crate::operators::{binary, compare};
use crate::print::to_text;
use crate::value::Kind;
use crate::{Budget, Fault, Outcome, Value, strings};

pub(crate) type Predicate = for<'a> fn(&Value<'a>, Arguments<'a>, &Budget) -> Outcome<bool>;

macro_rules! is {
    ($pattern:pat) => {
        |value, rest, _| rest.none().map(|()| matches!(value, $pattern))
    };
}

macro_rules! compares {
    ($operator:expr) => {
        |value, arguments, budget| compare($operator, value, &arguments.single("")?, budget)
    };
}

pub(crate) fn named(name: &str) -> Option<Predicate> {
    use Value as V;
    Some(match name {
        "defined" => |value, rest, _| rest.none().map(|()| !matches!(value, V::Undefined)),
        "undefined" => is!(V::Undefined),
        "none" => is!(V::None),
        "boolean" => is!(V::Bool(_)),
        "true" => is!(V::Bool(true)),
        "false" => is!(V::Bool(false)),
        "integer" => is!(V::Int(_)),
        "float" => is!(V::Float(_)),
        "number" => is!(V::Int(_) | V::Float(_) | V::Bool(_)),
        "string" => is!(V::Str(_) | V::Markup(_)),
        "escaped" => is!(V::Markup(_)),
        "mapping" => is!(V::Dict(_)),
        "iterable" => {
            is!(V::Undefined | V::Str(_) | V::Markup(_) | V::Sequence(_) | V::Dict(_) | V::Loop(_))
        }
        "callable" => is!(V::Undefined | V::Macro(_) | V::Function(_) | V::Method | V::Loop(_)),
        "sequence" => |value, rest, _| {
            rest.none()?;
            Ok(match value {
                V::Sequence(all) => !matches!(all.kind, Kind::View | Kind::Generator),
                _ => matches!(value, V::Undefined | V::Str(_) | V::Markup(_) | V::Dict(_)),
            })
        },
        "odd" => |value, rest, budget| rest.none().and(has_remainder(value, V::int(2), 1, budget)),
        "even" => |value, rest, budget| rest.none().and(has_remainder(value, V::int(2), 0, budget)),
        "divisibleby" => |value, rest, budget| has_remainder(value, rest.single("num")?, 0, budget),
        "lower" => |x, rest, budget| rest.none().and(has_case(x, char::is_lowercase, budget)),
        "upper" => |x, rest, budget| rest.none().and(has_case(x, char::is_uppercase, budget)),
        "sameas" => |value, arguments, _| is_same(value, &arguments.single("other")?),
        "eq" | "equalto" | "==" => compares!(Op::Eq),
        "ne" | "!=" => compares!(Op::Ne),
        "lt" | "lessthan" | "<" => compares!(Op::Lt),
        "le" | "<=" => compares!(Op::Lte),
        "gt" | "greaterthan" | ">" => compares!(Op::Gt),
        "ge" | ">=" => compares!(Op::Gte),
        "in" => compares!(Op::In),
        _ => return None,
    })
}

fn has_remainder<'a>(
    value: &Value<'a>,
    divisor: Value<'a>,
    rest: i64,
    budget: &Budget,
) -> Outcome<bool> {
    Ok(binary(BinOpKind::Rem, value.clone(), divisor, budget)?.equals(&Value::int(rest)))
}

fn has_case(value: &Value, case: fn(char) -> bool, budget: &Budget) -> Outcome<bool> {
    budget.read(value.size())?;
    Ok(strings::has_only_case(to_text(value.clone(), budget)?.as_str(), case))
}

/// Jinja's `sameas`. Two values of one type are compared only if they are `None`, booleans or
/// namespaces. For other types, it depends on the Python interpreter whether equal values are the
/// same object.
fn is_same<'a>(a: &Value<'a>, b: &Value<'a>) -> Outcome<bool> {
    match a {
        _ if std::mem::discriminant(a) != std::mem::discriminant(b) => Ok(false),
        Value::None | Value::Bool(_) | Value::Namespace(_) => Ok(a.equals(b)),
        _ => Err(Fault::unsupported(format_args!("`sameas` on {}", a.description()))),
    }
}
