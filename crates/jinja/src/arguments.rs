//! The evaluated arguments of a call.

use crate::origin::Text;
use crate::{Fault, Outcome, Value};

#[derive(Clone, Default)]
pub(crate) struct Arguments<'a> {
    pub positional: Vec<Value<'a>>,
    pub named: Vec<(Text<'a>, Value<'a>)>,
}

impl<'a> Arguments<'a> {
    /// Matches the arguments to parameters, as Python does.
    pub(crate) fn bind<const N: usize>(self, names: [&str; N]) -> Outcome<[Option<Value<'a>>; N]> {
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

    /// Fails if there is any argument.
    pub(crate) fn none(&self) -> Outcome<()> {
        match self.positional.is_empty() && self.named.is_empty() {
            true => Ok(()),
            false => Err(too_many()),
        }
    }

    /// The only argument.
    pub(crate) fn single(self, name: &str) -> Outcome<Value<'a>> {
        let [value] = self.bind([name])?;
        required(value)
    }

    pub(crate) fn take_named(&mut self, name: &str) -> Option<Value<'a>> {
        let found = self.named.iter().position(|(known, _)| known.as_str() == name)?;
        Some(self.named.remove(found).1)
    }

    pub(crate) fn take_first(&mut self) -> Option<Value<'a>> {
        (!self.positional.is_empty()).then(|| self.positional.remove(0))
    }
}

fn too_many() -> Fault {
    Fault::failed("a call has too many arguments")
}

pub(crate) fn unexpected(name: &Text) -> Fault {
    Fault::failed(format!("a call has the unexpected argument `{}`", name.as_str()))
}

pub(crate) fn required(argument: Option<Value<'_>>) -> Outcome<Value<'_>> {
    argument.ok_or_else(|| Fault::failed("a call lacks an argument"))
}

/// The argument, unless it is absent or is Python's `None`.
pub(crate) fn given(argument: Option<Value<'_>>) -> Option<Value<'_>> {
    argument.filter(|value| !matches!(value, Value::None))
}

/// Whether the argument is present and true.
pub(crate) fn flag(argument: Option<Value>) -> bool {
    argument.is_some_and(|value| value.is_true())
}

pub(crate) fn int_or(argument: Option<Value>, default: i128) -> Outcome<i128> {
    given(argument).map_or(Ok(default), |value| value.need_int())
}

/// A count or width, where Python treats anything negative as zero.
pub(crate) fn as_count(number: i128) -> usize {
    usize::try_from(number.max(0)).unwrap_or(usize::MAX)
}
