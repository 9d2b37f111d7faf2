//! The steps that save a base model with the chat template and stop token that it was tuned on.

use std::path::Path;

use serde_json::Value;
use trainio_core::display::redacted;
use trainio_store::Location;

use super::TrainerSettings;
use super::python::string;

impl TrainerSettings {
    /// Appends Python that gives `tokenizer` the chat template and the stop token, and defines
    /// `set_stop_token(model)`. The text does not assume that a model is loaded yet.
    ///
    /// `template` is a Jinja file, a JSON file with `chat_template`, a model folder or a Hub name.
    /// It is `None` if the template is the tokenizer's own.
    pub(crate) fn add_base_model_steps(
        &mut self,
        tokenizer: &str,
        template: Option<&str>,
        stop_token: &str,
        stop_token_id: u32,
    ) {
        self.line("");
        self.comment("To save the model with the chat template and stop token of this data, call");
        self.comment("set_stop_token(model) and give the trainer processing_class=tokenizer.");
        self.import("transformers", "AutoTokenizer");
        let tokenizer = self.load_tokenizer(tokenizer);
        let template = template.map(|name| self.load_template(name));
        self.line(&format!("tokenizer = {tokenizer}"));
        if let Some(template) = template {
            self.line(&format!("tokenizer.chat_template = {template}"));
        }
        self.line(&format!("tokenizer.eos_token = {}", string(stop_token)));
        self.line("def set_stop_token(model):");
        // The model's other stop tokens stay, such as one that ends a tool call.
        self.line("    ids = model.generation_config.eos_token_id");
        self.line("    ids = [ids] if isinstance(ids, int) else ids or []");
        self.line(&format!(
            "    model.generation_config.eos_token_id = sorted({{{stop_token_id}, *ids}})"
        ));
        self.line(&format!("    model.config.eos_token_id = {stop_token_id}"));
        // Python's prompt needs an empty line to end a function.
        self.line("");
    }

    /// The expression that loads a tokenizer from a folder, a file or the Hub.
    fn load_tokenizer(&mut self, name: &str) -> String {
        let (name, path) = (&*redacted(name), Path::new(name));
        let from_pretrained = |name: &str, more: &str| {
            format!("AutoTokenizer.from_pretrained({}{more})", string(name))
        };
        if path.is_file() {
            let folder = Location::from(path).parent();
            let is_json =
                path.extension().is_some_and(|it| it == "json") && !path.ends_with("vocab.json");
            let has_settings =
                path.ends_with("tokenizer.json") && folder.join("tokenizer_config.json").exists();
            if is_json && !has_settings {
                self.import("transformers", "PreTrainedTokenizerFast");
                return format!("PreTrainedTokenizerFast(tokenizer_file={})", string(name));
            }
            return from_pretrained(&folder.to_string(), "");
        }
        let on_hub = name.strip_prefix("hf://").unwrap_or(name);
        match on_hub.split_once('@').filter(|_| !path.exists()) {
            Some((model, revision)) => {
                from_pretrained(model, &format!(", revision={}", string(revision)))
            }
            None => from_pretrained(on_hub, ""),
        }
    }

    /// The expression that gives the template's text, or a dict of named templates.
    fn load_template(&mut self, name: &str) -> String {
        // A folder may hold a template without a tokenizer, which transformers would not load.
        let in_folder = ["chat_template.jinja", "tokenizer_config.json", "chat_template.json"];
        let file = Location::parse(name).ok().and_then(|location| {
            let files = in_folder.map(|file| location.join(file));
            let is_model = location.join("additional_chat_templates").exists();
            let mut files = [location].into_iter().chain(files).filter(|_| !is_model);
            files.find_map(|file| {
                let text = file.read_text().ok()?;
                match serde_json::from_str::<Value>(&text) {
                    Ok(Value::Object(mut json)) => {
                        Some((file, Some(json.remove("chat_template")?)))
                    }
                    _ => Some((file, None)),
                }
            })
        });
        let Some((file, in_json)) = file else {
            return self.load_tokenizer(name) + ".chat_template";
        };
        self.import(if file.is_local() { "pathlib" } else { "trainio.storage" }, "Path");
        let text = format!("Path({}).read_text(\"utf-8-sig\")", string(&file.to_string()));
        let Some(in_json) = in_json else { return text };
        self.import("json", "loads");
        let value = format!("loads({text})[\"chat_template\"]");
        match in_json.is_array() {
            true => format!("{{it[\"name\"]: it[\"template\"] for it in {value}}}"),
            false => value,
        }
    }
}
