//! Describes how two sets of settings differ.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use crate::display::excerpt;

/// Describes each setting that differs, by its dotted name and with both values.
pub fn changes(old: &Map<String, Value>, new: &Map<String, Value>) -> Vec<String> {
    let mut found = Vec::new();
    compare("", old, new, &mut found);
    found
}

fn compare(
    above: &str,
    old: &Map<String, Value>,
    new: &Map<String, Value>,
    found: &mut Vec<String>,
) {
    let show = |value: &Value| excerpt(&value.to_string());
    for name in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
        match (old.get(name), new.get(name)) {
            (old, new) if old == new => {}
            (Some(Value::Object(old)), Some(Value::Object(new))) => {
                compare(&format!("{above}{name}."), old, new, found);
            }
            (Some(old), Some(new)) => {
                found.push(format!("`{above}{name}` changed from {} to {}", show(old), show(new)));
            }
            (_, Some(new)) => found.push(format!("`{above}{name}` is new ({})", show(new))),
            (_, None) => found.push(format!("`{above}{name}` is gone")),
        }
    }
}
