//! PEFT's `adapter_config.json`. Each field is applied, is known not to affect a merge, or is
//! refused.

use std::collections::{BTreeMap, BTreeSet};

use regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};
use trainio_core::display::excerpt;
use trainio_core::{Error, Result};

/// Fields that a merge can ignore: they only affect training or loading, or their whole effect is
/// already in the saved tensors.
const IGNORED_FIELDS: [&str; 16] = [
    "astra_config",
    "base_model_name_or_path",
    "bias",
    "corda_config",
    "eva_config",
    "inference_mode",
    "loftq_config",
    "lora_dropout",
    "lora_ga_config",
    "megatron_core",
    "merge_weights",
    "modules_to_tie",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "target_modules_to_tie",
];
/// Initialisations that leave the base weights as they are.
const PLAIN_INITS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Config {
    peft_type: String,
    peft_version: String,
    pub auto_mapping: Value,
    pub task_type: Option<String>,
    r: Option<u64>,
    lora_alpha: Option<f64>,
    use_rslora: bool,
    pub use_dora: bool,
    pub lora_bias: bool,
    pub fan_in_fan_out: bool,
    pub ensure_weight_tying: bool,
    init_lora_weights: Value,
    rank_pattern: Map<String, Value>,
    alpha_pattern: Map<String, Value>,
    target_modules: Option<OneOrMany<String>>,
    target_parameters: Vec<String>,
    pub trainable_token_indices: Option<TokenIds>,
    exclude_modules: Option<OneOrMany<String>>,
    layers_to_transform: Option<OneOrMany<u64>>,
    layers_pattern: Option<OneOrMany<String>>,
    modules_to_save: Vec<String>,
    #[serde(flatten)]
    others: Map<String, Value>,
    #[serde(skip)]
    patterns: Patterns,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    fn all(&self) -> &[T] {
        match self {
            Self::One(one) => std::slice::from_ref(one),
            Self::Many(many) => many,
        }
    }
}

/// The trained tokens: those of the input embedding, or those of each named module.
#[derive(Deserialize)]
#[serde(untagged, expecting = "`trainable_token_indices` is neither token ids nor a dict of them")]
pub(super) enum TokenIds {
    Embedding(Vec<u64>),
    ByModule(BTreeMap<String, Vec<u64>>),
}

impl TokenIds {
    pub(super) fn of(&self, module: &str) -> Option<&Vec<u64>> {
        match self {
            Self::Embedding(ids) => Some(ids),
            Self::ByModule(all) => all.iter().find(|it| module.ends_with(it.0)).map(|it| it.1),
        }
    }
}

#[derive(Default)]
struct Patterns {
    ranks: Vec<(Regex, f64)>,
    alphas: Vec<(Regex, f64)>,
    targets: Option<Regex>,
    excluded: Option<Regex>,
    layers: Vec<Regex>,
}

impl Config {
    pub(super) fn parse(mut json: Value) -> Result<Self> {
        if let Some(fields) = json.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        let kind = json.get("peft_type").and_then(Value::as_str).unwrap_or("LORA");
        if kind != "LORA" {
            return Err(Error::unsupported(format!("`peft_type` is {}", excerpt(kind))).with_hint(
                "LoRA, rsLoRA and DoRA adapters can be merged; merge others with PEFT",
            ));
        }
        let mut config = Self::deserialize(json).map_err(|it| Error::bad_input(it.to_string()))?;
        config.refuse_unsupported_fields()?;
        // A single string is a regex that must match the whole module name. A regex with Python's
        // look-around does not compile here, and then only the saved tensors say which modules were
        // adapted.
        let whole = |choice: &Option<OneOrMany<String>>| match choice {
            Some(OneOrMany::One(it)) if it != "all-linear" => {
                Regex::new(&format!("^(?:{it})$")).ok()
            }
            _ => None,
        };
        let mut layers = config.layers_pattern.as_ref().map_or(&[][..], OneOrMany::all).to_vec();
        layers.retain(|it| !it.is_empty());
        let layers = match &layers[..] {
            [] => vec![r"^.*?\.[^.]*".to_owned()],
            names => names.iter().map(|name| format!(r"^(?:.*?\.)??(?:{name})")).collect(),
        };
        let layer =
            |start: &String| compile("layers_pattern", &format!(r"{start}\.(?<index>\d+)\."));
        config.patterns = Patterns {
            ranks: by_pattern("rank_pattern", &config.rank_pattern)?,
            alphas: by_pattern("alpha_pattern", &config.alpha_pattern)?,
            targets: whole(&config.target_modules),
            excluded: whole(&config.exclude_modules),
            layers: layers.iter().map(layer).collect::<Result<_>>()?,
        };
        Ok(config)
    }

    fn refuse_unsupported_fields(&self) -> Result<()> {
        if self.peft_type.is_empty() {
            return Err(Error::bad_input("it has no `peft_type`"));
        }
        let init = self.init_lora_weights.as_str();
        if let Some(init) = init.filter(|it| !PLAIN_INITS.contains(&it.to_lowercase().as_str())) {
            let message = format!(
                "`init_lora_weights` is `{}`, which changes the base weights",
                excerpt(init)
            );
            return Err(Error::unsupported(message).with_hint(
                "save it as a plain LoRA with PEFT's `path_initial_model_for_weight_conversion`, \
                 or merge it with PEFT",
            ));
        }
        let is_set = |value: &Value| match value {
            Value::Array(items) => !items.is_empty(),
            Value::Object(fields) => !fields.is_empty(),
            other => *other != false,
        };
        match self
            .others
            .iter()
            .find(|(name, it)| is_set(it) && !IGNORED_FIELDS.contains(&name.as_str()))
        {
            None => Ok(()),
            Some((name, value)) => Err(Error::unsupported(format!(
                "`{name}` is {}, and trainio does not merge adapters with that setting",
                excerpt(&value.to_string())
            ))
            .with_hint("merge it with PEFT")),
        }
    }

    /// The rank of a module's update, and what the update is multiplied by.
    pub(super) fn rank_and_scale(&self, module: &str) -> (u64, f64) {
        let first = |patterns: &[(Regex, f64)]| {
            patterns.iter().find(|(pattern, _)| pattern.is_match(module)).map(|it| it.1)
        };
        let rank = first(&self.patterns.ranks).unwrap_or(self.r.unwrap_or(8) as f64);
        let alpha = first(&self.patterns.alphas).or(self.lora_alpha).unwrap_or(8.0);
        (rank as u64, alpha / if self.use_rslora { rank.sqrt() } else { rank })
    }

    /// Whether `target_parameters` selects this parameter.
    pub(super) fn is_target_parameter(&self, name: &str) -> bool {
        let mut rests =
            self.target_parameters.iter().filter_map(|it| name.strip_suffix(it.as_str()));
        rests.any(|rest| rest.is_empty() || rest.ends_with('.'))
    }

    /// The parameters of `module` that `target_parameters` selects, if the module has them.
    pub(super) fn parameters_of(&self, module: &str) -> BTreeSet<String> {
        let leaves = self.target_parameters.iter().filter_map(|it| it.rsplit('.').next());
        leaves
            .map(|it| format!("{module}.{it}"))
            .filter(|it| self.is_target_parameter(it))
            .collect()
    }

    /// Whether it is from PEFT 0.18 or older, which took every stack for `[experts, in, out]`.
    pub(super) fn takes_all_experts_as_transposed(&self) -> bool {
        self.peft_version.is_empty() || self.peft_version.starts_with("0.18.")
    }

    /// Whether `modules_to_save` names this module or a parent, so that PEFT trains a full copy.
    pub(super) fn is_saved_whole(&self, module: &str) -> bool {
        let module = format!("{module}.");
        self.modules_to_save.iter().any(|name| module.contains(&format!("{name}.")))
    }

    /// Whether `target_modules` is a list that selects `module` for a low-rank update.
    pub(super) fn is_listed_target(&self, module: &str) -> bool {
        matches!(self.target_modules, Some(OneOrMany::Many(_)))
            && self.excluding_field(module).is_none()
            && !self.is_saved_whole(module)
    }

    /// The config field that excludes `module`, if any. PEFT ignores an excluded module's tensors.
    pub(super) fn excluding_field(&self, module: &str) -> Option<&'static str> {
        let is_named = |choice: &Option<OneOrMany<String>>, pattern: &Option<Regex>| match choice {
            Some(OneOrMany::Many(names)) => {
                Some(names.iter().any(|it| module == it || module.ends_with(&format!(".{it}"))))
            }
            _ => pattern.as_ref().map(|it| it.is_match(module)),
        };
        if is_named(&self.exclude_modules, &self.patterns.excluded) == Some(true) {
            return Some("exclude_modules");
        } else if is_named(&self.target_modules, &self.patterns.targets) == Some(false) {
            return Some("target_modules");
        }
        let layers = self.layers_to_transform.as_ref()?.all();
        let Some(OneOrMany::Many(targets)) = &self.target_modules else { return None };
        let found = self.patterns.layers.iter().find_map(|it| it.captures(module));
        let is_chosen =
            found.and_then(|it| it["index"].parse().ok()).is_some_and(|it| layers.contains(&it));
        let is_adapted = layers.is_empty() || is_chosen || targets.iter().any(|it| it == module);
        (!is_adapted).then_some("layers_to_transform")
    }
}

/// Compiles `rank_pattern` or `alpha_pattern`. A key matches whole components at the end of a
/// module's name: `q_proj` matches `attn.q_proj`, but not `attn.xq_proj`. The first match wins.
fn by_pattern(field: &str, entries: &Map<String, Value>) -> Result<Vec<(Regex, f64)>> {
    let entry = |(key, value): (&String, &Value)| {
        let wrong =
            || Error::bad_input(format!("`{field}` gives `{key}` {value}, which is no number"));
        Ok((compile(field, &format!(r"^(.*\.)?({key})$"))?, value.as_f64().ok_or_else(wrong)?))
    };
    entries.iter().map(entry).collect()
}

fn compile(field: &str, pattern: &str) -> Result<Regex> {
    Regex::new(pattern).map_err(|_| {
        Error::unsupported(format!(
            "`{field}` makes the pattern `{pattern}`, which trainio cannot use"
        ))
        .with_hint("write it without look-around and back-references")
    })
}
