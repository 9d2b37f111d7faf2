//! NeMo's `io.json`, a Fiddle graph. Nothing that it names is ever imported or called.
//!
//! Both directions use the tree that NeMo's `model.yaml` has: an object is a map with a `_target_`,
//! and a function or constant also has `_call_: false`.

use serde_json::{Value, json};
use trainio_core::{Error, Result};

use crate::megatron::config::reference;
use crate::spec::Object;

const FIDDLE: &str = "fiddle._src.config";
const MAX_DEPTH: usize = 48;
/// Objects can be shared, so a small graph could otherwise unfold without end.
const MAX_NODES: usize = 1 << 19;

pub(crate) fn encode(root: &Value) -> Value {
    let mut objects = Object::new();
    let root = encode_node(root, "<root>", &mut objects);
    let counts: Object = objects.keys().map(|key| (key.clone(), 1.into())).collect();
    json!({"root": root, "objects": objects, "refcounts": counts, "version": "0.0.1"})
}

fn pyref(name: &str) -> Value {
    let (module, name) = name.rsplit_once('.').unwrap_or(("builtins", name));
    json!({"type": "pyref", "module": module, "name": name})
}

fn sequence(kind: &str, items: impl Iterator<Item = Value>) -> Value {
    let label = |(index, item)| json!([format!("Index(index={index})"), item]);
    json!({"type": pyref(kind), "items": items.enumerate().map(label).collect::<Value>(), "metadata": null})
}

fn attribute(name: &str, node: Value) -> Value {
    json!([format!("Attr(name='{name}')"), node])
}

fn encode_node(value: &Value, path: &str, objects: &mut Object) -> Value {
    let class = value.get("_target_").and_then(Value::as_str);
    let (class, fields) = match (value, class) {
        (Value::Array(items), _) => {
            return sequence("list", items.iter().map(|item| encode_node(item, path, objects)));
        }
        (_, Some(name)) if value.get("_call_").is_some() => return pyref(name),
        (Value::Object(fields), Some(class)) => (class, fields),
        _ => return json!({"type": "leaf", "value": value, "paths": [path]}),
    };
    let arguments = || fields.iter().filter(|(name, _)| *name != "_target_");
    let item = |(name, value): (&String, _)| {
        attribute(name, encode_node(value, &format!("{path}.{name}"), objects))
    };
    let items: Value = arguments().map(item).collect();
    let no_entries =
        json!({"type": pyref("dict"), "items": [], "metadata": sequence("tuple", [].into_iter())});
    let traverser = pyref(&format!("{FIDDLE}.BuildableTraverserMetadata"));
    let object = json!({
        "type": pyref(&format!("{FIDDLE}.Config")),
        "items": items,
        "metadata": {
            "type": traverser,
            "items": [
                attribute("fn_or_cls", pyref(class)),
                attribute("argument_names", sequence("tuple", arguments().map(|(name, _)| json!(name)))),
                attribute("argument_tags", no_entries.clone()),
                attribute("argument_history", no_entries),
            ],
            "metadata": traverser,
        },
        "paths": [path],
    });
    let key = format!("object_{}", objects.len() + 1);
    objects.insert(key.clone(), object);
    json!({"type": "ref", "key": key})
}

/// The model that a context holds. The trainer, the data and all else beside it are not looked at.
pub(crate) fn decode_model(graph: &Object) -> Result<Value> {
    let objects = graph.get("objects").unwrap_or(&Value::Null);
    let mut decoder = Decoder { objects, num_nodes: 0 };
    let root = decoder.resolve(graph.get("root").unwrap_or(&Value::Null))?;
    let (_, arguments) = decoder.call(root, 0)?.ok_or_else(|| damaged("its root is no object"))?;
    let model = arguments.into_iter().find(|(name, _)| name == "model");
    decoder.node(model.ok_or_else(|| damaged("it has no model"))?.1, 0)
}

fn damaged(cause: &str) -> Error {
    Error::bad_input(format!("it is not a context that NeMo saved: {cause}"))
}

/// A class, and its arguments by name.
type Call<'a> = (String, Vec<(String, &'a Value)>);

struct Decoder<'a> {
    objects: &'a Value,
    num_nodes: usize,
}

impl<'a> Decoder<'a> {
    fn resolve(&self, node: &'a Value) -> Result<&'a Value> {
        match node["key"].as_str().filter(|_| node["type"] == "ref") {
            Some(key) => self.objects.get(key).ok_or_else(|| damaged("an object is missing")),
            None => Ok(node),
        }
    }

    fn node(&mut self, node: &'a Value, depth: usize) -> Result<Value> {
        self.num_nodes += 1;
        if depth > MAX_DEPTH || self.num_nodes > MAX_NODES {
            return Err(damaged("its objects lead in a circle, or are too many"));
        }
        let node = self.resolve(node)?;
        if !node.is_object() {
            return Ok(node.clone());
        } else if node["type"] == "leaf" {
            return Ok(node["value"].clone());
        } else if node["type"] == "pyref" {
            return Ok(reference(&name_of(node)));
        } else if let Some((class, arguments)) = self.call(node, depth)? {
            let mut fields = Object::from_iter([("_target_".into(), class.into())]);
            for (name, argument) in arguments {
                fields.insert(name, self.node(argument, depth + 1)?);
            }
            return Ok(fields.into());
        }
        match name_of(&node["type"]).as_str() {
            "builtins.list" | "builtins.tuple" => {
                items(node).map(|it| self.node(it, depth + 1)).collect()
            }
            // No setting that matters is a dict, or an object in a side file.
            class => Ok(json!({ "_target_": class })),
        }
    }

    /// What a configured object would call. Values pair with names by position.
    fn call(&mut self, node: &'a Value, depth: usize) -> Result<Option<Call<'a>>> {
        let kind = name_of(&node["type"]);
        if !kind.ends_with(".Config") && !kind.ends_with(".Partial") {
            return Ok(None);
        }
        let metadata: Vec<_> = items(self.resolve(&node["metadata"])?).take(2).collect();
        let [class, names] = metadata[..] else { return Err(damaged("an object has no class")) };
        let names: Vec<String> = serde_json::from_value(self.node(names, depth + 1)?)
            .map_err(|_| damaged("an object's arguments have no names"))?;
        if names.len() != items(node).count() {
            return Err(damaged("an object has more or fewer values than names"));
        }
        Ok(Some((name_of(self.resolve(class)?), names.into_iter().zip(items(node)).collect())))
    }
}

fn items(node: &Value) -> impl Iterator<Item = &Value> {
    node["items"].as_array().into_iter().flatten().map(|pair| &pair[1])
}

fn name_of(pyref: &Value) -> String {
    ["module", "name"].map(|part| pyref[part].as_str().unwrap_or_default()).join(".")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::object;

    #[test]
    fn a_model_survives_the_graph_and_a_circle_is_refused() -> Result<()> {
        let config = json!({"_target_": "a.Config", "window": [3, 0], "act": reference("f.silu")});
        let model = json!({"_target_": "a.Model", "config": config, "tokenizer": null});
        let mut graph = encode(&json!({"_target_": "a.Context", "model": model}));
        assert_eq!(decode_model(&object(graph.clone()))?, model);

        graph["objects"]["object_1"]["items"][0][1] = json!({"type": "ref", "key": "object_2"});
        assert!(decode_model(&object(graph)).unwrap_err().message().contains("circle"));
        Ok(())
    }
}
