//! Jinja's tests: what may follow `is`.

use std::rc::Rc;

use minijinja::machinery::ast::{BinOpKind, CompareOpKind as Op};

use super::arguments::Arguments;
use super::operators::{binary, compare};
use super::print::to_text;
use super::value::Kind;
use super::{Budget, Outcome, Value, strings};

pub(super) type Predicate = for<'a> fn(&Value<'a>, Arguments<'a>, &Budget) -> Outcome<bool>;

macro_rules! is {
    ($pattern:pat) => {
        |value, _, _| Ok(matches!(value, $pattern))
    };
}

macro_rules! compares {
    ($operator:expr) => {
        |value, arguments, budget| compare($operator, value, &arguments.single("")?, budget)
    };
}

pub(super) fn named(name: &str) -> Option<Predicate> {
    use Value as V;
    Some(match name {
        "defined" => |value, _, _| Ok(!matches!(value, V::Undefined)),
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
        "sequence" => |value, _, _| {
            Ok(match value {
                V::Sequence(all) => !matches!(all.kind, Kind::View | Kind::Generator),
                _ => matches!(value, V::Undefined | V::Str(_) | V::Markup(_) | V::Dict(_)),
            })
        },
        "odd" => |value, _, budget| leaves(value, V::int(2), 1, budget),
        "even" => |value, _, budget| leaves(value, V::int(2), 0, budget),
        "divisibleby" => |value, rest, budget| leaves(value, rest.single("num")?, 0, budget),
        "lower" => |value, _, budget| has_case(value, char::is_lowercase, budget),
        "upper" => |value, _, budget| has_case(value, char::is_uppercase, budget),
        "sameas" => |value, arguments, _| Ok(is_same(value, &arguments.single("other")?)),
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

fn leaves<'a>(value: &Value<'a>, divisor: Value<'a>, rest: i64, budget: &Budget) -> Outcome<bool> {
    Ok(binary(BinOpKind::Rem, value.clone(), divisor, budget)?.equals(&Value::int(rest)))
}

fn has_case(value: &Value, case: fn(char) -> bool, budget: &Budget) -> Outcome<bool> {
    budget.read(value.size())?;
    Ok(strings::has_only_case(to_text(value.clone(), budget)?.as_str(), case))
}

fn is_same<'a>(a: &Value<'a>, b: &Value<'a>) -> bool {
    match (a, b) {
        (Value::Dict(a), Value::Dict(b)) => Rc::ptr_eq(a, b),
        (Value::Sequence(a), Value::Sequence(b)) => Rc::ptr_eq(a, b),
        (Value::Undefined, _) => false,
        _ => std::mem::discriminant(a) == std::mem::discriminant(b) && a.equals(b),
    }
}
