//! `value.name` and `value[key]`. As in Jinja2, each falls back on the other.

use crate::machine::Machine;
use crate::value::{Kind, Loop};
use crate::{Fault, Outcome, Value, methods};

impl<'a> Machine<'a, '_> {
    pub(crate) fn attribute(&self, of: &Value<'a>, name: &str) -> Outcome<Value<'a>> {
        let found = match of {
            Value::Undefined => {
                return Err(Fault::failed(format!("cannot take `{name}` of an undefined value")));
            }
            _ if methods::exists(of, name) => Some(Value::Method),
            // The sandbox hides the methods that change a dict, and with them keys of those names.
            Value::Dict(_) if methods::changes_dict(name) => None,
            Value::Dict(dict) => {
                self.budget.steps(dict.entries.len() / 8)?;
                dict.field(name).cloned()
            }
            Value::Namespace(namespace) => {
                let attributes = &self.namespaces[*namespace];
                self.budget.steps(attributes.len() / 8)?;
                attributes.iter().find(|(key, _)| key.as_str() == name).map(|(_, x)| x.clone())
            }
            Value::Loop(state) => loop_attribute(state, name),
            _ if has_other_attribute(of, name) => {
                let of = of.description();
                return Err(Fault::unsupported(format_args!("the attribute `{name}` of {of}")));
            }
            _ => None,
        };
        Ok(found.unwrap_or_default())
    }

    pub(crate) fn item(&self, of: &Value<'a>, key: &Value<'a>) -> Outcome<Value<'a>> {
        let position = |len: usize| {
            let index = key.as_int()?;
            usize::try_from(if index < 0 { index + len as i128 } else { index }).ok()
        };
        let found = match of {
            Value::Undefined if key.as_str().is_none() => {
                return Err(Fault::failed("cannot take an item of an undefined value"));
            }
            Value::Dict(dict) => {
                self.budget.read(dict.entries.len().saturating_mul(key.size().max(2)))?;
                dict.get(key).cloned()
            }
            Value::Sequence(all) if !matches!(all.kind, Kind::View | Kind::Generator) => {
                position(all.items.len()).and_then(|i| all.items.get(i)).cloned()
            }
            _ if let (Some(text), Some(_)) = (of.as_text(), key.as_int()) => {
                self.budget.read(text.size())?;
                let mut chars = text.as_str().char_indices();
                let found = of.len().and_then(position).and_then(|i| chars.nth(i));
                found.map(|(at, c)| of.keep_markup(text.slice(at..at + c.len_utf8()).into()))
            }
            _ => None,
        };
        match (found, key.as_str()) {
            (None, Some(name)) => self.attribute(of, name),
            (found, _) => Ok(found.unwrap_or_default()),
        }
    }

    /// Looks up the `attribute` argument of a filter: keys and indices joined by dots, as in
    /// `tool_calls.0.name`.
    pub(crate) fn look_up_path(
        &self,
        of: &Value<'a>,
        path: Option<&Value<'a>>,
    ) -> Outcome<Value<'a>> {
        self.budget.steps(1)?;
        let Some(path) = path else { return Ok(of.clone()) };
        let Some(text) = path.as_text() else { return self.item(of, path) };
        self.budget.read(text.size())?;
        text.as_str().split('.').try_fold(of.clone(), |of, step| {
            let key = step.parse::<u32>().map_or_else(|_| text.piece(step).into(), Value::int);
            self.item(&of, &key)
        })
    }
}

/// Whether Python may give the value an attribute that is not implemented here, because chat
/// templates have no use for it.
fn has_other_attribute(of: &Value, name: &str) -> bool {
    const OF_NUMBERS: &str = "as_integer_ratio bit_count bit_length conjugate denominator \
        from_bytes fromhex hex imag is_integer numerator real to_bytes";
    match of {
        Value::Bool(_) | Value::Int(_) | Value::Float(_) => {
            OF_NUMBERS.split(' ').any(|x| x == name)
        }
        Value::Markup(_) => matches!(name, "escape" | "striptags" | "unescape"),
        Value::Sequence(all) => !matches!(all.kind, Kind::List | Kind::Tuple),
        Value::Macro(_) | Value::Function(_) => true,
        _ => false,
    }
}

fn loop_attribute<'a>(state: &Loop<'a>, name: &str) -> Option<Value<'a>> {
    let (items, index) = (&state.over.items, state.index.get());
    Some(match name {
        "first" => Value::Bool(index == 0),
        "last" => Value::Bool(index + 1 == items.len()),
        "index0" => Value::int(index),
        "index" => Value::int(index + 1),
        "revindex0" => Value::int(state.len().checked_sub(index + 1)?),
        "revindex" => Value::int(state.len() - index),
        "length" => Value::int(state.len()),
        "depth0" => Value::int(0),
        "depth" => Value::int(1),
        "previtem" => items.get(index.checked_sub(1)?)?.clone(),
        "nextitem" => items.get(index + 1)?.clone(),
        _ => return None,
    })
}
