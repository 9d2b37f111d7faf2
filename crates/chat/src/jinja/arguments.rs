//! The evaluated arguments of a call.

use super::{Fault, Outcome, Value};
use crate::origin::Text;

#[derive(Clone, Default)]
pub(super) struct Arguments<'a> {
    pub positional: Vec<Value<'a>>,
    pub named: Vec<(Text<'a>, Value<'a>)>,
}

impl<'a> Arguments<'a> {
    /// Matches the arguments to parameters, as Python does.
    pub fn bind<const N: usize>(self, names: [&str; N]) -> Outcome<[Option<Value<'a>>; N]> {
        if self.positional.len() > N {
            return Err(too_many());
        }
        let mut positional = self.positional.into_iter();
        let mut bound = names.map(|_| positional.next());
        for (name, value) in self.named {
            match names.iter().position(|&known| known == name.as_str()) {
                Some(i) if bound[i].is_none() => bound[i] = Some(value),
                _ => return Err(unexpected(&name)),
            }
        }
        Ok(bound)
    }

    /// Makes sure that there is none.
    pub fn none(&self) -> Outcome<()> {
        match self.positional.is_empty() && self.named.is_empty() {
            true => Ok(()),
            false => Err(too_many()),
        }
    }

    /// The only argument.
    pub fn single(self, name: &str) -> Outcome<Value<'a>> {
        let [value] = self.bind([name])?;
        required(value)
    }

    pub fn take_named(&mut self, name: &str) -> Option<Value<'a>> {
        let found = self.named.iter().position(|(known, _)| known.as_str() == name)?;
        Some(self.named.remove(found).1)
    }

    pub fn take_first(&mut self) -> Option<Value<'a>> {
        (!self.positional.is_empty()).then(|| self.positional.remove(0))
    }
}

fn too_many() -> Fault {
    Fault::failed("a call has too many arguments")
}

pub(super) fn unexpected(name: &Text) -> Fault {
    Fault::failed(format!("a call has the unexpected argument `{}`", name.as_str()))
}

pub(super) fn required(argument: Option<Value<'_>>) -> Outcome<Value<'_>> {
    argument.ok_or_else(|| Fault::failed("a call lacks an argument"))
}

/// An argument whose default is `None`.
pub(super) fn given(argument: Option<Value<'_>>) -> Option<Value<'_>> {
    argument.filter(|value| !matches!(value, Value::None))
}

/// An argument whose default is `False`.
pub(super) fn flag(argument: Option<Value>) -> bool {
    argument.is_some_and(|value| value.is_true())
}

pub(super) fn int_or(argument: Option<Value>, default: i128) -> Outcome<i128> {
    given(argument).map_or(Ok(default), |value| value.need_int())
}

/// A count or width, where Python treats anything negative as zero.
pub(super) fn as_count(number: i128) -> usize {
    usize::try_from(number.max(0)).unwrap_or(usize::MAX)
}
