//! The Python files that a model or its tokenizer is published with. They are copied, and never run.

use serde_json::Value;
use trainio_core::Result;
use trainio_store::Location;

use crate::files::{SmallFiles, if_exists};
use crate::settings::{Object, given};

/// Whether a name is that of a module beside the config.
pub(crate) fn is_module(name: &str) -> bool {
    let is_in_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
    name.strip_suffix(".py").is_some_and(|stem| !stem.is_empty() && stem.chars().all(is_in_name))
}

/// The classes of models that a config's `auto_map` names, such as `modeling_phi3.Phi3Model`.
pub(crate) fn model_classes(config: &Object) -> impl Iterator<Item = &Value> {
    let entries = given(config, "auto_map").and_then(Value::as_object).into_iter().flatten();
    entries.filter(|(key, _)| key.starts_with("AutoModel")).map(|(_, class)| class)
}

/// The files beside a config that its `auto_map` names. A tokenizer's entry is a list of classes.
pub(crate) fn named_in(config: &Object) -> Vec<String> {
    let entries = given(config, "auto_map").and_then(Value::as_object).into_iter().flatten();
    let classes =
        entries.flat_map(|(_, it)| it.as_array().map_or(std::slice::from_ref(it), |all| all));
    let modules = classes.filter_map(|class| class.as_str()?.split('.').next());
    modules.map(|module| format!("{module}.py")).filter(|name| is_module(name)).collect()
}

/// Reads the files that `config` names from `folder`, and the files there that they import.
pub(crate) fn read(config: &Object, folder: &Location) -> Result<SmallFiles> {
    let (mut files, mut wanted) = (SmallFiles::default(), named_in(config));
    while let Some(name) = wanted.pop() {
        if files.0.contains_key(&name) || !is_module(&name) {
            continue;
        }
        let Some(file) = if_exists(folder.join(&name))? else { continue };
        let content = file.read()?;
        for line in String::from_utf8_lossy(&content).lines() {
            let module =
                line.trim_start().strip_prefix("from .").and_then(|it| it.split(' ').next());
            wanted.extend(module.map(|module| format!("{module}.py")));
        }
        files.add(name, content);
    }
    Ok(files)
}
