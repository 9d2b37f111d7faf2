//! The chat templates that come with a tokenizer, each as its name and its Jinja source.

use serde_json::{Map, Value};
use trainio_core::display::redacted;
use trainio_core::{Error, ErrorKind, Result};
use trainio_store::hub;

use crate::files::{self, Files};

/// Reads the chat templates of a Hub model, of a folder, or of one file. A file holds Jinja, or is
/// JSON such as `tokenizer_config.json`. There is at least one template.
pub fn read_chat_templates(spec: &str) -> Result<Vec<(String, String)>> {
    let name = redacted(spec);
    let templates = match files::local(spec)? {
        Some(file) if !file.try_is_folder()? => {
            let text = file.read_text()?;
            match serde_json::from_str(&text) {
                Ok(settings) => listed(&settings).map_err(|error| error.at(&name))?,
                Err(_) => vec![("default".to_owned(), text)],
            }
        }
        None if hub::Repository::parse(spec).is_none()
            || [".jinja", ".j2", ".json", ".txt"].iter().any(|it| spec.ends_with(it)) =>
        {
            let message = format!("there is no chat template at `{name}`");
            return Err(Error::new(ErrorKind::NotFound, message).with_hint(
                "give a Jinja file, a model's folder, or a Hub name such as `org/model`",
            ));
        }
        _ => {
            let files = Files::read_settings(spec)?;
            among(&files, &files.object(files::CONFIG)?)?
        }
    };
    if templates.is_empty() {
        return Err(Error::bad_input(format!("`{name}` has no chat template")).with_hint(
            "a model keeps it in `chat_template.jinja`, or under `chat_template` in \
             `tokenizer_config.json`; a base model may have none",
        ));
    }
    Ok(templates)
}

/// The chat templates in `files`. As in transformers, `.jinja` files take precedence over
/// `tokenizer_config.json`. A processor's `chat_template.json` is the last resort.
pub(crate) fn among(files: &Files, settings: &Map<String, Value>) -> Result<Vec<(String, String)>> {
    let mut templates = Vec::new();
    for file in files.contents.keys() {
        if let Some(name) = files::template_name(file) {
            // Python reads these files with universal newlines.
            let source = files.text(file)?.replace("\r\n", "\n").replace('\r', "\n");
            templates.push((name.to_owned(), source));
        }
    }
    templates.sort_by_key(|(name, _)| name != "default");
    if templates.is_empty() {
        templates = listed(settings).map_err(|error| error.at(files::CONFIG))?;
    }
    if templates.is_empty() {
        let settings = files.object(files::TEMPLATE_JSON)?;
        templates = listed(&settings).map_err(|error| error.at(files::TEMPLATE_JSON))?;
    }
    Ok(templates)
}

fn listed(settings: &Map<String, Value>) -> Result<Vec<(String, String)>> {
    let pair = |name: Option<&str>, source: &Value| Some((name?.into(), source.as_str()?.into()));
    let templates = match settings.get("chat_template").unwrap_or(&Value::Null) {
        Value::Null => Some(Vec::new()),
        Value::Array(list) => {
            list.iter().map(|entry| pair(entry["name"].as_str(), &entry["template"])).collect()
        }
        Value::Object(map) => map.iter().map(|(name, source)| pair(Some(name), source)).collect(),
        source => pair(Some("default"), source).map(|template| vec![template]),
    };
    templates.ok_or_else(|| {
        Error::bad_input("`chat_template` is neither a string nor a list of named templates")
    })
}
