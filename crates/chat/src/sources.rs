//! Which templates a job uses: the tokenizer's own, or those that the user gives.

use trainio_core::display::{excerpt, names};
use trainio_core::{Error, Result};
use trainio_tokenizer::{Tokenizer, read_chat_templates};

/// A template's name and its Jinja source.
type Named = (String, String);

/// Reads the chat template of a file, a folder or a Hub model, as [`crate::ChatEncoder::new`] takes
/// it. If there are several, such as `default` and `tool_use`, the result is a JSON list of their
/// names and sources.
pub fn read_template(spec: &str) -> Result<String> {
    let mut templates = read_chat_templates(spec)?;
    Ok(match templates.as_mut_slice() {
        [(_, source)] => std::mem::take(source),
        all => serde_json::json!(all).to_string(),
    })
}

/// The templates to compile, `default` first. `given` is a template's source, a JSON list from
/// [`read_template`], or the name of one of the tokenizer's templates.
pub(crate) fn choose(tokenizer: &Tokenizer, given: Option<&str>) -> Result<Vec<Named>> {
    let named = |all: &[Named], wanted: &str| all.iter().find(|(name, _)| name == wanted).cloned();
    let listed = given.and_then(|given| serde_json::from_str::<Vec<Named>>(given).ok());
    if let (Some(given), None) = (given, &listed) {
        let source = named(tokenizer.chat_templates(), given).map_or(given.to_owned(), |it| it.1);
        if !source.contains("{{") {
            return Err(Error::usage(format!("`{}` is not a chat template", excerpt(&source)))
                .with_hint("a template is Jinja text that prints `messages` with `{{ ... }}`"));
        }
        return Ok(vec![("default".to_owned(), source)]);
    }
    let all = listed.as_deref().unwrap_or(tokenizer.chat_templates());
    let chosen: Vec<_> = ["default", "tool_use"].iter().filter_map(|it| named(all, it)).collect();
    match all {
        _ if !chosen.is_empty() => Ok(chosen),
        [] => Err(missing(format!("the tokenizer `{}` has no chat template", tokenizer.name()))),
        _ => Err(no_default(all.iter().map(|(name, _)| name))),
    }
}

pub(crate) fn no_default<'n>(known: impl Iterator<Item = &'n String>) -> Error {
    missing(format!("there is no default chat template, only {}", names(known)))
}

fn missing(message: String) -> Error {
    Error::usage(message)
        .with_hint("give one with `--chat-template`: a file, a model's folder or a Hub name")
}
