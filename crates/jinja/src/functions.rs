//! The global functions of transformers' Jinja environment.

use jiff::civil::Date;
use trainio_core::display::excerpt;

use crate::arguments::{Arguments, as_count, int_or, required};
use crate::machine::Machine;
use crate::origin::{ChatPlace, Text};
use crate::print::to_text;
use crate::value::Kind;
use crate::{Budget, Fault, Outcome, Value};

/// The limit of Jinja2's sandbox.
const MAX_RANGE: usize = 100_000;
/// A namespace is not freed until the render ends, so it is charged more than creating it takes.
const STEPS_PER_NAMESPACE: usize = 16;
const MAX_QUOTED_CHARS: usize = 500;

/// A global function that a template can call.
#[derive(Clone, Copy, PartialEq)]
pub enum Function {
    /// `dict(...)`.
    Dict,
    /// `namespace(...)`.
    Namespace,
    /// `raise_exception(message)`, with which a template rejects a chat.
    RaiseException,
    /// `range(...)`.
    Range,
    /// `strftime_now(format)`, which formats the date that the render was given.
    StrftimeNow,
    /// `cycler`, `joiner` or `lipsum`. These names are defined, but calling them fails.
    Unsupported,
}

impl Function {
    pub(crate) fn named(name: &str) -> Option<Self> {
        Some(match name {
            "dict" => Self::Dict,
            "namespace" => Self::Namespace,
            "raise_exception" => Self::RaiseException,
            "range" => Self::Range,
            "strftime_now" => Self::StrftimeNow,
            "cycler" | "joiner" | "lipsum" => Self::Unsupported,
            _ => return None,
        })
    }

    pub(crate) fn call<'a>(
        self,
        machine: &mut Machine<'a, '_>,
        arguments: Arguments<'a>,
    ) -> Outcome<Value<'a>> {
        let budget = machine.budget;
        match self {
            Self::Dict => Value::built_dict(pairs(arguments, budget)?, budget),
            Self::Namespace => {
                budget.steps(STEPS_PER_NAMESPACE)?;
                let namespace = machine.namespaces.len();
                machine.namespaces.push(Vec::new());
                for (name, value) in pairs(arguments, budget)? {
                    machine.set_attribute(namespace, name.need_text()?, value)?;
                }
                Ok(Value::Namespace(namespace))
            }
            Self::RaiseException => {
                let message = to_text(arguments.single("message")?, budget)?;
                let quoted = message.as_str().chars().take(MAX_QUOTED_CHARS);
                Err(Fault::failed(quoted.collect::<String>()))
            }
            Self::Range => range(arguments, budget),
            Self::StrftimeNow => {
                let format = arguments.single("format")?.need_text()?;
                budget.build(format.len().saturating_mul(16))?;
                Ok(Text::owned(&strftime(format.as_str(), machine.date)?, ChatPlace::default())
                    .into())
            }
            Self::Unsupported => Err(Fault::unsupported("`cycler`, `joiner` or `lipsum`")),
        }
    }
}

/// Formats midnight of `date`. It supports only the directives that mean the same in every C
/// library.
fn strftime(format: &str, date: Date) -> Outcome<String> {
    let unsupported = || Fault::unsupported(format_args!("the date format `{}`", excerpt(format)));
    let (mut text, mut rest) = (String::new(), format);
    while let Some(at) = rest.find('%') {
        text.push_str(&rest[..at]);
        let len = if rest[at..].starts_with("%-") { 3 } else { 2 };
        let directive = rest.get(at..at + len).ok_or_else(unsupported)?;
        match directive.as_bytes()[1..] {
            // transformers formats a `datetime` without a time zone, for which these print nothing.
            [b'z' | b'Z'] => {}
            [b'%'] => text.push('%'),
            [c] | [b'-', c] if b"aAbBdeFHIjmMpSTuwyY".contains(&c) => {
                let part = jiff::fmt::strtime::format(directive, date.at(0, 0, 0, 0));
                text.push_str(&part.map_err(|_| unsupported())?);
            }
            _ => return Err(unsupported()),
        }
        rest = &rest[at + len..];
    }
    Ok(text + rest)
}

/// The entries that Python's `dict(...)` would make of these arguments.
fn pairs<'a>(
    mut arguments: Arguments<'a>,
    budget: &Budget,
) -> Outcome<Vec<(Value<'a>, Value<'a>)>> {
    let mut pairs = Vec::new();
    match arguments.take_first() {
        Some(Value::Dict(dict)) => pairs.clone_from(&dict.entries),
        Some(other) => {
            for pair in &other.iterate(budget)?.items {
                match pair.iterate(budget)?.items.as_slice() {
                    [key, value] => pairs.push((key.clone(), value.clone())),
                    _ => return Err(pair.is_not("a pair")),
                }
            }
        }
        None => {}
    }
    pairs.extend(arguments.named.into_iter().map(|(name, value)| (name.into(), value)));
    budget.build_list(pairs.len() * 2)?;
    Ok(pairs)
}

fn range<'a>(arguments: Arguments<'a>, budget: &Budget) -> Outcome<Value<'a>> {
    let [first, second, step] = arguments.bind(["", "", ""])?;
    let (first, step) = (required(first)?.need_int()?, int_or(step, 1)?);
    let (start, stop) = match second {
        Some(second) => (first, second.need_int()?),
        None => (0, first),
    };
    if step == 0 {
        return Err(Fault::failed("a range cannot have a step of zero"));
    }
    let span = stop.saturating_sub(start).saturating_add(step - step.signum());
    let len = as_count(span.saturating_div(step));
    if len > MAX_RANGE {
        return Err(Fault::limit("100,000 numbers in one range"));
    }
    budget.build_list(len)?;
    let numbers = (0..len).map(|i| start.saturating_add(step.saturating_mul(i as i128)));
    Value::sequence(Kind::Range, numbers.map(Value::int).collect())
}
