//! Vision towers. Bridge keeps transformers' own config for each, so its settings have the same
//! names on both sides.

use serde_json::{Value, json};
use trainio_core::display::excerpt;
use trainio_core::{Error, Result};

use crate::rule::{Rule, Rules};
use crate::settings::{Object, given, literal, object, require, setting};
use crate::spec::Spec;

pub(crate) const CONFIG: &str = "vision_config";
/// No tower has a size near this. The product of three such sizes cannot overflow.
const MAX_SIZE: u64 = 1 << 18;
const MAX_LAYERS: u64 = 1 << 10;

/// Keys of a config, each with transformers' default.
pub(crate) type Table = &'static [(&'static str, &'static str)];

pub(crate) struct Tower {
    /// Two models have the same tower only if it has the same name here.
    pub name: &'static str,
    /// The keys of `vision_config` that affect the output.
    pub settings: Table,
    /// Those keys for which Bridge has only one value.
    pub fixed: Table,
    /// The keys beside `vision_config` that affect the output, such as the id of the image token.
    pub outer_settings: Table,
    /// The key that counts its layers.
    pub depth: &'static str,
    /// A module that has no effect and that Bridge does not build: the setting that turns it on,
    /// and a part of one of its tensors' names. A checkpoint has it only until Bridge saves it again.
    pub unused_module: Option<(&'static str, &'static str)>,
    pub rules: fn(&Sizes<'_>, &mut Rules<'_>),
}

/// What a tower's shapes depend on.
pub(crate) struct Sizes<'a> {
    /// The settings that [`Tower::read`] has checked.
    settings: &'a Object,
    pub language: &'a Spec,
}

impl Sizes<'_> {
    pub(crate) fn value(&self, key: &str) -> &Value {
        self.settings[CONFIG].get(key).or(self.settings.get(key)).unwrap_or(&Value::Null)
    }

    pub(crate) fn of(&self, key: &str) -> u64 {
        self.value(key).as_u64().unwrap_or(0)
    }
}

impl Tower {
    /// Reads the settings from a config that has a `vision_config`. The result has the same form.
    pub(crate) fn read(&self, config: &Object) -> Result<Object> {
        let inner: Object = setting(config, CONFIG)?.unwrap_or_default();
        let in_tower = |error: Error| error.at(format!("`{CONFIG}`"));
        let rope: Object =
            setting(&inner, "rope_parameters").map_err(in_tower)?.unwrap_or_default();
        let mut flat = inner.clone();
        flat.extend(given(&rope, "rope_theta").map(|it| ("rope_theta".into(), it.clone())));
        for (key, only) in self.fixed {
            require(&flat, key, &literal(only)).map_err(in_tower)?;
        }
        let sizes = read_table(&flat, self.settings).map_err(in_tower)?;
        for (key, value) in &sizes {
            let limit = if key == self.depth { MAX_LAYERS } else { MAX_SIZE };
            let size = value.as_u64().or(value.as_array().map(|it| 1 + it.len() as u64));
            if size.is_some_and(|it| !(1..=limit).contains(&it)) {
                return Err(in_tower(unlike_any_model(key, value)));
            }
        }
        let mut all = object(json!({"tower": self.name, CONFIG: sizes}));
        all.extend(read_table(config, self.outer_settings)?);
        Ok(all)
    }

    /// The settings under transformers' keys: `vision_config` and those beside it.
    pub(crate) fn write(settings: &Object) -> Object {
        settings.iter().filter(|it| it.0 != "tower").map(|(a, b)| (a.clone(), b.clone())).collect()
    }

    /// The same for Bridge, which also needs the `class` of `vision_config` in transformers.
    pub(crate) fn write_for_bridge(spec: &Spec, class: &str) -> Object {
        let mut fields: Object = spec.vision.iter().flat_map(Self::write).collect();
        fields.entry(CONFIG).or_insert(json!({}))["_target_"] =
            format!("transformers.{class}").into();
        fields
    }

    /// Says in `spec` whether the tower has its [unused module](Self::unused_module).
    pub(crate) fn find_unused_module(&self, spec: &mut Spec, mentions: impl Fn(&str) -> bool) {
        let own = spec.vision.as_mut().filter(|it| it["tower"] == self.name);
        if let Some(((key, name), settings)) = self.unused_module.zip(own) {
            settings[CONFIG][key] = mentions(name).into();
        }
    }

    pub(super) fn add(&self, settings: &Object, language: &Spec, all: &mut Vec<Rule>) {
        (self.rules)(&Sizes { settings, language }, &mut Rules::new(&Spec::default(), all));
    }
}

/// Each key's value, which must have the type of its default.
fn read_table(config: &Object, table: Table) -> Result<Object> {
    let read = |(key, default): &(&str, &str)| {
        let (value, default) = (given(config, key), literal(default));
        let is_alike = |value: &Value| match (&default, value) {
            (Value::Number(number), _) if number.is_f64() => value.is_number(),
            (Value::Number(number), _) if !number.is_u64() => value.is_i64(),
            (Value::Number(_), _) => value.as_u64().is_some_and(|it| it < 1 << 31),
            (Value::Array(_), Value::Array(items)) => items.iter().all(Value::is_u64),
            _ => std::mem::discriminant(&default) == std::mem::discriminant(value),
        };
        match value {
            Some(value) if !is_alike(value) => Err(unlike_any_model(key, value)
                .with_hint(format!("write it in the form of its default, which is {default}"))),
            Some(value) if default.is_f64() => Ok(((*key).into(), value.as_f64().into())),
            _ => Ok(((*key).into(), value.cloned().unwrap_or(default))),
        }
    };
    table.iter().map(read).collect()
}

fn unlike_any_model(key: &str, value: &Value) -> Error {
    Error::bad_input(format!("`{key}` is {}, which no model has", excerpt(&value.to_string())))
}

/// Adds a module that Bridge takes from transformers, so that it has the same name on both sides.
pub(crate) fn copy(rules: &mut Rules<'_>, module: &str, shape: &[u64], has_bias: bool) {
    rules.module(&[(module, shape[0])], &[&format!("{module}.")], &shape[1..], has_bias);
}
