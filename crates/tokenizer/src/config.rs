//! What transformers keeps beside the vocabulary: added tokens, their roles, and chat templates.

use std::collections::BTreeMap;

use serde_json::{Map, Value};
use tokenizers::AddedToken;
use trainio_core::{Error, Result};

use crate::chat_templates;
use crate::definition::Definition;
use crate::files::{self, Files};
use crate::special::{Family, ROLES, Special, SpecialTokens, USUAL_SPELLINGS};

const MAX_SENTINELS: u64 = 100_000;

#[derive(Default)]
pub(crate) struct Config {
    settings: Map<String, Value>,
    /// `added_tokens.json`, which old tokenizers have in place of `added_tokens_decoder`.
    old_added: BTreeMap<u64, String>,
    /// The tokenizer's class, or else the model's type.
    pub class: Option<String>,
    pub family: Option<Family>,
    pub chat_templates: Vec<(String, String)>,
}

impl Config {
    pub(crate) fn read(files: &Files) -> Result<Self> {
        let mut settings = files.object(files::CONFIG)?;
        let mut old_added = BTreeMap::new();
        if !settings.contains_key("added_tokens_decoder") {
            settings.extend(files.object(files::SPECIAL_TOKENS)?);
            let added = files.object(files::ADDED_TOKENS)?.into_iter();
            old_added.extend(added.filter_map(|(token, id)| Some((id.as_u64()?, token))));
        }
        // `config.json` is only a hint about the class, so a file that cannot be read is ignored.
        let model = files.object(files::MODEL_CONFIG).unwrap_or_default();
        let class = [
            settings.get("tokenizer_class"),
            model.get("tokenizer_class"),
            model.get("model_type"),
        ];
        let class = class.into_iter().flatten().find_map(Value::as_str).map(str::to_owned);
        let family = class.as_deref().and_then(Family::named);
        let chat_templates = chat_templates::among(files, &settings)?;
        Ok(Self { settings, old_added, class, family, chat_templates })
    }

    /// What a tiktoken file does not say itself. A tokenizer that was saved from Python has it here.
    pub(crate) fn tiktoken_options<T: serde::de::DeserializeOwned + Default>(&self) -> Result<T> {
        let options = self.settings.get("trainio_tiktoken").map(T::deserialize).transpose();
        options.map(Option::unwrap_or_default).map_err(|cause| files::damaged(cause.to_string()))
    }

    pub(crate) fn flag(&self, name: &str) -> Option<bool> {
        self.settings.get(name)?.as_bool()
    }

    pub(crate) fn token(&self, role: &str) -> Option<String> {
        Some(added_token(self.settings.get(role)?, true)?.content)
    }

    /// Sets a role such as `bos_token`, or a flag, unless the files set it.
    pub(crate) fn default_to(&mut self, name: &str, value: impl Into<Value>) {
        self.settings.entry(name).or_insert_with(|| value.into());
    }

    /// Makes the settings use the vocabulary's names for its special tokens. The settings may give
    /// the same ids other names, which would otherwise be added as new tokens.
    pub(crate) fn adopt_names_of(&mut self, definition: &Definition) {
        let mut new_names = BTreeMap::new();
        let mut is_new = |id: Option<u64>, name: Option<String>| {
            let own = id.and_then(|id| definition.vocabulary.token(id.try_into().ok()?));
            new_names.extend(name.filter(|it| definition.id(it).is_none()).zip(own));
            own.is_none()
        };
        let name = |token: &Value| Some(added_token(token, true)?.content);
        if let Some(Value::Object(listed)) = self.settings.get_mut("added_tokens_decoder") {
            listed.retain(|id, token| is_new(id.parse().ok(), name(token)));
        }
        self.old_added.retain(|&id, token| is_new(Some(id), Some(token.clone())));
        for (key, setting) in &mut self.settings {
            let tokens = match setting {
                _ if key.ends_with("_token") => vec![setting],
                Value::Array(all) if key.ends_with("_special_tokens") => all.iter_mut().collect(),
                Value::Object(all) if key.ends_with("_special_tokens") => {
                    all.values_mut().collect()
                }
                _ => continue,
            };
            for token in tokens {
                if let Some(&own) = name(token).and_then(|it| new_names.get(&it)) {
                    *token = own.into();
                }
            }
        }
    }

    /// Whether the tokenizer came without any configuration.
    pub(crate) fn is_absent(&self) -> bool {
        self.settings.is_empty() && self.class.is_none()
    }

    /// Adds to `definition` the tokens that transformers would add, in its order.
    pub(crate) fn apply(&self, definition: &mut Definition) -> Result<SpecialTokens> {
        definition.splits_special_tokens =
            self.flag("split_special_tokens").unwrap_or(definition.splits_special_tokens);
        let (named, additional) = (self.named(definition), self.additional(definition));
        let is_special = |content: &str| {
            let named = named.iter().map(|(_, token)| token);
            named.chain(&additional).any(|token| token.content == content)
        };
        for token in self.listed_tokens()?.into_values() {
            let special = token.special || is_special(&token.content);
            definition.add(token.special(special))?;
        }
        for content in self.old_added.values() {
            if !definition.is_added(content) {
                definition.add(AddedToken::from(content, is_special(content)))?;
            }
        }
        let mut resolve = |token: AddedToken| -> Result<Option<Special>> {
            let text = token.content.clone();
            if !definition.is_added(&text) {
                definition.add(token)?;
            }
            Ok(definition.id(&text).map(|id| Special { text, id }))
        };
        let mut specials = SpecialTokens::default();
        for (name, token) in named {
            if let Some(special) = resolve(token)? {
                specials.set(&name, special);
            }
        }
        for token in additional {
            specials.additional.extend(resolve(token)?);
        }
        Ok(specials)
    }

    fn listed_tokens(&self) -> Result<BTreeMap<u32, AddedToken>> {
        let listed = self.settings.get("added_tokens_decoder").and_then(Value::as_object);
        let read = |(id, value): (&String, &Value)| {
            id.parse().ok().zip(added_token(value, false)).ok_or_else(|| {
                let message = format!("entry `{id}` of `added_tokens_decoder` is not a token");
                Error::bad_input(message).at(files::CONFIG)
            })
        };
        listed.into_iter().flatten().map(read).collect()
    }

    fn named(&self, definition: &Definition) -> Vec<(String, AddedToken)> {
        let usual = ROLES.into_iter().enumerate().filter_map(|(index, role)| {
            let token = match self.settings.get(role) {
                Some(value) => added_token(value, true)?,
                None => AddedToken::from(self.default_token(index, definition)?, true),
            };
            Some((role.to_owned(), token))
        });
        let is_own = |name: &str| name.ends_with("_token") && !ROLES.contains(&name);
        let groups = ["extra_special_tokens", "model_specific_special_tokens"].into_iter();
        let grouped = groups.filter_map(|group| self.settings.get(group)?.as_object()).flatten();
        let own = self.settings.iter().filter(|(name, _)| is_own(name)).chain(grouped);
        let own = own.filter_map(|(name, value)| Some((name.clone(), added_token(value, true)?)));
        usual.chain(own).collect()
    }

    /// The default token for a role that the files do not set. It must be in the vocabulary
    /// already, because the model would have no embedding for a new token.
    fn default_token(&self, role: usize, definition: &Definition) -> Option<&'static str> {
        if let Some(family) = self.family {
            return Some(family.tokens()[role])
                .filter(|it| !it.is_empty() && definition.id(it).is_some());
        }
        let mut found = USUAL_SPELLINGS[role].iter().filter(|it| definition.is_added(it));
        found.next().copied().filter(|_| self.is_absent() && found.next().is_none())
    }

    fn additional(&self, definition: &Definition) -> Vec<AddedToken> {
        let lists = ["extra_special_tokens", "additional_special_tokens"].into_iter();
        let mut lists = lists.filter_map(|name| self.settings.get(name)?.as_array());
        let list = lists.find(|list| !list.is_empty()).into_iter().flatten();
        let mut tokens: Vec<_> = list.filter_map(|value| added_token(value, true)).collect();
        if !tokens.iter().any(|token| token.content.starts_with("<extra_id_")) {
            let is_known = |token: &String| definition.is_added(token);
            let sentinels = match self.is_absent() {
                true => (0..).map(sentinel).take_while(is_known).collect(),
                false => self.sentinels(),
            };
            let sentinels = sentinels.into_iter().filter(|token| definition.id(token).is_some());
            tokens.extend(sentinels.map(|token| AddedToken::from(token, true)));
        }
        tokens
    }

    /// T5's `<extra_id_0>` and so on.
    pub(crate) fn sentinels(&self) -> Vec<String> {
        let number = self.settings.get("extra_ids").and_then(Value::as_u64).unwrap_or(100);
        let number = if self.family == Some(Family::T5) { number } else { 0 };
        (0..number.min(MAX_SENTINELS)).map(sentinel).collect()
    }
}

fn sentinel(number: u64) -> String {
    format!("<extra_id_{number}>")
}

/// Reads a token written as a string, or as an object in which any flag may be missing.
fn added_token(value: &Value, is_special: bool) -> Option<AddedToken> {
    let content = value.as_str().or_else(|| value.get("content")?.as_str())?;
    let flag = |name| value.get(name).and_then(Value::as_bool);
    let special = is_special || flag("special").unwrap_or(false);
    Some(AddedToken {
        content: content.to_owned(),
        single_word: flag("single_word").unwrap_or(false),
        lstrip: flag("lstrip").unwrap_or(false),
        rstrip: flag("rstrip").unwrap_or(false),
        normalized: flag("normalized").unwrap_or(!special),
        special,
    })
}
