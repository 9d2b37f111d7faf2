//! The table that maps the keys of a family's `config.json` to the fields of a [`Spec`].

use serde_json::Value;
use trainio_core::{Error, Result};

use crate::settings::{Object, from_fields, given, literal, object, require};
use crate::spec::{Spec, WITHOUT_EFFECT};

/// A line of the table. Values are JSON, or else a bare string. If two lines set the same field,
/// the later one holds.
pub(crate) enum Field {
    /// A key of transformers, its field in [`Spec`], and transformers' default. In `a|b`, the key
    /// `b` is another name for `a`, and wins if a config has both.
    Same(&'static str, &'static str, &'static str),
    /// A field that has one value in the whole family.
    Always(&'static str, &'static str),
    /// A key and the only value that is supported for it.
    Only(&'static str, &'static str),
    /// The same, for a key that an export writes because serving engines have another default.
    Stated(&'static str, &'static str),
    /// Keys that are read and written by functions, after all others.
    Custom(Custom),
}

pub(crate) struct Custom {
    pub keys: &'static [&'static str],
    pub read: fn(&Object, &mut Spec) -> Result<()>,
    pub write: fn(&Spec) -> Value,
}

impl Field {
    pub(super) fn covers(&self, key: &str) -> bool {
        match self {
            Self::Same(own, ..) => own.split('|').any(|it| it == key),
            Self::Only(own, _) | Self::Stated(own, _) => *own == key,
            Self::Custom(custom) => custom.keys.contains(&key),
            Self::Always(..) => false,
        }
    }
}

/// The value of `key`, which sets the field `name`. To transformers a null is not the default: it
/// is false for a switch, and "derive it" or "none" for a size.
fn value_of(config: &Object, key: &str, name: &str, default: &str) -> Result<Value> {
    match config.get(key) {
        None => Ok(literal(default)),
        Some(Value::Null) => match &Spec::default().fields()[name] {
            Value::Bool(_) => Ok(false.into()),
            _ if WITHOUT_EFFECT.contains(&name) => Ok(literal(default)),
            blank if blank.is_string() || blank.is_f64() => {
                Err(Error::bad_input(format!("`{key}` is null, and the model needs a value"))
                    .with_hint(format!("transformers' default is {default}")))
            }
            _ => Ok(Value::Null),
        },
        Some(value) => Ok(value.clone()),
    }
}

pub(super) fn read(table: &[&[Field]], config: &Object) -> Result<Spec> {
    let (fields, mut values) = (|| table.iter().copied().flatten(), Vec::new());
    for field in fields() {
        match *field {
            Field::Same(keys, name, default) => {
                let found = keys.rsplit('|').find(|key| given(config, key).is_some());
                let key = found.or(keys.split('|').next()).unwrap_or(keys);
                values.retain(|(_, earlier, _)| *earlier != name);
                values.push((key, name, value_of(config, key, name, default)?));
            }
            Field::Always(name, value) => values.push((name, name, literal(value))),
            Field::Only(key, value) | Field::Stated(key, value) => {
                require(config, key, &literal(value))?;
            }
            Field::Custom(_) => {}
        }
    }
    let spec: Spec = from_fields(values.iter().map(|(key, name, it)| (*key, *name, it)))?;
    let mut spec = spec.checked()?;
    for field in fields() {
        if let Field::Custom(custom) = field {
            (custom.read)(config, &mut spec)?;
        }
    }
    spec.normalized()
}

pub(super) fn write(table: &[&[Field]], spec: &Spec) -> Object {
    let (values, mut config) = (spec.fields(), Object::new());
    for field in table.iter().copied().flatten() {
        match *field {
            Field::Same(keys, name, _) => {
                config.extend(keys.split('|').next().map(|key| (key.into(), values[name].clone())));
            }
            Field::Stated(key, value) => config.extend([(key.into(), literal(value))]),
            Field::Custom(ref custom) => config.extend(object((custom.write)(spec))),
            Field::Always(..) | Field::Only(..) => {}
        }
    }
    config
}
