//! NeMo's `io.json`, a Fiddle graph. Nothing that it names is ever imported or called.
//!
//! The graph is encoded from, and decoded to, the tree form that NeMo's `model.yaml` uses. An
//! object is a map with a `_target_`, and a function or constant also has `_call_: false`.

use serde_json::{Value, json};
use trainio_core::{Error, Result};

use crate::megatron::python_names::reference;
use crate::settings::Object;

const FIDDLE: &str = "fiddle._src.config";
const MAX_DEPTH: usize = 48;
/// The limit on the decoded size. Objects can be shared, so a small graph could otherwise expand to
/// a huge tree.
const MAX_UNFOLDED_BYTES: usize = 64 << 20;
/// The approximate memory size of one JSON value, not counting its text.
const VALUE_BYTES: usize = 128;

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

/// Decodes the model in a context. The trainer, the data module and everything else are ignored.
pub(crate) fn decode_model(graph: &Object) -> Result<Value> {
    let objects = graph.get("objects").unwrap_or(&Value::Null);
    let mut decoder = Decoder { objects, num_bytes: 0 };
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
    num_bytes: usize,
}

impl<'a> Decoder<'a> {
    fn spend(&mut self, num_bytes: usize) -> Result<()> {
        self.num_bytes += num_bytes;
        match self.num_bytes > MAX_UNFOLDED_BYTES {
            true => Err(damaged(&format!("its model unfolds to over {MAX_UNFOLDED_BYTES} bytes"))),
            false => Ok(()),
        }
    }

    fn copy(&mut self, value: &Value) -> Result<Value> {
        self.spend(size_of_tree(value)).map(|()| value.clone())
    }

    fn name_of(&mut self, pyref: &Value) -> Result<String> {
        let name =
            ["module", "name"].map(|part| pyref[part].as_str().unwrap_or_default()).join(".");
        self.spend(VALUE_BYTES + name.len()).map(|()| name)
    }

    fn resolve(&mut self, node: &'a Value) -> Result<&'a Value> {
        match node["key"].as_str().filter(|_| node["type"] == "ref") {
            Some(key) => {
                self.spend(key.len())?;
                self.objects.get(key).ok_or_else(|| damaged("an object is missing"))
            }
            None => Ok(node),
        }
    }

    fn node(&mut self, node: &'a Value, depth: usize) -> Result<Value> {
        if depth > MAX_DEPTH {
            let cause = format!("its objects lead in a circle, or nest over {MAX_DEPTH} deep");
            return Err(damaged(&cause));
        }
        let node = self.resolve(node)?;
        if !node.is_object() {
            return self.copy(node);
        } else if node["type"] == "leaf" {
            return self.copy(&node["value"]);
        } else if node["type"] == "pyref" {
            return Ok(reference(&self.name_of(node)?));
        } else if let Some((class, arguments)) = self.call(node, depth)? {
            let mut fields = Object::from_iter([("_target_".into(), class.into())]);
            for (name, argument) in arguments {
                fields.insert(name, self.node(argument, depth + 1)?);
            }
            return Ok(fields.into());
        }
        match self.name_of(&node["type"])?.as_str() {
            "builtins.list" | "builtins.tuple" => {
                items(node).map(|it| self.node(it, depth + 1)).collect()
            }
            // Dicts and objects stored in separate files keep only their class, because no relevant
            // setting has those forms.
            class => Ok(json!({ "_target_": class })),
        }
    }

    /// The class and arguments of a Fiddle `Config` or `Partial`, or `None` for any other node.
    /// Values are matched with argument names by position.
    fn call(&mut self, node: &'a Value, depth: usize) -> Result<Option<Call<'a>>> {
        let kind = self.name_of(&node["type"])?;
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
        let class = self.resolve(class)?;
        Ok(Some((self.name_of(class)?, names.into_iter().zip(items(node)).collect())))
    }
}

fn items(node: &Value) -> impl Iterator<Item = &Value> {
    node["items"].as_array().into_iter().flatten().map(|pair| &pair[1])
}

/// The approximate memory size of a value. The JSON parser limits nesting, so the recursion is
/// bounded.
fn size_of_tree(value: &Value) -> usize {
    let within = match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(size_of_tree).sum(),
        Value::Object(fields) => fields.iter().map(|(key, it)| key.len() + size_of_tree(it)).sum(),
        _ => 0,
    };
    VALUE_BYTES + within
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::object;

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
