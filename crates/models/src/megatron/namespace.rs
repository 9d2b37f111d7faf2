//! Converts Megatron-LM's pickled `args`, an `argparse.Namespace`, to JSON and back.

use serde_json::Value;
use trainio_checkpoint::Node;

use super::python_names::{reference, target};
use crate::settings::{Object, object};

/// The `args` in a checkpoint's common state, unless they are missing or empty.
pub(super) fn saved_args(common: &Node) -> Option<Object> {
    common.get("args").map(from_node).map(object).filter(|args| !args.is_empty())
}

/// A pickled value as JSON. Objects other than a namespace keep only their class.
fn from_node(node: &Node) -> Value {
    match node {
        Node::None => Value::Null,
        Node::Bool(flag) => (*flag).into(),
        Node::Int(number) => (*number).into(),
        Node::Float(number) if number.is_finite() => (*number).into(),
        // JSON would turn NaN or infinity into null, which means the default, so keep it as text.
        Node::Float(number) => number.to_string().into(),
        Node::Str(text) => text.as_str().into(),
        Node::List(items) | Node::Tuple(items) => items.iter().map(from_node).collect(),
        Node::Dict(dict) => {
            dict.entries.iter().map(|(key, it)| (key.as_key(), from_node(it))).collect()
        }
        Node::Record(class, content) if class.ends_with("Namespace") => from_node(content),
        Node::Name(name) | Node::Record(name, _) => reference(name),
        _ => "?".into(),
    }
}

/// The `argparse.Namespace` of these flags.
pub(crate) fn to_namespace(args: &Object) -> Node {
    let node = |(key, value): (&String, &Value)| match to_node(value) {
        Node::List(items) if key == "window_size" => (key.clone(), Node::Tuple(items)),
        other => (key.clone(), other),
    };
    Node::Record("argparse.Namespace".into(), Node::dict(args.iter().map(node)).into())
}

fn to_node(value: &Value) -> Node {
    match value {
        Value::Null => Node::None,
        Value::Bool(flag) => Node::Bool(*flag),
        Value::Number(number) => {
            number.as_i64().map_or_else(|| Node::Float(number.as_f64().unwrap_or(0.0)), Node::Int)
        }
        Value::String(text) => Node::Str(text.clone()),
        Value::Array(items) => Node::List(items.iter().map(to_node).collect()),
        Value::Object(_) => Node::Name(target(value).unwrap_or_default().into()),
    }
}
